"""Boosting's rounds: a tree for each output, until the validation rows show no more progress."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.training.boosting.grower import Grower, TreeSettings
from pipeline.training.boosting.losses import Loss
from pipeline.training.engine import EarlyStopping
from pipeline.training.spec import Replica

_PATIENCE = 3.0  # in rounds times the learning rate
_SHORTEST, _FASTEST_RATE = 30.0, 0.3  # likewise; and the rate to which it rises for that
_FOR_QUANTILES = TreeSettings(max_leaf_nodes=8, max_features=0.6, min_child_weight=20)  # a tail takes many rows to see
_ROUNDS = (50, 1_000)
_CELLS = 4e9  # that all its trees may look at


class Boosted(NamedTuple):
    arrays: dict[str, np.ndarray]  # as a store keeps them, with a tree for each output in every round
    rounds: int


def suited_to(shape: tuple[int, ...], outputs: int, *, has_quantiles: bool = False) -> tuple[TreeSettings, int]:
    """And the most rounds. A very small table needs few, and a very large one can afford few, so theirs are longer."""
    rounds = int(np.clip(min(2 * shape[0], _CELLS / (math.prod(shape) * outputs)), *_ROUNDS))
    usual = _FOR_QUANTILES if has_quantiles else TreeSettings()
    return replace(usual, learning_rate=max(usual.learning_rate, min(_SHORTEST / rounds, _FASTEST_RATE))), rounds


def boost(
    loss: Loss, settings: TreeSettings, rounds: int, replica: Replica, after_round: Callable[[], None]
) -> Boosted:
    """With validation rows, it keeps the best of at most so many rounds."""
    train, held = replica.train, replica.validation
    sides = [loss(rows) for rows in (train, held) if rows]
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
        if held and stopping.stops_after(sides[1].total(scores[:, count:])):
            break
        after_round()
    kept = trees[: stopping.best]
    return Boosted(grower.arrays_of(kept) | {"start": start}, len(kept) // len(start))
