"""The target as a model trains on it, and the way back to its own units."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.results import Prediction


@dataclass(frozen=True, eq=False)
class TargetScale:
    log: bool
    mean: np.ndarray  # (targets,)
    scale: np.ndarray

    @classmethod
    def learn(cls, y: np.ndarray, *, log: bool, standardise: bool) -> Self:
        y = np.log1p(y) if log else y
        if not standardise:
            return cls(log, np.zeros(y.shape[1]), np.ones(y.shape[1]))
        return cls(log, y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1.0))

    def apply(self, y: np.ndarray) -> np.ndarray:
        return ((np.log1p(y) if self.log else y) - self.mean) / self.scale

    def undo(self, output: np.ndarray) -> np.ndarray:
        values = np.asarray(output, np.float64).reshape(len(output), len(self.mean)) * self.scale + self.mean
        with np.errstate(over="ignore"):
            return np.expm1(values) if self.log else values


def balanced_weights(codes: np.ndarray) -> np.ndarray:
    """Row weights under which every class that is present counts alike, as scikit-learn's `balanced`."""
    counts = np.bincount(codes)
    return len(codes) / (np.count_nonzero(counts) * counts[codes])


def regression_prediction(output: np.ndarray, scale: TargetScale) -> Prediction:
    values = scale.undo(output)
    _require_finite(values)
    return Prediction(values)


def network_prediction(output: np.ndarray, form: str, scale: TargetScale | None) -> Prediction:
    if scale:
        return regression_prediction(output, scale)
    _require_finite(output)
    if form == "scores":
        return Prediction(output.argmax(axis=1), decisions=output)
    probabilities = output.astype(np.float64)
    return Prediction(output.argmax(axis=1), probabilities / probabilities.sum(axis=1, keepdims=True))


def _require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise FloatingPointError(
            "the model predicted NaN or infinity; look for extreme feature values, or a column that "
            "it needs unscaled (--raw)"
        )
