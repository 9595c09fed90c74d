"""A number for each row, by which a store knows the rows that a model has trained on."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data.features import Frame
from pipeline.data.parse.cells import Cells, FrameCells
from pipeline.data.parse.column import Interpreter
from pipeline.data.parse.dates import distinct_dates, find_date_format, parse_dates
from pipeline.data.parse.names import folded
from pipeline.data.parse.numbers import Numerals, Spelling, distinct_numbers, plain_numbers
from pipeline.data.shard import Digests
from pipeline.errors import InputError
from pipeline.spec.settings import Reading


def row_digests(
    frame: Frame, columns: Sequence[str], settings: Reading, samples: Mapping[str, Cells] = {}
) -> np.ndarray:
    """A uint64 for each row, from the values in `columns`, however they are ordered, typed or spelled.

    Stores keep these to recognise rows that a model has trained on, so the arithmetic must never change.
    For a piece of a table, `samples` show how the whole spells its columns of text.
    """
    table = FrameCells(frame)
    cells = [table.cells(name, "a column of the model") for name in dict.fromkeys(columns)]
    cells = [each.after(samples[each.name]) if each.name in samples else each for each in cells]
    interpreter = Interpreter(cells, settings.decimal)
    total = np.zeros(len(frame), np.uint64)
    for each in cells:
        bits = _value_bits(each, interpreter, settings.date_format)[len(each.rows) - len(frame) :]
        total += mixed(bits ^ text_bits([folded(each.name)]))
    return mixed(total)


def digests_by_columns(
    frame: Frame, sets: Sequence[Sequence[str]], settings: Reading, rows: np.ndarray, samples: Mapping[str, Cells] = {}
) -> Digests:
    """Of these rows, by each set of columns."""
    found: dict[frozenset[str], np.ndarray | InputError] = {}
    for key, columns in {frozenset(columns): columns for columns in sets}.items():
        try:
            found[key] = row_digests(frame, columns, settings, samples)[rows]
        except InputError as error:
            found[key] = InputError(str(error))
    return found


def array_digests(x: Any, targets: Sequence[Any]) -> np.ndarray:
    """The same for the rows of an array or a CSR matrix, each with its target."""

    def content(place: int) -> bytes:
        if hasattr(x, "indptr"):
            own = slice(x.indptr[place], x.indptr[place + 1])
            return float_bits(np.append(x.indices[own], x.data[own]).astype(float)).tobytes()
        row = np.ravel(x[place])
        return float_bits(row.astype(float)).tobytes() if row.dtype.kind in "biuf" else repr(row.tolist()).encode()

    rows = (content(place) + repr(target).encode() for place, target in enumerate(targets))
    return np.frombuffer(b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows), "<u8")


def content_terms(digests: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """Their sum, which wraps round, stands for some rows with their weights in any order."""
    return digests if weights is None else mixed(digests ^ float_bits(weights))


def _value_bits(cells: Cells, interpreter: Interpreter, date_format: str | None) -> np.ndarray:
    """A number or date gives its float, other text its hash, and a gap one fixed value."""
    if cells.is_dated:
        return float_bits(parse_dates(cells, None))
    if cells.is_boolean or (not date_format and (cells.is_numeric or interpreter.is_plain(cells))):
        numbers = plain_numbers(cells)
        assert numbers is not None
        return float_bits(numbers)
    texts, codes = cells.distinct
    values = _distinct_values(cells, interpreter, date_format)
    words = np.flatnonzero(np.isnan(values) & ~cells.missing)
    bits = float_bits(values)
    written = texts.take(words).to_pylist()
    bits[words] = text_bits(written)
    for truth, word in enumerate(["false", "true"]):
        bits[words[np.array([text.lower() == word for text in written], bool)]] = float_bits(np.array([truth], float))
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


def float_bits(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values + 0.0, np.inf).view(np.uint64)


def text_bits(texts: Sequence[str]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in texts), "<u8")


def mixed(bits: np.ndarray) -> np.ndarray:
    """The finaliser of SplitMix64."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def places_among(digests: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """Where each row is in the sorted `seen`, or -1 if it is new. Of three equal rows, where there were two, one is."""
    order = np.argsort(digests, kind="stable")
    ordered = digests[order]
    occurrence = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    found = np.searchsorted(seen, ordered) + occurrence
    places = np.empty(len(digests), np.intp)
    places[order] = np.where(found < np.searchsorted(seen, ordered, "right"), found, -1)
    return places
