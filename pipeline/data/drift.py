"""Columns that are far from what training saw, or newly empty. The bounds are wide, so that a season is no drift."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pipeline.base.messages import Caution, counted, quoted_list
from pipeline.data.dataset import MISSING, Features, Schema
from pipeline.data.few_rows import plain_cells

Profile = dict[str, dict[str, float]]  # by column: the share that is `empty` and, of numbers, `low` and `high`
# Since format 3, numbers also have their share of `zeros`, and the mean `size` of the others.
# One that orders the rows `is_time`.

_RANGES_AWAY = 3  # from the nearer end of training's range
_FAR_SHARE = 0.25  # of a column's values other than zero, which no change of unit moves
_CHANCE = 1e-4  # of so many gaps in a row
_FEW_GAPS, _FEW_ZEROS, _NEARLY_ALL = 0.2, 0.05, 0.9
_SMALLER_UNIT = 30  # times
_FEWEST_VALUES = 10
_MOST_NAMED = 3
_MOST_COLUMNS = 10_000  # of an array


class Range(NamedTuple):
    """Of one column in some rows. Where it has no numbers, `low` is above `high`."""

    rows: int
    filled: int
    low: float
    high: float
    nonzero: int
    total: float  # of their sizes

    def plus(self, other: "Range") -> "Range":
        low, high = min(self.low, other.low), max(self.high, other.high)
        sums = self.nonzero + other.nonzero, self.total + other.total
        return Range(self.rows + other.rows, self.filled + other.filled, low, high, *sums)


Ranges = dict[str, Range]


def ranges_of(x: Any, schema: Schema) -> Ranges:
    """`x` is a dataset's features, or the caller's own X."""
    ranges = {}
    for name, values, is_number in columns_in(x, schema, slice(None)):
        filled = values[np.isfinite(values)]
        ends = (float(filled.min()), float(filled.max())) if is_number and len(filled) else (np.inf, -np.inf)
        sizes = int(np.count_nonzero(filled)), float(np.abs(filled).sum())
        ranges[name] = Range(len(values), len(filled), *ends, *sizes)
    return ranges


def add_ranges(some: Ranges, others: Ranges) -> Ranges:
    return {name: ours.plus(theirs) for (name, ours), theirs in zip(some.items(), others.values(), strict=True)}


def profile_from(ranges: Ranges) -> Profile:
    profile = {name: {"empty": round(1 - each.filled / each.rows, 4)} for name, each in ranges.items()}
    for name, each in ranges.items():
        if each.low <= each.high:
            size = float(f"{each.total / max(1, each.nonzero):.4g}")  # however the table was cut up
            zeros = round(1 - each.nonzero / each.filled, 4)
            profile[name] |= {"low": each.low, "high": each.high, "zeros": zeros, "size": size}
    return profile


@dataclass
class Drift:
    """Counts that add up over the pieces of a table."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by column and what is counted
    profile: Profile = field(default_factory=dict)
    examples: dict[str, float] = field(default_factory=dict)

    def look_at(self, x: Any, schema: Schema, rows: np.ndarray, profile: Profile) -> None:
        for name, values, is_number in columns_in(x, schema, rows):
            if seen := profile.get(name):
                self.profile.setdefault(name, seen)
                self.counts.update({(name, "rows"): len(values), (name, "gaps"): int(np.isnan(values).sum())})
                if is_number and "low" in seen:
                    self.counts[name, "zeros"] += int((values == 0).sum())
                    self._look_at_numbers(name, values[np.isfinite(values) & (values != 0)], seen)

    def add(self, other: "Drift") -> None:
        self.counts.update(other.counts)
        self.profile, self.examples = other.profile | self.profile, other.examples | self.examples

    @property
    def rows(self) -> int:
        return max((self.counts[name, "rows"] for name in self.profile), default=0)

    def warnings(self) -> list[Caution]:
        """At most three."""
        far = [name for name in self.examples if self.counts[name, "far"] > _FAR_SHARE * self.counts[name, "numbers"]]
        found = []
        if far:
            more = f"; and {counted(len(far) - _MOST_NAMED, 'more column')}" * (len(far) > _MOST_NAMED)
            described = "; ".join(map(self._describe, far[:_MOST_NAMED]))
            found.append(
                Caution(
                    "far-from-training",
                    f"These rows are far from what training saw: {described}{more}. Check the units.",
                    far,
                )
            )
        if outside := [name for name in self.profile if name not in far and self._is_wholly_outside(name)]:
            text = (
                f"All of these rows lie outside training's range in {quoted_list(outside, _MOST_NAMED)}, so the model "
                "has to guess. Check the units."
            )
            found.append(Caution("outside-training", text, outside))
        if empty := list(filter(self._is_newly_empty, self.profile)):
            share = "All" if all(self.counts[name, "gaps"] == self.counts[name, "rows"] for name in empty) else "Many"
            text = f"{share} of these rows are empty in {quoted_list(empty, _MOST_NAMED)}, unlike those of training."
            found.append(Caution("newly-empty", text, empty))
        return found

    def emptied(self) -> list[str]:
        """The columns that are nearly all gaps or all zeros. Those that had many may well have them in runs."""
        found = []
        for name, seen in self.profile.items():
            rows, gaps, zeros = (self.counts[name, each] for each in ("rows", "gaps", "zeros"))
            is_empty = seen["empty"] < _FEW_GAPS and gaps > _NEARLY_ALL * rows and _is_unlikely(seen["empty"], gaps)
            is_zero = seen.get("zeros", 1) < _FEW_ZEROS and zeros == rows - gaps and _is_unlikely(seen["zeros"], zeros)
            if is_empty or is_zero:
                found.append(name)
        return found

    def shrunk(self) -> list[str]:
        """The columns whose values are nearly all tiny beside training's, as in a larger unit."""
        least = {name: max(_FEWEST_VALUES, _NEARLY_ALL * self.counts[name, "numbers"]) for name in self.profile}
        return [name for name in self.profile if self.counts[name, "tiny"] >= least[name]]

    def beyond_training(self) -> list[str]:
        """The columns that mostly lie outside training's range. A season does that too, so this is only a clue."""
        return [name for name in self.profile if self.counts[name, "outside"] > self.counts[name, "numbers"] / 2]

    def _look_at_numbers(self, name: str, values: np.ndarray, seen: dict[str, float]) -> None:
        low, high = seen["low"], seen["high"]
        is_far = _is_far(values, low, high)
        self.counts.update({(name, "numbers"): len(values), (name, "far"): int(is_far.sum())})
        self.counts[name, "outside"] += int(((values < low) | (values > high)).sum())
        self.counts[name, "tiny"] += int((np.abs(values) < seen.get("size", 0) / _SMALLER_UNIT).sum())
        if is_far.any():
            self.examples.setdefault(name, float(values[is_far][0]))

    def _describe(self, name: str) -> str:
        seen = self.profile[name]
        return f"{name!r} has values such as {self.examples[name]:g}, against {seen['low']:g} to {seen['high']:g}"

    def _is_newly_empty(self, name: str) -> bool:
        rows, gaps, usual = self.counts[name, "rows"], self.counts[name, "gaps"], self.profile[name]["empty"]
        has_many_more = gaps >= max(_FEWEST_VALUES, rows * (3 * usual + _FEW_GAPS))
        return has_many_more or (gaps == rows and _is_unlikely(usual, rows))

    def _is_wholly_outside(self, name: str) -> bool:
        numbers = self.counts[name, "numbers"]
        is_all = self.counts[name, "outside"] == numbers >= max(_FEWEST_VALUES, _NEARLY_ALL * self.counts[name, "rows"])
        return is_all and not self.profile[name].get("is_time")


def may_drift(x: Any, schema: Schema, profile: Profile) -> bool:
    """A quick look at a few rows, which are too few for gaps to tell. Without it, no `Drift` of them would warn."""
    if _is_unlikely(0, len(x) if isinstance(x, Features) else x.shape[0]):
        return True
    if isinstance(x, Features):
        names = [column.name for column in schema.features if column.kind != "category" for _ in column.number_names]
        cells: Any = zip(names, x.numbers.T.tolist(), strict=True)
    elif not (cells := plain_cells(x).items()):
        return True
    return any(
        not isinstance(value, int | float) or (value and _is_far(value, seen["low"], seen["high"]))
        for name, values in cells
        if "low" in (seen := profile.get(str(name), {}))
        for value in values
    )


def _is_far(values: Any, low: float, high: float) -> Any:
    """Of a number or an array. A smaller unit moves them by less than a range."""
    reach = _RANGES_AWAY * (high - low)
    is_tiny = (values > 0) & (values < min(low / 10, high / 50))
    return (values < low - reach) | (values > high + reach) | is_tiny


def _is_unlikely(share: float, count: int) -> bool:
    """So many in a row, of what training had this share of."""
    return max(share, 0.05) ** count < _CHANCE


def columns_in(x: Any, schema: Schema, rows: np.ndarray | slice) -> Iterator[tuple[str, np.ndarray, bool]]:
    """Each column's name, its values with NaN for a gap, and whether they are quantities. Dates always move on."""
    if isinstance(x, Features):
        place = 0
        for column in (each for each in schema.features if each.kind != "category"):
            values = x.numbers[rows, place]
            values = np.where(np.isin(values, column.sentinels), np.nan, values) if column.sentinels else values
            yield column.name, values, column.kind == "number"
            place += len(column.number_names)
        for place, column in enumerate(schema.categorical):
            gap = column.categories.index(MISSING) if MISSING in column.categories else -1 if column.is_coded else -2
            yield column.name, np.where(x.codes[rows, place] == gap, np.nan, 0.0), False
    elif isinstance(x, pd.DataFrame):
        for name, cells in x.iloc[rows].items():
            is_number = cells.dtype.kind in "iuf"
            values = cells.to_numpy(float, na_value=np.nan) if is_number else np.where(cells.isna(), np.nan, 0.0)
            yield str(name), values, is_number
    elif isinstance(x, np.ndarray) and x.ndim == 2 and x.dtype.kind in "iuf" and x.shape[1] <= _MOST_COLUMNS:
        for place in range(x.shape[1]):
            yield f"x{place}", x[rows, place].astype(float), True
