"""Reading new rows as training read its own. A cell's meaning comes from the schema, never from its neighbours."""

import hashlib
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.data.cells import Cells, Table, matches
from pipeline.data.dataset import Features
from pipeline.data.dates import distinct_dates, expand_dates, find_date_format, parse_dates
from pipeline.data.headers import folded
from pipeline.data.keys import read_by
from pipeline.data.kinds import Interpreter, without_infinities
from pipeline.data.labels import match_labels, read_labels
from pipeline.data.missing import without_codes
from pipeline.data.numbers import Numerals, Spelling, distinct_numbers, parse_numbers, plain_numbers
from pipeline.data.schema import GAP, Column, Schema
from pipeline.data.wording import Warn, ignore
from pipeline.errors import InputError
from pipeline.spec.settings import Reading

Frame: TypeAlias = pd.DataFrame | pa.Table


def encode(
    frame: Frame,
    schema: Schema,
    *,
    first_row: int = 0,
    decimal: str | None = None,
    date_format: str | None = None,
    missing: Sequence[str] = (),
    warn: Warn = ignore,
) -> Features:
    """The features of `frame`, which may be a piece that starts at `first_row`.

    `decimal` and `date_format` replace the spellings that training saw, and `missing` adds to them.
    A warning has the same text in every piece.
    """
    table, values = Table(frame, first_row=first_row), []
    for column in schema.features:
        cells = without_codes(table.cells(column.name, "a feature of the model"), [*schema.missing, *missing])
        if column.kind == "category":
            codes = match_labels(read_labels(cells), column.categories).coded(column.categories)
            if (codes < 0).any():
                warn(f"Column {column.name!r} has categories that the model does not know. They count as all zeros.")
            values.append(codes[:, None])
            continue
        if column.kind == "date":
            numbers = expand_dates(parse_dates(cells, date_format or column.date_format), column.parts)
        else:
            spelling = Spelling(decimal or column.decimal, bool(decimal) or column.thousands, column.unit, truths=True)
            numbers = parse_numbers(cells, spelling, "Training saw numbers there: mend or empty the cell.")[:, None]
            if _looks_like_fractions(column, cells, numbers):
                warn(f"Column {column.name!r} had % signs in training, so 27% is 27. These values look like 0.27.")
        if not column.gaps and not np.isfinite(numbers).all():
            warn(f"Column {column.name!r} has missing or infinite values, unlike in training. They get the median.")
        values.append(without_infinities(column.name, numbers, ignore))
    return stack_features(schema.features, values, len(frame))


def _looks_like_fractions(column: Column, cells: Cells, numbers: np.ndarray) -> bool:
    if column.unit != "%" or (column.high or 0) <= 2 or np.any(np.abs(numbers) > 1) or not np.any(numbers % 1 > 0):
        return False
    return not matches(cells.distinct[0], ".*%.*").any()


def stack_features(columns: Sequence[Column], values: Sequence[np.ndarray], rows: int) -> Features:
    pairs = list(zip(columns, values, strict=True))
    numbers = [np.empty((rows, 0)), *(each for column, each in pairs if column.kind != "category")]
    codes = [np.empty((rows, 0), np.int32), *(each for column, each in pairs if column.kind == "category")]
    return Features(np.hstack(numbers), np.hstack(codes))


def by_values(frame: Frame, schema: Schema) -> np.ndarray:
    """Each row's key in `Dataset.members`; None where the cell is empty, or the model has no groups."""
    if not schema.by:
        return np.full(len(frame), None, object)
    table = Table(frame)
    labels = read_by(
        [without_codes(table.cells(name, "the model's --by column"), schema.missing) for name in schema.by]
    )
    return np.array([None if name == GAP else name for name in labels.names], object)[labels.codes]


def row_digests(frame: Frame, columns: Sequence[str], settings: Reading) -> np.ndarray:
    """A uint64 for each row, from the values in `columns`, however they are ordered, typed or spelled.

    Stores keep these to recognise rows that a model has trained on, so the arithmetic must never change.
    """
    table = Table(frame)
    cells = [table.cells(name, "a column of the model") for name in dict.fromkeys(columns)]
    interpreter = Interpreter(cells, settings.decimal)
    total = np.zeros(len(frame), np.uint64)
    for each in cells:
        total += _mixed(_value_bits(each, interpreter, settings.date_format) ^ _text_bits([folded(each.name)]))
    return _mixed(total)


def _value_bits(cells: Cells, interpreter: Interpreter, date_format: str | None) -> np.ndarray:
    """A number or date gives its float, other text its hash, and a gap one fixed value."""
    if cells.is_dated:
        return _float_bits(parse_dates(cells, None))
    if cells.is_boolean or (not date_format and (cells.is_numeric or interpreter.is_plain(cells))):
        numbers = plain_numbers(cells)
        assert numbers is not None
        return _float_bits(numbers)
    texts, codes = cells.distinct
    values = _distinct_values(cells, interpreter, date_format)
    words = np.flatnonzero(np.isnan(values) & ~cells.missing)
    bits = _float_bits(values)
    written = texts.take(words).to_pylist()
    bits[words] = _text_bits(written)
    for truth, word in enumerate(["false", "true"]):
        bits[words[np.array([text.lower() == word for text in written], bool)]] = _float_bits(np.array([truth], float))
    return bits[codes]


def _distinct_values(cells: Cells, interpreter: Interpreter, date_format: str | None) -> np.ndarray:
    """A column of labels may look like ambiguous numbers or dates; then it is left as text."""
    try:
        dated, found = find_date_format(cells, date_format)
        if dated:
            return distinct_dates(cells, found)
        return distinct_numbers(cells, Spelling() if cells.is_numeric else interpreter.spelling(Numerals(cells)))
    except InputError:
        return distinct_numbers(cells, Spelling())


def _float_bits(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values + 0.0, np.inf).view(np.uint64)


def _text_bits(texts: list[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")


def _mixed(bits: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
