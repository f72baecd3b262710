"""Exact decimal comparison of sizes, and the formatting of their changes."""

from decimal import Decimal


def to_decimal(value: float | None) -> Decimal:
    """Return `value` exactly as it is reported, or 0 for None. In binary floats, 7 is less than 40 % more than 5."""
    return Decimal(str(value or 0))


def has_risen(value: Decimal, reference: Decimal, percent: Decimal) -> bool:
    """Return whether `value` is at least `percent` above `reference`."""
    return value > reference and 100 * value >= (100 + percent) * reference


def has_fallen(value: Decimal, reference: Decimal, percent: Decimal) -> bool:
    """Return whether `value` is at least `percent` below `reference`."""
    return value < reference and 100 * value <= (100 - percent) * reference


def compute_percent_change(value: Decimal, reference: Decimal) -> float | None:
    """Return the change from `reference` to `value` in percent, or None if `reference` is 0.

    The result is truncated to one decimal, so that 39.99 % is never displayed as 40 %.
    """
    return int(1000 * (value - reference) / reference) / 10 if reference else None


def format_comparison(value: Decimal, reference: Decimal, unit: str, reference_name: str) -> str:
    """Format `value` against `reference` in `unit`, as in "7.00 mL, +40.0 % on the nadir of 5.00 mL"."""
    digits, percent = 2 if unit == "mL" else 0, compute_percent_change(value, reference)
    relation = "against" if percent is None else f"{percent:+.1f} % on"
    return f"{value:.{digits}f} {unit}, {relation} {reference_name} of {reference:.{digits}f} {unit}"
