import pytest

from pipelines.quality.uncertainty import apply_margins, check_margins, measure_margins
from tests.pipelines.quality.test_second_reader import CE, create_labels


@pytest.mark.parametrize(("uncertain_stop", "upper_ml", "expected"), [(40, 4, []), (70, 7, ["uncertain_outline"])])
def test_uncertain_voxels_define_interval_and_request_review(uncertain_stop, upper_ml, expected):
    percent = create_labels((99, 0, 20), (60, 20, 30), (30, 30, uncertain_stop), (1, uncertain_stop, 200)).array
    margins_ml = measure_margins(create_labels((CE, 0, 30)), {CE: percent})
    assert apply_margins({CE: 3}, margins_ml) == {"lower": {CE: 2}, "upper": {CE: upper_ml}}
    assert [finding.code for finding in check_margins({CE: 3}, margins_ml)] == expected
