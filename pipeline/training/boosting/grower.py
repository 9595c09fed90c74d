"""Rows cut into bins, and the core's growing of one tree on them. core/trees.h says what the fields mean."""

from collections.abc import Sequence
from ctypes import Structure, addressof, c_double, c_int64, c_uint64, c_void_p
from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.training.core.library import cores

_MOST_BINS = 255
_MOST_LEAVES = 4096
_ROWS_FOR_THRESHOLDS = 100_000
_NODE = np.dtype(
    [
        ("sums", "f8", 4),
        *((name, "f8") for name in ("gain", "value")),
        *((name, "i4") for name in ("feature", "bin", "left", "first", "count", "histogram")),
    ]
)


class _Grower(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("bins", "commonest", "edges", "cells", "starts")),
        *((name, c_void_p) for name in ("order", "spare", "histograms", "nodes")),
        *((name, c_int64) for name in ("rows", "held", "columns", "leaves")),
        *((name, c_double) for name in ("learning_rate", "l2", "least_hessian", "column_share")),
        ("random", c_uint64),
    )


@dataclass(frozen=True)
class TreeSettings:
    """Named as in scikit-learn's histogram boosting, and `min_child_weight` as in XGBoost."""

    learning_rate: float = 0.08
    max_leaf_nodes: int = 16
    max_features: float = 0.4
    min_child_weight: float = 1.0
    l2_regularization: float = 3.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, int | float) or not 0 < value < np.inf:
                raise InputError(f"boosting's {name} must be a number above 0, not {value!r}.")
        if self.max_leaf_nodes not in range(2, _MOST_LEAVES + 1):
            raise InputError(f"boosting's max_leaf_nodes must be a whole number from 2 to {_MOST_LEAVES:,}.")


class Grower:
    """It learns from the first `rows` of `x`, and only scores the others."""

    def __init__(self, x: np.ndarray, rows: int, settings: TreeSettings, seed: int) -> None:
        step = -(-rows // _ROWS_FOR_THRESHOLDS)
        thresholds = [_thresholds(column) for column in x[:rows:step].T]
        bins = np.empty(x.shape[::-1], np.uint8)
        for place, own in enumerate(thresholds):
            bins[place] = own.searchsorted(x[:, place])
        edges = np.cumsum([0, *(len(own) + 1 for own in thresholds)], dtype=np.int32)
        commonest = np.array([np.bincount(column[:rows]).argmax() for column in bins], np.uint8)
        by_row = bins[:, :rows].T
        is_listed = by_row != commonest
        leaves = int(settings.max_leaf_nodes)
        self._thresholds = np.concatenate([np.append(own, np.inf) for own in thresholds])  # by histogram cell
        self._arrays: dict[str, np.ndarray] = {
            "bins": bins,
            "commonest": commonest,
            "edges": edges,
            "cells": (by_row + edges[:-1])[is_listed],
            "starts": np.append(0, np.cumsum(is_listed.sum(axis=1), dtype=np.int64)),
            "order": np.empty(rows, np.int32),
            "spare": np.empty(rows, np.int32),
            "histograms": np.empty((leaves, edges[-1], 2)),
            "nodes": np.zeros(2 * leaves - 1, _NODE),
        }
        self._structure = _Grower(
            **{name: each.ctypes.data for name, each in self._arrays.items()},
            rows=rows,
            held=len(x) - rows,
            columns=x.shape[1],
            leaves=leaves,
            learning_rate=settings.learning_rate,
            l2=settings.l2_regularization,
            least_hessian=settings.min_child_weight,
            column_share=settings.max_features,
            random=seed,
        )
        self._grow = cores().usable[0].grow_tree

    def grow(self, slopes: np.ndarray, scores: np.ndarray) -> bytes:
        """A tree, for the gradient and the hessian of each row that it learns from. It is added to all `scores`."""
        assert slopes.shape == (self._structure.rows, 2)
        assert scores.shape == self._arrays["bins"].shape[1:]
        count = self._grow(addressof(self._structure), slopes.ctypes.data, scores.ctypes.data)
        return self._arrays["nodes"][:count].tobytes()

    def arrays_of(self, trees: Sequence[bytes]) -> dict[str, np.ndarray]:
        """As a store keeps boosted trees."""
        nodes = np.frombuffer(b"".join(trees), _NODE)
        is_inner = nodes["left"] > 0
        thresholds = self._thresholds[self._arrays["edges"][nodes["feature"]] + nodes["bin"]]
        return {
            "feature": nodes["feature"] * is_inner,
            "threshold": np.where(is_inner, thresholds, 0),
            "left": nodes["left"].copy(),
            "right": nodes["left"] + is_inner,
            "gaps_go_left": np.zeros(len(nodes), bool),
            "value": nodes["value"] * ~is_inner,
            "sizes": np.array([len(tree) // _NODE.itemsize for tree in trees], np.int64),
        }


def _thresholds(column: np.ndarray) -> np.ndarray:
    """Halfway between its values: between all, or so that the bins hold about equally many rows."""
    values, counts = np.unique(column, return_counts=True)
    places = np.arange(len(values) - 1)
    if len(values) > _MOST_BINS:
        ranks = np.cumsum(np.minimum(counts, len(column) / _MOST_BINS))
        places = np.unique(ranks.searchsorted(np.linspace(0, ranks[-1], _MOST_BINS + 1)[1:-1]))
        places = places[places < len(values) - 1]
    return values[places] / 2 + values[places + 1] / 2
