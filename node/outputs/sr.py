"""The structured report: a TID 1500 measurement report with a group per segment and per lesion."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from uuid import UUID

import numpy as np
from highdicom import sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from node.outputs.codes import BRAIN, COMMENT, PRIVATE_SCHEME, SEGMENT_CATEGORY, declare_private_codes
from node.outputs.segments import Segment, create_segments, format_title, get_algorithm_name, get_algorithm_parameters
from node.outputs.source import copy_patient_and_study, create_object_kwargs, create_source_evidence
from node.outputs.uids import derive_lesion_uid, derive_uid
from pipelines.measurement.lesion_types import Lesion
from pipelines.provenance import INTENDED_USE, SOFTWARE, SOFTWARE_VERSION
from pipelines.quality.policy import UNVERIFIED_NOTE
from pipelines.response.assessment import REFERENCE_NAMES, Assessment
from pipelines.segmentation_result import Segmentation

_SERIES_NUMBER = 9002
_ML, _MM = Code("cm3", "UCUM", "cubic centimeter"), Code("mm", "UCUM", "millimeter")
_PERCENT = Code("%", "UCUM", "percent")
_LONG_AXIS, _SHORT_AXIS = Code("103339001", "SCT", "Long axis"), Code("103340004", "SCT", "Short axis")
_SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_CONTAINS = sr.RelationshipTypeValues.CONTAINS


@dataclass(frozen=True)
class ReportContext:
    """The report's input other than the segmentation."""

    study_date: date | None
    lesions: Sequence[Lesion]
    tracking_key: UUID
    needs_review: bool
    assessments: Sequence[Assessment] = ()
    """The assessments of the patient's exams up to and including this one. Empty outside a node."""
    notes: Sequence[str] = ()
    edition: str = ""
    previous_versions: Sequence[Dataset] = ()


def build_sr(seg: Dataset, segmentation: Segmentation, context: ReportContext) -> sr.Comprehensive3DSR:
    """Return the measurement report for `segmentation` and `context`, referencing the segments of `seg`."""
    device = sr.DeviceObserverIdentifyingAttributes(derive_uid(SOFTWARE), name=SOFTWARE, model_name=SOFTWARE)
    builder = _GroupBuilder(seg, segmentation, context)
    report = sr.MeasurementReport(
        observation_context=sr.ObservationContext(
            observer_device_context=sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
        ),
        procedure_reported=Code("126020", "DCM", "Multiparametric MRI"),
        imaging_measurements=[
            *map(builder.build_segment_group, create_segments(segmentation, context.tracking_key)),
            *(builder.build_lesion_group(lesion) for lesion in context.lesions if lesion.volume_ml),
        ],
    )
    report[0].ContentSequence.append(_build_evaluations(segmentation, context))
    title = format_title(segmentation, "volumes", is_unverified=context.needs_review)
    evidence = [*create_source_evidence(seg), seg]
    return build_sr_document(seg, report[0], evidence, context.previous_versions, title, context.edition)


def build_sr_document(
    header: Dataset, root: Dataset, evidence: list[Dataset], predecessors: Sequence[Dataset], title: str, edition: str
) -> sr.Comprehensive3DSR:
    """Return an SR in the study of `header`, with the content tree `root`, described by `title` and `edition`.

    It references the objects in `evidence`, and the `predecessors` that it replaces.
    """
    kwargs = create_object_kwargs(_SERIES_NUMBER, title, edition)
    document = sr.Comprehensive3DSR(evidence, root, is_complete=True, previous_versions=predecessors or None, **kwargs)
    declare_private_codes(document)
    copy_patient_and_study(document, header)
    return document


def _create_code(value: str, meaning: str) -> Code:
    """Return a code in PRIVATE_SCHEME."""
    return Code(value, PRIVATE_SCHEME, meaning)


@dataclass(frozen=True)
class _GroupBuilder:
    seg: Dataset
    segmentation: Segmentation
    context: ReportContext

    @property
    def _source_series(self) -> sr.SourceSeriesForSegmentation:
        return sr.SourceSeriesForSegmentation(self.seg.ReferencedSeriesSequence[0].SeriesInstanceUID)

    @property
    def _time_point(self) -> sr.TimePointContext | None:
        is_baseline = self.context.assessments and self.context.assessments[-1].is_baseline
        kind = Code("C1442488", "UMLS", "Baseline") if is_baseline else None
        return sr.TimePointContext(self.context.study_date.isoformat(), kind) if self.context.study_date else None

    def _build_volume(self, volume_ml: float) -> sr.Measurement:
        """Return a volume with its method and algorithm. On the group, highdicom's relationship violates TID 1411."""
        parameters = [f"{name}={value}" for name, value in get_algorithm_parameters(self.segmentation).items()]
        algorithm = sr.AlgorithmIdentification(get_algorithm_name(self.segmentation), SOFTWARE_VERSION, parameters)
        method = Code("126030", "DCM", "Sum of segmented voxel method for volume")
        return sr.Measurement(Code("118565006", "SCT", "Volume"), volume_ml, _ML, method=method, algorithm_id=algorithm)

    def build_segment_group(self, segment: Segment) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
        """Return the measurement group of `segment`, with its change since each reference exam."""
        measurements = [self._build_volume(segment.volume_ml)]
        for current in self.context.assessments[-1:]:
            for reference in REFERENCE_NAMES:
                if change := current.changes.get((segment.label, reference)):
                    name = current.get_reference_name(reference)
                    code = name.upper().replace(" ", "")[:8]
                    absolute = _create_code(f"D{code}", f"Change since {name}")
                    measurements.append(sr.Measurement(absolute, change.delta_ml, _ML))
                    if change.percent is not None:
                        relative = _create_code(f"R{code}", f"Relative change since {name}")
                        measurements.append(sr.Measurement(relative, change.percent, _PERCENT))
        seg, number = self.seg, segment.segment_number
        return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            tracking_identifier=sr.TrackingIdentifier(seg.SegmentSequence[number - 1].TrackingUID, segment.label.name),
            referenced_segment=sr.ReferencedSegment(
                seg.SOPClassUID, seg.SOPInstanceUID, number, source_series=self._source_series
            ),
            time_point_context=self._time_point,
            finding_category=SEGMENT_CATEGORY,
            finding_type=segment.code,
            finding_sites=[sr.FindingSite(BRAIN)],
            measurements=measurements,
        )

    def build_lesion_group(self, lesion: Lesion) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
        """Return the group of `lesion`. It is not coded as enhancing, so a search by that code finds only total CE."""
        axes = {_LONG_AXIS: lesion.long_mm, _SHORT_AXIS: lesion.short_mm}
        tracking_uid = derive_lesion_uid(lesion, self.context.tracking_key)
        centre = sr.VolumeSurface(
            "POINT", [np.array([lesion.centre_lps])], self.seg.FrameOfReferenceUID, source_series=self._source_series
        )
        status = sr.QualitativeEvaluation(
            _create_code("FATE", "Change since previous"), _create_code(lesion.status.name, lesion.status.capitalize())
        )
        return sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
            tracking_identifier=sr.TrackingIdentifier(tracking_uid, lesion.name),
            referenced_volume_surface=centre,
            time_point_context=self._time_point,
            finding_category=SEGMENT_CATEGORY,
            finding_type=Code("52988006", "SCT", "Lesion"),
            finding_sites=[sr.FindingSite(BRAIN, _SIDES.get(lesion.side))],
            measurements=[
                self._build_volume(lesion.volume_ml or 0),
                *(sr.Measurement(name, length_mm, _MM) for name, length_mm in axes.items() if length_mm),
            ],
            qualitative_evaluations=[status],
        )


def _build_evaluations(segmentation: Segmentation, context: ReportContext) -> sr.ContainerContentItem:
    items: list[sr.ContentItem] = []
    for current in context.assessments[-1:]:
        rule_sets = {"RANO": ("RANO 2.0", current.rano), "VOLRULE": ("Volumetric rule", current.volumetric)}
        for code, (name, suggestion) in rule_sets.items():
            value = _create_code(f"{suggestion.certainty[:1]}{suggestion.category.name}", suggestion.label)
            items.append(sr.CodeContentItem(_create_code(code, f"{name} imaging-only suggestion"), value, _CONTAINS))
            items.append(sr.TextContentItem(_create_code(f"{code}WHY", f"{name} reason"), suggestion.reason, _CONTAINS))
    items += [
        sr.TextContentItem(_create_code("VISIT", "Time point"), assessment.summary_line, _CONTAINS)
        for assessment in context.assessments
        if assessment.visit.volumes_ml
    ]
    unverified = [UNVERIFIED_NOTE] if context.needs_review else []
    ended = [f"{lesion.name} has {lesion.status_text}." for lesion in context.lesions if not lesion.volume_ml]
    absent = [f"No {label.name} was detected." for label, volume_ml in segmentation.volumes_ml.items() if not volume_ml]
    comments = (INTENDED_USE, *unverified, *absent, *ended, *context.notes, *segmentation.warnings)
    items += [sr.TextContentItem(COMMENT, text, _CONTAINS) for text in comments]
    heading = Code("C0034375", "UMLS", "Qualitative Evaluations")
    container = sr.ContainerContentItem(heading, relationship_type=_CONTAINS)
    container.ContentSequence = sr.ContentSequence(items)
    return container
