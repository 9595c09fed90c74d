"""Prediction intervals: a centre, plus and minus a radius times the row's difficulty. `calibration.py` learns them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from pipeline.base.messages import Caution, Warn
from pipeline.data.traits import KEY_BITS, Traits
from pipeline.models.portable.trees import BoostingRegressor
from pipeline.results import Prediction
from pipeline.scoring.metrics import Tested

OVERALL = ("coverage", "width")
FIFTHS = ("easiest", "hardest")
METRICS = (*OVERALL, *(f"{name}_{fifth}" for fifth in FIFTHS for name in OVERALL))
_TREES = "difficulty/"
WITHHELD = Caution(
    "bounds-withheld",
    "Bounds are withheld: made in the same way for the latest training rows, they missed far too many. The errors "
    "change faster than an interval can follow. Give the model what changes them, such as a lag of the target.",
)
_UNLIKE_TRAINING = Caution(
    "no-bounds-for-some-rows",
    "Rows with a category or a gap that training lacked get no bounds, since too few such rows could be held out.",
)


@dataclass(frozen=True, eq=False)
class Calibration:
    """Arrays have the targets on their last axis. Before format 3 it had only the first two fields."""

    radius: np.ndarray  # on the scale that the model trains on; NaN for no interval
    log: bool | np.ndarray  # that scale is log(1 + y)
    floor: np.ndarray | None = None  # below which no bound goes
    known: np.ndarray | None = None  # the keys of training's categories. A row with another is a *stranger*
    complete: np.ndarray | None = None  # the columns of numbers that had no gap. One in those gets no bounds
    strangers_radius: np.ndarray | float = math.nan
    least_spread: np.ndarray | None = None  # if the outer quantiles give the centre and the difficulty
    backtest: np.ndarray | None = None  # the coverage for which the bounds are withheld
    trees: Mapping[str, np.ndarray] = field(default_factory=dict)  # of the difficulty's logarithm

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        trees = {name.removeprefix(_TREES): each for name, each in arrays.items() if name.startswith(_TREES)}
        return cls(**{name: each for name, each in arrays.items() if not name.startswith(_TREES)}, trees=trees)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        own = {name: each for name in self.__dataclass_fields__ if (each := getattr(self, name)) is not None}
        trees = {_TREES + name: each for name, each in own.pop("trees").items()}
        return {name: np.asarray(each) for name, each in own.items()} | trees

    def around(self, prediction: Prediction, traits: Callable[[], Traits], warn: Warn) -> Prediction:
        """`traits` are those of its rows."""
        centre, spread = self.centre_and_spread(prediction)
        radius = np.broadcast_to(self.radius, centre.shape)
        if self.complete is not None:
            own = traits()
            spread = spread * self._difficulty(own, centre)
            radius = np.where(are_strangers(own, self.known)[:, None], self.strangers_radius, radius)
            radius[np.isnan(own.numbers[:, self.complete]).any(axis=1)] = np.nan
            if np.isnan(radius).any():
                warn(_UNLIKE_TRAINING)
        if self.backtest is not None:
            warn(WITHHELD)
        ends = np.stack([centre - radius * spread, centre + radius * spread], axis=1)
        with np.errstate(over="ignore"):
            ends = np.expm1(ends) if self.log else ends
        return replace(prediction, bounds=ends if self.floor is None else np.maximum(ends, self.floor))

    def centre_and_spread(self, prediction: Prediction) -> tuple[np.ndarray, Any]:
        if self.least_spread is None:
            return self.scaled(prediction.values), 1.0
        assert prediction.quantiles is not None
        low, high = self.scaled(prediction.quantiles[:, :1]), self.scaled(prediction.quantiles[:, -1:])
        return (low + high) / 2, np.maximum((high - low) / 2, self.least_spread)

    def scaled(self, values: np.ndarray) -> np.ndarray:
        return np.log1p(np.maximum(values, -1 + 1e-12)) if self.log else values

    def _difficulty(self, traits: Traits, centre: np.ndarray) -> Any:
        return np.exp(self._model.predict(clues(traits, centre))).reshape(centre.shape) if self.trees else 1.0

    @cached_property
    def _model(self) -> BoostingRegressor:
        return difficulty_model(self.trees)


def clues(traits: Traits, centre: np.ndarray) -> np.ndarray:
    """What the difficulty is a function of."""
    return np.hstack([centre, traits.matrix])


def difficulty_model(trees: Mapping[str, np.ndarray]) -> BoostingRegressor:
    return BoostingRegressor({"features": int(trees["columns"]), "loss": ""}, trees)


def are_strangers(traits: Traits, known: np.ndarray | None) -> np.ndarray:
    """A column that has no known category does not count."""
    if known is None:
        return np.zeros(len(traits.keys), bool)
    keys = traits.keys[:, np.unique(known >> KEY_BITS)]
    return np.isin(keys, known).sum(axis=1) < keys.shape[1]


def fewest_rows(level: float) -> int:
    return math.ceil(round(level / (1 - level), 9))


def scores(tested: Tested) -> dict[str, float]:
    """Over the rows that have an interval, each counted once, and with several targets the mean of theirs.

    The easiest fifth has the narrowest intervals or, among equal ones, the lowest predictions.
    """
    bounds = tested.prediction.bounds
    if bounds is None or not (known := ~np.isnan(bounds).any(axis=(1, 2))).any():
        return dict.fromkeys(METRICS, math.nan)
    actual, low, high = tested.actual[known], bounds[known, 0], bounds[known, 1]
    figures = np.array([(low <= actual) & (actual <= high), high - low])
    order = np.lexsort([tested.prediction.values[known], figures[1].astype(np.float32)], axis=0)
    ordered, fifth = np.take_along_axis(figures, order[None], axis=1), math.ceil(len(actual) / 5)
    means = [part.mean(axis=(1, 2)) for part in (ordered, ordered[:, :fifth], ordered[:, -fifth:])]
    return dict(zip(METRICS, np.concatenate(means).tolist(), strict=True))
