"""A model on its way into a store: tried on held-out rows, and fitted on all."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from pipeline.data.splits import MIN_TRAINING_ROWS, hold_out, skipped_groups, trainable_groups
from pipeline.errors import InputError
from pipeline.execution.cache import build_digest
from pipeline.execution.experiment import Experiment, Fit
from pipeline.execution.session import Session
from pipeline.flows.train.fitter import Fitter
from pipeline.flows.train.recipe import final_fit, recipe_of
from pipeline.flows.train.rows import Rows
from pipeline.hashing import derive_seed, digest
from pipeline.records import HeldOut, ModelSummary
from pipeline.results import FitResult, Prediction
from pipeline.scoring.comparisons import SkillScore
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.oddities import spread_of
from pipeline.scoring.scoreboard import Scoreboard
from pipeline.scoring.statistics import number
from pipeline.store.draft import Draft
from pipeline.store.group_records import History
from pipeline.store.model_version import KeptSearch

HELD_SHARE = 0.2
_MOST_RECORDED = 100_000  # numbers, of a trial's predictions


@dataclass(frozen=True, eq=False)
class Trial:
    """One group's model and the baseline, fitted without some rows and scored on those."""

    fit: Fit
    model: FitResult
    baseline: FitResult


class Candidate:
    """`given` is the input table or array."""

    def __init__(self, session: Session, experiment: Experiment, given: Any, metrics: MetricSet) -> None:
        self.session, self.experiment, self.dataset = session, experiment, experiment.dataset
        self.chain, self.metrics, self.metric = experiment.chains[0], metrics, metrics.headline
        self.groups, self.skipped = trainable_groups(experiment.dataset)
        if self.skipped:
            session.warn(skipped_groups(self.skipped))
        self.recipe = recipe_of(experiment)
        self.rows = Rows(experiment, given, self.recipe.identifying)
        self.fitter = Fitter(session, experiment, self.groups)
        self.trials: dict[str | None, Trial] = {}  # whose scores are reported
        self.records: dict[str | None, Trial] = {}  # that the store keeps: the same, unless a group has had two
        self.failures: dict[str | None, str] = {}
        self.searched = np.zeros(len(self.dataset), bool)  # rows that an earlier run's search saw
        self._attempted: set[str | None] = set()
        self._leads: dict[tuple[Trial, str], SkillScore | None] = {}
        self._held_out: dict[Trial, HeldOut] = {}

    @cached_property
    def fingerprint(self) -> str:
        """Of the data, the settings and the code."""
        return self.rows.fingerprint(self.recipe.digest, self.metric)

    @cached_property
    def build(self) -> str:
        """What the code builds, and with which libraries."""
        return build_digest(*self.fitter.identity[:2])

    @property
    def trial_failures(self) -> dict[str | None, str]:
        return {by: trial.model.error for by, trial in self.trials.items() if trial.model.error}

    def take_over(self, search: KeptSearch | None) -> None:
        """Keep an earlier search, if that had the same space, code and settings."""
        if not search or search.record["key"] != self._search_key:
            return
        self.fitter.search, self.searched = search, np.isin(self.rows.digests(), search.rows)
        if (units := self.dataset.groups) is not None:
            self.searched = np.isin(units, units[self.searched])
        self.session.notify(f"The search of version {search.record['version']} still holds. `train` runs a new one.")

    @property
    def _search_key(self) -> str:
        """Unlike the build, it stays when a new category widens the network, or a library is upgraded."""
        return digest(self.recipe.digest, self.metric, self.fitter.identity[2])

    def hold_out(self, by: str | None, among: np.ndarray | None = None, wanted: float | None = None) -> Fit | None:
        """A trial that tests on about so many of the rows `among`; by default, on a fifth of the group's."""
        members, seed = self.dataset.members[by], self.experiment.settings.seed
        held = members if among is None else among
        held = held[~self.searched[held]]
        if among is None and len(held) == len(members):
            share = HELD_SHARE
        else:
            share = (wanted or HELD_SHARE * len(members)) / max(1, len(held))
        if share < 1:
            with suppress(InputError):  # rows of one time or one group stay together
                held = hold_out(self.dataset, held, share, derive_seed(seed, "held", by))[1]
        return self.trial_on(by, held)

    def trial_on(self, by: str | None, held: np.ndarray) -> Fit | None:
        """None if either side has too few rows."""
        members = self.dataset.members[by]
        if not len(held) or len(members) - len(held) < MIN_TRAINING_ROWS:
            return None
        return Fit(0, by, derive_seed(self.experiment.settings.seed, "trial", by), np.setdiff1d(members, held), held)

    def prepare(self, groups: Sequence[str | None], trials: Sequence[Fit], version: int) -> None:
        """Run any search. The rows that the trials hold out have no say in it."""
        if self.experiment.settings.method and groups:
            fits = {by: replace(final_fit(self.experiment, by), keep=False) for by in groups}
            for trial in trials:
                fits[trial.by] = replace(trial, train=np.setdiff1d(fits[trial.by].train, trial.test))
            self.fitter.prepare(list(fits.values()), self.metrics, self.rows.digests(), self._search_key, version)

    def fit(self, trials: Sequence[Fit], finals: Sequence[str | None] = (), draft: Draft | None = None) -> None:
        """Run the trials, of which a group's first is reported and its last recorded. Add `finals` to the draft."""
        builds, libraries, sources = self.fitter.identity
        recipe = replace(self.recipe, libraries=libraries, builds=builds, sources=sources, members=self.fitter.members)
        fits = [*(final_fit(self.experiment, by) for by in finals), *trials]
        tried: dict[tuple[str, Fit], FitResult] = {}
        what = self.chain.name if finals else f"{self.chain.name}, on trial"
        for fit, result in self.fitter.results(fits, trials, what):
            if not fit.keep:
                tried[result.model, fit] = result
            elif result.artifact and draft:
                draft.add(fit.by, recipe, result.artifact, len(fit.train), self.rows.contents[fit.by])
            else:
                self.failures[fit.by] = result.error
        self._attempted |= {fit.by for fit in fits}
        for fit in trials:
            self.records[fit.by] = Trial(fit, tried[self.chain.name, fit], tried[self.experiment.chains[-1].name, fit])
            self.trials.setdefault(fit.by, self.records[fit.by])

    def losses(self, rows: np.ndarray, prediction: Prediction | None, metric: str | None = None) -> np.ndarray:
        return self.metrics.losses(rows, prediction, metric) if prediction else np.full(1, np.nan)

    def headline(self, trial: Trial, prediction: Prediction | None) -> float:
        return self.metrics.headline_score(trial.fit.test, prediction) if prediction else np.nan

    def lead(self, trial: Trial, metric: str | None = None) -> SkillScore | None:
        if (key := (trial, metric or self.metric)) not in self._leads:
            losses = (self.losses(trial.fit.test, each.prediction, metric) for each in (trial.model, trial.baseline))
            self._leads[key] = SkillScore.of(*losses)
        return self._leads[key]

    def held_out(self, trial: Trial | None) -> HeldOut:
        if not trial:
            return {}
        if trial not in self._held_out:
            lead = self.lead(trial)
            self._held_out[trial] = {
                "metric": self.metric,
                "rows": len(trial.fit.test),
                "score": number(self.headline(trial, trial.model.prediction)),
                "baseline": number(self.headline(trial, trial.baseline.prediction)),
                "lead": asdict(lead) if lead else None,
                "ahead": bool(lead and lead.is_likely),
            }
        return self._held_out[trial].copy()

    def history(self, by: str | None) -> History:
        members, trial = self.dataset.members[by], self.records.get(by)
        rows = members[np.argsort(self.rows.digests()[members], kind="stable")]
        spread = [] if self.dataset.schema.classes else spread_of(self.dataset.y[members])
        if not trial or not trial.model.prediction:
            return History(self.rows.digests()[rows], self.held_out(trial), spread=spread)
        places = np.searchsorted(trial.fit.test, rows)
        was_held = trial.fit.test.take(places, mode="clip") == rows
        recorded = places[was_held][: _MOST_RECORDED // self.dataset.schema.n_outputs]
        prediction = trial.model.prediction.take(recorded)
        return History(self.rows.digests()[rows], self.held_out(trial), was_held, prediction, spread)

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
            "engine": self.fitter.plans[0].engine if self._attempted else None,
            "fits": len(self._attempted),
            "reused": 0,
            "failed": len(failures),
            "errors": [{"message": text, "count": count} for text, count in Counter(failures.values()).most_common()],
            "metrics": models[self.chain.name]["metrics"] if trials else {},
        }
        if search := self.fitter.search:
            found = search.record
            models[self.chain.name]["searches"] = [{"split": 0, "score": found["score"], "members": found["members"]}]
        return models
