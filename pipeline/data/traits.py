"""Rows of any model's input as numbers and categories, by which an interval tells how hard a row is."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

from pipeline.data.dataset import Features, take

_MOST_COLUMNS = 200  # of each sort
_GAP = float(np.finfo(np.float32).min)
KEY_BITS = 33


class Traits(NamedTuple):
    """Nothing in them is learned, so those of any two fits compare."""

    numbers: np.ndarray  # (rows, columns)
    keys: np.ndarray  # (rows, columns of categories): the column's place, and below KEY_BITS a number for the category

    @property
    def matrix(self) -> np.ndarray:
        """For trees. A gap is the least of numbers."""
        return np.hstack([np.nan_to_num(self.numbers, nan=_GAP), self.keys % (1 << KEY_BITS)])


def traits_of(x: Any, rows: np.ndarray) -> Traits:
    """`x` is that of an `Input`."""
    own = take(x, rows)
    if isinstance(own, Features):
        numbers, codes = own.numbers, own.codes.astype(np.int64) + 1
    elif hasattr(own, "iloc"):
        numbers, codes = _of_a_frame(own)
    else:
        own = own[:, :_MOST_COLUMNS].toarray() if hasattr(own, "toarray") else own
        flat = own.reshape(len(rows), math.prod(own.shape[1:]))
        numbers, codes = flat if flat.dtype.kind in "biuf" else flat[:, :0], np.zeros((len(rows), 0), np.int64)
    numbers, codes = numbers[:, :_MOST_COLUMNS].astype(float), codes[:, :_MOST_COLUMNS]
    return Traits(numbers, codes + (np.arange(codes.shape[1]) << KEY_BITS))


def _of_a_frame(frame: Any) -> tuple[np.ndarray, np.ndarray]:
    """Dates only move on, so they are left out."""
    numbers, codes = [np.zeros((len(frame), 0))], [np.zeros((len(frame), 0), np.int64)]
    for _, cells in frame.items():
        if cells.dtype.kind in "biuf":
            numbers.append(cells.to_numpy(float, na_value=np.nan)[:, None])
        elif cells.dtype.kind not in "mM":
            places, names = cells.astype(str).where(cells.notna()).factorize()
            codes.append(np.array([*(zlib.crc32(name.encode()) + 1 for name in names), 0], np.int64)[places, None])
    return np.hstack(numbers), np.hstack(codes)
