"""Lesions that have appeared since the baseline. They count only once a reader has accepted them as new."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

from pipelines.measurement.lesion_types import Lesion, LesionStatus
from pipelines.quality.findings import FindingCode, QualityFinding, Severity
from pipelines.response.rules import Category, Suggestion
from pipelines.response.visits import Visit
from pipelines.vocabulary import Label


def get_present_lesions(visit: Visit, label: Label = Label.CE) -> list[Lesion]:
    """Return the lesions of `visit` with `label`, except those that are gone or have merged into another."""
    return [lesion for lesion in visit.get_lesions(label) if lesion.volume_ml]


def format_lesions(lesions: Iterable[Lesion]) -> str:
    """Return the names and volumes of `lesions`, as in "L1 (2.00 mL), L2 (0.50 mL)"."""
    return ", ".join(f"{lesion.name} ({lesion.volume_ml:.2f} mL)" for lesion in lesions)


def _select_descendants(lesions: Iterable[Lesion], ancestors: Collection[Lesion]) -> list[Lesion]:
    """Return the `lesions` whose parents are all among `ancestors`."""
    numbers = {lesion.number for lesion in ancestors}
    return [lesion for lesion in lesions if lesion.parents and numbers.issuperset(lesion.parents)]


@dataclass
class NewLesions:
    """The new lesions of one label, as of the last visit that was added."""

    label: Label
    unreviewed: list[Lesion] = field(default_factory=list)
    accepted: list[Lesion] = field(default_factory=list)
    _deferred: list[Lesion] = field(default_factory=list)
    """Small FLAIR foci are common, so the review of a new NE lesion is deferred until it is measurable."""

    def add_visit(self, visit: Visit) -> None:
        """Update `unreviewed` and `accepted` with the lesions of `visit`, the next in date order."""
        lesions = get_present_lesions(visit, self.label)
        appeared = [lesion for lesion in lesions if lesion.status is LesionStatus.NEW]
        if not (appeared or self.unreviewed or self.accepted or self._deferred):
            return
        appeared += _select_descendants(lesions, self.unreviewed + self._deferred)
        self._deferred = [lesion for lesion in appeared if self.label is Label.NE and not lesion.is_measurable]
        appeared = [lesion for lesion in appeared if lesion not in self._deferred]
        newly_accepted = [lesion for lesion in appeared if visit.is_accepted_as_new(lesion)]
        self.unreviewed = [lesion for lesion in appeared if lesion not in newly_accepted]
        self.accepted = _select_descendants(lesions, self.accepted) + newly_accepted

    def accept_parents(self, later: NewLesions) -> bool:
        """Accept the unreviewed parents of `later.accepted`, from the next visit, and return whether there were any."""
        parents = {parent for lesion in later.accepted for parent in lesion.parents}
        late = [lesion for lesion in self.unreviewed if lesion.number in parents]
        self.unreviewed = [lesion for lesion in self.unreviewed if lesion not in late]
        self.accepted = self.accepted + late  # not in place: shallow copies share the list
        return bool(late)

    @property
    def measurable(self) -> list[Lesion]:
        """The measurable new lesions, accepted or not."""
        return [lesion for lesion in self.accepted + self.unreviewed if lesion.is_measurable]

    def request_review(self) -> Suggestion | None:
        """Return the suggestion that names the unreviewed lesions, or None if there are none."""
        if not self.unreviewed:
            return None
        text = "{} is new, and no reader has yet confirmed that it is tumour."
        messages = ((lesion.name, text.format(format_lesions([lesion]))) for lesion in self.unreviewed)
        findings = tuple(
            QualityFinding(FindingCode.NEW_LESION, Severity.REVIEW, message, name, name) for name, message in messages
        )
        return Suggestion(Category.NEW_FOCUS, text.format(format_lesions(self.unreviewed)), review_findings=findings)

    def qualify_suggestion(self, suggestion: Suggestion) -> Suggestion:
        """Return the review request for any unreviewed lesions, unless `suggestion` is progression without them."""
        if (request := self.request_review()) is None:
            return suggestion
        if not suggestion.is_progression:
            return request
        notes = (replace(finding, severity=Severity.INFO) for finding in request.review_findings)
        return suggestion.add_findings(*notes)


type NewLesionsByLabel = dict[Label, NewLesions]
