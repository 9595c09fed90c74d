"""The target: its task, its values and its classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pipeline import limits
from pipeline.data.dataset import MISSING
from pipeline.data.leakage import warn_of_missing_code
from pipeline.data.parse.cells import Cells, Table
from pipeline.data.parse.column import Interpreter, Parsed, without_infinities
from pipeline.data.parse.labels import Labels, in_order, lookalikes, match_labels, merge_gaps, read_labels
from pipeline.data.parse.missing import without_codes
from pipeline.errors import InputError
from pipeline.messages import Warn, counted, listed, nearest
from pipeline.spec.settings import Task

_FEW_VALUES = 10
_REMEDY = "Mend or empty the cell, or give --task classification if the target is labels."


@dataclass(frozen=True, eq=False)
class Target:
    task: Task
    y: np.ndarray  # for every input row; NaN or -1 where it is missing
    classes: tuple[str, ...] = ()
    percentages: tuple[str, ...] = ()  # the columns that were written with a % sign

    @property
    def present(self) -> np.ndarray:
        return self.y >= 0 if self.task == "classification" else ~np.isnan(self.y).any(axis=1)


def read_target(columns: list[Cells], task: Task | None, interpreter: Interpreter, warn: Warn) -> Target:
    if task != "classification":
        parsed = [interpreter.parse(cells, _REMEDY, codes=task is None) for cells in columns]
        if task or len(columns) > 1 or _is_quantity(columns[0], parsed[0], warn):
            values = [_quantities(cells, each, warn) for cells, each in zip(columns, parsed, strict=True)]
            y = np.column_stack(values)
            if task or len(columns) == 1 or not np.isin(y, (0, 1)).all():
                units = {cells.name: each.spelling.unit for cells, each in zip(columns, parsed, strict=True)}
                return Target("regression", y, percentages=tuple(name for name in units if units[name] == "%"))
    if len(columns) > 1:
        raise InputError(
            "Classification takes one target, a column of labels. Turn one-hot columns into one (in Python, "
            "y.argmax(axis=1)), and run separately for unrelated targets. For quantities, give --task regression."
        )
    return _classes(columns[0], warn)


def positive_class(classes: tuple[str, ...], y: np.ndarray, typed: str | None) -> int | None:
    """The class that was named. Else, of two: 1, true or yes, as in scikit-learn; or the rarer; or the second."""
    if typed is None and len(classes) != 2:
        return None
    if typed is None:
        usual = (code for code, name in enumerate(classes) if name.lower() in ("1", "true", "yes"))
        return next(usual, int(2 * y.sum() <= len(y)))
    [code] = match_labels(Labels([typed.strip()], np.zeros(1, int)), classes).coded(classes)
    if code < 0:
        raise InputError(f"--positive is {typed!r}, which is not one of the classes. {nearest(typed, classes)}")
    return int(code)


def class_places(labels: np.ndarray, missing: Sequence[str]) -> np.ndarray | None:
    """The class that each of these distinct labels becomes. None unless each has one of its own."""
    cells = without_codes(Table(pd.DataFrame({"y": labels})).cells("y"), missing)
    found = merge_gaps(read_labels(cells))
    places = found.coded(in_order(name for name in found.names if name != MISSING))
    return places if np.array_equal(np.sort(places), np.arange(len(labels))) else None


def _is_quantity(cells: Cells, parsed: Parsed, warn: Warn) -> bool:
    """Whether the task is regression, where the target's values settle that."""
    if parsed.doubt:
        raise InputError(
            f"{parsed.doubt}, so the target may be numbers or labels. Write it as plain numbers, "
            "or give --task regression or --task classification."
        )
    if parsed.kind != "number":
        return parsed.kind == "date"
    values, counts = np.unique(parsed.values[np.isfinite(parsed.values)], return_counts=True)
    if not 1 < len(values) <= 3 * _FEW_VALUES or (values % 1).any() or counts.sum() < 2 * len(values):
        return True
    # Counts start at zero and thin out; class codes and ratings stop abruptly.
    thins_out = len(values) > 5 and values[0] == 0 and (counts[-2:] < counts.sum() * np.array([0.1, 0.03])).all()
    described = f"The target {cells.name!r} has only {len(values)} values, all whole numbers"
    if len(values) <= _FEW_VALUES and not thins_out:
        raise InputError(
            f"{described}: {', '.join(f'{value:.0f}' for value in values)}. Give --task classification if they "
            "are labels, or --task regression if they are quantities."
        )
    warn(f"{described}. It is treated as a quantity; if they are labels, give --task classification.")
    return True


def _quantities(cells: Cells, parsed: Parsed, warn: Warn) -> np.ndarray:
    if parsed.kind == "date":
        raise InputError(f"The target {cells.name!r} holds dates. Turn it into a number, such as days since a start.")
    values = parsed.values
    if parsed.kind == "category":
        labels = merge_gaps(read_labels(cells))
        truth = {"False": 0.0, "True": 1.0, MISSING: np.nan}
        if words := [name for name in labels.names if name not in truth]:
            raise InputError(
                f"Regression needs numbers, but the target {cells.name!r} holds {listed(words, 3)}. "
                "For labels, give one --target and --task classification."
            )
        values = np.array([truth[name] for name in labels.names])[labels.codes]
    if unit := parsed.spelling.unit:
        warn(f"The target {cells.name!r} is read without its {unit} sign.")
    values = without_infinities(cells.name, values, warn)
    warn_of_missing_code(cells.name, values, warn)
    return values


def _classes(cells: Cells, warn: Warn) -> Target:
    labels = merge_gaps(read_labels(cells))
    classes = in_order(name for name in labels.names if name != MISSING)
    y = labels.coded(classes).astype(np.int64)
    if len(classes) > limits.MAX_CLASSES or len(classes) > max(20, (y >= 0).sum() / 2):
        raise InputError(
            f"The target {cells.name!r} has {len(classes):,} different values in {counted(len(y), 'row')}, such as "
            f"{listed(classes[:3])}: too many to be classes (the limit is {limits.MAX_CLASSES:,}, and half the "
            "rows). Merge rare labels, or give --task regression for a quantity."
        )
    if alike := lookalikes(classes):
        warn(f"The classes {listed(alike)} are kept apart. If they mean the same, spell them alike.")
    if not cells.is_boolean and set(classes) <= {"False", "True"}:  # give back the file's own spelling
        written = {text.capitalize(): text for text in reversed(cells.distinct[0].to_pylist())}
        classes = [written[name] for name in classes]
    return Target("classification", y, tuple(classes))
