"""Parsing of series names. Archives can strip separators from a name, so its words may be concatenated."""

import re
from enum import Enum

from pipelines.identification.body_part_names import has_only_other_parts, normalise_name
from pipelines.vocabulary import Role


class Phase(Enum):
    """Whether a series was acquired before or after the contrast agent was injected."""

    BEFORE = "before contrast"
    AFTER = "after contrast"


def _to_words(*patterns: str) -> str:
    """Return a regular expression that matches any of `patterns` with no adjacent letter. Digits may be adjacent."""
    return rf"(?<![a-z])(?:{'|'.join(patterns)})(?![a-z])"


_NOT_STRUCTURAL = {
    "a localizer": rf"locali[sz]|scout|survey|topogram|rep[eé]rage|3 ?-?pl(?:ane)?\b|calib|{_to_words('loc', 'cal')}"
    r"|smart ?brain|ref ?scan",
    "diffusion": rf"diff|dwi|dti|trace|tensor|resolve|adc|\bb ?[0-9]{{3,4}}\b|{_to_words('fa', 'dki')}",
    "perfusion": rf"perf|dynami|{_to_words('pwi', 'dsc', 'dce', 'p?c?asl', 'dyn', 'r?cb[vf]', 'mtt', 'ttp', 'tmax')}",
    "functional MRI": rf"fmri|{_to_words('bold', 'rest')}",
    "susceptibility-weighted": rf"swi|swan|(?<!c)h[ae]+mo|t2 ?\*|t2 ?star|t2w?[ -]?(?:ffe|gre|fl2d)|venobold"
    rf"|{_to_words('medic', 'merge')}|{_to_words('gre', 'ffe')}.*t2|t2.*{_to_words('gre', 'grefil')}",
    "an angiogram": rf"angio|venogra|inhance|{_to_words('tof', 'mr[av]', 'pca', 'twist', 'tricks')}",
    "a fat image": r"^fat ?:|dixon.* (?:f|fat)$",
    "a subtraction": rf"subtr|soustr|sustrac|post ?- ?pre(?![a-z])|minus|{_to_words('sub', 'subs', 'resta')}",
    "a projection": _to_words("m?mip", "minip", "vrt?"),
    "a map or mask": rf"mask|segment|overlay|screen ?save|(?:t[12]|b[01]|field) ?map"
    rf"|{_to_words('maps?', 'mapping', 'seg', 'roi', 'phase')}",
    "spectroscopy": rf"spe[ck]tro|{_to_words('svs', 'csi', 'mrs')}",
    "another weighting": rf"ciss|fiesta|trufi|bffe|stir|{_to_words('dir', 'inv[12]')}",
}
# The digit must not begin another number, as in "post 1mm".
_T, _NO_NUMBER = r"(?:t|(?<![a-z0-9])t )", r"(?![0-9]{2}|mm)"
_T1 = rf"{_T}1{_NO_NUMBER}|mp[ -]?2?rage|spgr|bravo|{_to_words('tfe', 'tfl', 'vibe')}"
_T2 = rf"{_T}2{_NO_NUMBER}|{_to_words('grase')}"
_FLAIR = rf"flair|dark[ -]?fl|da[ -]fl|{_to_words('tirm', 'spcir')}"
_PROTON_DENSITY = _to_words("pdw?(?:tse)?", "dp", "proton")

_AGENT = r"gad\w*|gd|km|kontrast\w*|contrast\w*|varjoaine\w*|c|ce|iv|pdc|mdc|cte|civ|inj\w*"
_WITHOUT = (
    r"pre|prae?|before|prior to|non?|without|w/? ?o(?:ut)?|ohne|vor|sans|avant|sin|antes del?|senza"
    r"|utan|uten|uden|f[oø]re?|ilman|ennen|zonder|voor|sem|(?<!/)s/|bez|przed"
)
# "With and without" and "pre and post" describe the exam, not the series.
_WITH_OR_WITHOUT = r"w(?:ith|/?o|ithout)?"
_BOTH = (
    rf"pre ?[-/&+]? ?post(?: ?(?:{_AGENT})\b)?"
    rf"|{_WITH_OR_WITHOUT} ?(?:and|[-/&+ ]) ?{_WITH_OR_WITHOUT}\b(?: (?:{_AGENT})\b)?"
)
_OTHER_MEANINGS = r"(?:pre|post)[ -]?(?:op|sat|scan|rt|surg|treat|proc|resec|biops|radio|radiat|chemo)\w*"
_OTHER_MEANINGS += r"|brain ?contrast|posterior"
_OTHER_MEANINGS += r"|(?:ohne|sans|sin|utan|uten|uden|pre) ?(?:fs|f[ae]tt? ?sat\w*|sat\w*|spir|mtc?)\b"
_BEFORE = (
    rf"(?<![a-z])(?:{_WITHOUT})[ -]?(?:{_AGENT})(?![a-z])|pre(?:fil)?(?![a-z])|nativ|natif|unenhanced"
    rf"|{_to_words('plain', 'nat', 'ohne', 'sans', 'utan', 'uten', 'uden', 'nc', 'simple')}"
    r"|(?<!\S)-(?:c|km|k|gd)\b|\b(?:c|gd)-(?!\S| dtpa| dota| bopta)|kontrasts[i\u0131]z|kontrast ?oncesi"
)
_AFTER = (
    r"post|gad|[ck]ontrast|varjoaine|dotarem|magnevist|[mp]\w+hance|omniscan|clariscan|enhanced"
    rf"|\+ ?[ck](?![a-z])|(?<![a-z])c ?\+|t1 ?(?:ax|axial|cor|sag|tra)?(?:c|ce|km)(?![a-z])|gd(?![a-z])"
    rf"|(?:tra|ax|cor|sag)gd|{_to_words('c', 'ce', 'km', 'pg', 'pdc', 'mdc', 'cte', 'civ', 'inj', 'injecte', 'mk')}"
)
_NAVIGATION = r"stealth|stryker|brainlab|neuronav|nav(?![a-z])|navig|wand|surgery|planning"
_SMALL_FIELD = rf"orbit|pituit|hypoph|sella|hippo|{_to_words('iacs?', 'iams?', 'khbw')}"


def _matches_name(pattern: str, name: str) -> bool:
    return bool(re.search(pattern, normalise_name(name)))


def parse_other_kind(name: str) -> str:
    """Return the kind of series that `name` indicates if that is none of the four sequences, else an empty string."""
    default = "another body part" if has_only_other_parts(name) else ""
    return next((kind for kind, pattern in _NOT_STRUCTURAL.items() if _matches_name(pattern, name)), default)


def parse_weighting(name: str) -> Role | None:
    """Return the weighting in `name`: T1 (also for "T1 FLAIR"), T2, FLAIR, OTHER for proton density, or None."""
    if _matches_name(_T1, name):
        return Role.T1
    if _matches_name(_FLAIR, name):
        return Role.FLAIR
    if _matches_name(_T2, name):
        return Role.T2
    if _matches_name(_PROTON_DENSITY, name):
        return Role.OTHER
    if parse_phase(name) is Phase.AFTER and _matches_name(f"volum|3d|{_NAVIGATION}", name):
        return Role.T1
    return Role.T2 if _matches_name(r"(?<![a-z])(?:fr)?fse", name) else None


def parse_phase(name: str) -> Phase | None:
    """Return the contrast phase that `name` states, or None."""
    name = re.sub(f"{_BOTH}|{_OTHER_MEANINGS}", " ", name.casefold().replace("_", " "))
    if _matches_name(_BEFORE, name):
        return Phase.BEFORE
    return Phase.AFTER if _matches_name(_AFTER, name) else None


def is_named_as_t1(name: str) -> bool:
    """Return whether `name` indicates T1 weighting, a contrast phase or a navigation series."""
    return parse_weighting(name) is Role.T1 or parse_phase(name) is not None or is_for_navigation(name)


def is_for_navigation(name: str) -> bool:
    """Return whether `name` indicates a surgical navigation series, which is nearly always acquired after contrast."""
    return _matches_name(_NAVIGATION, name)


def is_small_field(name: str) -> bool:
    """Return whether `name` indicates a small field of view, such as the orbits or the pituitary."""
    return _matches_name(_SMALL_FIELD, name)
