"""Turning a column into a feature, or finding the reason to leave it out."""

from dataclasses import dataclass, replace

import numpy as np

from pipeline import limits
from pipeline.data import guards
from pipeline.data.cells import Cells
from pipeline.data.dates import PARTS, expand_dates
from pipeline.data.kinds import Interpreter, Parsed, without_infinities
from pipeline.data.labels import in_order, lookalikes, match_labels, merge_gaps, read_labels
from pipeline.data.numbers import Numerals, Spelling, parse_numbers
from pipeline.data.schema import GAP, Column
from pipeline.data.wording import Warn, counted, listed


@dataclass(frozen=True, eq=False)
class Feature:
    column: Column
    values: np.ndarray  # (rows, numbers) float64, or for a category (rows, 1) int32
    role: str


def read_feature(
    cells: Cells, interpreter: Interpreter, warn: Warn, *, named: bool, categorical: bool, raw: bool
) -> Feature | str:
    """The feature, or the reason to leave it out. Only emptiness overrules a user who `named` it."""
    if categorical and not raw:
        return _category(cells, named, warn)
    parsed = interpreter.parse(cells, f"Mend or empty the cell, or give --categorical or --drop for {cells.name!r}.")
    if parsed.kind == "category" and raw:
        spelling = Spelling() if cells.is_boolean else replace(interpreter.spelling(Numerals(cells)), truths=True)
        parsed = Parsed("number", parse_numbers(cells, spelling, "--raw is for numbers: remove it."), spelling)
    if parsed.kind == "category":
        found = _category(cells, named, warn)
        if parsed.doubt:
            outcome = "is read as categories" if isinstance(found, Feature) else "is not read as numbers"
            warn(f"{parsed.doubt}, so the column {outcome}. If it holds quantities, write them as plain numbers.")
        return found
    values = without_infinities(cells.name, parsed.values, warn)
    gaps = int(np.isnan(values).sum())
    if gaps == len(values):
        return "empty"
    if not named and np.ptp(values) == 0:
        return "constant"
    role = f"{parsed.kind} ({counted(gaps, 'gap')})" if gaps else parsed.kind
    role += ", unscaled" * raw
    if parsed.kind == "date":
        expanded = expand_dates(values, PARTS)
        varies = np.nanmax(expanded, axis=0) > np.nanmin(expanded, axis=0)
        varies[0] = True
        parts = tuple(part for part, kept in zip(PARTS, varies, strict=True) if kept)
        column = Column(cells.name, "date", gaps > 0, date_format=parsed.date_format, parts=parts, raw=raw)
        return Feature(column, expanded[:, varies], role)
    if not named and (reason := guards.numbers_its_rows(cells.name, values, cells.rows)):
        return reason
    _warn_about_numbers(cells.name, values, parsed.spelling.unit, named, warn)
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
    )
    return Feature(column, values[:, None], role)


def _warn_about_numbers(name: str, values: np.ndarray, unit: str, named: bool, warn: Warn) -> None:
    guards.warn_of_missing_code(name, values, warn)
    if unit:
        warn(f"Column {name!r} is read as numbers without its {unit} sign.")
    if not named and len(values) >= 20 and guards.always_moves_one_way(values):
        warn(
            f"The table is in the order of column {name!r}. If that is an identifier, use --drop; "
            "if it is time, use --time."
        )


def _category(cells: Cells, named: bool, warn: Warn) -> Feature | str:
    labels = merge_gaps(read_labels(cells))
    counts = labels.counts
    gaps = counts.pop(GAP, 0)
    filled = len(labels.codes) - gaps
    if not counts:
        return "empty"
    if not named and len(counts) == 1 and not gaps:
        return "constant"
    if not named and (len(counts) == filled >= 10 or len(counts) > max(20, filled / 2)):
        wordy = 2 * sum(" " in name for name in counts) > len(counts)
        return "free text" if wordy else "identifier"
    commonest = sorted(counts, key=lambda name: (-counts[name], name))[: limits.MAX_CATEGORIES - (gaps > 0)]
    if len(commonest) < len(counts):
        warn(
            f"Column {cells.name!r} has {len(counts):,} categories. The commonest {len(commonest)} are encoded, "
            "and the others are all zeros."
        )
    if alike := lookalikes(commonest):
        warn(f"Column {cells.name!r} has {listed(alike)} as separate categories. If they are one, spell them alike.")
    categories = tuple(in_order(commonest) + [GAP] * (gaps > 0))
    codes = match_labels(read_labels(cells), categories).coded(categories)
    role = f"category ({len(counts):,}, {counted(gaps, 'gap')})" if gaps else f"category ({len(counts):,})"
    return Feature(Column(cells.name, "category", categories=categories), codes[:, None], role)
