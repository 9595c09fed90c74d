"""Figures and names as they appear in a sentence."""

import math
from collections.abc import Sequence


def figure(value: float | None) -> str:
    """Four significant digits, in full where that is easier to read than an exponent."""
    if value is None or not math.isfinite(value):
        return "–"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e10 else f"{value + 0.0:.4g}"


def listing(names: Sequence[str], most: int = 5) -> str:
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
