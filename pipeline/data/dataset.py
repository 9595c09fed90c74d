"""A table as arrays, and its schema. Stores keep the schema, so a field's meaning never changes."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

ColumnKind = Literal["number", "category", "date"]

_ROWS_AT_ONCE = 16_384
MISSING = ""  # the category of an empty cell


FEATURES = "features"  # the Input that gets every column without an Input of its own


class LeftOut(StrEnum):
    """The role of a column that the model does not get."""

    DROPPED = "left out: --drop"
    NOT_NAMED = "left out: not a --feature"
    NO_INPUT = "left out: the model has no input for it"
    NEW = "left out: new since the current version"
    EMPTY = "left out: empty"
    CONSTANT = "left out: constant"
    ROW_COUNTER = "left out: row counter"
    IDENTIFIER = "left out: identifier"
    FREE_TEXT = "left out: free text"

    @property
    def reason(self) -> str:
        return self.partition(": ")[2]


class NamedInput(NamedTuple):
    """One of a model's inputs. A row is all of them side by side, each flattened, in the order of their names."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    codes: int = 0  # in a caller's array of integers: one more than the greatest

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def are_by_position(inputs: Sequence[NamedInput]) -> bool:
    """Whether they came as a list, in which case each is named by its place."""
    return bool(inputs) and {each.name for each in inputs} == set(map(str, range(len(inputs))))


@dataclass(frozen=True)
class Column:
    """One feature, and how its cells are read."""

    name: str
    kind: ColumnKind
    gaps: bool = False  # number, date: it gets a missing-value indicator
    categories: tuple[str, ...] = ()  # category: the vocabulary. If it is one-hot, MISSING is last if there are gaps
    decimal: str = "."  # number: the decimal mark
    thousands: bool = False  # number: digits were grouped
    unit: str = ""  # number: the sign or the word that was written with it
    date_format: str | None = None  # date: a strptime format, or None for ISO 8601
    parts: tuple[str, ...] = ()  # date: the numbers that it expands to
    raw: bool = False  # number, date: it is not standardised. Coded category: its codes are not learned
    low: float | None = None  # number: the least and the greatest value in training, if they are known
    high: float | None = None
    input: str = ""  # the Input that gets this column by itself
    codes: int = 0  # category: its different values, and one more for a gap
    sentinels: tuple[float, ...] = ()  # number: values that are imputed like gaps, each with an indicator of its own
    rarer: tuple[str, ...] = ()  # category: those past the vocabulary, which only its means tell apart
    means: tuple[int, ...] = ()  # category: the targets or classes whose mean in each category is a column too

    @property
    def labels(self) -> tuple[str, ...]:
        """The category that each code stands for."""
        return self.categories + self.rarer

    @property
    def indicator_names(self) -> list[str]:
        return [f"{self.name}:missing"] * self.gaps + [f"{self.name}={code:.15g}" for code in self.sentinels]

    @property
    def is_coded(self) -> bool:
        """Whether it becomes one column of codes, rather than one for each category."""
        return self.kind == "category" and bool(self.input)

    @property
    def category_names(self) -> list[str]:
        """The encoded columns that a category fills."""
        if self.is_coded:
            return [f"{self.name}:code"]
        return [f"{self.name}={label}" for label in self.categories] + [
            f"{self.name}:mean{each}" for each in self.means
        ]

    @property
    def number_names(self) -> list[str]:
        """The columns of `Features.numbers` that this feature fills."""
        return [self.name] if self.kind == "number" else [f"{self.name}:{part}" for part in self.parts]


@dataclass(frozen=True)
class Schema:
    """The features and targets. The encoded order is numbers and dates, indicators, then categories."""

    features: tuple[Column, ...]
    targets: tuple[str, ...]
    task: Literal["regression", "classification"]
    classes: tuple[str, ...] = ()
    positive: int | None = None  # an index into `classes`
    by: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()  # the spellings given with --missing
    percent_targets: tuple[str, ...] = ()  # those that were written with a % sign
    fractions: tuple[str, ...] = ()  # numbers among which a sheet's 27% is 0.27
    inputs: tuple[NamedInput, ...] = ()  # of the first stage, if it takes them by name
    polars: tuple[str, ...] = ()  # the type of each column of a polars frame that the model takes as it is
    quantiles: tuple[float, ...] = ()  # of its one target, in ascending order, if the model predicts those

    @property
    def without_ranges(self) -> "Schema":
        """Equal for two tables that a model is given alike."""
        return replace(self, features=tuple(replace(column, low=None, high=None) for column in self.features))

    @property
    def percentages(self) -> set[str]:
        """The features and targets in which 27% is 27."""
        return {*self.percent_targets, *(column.name for column in self.features if column.unit == "%")}

    @property
    def n_outputs(self) -> int:
        return len(self.classes or self.quantiles or self.targets)

    @property
    def quantile_names(self) -> list[str]:
        return [f"quantile_{level:.15g}" for level in self.quantiles]

    @property
    def by_setting(self) -> str | tuple[str, ...] | None:
        """`by` as digests and manifests have it: one column is its name, and none is None."""
        return self.by if len(self.by) > 1 else next(iter(self.by), None)

    @cached_property
    def scalable(self) -> list[str]:
        """The feature behind each encoded column that standardising changes: numbers and dates, then indicators."""
        numbers = [column.name for column in self.features for _ in column.number_names]
        return numbers + [column.name for column in self.features for _ in column.indicator_names]

    @cached_property
    def unscaled(self) -> list[int]:
        """The encoded columns that --raw keeps as they are."""
        raw = {column.name for column in self.features if column.raw}
        return [place for place, name in enumerate(self.scalable) if name in raw]

    @cached_property
    def indicated(self) -> list[tuple[int, float]]:
        """For each indicator, its column of `Features.numbers` and the value that it marks: NaN, or a sentinel."""
        found, start = [], 0
        for column in self.features:
            found += [(start, value) for value in [math.nan] * column.gaps + list(column.sentinels)]
            start += len(column.number_names)
        return found

    @cached_property
    def categorical(self) -> list[Column]:
        """The feature behind each column of `Features.codes`."""
        return [column for column in self.features if column.kind == "category"]

    @property
    def encoded_names(self) -> list[str]:
        numbers = [name for column in self.features for name in column.number_names]
        indicators = [name for column in self.features for name in column.indicator_names]
        return numbers + indicators + [name for column in self.categorical for name in column.category_names]

    @cached_property
    def encoded_inputs(self) -> list[str | None]:
        """The Input that gets each encoded column. None gets the gap indicator of a column with an Input of its own."""
        numbers = [column.input or FEATURES for column in self.features for _ in column.number_names]
        indicators = [None if column.input else FEATURES for column in self.features for _ in column.indicator_names]
        categories = [column.input or FEATURES for column in self.categorical for _ in column.category_names]
        return [*numbers, *indicators, *categories]

    @cached_property
    def encoded_features(self) -> list[str]:
        """The feature behind each encoded column."""
        return self.scalable + [column.name for column in self.categorical for _ in column.category_names]

    @cached_property
    def input_order(self) -> list[int]:
        """The encoded column at each place of the row that the first stage is given."""
        names = [each.name for each in self.inputs] or [FEATURES]
        return [place for name in names for place, taker in enumerate(self.encoded_inputs) if taker == name]

    @cached_property
    def mean_places(self) -> list[int]:
        """Where the categories' means are, in the row that the first stage is given."""
        means, end = set[int](), len(self.scalable)
        for column in self.categorical:
            end += len(column.category_names)
            means.update(range(end - len(column.means), end))
        return [place for place, encoded in enumerate(self.input_order) if encoded in means] if means else []

    @cached_property
    def width(self) -> int:
        return len(self.encoded_names)

    def to_json(self) -> dict[str, Any]:
        features = [_listed(asdict(column)) for column in self.features]
        return _listed(asdict(self)) | {"features": features}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        features = tuple(Column(**_tupled(column)) for column in saved["features"])
        inputs = [NamedInput(name, tuple(shape), *rest) for name, shape, *rest in saved.get("inputs", ())]
        return cls(**_tupled(saved | {"features": features, "inputs": inputs}))


def _listed(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if isinstance(value, tuple) else value for key, value in fields.items()}


def _tupled(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}


@dataclass(frozen=True, eq=False)
class Features:
    """Features that are parsed, but hold nothing learned from other rows."""

    numbers: np.ndarray  # (rows, numbers and date parts) float64, NaN for a gap
    codes: np.ndarray  # (rows, category columns) int32: a place among the column's labels, or -1

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: np.ndarray | slice) -> "Features":
        return Features(self.numbers[rows], self.codes[rows])


class SplitBy(NamedTuple):
    """What keeps dependent rows on one side of a split: at most one of these. Without any, rows are shuffled."""

    time: str | None = None
    group: str | None = None
    copies: bool = False
    finer: tuple[str, ...] = ()  # if `time` is a year: the columns of its month and day
    is_found: bool = False  # in the table, and not given by the user
    is_feature: bool = False  # a time that was found stays one
    shared: str | None = None  # an identifier that matters too, and whose values are on both sides

    @property
    def column(self) -> str | None:
        return self.time or self.group

    @property
    def time_columns(self) -> list[str]:
        return [self.time, *self.finer] if self.time else []

    def to_json(self) -> dict[str, Any]:
        kept = {"time": self.time, "finer": list(self.finer), "group": self.group, "copies": self.copies}
        return {name: value for name, value in kept.items() if value}

    @property
    def reason(self) -> str:
        """For one that was found."""
        if self.time:
            columns = ", ".join(map(repr, self.time_columns))
            shared = f" The score is for values of {self.shared!r} that they have seen, and says nothing of new ones."
            reason = f"The target depends on {columns}, so models are tested on later rows than they train on."
            return reason + shared * bool(self.shared)
        if self.group:
            return (
                f"Rows with the same {self.group!r} are alike, so models are tested on values that they have not seen."
            )
        return "Many rows are copies of others, so a row and its copies stay on one side of each split."


SHUFFLED = SplitBy()


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows that have a target. A *position* counts these rows; `rows` maps it back to the input."""

    schema: Schema
    features: Features
    y: np.ndarray  # regression: (rows, targets) float64; classification: (rows,) class codes
    rows: np.ndarray  # each row's 0-based place among the input's data rows, ascending within a group
    units: np.ndarray | None  # integers: rows with the same one stay on one side of a split
    times: np.ndarray | None  # numbers in the order of time, the same in every shard
    members: Mapping[str | None, np.ndarray]  # the positions of each --by value, or {None: all}
    roles: dict[str, str]  # what became of each input column, for display
    labels: np.ndarray | None = None  # each class's label in the input's own type
    input_rows: int | None = None  # the input's data rows, dropped ones included
    weights: np.ndarray | None = None  # (rows,) float64
    target_type: str = ""  # the dtype in which a caller gave the target's numbers
    target_is_column: bool = False  # the caller gave one target, of the shape (rows, 1)
    split_by: SplitBy = SHUFFLED  # what `units` or `times` stand for

    def __len__(self) -> int:
        return len(self.y)

    def weights_of(self, rows: np.ndarray) -> np.ndarray | None:
        return None if self.weights is None else self.weights[rows]

    def group_numbers(self) -> np.ndarray:
        """Of each row."""
        numbers = np.zeros(len(self), int)
        for number, members in enumerate(self.members.values()):
            numbers[members] = number
        return numbers

    def fingerprint(self) -> str:
        """A digest of the content. How the file spelled its numbers and dates is no part of it."""
        schema = self.schema
        meaning = [schema.encoded_names, schema.targets, schema.task, schema.classes, schema.positive]
        digest = hashlib.sha256(json.dumps([*meaning, schema.by_setting, list(self.members)]).encode())
        arrays = [self.features.numbers, self.features.codes, self.y, self.rows, self.units, self.times]
        for array in [*arrays, *self.members.values(), *([] if self.weights is None else [self.weights])]:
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
    """Rows by position, from features, a data frame, an array or a sparse matrix."""
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]
