"""Getting every fit of every model onto the scoreboard: those that are saved, then the others as they complete."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.data.parts import Runs
from pipeline.data.splits import Splits
from pipeline.execution.assignments import Lost
from pipeline.execution.cache import FitCache
from pipeline.execution.experiment import ChainPlan, Fit
from pipeline.execution.rounds import Runner, refit
from pipeline.execution.runner import FitRunner
from pipeline.execution.session import Session
from pipeline.execution.tasks import FitOutcome, result_of
from pipeline.flows.cv.methods import Methods
from pipeline.flows.cv.scoring import Scored, Scoring, Wanted, fit_on
from pipeline.flows.metrics import for_workers
from pipeline.flows.tables import Table
from pipeline.results import FitResult
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.scoreboard import Scoreboard
from pipeline.store.run_checkpoints import decode_fit

_UNSCORED = Scoring()


def split_fit(table: Table, splits: Splits, index: int, by: str | None) -> Fit:
    split = splits.get(by, index)
    return fit_on(table.experiment.settings.seed, index, by, split.train, split.test)


class Fits:
    def __init__(self, session: Session, table: Table, splits: Splits, cache: FitCache, board: Scoreboard) -> None:
        self._session, self._table, self._splits, self._cache, self._board = session, table, splits, cache, board
        self._experiment, self._done = table.experiment, Counter[str]()
        self._groups = sorted(splits.groups, key=table.home)
        self._plans: dict[int, ChainPlan] = {}
        members = self._experiment.dataset.members
        self._starts = members.starts if table.is_on_workers and isinstance(members, Runs) else {}
        sample = split_fit(table, splits, splits.indices[0], max(splits.groups, key=table.sizes.__getitem__))
        if not table.is_on_workers:
            self.runner = FitRunner(session, self._experiment, sample, splits.count)
            return
        start = self._starts[sample.by]
        sample = replace(sample, train=sample.train - start, test=sample.test - start)
        self.runner = FitRunner(session, self._experiment.on(table.take([sample.by])), sample, splits.count, table)

    def run(self, methods: Methods, metrics: MetricSet) -> None:
        methods.check(self.runner.planner.inspected)
        packed = for_workers(metrics, self._session)
        runner: Runner = self if self._table.is_on_workers else self.runner
        for wave in self.runner.planner.waves():
            self._plans |= {plan.chain: plan for plan in wave}
            for plan in filter(methods.apply_to, wave):
                for result in methods.results(runner, plan, self._cache):
                    self._enter(result)
            plans = list(itertools.filterfalse(methods.apply_to, wave))
            if plans:
                self._show(self._name(plans[0].chain))
            for plan in plans:
                self._cache.check(plan, self._all(), partial(refit, runner, plan))
            scoring = Scoring(packed, self._cache.digests(plans))
            for plan in plans:
                reused = self._reuse(plan)
                self.runner.assign(plan, scoring, self._wanted(plan, reused), self._total - len(reused))
            for finished in self.runner.as_completed():
                self._gather(finished)

    # For a search's rounds, these three stand in for a runner that holds all the rows.

    def submit(self, plan: ChainPlan, fits: Iterable[Fit], count: int, *, warns: bool = True) -> None:
        fits = sorted(fits, key=lambda fit: self._table.home(fit.by))
        wanted = [Wanted(plan.chain, fit.split, fit.by, self._starts[fit.by], fit) for fit in fits]
        self.runner.assign(plan, _UNSCORED, wanted, count, has_params=any(fit.params for fit in fits), warns=warns)

    def foresee(self, plan: ChainPlan, fits: int) -> None:
        self.runner.foresee(plan, fits)

    def as_completed(self) -> Iterator[list[tuple[Any, FitResult]]]:
        for finished in self.runner.as_completed():
            yield [(wanted.fit, self._result(wanted, record)) for wanted, record in finished]

    @property
    def _total(self) -> int:
        return self._splits.count * len(self._groups)

    def _name(self, chain: int) -> str:
        return self._experiment.chains[chain].name

    def _fit(self, index: int, by: str | None) -> Fit:
        return split_fit(self._table, self._splits, index, by)

    def _all(self) -> Iterator[Fit]:
        """The largest group's first."""
        groups = sorted(self._groups, key=self._table.sizes.__getitem__, reverse=True)
        return (self._fit(index, by) for index in self._splits.indices for by in groups)

    def _wanted(self, plan: ChainPlan, skipped: Collection[tuple[int, str | None]]) -> Iterator[Wanted]:
        """Split by split, so that a split's groups finish together and can be pooled."""
        for index, by in itertools.product(self._splits.indices, self._groups):
            if (index, by) not in skipped:
                fit = self._fit(index, by) if self._splits.are_listed else None
                yield Wanted(plan.chain, index, by, self._starts.get(by), fit)

    def _reuse(self, plan: ChainPlan) -> set[tuple[int, str | None]]:
        reused = set()
        for _, result in self._cache.saved(plan, self._all()) if self._cache.had_fits else ():
            reused.add((result.split, result.by))
            self._enter(result)
            self._show(result.model)
        was_weighed = self._experiment.settings.gpus == "auto" and any(
            stage.device == "GPU" and stage.cost for stage in plan.stages
        )
        if self._cache.had_fits and not reused and was_weighed:
            self._session.notify(
                f"{self._name(plan.chain)} runs on the GPU, so fits saved on the CPU do not serve. "
                "--gpus none reuses them."
            )
        return reused

    def _gather(self, finished: list[tuple[Wanted, Any]]) -> None:
        name = self._name(finished[0][0].chain)
        scored = [(wanted, record) for wanted, record in finished if isinstance(record, Scored)]
        self._cache.keep(name, [(wanted.by, wanted.split, each.key, each.checkpoint) for wanted, each in scored])
        for wanted, each in scored:
            self._board.enter(
                name, wanted.split, wanted.by, each.scores, partial(decode_fit, each.key, each.checkpoint)
            )
        self._done[name] += len(scored)
        for wanted, record in finished if len(scored) < len(finished) else ():
            if not isinstance(record, Scored):
                self._enter(self._result(wanted, record))
        self._show(name)

    def _result(self, wanted: Wanted, record: FitResult | Lost) -> FitResult:
        if not isinstance(record, Lost):
            return record
        fit = wanted.fit or self._fit(wanted.split, wanted.by)
        return result_of(self._experiment, self._plans[wanted.chain], fit, FitOutcome(error=record.error))

    def _enter(self, result: FitResult) -> None:
        self._cache.record(result)
        self._board.add(result)
        self._done[result.model] += 1

    def _show(self, model: str) -> None:
        self._session.observer.progress(model, self._done[model], self._total)
