"""Cross-conformal prediction intervals: a prediction, plus and minus a quantile of errors on held-out folds."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.results import Prediction
from pipeline.scoring.metrics import Tested

METRICS = ("coverage", "width")


@dataclass(frozen=True, eq=False)
class Calibration:
    radius: np.ndarray  # (targets,), on the scale that the model trains on; NaN for no interval
    log: bool  # that scale is log(1 + y)

    @classmethod
    def learn(cls, held_out: Tested, level: float, *, log: bool) -> Self:
        """The quantile leaves room for one more row, whose error may be the largest of all."""
        errors = np.abs(_scaled(held_out.actual, log) - _scaled(held_out.prediction.values, log))
        weights = np.ones(len(errors)) if held_out.weights is None else held_out.weights
        wanted, radius = _weight_to_cover(weights, level), []
        for column in errors.T:
            order = np.argsort(column)
            place = np.searchsorted(np.cumsum(weights[order]), wanted)
            radius.append(column[order[place]] if place < len(order) else np.nan)
        return cls(np.array(radius), log)

    def around(self, prediction: Prediction) -> Prediction:
        ends = _scaled(prediction.values, self.log)[:, None] + np.outer([-1, 1], self.radius)
        with np.errstate(over="ignore"):
            return replace(prediction, bounds=np.expm1(ends) if self.log else ends)


def suffices(weights: np.ndarray, level: float) -> bool:
    """Whether held-out rows of these weights can calibrate the level."""
    return bool(weights.any()) and _weight_to_cover(weights, level) <= weights.sum()


def fewest_rows(level: float) -> int:
    return math.ceil(round(level / (1 - level), 9))


def scores(tested: Tested) -> dict[str, float]:
    """Over the rows that have an interval, and with several targets the mean of theirs."""
    bounds = tested.prediction.bounds
    if bounds is None or not (known := ~np.isnan(bounds[:, 0, 0])).any():
        return dict.fromkeys(METRICS, math.nan)
    actual, _, weights = tested.take(known)
    low, high = bounds[known, 0], bounds[known, 1]
    figures = (low <= actual) & (actual <= high), high - low
    return {
        name: float(np.average(each.mean(axis=1), weights=weights)) for name, each in zip(METRICS, figures, strict=True)
    }


def _weight_to_cover(weights: np.ndarray, level: float) -> float:
    """The row to come is drawn by weight, so it weighs more than the mean. Rounding must not ask for a further row."""
    return level * (weights.sum() + weights @ weights / weights.sum()) * (1 - 1e-12)


def _scaled(values: np.ndarray, log: bool) -> np.ndarray:
    return np.log1p(np.maximum(values, -1 + 1e-12)) if log else values
