"""A model on its way into a store: tried on held-out rows, fitted on all, and checked as it will be served."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.data.dataset import take
from pipeline.data.frames import describe_frame
from pipeline.data.row_hashes import row_digests
from pipeline.data.splits import MIN_TRAINING_ROWS, hold_out, skipped_groups, trainable_groups
from pipeline.errors import InputError
from pipeline.execution.cache import FitCache, build_digest, own_builds, recipe_digest
from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.execution.inspection import library_versions
from pipeline.execution.method import Method, Params
from pipeline.execution.rounds import Rounds
from pipeline.execution.runner import FitRunner
from pipeline.execution.session import Session
from pipeline.flows import searches
from pipeline.flows.train.search import members_of, run_search
from pipeline.hashing import derive_seed, digest
from pipeline.memory import give_back_freed_memory
from pipeline.models.estimators import ESTIMATORS
from pipeline.records import Figures, HeldOut, ModelSummary, Provenance
from pipeline.results import FitResult, Prediction
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.promotion import SkillScore
from pipeline.scoring.scoreboard import Scoreboard
from pipeline.scoring.statistics import number
from pipeline.spec.settings import Placement
from pipeline.store.model_version import Draft, KeptSearch, Recipe, Version, jsonable

HELD_SHARE = 0.2
_NO_ROWS = np.empty(0, np.intp)
_FITS_IN_A_ROUND = 2_000  # whose results are held at once


@dataclass(frozen=True, eq=False)
class HoldoutResult:
    """One group's model and the baseline, fitted without some rows and scored on those."""

    fit: Fit
    model: FitResult
    baseline: FitResult


class Candidate:
    """The experiment's first chain is the model, and its last the baseline. `rows` is the input table or array."""

    def __init__(self, session: Session, experiment: Experiment, rows: Any, metrics: MetricSet) -> None:
        self.session, self.experiment, self.dataset, self.rows = session, experiment, experiment.dataset, rows
        self.chain, self.metrics, self.metric = experiment.chains[0], metrics, metrics.headline
        self.groups, self.skipped = trainable_groups(experiment.dataset)
        if self.skipped:
            session.warn(skipped_groups(self.skipped))
        self.recipe = recipe_of(experiment)
        self.trials: dict[str | None, HoldoutResult] = {}
        self.failures: dict[str | None, str] = {}
        self.search: KeptSearch | None = None
        self._searched = np.zeros(len(self.dataset), bool)  # rows that an earlier run's search saw
        self._attempted: set[str | None] = set()
        self._digests: dict[tuple[str, ...], np.ndarray] = {}
        self._leads: dict[tuple[HoldoutResult, str], SkillScore | None] = {}
        self._kept: np.ndarray | None = None  # the positions that `rows` still has, after `release_rows`

    @cached_property
    def fingerprint(self) -> str:
        """Of the data, the settings and the code. The order of the rows is no part of it."""
        if not isinstance(self.rows, pd.DataFrame):
            return digest(self.recipe.digest, self.metric, self.experiment.fingerprint())
        members = self.dataset.members
        weights = [] if self.dataset.weights is None else [list(map(self.weighting, members))]
        return digest(self.recipe.digest, self.metric, [(by, np.sort(self.digests(by))) for by in members], *weights)

    @cached_property
    def build(self) -> str:
        """What the code builds, and with which libraries. For a built-in on our own workers, none needs to start."""
        settings, stages = self.experiment.settings, self.chain.stages
        if all(stage.source == "builtin" for stage in stages) and self.session.has_own_workers:
            needs = [
                {"keras", settings.backend} if stage.uses_keras else {ESTIMATORS[stage.name].package}
                for stage in stages
            ]
            return build_digest([], library_versions(set().union(*needs)))
        plan = self._plans[0]
        return build_digest(own_builds(self.chain, plan), plan.libraries)

    @property
    def trial_failures(self) -> dict[str | None, str]:
        return {by: trial.model.error for by, trial in self.trials.items() if trial.model.error}

    def digests(self, by: str | None, columns: Sequence[str] = ()) -> np.ndarray:
        """A number for each of the group's rows, from its values in `columns`; by default, in the recipe's."""
        return self._row_digests(columns)[self.dataset.members[by]]

    def _row_digests(self, columns: Sequence[str] = ()) -> np.ndarray:
        key = tuple(columns or self.recipe.identifying)
        if key not in self._digests:
            table = isinstance(self.rows, pd.DataFrame)
            found = (
                row_digests(self.rows, key, self.experiment.settings) if table else np.zeros(self.rows.shape[0], "u8")
            )
            self._digests[key] = found[self.dataset.rows]
        return self._digests[key]

    def take_over(self, current: Version) -> None:
        """Keep its search, if that had the same space, code and settings."""
        if not (search := current.search) or search.record["key"] != self._search_key:
            return
        self.search, self._searched = search, np.isin(self._row_digests(), search.rows)
        if (units := self.dataset.groups) is not None and self.dataset.times is None:
            self._searched = np.isin(units, units[self._searched])
        self.session.notify(
            f"The search of version {search.record['version']} still holds. `train` would run a new one."
        )

    @property
    def _search_key(self) -> str:
        """Unlike the build, it stays when a new category widens the network, or a library is upgraded."""
        is_built_in = all(stage.source == "builtin" for stage in self.chain.stages)
        return digest(self.recipe.digest, self.metric, "" if is_built_in else self._plans[0].sources)

    def weighting(self, by: str | None) -> str:
        """A digest of the weight that each row has. A row whose weight changes is still one that the model has seen."""
        if (weights := self.dataset.weights_of(self.dataset.members[by])) is None:
            return ""
        rows = self.digests(by)
        order = np.lexsort((weights, rows))
        return digest(rows[order], weights[order])

    def input_rows(self, positions: np.ndarray) -> Any:
        """These rows as `predict` would be given them."""
        places = self.dataset.rows[positions] if self._kept is None else np.searchsorted(self._kept, positions)
        rows = take(self.rows, places)
        if isinstance(rows, pd.DataFrame) and "separator" in self.rows.attrs:  # read from a file
            return pa.table([pa.array(rows.iloc[:, place]) for place in range(rows.shape[1])], list(rows))
        return rows

    def first_rows(self, by: str | None) -> np.ndarray:
        return self.dataset.members[by][:4]

    def release_rows(self) -> None:
        """Keep of a table only its digests and each group's `first_rows`. As text, it is many times the dataset."""
        if isinstance(self.rows, pd.DataFrame):
            _ = self.fingerprint
            self._kept = np.sort(np.concatenate([self.first_rows(by) for by in self.groups]))
            self.rows = take(self.rows, self.dataset.rows[self._kept])
            give_back_freed_memory()

    def hold_out(self, by: str | None, among: np.ndarray | None = None, share: float = HELD_SHARE) -> Fit | None:
        """A trial that tests on a share of the rows `among`, by default the group's. None if it has too few."""
        members, seed = self.dataset.members[by], self.experiment.settings.seed
        among = members if among is None else among
        if not len(held := among[~self._searched[among]]):
            return None
        share = min(1.0, share * (len(among) / len(held)))
        with suppress(InputError):  # rows of one time or one group stay together
            held = hold_out(self.dataset, held, share, derive_seed(seed, "held", by))[1]
        if len(members) - len(held) < MIN_TRAINING_ROWS:
            return None
        return Fit(0, by, derive_seed(seed, "trial", by), np.setdiff1d(members, held), held)

    @cached_property
    def runner(self) -> FitRunner:
        self.session.observer.columns(len(self.dataset), self.dataset.schema.task, self.dataset.roles)
        largest = max(self.groups, key=lambda by: len(self.dataset.members[by]))
        return FitRunner(self.session, self.experiment, self._final(largest), fits_per_group=2)

    @cached_property
    def _plans(self) -> list[ChainPlan]:
        return self.runner.planner.plans()

    def fit(self, trials: Sequence[Fit], finals: Sequence[str | None], draft: Draft) -> None:
        """Run the trials, and add to the draft the models of `finals`, fitted on all their rows."""
        model, fits = self._plans[0], [*map(self._final, finals), *trials]
        if self.experiment.settings.method and not self._attempted:
            self._prepare(trials, draft.number)
        recipe = replace(
            self.recipe, libraries=model.libraries, builds=own_builds(self.chain, model), members=self._members
        )
        tried: dict[tuple[str, str | None], FitResult] = {}
        what = self.chain.name if finals else f"{self.chain.name}, on trial"
        run = self._by_method if self.experiment.settings.method else self._singly
        for fit, result in run(fits, trials, what):
            if not fit.keep:
                tried[result.model, fit.by] = result
            elif result.artifact:
                draft.add(fit.by, recipe, result.artifact, self.digests(fit.by), self.weighting(fit.by))
            else:
                self.failures[fit.by] = result.error
        self._attempted |= {fit.by for fit in fits}
        for fit in trials:
            results = tried[self.chain.name, fit.by], tried[self.experiment.chains[-1].name, fit.by]
            self.trials[fit.by] = HoldoutResult(fit, *results)

    def _singly(self, fits: Sequence[Fit], trials: Sequence[Fit], what: str) -> Iterator[tuple[Fit, FitResult]]:
        """The model's `fits`, and the baseline's `trials`."""
        for plan, own in zip(self._plans, (fits, trials), strict=False):
            self.runner.submit(plan, own, len(own))
        done = itertools.count(1)
        for fit, result in itertools.chain.from_iterable(self.runner.as_completed()):
            yield fit, result
            if result.model == self.chain.name:
                self.session.observer.progress(what, next(done), len(fits))

    def _by_method(self, fits: Sequence[Fit], trials: Sequence[Fit], what: str) -> Iterator[tuple[Fit, FitResult]]:
        """The same, where each is several fits."""
        for plan, own, members in zip(self._plans, (fits, trials), (self._members, ()), strict=False):
            method = self._method(plan)
            size = max(1, _FITS_IN_A_ROUND // method.most_fits)
            procedures = (method.fit(own[start : start + size], members) for start in range(0, len(own), size))
            rounds = self._rounds(plan, method.chain.name if plan.chain else what, len(own) * method.most_fits)
            yield from zip(own, itertools.chain.from_iterable(rounds.run(procedures)), strict=True) if own else ()

    def _prepare(self, trials: Sequence[Fit], version: int) -> None:
        """Say what it will take, and search. The rows that the trials hold out have no say in the search."""
        method, tried = self._method(self._plans[0]), {fit.by: fit for fit in trials}
        is_needed = method.is_tuned and not self.search
        fits = [tried.get(by) or self._final(by) for by in self.groups]
        most = sum(len(fits) * (1 + (not plan.chain)) * self._method(plan).most_fits for plan in self._plans)
        trial_fits = searches.most_fits(method, len(fits), is_needed, 0)
        searches.announce(self.session, most + trial_fits, len(fits), searches=is_needed)
        method.check(fits)
        if is_needed:
            rounds = self._rounds(method.plan, f"{self.chain.name}, searching", trial_fits)
            self.search = run_search(method, rounds, fits, self.metrics, self._row_digests(), self._search_key, version)

    @property
    def _members(self) -> list[Params]:
        method = self._method(self._plans[0])
        return members_of(self.search.record, method) if self.search else [{}] * method.size

    def _method(self, plan: ChainPlan) -> Method:
        return Method(self.experiment, plan, self.session.warn)

    def _rounds(self, plan: ChainPlan, what: str, total: int) -> Rounds:
        return Rounds(
            self.runner, plan, FitCache(self.experiment, None, in_memory=False), self.session.observer, what, total
        )

    def losses(self, trial: HoldoutResult, prediction: Prediction | None, metric: str | None = None) -> np.ndarray:
        return self.metrics.losses(trial.fit.test, prediction, metric) if prediction else np.full(1, np.nan)

    def headline(self, trial: HoldoutResult, prediction: Prediction | None) -> float:
        return self.metrics.score(trial.fit.test, prediction)[self.metric] if prediction else np.nan

    def lead(self, by: str | None, metric: str | None = None) -> SkillScore | None:
        if not (trial := self.trials.get(by)):
            return None
        if (key := (trial, metric or self.metric)) not in self._leads:
            losses = (self.losses(trial, each.prediction, metric) for each in (trial.model, trial.baseline))
            self._leads[key] = SkillScore.of(*losses)
        return self._leads[key]

    def held_out(self, by: str | None) -> HeldOut:
        """What the store records of a group's trial."""
        if not (trial := self.trials.get(by)):
            return {}
        lead = self.lead(by)
        return {
            "metric": self.metric,
            "rows": len(trial.fit.test),
            "score": number(self.headline(trial, trial.model.prediction)),
            "baseline": number(self.headline(trial, trial.baseline.prediction)),
            "lead": asdict(lead) if lead else None,
            "ahead": bool(lead and lead.is_likely),
        }

    def models(self, groups: Collection[str | None]) -> dict[str, ModelSummary]:
        """The summary's `models`: the trials' scores, pooled over `groups`, and a count of all groups' fits."""
        trials = [self.trials[by] for by in groups if by in self.trials]
        names = [chain.name for chain in self.experiment.chains]
        board = Scoreboard(self.dataset, names, split_kind="random", metrics=self.metrics, groups=len(trials))
        for trial in trials:
            for result in (trial.model, trial.baseline)[: len(names)]:
                board.add(replace(result, engine=None))
        models = board.summarise()["models"] if trials else {}
        failures = {by: f"the held-out fit failed: {error}" for by, error in self.trial_failures.items()}
        failures |= self.failures
        models[self.chain.name] = {
            "engine": self._plans[0].engine if self._attempted else None,
            "fits": len(self._attempted),
            "reused": 0,
            "failed": len(failures),
            "errors": [{"message": text, "count": count} for text, count in Counter(failures.values()).most_common()],
            "metrics": models[self.chain.name]["metrics"] if trials else {},
        }
        if self.search:
            found = self.search.record
            models[self.chain.name]["searches"] = [{"split": 0, "score": found["score"], "members": found["members"]}]
        return models

    def provenance(self, groups: Collection[str | None]) -> Provenance:
        settings, models = self.experiment.settings, self.models(groups)
        provenance: Provenance = {
            "model": self.chain.name,
            "fingerprint": None if self.failures else self.fingerprint,
            "build": self.build,
            "data": {"name": settings.data and settings.data.name, "rows": len(self.dataset)}
            | {"fingerprint": self.dataset.fingerprint()},
            "settings": jsonable(settings.model_dump(exclude=_NOT_THE_MODELS) | {"by": self.dataset.schema.by_setting}),
            "backend": settings.backend,
            "metric": self.metric,
            "scores": {name: _means(model["metrics"]) for name, model in models.items()},
        }
        if self.search:
            provenance["search"] = self.search.record
        return provenance

    def _final(self, by: str | None) -> Fit:
        return final_fit(self.experiment, by)


_NOT_THE_MODELS = {"data", "model", "store", "cron", "trust_code", *Placement.model_fields}


def _means(metrics: Mapping[str, Figures]) -> dict[str, float | None]:
    return {name: figures["mean"] for name, figures in metrics.items()}


def final_fit(experiment: Experiment, by: str | None) -> Fit:
    """On all of a group's rows, to be kept."""
    seed = derive_seed(experiment.settings.seed, "final", by)
    return Fit(0, by, seed, experiment.dataset.members[by], _NO_ROWS, keep=True)


def recipe_of(experiment: Experiment) -> Recipe:
    chain, settings = experiment.chains[0], experiment.settings
    dataset, schema = experiment.dataset, experiment.dataset.schema
    raw, columns = None, [column.name for column in schema.features]
    if chain.raw and isinstance(experiment.raw, pd.DataFrame):
        raw = jsonable(describe_frame(experiment.raw))
        columns = list(map(str, experiment.raw))
    elif chain.raw:
        raw = {"shape": list(experiment.raw.shape[1:])}
    identifying = [*columns, *schema.targets, *filter(None, [settings.time])]
    kinds = sorted((column.name, column.kind, *filter(None, [column.input])) for column in schema.features)
    roles = schema.targets, schema.task, schema.by_setting, settings.group, settings.time, settings.positive
    layout = raw and {key: value for key, value in raw.items() if key != "values"}  # those belong to the data
    whole = digest(recipe_digest(chain, settings), kinds, layout, roles, *filter(None, [settings.method]))
    labels = [] if dataset.labels is None else jsonable(dataset.labels.tolist())
    return Recipe(schema, chain.stages, whole, labels, identifying, raw, interval=settings.interval)
