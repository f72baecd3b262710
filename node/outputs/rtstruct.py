"""The segmentation as an RT Structure Set, for planning systems."""

import numpy as np
from contourpy import contour_generator
from pydicom import Dataset, uid

from node.outputs.source import create_object
from pipelines.dicom.datasets import create_dataset
from pipelines.imaging.volume import Array
from pipelines.provenance import INTENDED_USE
from pipelines.segmentation_result import Segmentation
from pipelines.vocabulary import LABEL_COLOURS, Label

_SERIES_NUMBER = 9006
_STUDY_SOP_CLASS = "1.2.840.10008.3.1.2.3.1"


def build_rtstruct(seg: Dataset, segmentation: Segmentation, title: str, edition: str) -> Dataset:
    """Return `segmentation` as an RT Structure Set on the source images of `seg`.

    Contours run between voxel centres. A contour inside another is a hole.
    """
    output = create_object(seg, uid.RTStructureSetStorage, "RTSTRUCT", _SERIES_NUMBER, title, edition)
    source, labels = seg.ReferencedSeriesSequence[0], list(enumerate(segmentation.measured_labels, 1))
    series = {"SeriesInstanceUID": source.SeriesInstanceUID, "ContourImageSequence": source.ReferencedInstanceSequence}
    study = {"ReferencedSOPClassUID": _STUDY_SOP_CLASS, "ReferencedSOPInstanceUID": seg.StudyInstanceUID}
    frame = {"FrameOfReferenceUID": seg.FrameOfReferenceUID}
    study_item = create_dataset(study | {"RTReferencedSeriesSequence": [create_dataset(series)]})
    region = {
        "ReferencedFrameOfReferenceUID": seg.FrameOfReferenceUID,
        "ROIGenerationAlgorithm": "SEMIAUTOMATIC" if segmentation.is_corrected else "AUTOMATIC",
    }
    volumes = segmentation.volumes_ml
    content = {
        "OperatorsName": None,
        "PositionReferenceIndicator": None,
        "StructureSetLabel": "GLIOMA",
        "StructureSetDescription": " ".join([INTENDED_USE, *segmentation.warnings])[:1024],
        "StructureSetDate": output.SeriesDate,
        "StructureSetTime": output.SeriesTime,
        "ApprovalStatus": "UNAPPROVED",
        "ReferencedFrameOfReferenceSequence": [create_dataset(frame | {"RTReferencedStudySequence": [study_item]})],
        "StructureSetROISequence": [
            create_dataset(region | {"ROINumber": number, "ROIName": label.name, "ROIVolume": volumes[label]})
            for number, label in labels
        ],
        "ROIContourSequence": [_build_roi_contour(seg, segmentation, number, label) for number, label in labels],
        "RTROIObservationsSequence": [
            create_dataset({"ObservationNumber": number, "ReferencedROINumber": number}) for number, _ in labels
        ],
    }
    for observation in content["RTROIObservationsSequence"]:
        observation.RTROIInterpretedType = observation.ROIInterpreter = None
    output.update(create_dataset(frame | content))
    for keyword in ("ContentDate", "ContentTime"):
        output.pop(keyword, None)
    return output


def _build_roi_contour(seg: Dataset, segmentation: Segmentation, roi_number: int, label: Label) -> Dataset:
    grid, contours = segmentation.labels.grid, []
    groups_by_slice = {
        round(float(grid.to_index(np.array(groups.PlanePositionSequence[0].ImagePositionPatient))[0])): groups
        for groups in seg.PerFrameFunctionalGroupsSequence
    }
    for index, plane in enumerate(segmentation.labels.array == label):
        for outline in _trace_outlines(plane) if plane.any() else ():
            points = grid.to_patient(np.column_stack([np.full(len(outline), index), outline]))
            source = groups_by_slice[index].DerivationImageSequence[0].SourceImageSequence[0]
            image = {element.keyword: element.value for element in source if element.keyword.startswith("Referenced")}
            contour = {"ContourGeometricType": "CLOSED_PLANAR", "NumberOfContourPoints": len(points)}
            contour["ContourData"] = points.round(3).ravel().tolist()
            contours.append(create_dataset(contour | {"ContourImageSequence": [create_dataset(image)]}))
    region = {"ReferencedROINumber": roi_number, "ROIDisplayColor": list(LABEL_COLOURS[label])}
    return create_dataset(region | ({"ContourSequence": contours} if contours else {}))


def _trace_outlines(plane: Array) -> list[Array]:
    """Return the outlines of the mask `plane` as (row, column) vertices, without collinear points."""
    outlines = []
    for line in contour_generator(z=np.pad(plane, 1).astype(float)).lines(0.5):
        points = np.asarray(line)[:-1, ::-1] - 1
        curvature = 2 * points - np.roll(points, 1, axis=0) - np.roll(points, -1, axis=0)
        outlines.append(points[curvature.any(axis=1)])
    return outlines
