"""Classification of a stack's weighting from its timings and its name."""

from dataclasses import dataclass

from pipelines.dicom.header import Contrast
from pipelines.dicom.series import Stack
from pipelines.identification.names import parse_other_kind, parse_weighting
from pipelines.vocabulary import Role

_OTHER_IMAGE_TYPES = {
    "LOCALIZER", "PROJECTION IMAGE", "MIP", "MAXIMUM", "MNIP", "SUB", "SUBTRACTION", "SCREEN SAVE", "MOSAIC",
    "DIFFUSION", "ADC", "TRACEW", "PERFUSION", "ASL", "FMRI", "ANGIO", "TOF", "SWI", "T1 MAP", "T2 MAP", "MASK", "FAT",
}  # fmt: skip


@dataclass(frozen=True)
class Weighting:
    """The weighting of a stack, with the reason that is shown to readers."""

    role: Role
    """T1 includes T1Gd."""
    reason: str
    contradicts_name: bool = False


def get_series_name(stack: Stack) -> str:
    """Return the description of `stack`. The protocol name is only a fallback: maps and masks inherit it."""
    return stack.series.header.description or stack.series.header.protocol_name


def _get_exclusion_reason(stack: Stack) -> str:
    """Return why `stack` is certainly none of the four sequences, or an empty string."""
    contrast, name = stack.contrast, get_series_name(stack)
    if kind := parse_other_kind(name):
        return f"named as {kind}"
    if image_types := _OTHER_IMAGE_TYPES.intersection(contrast.image_type):
        return f"its image type is {min(image_types)}"
    if contrast.component == "phase":
        return "a phase image"
    if contrast.b_value or ("EP" in contrast.technique and "grase" not in name.casefold()):
        return "echo-planar: diffusion, perfusion or functional"
    return ""


def get_possible_weightings(stack: Stack) -> frozenset[Role]:
    """Return the weightings that the name or timings of `stack` suggest, or all for an original that has neither."""
    if _get_exclusion_reason(stack):
        return frozenset()
    role, by_name = classify_weighting(stack).role, parse_weighting(get_series_name(stack))
    if by_name is None and _classify_timings(stack.contrast) is None and "DERIVED" not in stack.contrast.image_type:
        return frozenset({Role.T1, Role.T2, Role.FLAIR})
    return frozenset({role, by_name or role} - {Role.OTHER})


def classify_weighting(stack: Stack) -> Weighting:
    """Return the weighting of `stack`. Its timings take precedence over its name."""
    contrast, name = stack.contrast, get_series_name(stack)
    if reason := _get_exclusion_reason(stack):
        return Weighting(Role.OTHER, reason)
    by_name, by_timings = parse_weighting(name), _classify_timings(contrast)
    if by_timings is None:
        reason = f"named as {by_name.name}" if by_name else "neither name nor timings fit"
        return Weighting(by_name or Role.OTHER, reason)
    timings = _format_timings(contrast)
    if by_timings is Role.OTHER:
        return Weighting(by_timings, f"{timings} fit none of T1, T2 and FLAIR")
    if by_name is by_timings or by_name is None:
        return Weighting(by_timings, f"{by_timings.name} by {'name and ' if by_name else ''}timings ({timings})")
    # Some scanners omit the inversion time. Without it, the timings of a FLAIR are those of a T2.
    if (by_name, by_timings) == (Role.FLAIR, Role.T2) and (contrast.repetition_ms or 0) >= 4500:
        return Weighting(by_name, f"named as FLAIR, which {timings} allow")
    return Weighting(by_timings, f"{by_timings.name} by timings ({timings}), against its name", contradicts_name=True)


def _classify_timings(contrast: Contrast) -> Role | None:
    """Return the weighting that the timings in `contrast` imply, or None if they are missing or inconclusive."""
    repetition_ms, echo_ms, inversion_ms = contrast.repetition_ms, contrast.echo_ms, contrast.inversion_ms
    if not repetition_ms or not echo_ms:
        return None
    if ("GR" in contrast.technique and "SE" not in contrast.technique) or echo_ms < 5:
        is_balanced = repetition_ms < 15 and (contrast.flip_degrees or 0) >= 40
        return Role.T1 if echo_ms < 11 and not is_balanced else Role.OTHER
    if echo_ms >= 60:
        if inversion_ms:
            return Role.FLAIR if inversion_ms >= 1300 else Role.OTHER
        if "IR" in contrast.technique:
            return Role.FLAIR if repetition_ms >= 4500 else None
        return Role.T2 if repetition_ms >= 900 else None
    if inversion_ms and inversion_ms > 50:
        return Role.T1 if 300 <= inversion_ms < 1400 and echo_ms <= 45 else Role.OTHER
    if repetition_ms <= 1100:
        return Role.T1 if echo_ms <= 35 else None
    return None if "IR" in contrast.technique or repetition_ms < 1500 else Role.OTHER


def _format_timings(contrast: Contrast) -> str:
    values = {"TR": contrast.repetition_ms, "TE": contrast.echo_ms, "TI": contrast.inversion_ms}
    return ", ".join(f"{name} {value:.0f}" for name, value in values.items() if value) + " ms"
