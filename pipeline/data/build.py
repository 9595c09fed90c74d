"""From a data frame, or from arrays, to a dataset: every column gets a role, and every surprise is stated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pipeline import limits
from pipeline.data.dataset import MISSING, Column, Dataset, Features, NamedInput, Schema
from pipeline.data.features import Feature, read_feature, stack_features
from pipeline.data.io.precedent import holds_fractions
from pipeline.data.keys import group_codes, members_of, read_by, time_ranks
from pipeline.data.leakage import warn_of_leakage
from pipeline.data.named_inputs import NO_INPUT, PREDICTION, match_inputs, read_input, read_prediction, with_inputs
from pipeline.data.parse.cells import Cells, Table
from pipeline.data.parse.column import Interpreter, without_infinities
from pipeline.data.parse.missing import without_codes
from pipeline.data.target import Target, positive_class, read_target
from pipeline.data.weights import read_weights
from pipeline.errors import InputError
from pipeline.memory import own_room
from pipeline.messages import Warn, counted, gigabytes, listed
from pipeline.spec.settings import Fitting, Task, flag

_WHY_LEFT_OUT = {
    "empty": "it has no values",
    "constant": "it never varies",
    "row counter": "it numbers the rows, which gives the answer away in a sorted table. To keep it, use --feature",
    "identifier": "it names rows rather than describing them. To keep it, use --feature",
    "free text": "most of its values occur once. To keep it as categories, use --categorical",
}
_CLASHES = [("target", other) for other in ("feature", "drop", "by", "group", "time", "weight")]
_CLASHES += [("feature", "drop"), ("categorical", "drop"), ("by", "time"), ("by", "group")]
_CLASHES += [("raw", other) for other in ("target", "drop", "categorical")]


@dataclass(frozen=True)
class _Named:
    """The columns that the settings name, as the table spells them."""

    target: list[str]
    feature: list[str]
    drop: list[str]
    categorical: list[str]
    raw: list[str]
    by: list[str]
    group: list[str]
    time: list[str]
    weight: list[str]

    def role(self, name: str) -> str | None:
        """The role of a column that is not a candidate feature."""
        if name in self.feature:
            return None
        if taken := [role for role in ("target", "by", "group", "time", "weight") if name in getattr(self, role)]:
            return taken[0]
        return "left out: --drop" if name in self.drop else "left out: not a --feature" if self.feature else None


def build_dataset(
    frame: pd.DataFrame, settings: Fitting, warn: Warn, *, shuffled: bool, inputs: Sequence[NamedInput] = ()
) -> Dataset:
    """`shuffled` says that the splits will ignore the order of rows, which makes a date column a warning.

    With `inputs`, the features are those of a model that takes columns by name.
    """
    table = Table(frame, warn)
    named = _find_named(table, settings)
    barred = dict.fromkeys(named.target, "--target") | dict.fromkeys(named.drop, "--drop")
    takers = match_inputs(inputs, table.names.places, barred)
    preset = _preset_roles(table, named, inputs, takers)
    used = [name for name, role in preset.items() if not (role or "").startswith("left out")]

    def cells(name: str) -> Cells:
        """Made afresh each time: all columns at once would be another copy of the table."""
        return without_codes(table.cells(name), settings.missing)

    evidence = (cells(name) for name in used if name not in named.categorical + named.by + named.group)
    interpreter = Interpreter(evidence, settings.decimal, settings.date_format, frame.attrs.get("separator", ""))
    labelled = {name for name in used if name in named.categorical or table.is_categorical(name)}

    task = settings.task or ("classification" if labelled & set(named.target) else None)
    target = read_target([cells(name) for name in named.target], task, interpreter, warn)
    rows = _rows_with_a_target(target, named.target, warn)
    members: dict[str | None, np.ndarray] = {None: np.arange(len(rows))}
    if named.by:
        rows, members = _rows_by_group([cells(name) for name in named.by], rows, warn)
    _check_settings(settings, target, rows)

    insisted = {*named.feature, *named.categorical, *named.raw}

    def feature(name: str) -> Feature | str:
        own, how = cells(name).take(rows), {"categorical": name in labelled, "raw": name in named.raw}
        if name not in takers:
            return read_feature(own, interpreter, warn, named=name in insisted, **how)
        if takers[name].dtype != PREDICTION:
            return read_input(own, takers[name], interpreter, warn, **how)
        if len(named.target) > 1:
            raise InputError(f"The column {name!r} can predict one target, and there are several. Give one --target.")
        return read_prediction(own, target.classes, interpreter, warn, takers[name].name)

    found = {name: feature(name) for name in used if preset[name] is None}
    features = _kept(found, warn)
    y = target.y[rows]
    positive = positive_class(target.classes, y, settings.positive)
    columns = _with_one_decimal_mark(features)
    schema = Schema(
        columns,
        tuple(named.target),
        target.task,
        target.classes,
        positive,
        tuple(named.by),
        settings.missing,
        target.percentages,
    )
    schema = with_inputs(_with_fractions(schema, y, frame.attrs.get("fractions", ())), inputs)
    _check_size(len(rows), schema.width)
    dataset = Dataset(
        schema,
        stack_features(columns, [feature.values for feature in features], len(rows)),
        y,
        rows,
        groups=group_codes(cells(named.group[0]).take(rows), warn) if named.group else None,
        times=time_ranks(cells(named.time[0]).take(rows), interpreter) if named.time else None,
        members=members,
        roles={name: role or _described(found[name]) for name, role in preset.items()},
        labels=_original_labels(table.original(named.target[0]), target),
        input_rows=len(frame),
        weights=read_weights(cells(named.weight[0]).take(rows), interpreter) if named.weight else None,
    )
    warn_of_leakage(dataset, shuffled, warn)
    return dataset


def dataset_from_arrays(
    x: np.ndarray | None,
    y: Any,
    *,
    task: Task | None,
    positive: Any,
    warn: Warn,
    missing: Sequence[str] = (),
) -> Dataset:
    """Every column of `x` is a number and none is left out. Without `x` the dataset has no features."""
    table = Table(target_frame(y))
    names, count = list(table.names.places), len(table.rows)
    if x is not None:
        _require_length("X", x, count)
    columns = [without_codes(table.cells(name), missing) for name in names]
    task = task or ("classification" if table.is_categorical(names[0]) else None)
    target = read_target(columns, task, Interpreter(columns, None), warn)
    rows = _rows_with_a_target(target, names, warn)
    if positive is not None and not target.classes:
        raise InputError("positive would do nothing for regression. Remove it, or give task='classification'.")
    numbers = np.empty((len(rows), 0)) if x is None else without_infinities("X", _matrix(x)[rows], warn)
    _check_size(*numbers.shape)
    gaps = np.isnan(numbers).sum(axis=0)
    features = tuple(Column(f"x{i}", "number", bool(count)) for i, count in enumerate(gaps))
    code = positive_class(target.classes, target.y[rows], None if positive is None else str(positive))
    schema = Schema(features, tuple(names), target.task, target.classes, code, missing=tuple(missing))
    return Dataset(
        _with_fractions(schema, target.y[rows]),
        Features(numbers, np.empty((len(rows), 0), np.int32)),
        target.y[rows],
        rows,
        groups=None,
        times=None,
        members={None: np.arange(len(rows))},
        roles={column.name: "number" for column in features} | dict.fromkeys(names, "target"),
        labels=_original_labels(table.original(names[0]), target),
        input_rows=count,
    )


def given_groups(groups: Any, count: int, rows: np.ndarray, warn: Warn) -> np.ndarray:
    """Codes for the kept `rows`, from a caller's value for each of `count` rows."""
    _require_length("groups", groups, count)
    return group_codes(Table(pd.DataFrame({"groups": np.ravel(groups)})).cells("groups").take(rows), warn)


def _require_length(what: str, given: Any, count: int) -> None:
    if len(given) != count:
        raise InputError(f"{what} has {counted(len(given), 'row')} but y has {count:,}. They must match.")


def _find_named(table: Table, settings: Fitting) -> _Named:
    if not settings.target:
        raise InputError(f"Give --target, the column to predict. The table has {listed(table.names.places, 40)}.")
    found = {}
    for role in _Named.__annotations__:
        typed = getattr(settings, role) or ()
        names = [table.names.find(name, flag(role)) for name in ([typed] if isinstance(typed, str) else typed)]
        found[role] = list(dict.fromkeys(names))
    for one, other in _CLASHES:
        if both := [name for name in found[one] if name in found[other]]:
            raise InputError(f"Column {both[0]!r} is given to both {flag(one)} and {flag(other)}. Choose one.")
    if not len(table.rows):
        raise InputError("The table has a header but no data rows. Check the file, and --skip-rows.")
    return _Named(**found)


def _preset_roles(
    table: Table, named: _Named, inputs: Sequence[NamedInput], takers: Collection[str]
) -> dict[str, str | None]:
    """Each column's role, or None for a candidate feature."""
    roles = {name: named.role(name) for name in table.names.places}
    # A network's Input may take the weights, as an exposure.
    if idle := [name for name in named.raw if roles[name] and name not in named.weight]:
        raise InputError(f"--raw names {idle[0]!r}, which is not a feature. Remove it, or give it to --feature too.")
    takes_others = not inputs or len(inputs) > len(takers)
    others = None if takes_others else NO_INPUT
    return {name: None if name in takers else role or others for name, role in roles.items()}


def _rows_with_a_target(target: Target, names: list[str], warn: Warn) -> np.ndarray:
    rows = np.flatnonzero(target.present)
    if not len(rows):
        raise InputError(f"No row has a value for the target {listed(names)}. Check that it is the right column.")
    if len(target.classes) == 1:
        raise InputError(f"The target {names[0]!r} has one class, {target.classes[0]!r}. Add rows of another.")
    if dropped := len(target.y) - len(rows):
        warn(f"Dropped {counted(dropped, 'row')} of {len(target.y):,} with a missing target ({listed(names)}).")
    if not target.classes and len(rows) > 1 and (same := np.ptp(target.y[rows], axis=0) == 0).any():
        warn(f"The target {names[np.argmax(same)]!r} is constant, so there is nothing to learn.")
    return rows


def _rows_by_group(
    columns: list[Cells], rows: np.ndarray, warn: Warn
) -> tuple[np.ndarray, dict[str | None, np.ndarray]]:
    labels, names = read_by(columns), " or ".join(repr(cells.name) for cells in columns)
    kept = rows[labels.coded([MISSING])[rows] < 0]
    if not len(kept):
        raise InputError(f"The --by column {names} is empty in every row with a target. Choose another.")
    if len(kept) < len(rows):
        warn(f"Dropped {counted(len(rows) - len(kept), 'row')} with an empty --by column ({names}).")
    return kept, members_of(labels, kept)


def _check_settings(settings: Fitting, target: Target, rows: np.ndarray) -> None:
    for name in ("scale_target", "log_target") if target.classes else ("class_weight", "positive"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} would do nothing for {target.task}. Remove it, or change --task.")
    if settings.log_target and len(low := rows[(target.y[rows] <= -1).any(axis=1)]):
        raise InputError(
            f"--log-target needs targets above -1, but data row {low[0] + 1} has {target.y[low[0]].min():g}. "
            "Use --scale-target instead."
        )


def _kept(found: dict[str, Feature | str], warn: Warn) -> list[Feature]:
    features = [each for each in found.values() if isinstance(each, Feature)]
    reasons = []
    for reason, why in _WHY_LEFT_OUT.items():
        if names := [name for name, each in found.items() if each == reason]:
            reasons.append(f"Left out {listed(names)} ({reason}): {why}.")
    if not features:
        raise InputError(" ".join(["No column is left to predict from.", *(reasons or ["Add one, or drop fewer."])]))
    for message in reasons:
        warn(message)
    return features


def _with_one_decimal_mark(features: list[Feature]) -> tuple[Column, ...]:
    """Whole numbers show no mark. Beside decimal commas, a later 1.040 among them must not become 1.04."""
    commas = any(feature.column.decimal == "," for feature in features)
    return tuple(
        replace(each.column, decimal=",")
        if commas and each.column.kind == "number" and not each.column.thousands and not np.any(each.values % 1 > 0)
        else each.column
        for each in features
    )


def _with_fractions(schema: Schema, y: np.ndarray, read_as_fractions: Sequence[str] = ()) -> Schema:
    numbers = {each.name: np.array([each.low, each.high]) for each in schema.features if each.low is not None}
    numbers |= {} if schema.classes else dict(zip(schema.targets, y.T, strict=True))
    small = [name for name, values in numbers.items() if name in read_as_fractions or holds_fractions(values)]
    return replace(schema, fractions=tuple(name for name in small if name not in schema.percentages))


def _described(found: Feature | str) -> str:
    return found.role if isinstance(found, Feature) else f"left out: {found}"


def _check_size(rows: int, width: int) -> None:
    if width > limits.MAX_ENCODED_COLUMNS:
        raise InputError(
            f"The features encode to {width:,} columns; the limit is {limits.MAX_ENCODED_COLUMNS:,}. "
            "Choose some with --feature, or --drop those with many categories."
        )
    if (needed := 8 * rows * width) > (room := own_room()).size:
        raise InputError(
            f"{rows:,} rows of {width:,} encoded columns need {gigabytes(needed)}, which is more than {room}. "
            "Use fewer rows, or --drop columns with many categories."
        )


def _original_labels(column: pd.Series, target: Target) -> np.ndarray | None:
    if not target.classes:
        return None
    codes, first = np.unique(target.y, return_index=True)
    values = column.iloc[first[codes >= 0]].tolist()
    if all(isinstance(value, str) for value in values):
        return np.array(target.classes, object)
    return np.array(values, None if len(set(map(type, values))) == 1 else object)


def target_frame(y: Any) -> pd.DataFrame:
    """A column for each target, whatever `y` came in."""
    if isinstance(y, pd.Series | pd.Index | pd.Categorical):
        name = getattr(y, "name", None)
        y = pd.Series(y).to_frame("y" if name is None else name)
    if not isinstance(y, pd.DataFrame):
        # A list goes through objects, or NumPy would turn [1, "a", nan] into text.
        values = np.asarray(y, dtype=object if isinstance(y, list | tuple) else None)
        if np.ma.is_masked(y):
            values = np.array(y.tolist(), object)
        if not values.ndim or not values.size:
            raise InputError("y holds no values. Give an array with one entry for each row.")
        values = values.reshape(len(values), -1)
        y = pd.DataFrame(values, columns=[f"y{i}" for i in range(values.shape[1])] if values.shape[1] > 1 else ["y"])
    if y.empty:
        raise InputError("y holds no values. Give an array with one entry for each row.")
    return y


def _matrix(x: np.ndarray) -> np.ndarray:
    try:
        return np.asarray(x, np.float64).reshape(len(x), -1)
    except (TypeError, ValueError) as error:
        raise InputError(f"X is not an array of numbers ({error}). Give a data frame to use text or dates.") from None
