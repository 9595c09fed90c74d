"""What a flow gives the runner, and the first and last step that a worker runs for a batch of it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.base.messages import Warn
from pipeline.cluster.batches import OutOfMemory
from pipeline.data.shard import Identity, Shard
from pipeline.execution.calibrating import Interval, Uncalibrated, interval_of
from pipeline.execution.ensemble import Ensembles, Fits, Results
from pipeline.execution.experiment import Experiment, Plans
from pipeline.execution.fit import Fit
from pipeline.execution.tasks import FitBatch, prepare
from pipeline.results import FitResult


class Work(Protocol):
    """Two pure functions of some items, each of which has the `by` of a group whose rows the experiment holds.

    They take many items at once, so that small groups share the overheads. They may run on the driver or on any worker.
    """

    needs_identity: bool = False  # of its rows, which the workers are not otherwise sent
    loads_models: bool = False  # so `reduce` must not run on the driver

    def plan(self, experiment: Experiment, items: Sequence[Any]) -> list[Fits]:
        """Each item's fits."""

    def reduce(self, experiment: Experiment, items: Sequence[Any], results: Sequence[Results], warn: Warn) -> list[Any]:
        """Each item's record, which is all that the flow gets."""

    def rows_to_read(self, experiment: Experiment, items: Sequence[Any], planned: Sequence[Fits]) -> list[np.ndarray]:
        """Those that `reduce` can see `as_given`."""
        return [fit.test for fits in planned for fit in fits.values()]


class Lost(NamedTuple):
    """In place of an item's record: it kept ending its worker, or its model could not be built."""

    error: str


@dataclass(frozen=True)
class SingleFits(Work):
    """Items that are single fits already, in the table's positions. A record is the result, in those too."""

    def plan(self, experiment: Experiment, items: Sequence[Fit]) -> list[Fits]:
        return [{"": fit.moved(partial(experiment.shard.from_table, fit.by))} for fit in items]

    def reduce(
        self, experiment: Experiment, items: Sequence[Fit], results: Sequence[Results], warn: Warn
    ) -> list[FitResult]:
        return [replace(own[""], test=fit.test) for fit, own in zip(items, results, strict=True)]


@dataclass(frozen=True)
class Calibrating(Work):
    """Items whose fits were spread, in the table's positions. The driver has neither the time nor the features."""

    def plan(self, experiment: Experiment, items: Sequence[Uncalibrated]) -> list[Fits]:
        return [{} for _ in items]

    def reduce(
        self, experiment: Experiment, items: Sequence[Uncalibrated], results: Sequence[Results], warn: Warn
    ) -> list[Interval]:
        moved = (item.moved(partial(experiment.shard.from_table, item.by)) for item in items)
        return [interval_of(experiment, item, warn) for item in moved]


def begin(experiment: Experiment, plans: Plans, work: Work, items: Sequence[Any], *fetch: Any) -> FitBatch:
    """Without `fetch`, the rows are those of the experiment."""
    started = time.perf_counter()
    shard: Shard | None = fetch[0](*fetch[1:]) if fetch else None
    experiment = experiment.on(shard)
    planned = work.plan(experiment, items)
    ensembles = Ensembles(experiment, plans, planned)
    batch = prepare(experiment, plans, ensembles.single_fits)
    shard = shard and replace(shard, identity=identity_to_reduce(experiment, work, items, planned))
    return replace(batch, seconds=time.perf_counter() - started, shard=shard, planned=(items, ensembles))


def finish(before: FitBatch, experiment: Experiment, plans: Plans, work: Work) -> FitBatch:
    started = time.perf_counter()
    experiment = experiment.on(before.shard)
    items, ensembles = before.planned
    warnings = list(before.warnings)
    results = ensembles.results(experiment, plans, (state.result for state in before.results), warnings.append)
    records = work.reduce(experiment, items, results, warnings.append)
    if any(starved := [state.out_of_gpu_memory for state in before.results]):
        flags = iter(starved)
        by_item = [any(list(islice(flags, count))) for count in ensembles.counts()]
        records = [OutOfMemory(each) if is_starved else each for each, is_starved in zip(records, by_item, strict=True)]
    seconds = before.seconds + time.perf_counter() - started
    return FitBatch(records, seconds, before.observed, list(dict.fromkeys(warnings)))


def reduce(
    experiment: Experiment, identity: Identity, work: Work, items: Sequence[Any], results: Sequence[Results]
) -> tuple[list[Any], list[Any]]:
    """The records and the warnings, for items whose fits were spread over the workers."""
    warnings: list[Any] = []
    experiment = experiment.on(replace(experiment.shard, identity=identity))
    return work.reduce(experiment, items, results, warnings.append), warnings


def identity_to_reduce(experiment: Experiment, work: Work, items: Sequence[Any], planned: Sequence[Fits]) -> Identity:
    return experiment.shard.identity.giving_only(work.rows_to_read(experiment, items, planned))
