"""Evaluation of prediction files and directories against their references."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipelines.errors import UnusableInputError
from pipelines.imaging.nifti import write_nifti
from pipelines.imaging.volume import Volume
from pipelines.research.evaluation import cavities
from pipelines.research.evaluation.protocols import Scores, ScoringProtocol, score_prediction
from pipelines.research.labels.conversion import read_images
from pipelines.research.labels.datasets import CaseFiles, find_cases, read_label_mapping
from pipelines.research.labels.maps import match_grid, read_labels, remap_labels
from pipelines.research.labels.schemes import LABEL_MAPPINGS, LabelMapping, LabelScheme
from pipelines.vocabulary import TUMOUR_LABELS

_DEFAULT_SCHEMES = {
    "two-label": LabelScheme.GLIONODE,
    "brats2024": LabelScheme.BRATS2024,
    "meningioma": LabelScheme.GTV,
}


@dataclass(frozen=True)
class Evaluator:
    """Scores predictions by one protocol."""

    protocol: ScoringProtocol
    reference_labels: LabelScheme | None = None
    prediction_labels: LabelScheme | None = None
    """A scheme that is None is taken from the directory's dataset.json, or else from the protocol."""
    all_cases: bool = False
    """If False, only the validation split is scored, provided that the reference has one."""

    def _get_reference_mapping(self, reference: Path) -> LabelMapping:
        """Return the label mapping of `reference`.

        The two-label default omits 3 and 4, which are more likely BraTS's enhancing tumour than CORE or CAVITY.
        """
        if self.reference_labels:
            return LABEL_MAPPINGS[self.reference_labels]
        if self.protocol == "two-label":
            return read_label_mapping(reference) or {label.value: label for label in TUMOUR_LABELS}
        return read_label_mapping(reference) or LABEL_MAPPINGS[_DEFAULT_SCHEMES[self.protocol]]

    def _read_prediction_mapping(self, directory: Path, on_warning: Callable[[str], None]) -> LabelMapping:
        try:
            declared = None if self.prediction_labels else read_label_mapping(directory, is_predicted=True)
        except UnusableInputError:
            declared, scheme = None, _DEFAULT_SCHEMES[self.protocol]
            on_warning(f"The labels in {directory / 'dataset.json'} are not known, so they are read as {scheme}.")
        return declared or self._prediction_mapping

    @property
    def _prediction_mapping(self) -> LabelMapping:
        return LABEL_MAPPINGS[self.prediction_labels or _DEFAULT_SCHEMES[self.protocol]]

    def evaluate_files(self, reference: Path, prediction: Path) -> Scores:
        """Return the scores of the label map `prediction` against the label map `reference`."""
        expected = remap_labels(read_labels(reference), self._get_reference_mapping(reference), reference)
        actual = _read_prediction(prediction, self._prediction_mapping, expected, reference)
        return score_prediction(expected, actual, self.protocol)

    def evaluate_directories(
        self,
        reference: Path,
        predictions: Sequence[Path],
        thresholds_mm3: Sequence[float],
        output_directory: Path | None,
        on_progress: Callable[[str], None],
        on_warning: Callable[[str], None],
    ) -> list[EvaluationResult]:
        """Score each directory in `predictions` against `reference`, and return one result per directory.

        Scoring is repeated without the components below each of `thresholds_mm3`. Detected cavities are written to
        `output_directory`, if given.
        """
        cases, mapping = find_cases(reference), self._get_reference_mapping(reference)
        prediction_paths = [{case.name: case.labels for case in find_cases(directory)} for directory in predictions]
        prediction_mappings = [self._read_prediction_mapping(directory, on_warning) for directory in predictions]
        if not self.all_cases and (held_out := [case for case in cases if case.is_held_out]):
            if skipped_count := sum(case.name in prediction_paths[0] and not case.is_held_out for case in cases):
                on_warning(f"Only the validation split is scored. --all-cases adds {skipped_count} training cases.")
            cases = held_out
        for directory, paths in zip(predictions, prediction_paths, strict=True):
            if missing := [case.name for case in cases if case.name not in paths]:
                raise UnusableInputError(f"{directory} lacks {len(missing)} of the cases, such as {missing[0]}.nii.gz.")
        results = [EvaluationResult({}, {size: {} for size in thresholds_mm3}, []) for _ in predictions]

        def evaluate_case(case: CaseFiles) -> list[tuple[dict[float, Scores], list[dict[str, float]]]]:
            expected, cavity_map = remap_labels(read_labels(case.labels), mapping, case.labels), None
            if self.protocol == "two-label" and case.images.keys() >= set(cavities.REQUIRED_ROLES):
                cavity_map = cavities.find_cavities(read_images(case, cavities.REQUIRED_ROLES, expected), expected)
                if output_directory and cavity_map.any():
                    write_nifti(expected.with_array(cavity_map), output_directory / "cavities" / f"{case.name}.nii.gz")
            volumes = (
                _read_prediction(paths[case.name], prediction_mapping, expected, case.labels)
                for paths, prediction_mapping in zip(prediction_paths, prediction_mappings, strict=True)
            )
            return [
                (
                    {size: score_prediction(expected, volume, self.protocol, size) for size in {0, *thresholds_mm3}},
                    [] if cavity_map is None else cavities.measure_labelled_volumes(cavity_map, volume),
                )
                for volume in volumes
            ]

        with ThreadPoolExecutor(os.cpu_count()) as executor:
            for count, (case, outcomes) in enumerate(zip(cases, executor.map(evaluate_case, cases), strict=True), 1):
                on_progress(f"Evaluated {count} of {len(cases)} cases")
                for result, (scores_by_size, cavity_rows) in zip(results, outcomes, strict=True):
                    result.cases[case.name] = scores_by_size[0]
                    result.cavities.extend({"case": case.name} | cavity for cavity in cavity_rows)
                    for size in thresholds_mm3:
                        result.cases_by_threshold[size][case.name] = scores_by_size[size]
        return results


def _read_prediction(path: Path, mapping: LabelMapping, reference: Volume, reference_path: Path) -> Volume:
    return remap_labels(match_grid(read_labels(path), reference, path, reference_path), mapping, path)


@dataclass(frozen=True)
class EvaluationResult:
    """The scores of one prediction directory by case name, and the measurements of its cavities."""

    cases: dict[str, Scores]
    cases_by_threshold: dict[float, dict[str, Scores]]
    cavities: list[dict[str, Any]]
