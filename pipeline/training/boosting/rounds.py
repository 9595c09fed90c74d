"""Boosting's rounds: a tree for each output, until the validation rows show no more progress."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.training.boosting.grower import Grower, TreeSettings
from pipeline.training.engine import EarlyStopping
from pipeline.training.spec import Replica, Rows

_PATIENCE = 3.0  # in rounds times the learning rate
_SHORTEST, _FASTEST_RATE = 30.0, 0.3  # likewise; and the rate to which it rises for that
_ROUNDS = (50, 1_000)
_CELLS = 4e9  # that all its trees may look at


class Boosted(NamedTuple):
    arrays: dict[str, np.ndarray]  # as a store keeps them, with a tree for each output in every round
    rounds: int


def suited_to(shape: tuple[int, ...], outputs: int, settings: TreeSettings) -> tuple[TreeSettings, int]:
    """And the most rounds. A very small table needs few, and a very large one can afford few, so theirs are longer."""
    rounds = int(np.clip(min(2 * shape[0], _CELLS / (math.prod(shape) * outputs)), *_ROUNDS))
    return replace(settings, learning_rate=max(settings.learning_rate, min(_SHORTEST / rounds, _FASTEST_RATE))), rounds


def boost(
    classes: int, settings: TreeSettings, rounds: int, replica: Replica, after_round: Callable[[], None]
) -> Boosted:
    """Under squared error or log loss. With validation rows, it keeps the best of at most so many rounds."""
    train, held = replica.train, replica.validation
    sides = [_Side(rows, classes) for rows in (train, held) if rows]
    learning, count = sides[0], len(train.x)
    grower = Grower(np.vstack([train.x, held.x]) if held else train.x, count, settings, replica.seed)
    start = learning.constant()
    scores = np.repeat(start[:, None], sum(replica.sizes), axis=1)
    slopes = np.empty((len(start), count, 2))
    trees: list[bytes] = []
    stopping = EarlyStopping(max(10, round(_PATIENCE / settings.learning_rate)), lambda: len(trees))
    for _ in range(rounds):
        learning.write_slopes(scores[:, :count], slopes)
        trees += map(grower.grow, slopes, scores)
        if held and stopping.stops_after(sides[1].loss(scores[:, count:])):
            break
        after_round()
    kept = trees[: stopping.best]
    return Boosted(grower.arrays_of(kept) | {"start": start}, len(kept) // len(start))


class _Side:
    """Some rows' targets, as (outputs, rows). Of two classes, only the second has an output."""

    def __init__(self, rows: Rows, classes: int) -> None:
        self._classes = classes
        self._y = rows.y.T if not classes else (rows.y == np.arange(classes == 2, classes)[:, None])
        self._y = np.ascontiguousarray(self._y, float)
        self._weights = np.ones(len(rows.x)) if rows.weights is None else rows.weights / rows.weights.mean()

    def constant(self) -> np.ndarray:
        sums, count = self._y @ self._weights, len(self._weights)
        if not self._classes:
            return sums / count
        sums = sums.clip(0.5, count - 0.5 * (self._classes == 2))  # a class that these rows lack stays possible
        return np.log(sums / (count - sums) if self._classes == 2 else sums / count)

    def write_slopes(self, scores: np.ndarray, slopes: np.ndarray) -> None:
        predicted = np.exp(scores - self._log_sums(scores)) if self._classes else scores
        slopes[..., 0] = (predicted - self._y) * self._weights
        slopes[..., 1] = predicted * (1 - predicted) * self._weights if self._classes else self._weights

    def loss(self, scores: np.ndarray) -> float:
        if self._classes:
            return float((self._log_sums(scores) - (scores * self._y).sum(axis=0)) @ self._weights)
        return float(np.square(scores - self._y).sum(axis=0) @ self._weights)

    def _log_sums(self, scores: np.ndarray) -> np.ndarray:
        top = scores.max(axis=0) if self._classes > 2 else np.maximum(scores[0], 0)
        sums = np.exp(scores - top).sum(axis=0)
        return top + np.log(sums if self._classes > 2 else sums + np.exp(-top))
