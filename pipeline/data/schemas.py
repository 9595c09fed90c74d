"""From a table's columns to its schema: which become features, and how. Every surprise is stated."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.base import limits
from pipeline.base.messages import Caution, Notice, Warn, flag, gigabytes, quoted_list
from pipeline.data.dataset import Column, LeftOut, Schema
from pipeline.data.features import Feature, read_feature
from pipeline.data.io.conventions import holds_fractions
from pipeline.data.memory import own_room
from pipeline.data.named_inputs import PREDICTION, read_input, read_prediction, with_inputs
from pipeline.data.parse.cells import Cells
from pipeline.data.roles import Roles
from pipeline.data.target import Target, positive_class, warn_if_constant
from pipeline.errors import InputError
from pipeline.spec.settings import Fitting

_WHY_LEFT_OUT = {
    LeftOut.EMPTY: "it has no values",
    LeftOut.CONSTANT: "it never varies",
    LeftOut.ROW_COUNTER: (
        "it numbers the rows, which gives the answer away in a sorted table. To keep it, use --feature"
    ),
    LeftOut.IDENTIFIER: "it names rows rather than describing them. To keep it, use --feature",
    LeftOut.FREE_TEXT: "most of its values occur once. To keep it as categories, use --categorical",
}


class Quantity(NamedTuple):
    """A regression target's values, and the data row of each."""

    values: np.ndarray
    rows: np.ndarray


class Described(NamedTuple):
    schema: Schema
    features: list[Feature]
    roles: dict[str, str]


def check_target(settings: Fitting, target: Target, quantities: Mapping[str, Quantity], rows: int, warn: Warn) -> None:
    for name in ("scale_target", "log_target") if target.classes else ("class_weight", "positive"):
        if getattr(settings, name):
            raise InputError(f"{flag(name)} would do nothing for {target.task}. Remove it, or change --task.")
    for name, own in quantities.items():
        warn_if_constant(name, own.values, rows, warn)
        if settings.log_target and (low := own.values <= -1).any():
            raise InputError(
                f"--log-target needs targets above -1, but data row {own.rows[low][0] + 1} has "
                f"{own.values[low][0]:g}. Use --scale-target instead."
            )


def describe_columns(
    roles: Roles,
    cells: Callable[[str], Cells],
    target: Target,
    quantities: Mapping[str, Quantity],
    class_sizes: np.ndarray,
    fractions: Sequence[str],
    warn: Warn,
) -> Described:
    """`cells` are of the rows that are kept. A sheet's percentages were read as `fractions` in some columns."""
    named, settings = roles.named, roles.settings
    found = {name: feature_of(roles, cells(name), target, warn) for name in roles.candidates}
    features = _kept(found, warn)
    schema = Schema(
        _with_one_decimal_mark(features),
        tuple(named.target),
        target.task,
        target.classes,
        positive_class(target.classes, class_sizes, settings.positive),
        tuple(named.by),
        settings.missing,
        target.percentages,
    )
    schema = with_fractions(schema, [own.values for own in quantities.values()], fractions)
    schema = with_quantiles(with_means(schema, class_sizes), settings.quantiles)
    described = {name: role or _described(found[name]) for name, role in roles.preset.items()}
    return Described(with_inputs(schema, roles.inputs), features, described)


def with_quantiles(schema: Schema, quantiles: tuple[float, ...]) -> Schema:
    if quantiles and schema.classes:
        raise InputError("--quantiles is for regression, and this target holds classes. Use their probabilities.")
    if quantiles and len(schema.targets) > 1:
        raise InputError("--quantiles takes one target. Give each a run of its own.")
    return replace(schema, quantiles=quantiles)


def with_fractions(schema: Schema, targets: Sequence[np.ndarray], read_as_fractions: Sequence[str] = ()) -> Schema:
    numbers = {each.name: np.array([each.low, each.high]) for each in schema.features if each.low is not None}
    numbers |= {} if schema.classes else dict(zip(schema.targets, targets, strict=True))
    small = [name for name, values in numbers.items() if name in read_as_fractions or holds_fractions(values)]
    return replace(schema, fractions=tuple(name for name in small if name not in schema.percentages))


def with_means(schema: Schema, class_sizes: np.ndarray) -> Schema:
    """A feature with too many categories for a column each also gets the target's mean in each."""
    commonest = np.sort(np.argsort(-class_sizes, kind="stable")[: limits.MAX_MEANS]).tolist()
    means = tuple([1] if len(commonest) == 2 else commonest or range(len(schema.targets))[: limits.MAX_MEANS])
    features = (replace(column, means=means) if column.rarer else column for column in schema.features)
    return replace(schema, features=tuple(features))


def check_size(rows: int, width: int) -> None:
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


def feature_of(roles: Roles, cells: Cells, target: Target, warn: Warn) -> Feature | LeftOut:
    name, named, interpreter = cells.name, roles.named, roles.interpreter
    how = {"categorical": name in roles.labelled, "raw": name in named.raw}
    if not (taker := roles.takers.get(name)):
        is_insisted = name in (*named.feature, *named.categorical, *named.raw)
        return read_feature(cells, interpreter, warn, named=is_insisted, imputes=roles.settings.scale, **how)
    if taker.dtype != PREDICTION:
        return read_input(cells, taker, interpreter, warn, **how)
    if len(named.target) > 1:
        raise InputError(f"The column {name!r} can predict one target, and there are several. Give one --target.")
    return read_prediction(cells, target.classes, interpreter, warn, taker.name)


def _kept(found: dict[str, Feature | LeftOut], warn: Warn) -> list[Feature]:
    features = [each for each in found.values() if isinstance(each, Feature)]
    reasons: list[Caution] = []
    for role, why in _WHY_LEFT_OUT.items():
        if names := [name for name, each in found.items() if each is role]:
            text = f"Left out {quoted_list(names)} ({role.reason}): {why}."
            reasons.append(Notice("columns-left-out", text, role.name, names))
    if not features:
        raise InputError(f"No column is left to predict from. {' '.join(reasons) or 'Add one, or drop fewer.'}")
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


def _described(found: Feature | LeftOut) -> str:
    return found.role if isinstance(found, Feature) else found
