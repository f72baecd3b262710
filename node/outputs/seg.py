"""The DICOM Segmentation: binary, on the native grid of the T1Gd, with every frame of every segment."""

from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import MRImageStorage

from node.outputs.codes import BRAIN, PRIVATE_SCHEME, SEGMENT_CATEGORY, declare_private_codes
from node.outputs.segments import Segment, format_title, get_algorithm_name, get_algorithm_parameters
from node.outputs.source import SourceImages, copy_patient_and_study, create_object_kwargs, format_description
from pipelines.dicom.datasets import create_dataset, create_reference
from pipelines.imaging.volume import Array, Grid, Volume
from pipelines.provenance import INTENDED_USE, SOFTWARE, SOFTWARE_VERSION
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import LABEL_COLOURS

_SERIES_NUMBER = 9001


def build_seg(source: SourceImages, segmentation: Segmentation, segments: list[Segment]) -> hd.seg.Segmentation:
    """Return the SEG with the `segments` of `segmentation`, referencing the images in `source`."""
    seg = hd.seg.Segmentation(
        source_images=source.slices,
        pixel_array=_to_segment_numbers(segmentation, segments),
        segmentation_type=hd.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=[_describe_segment(segment, segmentation) for segment in segments],
        omit_empty_frames=False,  # viewers misplace the remaining frames if any are omitted
        content_label="GLIOMA",
        content_description=INTENDED_USE,
        content_creator_name=f"{SOFTWARE}^",
        content_qualification="RESEARCH",
        **create_object_kwargs(_SERIES_NUMBER, "", ""),
    )
    seg.SeriesDescription = format_seg_description(segmentation, is_unverified=segmentation.needs_review)
    seg.BodyPartExamined = "BRAIN"
    seg.ImageComments = " ".join([INTENDED_USE, *segmentation.warnings])
    _replace_placeholder_references(seg, source)
    if any(segment.code.scheme_designator == PRIVATE_SCHEME for segment in segments):
        declare_private_codes(seg)
    copy_patient_and_study(seg, source.header)
    return seg


def format_seg_description(segmentation: Segmentation, edition: str = "", *, is_unverified: bool) -> str:
    """Return the SeriesDescription of the SEG of `segmentation`, with `edition` and the mark for `is_unverified`."""
    title = format_title(segmentation, "segmentation", is_unverified=is_unverified)
    return format_description(title, f"{'corrected' * segmentation.is_corrected} {edition}".strip())


def verify_seg(path: Path, segmentation: Segmentation, segments: list[Segment]) -> None:
    """Raise RuntimeError unless the SEG at `path` equals the `segments` of `segmentation` in patient space.

    A flipped or shifted mask has the correct volume, so only reading the file back detects it.
    """
    stored = hd.seg.segread(path).get_volume(combine_segments=True)
    expected = segmentation.labels.grid
    actual = Volume(stored.array, Grid(stored.array.shape, stored.affine)).reorient(expected.directions)
    has_equal_voxels = np.array_equal(actual.array, _to_segment_numbers(segmentation, segments))
    if not (has_equal_voxels and np.allclose(actual.grid.affine, expected.affine, atol=0.05)):
        raise RuntimeError(f"{path.name} does not read back with the voxels and affine of segmentation.labels.")


def _to_segment_numbers(segmentation: Segmentation, segments: list[Segment]) -> Array:
    numbers = np.zeros(256, np.uint8)
    numbers[[segment.label for segment in segments]] = [segment.segment_number for segment in segments]
    return np.asarray(numbers[segmentation.labels.array])


def _describe_segment(segment: Segment, segmentation: Segmentation) -> hd.seg.SegmentDescription:
    description = hd.seg.SegmentDescription(
        segment_number=segment.segment_number,
        segment_label=segment.label.name,
        segmented_property_category=SEGMENT_CATEGORY,
        segmented_property_type=segment.code,
        algorithm_type="SEMIAUTOMATIC" if segmentation.is_corrected else "AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            name=get_algorithm_name(segmentation),
            family=Code("123110", "DCM", "Artificial Intelligence"),
            version=SOFTWARE_VERSION,
            parameters=get_algorithm_parameters(segmentation),
        ),
        tracking_uid=segment.tracking_uid,
        tracking_id=segment.label.name,
        anatomic_regions=[BRAIN],
        display_color=hd.color.CIELabColor.from_rgb(*LABEL_COLOURS[segment.label]),
    )
    description.SegmentDescription = " ".join([segment.description, *segmentation.caveats])
    return description


def _replace_placeholder_references(seg: Dataset, source: SourceImages) -> None:
    for groups in seg.PerFrameFunctionalGroupsSequence:
        reference = groups.DerivationImageSequence[0].SourceImageSequence[0]
        # Frames of different segments can share one item, so each gets a new one.
        index = int(reference.ReferencedSOPInstanceUID)
        instance = source.stack.instance_by_frame[index]
        item = create_dataset({element.keyword: element.value for element in reference})
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = instance.sop_class_uid, instance.sop_instance_uid
        if instance.sop_class_uid != MRImageStorage:
            item.ReferencedFrameNumber = source.stack.frames[index].index + 1
        codes = groups.DerivationImageSequence[0].DerivationCodeSequence
        derivation = create_dataset({"DerivationCodeSequence": codes, "SourceImageSequence": [item]})
        groups.DerivationImageSequence = [derivation]
    instances = [create_reference(file.sop_class_uid, file.sop_instance_uid) for file in source.stack.instances]
    seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence = instances
    seg.SourceImageSequence = instances
