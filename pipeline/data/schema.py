"""What training saw of a table. Model stores keep this as JSON, so a field's meaning never changes."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, Self

Kind = Literal["number", "category", "date"]

GAP = ""  # the category of an empty cell


@dataclass(frozen=True)
class Column:
    """One feature, and how its cells are read."""

    name: str
    kind: Kind
    gaps: bool = False  # number, date: it gets a missing-value indicator
    categories: tuple[str, ...] = ()  # category: the one-hot vocabulary, with GAP last if there are gaps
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
