"""RANO's sums: the CE target lesions, and NE."""

from collections import Counter
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from heapq import nlargest

from pipelines.measurement.lesion_types import Lesion
from pipelines.response.course import Observation
from pipelines.response.decimals import to_decimal
from pipelines.response.nadir import SizeMeasurement, SizesByExam
from pipelines.response.new_lesions import NewLesions, get_present_lesions
from pipelines.response.rules import Rules
from pipelines.response.visits import Visit
from pipelines.vocabulary import Label

_MIN_GROWTH_MM = 5


class TargetSum:
    """The CE targets: the largest measurable lesions at baseline, their descendants, and any that later progress."""

    def __init__(self, baseline: Visit, max_targets: int, rules: Rules) -> None:
        self._rules = rules
        lesions = get_present_lesions(baseline)
        measurable = sorted((lesion for lesion in lesions if lesion.is_measurable), key=self._get_size, reverse=True)
        self.lesions = measurable[:max_targets]
        self._smallest_mm = {lesion.number: _get_diameters(lesion) for lesion in lesions}
        self._sizes = {lesion.number: {baseline.exam_id: self._get_size(lesion)} for lesion in lesions}
        """The size history of each lesion, including that of its ancestors."""
        self._new_since: dict[int, date] = {}
        self._omitted_sizes: SizesByExam = {}
        self.non_target_ml: list[Decimal] = []
        """The CE volume outside the sum, per visit."""
        self.baseline_observation = self._create_observation(baseline, merged_sizes={})

    def add_visit(self, visit: Visit, new: NewLesions, *, is_excluded: bool = False) -> Observation:
        """Update the targets with `visit` and its `new` lesions, and return the observation.

        With `is_excluded`, lesions are tracked through `visit`, but its sizes select no target and set no minimum.
        """
        previous_targets, self.lesions = {lesion.number for lesion in self.lesions}, []
        smallest_mm, sizes, new_since, merged = {}, {}, {}, []
        for lesion in get_present_lesions(visit):
            previous_mm = max((self._smallest_mm.get(parent, (0, 0)) for parent in lesion.parents), default=(0, 0))
            diameters = previous_mm if is_excluded else _get_diameters(lesion)
            smallest_mm[lesion.number] = min(previous_mm, diameters) if lesion.parents else diameters
            other_parents = set(lesion.parents) - previous_targets
            history = _sum_sizes(self._get_inherited_sizes(visit, lesion, parent) for parent in other_parents)
            sizes[lesion.number] = history | {visit.exam_id: self._get_size(lesion)}
            has_progressed = lesion.is_measurable and all(
                to_decimal(current) - to_decimal(previous) >= _MIN_GROWTH_MM
                for current, previous in zip(_get_diameters(lesion), previous_mm, strict=True)
            )
            if previous_targets.intersection(lesion.parents):
                merged.append(history)
                if dates := [self._new_since[parent] for parent in lesion.parents if parent in self._new_since]:
                    new_since[lesion.number] = max(dates)
            elif is_excluded:
                continue
            elif lesion.is_measurable and lesion in new.accepted:
                new_since[lesion.number] = visit.date
            elif has_progressed and lesion not in new.unreviewed:
                self._omitted_sizes = _sum_sizes([self._omitted_sizes, history])
            else:
                continue
            self.lesions.append(lesion)
        self._smallest_mm, self._sizes, self._new_since = smallest_mm, sizes, new_since
        observation = self._create_observation(visit, _sum_sizes(merged))
        if is_excluded:
            self.non_target_ml.pop()
        return observation

    def _get_inherited_sizes(self, visit: Visit, lesion: Lesion, parent: int) -> SizesByExam:
        """Return the size history of `parent`, scaled to the volume share of `lesion` among its children."""
        children = (child for child in get_present_lesions(visit) if parent in child.parents)
        share = to_decimal(lesion.volume_ml) / sum(to_decimal(child.volume_ml) for child in children)
        return {exam_id: size * share for exam_id, size in self._sizes.get(parent, {}).items()}

    def _get_size(self, lesion: Lesion) -> Decimal:
        return to_decimal(lesion.volume_ml) if self._rules.method == "volume" else _get_product_mm2(lesion)

    def _create_observation(self, visit: Visit, merged_sizes: SizesByExam) -> Observation:
        target_ml = sum(to_decimal(lesion.volume_ml) for lesion in self.lesions)
        self.non_target_ml.append(to_decimal(visit.volumes_ml.get(Label.CE)) - target_ml)
        new = [lesion for lesion in self.lesions if lesion.is_measurable and lesion.number in self._new_since]
        return Observation(
            SizeMeasurement(visit, sum(map(self._get_size, self.lesions), Decimal())),
            is_measurable=any(lesion.is_measurable for lesion in self.lesions),
            is_resolved=visit.volumes_ml.get(Label.CE) == 0,
            new_lesions=[(self._new_since[lesion.number], lesion) for lesion in new],
            merged_sizes=merged_sizes,
            omitted_sizes=self._omitted_sizes,
        )


class NonEnhancingSum:
    """All NE by volume, or its largest lesions in 2D. A new lesion counts only once a reader has accepted it."""

    def __init__(self, baseline: Visit, max_targets: int, rules: Rules) -> None:
        self._max_targets, self._rules = max_targets, rules
        self._new_since: dict[int, date] = {}
        self.baseline_observation = self.add_visit(baseline, NewLesions(Label.NE))

    def add_visit(self, visit: Visit, new: NewLesions, *, is_excluded: bool = False) -> Observation:
        """Return the observation of `visit` with its `new` lesions. With `is_excluded`, `visit` dates no new lesion."""
        dates = self._new_since
        self._new_since = {
            lesion.number: min((dates.get(parent, visit.date) for parent in lesion.parents), default=visit.date)
            for lesion in new.accepted
            if not is_excluded or dates.keys() & set(lesion.parents)
        }
        volume_ml = visit.volumes_ml.get(Label.NE)
        if self._rules.method == "volume":
            size = to_decimal(volume_ml) - sum(to_decimal(lesion.volume_ml) for lesion in new.unreviewed)
        else:
            unreviewed_mm2 = Counter(map(_get_product_mm2, new.unreviewed))
            products_mm2 = Counter(map(to_decimal, visit.ne_products_mm2)) - unreviewed_mm2
            size = sum(nlargest(self._max_targets, products_mm2.elements()), Decimal())
        measurable = [lesion for lesion in new.accepted if lesion.is_measurable]
        return Observation(
            SizeMeasurement(visit, size),
            is_measurable=bool(visit.ne_products_mm2),
            is_resolved=volume_ml == 0,
            new_lesions=[(self._new_since.get(lesion.number, visit.date), lesion) for lesion in measurable],
        )


def _sum_sizes(parts: Iterable[SizesByExam]) -> SizesByExam:
    total: SizesByExam = {}
    for part in parts:
        total |= {exam_id: total.get(exam_id, 0) + size for exam_id, size in part.items()}
    return total


def _get_product_mm2(lesion: Lesion) -> Decimal:
    return to_decimal(lesion.long_mm) * to_decimal(lesion.short_mm)


def _get_diameters(lesion: Lesion) -> tuple[float, float]:
    return lesion.long_mm or 0, lesion.short_mm or 0
