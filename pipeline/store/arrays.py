"""Named arrays as bytes: a line of JSON that ends with their layout, and then their data."""

import io
import json
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

_LAYOUT = b',"arrays":'  # no text can hold it, since JSON escapes quotes
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_DECODER = json.JSONDecoder()


def encode_arrays(header: dict[str, Any], parts: Mapping[str, Mapping[str, Any]]) -> bytes:
    """The header may not be empty."""
    arrays = [(part, name, np.asarray(each)) for part, own in parts.items() for name, each in own.items()]
    if any(each.dtype.hasobject for _, _, each in arrays):
        raise TypeError("a store holds no arrays of Python objects")
    layout = [[part, name, each.dtype.str, each.shape] for part, name, each in arrays]
    line = _ENCODER.encode(header | {"arrays": layout}).encode()
    return b"".join([line, b"\n", *(each.tobytes() for _, _, each in arrays)])


def decode_arrays(data: bytes) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
    end = data.index(b"\n")
    middle = data.rindex(_LAYOUT, 0, end)
    header = _DECODER.raw_decode(data[:middle].decode() + "}")[0]
    parts: dict[str, dict[str, np.ndarray]] = {}
    for part, name, dtype, shape, offset in _layout(data[middle + len(_LAYOUT) : end - 1]):
        parts.setdefault(part, {})[name] = np.ndarray(shape, dtype, data, end + 1 + offset).copy()
    return header, parts


def as_npz(arrays: Mapping[str, Any]) -> bytes:
    """For an export, which any NumPy reads."""
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


@lru_cache(maxsize=256)
def _layout(text: bytes) -> list[tuple[str, str, np.dtype, tuple[int, ...], int]]:
    """Most records of a run have the same."""
    layout, offset = [], 0
    for part, name, spelled, shape in json.loads(text):
        dtype = np.dtype(spelled)
        if dtype.hasobject:
            raise TypeError("a store holds no arrays of Python objects")
        layout.append((part, name, dtype, tuple(shape), offset))
        offset += dtype.itemsize * math.prod(shape)
    return layout
