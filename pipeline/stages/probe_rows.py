"""Rows on which an estimator can be probed, and which say nothing of any one training row.

Numbers are made up. An estimator may reject made-up text, or ignore it, so where it does it gets typical text: values,
or parts of values, that several rows share.
"""

import heapq
import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from pipeline.data.dataset import take

_ROWS = 8
_MOST_CELLS = 100_000  # of the probe
_SAMPLED_CELLS = 2_000_000
_FEWEST_SHARING = 3  # rows, for a value to be typical
_MOST_TRIED = 12  # columns, each of which costs a prediction. Those of the most values tell most about a person
_SAMPLED_TEXTS = 1_000
_QUANTITIES = {"integer", "floating", "mixed-integer-float", "boolean", "date", "datetime", "datetime64", "timedelta64"}
_PARTS = re.compile(r"[^\W\d]+|.", re.DOTALL)  # words, and single digits and signs

Answer = Callable[[Any], np.ndarray]


def made_up_rows(x: Any, answer: Answer) -> Any:
    """A few rows in the form of `x`. Raises the estimator's error if it takes none."""
    width = max(1, int(np.prod(x.shape[1:])))
    count = int(np.clip(_MOST_CELLS // width, 1, _ROWS))
    sample = take(x, slice(0, None, 1 + x.shape[0] * width // _SAMPLED_CELLS))
    if not isinstance(x, pd.DataFrame):
        sample = np.asarray(sample.toarray() if hasattr(x, "toarray") else sample).reshape(-1, width)
        if sample.dtype.kind in "iuf":
            with suppress(Exception):  # the search below meets the same error, if there is no way round it
                answer(rows := _like(x, _numbers(sample, count, 0)))
                return rows
        sample = pd.DataFrame(sample, dtype=object if sample.dtype.kind in "OUS" else None)
    return _search(x, [sample.iloc[:, place] for place in range(width)], count, answer)


def _search(x: Any, columns: list[pd.Series], count: int, answer: Answer) -> Any:
    """Start from what the estimator is likeliest to take, and make up each column that it lets us."""

    def rows_of(own: list[pd.Series]) -> Any:
        return _like(x, pd.concat(own, axis=1))

    def ask(own: list[pd.Series]) -> np.ndarray | None:
        with suppress(Exception):
            return answer(rows_of(own))
        return None

    made_up = [_made_up(column, count, seed) for seed, column in enumerate(columns)]
    typical = [_typical(column, count, own) for column, own in zip(columns, made_up, strict=True)]
    is_number = list(map(_is_quantity, columns))
    chosen = [own if number else other for own, other, number in zip(made_up, typical, is_number, strict=True)]
    if (expected := ask(chosen)) is None:
        chosen = typical
        expected = answer(rows_of(chosen))
    real = [place for place, own in enumerate(made_up) if chosen[place] is not own]
    for place in heapq.nlargest(_MOST_TRIED, real, key=lambda place: columns[place].nunique()):
        trial = [*chosen[:place], made_up[place], *chosen[place + 1 :]]
        found = ask(trial)
        if found is not None and (is_number[place] or np.array_equal(found, expected, equal_nan=True)):
            chosen, expected = trial, found
    return rows_of(chosen)


def _like(x: Any, rows: Any) -> Any:
    if isinstance(x, pd.DataFrame):
        return rows.set_axis(x.columns, axis=1)
    array = np.asarray(rows, None if x.dtype.kind in "US" else x.dtype)
    return type(x)(array) if hasattr(x, "toarray") else array.reshape(len(array), *x.shape[1:])


def _is_quantity(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in _QUANTITIES


def _numbers(values: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Within a standard deviation of each column's mean, and whole where the column is."""
    known = np.ma.masked_invalid(values.astype(float))
    drawn = known.mean(axis=0) + known.std(axis=0) * np.random.default_rng(seed).uniform(-1, 1, (count, known.shape[1]))
    drawn = np.ma.clip(drawn, known.min(axis=0), known.max(axis=0))
    return np.ma.where((known % 1 == 0).all(axis=0), drawn.round(), drawn).filled(np.nan)


def _made_up(column: pd.Series, count: int, seed: int) -> pd.Series:
    present, turns = column.dropna(), np.arange(count)
    if isinstance(column.dtype, pd.CategoricalDtype):  # as many as there were, since a model may go by their codes
        names = pd.Index([f"made up {code}" for code in range(len(column.dtype.categories))])
        codes = turns % len(names) if len(names) else turns * 0 - 1
        return pd.Series(pd.Categorical.from_codes(codes, names, column.dtype.ordered))
    if present.empty:
        return column.iloc[turns * 0].reset_index(drop=True)
    if pd.api.types.infer_dtype(present) == "date":
        values = _made_up(pd.to_datetime(present.astype(object)), count, seed).dt.date
    elif column.dtype.kind in "mM" or pd.api.types.infer_dtype(present) == "datetime":
        span = present.max() - present.min()
        values = pd.Series([present.min() + span * (turn + 1) / (count + 1) for turn in turns]).dt.floor("s")
    elif _is_quantity(column):
        values = pd.Series(_numbers(present.to_numpy(float)[:, None], count, seed)[:, 0])
        values = values.astype(present.infer_objects().dtype)
    else:
        values = pd.Series([f"made up {turn}" for turn in turns])
    with suppress(TypeError, ValueError, NotImplementedError):  # such as a column of lists, which no text can stand in
        return values.astype(column.dtype)
    return values


def _typical(column: pd.Series, count: int, otherwise: pd.Series) -> pd.Series:
    values = []
    with suppress(TypeError, NotImplementedError):  # lists cannot be counted
        counts = column.value_counts()
        is_declared = isinstance(column.dtype, pd.CategoricalDtype)  # the store has its categories anyway
        values = list(counts.index[counts >= (1 if is_declared else _FEWEST_SHARING)][:count])
    if values:
        return pd.Series([values[turn % len(values)] for turn in range(count)], dtype=column.dtype)
    if pd.api.types.infer_dtype(column) == "string" and (text := _typical_text(column)):
        return pd.Series([text] * count, dtype=column.dtype)
    return otherwise


def _typical_text(column: pd.Series) -> str:
    """The commonest part at each place, which keeps the form of a date or a code."""
    parts = []
    for alike in zip_longest(*map(_PARTS.findall, column.dropna().head(_SAMPLED_TEXTS)), fillvalue=""):
        [(part, sharing)] = Counter[str](alike).most_common(1)
        parts.append(part if sharing >= _FEWEST_SHARING else "x")
    return "".join(parts)
