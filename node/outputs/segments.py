"""The segments, title and algorithm of a result, shared by the SEG and the SR so that they cannot disagree."""

from dataclasses import dataclass
from uuid import UUID

from pydicom.sr.coding import Code

from node.outputs.codes import SEGMENT_TYPES
from node.outputs.uids import derive_uid
from pipelines.provenance import SOFTWARE, SOFTWARE_VERSION
from pipelines.quality.policy import UNVERIFIED_TITLE
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import Label


@dataclass(frozen=True)
class Segment:
    """A label's number, code and volume in the SEG and the SR."""

    label: Label
    segment_number: int
    code: Code
    description: str
    tracking_uid: str
    volume_ml: float


def create_segments(segmentation: Segmentation, tracking_key: UUID) -> list[Segment]:
    """Return a segment per label of `segmentation`. A patient's `tracking_key` gives all visits the same UIDs."""
    return [
        Segment(label, number, *SEGMENT_TYPES[label], derive_uid(label.name, tracking_key), volume_ml)
        for number, (label, volume_ml) in enumerate(segmentation.volumes_ml.items(), 1)
    ]


def get_algorithm_name(segmentation: Segmentation) -> str:
    """Return the software and tumour model of `segmentation`, truncated to 64 characters."""
    return f"{SOFTWARE} {segmentation.models['tumour'].name}"[:64]


def format_title(segmentation: Segmentation, content: str, *, is_unverified: bool) -> str:
    """Return a series title for `content`. The `is_unverified` mark is first, because viewers truncate descriptions."""
    return f"{f'{UNVERIFIED_TITLE} ' * is_unverified}{get_algorithm_name(segmentation)} {content}"


def get_algorithm_parameters(segmentation: Segmentation) -> dict[str, str]:
    """Return the models, weight digests, mirroring and software version that produced `segmentation`."""
    models = segmentation.models.items()
    parameters = {f"{kind}_model": f"{model.name} sha256:{model.weights_sha256}" for kind, model in models}
    parameters["mirroring"] = "on" if segmentation.models["tumour"].mirroring else "off"
    return parameters | {"software": f"{SOFTWARE} {SOFTWARE_VERSION}"}
