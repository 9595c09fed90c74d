"""Figures and names as they appear in a sentence."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

_RANGES = dict.fromkeys(("mse", "rmse", "mae", "log_loss"), (0.0, math.inf)) | {"r2": (-math.inf, 1.0)}
_RANGES |= dict.fromkeys(
    ("accuracy", "balanced_accuracy", "roc_auc", "precision", "recall", "f1", "average_precision"), (0.0, 1.0)
)


def figure(value: float | None) -> str:
    """Four significant digits, in full where that is easier to read than an exponent."""
    if value is None or not math.isfinite(value):
        return "–"
    return f"{value:,.0f}" if 999.95 <= abs(value) < 1e12 else f"{value + 0.0:#.4g}"


def interval(metric: str, figures: Mapping[str, Any]) -> str:
    """A mean's interval, cut to the values that the metric can take. Empty if there is none."""
    if figures["low"] is None or figures["high"] is None:
        return ""
    least, most = _RANGES.get(metric.partition(":")[0], (-math.inf, math.inf))
    return f"{figure(max(figures['low'], least))} to {figure(min(figures['high'], most))}"


def listing(names: Sequence[str], most: int = 5) -> str:
    if len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most:,} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
