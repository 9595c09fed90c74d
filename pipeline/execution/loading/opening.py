"""Who reads a run's table: this process or, if it is large and has groups, the workers."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.base.messages import Caution, Warn, flag
from pipeline.data.dataset import Dataset, SplitBy
from pipeline.data.frames import is_dask_frame
from pipeline.data.input import AsGiven
from pipeline.data.io.conventions import Conventions
from pipeline.data.io.locations import lies_among
from pipeline.data.own_columns import TextForm
from pipeline.data.table import Table
from pipeline.errors import InputError
from pipeline.execution.experiment import Experiment
from pipeline.execution.inspection import HEAD_ROWS
from pipeline.execution.loading.held import input_as_given, read_held, takes_x_as_it_is
from pipeline.execution.loading.inputs import Source, experiment_with_inputs
from pipeline.execution.loading.pieces import CannotShard, Pieces, of_dask_frame, of_parquet
from pipeline.execution.loading.precedent import NO_PRECEDENT, Precedent, listing
from pipeline.execution.loading.splitting import stated_split
from pipeline.execution.session import Session
from pipeline.models.chain import Chain
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Fitting


def open_table(
    settings: Fitting,
    chains: Sequence[Chain],
    arguments: Arguments,
    session: Session,
    precedent: Precedent = NO_PRECEDENT,
) -> tuple[Experiment, Table]:
    """Unless the user says how to split, the precedent's choice stands."""
    _refuse_writing_into_it(settings)
    split = stated_split(settings, arguments) or precedent.split
    warnings: list[Caution] = []  # which stand only if the table is not read again
    try:
        pieces = _pieces(settings, arguments, session, precedent.conventions, warnings.append)
        opened = pieces and _sharded(pieces, settings, chains, arguments, warnings.append, split, precedent)
    except CannotShard as reason:
        session.notify(f"The table is read into this process, because {reason}.")
        opened = None
    except InputError:
        _pass_on(warnings, session)
        raise
    if opened:
        _pass_on(warnings, session)
        return opened
    return read_held(settings, chains, arguments, session, split, precedent)


def _refuse_writing_into_it(settings: Fitting) -> None:
    for name in ("out", "store"):
        if (folder := getattr(settings, name, None)) and settings.data and lies_among(folder, settings.data):
            raise InputError(
                f"{folder} is inside the table's folder, where its files would be read as rows from then on. "
                f"Give {flag(name)} a folder elsewhere."
            )


def _pieces(
    settings: Fitting, arguments: Arguments, session: Session, conventions: Conventions, warn: Warn
) -> Pieces | None:
    if settings.by and settings.data:
        return of_parquet(settings, session, conventions, warn)
    if settings.by and is_dask_frame(arguments.x):
        return of_dask_frame(arguments.x, session)
    return None


def _sharded(
    pieces: Pieces,
    settings: Fitting,
    chains: Sequence[Chain],
    arguments: Arguments,
    warn: Warn,
    split: SplitBy | None,
    precedent: Precedent,
) -> tuple[Experiment, Table]:
    from pipeline.execution.loading.census import CensusColumns
    from pipeline.execution.loading.sharded import ShardedTable

    if arguments.cv is not None:
        raise CannotShard("cv= splits it as a whole. Use splits= or folds=")
    if whole := [name for name in ("segment", "pooled") if getattr(settings, name, None)]:
        raise CannotShard(f"{flag(whole[0])} needs all its groups together")
    if any(
        values is not None for values in (arguments.groups, arguments.weights, None if settings.target else arguments.y)
    ):
        raise CannotShard("y, groups or weight is given as values. Give the name of a column instead")
    known, settings, new = precedent.narrowed(pieces.head, settings, warn)
    pieces = replace(pieces, head=known)
    chains = [replace(chain, raw=takes_x_as_it_is(chain, pieces.head, settings)) for chain in chains]
    columns = CensusColumns(pieces, settings)

    def as_given(dataset: Dataset, text: TextForm | None) -> AsGiven:
        if text and (settings.data or settings.categorical or text != "plain"):
            raise CannotShard(
                "a model takes its own columns, whose types depend on all rows. --scale preprocesses them"
            )
        own = input_as_given(pieces.head, np.arange(0), dataset, settings, None)
        _require_one_set_of_types(arguments.x[own.columns], settings)
        return own

    def head(dataset: Dataset) -> tuple[Any, AsGiven]:
        first = np.arange(min(HEAD_ROWS, len(pieces.head)))
        return pieces.head.take(first), input_as_given(pieces.head, first, dataset, settings, "plain")

    source = Source(columns.build, as_given, head, columns.find_split, columns.with_split)
    experiment = listing(new, experiment_with_inputs(source, chains, settings, split, warn, pieces.session))
    return experiment, ShardedTable(experiment, columns)


def _require_one_set_of_types(frame: Any, settings: Fitting) -> None:
    """For an estimator that takes the Dask frame's columns as they are."""
    if settings.missing:
        raise CannotShard("--missing would change the types of the estimator's columns. Put NaN into the frame")
    if unknown := [name for name, dtype in frame.dtypes.items() if dtype == "category" and not frame[name].cat.known]:
        raise CannotShard(f"the categories of {unknown[0]!r} are unknown to Dask. Call the frame's categorize()")


def _pass_on(warnings: Sequence[Caution], session: Session) -> None:
    for warning in warnings:
        session.warn(warning)
