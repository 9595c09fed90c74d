"""Signs of a spoiled table that need no model: values unlike the old ones, and rows that are lost or repeated."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import bdtr, pdtr

from pipeline.scoring.comparisons import HARMED, SURELY

FEWEST_ROWS = 10  # to compare two models on
_STRANGE, _ODD, _WILD = 0.1, 0.5, 5  # in ranges of the old values, from their nearer end
_LONG_STEP = 1.25  # times the longest between two old periods
_FEWEST_OLD, _FEWEST_MOVED = 5, 3  # rows
_LEADING = 0.1  # of the old rows. A steady trend takes four times as many from strange values to odd ones
_TAIL = 0.2  # the share of the old values that say how heavy their tail is
_DWINDLED, _HARDLY = 0.1, 1e-6  # of the expected rows of a class. Rows of one day are far from independent
_MOST_ODD = 32  # rows of one group, whose chances are worked out


class Oddity(NamedTuple):
    chance: float  # of the like in a sound row
    reason: str


class Beside:
    """Some rows' numbers beside those of `old` ones. Both are (rows, columns), and in order of time."""

    def __init__(self, names: Sequence[str], old: np.ndarray, new: np.ndarray) -> None:
        self._names, self._old, self._new = names, old, new

    def is_ordinary(self, chosen: np.ndarray, periods_ahead: np.ndarray) -> bool:
        """Whether none is wild, and most have only values in range, to which steps of the usual length led."""
        if len(self._old) < _FEWEST_OLD or (self._outside[chosen] > _WILD).any():
            return False
        longest = np.fmax.reduce(np.abs(np.diff(self._old, axis=0)))
        has_jumped = np.abs(self._new - self._old[-1]) > _LONG_STEP * np.outer(periods_ahead, longest)
        is_strange = (self._outside > _STRANGE) | (has_jumped & (longest > 0))
        return bool(is_strange[chosen].any(axis=1).mean() <= 0.5)

    def moved(self, multiples: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """The columns that have jumped to odd values and stayed there, where the loss has these `multiples`.

        Trees and `tabular` do not extrapolate, so another unit harms them without making them miss badly. A season or
        a trend differs by the many rows that lead there.
        """
        if len(self._old) < _FEWEST_OLD:
            return np.zeros(len(self._names), bool)
        is_odd = self._outside > _ODD
        odd = is_odd.sum(axis=0)
        is_since = periods[:, None] >= periods[is_odd.argmax(axis=0)]
        leading = ((self._outside > _STRANGE) & ~is_since).sum(axis=0)
        has_jumped = leading <= _LEADING * len(self._old)
        has_stayed = (odd >= _FEWEST_MOVED) & (odd > is_since.sum(axis=0) / 2)
        return has_jumped & has_stayed & (multiples @ is_odd > HARMED * odd)

    def oddities(self, is_missed: np.ndarray, has_moved: np.ndarray | bool = False) -> list[Oddity]:
        """Of rows with a wild value; or an odd one, if the model has badly `missed` them or its column has `moved`."""
        if len(self._old) < _FEWEST_OLD:
            return []
        is_odd = self._outside > np.where(is_missed[:, None] | has_moved, _ODD, _WILD)
        for column in np.flatnonzero(is_odd.any(axis=0)).tolist():
            is_odd[:, column] &= _shows_a_scale(self._filled(column))
        outside = np.where(is_odd, self._outside, 0)
        rows = np.argsort(-outside.max(axis=1, initial=0), kind="stable")[: min(_MOST_ODD, is_odd.any(axis=1).sum())]
        return [self._oddity(row, int(outside[row].argmax())) for row in rows]

    def example(self, row: int) -> str:
        """Its value that is farthest out of range, if any is."""
        if len(self._old) < _FEWEST_OLD or not (self._outside[row] > _STRANGE).any():
            return ""
        return self._oddity(row, int(self._outside[row].argmax())).reason

    @cached_property
    def _outside(self) -> np.ndarray:
        """In ranges. A gap is inside, as is anything in a column that never varied."""
        low, high = np.fmin.reduce(self._old), np.fmax.reduce(self._old)
        width = np.where(high > low, high - low, np.inf)
        return np.nan_to_num(np.maximum(low - self._new, self._new - high) / width)

    def _filled(self, column: int) -> np.ndarray:
        values = self._old[:, column]
        return values[~np.isnan(values)]

    def _oddity(self, row: int, column: int) -> Oddity:
        old, value = self._filled(column), self._new[row, column]
        middle = np.median(old)
        chance = len(self._names) * _chance_beyond(np.abs(old - middle), abs(value - middle))
        if value == 0 and self._outside[row, column] > _ODD:  # which stands for a gap, however few the old rows are
            chance = 0.0
        where = f"where the old rows run from {old.min():g} to {old.max():g}"
        return Oddity(chance, f"a row has {self._names[column]!r} = {value:g}, {where}")


class ClassCounts(NamedTuple):
    """Of some rows, by class."""

    found: np.ndarray
    expected: np.ndarray


def lost_class(parts: Sequence[ClassCounts], classes: Sequence[str], rows: str) -> str:
    """Words for a class that has all but gone from these `rows`, if one has."""
    found, expected = (np.sum(side, axis=0) for side in zip(*parts, strict=True))
    for code in np.flatnonzero((found <= _DWINDLED * expected) & (pdtr(found, expected) < _HARDLY)).tolist():
        return (
            f"{found[code]:,} of {found.sum():,} {rows} have the class {classes[code]!r}, "
            f"where about {expected[code]:,.0f} were to be expected"
        )
    return ""


def lost_rows(rows: int, new: int, before: int) -> Oddity | None:
    """A table of mostly `new` rows is another window, and may well be shorter."""
    if rows >= before / 2 or new > max(FEWEST_ROWS, rows / 2) or (chance := bdtr(rows, rows + before, 0.5)) >= SURELY:
        return None
    return Oddity(chance, f"only {rows:,} rows are left, and the current model was trained on {before:,}")


def repeated_rows(seen: np.ndarray, unseen: np.ndarray) -> Oddity | None:
    """From rows' digests. Copies fall on both sides of a split, and the inflated score would bar honest tables."""
    allowed = max(len(seen) / 2, FEWEST_ROWS)
    if len(unseen) <= allowed:
        return None
    digests, counts = np.unique(seen, return_counts=True)
    copied = int(np.isin(digests[counts == 1], unseen).sum())
    if copied <= allowed:
        return None
    return Oddity(0.0, f"{copied:,} of the {len(seen):,} rows that the current model saw are now repeated")


def _shows_a_scale(values: np.ndarray) -> bool:
    """A column that is mostly zero, like snowfall, has not."""
    return bool(np.mean(values == np.median(values)) < 0.5)


def _chance_beyond(distances: np.ndarray, distance: float) -> float:
    """Under a Pareto tail with Hill's estimate, which allows for that estimate's error. Most tails are lighter."""
    ordered = np.sort(distances[distances > 0])[::-1]
    count = min(len(ordered) - 1, max(_FEWEST_OLD, round(_TAIL * len(distances))))
    if count < 2 or distance <= ordered[count] or not (excess := np.log(ordered[:count] / ordered[count]).sum()):
        return 1 / (len(distances) + 1)
    return count / len(distances) * (1 + math.log(distance / ordered[count]) / excess) ** -count
