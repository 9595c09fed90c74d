"""Running the fits of a training run, each of which may be an ensemble with intervals, after any search."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from pipeline.errors import RunError
from pipeline.execution.cache import FitCache, own_builds
from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.execution.inspection import library_versions
from pipeline.execution.method import Method, Params
from pipeline.execution.rounds import Rounds
from pipeline.execution.runner import FitRunner
from pipeline.execution.session import Session
from pipeline.flows import searches
from pipeline.flows.train.recipe import final_fit
from pipeline.models.estimators import ESTIMATORS
from pipeline.records import StoredSearch
from pipeline.results import FitResult
from pipeline.scoring.metric_set import MetricSet
from pipeline.store.model_version import KeptSearch
from pipeline.store.run_tables import as_csv

_FITS_IN_A_ROUND = 2_000  # whose results are held at once


class Fitter:
    """The experiment's first chain is the model, and its last the baseline. Workers start when they are needed."""

    def __init__(self, session: Session, experiment: Experiment, groups: Sequence[str | None]) -> None:
        self._session, self._experiment, self._groups = session, experiment, groups
        self._chain = experiment.chains[0]
        self.search: KeptSearch | None = None

    @cached_property
    def runner(self) -> FitRunner:
        dataset = self._experiment.dataset
        self._session.observer.columns(len(dataset), dataset.schema.task, dataset.roles)
        largest = max(self._groups, key=lambda by: len(dataset.members[by]))
        return FitRunner(self._session, self._experiment, final_fit(self._experiment, largest), fits_per_group=2)

    @cached_property
    def plans(self) -> list[ChainPlan]:
        return self.runner.planner.plans()

    @cached_property
    def identity(self) -> tuple[list[str], dict[str, str], str]:
        """The recipe's builds, libraries and sources. For a built-in on our own workers, none needs to start."""
        backend, stages = self._experiment.settings.backend, self._chain.stages
        if all(stage.source == "builtin" for stage in stages) and self._session.has_own_workers:
            needs = [{"keras", backend} if stage.uses_keras else {ESTIMATORS[stage.name].package} for stage in stages]
            return [], library_versions(set().union(*needs)), ""
        plan = self.runner.planner.inspected[0]
        pairs = zip(stages, plan.stages, strict=False)
        has_files = any(stage.source != "builtin" and planned.kind == "estimator" for stage, planned in pairs)
        libraries = plan.libraries | (library_versions({"scipy", "skops"}) if has_files else {})
        return own_builds(self._chain, plan), libraries, plan.sources

    @property
    def members(self) -> list[Params]:
        """The user's own values are looked up again, since JSON may not hold them. Those of `auto` are as it chose."""
        method = self._method(self.plans[0])
        if not self.search:
            return [{}] * method.size
        space, named, found = method.space(), self._experiment.settings.tune, self.search.record
        return [
            {name: space.value(name, point) if name in named else value for name, value in params.items()}
            for params, point in zip(found["members"], found["points"], strict=True)
        ]

    def prepare(self, fits: Sequence[Fit], metrics: MetricSet, digests: np.ndarray, key: str, version: int) -> None:
        """Say what these groups will take and, if a search is wanted, run it on the training rows of their `fits`."""
        method = self._method(self.plans[0])
        is_wanted = method.is_tuned and not self.search
        trial_fits = searches.most_fits(method, len(fits), is_wanted, 0)
        others = len(fits) * (3 * method.most_fits + 2 * self._method(self.plans[-1]).most_fits)
        searches.announce(self._session, trial_fits + others, len(fits), searches=is_wanted)
        if is_wanted or len(fits) == len(self._groups):
            method.check(fits if is_wanted else [final_fit(self._experiment, fit.by) for fit in fits])
        if not is_wanted:
            return
        name = self._chain.name
        [outcome] = self._rounds(method.plan, f"{name}, searching", trial_fits).run([method.search(fits, metrics)])
        if outcome.error:
            raise RunError(f"No model could be fitted, so the store is as it was: {outcome.error.rstrip('.')}.")
        searches.warn_of_failures(name, [outcome], self._session.warn)
        points = [trial.point for trial in outcome.members]
        record: StoredSearch = {**searches.searched(0, outcome), "key": key, "version": version, "points": points}
        trials = as_csv(searches.trials_table({name: {0: outcome}}))
        self.search = KeptSearch(record, trials, np.unique(digests[outcome.rows]))

    def results(self, fits: Sequence[Fit], trials: Sequence[Fit], what: str) -> Iterator[tuple[Fit, FitResult]]:
        """Of the model's `fits`, and of the baseline's `trials`."""
        return (self._by_method if self._experiment.settings.method else self._singly)(fits, trials, what)

    def _singly(self, fits: Sequence[Fit], trials: Sequence[Fit], what: str) -> Iterator[tuple[Fit, FitResult]]:
        for plan, own in zip(self.plans, (fits, trials), strict=False):
            self.runner.submit(plan, own, len(own))
        done = itertools.count(1)
        for fit, result in itertools.chain.from_iterable(self.runner.as_completed()):
            yield fit, result
            if result.model == self._chain.name:
                self._session.observer.progress(what, next(done), len(fits))

    def _by_method(self, fits: Sequence[Fit], trials: Sequence[Fit], what: str) -> Iterator[tuple[Fit, FitResult]]:
        for plan, own, members in zip(self.plans, (fits, trials), (self.members, ()), strict=False):
            if not own:
                continue
            method = self._method(plan)
            size = max(1, _FITS_IN_A_ROUND // method.most_fits)
            procedures = (method.fit(own[start : start + size], members) for start in range(0, len(own), size))
            rounds = self._rounds(plan, method.chain.name if plan.chain else what, len(own) * method.most_fits)
            yield from zip(own, itertools.chain.from_iterable(rounds.run(procedures)), strict=True)

    def _method(self, plan: ChainPlan) -> Method:
        return Method(self._experiment, plan, self._session.warn)

    def _rounds(self, plan: ChainPlan, what: str, total: int) -> Rounds:
        cache = FitCache(self._experiment, None, in_memory=False)
        return Rounds(self.runner, plan, cache, self._session.observer, what, total)
