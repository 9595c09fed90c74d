"""Searches: rounds of trials, each tried on its first folds and, unless it is hopeless there, on the others.

A round is sent once the one before has ended. So what is fitted, and what shares a stack, never depends on timing,
and a run that is resumed replays the saved rounds.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from pipeline.base.messages import Caution
from pipeline.base.seeds import derive_seed
from pipeline.data.dataset import Dataset
from pipeline.execution.cache import FitCache
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit, Params
from pipeline.execution.folds import search_folds
from pipeline.execution.runner import Runner, Tally
from pipeline.models.blends import CHOSEN_TRIALS, LEARNER
from pipeline.models.spaces import Point, Space
from pipeline.results import FitResult, Prediction
from pipeline.scoring.ensembles import choose_members
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.metrics import Tested, requested_score
from pipeline.scoring.small_splits import together

SEARCHED_GROUPS = 50  # at most, stand for all in a search
ROUND = 8  # trials that are proposed together, however many workers there are
_EARLY_SHARE = 0.4  # of the folds
_KEPT_SHARE, _FEWEST_KEPT = 1 / 3, 4  # of the trials so far, by their early scores
# Searches run side by side up to these sums, since each holds all its trials' predictions.
_MOST_SEARCHES, _MOST_ROWS, _MOST_GROUPS = 100, 500_000, 2_000

T = TypeVar("T")
Rounds = Generator[list[Fit], list[FitResult], T]  # it yields single fits, and is sent their results


@dataclass(eq=False)
class Trial:
    number: int
    point: Point
    params: dict[str, Any]
    state: str = "dropped"  # or "finished", or "failed"
    early_score: float = math.nan  # on the first folds
    score: float = math.nan  # on all
    error: str = ""
    results: list[FitResult] = field(default_factory=list, repr=False)  # until the members are chosen


@dataclass(frozen=True, eq=False)
class SearchResult:
    trials: list[Trial]
    members: list[Trial]  # the best comes first. Empty if every trial failed
    folds: Sequence[Fit]

    @property
    def rows(self) -> np.ndarray:
        """All that the search has seen."""
        return np.unique(np.concatenate([rows for fit in self.folds for rows in (fit.train, fit.test)]))

    @property
    def params(self) -> list[Params]:
        """Of each member."""
        return [trial.params for trial in self.members]

    @property
    def error(self) -> str:
        return "" if self.members else f"every trial of the search failed. {self.trials[0].error}"


def search_order(seed: int, by: str | None) -> int:
    """The groups that come first stand for all."""
    return derive_seed(seed, "searched", by)


def most_fits(experiment: Experiment, plan: ChainPlan, groups: int) -> int:
    """In one search."""
    return min(groups, SEARCHED_GROUPS) * plan.trials * experiment.settings.inner_folds


def run_searches(
    runner: Runner,
    plan: ChainPlan,
    metrics: MetricSet,
    splits: Sequence[int],
    fits_of: Callable[[int], Sequence[Fit]],
    cache: FitCache | None,
) -> Iterator[tuple[int, SearchResult]]:
    """One search for each split, on the training rows of its fits, which are one for each group."""
    experiment = runner.experiment
    name, groups = experiment.chains[plan.chain].name, len(fits_of(splits[0]))
    tally = Tally(runner.session.observer, f"{name}, searching", len(splits) * most_fits(experiment, plan, groups))
    at_once = max(1, min(_MOST_SEARCHES, _MOST_ROWS // len(experiment.dataset), _MOST_GROUPS // groups))
    errors, trials = Counter[str](), 0
    for start in range(0, len(splits), at_once):
        searches = {split: _start(experiment, plan, metrics, fits_of(split)) for split in splits[start:][:at_once]}
        results = _in_step(searches, lambda fits: runner.fit(fits, tally, cache, warns=False))
        for split in searches:
            judged = results[split].trials if results[split].members else []
            errors.update(trial.error for trial in judged if trial.error)
            trials += len(judged)
            yield split, results[split]
    runner.finish(tally, plan.chain)
    if errors:
        commonest = errors.most_common(1)[0][0].rstrip(".")
        text = f"{name}: {errors.total():,} of {trials:,} trials failed, and so lost. {commonest}."
        runner.session.warn(Caution("trials-failed", text, name))


def _start(experiment: Experiment, plan: ChainPlan, metrics: MetricSet, fits: Sequence[Fit]) -> Rounds[SearchResult]:
    settings = experiment.settings
    shuffled = sorted(fits, key=lambda fit: search_order(settings.seed, fit.by))
    folds = filter(None, (search_folds(experiment, plan, fit) for fit in shuffled))
    space = experiment.space(plan, [fit.train for fit in fits])
    search = Search(experiment.dataset, metrics, space, list(itertools.islice(folds, SEARCHED_GROUPS)))
    seed = derive_seed(settings.seed, "search", fits[0].split)
    members = max(experiment.members(plan.chain), CHOSEN_TRIALS * (LEARNER in space.dimensions))
    return search.run(settings.trials, members, seed)


def _in_step(searches: Mapping[int, Rounds[T]], fit: Callable[[list[Fit]], list[FitResult]]) -> dict[int, T]:
    """What each returns. The rounds of all are fitted together."""
    answers: dict[int, Any] = dict.fromkeys(searches)
    returned = {}
    while answers:
        rounds = {}
        for split, answer in answers.items():
            try:
                rounds[split] = searches[split].send(answer)
            except StopIteration as end:
                returned[split] = end.value
        results = iter(fit(list(itertools.chain(*rounds.values()))))
        answers = {split: list(itertools.islice(results, len(fits))) for split, fits in rounds.items()}
    return returned


class Search:
    """`folds` has the inner fits of each group. A score is that of their held-out predictions together."""

    def __init__(self, dataset: Dataset, metrics: MetricSet, space: Space, folds: Sequence[Sequence[Fit]]) -> None:
        self._dataset, self._metrics, self._space = dataset, metrics, space
        cuts = [math.ceil(_EARLY_SHARE * len(own)) for own in folds]
        self._early = [fit for own, cut in zip(folds, cuts, strict=True) for fit in own[:cut]]
        self._late = [fit for own, cut in zip(folds, cuts, strict=True) for fit in own[cut:]]
        self._trials: list[Trial] = []

    def run(self, trials: int, members: int, seed: int) -> Rounds[SearchResult]:
        from pipeline.execution.sampler import Sampler  # Optuna takes half a second to import

        sampler, count = Sampler(self._space, trials, ROUND, seed), int(min(trials, self._space.size))
        for start in range(0, count, ROUND):
            points = {number: sampler.ask() for number in range(start, min(start + ROUND, count))}
            new = [Trial(number, point, self._space.params(point)) for number, point in points.items()]
            self._trials += new
            yield from self._round(new)
            for trial in new:
                sampler.tell(trial.number, self._loss(trial.early_score), self._loss(trial.score))
        return SearchResult(self._trials, self._choose(members), [*self._early, *self._late])

    def _round(self, new: list[Trial]) -> Rounds[None]:
        for trial in (yield from self._try(new, self._early)):
            trial.early_score = self._score(trial)
        losses = sorted(self._loss(trial.early_score) for trial in self._trials)
        bar = losses[min(len(losses), max(_FEWEST_KEPT, math.ceil(_KEPT_SHARE * len(losses)))) - 1]
        kept = [trial for trial in new if not trial.error and self._loss(trial.early_score) <= bar]
        for trial in (yield from self._try(kept, self._late)):
            trial.state, trial.score = "finished", self._score(trial)
            if not math.isfinite(trial.score):
                trial.state, trial.error = "failed", f"its {self._metrics.headline} is undefined or infinite"
        for trial in new:
            if trial.state != "finished":
                trial.results = []

    def _try(self, trials: list[Trial], folds: list[Fit]) -> Rounds[list[Trial]]:
        """Returns those that have not failed. All trials get the same seeds, so that they differ by less luck."""
        fits = [replace(fit, members=[trial.params]) for trial in trials for fit in folds]
        results = iter((yield fits))
        for trial in trials:
            trial.results += [replace(each, curves={}) for each in itertools.islice(results, len(folds))]
            if errors := [each.error for each in trial.results if each.error]:
                trial.state, trial.error = "failed", errors[0]
        return [trial for trial in trials if not trial.error]

    def _choose(self, count: int) -> list[Trial]:
        if not (finished := [trial for trial in self._trials if trial.state == "finished"]):
            return []
        rows, predictions = together(finished[0].results)[0], [together(trial.results)[1] for trial in finished]
        for trial in finished:
            trial.results = []
        classes = len(self._dataset.schema.classes)

        def loss(prediction: Prediction) -> tuple[float, float]:
            """Metrics of labels often tie, and then the probabilities decide."""
            brier = requested_score("brier", Tested.of(self._dataset, rows, prediction)) if classes else 0.0
            return self._loss(self._metrics.headline_score(rows, prediction)), float(np.nan_to_num(brier))

        return [finished[place] for place in choose_members(predictions, count, classes, loss)]

    def _score(self, trial: Trial) -> float:
        return self._metrics.headline_score(*together(trial.results))

    def _loss(self, score: float) -> float:
        if not math.isfinite(score):
            return math.inf
        return -score if self._metrics.higher_is_better else score
