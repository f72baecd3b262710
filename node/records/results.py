"""Creates result rows and records review decisions on them."""

from db.documents import ResultSummary
from db.states import ReviewState
from db.tables import LabelVolume, Result, utc_now
from node.outputs.summary_reader import read_volumes
from node.site import Site


def create_result_row(site: Site, summary: ResultSummary, inputs_sha256: str, directory: str) -> Result:
    """Return an unsaved, unreviewed result for `summary`, from the images `inputs_sha256`, stored in `directory`."""
    volumes = [LabelVolume(label=label.name, volume_ml=volume_ml) for label, volume_ml in read_volumes(summary).items()]
    return Result(
        directory=directory,
        inputs_sha256=inputs_sha256,
        summary=summary,
        volumes=volumes,
        destinations=[destination.name for destination in site.settings.destinations],
        author="",
        review=ReviewState.UNREVIEWED,
    )


def record_review_decision(site: Site, result: Result, decision: ReviewState) -> None:
    """Record `decision` on `result` in the name of `site.actor`."""
    result.review, result.reviewer, result.reviewed_at, result.awaits_review = decision, site.actor, utc_now(), False
