from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.vocabulary import Label


def test_lesion_name_accepts_integer_label():
    assert [Lesion(1, LesionStatus.NEW, 1.0, label=int(label)).name for label in (Label.CE, Label.NE)] == ["L1", "N1"]
