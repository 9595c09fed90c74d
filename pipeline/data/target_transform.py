"""The target as a model trains on it, and the way back to its own units."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pipeline.base.messages import counted
from pipeline.errors import InputError
from pipeline.results import IN_TARGET_UNITS, Prediction


@dataclass(frozen=True, eq=False)
class TargetTransform:
    log: bool | np.ndarray  # an array when it comes from a store
    mean: np.ndarray  # (targets,)
    scale: np.ndarray
    quantiles: int | np.ndarray = 0  # how many the model predicts
    is_floored: bool | np.ndarray = False  # none of those is negative

    @classmethod
    def learn(cls, y: np.ndarray, *, log: bool, standardise: bool) -> Self:
        y = np.log1p(y) if log else y
        if not standardise:
            return cls(log, np.zeros(y.shape[1]), np.ones(y.shape[1]))
        return cls(log, y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1.0))

    def apply(self, y: np.ndarray) -> np.ndarray:
        return ((np.log1p(y) if self.log else y) - self.mean) / self.scale

    def undo(self, prediction: Prediction) -> Prediction:
        given = np.reshape(prediction.values, (len(prediction.values), math.prod(np.shape(prediction.values)[1:])))
        if given.shape[1] != (self.quantiles or len(self.mean)):
            raise InputError(_wrong_width(given.shape[1], int(self.quantiles), len(self.mean)))
        outputs = prediction.outputs | {"values": given}
        for name in outputs.keys() & IN_TARGET_UNITS:
            unscaled = np.asarray(outputs[name], np.float64) * self.scale + self.mean
            with np.errstate(over="ignore"):
                outputs[name] = np.expm1(unscaled) if self.log else unscaled
        require_finite(outputs["values"])
        if self.quantiles:
            return Prediction.of_quantiles(outputs["values"].clip(0 if self.is_floored else -np.inf))
        return Prediction(**outputs)


def _wrong_width(given: int, quantiles: int, targets: int) -> str:
    wanted = f"--quantiles names {quantiles}" if quantiles else f"the table has {counted(targets, 'target')}"
    remedy = "Give it one output for each." if quantiles else "If they are quantiles, name them with --quantiles."
    return f"it predicts {counted(given, 'number')} for each row, and {wanted}. {remedy}"


def balanced_weights(codes: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Row weights under which every class that is present counts alike, as scikit-learn's `balanced`."""
    sizes = np.bincount(codes, weights)
    factors = sizes.sum() / (np.count_nonzero(sizes) * np.where(sizes > 0, sizes, 1))
    return factors[codes] if weights is None else factors[codes] * weights


def require_finite(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise FloatingPointError(
            "the model predicted NaN or infinity; look for extreme feature values, or a column that "
            "it needs unscaled (--raw)"
        )
