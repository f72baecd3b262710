"""Converts a site's series rules and a patient's previous result to the preferences for series selection."""

from db.documents import ResultSummary
from node.settings import Settings
from pipelines.identification.preferences import NameRule, Preferences, PreviousSeries
from pipelines.vocabulary import Role


def build_preferences(settings: Settings, previous_result: ResultSummary | None = None) -> Preferences:
    """Return the preferences from the series rules in `settings` and the series of `previous_result`."""
    previous = previous_result.series if previous_result else {}
    return Preferences(
        tuple(NameRule(rule.name, rule.role) for rule in settings.series_rules),
        {Role(role): PreviousSeries(series.description, max(series.spacing_mm)) for role, series in previous.items()},
    )
