"""From the caller's X and y to a study."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pipeline.data.columns import build_dataset, dataset_from_arrays, given_groups, target_frame
from pipeline.data.dataset import Dataset
from pipeline.data.frames import without_missing_codes
from pipeline.data.reading import read_table
from pipeline.data.wording import Warn
from pipeline.errors import InputError, nearest
from pipeline.models.chain import Chain, with_baseline
from pipeline.spec.settings import Fitting, flag
from pipeline.stages.records import Study
from pipeline.stages.work import take

_COLUMN_SETTINGS = ("feature", "drop", "categorical", "raw", "by", "group", "time")


def with_inputs(settings: dict[str, Any], x: Any, y: Any, groups: Any = None) -> dict[str, Any]:
    """`settings`, and those that the arguments stand for when they are a path or columns' names."""
    for argument, given, names in (("X", x, ["data"]), ("y", y, ["target"]), ("groups", groups, ["group", "time"])):
        if given is not None and (other := [name for name in names if settings.get(name) is not None]):
            raise InputError(f"{argument} and {other[0]}= cannot both be given. Remove one.")
    implied = {"data": x} if isinstance(x, str | os.PathLike) else {}
    implied |= {"target": y} if _names_columns(x, y) else {}
    return settings | implied | ({"group": groups} if isinstance(groups, str) else {})


def _names_columns(x: Any, y: Any) -> bool:
    if not isinstance(y, list | tuple):
        return isinstance(y, str | int)
    if not y or not all(isinstance(name, str) for name in y) or len(set(y)) < len(y):  # labels repeat
        return False
    return isinstance(x, str | os.PathLike) or (isinstance(x, pd.DataFrame) and set(y) <= set(x))


def make_study(
    chains: Sequence[Chain], x: Any, y: Any, groups: Any, settings: Fitting, warn: Warn, *, shuffled: bool
) -> tuple[Study, Any]:
    """The study, and its input as a table with the target in it or as an array."""
    if y is None and not settings.target:
        raise InputError("There is no target. Give y: the values, or the name of a column of X.")
    if settings.data or isinstance(x, pd.DataFrame):
        rows = read_table(settings, warn) if settings.data else x
        if not settings.target:
            rows, settings = _with_target(rows, y, settings)
    else:
        rows = without_missing_codes(x, settings.missing)
        rows = rows.tocsr() if hasattr(rows, "tocsr") else np.asarray(rows)
        if named := [name for name in ("target", *_COLUMN_SETTINGS) if getattr(settings, name)]:
            raise InputError(f"{flag(named[0])} names a column, and X is an array. Give X as a data frame.")
        if not rows.ndim:
            raise InputError(f"X must be an array, a data frame or a path, not a {type(x).__name__}.")
    chains = [replace(chain, raw=_takes_x_as_it_is(chain, rows, settings)) for chain in chains]
    encoded = any(not (chain.raw or chain.is_baseline) for chain in chains)
    if isinstance(rows, pd.DataFrame):
        dataset, raw = _from_frame(rows, groups, settings, warn, encoded=encoded, shuffled=shuffled)
        raw = without_missing_codes(raw, settings.missing) if any(chain.raw for chain in chains) else None
    else:
        dense = (rows.toarray() if hasattr(rows, "toarray") else rows) if encoded else None
        dataset, raw = _from_arrays(dense, y, groups, settings, warn), rows
        if dataset.input_rows != rows.shape[0]:
            raise InputError(f"X has {rows.shape[0]:,} rows but y has {dataset.input_rows:,}. Give one y for each row.")
    raw = take(raw, dataset.rows) if any(chain.raw for chain in chains) else None
    return Study(dataset, with_baseline(chains), settings, raw), rows


def _takes_x_as_it_is(chain: Chain, rows: Any, settings: Fitting) -> bool:
    """Estimators get X as scikit-learn would give it, and users' functions get arrays as they are."""
    first = chain.stages[0]
    if first.source == "builtin" or settings.data:
        return False
    if settings.given("scale") and settings.scale:
        if rows.ndim > 2:
            raise InputError("scale=True is for tables. For arrays of higher rank, start with a Normalization layer.")
        return False
    return first.source == "object" or not isinstance(rows, pd.DataFrame)


def _with_target(frame: pd.DataFrame, y: Any, settings: Fitting) -> tuple[pd.DataFrame, Fitting]:
    targets = target_frame(y)
    if len(targets) != len(frame):
        raise InputError(f"X has {len(frame):,} rows but y has {len(targets):,}. Give one y for each row.")
    while taken := [name for name in targets if name in frame]:
        if isinstance(y, pd.Series | pd.DataFrame) and np.array_equal(frame[taken[0]], targets[taken[0]]):
            raise InputError(f"X still holds the target {taken[0]!r}. Drop it from X, or give y={taken[0]!r}.")
        targets = targets.add_prefix("target_")
    # By position, as scikit-learn does: joining on the index would silently reorder or drop rows.
    joined = pd.concat([each.reset_index(drop=True) for each in (frame, targets)], axis=1)
    return joined, settings.model_copy(update={"target": tuple(map(str, targets))})


def _from_arrays(x: Any, y: Any, groups: Any, settings: Fitting, warn: Warn) -> Dataset:
    return dataset_from_arrays(
        x, y, task=settings.task, positive=settings.positive, groups=groups, warn=warn, missing=settings.missing
    )


def _from_frame(
    frame: pd.DataFrame, groups: Any, settings: Fitting, warn: Warn, *, encoded: bool, shuffled: bool
) -> tuple[Dataset, pd.DataFrame]:
    """The dataset, and the columns that a chain gets if it takes X as it is."""
    by_text = {str(name): name for name in frame}
    if encoded or any(getattr(settings, name) for name in _COLUMN_SETTINGS):
        dataset = build_dataset(frame, settings, warn, shuffled=shuffled)
        if groups is not None:
            dataset = replace(dataset, groups=given_groups(groups, len(frame), dataset.rows, warn))
        apart = ("target", "by", "group", "time", "left out: --drop", "left out: not a --feature")
        return dataset, frame.iloc[:, [role not in apart for role in dataset.roles.values()]]
    if missing := [name for name in settings.target if name not in by_text]:
        raise InputError(f"X has no column {missing[0]!r}. {nearest(missing[0], by_text)}")
    targets = [by_text[name] for name in settings.target]
    return _from_arrays(None, frame[targets], groups, settings, warn), frame.drop(columns=targets)
