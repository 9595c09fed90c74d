"""Columns as features: how training reads them, and how later rows are read in the same way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.base import limits
from pipeline.base.messages import Caution, Notice, Warn, counted, ignore, quoted_list
from pipeline.data import sentinels
from pipeline.data.dataset import MISSING, Column, Features, LeftOut, Schema
from pipeline.data.few_rows import as_feature, plain_cells
from pipeline.data.identifiers import numbers_its_rows
from pipeline.data.keys import read_by
from pipeline.data.parse.cells import Cells, FrameCells, matches
from pipeline.data.parse.column import Interpreter, Parsed, without_infinities
from pipeline.data.parse.dates import PARTS, expand_dates, parse_dates
from pipeline.data.parse.labels import in_order, lookalikes, match_labels, merge_gaps, read_labels
from pipeline.data.parse.missing import without_codes
from pipeline.data.parse.numbers import Numerals, Spelling, parse_numbers


@dataclass(frozen=True, eq=False)
class Feature:
    column: Column
    values: np.ndarray  # (rows, numbers) float64, or for a category (rows, 1) int32
    role: str


def read_feature(
    cells: Cells,
    interpreter: Interpreter,
    warn: Warn,
    *,
    named: bool,
    categorical: bool,
    raw: bool,
    imputes: bool = False,
) -> Feature | LeftOut:
    """The feature, or the reason to leave it out. Only emptiness overrules a user who `named` it.

    With `imputes`, sentinels are treated as gaps.
    """
    if categorical and not raw:
        return category_of(cells, warn, named=named)
    parsed = interpreter.parse(cells, f"Mend or empty the cell, or give --categorical or --drop for {cells.name!r}.")
    if parsed.kind == "category" and raw:
        spelling = Spelling() if cells.is_boolean else replace(interpreter.spelling(Numerals(cells)), truths=True)
        parsed = Parsed("number", parse_numbers(cells, spelling, "--raw is for numbers: remove it."), spelling)
    if parsed.kind == "category":
        found = category_of(cells, warn, named=named)
        if parsed.doubt:
            outcome = "is read as categories" if isinstance(found, Feature) else "is not read as numbers"
            warn(
                (Notice if parsed.are_codes else Caution)(
                    "doubtful-column",
                    f"{parsed.doubt}, so the column {outcome}. If it holds quantities, write them as plain numbers.",
                    cells.name,
                    outcome,
                )
            )
        return found
    values = without_infinities(cells.name, parsed.values, warn, cells.counts)
    gaps = cells.count(np.isnan(values))
    if np.isnan(values).all():
        return LeftOut.EMPTY
    if not named and np.ptp(values) == 0:
        return LeftOut.CONSTANT
    role = f"{parsed.kind} ({counted(gaps, 'gap')})" if gaps else parsed.kind
    role += ", unscaled" * raw
    if parsed.kind == "date":
        expanded = expand_dates(values, PARTS)
        varies = np.nanmax(expanded, axis=0) > np.nanmin(expanded, axis=0)
        varies[0] = True
        parts = tuple(part for part, kept in zip(PARTS, varies, strict=True) if kept)
        column = Column(cells.name, "date", gaps > 0, date_format=parsed.date_format, parts=parts, raw=raw)
        return Feature(column, expanded[:, varies], role)
    if not named and (reason := numbers_its_rows(cells, values)):
        return reason
    if unit := parsed.spelling.unit:
        warn(Notice("unit-dropped", f"Column {cells.name!r} is read as numbers without its {unit}.", cells.name, unit))
    codes = () if raw else _sentinels(cells, values, warn, imputes=imputes)
    column = Column(
        cells.name,
        "number",
        gaps > 0,
        decimal=parsed.spelling.decimal,
        thousands=parsed.spelling.thousands,
        unit=parsed.spelling.unit,
        raw=raw,
        low=float(np.nanmin(values)),
        high=float(np.nanmax(values)),
        sentinels=codes,
    )
    return Feature(column, values[:, None], role)


def _sentinels(cells: Cells, values: np.ndarray, warn: Warn, *, imputes: bool) -> tuple[float, ...]:
    if not (codes := sentinels.sentinels_in(cells, values)):
        return ()
    found = f"Column {sentinels.described(cells, values, codes)}"
    if imputes:
        text = f"{found}. An indicator marks those rows, and they get the median; --raw keeps them as they are."
        warn(Notice("sentinel", text, cells.name, codes))
        return codes
    warn(Caution("code-for-missing", f"{found}. If that means missing, give it to --missing.", cells.name, codes))
    return ()


def category_of(cells: Cells, warn: Warn, *, named: bool) -> Feature | LeftOut:
    labels = merge_gaps(read_labels(cells))
    counts = labels.counts
    gaps = counts.pop(MISSING, 0)
    filled, different = cells.size - gaps, len(counts) / (cells.tally.share if cells.tally else 1)
    if not counts:
        return LeftOut.EMPTY
    if not named and len(counts) == 1 and not gaps:
        return LeftOut.CONSTANT
    if not named and (different == filled >= 10 or different > max(20, filled / 2)):
        wordy = 2 * sum(" " in name for name in counts) > len(counts)
        return LeftOut.FREE_TEXT if wordy else LeftOut.IDENTIFIER
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    commonest = ranked[: limits.MAX_CATEGORIES - (gaps > 0)]
    rarer = [name for name in ranked[len(commonest) :][: limits.MAX_RARER_CATEGORIES] if counts[name] > 1]
    warn_of_lookalikes(cells.name, commonest, warn)
    categories = tuple(in_order(commonest) + [MISSING] * (gaps > 0))
    column = Column(cells.name, "category", categories=categories, codes=len(counts) + 1, rarer=tuple(in_order(rarer)))
    codes = match_labels(read_labels(cells), column.labels).coded(column.labels)
    role = f"category ({len(counts):,}, {counted(gaps, 'gap')})" if gaps else f"category ({len(counts):,})"
    return Feature(column, codes[:, None], role)


Frame: TypeAlias = pd.DataFrame | pa.Table


def warn_of_lookalikes(name: str, categories: Sequence[str], warn: Warn) -> None:
    if alike := lookalikes(categories):
        text = f"Column {name!r} has {quoted_list(alike)} as separate categories. If they are one, spell them alike."
        warn(Caution("lookalike-categories", text, name, alike))


def encode(
    frame: Frame,
    schema: Schema,
    *,
    first_row: int = 0,
    rows: np.ndarray | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    missing: Sequence[str] = (),
    warn: Warn = ignore,
) -> Features:
    """The features of `frame`, which may be a piece that starts at `first_row`, or these data `rows`.

    `decimal` and `date_format` replace the spellings that training saw, and `missing` adds to them.
    A warning has the same text in every piece.
    """
    table, values = FrameCells(frame, first_row=first_row), []
    table.rows = table.rows if rows is None else rows
    plain = {} if schema.missing or missing else plain_cells(frame)
    for column in schema.features:
        if (ready := as_feature(plain.get(column.name), column)) is not None:
            values.append(ready)
            continue
        cells = without_codes(table.cells(column.name, "a feature of the model"), [*schema.missing, *missing])
        if column.kind == "category":
            labels = match_labels(read_labels(cells), column.labels)
            codes = labels.coded(column.labels)
            if (codes < 0).any() and not (column.is_coded and set(labels.names) <= {MISSING, *column.categories}):
                fate = "count as missing" if column.is_coded else "count as all zeros"
                warn(
                    Caution(
                        "new-categories",
                        f"Column {column.name!r} has categories that the model does not know. They {fate}.",
                        column.name,
                    )
                )
            values.append(codes[:, None])
            continue
        if column.kind == "date":
            numbers = expand_dates(parse_dates(cells, date_format or column.date_format), column.parts)
        else:
            spelling = Spelling(decimal or column.decimal, bool(decimal) or column.thousands, column.unit, truths=True)
            numbers = parse_numbers(cells, spelling, "Training saw numbers there: mend or empty the cell.")[:, None]
            if _looks_like_fractions(column, cells, numbers):
                warn(
                    Caution(
                        "fractions-for-percentages",
                        f"Column {column.name!r} had % signs in training, so 27% is 27. These values look like 0.27.",
                        column.name,
                    )
                )
        if not column.gaps and not np.isfinite(numbers).all():
            warn(
                Caution(
                    "new-gaps",
                    f"Column {column.name!r} has missing or infinite values, unlike in training. They get the median.",
                    column.name,
                )
            )
        values.append(without_infinities(column.name, numbers, ignore))
    return stack_features(schema.features, values, len(frame))


def _looks_like_fractions(column: Column, cells: Cells, numbers: np.ndarray) -> bool:
    """Whether a hundred times these numbers would be about what training saw."""
    largest = max(abs(column.low or 0), abs(column.high or 0))
    if column.unit != "%" or np.any(np.abs(numbers) > largest / 50) or not np.any(numbers % 1 > 0):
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
    table = FrameCells(frame)
    labels = read_by(
        [without_codes(table.cells(name, "the model's --by column"), schema.missing) for name in schema.by]
    )
    return np.array([None if name == MISSING else name for name in labels.names], object)[labels.codes]
