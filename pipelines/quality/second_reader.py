"""The agreement of a result with a second reader: another brain extractor, another tumour model, or both.

These checks find disagreements that are large on any reading. `pipelines.response.uncertainty` checks whether a smaller
one changes a category.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pipelines.imaging.volume import Array, Volume
from pipelines.measurement.lesions import find_components
from pipelines.measurement.overlap import compute_dice
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.vocabulary import Label

_MIN_BRAIN_DICE, _MIN_TUMOUR_DICE = 0.9, 0.5
# The default threshold of progression, as a ratio.
_MAX_VOLUME_RATIO = 1.4
_MIN_DIFFERENCE_ML = {Label.CE: 1.0, Label.NE: 5.0}
# A lesion is missed if the other reader labels less than this fraction of it.
_MIN_MISSED_ML, _MIN_OVERLAP_FRACTION = {Label.CE: 0.5, Label.NE: 5.0}, 0.1


def check_brain_masks(first: Volume, second: Volume) -> Iterator[QualityFinding]:
    """Check the Dice coefficient of the brain masks `first` and `second`, which are on one grid."""
    if (dice := compute_dice(first.array, second.array)) < _MIN_BRAIN_DICE:
        message = (
            f"The two brain extractors disagree: {first.get_nonzero_ml():.0f} mL against "
            f"{second.get_nonzero_ml():.0f} mL, with a Dice coefficient of {dice:.2f}."
        )
        yield QualityFinding(FindingCode.BRAIN_MASK_DISAGREEMENT, Severity.REVIEW, message)


@dataclass(frozen=True, eq=False)
class SecondReading:
    """The label maps of the two readers."""

    first: Volume
    """The result's label map."""
    second: Volume
    """The second reader's label map, on the same grid."""
    labels: Sequence[Label]
    """The labels that both readers measure."""
    reader_name: str

    def measure_volumes(self) -> dict[Label, float]:
        """Return the second reader's volumes in mL."""
        return {label: round(self._measure_ml(self._get_second_mask(label)), 3) for label in self.labels}

    def check_agreement(self) -> Iterator[QualityFinding]:
        """Yield a finding for each label on which the readers clearly disagree."""
        for label in self.labels:
            if label in _MIN_DIFFERENCE_ML and (disagreement := self._describe_disagreement(label)):
                message = f"The second reader, {self.reader_name}, {disagreement}."
                yield QualityFinding(FindingCode.SECOND_READER, Severity.REVIEW, message)

    def _get_second_mask(self, label: Label) -> Array:
        """Return the second reader's mask of `label`. NE omits the result's CORE, which a two-label model calls NE."""
        mask = self.second.array == label
        return np.asarray(mask & (self.first.array != Label.CORE) if label is Label.NE else mask)

    def _measure_ml(self, mask: Array) -> float:
        return self.first.with_array(mask).get_nonzero_ml()

    def _describe_disagreement(self, label: Label) -> str | None:
        first, second = self.first.array == label, self._get_second_mask(label)
        first_ml, second_ml = self._measure_ml(first), self._measure_ml(second)
        smaller_ml, larger_ml = sorted((first_ml, second_ml))
        if larger_ml >= max(_MAX_VOLUME_RATIO * smaller_ml, smaller_ml + _MIN_DIFFERENCE_ML[label]):
            return f"finds {second_ml:.2f} mL of {label.name} against {first_ml:.2f} mL"
        if missed_ml := self._measure_missed_lesion(second, first, label):
            return f"finds a {label.name} lesion of {missed_ml:.2f} mL that this outline lacks"
        if missed_ml := self._measure_missed_lesion(first, second, label):
            return f"does not find this outline's {label.name} lesion of {missed_ml:.2f} mL"
        if smaller_ml >= _MIN_DIFFERENCE_ML[label] and (dice := compute_dice(first, second)) < _MIN_TUMOUR_DICE:
            return f"outlines {label.name} differently, with a Dice coefficient of {dice:.2f}"
        return None

    def _measure_missed_lesion(self, mask: Array, other_mask: Array, label: Label) -> float:
        """Return the volume of the largest lesion in `mask` that `other_mask` misses, or 0."""
        for lesion in find_components(self.first.with_array(mask * np.uint8(label)), label):
            if lesion.volume_ml < _MIN_MISSED_ML[label]:
                break
            if other_mask[lesion.get_indices(self.first.grid)].mean() < _MIN_OVERLAP_FRACTION:
                return lesion.volume_ml
        return 0
