"""A few rows whose cells need no parsing, as a web service has them. Any other cell goes the usual way."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd

from pipeline.data.dataset import Column

FEW_ROWS = 16
_NUMPYS = {np.dtype(code).type for code in "?bBhHiIlLqQfd"}
_EXACT = 2**53  # a float holds every whole number up to here


def plain_cells(frame: Any) -> dict[Any, Sequence[Any]]:
    """By column, as Python's values. Nothing unless it is a short data frame whose names differ."""
    if not (isinstance(frame, pd.DataFrame) and 0 < len(frame) <= FEW_ROWS and frame.columns.is_unique):
        return {}
    rows = [frame.iloc[0].tolist()] if len(frame) == 1 else frame.to_numpy(object).tolist()  # the first is quicker
    rows = [[each.item() if type(each) in _NUMPYS else each for each in row] for row in rows]
    return dict(zip(frame.columns.tolist(), zip(*rows, strict=True), strict=True))


def as_feature(cells: Sequence[Any] | None, column: Column) -> np.ndarray | None:
    """(rows, 1), if each is an ordinary number, or a label just as training had it."""
    if not cells or column.kind == "date" or column.unit:
        return None
    if column.kind == "number":
        are_numbers = all(type(each) in (float, int) and abs(each) < _EXACT for each in cells)
        return np.array(cells, float)[:, None] if are_numbers else None
    labels = column.labels
    are_labels = all(type(each) in (str, int, bool) and str(each) in labels for each in cells)
    return np.array([[labels.index(str(each))] for each in cells], np.int32) if are_labels else None


def as_categories(cells: Sequence[Any] | None, about: Mapping[str, Any]) -> pd.Series | None:
    """For a frame's column of categories that are text, if each is one of training's."""
    labels = about.get("labels", ())
    if not (cells and about["holds"] == "text" and all(type(each) is str and each in labels for each in cells)):
        return None
    kind = _categories(tuple(labels), about["dtype"], about["ordered"])
    return pd.Series(pd.Categorical.from_codes(list(map(labels.index, cells)), dtype=kind))


@lru_cache(maxsize=1024)
def _categories(labels: tuple[str, ...], dtype: str, ordered: bool) -> pd.CategoricalDtype:
    return pd.CategoricalDtype(pd.Index(labels, dtype=dtype), ordered)


def is_as_trained(frame: Any, raw: Mapping[str, Any]) -> bool:
    """Whether it has just training's columns, in types that say all about their values."""
    if not isinstance(frame, pd.DataFrame) or frame.columns.tolist() != [name for name, _ in raw["columns"]]:
        return False
    return all(
        _is_alike(found, dtype, about)
        for found, (_, dtype), about in zip(frame.dtypes.tolist(), raw["columns"], raw["values"], strict=True)
    )


def _is_alike(found: Any, dtype: str, about: Mapping[str, Any]) -> bool:
    if "gap" in about or "missing" in about or about.get("unknown"):
        return False
    if isinstance(found, pd.CategoricalDtype) and dtype == "category":
        kind = str(found.categories.dtype), found.ordered, found.categories.tolist()
        return kind == (about["dtype"], about["ordered"], about["labels"])
    return isinstance(found, np.dtype) and found.kind in "iufb" and _name_of(found) == dtype


_name_of = lru_cache(maxsize=None)(str)  # NumPy takes microseconds over it
