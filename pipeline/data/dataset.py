"""A table as arrays, and its schema. Stores keep the schema, so a field's meaning never changes."""

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

ColumnKind = Literal["number", "category", "date"]

_ROWS_AT_ONCE = 16_384
MISSING = ""  # the category of an empty cell


@dataclass(frozen=True)
class Column:
    """One feature, and how its cells are read."""

    name: str
    kind: ColumnKind
    gaps: bool = False  # number, date: it gets a missing-value indicator
    categories: tuple[str, ...] = ()  # category: the one-hot vocabulary, with MISSING last if there are gaps
    decimal: str = "."  # number: the decimal mark
    thousands: bool = False  # number: digits were grouped
    unit: str = ""  # number: the currency or percent sign that was written with it
    date_format: str | None = None  # date: a strptime format, or None for ISO 8601
    parts: tuple[str, ...] = ()  # date: the numbers that it expands to
    raw: bool = False  # number, date: it is not standardised
    low: float | None = None  # number: the least and the greatest value in training. Format 1 has neither
    high: float | None = None

    @property
    def number_names(self) -> list[str]:
        """The columns of `Features.numbers` that this feature fills."""
        return [self.name] if self.kind == "number" else [f"{self.name}:{part}" for part in self.parts]


@dataclass(frozen=True)
class Schema:
    """The features and targets. The encoded order is numbers and dates, gap indicators, then one-hot columns."""

    features: tuple[Column, ...]
    targets: tuple[str, ...]
    task: Literal["regression", "classification"]
    classes: tuple[str, ...] = ()
    positive: int | None = None  # an index into `classes`
    by: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # the spellings given with --missing
    percent_targets: tuple[str, ...] = ()  # those that were written with a % sign
    fractions: tuple[str, ...] | None = None  # numbers among which a sheet's 27% is 0.27. Format 1 does not say

    @property
    def percentages(self) -> set[str]:
        """The features and targets in which 27% is 27."""
        return {*self.percent_targets, *(column.name for column in self.features if column.unit == "%")}

    @property
    def n_outputs(self) -> int:
        return len(self.classes) or len(self.targets)

    @property
    def by_setting(self) -> str | tuple[str, ...] | None:
        """`by` as digests and manifests have it: one column is its name, and none is None."""
        return self.by if len(self.by) > 1 else next(iter(self.by), None)

    @cached_property
    def scalable(self) -> list[str]:
        """The feature behind each encoded column that standardising changes: numbers and dates, then indicators."""
        numbers = [column.name for column in self.features for _ in column.number_names]
        return numbers + [column.name for column in self.features if column.gaps]

    @cached_property
    def unscaled(self) -> list[int]:
        """The encoded columns that --raw keeps as they are."""
        raw = {column.name for column in self.features if column.raw}
        return [place for place, name in enumerate(self.scalable) if name in raw]

    @cached_property
    def indicated(self) -> list[int]:
        """The columns of `Features.numbers` whose gaps get an indicator."""
        found, start = [], 0
        for column in self.features:
            if column.gaps:
                found.append(start)
            start += len(column.number_names)
        return found

    @cached_property
    def category_sizes(self) -> list[int]:
        """The size of the vocabulary of each column of `Features.codes`."""
        return [len(column.categories) for column in self.features if column.kind == "category"]

    @property
    def encoded_names(self) -> list[str]:
        numbers = [name for column in self.features for name in column.number_names]
        indicators = [f"{column.name}:missing" for column in self.features if column.gaps]
        one_hot = [f"{column.name}={label}" for column in self.features for label in column.categories]
        return numbers + indicators + one_hot

    @cached_property
    def width(self) -> int:
        return len(self.encoded_names)

    def to_json(self) -> dict[str, Any]:
        features = [_listed(asdict(column)) for column in self.features]
        return _listed(asdict(self)) | {"features": features}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        features = tuple(Column(**_tupled(column)) for column in saved["features"])
        by = [saved["by"]] if isinstance(saved["by"], str) else saved["by"] or []  # format 1 has one name, or null
        return cls(**_tupled(saved | {"features": features, "by": by}))


def _listed(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}


def _tupled(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


@dataclass(frozen=True, eq=False)
class Features:
    """Features that are parsed, but hold nothing learned from other rows."""

    numbers: np.ndarray  # (rows, numbers and date parts) float64, NaN for a gap
    codes: np.ndarray  # (rows, category columns) int32: a place in the vocabulary, or -1 outside it

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: np.ndarray | slice) -> "Features":
        return Features(self.numbers[rows], self.codes[rows])


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that have a target. A *position* counts these rows; `rows` maps it back to the input."""

    schema: Schema
    features: Features
    y: np.ndarray  # regression: (rows, targets) float64; classification: (rows,) class codes
    rows: np.ndarray  # each row's 0-based place among the input's data rows, ascending
    groups: np.ndarray | None  # integer codes of --group
    times: np.ndarray | None  # dense ranks of --time
    members: dict[str | None, np.ndarray]  # the positions of each --by value, or {None: all}
    roles: dict[str, str]  # what became of each input column, for display
    labels: np.ndarray | None = None  # each class's label in the input's own type
    input_rows: int | None = None  # the input's data rows, dropped ones included

    def __len__(self) -> int:
        return len(self.y)

    def explain_width(self) -> str:
        """Why a model's input has another number of columns than the table; empty if it has as many."""
        features = self.schema.features
        widths = {each.name: len(each.number_names) + each.gaps + len(each.categories) for each in features}
        changes = [f"{name!r} became {width}" for name, width in widths.items() if width != 1]
        changes += [f"{name!r} was {role}" for name, role in self.roles.items() if role.startswith("left out")]
        if not changes:
            return ""
        more = f" and {len(changes) - 8} more" * (len(changes) > 8)
        return (
            f"Of the table's columns, {', '.join(changes[:8])}{more}: text and booleans are one-hot encoded, dates "
            "are expanded, and gaps get an indicator. --raw makes a boolean one column of 0 and 1."
        )

    def fingerprint(self) -> str:
        """A digest of the content. How the file spelled its numbers and dates is no part of it."""
        schema = self.schema
        meaning = [schema.encoded_names, schema.targets, schema.task, schema.classes, schema.positive]
        digest = hashlib.sha256(json.dumps([*meaning, schema.by_setting, list(self.members)]).encode())
        arrays = [self.features.numbers, self.features.codes, self.y, self.rows, self.groups, self.times]
        for array in [*arrays, *self.members.values()]:
            digest.update(repr(None if array is None else array.shape).encode())
            for start in range(0, 0 if array is None else len(array), _ROWS_AT_ONCE):
                digest.update(_canonical(take(array, slice(start, start + _ROWS_AT_ONCE))).data)
        return digest.hexdigest()[:32]


def _canonical(array: np.ndarray) -> np.ndarray:
    """Equal values as equal bytes: one width, one NaN and one zero."""
    if array.dtype.kind != "f":
        return array.astype("<i8").ravel()
    flat = array.astype("<f8", copy=False).ravel() + 0.0
    flat[np.isnan(flat)] = np.nan
    return flat


def take(x: Any, rows: np.ndarray | slice) -> Any:
    """Rows by position, from a data frame, an array or a sparse matrix."""
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]
