"""A table that this process holds: a file, or a caller's X and y."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pipeline.base.messages import Warn, flag, nearest
from pipeline.data.arrays import dataset_from_arrays, given_groups, target_frame
from pipeline.data.build import build_dataset
from pipeline.data.dataset import Dataset, LeftOut, NamedInput, SplitBy, take
from pipeline.data.frames import Notes, as_pandas, is_dask_frame, polars_types, without_missing_codes
from pipeline.data.input import AsGiven
from pipeline.data.io.locations import is_location
from pipeline.data.io.read import read_table
from pipeline.data.leakage import check_inputs
from pipeline.data.memory import refusing_when_full
from pipeline.data.named_inputs import by_position, inputs_of, side_by_side
from pipeline.data.own_columns import TextForm, own_columns
from pipeline.data.roles import NOT_FEATURES
from pipeline.data.schemas import with_quantiles
from pipeline.data.table import HeldTable
from pipeline.data.weights import given_weights
from pipeline.errors import InputError
from pipeline.execution.experiment import Experiment
from pipeline.execution.inspection import HEAD_ROWS
from pipeline.execution.loading.inputs import Source, experiment_with_inputs
from pipeline.execution.loading.precedent import NO_PRECEDENT, Precedent, listing
from pipeline.execution.loading.splitting import find_split, with_split
from pipeline.execution.session import Session
from pipeline.models.chain import BASELINE, Chain
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Fitting

_COLUMN_SETTINGS = ("feature", "drop", "categorical", "raw", "by", "group", "time", "weight")


def with_implied(settings: dict[str, Any], x: Any, y: Any, groups: Any = None) -> dict[str, Any]:
    """`settings`, and those that the arguments stand for when they are a path or columns' names."""
    for argument, given, names in (("X", x, ["data"]), ("y", y, ["target"]), ("groups", groups, ["group", "time"])):
        if given is not None and (other := [name for name in names if settings.get(name) is not None]):
            raise InputError(f"{argument} and {other[0]}= cannot both be given. Remove one.")
    implied = {"data": x} if is_location(x) else {}
    implied |= {"target": y} if _names_columns(x, y) else {}
    return settings | implied | ({"group": groups} if isinstance(groups, str) else {})


def _names_columns(x: Any, y: Any) -> bool:
    if not isinstance(y, list | tuple):
        return isinstance(y, str | int)
    if not y or not all(isinstance(name, str) for name in y) or len(set(y)) < len(y):  # labels repeat
        return False
    return is_location(x) or ((isinstance(x, pd.DataFrame) or is_dask_frame(x)) and set(y) <= set(x.columns))


@refusing_when_full("The table")
def read_held(
    settings: Fitting,
    chains: Sequence[Chain],
    arguments: Arguments,
    session: Session,
    split: SplitBy | None,
    precedent: Precedent = NO_PRECEDENT,
) -> tuple[Experiment, HeldTable]:
    warn = session.warn
    x = _demonstration() if arguments.demonstration else as_pandas(arguments.x)
    y = arguments.y
    x = by_position(x, len(y)) if isinstance(y, Sized) else x
    named = inputs_of(x) if isinstance(x, Mapping) else ()
    if x is None and not settings.data:
        raise InputError("There is no table. Give its path, or that of a flow file, first.")
    if x is not None and y is None and not settings.target:
        raise InputError("There is no target. Give y: the values, or the name of a column of X.")
    if settings.data or isinstance(x, pd.DataFrame):
        rows = read_table(settings, warn, precedent.conventions) if settings.data else x
        rows, settings, new = precedent.narrowed(rows, settings, warn)
        if y is not None and not settings.target:
            rows, settings = _with_target(rows, y, settings)
    else:
        rows, new = _as_array(side_by_side(x, named) if named else x, settings, chains), []
    chains = [
        replace(chain, raw=(bool(named) and chain is not BASELINE) or takes_x_as_it_is(chain, rows, settings))
        for chain in chains
    ]
    encoded = bool(settings.data) or any(not (chain.raw or chain.is_baseline) for chain in chains)
    if named and settings.given("scale") and settings.scale:
        raise InputError("scale=True is for tables, and a dict of arrays is passed as it is. Give X as a data frame.")

    def build(settings: Fitting, by_name: Sequence[NamedInput], warn: Warn) -> Dataset:
        if not isinstance(rows, pd.DataFrame):
            dataset = _from_arrays(rows, y, settings, warn, encoded=encoded)
            dataset = replace(dataset, schema=replace(dataset.schema, inputs=named))
        elif encoded or any(getattr(settings, name) for name in _COLUMN_SETTINGS):
            dataset = build_dataset(rows, settings, warn, by_name)
        else:
            dataset = _from_arrays(rows, _targets_in(rows, settings), settings, warn, encoded=False)
        return _with_form_of(y, _with_callers_values(dataset, arguments, rows.shape[0], warn), rows)

    def as_given(dataset: Dataset, text: TextForm | None) -> AsGiven:
        return input_as_given(rows, dataset.rows, dataset, settings, text, x)

    def head(dataset: Dataset) -> tuple[pd.DataFrame, AsGiven]:
        first = dataset.rows[:HEAD_ROWS]
        return rows.take(first), input_as_given(rows, first, dataset, settings, "plain", x)

    source = Source(
        build,
        as_given,
        head if isinstance(rows, pd.DataFrame) else None,
        lambda dataset, known: find_split(rows, dataset, settings, known),
        lambda dataset, split, warn: with_split(rows, dataset, split, settings, warn),
    )
    experiment = experiment_with_inputs(source, chains, settings, split, warn, session)
    if isinstance(rows, pd.DataFrame):
        check_inputs(experiment.shard, getattr(settings, "gap", 0), warn)
    experiment = listing(new, experiment)
    return experiment, HeldTable(experiment.shard, rows, settings)


def _as_array(x: Any, settings: Fitting, chains: Sequence[Chain]) -> Any:
    rows = without_missing_codes(x, settings.missing)
    rows = rows.tocsr() if hasattr(rows, "tocsr") else np.asarray(rows)
    naming = [flag(name) for name in ("target", *_COLUMN_SETTINGS) if getattr(settings, name)]
    naming += [chain.name for chain in chains if chain.stages[0].source == "column"]
    if naming:
        raise InputError(f"{naming[0]} names a column, and X is an array. Give X as a data frame.")
    if not rows.ndim:
        raise InputError(f"X must be an array, a data frame or a path, not a {type(x).__name__}.")
    return rows


def _with_callers_values(dataset: Dataset, arguments: Arguments, count: int, warn: Warn) -> Dataset:
    if arguments.groups is not None:
        dataset = replace(dataset, units=given_groups(arguments.groups, count, dataset.rows, warn))
    if arguments.weights is not None:
        dataset = replace(dataset, weights=given_weights(arguments.weights, count, dataset.rows))
    return dataset


def _with_form_of(y: Any, dataset: Dataset, table: Any) -> Dataset:
    """The caller gave the target's values as `y`, or its name."""
    if isinstance(table, pd.DataFrame) and isinstance(y, str) and y in table:
        y = table[y]
    dtype = y.dtypes.iloc[0] if isinstance(y, pd.DataFrame) else getattr(y, "dtype", None)
    is_number = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    is_column = getattr(y, "shape", ())[1:] == (1,)
    return replace(dataset, target_type=str(dtype) if is_number else "", target_is_column=is_column)


def _demonstration() -> pd.DataFrame:
    """442 diabetes patients (Efron, Hastie, Johnstone and Tibshirani, 2004), as scikit-learn ships them."""
    from sklearn.datasets import load_diabetes

    return load_diabetes(as_frame=True, scaled=False).frame.rename(columns={"target": "progression"})


def input_as_given(
    table: Any, rows: np.ndarray, dataset: Dataset, settings: Fitting, text: TextForm | None, given: Any = None
) -> AsGiven:
    """Some `rows` of the table's features. With a form of `text` they are typed; `given` is the caller's own X."""
    if not isinstance(table, pd.DataFrame):
        return AsGiven(dataset.schema, take(table, rows), dataset.roles)
    if settings.data or any(getattr(settings, name) for name in _COLUMN_SETTINGS):
        kept = [role not in NOT_FEATURES for role in dataset.roles.values()]
    else:
        kept = [str(name) not in dataset.schema.targets and str(name) not in settings.target for name in table]
    if settings.data and list(dataset.roles.values())[-1] is LeftOut.EMPTY:  # each line ends in a separator
        kept[-1] = False
    x = table.iloc[:, kept]
    x = take(x if settings.data else without_missing_codes(x, settings.missing), rows)
    notes: Notes = {}
    if text:
        x, notes = own_columns(x, dataset.schema, settings, text)
    return AsGiven(replace(dataset.schema, polars=polars_types(given, list(x))), x, dataset.roles, notes)


def takes_x_as_it_is(chain: Chain, rows: Any, settings: Fitting) -> bool:
    """Estimators get X as scikit-learn would give it, and users' functions get arrays as they are."""
    first = chain.stages[0]
    if first.source in ("builtin", "column") or settings.data:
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


def _from_arrays(x: Any, y: Any, settings: Fitting, warn: Warn, *, encoded: bool) -> Dataset:
    dense = (x.toarray() if hasattr(x, "toarray") else x) if encoded else None
    dataset = dataset_from_arrays(
        dense,
        y,
        task=settings.task,
        positive=settings.positive,
        warn=warn,
        missing=settings.missing,
        frame=x if isinstance(x, pd.DataFrame) else None,
    )
    if dataset.input_rows != x.shape[0]:
        raise InputError(f"X has {x.shape[0]:,} rows but y has {dataset.input_rows:,}. Give one y for each row.")
    return replace(dataset, schema=with_quantiles(dataset.schema, settings.quantiles))


def _targets_in(frame: pd.DataFrame, settings: Fitting) -> pd.DataFrame:
    by_text = {str(name): name for name in frame}
    if missing := [name for name in settings.target if name not in by_text]:
        raise InputError(f"X has no column {missing[0]!r}. {nearest(missing[0], by_text)}")
    return frame[[by_text[name] for name in settings.target]]
