"""Keys by which a store knows a row that was rounded, recast or relabelled. Stores keep them, so they never change.

Each number falls into a cell of a coarse decimal grid, which rounding to finer places does not leave. A key's upper
bits stand for the row's features, and the others for its targets.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import pandas as pd

from pipeline.data.dataset import Dataset, Features
from pipeline.data.drift import columns_in
from pipeline.data.input import Input
from pipeline.data.row_hashes import float_bits, mixed, places_among, text_bits

_TARGET_BITS = np.uint64(24)
_MOST_FEATURES, _MOST_TARGETS = 32, 4
_MOST_ROUNDED = 8  # features with fractions. Each may lie on the edge of a cell
_MOST_EDGES = 4  # of one row, on both sides of which it is looked for
_UNUSED = 127  # an exponent whose one cell holds every value
_EXACT = 2**24  # whole numbers up to it survive float32
_DISTINCT = 0.8  # the share of keys that must be, if they leave out some features
_SAMPLED_ROWS = 1_000
_ROWS_AT_ONCE = 16_384


@dataclass(frozen=True, eq=False)
class Values:
    """Of some rows. A *grid* has the exponent of each number's cells."""

    names: list[str]
    columns: list[np.ndarray]  # of numbers: features in the order of their names, and then a regression's targets
    features: int  # how many of the columns are features
    labels: np.ndarray  # the part of each key that comes from its time, its categories and its class
    is_whole: bool  # they are all that the model is given, and not, say, nothing of an image

    @classmethod
    def of(cls, own: Input, dataset: Dataset) -> Self:
        columns = columns_in(own.x, own.schema, slice(None))
        found = {name: values for name, values, is_number in columns if is_number}
        features = sorted(found)
        labels = sum(_labels(own, dataset), np.zeros(len(dataset), np.uint64)) << _TARGET_BITS
        numbers = [found[name] for name in features]
        if isinstance(own.x, Features):
            is_whole = all(column.kind != "date" for column in own.schema.features)
        else:
            is_whole = bool(own.columns or features)
        if classes := dataset.schema.classes:
            return cls(features, numbers, len(features), labels + _for_targets(text_bits(classes))[dataset.y], is_whole)
        return cls([*features, *dataset.schema.targets], [*numbers, *dataset.y.T], len(features), labels, is_whole)

    def at(self, rows: np.ndarray, columns: Iterable[int] | None = None) -> np.ndarray:
        """(rows, columns)"""
        chosen = self.columns if columns is None else [self.columns[each] for each in columns]
        return np.array([each[rows] for each in chosen]).reshape(len(chosen), len(rows)).T

    def grid(self, rows: np.ndarray) -> np.ndarray:
        """Cells of a thirtieth to a third of the interquartile range, and of at most 1 for whole numbers."""
        ordered = np.sort(self.at(rows[:: -(-len(rows) // _SAMPLED_ROWS)]), axis=0)
        last = np.maximum(np.isfinite(ordered).sum(axis=0) - 1, 0)
        places = np.outer([0, 0.25, 0.75, 1], last).round().astype(int)
        low, lower, upper, high = np.nan_to_num(np.take_along_axis(ordered, places, axis=0))
        spread = np.where(upper > lower, upper - lower, high - low)
        exponents = np.floor(np.log10(np.where(spread > 0, spread / 3, 1))).clip(-99, 99)
        is_integer = ~(ordered % 1 > 0).any(axis=0) & (np.maximum(-low, high) < _EXACT)
        exponents = np.where(is_integer, np.minimum(exponents, 0), exponents)
        exponents[np.flatnonzero(~is_integer[: self.features])[_MOST_ROUNDED:]] = _UNUSED
        exponents[min(_MOST_FEATURES, self.features) : self.features] = _UNUSED
        exponents[self.features + _MOST_TARGETS :] = _UNUSED
        return exponents.astype(np.int8)

    def keys(self, rows: np.ndarray, grid: np.ndarray) -> np.ndarray | None:
        """None if they would not tell apart rows that the model does."""
        columns = np.flatnonzero(grid != _UNUSED)
        blocks = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        terms = [self._terms(np.rint(self._scaled(block, grid, columns)), columns).sum(axis=1) for block in blocks]
        keys = self.labels[rows] + np.concatenate(terms)
        has_all = self.is_whole and len(columns) == len(grid)
        return keys if has_all or len(np.unique(features_of(keys))) > _DISTINCT * len(keys) else None

    def places_among(self, rows: np.ndarray, grid: np.ndarray, keys: np.ndarray, *, relabelled: bool) -> np.ndarray:
        """Where each row is among the `keys`, or -1. One that may be `relabelled` is known by its features alone."""
        places = np.full(len(rows), -1)
        if len(grid) != len(self.names):
            return places
        shift = _TARGET_BITS * np.uint64(relabelled)
        free = np.argsort(keys >> shift, kind="stable")
        for chosen, tried in self._probes(rows, grid):
            is_open = places[chosen] < 0
            found = places_among(tried[is_open] >> shift, keys[free] >> shift)
            places[chosen[is_open][found >= 0]] = free[found[found >= 0]]
            free = np.delete(free, found[found >= 0])
        return places

    def _probes(self, rows: np.ndarray, grid: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Some rows' places, and keys that they may have had. A value on an edge may have been rounded onto it."""
        columns = np.flatnonzero(grid != _UNUSED)
        scaled = self._scaled(rows, grid, columns)
        cells = np.rint(scaled)
        terms = self._terms(cells, columns)
        keys = self.labels[rows] + terms.sum(axis=1)
        is_on_edge = np.abs(scaled - cells) > 0.5 - np.minimum(0.01, 1e-7 * np.abs(scaled))
        steps = is_on_edge * (self._terms(cells + np.sign(scaled - cells), columns) - terms)
        steps = np.sort(steps, axis=1)[:, ::-1][:, : min(_MOST_EDGES, is_on_edge.sum(axis=1).max(initial=0))]
        for sides in product((False, True), repeat=steps.shape[1]):
            taken = steps[:, np.flatnonzero(sides)]
            chosen = np.flatnonzero(taken.all(axis=1))
            yield chosen, keys[chosen] + taken[chosen].sum(axis=1)

    def _scaled(self, rows: np.ndarray, grid: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """With the arithmetic of NumPy's rounding, so that a tie falls on the same side."""
        exponents = grid[columns].astype(float)
        return self.at(rows, columns) * 10 ** np.maximum(-exponents, 0) / 10 ** np.maximum(exponents, 0)

    def _terms(self, cells: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Whose sum is a key."""
        bits = mixed(float_bits(cells) ^ mixed(columns.astype(np.uint64) + np.uint64(1)))
        return np.where(columns < self.features, bits << _TARGET_BITS, _for_targets(bits))


def features_of(keys: np.ndarray) -> np.ndarray:
    return keys >> _TARGET_BITS


def _for_targets(bits: np.ndarray) -> np.ndarray:
    """Few enough that their sum stays in its part of a key."""
    return bits >> (np.uint64(64 + 2) - _TARGET_BITS)


def _labels(own: Input, dataset: Dataset) -> Iterator[np.ndarray]:
    if dataset.times is not None:
        yield mixed(float_bits(dataset.times))
    for name, codes, labels in _categories(own):
        yield np.append(mixed(text_bits(labels) ^ text_bits([name])), np.uint64(0))[codes]


def _categories(own: Input) -> Iterator[tuple[str, np.ndarray, list[str]]]:
    """In the order of their names: each one's codes, with -1 for a gap, and what those stand for."""
    if isinstance(own.x, Features):
        for place, column in sorted(enumerate(own.schema.categorical), key=lambda each: each[1].name):
            yield column.name, own.x.codes[:, place], list(column.labels)
    for cells in sorted(own.series, key=lambda each: str(each.name)):
        if cells.dtype.kind not in "iuf":
            codes, labels = pd.factorize(cells.astype(str))
            yield str(cells.name), codes, labels.tolist()
