"""A table as arrays, ready for any split. It needs only NumPy, and goes to each worker once."""

import hashlib
import json
from dataclasses import dataclass

import numpy as np

from pipeline.data.schema import Schema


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
            if array is not None:
                digest.update(_canonical(array).data)
        return digest.hexdigest()[:32]


def _canonical(array: np.ndarray) -> np.ndarray:
    """Equal values as equal bytes: one width, one NaN and one zero."""
    if array.dtype.kind != "f":
        return array.astype("<i8").ravel()
    flat = array.astype("<f8", copy=False).ravel() + 0.0
    flat[np.isnan(flat)] = np.nan
    return flat
