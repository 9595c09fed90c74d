"""The work of cross-validation: a fit for each model, split and group, which is scored and packed where it ran."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from pipeline.base.messages import Warn
from pipeline.base.seeds import derive_seed
from pipeline.data.shuffling import Shuffling
from pipeline.data.splits import Sides, Splits, rule_for
from pipeline.execution.ensemble import Fits, Results
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit, Params
from pipeline.execution.work import Work
from pipeline.results import FitResult, Prediction
from pipeline.scoring.fit_scores import FitScores, scores_of
from pipeline.scoring.metric_set import PackedMetrics
from pipeline.spec.settings import Cv
from pipeline.store.checkpoints import encode_fit
from pipeline.store.group_records import PackedModel


class Fold(NamedTuple):
    """One model on one split of one group."""

    chain: int
    split: int
    by: str | None
    members: Sequence[Params] = ()  # that a search chose
    sides: Sides | None = None  # in the table's positions, if no rule gives them
    tested: int = 0  # for --importance: the split's test rows in all groups
    keep: bool = False

    def fit(self, seed: int, sides: Sides) -> Fit:
        seed = derive_seed(seed, "fit", self.split, self.by)
        shuffling = Shuffling.of(len(sides[1]), self.tested, derive_seed(seed, "shuffling")) if self.tested else None
        return Fit(self.chain, self.split, self.by, seed, *sides, self.keep, self.members, shuffling=shuffling)


class Scored(NamedTuple):
    """The record of a fit that succeeded. That of any other is its result."""

    scores: FitScores | None  # None if the metrics could not be sent
    key: str
    checkpoint: bytes
    shuffled: Prediction | None
    reused: bool
    model: PackedModel | None = None  # for a fit that is kept


@dataclass(frozen=True, eq=False)
class Validation(Work):
    metrics: PackedMetrics | None
    cutoffs: np.ndarray | None

    def plan(self, experiment: Experiment, items: Sequence[Fold]) -> list[Fits]:
        settings, shard = experiment.settings, experiment.shard
        assert isinstance(settings, Cv)
        rule = rule_for(shard.dataset, settings, self.cutoffs)

        def sides(fold: Fold) -> Sides:
            if not fold.sides:
                return rule.cut(shard.dataset.members[fold.by], fold.by, fold.split)
            return shard.from_table(fold.by, fold.sides[0]), shard.from_table(fold.by, fold.sides[1])

        return [{"": fold.fit(settings.seed, sides(fold))} for fold in items]

    def reduce(
        self, experiment: Experiment, items: Sequence[Fold], results: Sequence[Results], warn: Warn
    ) -> list[Scored | FitResult]:
        metrics = self.metrics and self.metrics.on(experiment.dataset, warn)
        is_saved = getattr(experiment.settings, "out", None)

        def record(result: FitResult) -> Scored | FitResult:
            scores = scores_of(experiment.dataset, metrics, result) if metrics and result.prediction else None
            shuffled = result.shuffled
            result = replace(
                result, test=experiment.shard.in_table(result.test), shuffled=shuffled if is_saved else None
            )
            if not result.prediction:
                return result
            model = PackedModel.of(result.artifact) if result.artifact else None
            return Scored(scores, result.key, encode_fit(result), shuffled, result.reused, model)

        return [record(own[""]) for own in results]


@dataclass(frozen=True, eq=False)
class Folds:
    """All of a run's. `groups` are in the order in which their rows lie."""

    splits: Splits
    groups: Sequence[str | None]
    seed: int
    kept: Collection[int] = ()  # the chains whose models the caller gets

    def of(self, chain: int, members: Mapping[int, Sequence[Params]], tested: Mapping[int, int]) -> Iterator[Fold]:
        """For the splits that `members` has. Split by split, so that its groups finish together and can be pooled."""
        for split, by in product(members, self.groups):
            if self.splits.has(by, split):
                sides = self.splits.get(by, split).sides if self.splits.are_listed else None
                yield Fold(chain, split, by, members[split], sides, tested.get(split, 0), chain in self.kept)

    def fit(self, fold: Fold) -> Fit:
        """In the table's positions."""
        return fold.fit(self.seed, self.splits.get(fold.by, fold.split).sides)

    def fits(self, chain: int, split: int) -> list[Fit]:
        return [self.fit(Fold(chain, split, by)) for by in self.splits.groups if self.splits.has(by, split)]
