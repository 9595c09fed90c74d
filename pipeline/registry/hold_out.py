"""Trying a group's model on rows that it has not trained on, beside the baseline."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pipeline.base.messages import Warn
from pipeline.base.seeds import derive_seed
from pipeline.data.dataset import Dataset
from pipeline.data.splits import hold_out
from pipeline.data.usable_groups import MIN_TRAINING_ROWS
from pipeline.errors import InputError
from pipeline.execution.ensemble import Fits, Results
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit, Params
from pipeline.results import FitResult, Prediction
from pipeline.scoring.comparisons import SkillScore
from pipeline.scoring.metric_set import MetricSet, PackedMetrics
from pipeline.scoring.statistics import number
from pipeline.spec.summaries import HeldOut, Live

HELD_SHARE = 0.2
NO_ROWS = np.empty(0, np.intp)


class Group(NamedTuple):
    by: str | None
    members: Sequence[Params] = ()


def final_fit(experiment: Experiment, by: str | None, members: Sequence[Params] = ()) -> Fit:
    """On all of a group's rows, to be kept."""
    seed = derive_seed(experiment.settings.seed, "final", by)
    return Fit(0, 0, by, seed, experiment.dataset.members[by], NO_ROWS, keep=True, members=members)


def beside_baseline(experiment: Experiment, held: Mapping[str, Fit | None], members: Sequence[Params]) -> Fits:
    """Each of these fits for the baseline and for the model, by its name and chain. The two may be one chain."""
    fits: dict[Hashable, Fit] = {}
    baseline = len(experiment.chains) - 1
    for name, fit in held.items():
        if fit:
            fits[name, baseline] = replace(fit, chain=baseline)
            fits[name, 0] = replace(fit, members=members)
    return fits


@dataclass(frozen=True, eq=False)
class HoldOuts:
    """How all of a candidate's groups are tried."""

    metrics: PackedMetrics
    identifying: Sequence[str]
    searched: np.ndarray  # the digests of the rows that an earlier run's search saw

    def digests(self, experiment: Experiment) -> np.ndarray:
        return experiment.shard.identity.digests_by(self.identifying)

    def splitter(self, experiment: Experiment, searched: Sequence[np.ndarray] = ()) -> "Splitter":
        """`searched` are further rows that the search saw, when they were written otherwise."""
        digests = self.digests(experiment)
        is_searched = np.isin(digests, self.searched)
        is_searched[np.concatenate([NO_ROWS, *searched])] = True
        return Splitter(experiment.dataset, experiment.settings.seed, digests, is_searched)

    def scored(
        self, experiment: Experiment, results: Sequence[Results], name: str, warn: Warn
    ) -> list["HoldOut | None"]:
        """For each group, its hold-out of this name, if it was large enough to have one."""
        metrics = self.metrics.on(experiment.dataset, warn)
        baseline = len(experiment.chains) - 1
        return [HoldOut(own[name, 0], own[name, baseline], metrics) if (name, 0) in own else None for own in results]


class Splitter:
    """Chooses the rows to hold out. Those that an earlier run's search saw never are."""

    def __init__(self, dataset: Dataset, seed: int, digests: np.ndarray, searched: np.ndarray) -> None:
        self.dataset, self.digests, self._seed = dataset, digests, seed
        self.searched = searched
        if (units := dataset.units) is not None and self.searched.any():
            for members in dataset.members.values():
                own, was_searched = units[members], self.searched[members]
                self.searched[members] = np.isin(own, own[was_searched])

    def hold_out(self, by: str | None, among: np.ndarray | None = None, wanted: float | None = None) -> Fit | None:
        """A fit that tests on about so many of the rows `among`; by default, on a fifth of the group's."""
        members = self.dataset.members[by]
        held = members if among is None else among
        held = held[~self.searched[held]]
        if among is None and len(held) == len(members):
            share = HELD_SHARE
        else:
            share = (wanted or HELD_SHARE * len(members)) / max(1, len(held))
        if share < 1:
            with suppress(InputError):  # rows of one time or one group stay together
                held = hold_out(self.dataset, held, share, derive_seed(self._seed, "held", by))[1]
        return self.holding(by, held)

    def holding(self, by: str | None, held: np.ndarray) -> Fit | None:
        """None if either side has too few rows."""
        members = self.dataset.members[by]
        if not len(held) or len(members) - len(held) < MIN_TRAINING_ROWS:
            return None
        return Fit(0, 0, by, hold_out_seed(self._seed, by), np.delete(members, members.searchsorted(held)), held)


def hold_out_seed(seed: int, by: str | None) -> int:
    return derive_seed(seed, "trial", by)  # the label is part of every stored hold-out


@dataclass(frozen=True, eq=False)
class HoldOut:
    """One group's model and the baseline, fitted without some rows and scored on those."""

    model: FitResult
    baseline: FitResult
    metrics: MetricSet
    _leads: dict[str, SkillScore | None] = field(default_factory=dict)

    @property
    def rows(self) -> np.ndarray:
        return self.model.test

    def losses(self, prediction: Prediction | None, metric: str | None = None) -> np.ndarray:
        return self.metrics.losses(self.rows, prediction, metric) if prediction else np.full(1, np.nan)

    def headline(self, prediction: Prediction | None) -> float:
        return self.metrics.headline_score(self.rows, prediction) if prediction else np.nan

    def lead(self, metric: str | None = None) -> SkillScore | None:
        if (metric := metric or self.metrics.headline) not in self._leads:
            losses = (self.losses(each.prediction, metric) for each in (self.model, self.baseline))
            self._leads[metric] = SkillScore.of(*losses)
        return self._leads[metric]

    @cached_property
    def live(self) -> Live:
        score, baseline = (number(self.headline(each.prediction)) for each in (self.model, self.baseline))
        return {"rows": len(self.rows), "score": score, "baseline": baseline}

    @cached_property
    def figures(self) -> HeldOut:
        lead = self.lead()
        return {
            "metric": self.metrics.headline,
            **self.live,
            "lead": asdict(lead) if lead else None,
            "ahead": bool(lead and lead.is_likely),
        }
