"""Bagged models: their single fits on shared inner folds, and the share that each gets in their mean."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.messages import ignore
from pipeline.data.splits import Sides
from pipeline.data.target_transform import balanced_weights
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit, Params
from pipeline.execution.folds import bagging_folds
from pipeline.models.blends import LEARNER, LEARNERS
from pipeline.models.chain import BLEND, Stage
from pipeline.results import FitResult, Prediction, combined
from pipeline.scoring.ensembles import choose_members, mean_prediction
from pipeline.scoring.metrics import Tested, plain_loss
from pipeline.training.core.library import why_no_core

_PICKS = 12
_PRIOR_ROWS = 2


class Member(NamedTuple):
    """One single fit of an ensemble."""

    params: Params
    origin: int = 0  # the place, among those that were asked for, of the member whose parameters it has
    inner: Sides | None = None


def bagged(experiment: Experiment, fit: Fit, members: Sequence[Params]) -> list[Member]:
    """Each candidate on each inner fold. A fit that is not bagged stays whole, if it has only one."""
    chain = experiment.chains[fit.chain]
    candidates = _candidates(chain.stages[-1], members)
    if not (chain.is_bagged and (fit.is_bagged or len(candidates) > 1)):
        return candidates
    if folds := bagging_folds(experiment, fit):
        return [each._replace(inner=fold) for each in candidates for fold in folds]
    return [each for each in candidates if each.params.get(LEARNER) == "linear"] or candidates


def shares_of(experiment: Experiment, members: Sequence[Member], results: Sequence[FitResult]) -> list[float]:
    """Forward selection among the candidates, on the rows that their fits held out. Its fits share a candidate's."""
    if not members[0].inner or LEARNER not in members[0].params:
        return [1 / len(members)] * len(members)
    classes = len(experiment.dataset.schema.classes)
    folds = {id(each.inner): each.inner[1] for each in members if each.inner}
    found: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))  # by candidate and fold
    for member, result in zip(members, results, strict=True):
        found[repr(member.params)][id(member.inner)].append(result.held_out)
    held_out = [
        combined([mean_prediction(own[fold], classes) for fold in folds], np.concatenate) for own in found.values()
    ]
    loss = _loss_on(experiment, np.concatenate(list(folds.values())))
    picks = Counter(list(found)[place] for place in choose_members(held_out, _PICKS, classes, loss))
    sizes = Counter(repr(each.params) for each in members)
    return [picks[name] / _PICKS / sizes[name] for name in (repr(each.params) for each in members)]


def prior_of(experiment: Experiment, fit: Fit) -> np.ndarray | None:
    """Laplace's rule: as if two more rows had followed the classes' shares, whatever their features."""
    dataset = experiment.dataset
    if not (classes := len(dataset.schema.classes)):
        return None
    actual, weights = dataset.y[fit.train], _training_weights(experiment, fit.train)
    sizes = np.bincount(actual, None if weights is None else weights / weights.mean(), classes) + 0.5
    return sizes / sizes.sum() * _PRIOR_ROWS / (len(actual) + _PRIOR_ROWS)


def by_learner(members: Sequence[Member], shares: Sequence[float]) -> dict[str, float]:
    """Empty unless they are a blend."""
    if LEARNER not in members[0].params:
        return {}
    pairs = list(zip(members, shares, strict=True))
    return {name: sum(share for each, share in pairs if each.params[LEARNER] == name) for name in LEARNERS}


def _candidates(stage: Stage, members: Sequence[Params]) -> list[Member]:
    """A member of `auto` is all three learners. One that a search chose is a single learner, beside those three."""
    if not stage.is_builtin(BLEND) or (len(members) == 1 and LEARNER in members[0]):
        return [Member(params, place) for place, params in enumerate(members)]
    chosen = {repr(params): Member(params, place) for place, params in enumerate(members) if LEARNER in params}
    if chosen:
        members = [{name: value for name, value in members[0].items() if not name.startswith(f"{BLEND}.")}]
    usable = [name for name in LEARNERS if name != "boosting" or not why_no_core()]
    usable = [stage.params["learner"]] if "learner" in stage.params else usable
    untuned = [Member({**params, LEARNER: name}, place) for place, params in enumerate(members) for name in usable]
    return [*untuned, *chosen.values()]


def _loss_on(experiment: Experiment, rows: np.ndarray) -> Callable[[Prediction], tuple[float, float]]:
    """The headline, and then the loss that they trained on. Classes go by the latter unless a metric was asked for."""
    dataset = experiment.dataset
    metrics = experiment.metrics and experiment.metrics.on(dataset, ignore)
    actual, weights = dataset.y[rows], _training_weights(experiment, rows)

    def loss(prediction: Prediction) -> tuple[float, float]:
        plain = plain_loss(Tested(actual, prediction, weights))
        if not metrics or (dataset.schema.classes and not metrics.is_chosen):
            return plain, plain
        score = metrics.headline_score(rows, prediction)
        return (-score if metrics.higher_is_better else score) if math.isfinite(score) else math.inf, plain

    return loss


def _training_weights(experiment: Experiment, rows: np.ndarray) -> np.ndarray | None:
    dataset = experiment.dataset
    is_balanced = dataset.schema.classes and experiment.settings.class_weight
    return balanced_weights(dataset.y[rows], dataset.weights_of(rows)) if is_balanced else dataset.weights_of(rows)
