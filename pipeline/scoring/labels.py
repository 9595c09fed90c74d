"""Whether the labels of new rows can be on the scale of those that a model has seen."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

FEWEST_ROWS = 10  # to compare two models on, and so to show that the world has changed
_OTHER_UNIT = 10  # times the spread
_RANGES_AWAY = 2  # from the nearer end of the old labels' range
_FEWEST_OLD = 5
_TAIL = 0.2  # the share of the old labels that say how heavy their tail is


class OddLabels(NamedTuple):
    reason: str
    chance: float  # of such labels among honest ones


def spread_of(y: np.ndarray) -> list[float]:
    """Of each target: its mean distance from its median."""
    return np.abs(y - np.median(y, axis=0)).mean(axis=0).tolist()


def odd_labels(names: Sequence[str], old: np.ndarray, new: np.ndarray, spread: Sequence[float]) -> OddLabels | None:
    """`old` and `new` are (rows, targets), the newest last. `spread` is what training recorded, if anything."""
    for place, name in enumerate(names):
        if len(new) > max(len(old), FEWEST_ROWS) and (before := spread[place] if spread else 0):
            found = _in_another_unit(name, spread_of(new)[place] / before)
        else:
            found = _far_out(name, old[:, place], new[:, place])
        if found:
            return found
    return None


def _in_another_unit(name: str, ratio: float) -> OddLabels | None:
    if 1 / _OTHER_UNIT < ratio < _OTHER_UNIT:
        return None
    return OddLabels(f"the new values of {name!r} vary {ratio:.3g} times as much as the old, as in another unit", 0.0)


def _far_out(name: str, old: np.ndarray, new: np.ndarray) -> OddLabels | None:
    """Many such labels are a new level, to compare the models on. A few stop counting as other rows follow them."""
    if len(old) < _FEWEST_OLD or not len(new):
        return None
    low, high, middle = old.min(), old.max(), np.median(old)
    reach = _RANGES_AWAY * (high - low)
    is_far = (new < low - reach) | (new > high + reach)
    if is_far.sum() > FEWEST_ROWS:
        ratio = spread_of(new[is_far, None])[0] / (spread_of(old[:, None])[0] or math.inf)
        return _in_another_unit(name, max(1, ratio))
    if not is_far[-FEWEST_ROWS:].any():
        return None
    farthest = new[np.abs(new - middle).argmax()]
    reason = f"a new row has {name!r} = {farthest:g}, where the old ones run from {low:g} to {high:g}"
    return OddLabels(reason, len(new) * _chance_beyond(np.abs(old - middle), abs(farthest - middle)))


def _chance_beyond(distances: np.ndarray, distance: float) -> float:
    """Under a Pareto tail with Hill's estimate, which allows for that estimate's error. Most tails are lighter."""
    ordered = np.sort(distances[distances > 0])[::-1]
    count = min(len(ordered) - 1, max(_FEWEST_OLD, round(_TAIL * len(distances))))
    if count < 2 or not (excess := np.log(ordered[:count] / ordered[count]).sum()):
        return 1 / (len(distances) + 1)
    return count / len(distances) * (1 + math.log(distance / ordered[count]) / excess) ** -count
