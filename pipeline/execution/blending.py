"""The share that each single fit of a bagged model gets in their mean, and that which a constant gets."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.messages import ignore
from pipeline.data.splits import Sides
from pipeline.data.target_transform import balanced_weights
from pipeline.execution.bagging import Member
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit
from pipeline.models.blends import LEARNER, LEARNERS
from pipeline.results import FitResult, Prediction, combined
from pipeline.scoring.constants import best_constant, constant_quantiles, unless_the_mean_suits
from pipeline.scoring.ensembles import choose_members, mean_prediction
from pipeline.scoring.metrics import Tested, plain_loss

_PICKS = 12
_PRIOR_ROWS = 2
_NEGLIGIBLE = 1e-3
_FLATTERY = 0.7  # in nats, for each fold
_SUREST = 3.0  # of a constant, in log-odds, so that the rows keep an order


class Blend(NamedTuple):
    shares: np.ndarray  # of the members. What they leave of 1 is a constant's
    prior: np.ndarray  # that constant, times its share


def blend_of(experiment: Experiment, fit: Fit, members: Sequence[Member], results: Sequence[FitResult]) -> Blend:
    """Forward selection among the candidates, on the rows that their fits held out. Its fits share a candidate's."""
    shares, doubt = np.full(len(members), 1 / len(members)), 0.0
    if folds := list({id(each.inner): each.inner for each in members if each.inner}.values()):
        names, classes = [repr(each.params) for each in members], len(experiment.dataset.schema.classes)
        held_out, sizes = _held_out(members, results, classes), Counter(names)
        picks = dict(sizes)
        if LEARNER in members[0].params:
            loss = _loss_on(experiment, np.concatenate([held for _, held in folds]))
            picks = Counter(list(sizes)[place] for place in choose_members(held_out, _PICKS, classes, loss))
        shares = np.array([picks[name] / sizes[name] for name in names]) / sum(picks.values())
        doubt = _doubt(experiment, folds, mean_prediction(held_out, classes, [picks[name] for name in sizes]))
    constant = _constant(experiment, fit.train)
    if constant.probabilities is not None:
        doubt = max(doubt, _PRIOR_ROWS / (len(fit.train) + _PRIOR_ROWS))  # Laplace's rule
    elif doubt and (metrics := unless_the_mean_suits(experiment.metrics)):
        constant = best_constant(experiment.dataset, fit.train, metrics.on(experiment.dataset, ignore))
    finest = next(each for each in (constant.probabilities, constant.quantiles, constant.values) if each is not None)
    return Blend(shares * (1 - doubt), doubt * finest[0])


def by_learner(members: Sequence[Member], shares: np.ndarray) -> dict[str, float]:
    """Empty unless they are of `auto`."""
    if LEARNER not in members[0].params:
        return {}
    learners = np.array([each.params[LEARNER] for each in members])
    found = {name: float(shares[learners == name].sum()) for name in LEARNERS}
    return found | {"constant": max(0.0, 1 - sum(found.values()))}


def _held_out(members: Sequence[Member], results: Sequence[FitResult], classes: int) -> list[Prediction]:
    """Each candidate's, fold after fold."""
    found: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for member, result in zip(members, results, strict=True):
        found[repr(member.params)][id(member.inner)].append(result.held_out)
    return [
        combined([mean_prediction(fits, classes) for fits in own.values()], np.concatenate) for own in found.values()
    ]


def _doubt(experiment: Experiment, folds: Sequence[Sides], prediction: Prediction) -> float:
    """The chance that a constant is the better model. Stopping on a fold flatters the fit by about a parameter."""
    rows = np.concatenate([held for _, held in folds])
    constants = [_constant(experiment, learning).take(np.zeros(len(held), int)) for learning, held in folds]
    schema, actual, weights = experiment.dataset.schema, experiment.dataset.y[rows], _training_weights(experiment, rows)
    rivals = prediction, combined(constants, np.concatenate)
    ours, theirs = (plain_loss(schema, Tested(actual, each, weights)) for each in rivals)
    ratio = math.log((theirs + 1e-12) / (ours + 1e-12))
    gain = theirs - ours if schema.classes else ratio if schema.quantiles else ratio / 2  # in nats for each row
    if not schema.classes:  # a few huge targets can hide all that it gets right
        gain = max(gain, *map(_gain_in_ranks, actual.T, prediction.values.T))
    evidence = max(len(rows) * gain - _FLATTERY * len(folds), -_SUREST)
    chance = float(np.exp(-np.logaddexp(0, evidence)))
    return chance if chance > _NEGLIGIBLE else 0.0


def _gain_in_ranks(actual: np.ndarray, predicted: np.ndarray) -> float:
    if not (np.ptp(actual) and np.ptp(predicted)):
        return 0.0
    one, other = (np.sort(each).searchsorted(each) for each in (actual, predicted))
    return -math.log1p(-(np.clip(np.corrcoef(one, other)[0, 1], 0, 0.999) ** 2)) / 2


def _constant(experiment: Experiment, rows: np.ndarray) -> Prediction:
    """One row. A class that these rows lack stays possible."""
    y, weights = experiment.dataset.y[rows], _training_weights(experiment, rows)
    if levels := experiment.dataset.schema.quantiles:
        return constant_quantiles(y, weights, levels)
    if not (classes := len(experiment.dataset.schema.classes)):
        return Prediction(np.average(y, axis=0, weights=weights)[None])
    sizes = np.bincount(y, None if weights is None else weights / weights.mean(), classes)[None] + 0.5
    return Prediction(sizes.argmax(axis=1), sizes / sizes.sum())


def _loss_on(experiment: Experiment, rows: np.ndarray) -> Callable[[Prediction], tuple[float, float]]:
    """The headline, and then the loss that they trained on. Only numbers go by a headline that nobody asked for."""
    dataset = experiment.dataset
    metrics = experiment.metrics and experiment.metrics.on(dataset, ignore)
    actual, weights = dataset.y[rows], _training_weights(experiment, rows)

    def loss(prediction: Prediction) -> tuple[float, float]:
        plain = plain_loss(dataset.schema, Tested(actual, prediction, weights))
        if not metrics or ((dataset.schema.classes or dataset.schema.quantiles) and not metrics.is_chosen):
            return plain, plain
        score = metrics.headline_score(rows, prediction)
        return (-score if metrics.higher_is_better else score) if math.isfinite(score) else math.inf, plain

    return loss


def _training_weights(experiment: Experiment, rows: np.ndarray) -> np.ndarray | None:
    dataset = experiment.dataset
    is_balanced = dataset.schema.classes and experiment.settings.class_weight
    return balanced_weights(dataset.y[rows], dataset.weights_of(rows)) if is_balanced else dataset.weights_of(rows)
