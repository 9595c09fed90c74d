"""`auto`: each single fit is one of its learners. `execution/bagging.py` plans them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.base.messages import Notice, nearest
from pipeline.errors import InputError
from pipeline.models import portable
from pipeline.models.blends import LEARNERS
from pipeline.models.chain import BLEND, Stage
from pipeline.models.estimators import construct
from pipeline.models.portable.trees import BoostingClassifier, BoostingRegressor
from pipeline.scoring.constants import constant_quantiles
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind, StagePlan, fit_alone
from pipeline.stages.dense import fitting_threads
from pipeline.stages.fitted_estimator import FittedEstimator
from pipeline.stages.neural import network_input
from pipeline.stages.sample import Sample
from pipeline.stages.tabular import KIND as TABULAR
from pipeline.training.boosting.grower import TreeSettings
from pipeline.training.boosting.losses import loss_for
from pipeline.training.boosting.rounds import Boosted, boost, suited_to
from pipeline.training.core.library import why_no_core
from pipeline.training.engine import one_by_one, side_by_side
from pipeline.training.spec import Choice, Replica, Rows

_LINEAR_CELLS = 5_000_000
_PENALTIES = np.logspace(-4, 5, 10)
_LOGISTIC_C = 0.3


class BlendKind(StageKind):
    """Its plan is its network's. A store keeps each member under that member's own kind."""

    takes_weights = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin(BLEND)

    def start(self, stage: Stage, backend: str, choice: Choice | None = None) -> None:
        TABULAR.start(stage, backend, choice)

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        for name in context.stage.params.keys() - {"learner"}:
            if name.partition(".")[0] not in LEARNERS[:2]:
                raise InputError(f"auto has no parameter {name!r}. It takes learner, tabular.PARAM and boosting.PARAM.")
        if (learner := context.stage.params.get("learner", LEARNERS[0])) not in LEARNERS:
            raise InputError(f"auto has no learner {learner!r}. {nearest(str(learner), LEARNERS)}")
        _tree_settings(_as_learner(context, "boosting").stage, TreeSettings())
        if problem := why_no_core():
            sample.warnings.append(Notice("no-boosting", f"does without boosting, because {problem}."))
        sample.libraries.add("scikit-learn")
        network = _as_learner(context, "tabular").for_rows(len(sample.rows))
        plan = TABULAR.inspect(network, network.builder(sample.x.shape[1:])(), sample)
        obstacle = "its learners share one step, of which only --model tabular can go to a GPU"
        return replace(plan, wants_gpu=False, gpu_obstacle=obstacle)

    def select_engine(self, context: FitContext, data: FitData) -> Choice | None:
        if context.plan.choice and context.stage.params.get("learner") != "tabular":
            return context.plan.choice
        return TABULAR.select_engine(_as_learner(context, "tabular"), data)

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        return fit_alone(self, context, data)

    def fit_many(self, context: FitContext, fits: Sequence[FitData]) -> Sequence[FittedStage | Exception]:
        context = _as_learner(context, context.stage.params["learner"])
        if context.stage.name == "tabular":
            return TABULAR.fit_many(context, fits)
        if context.stage.name == "linear":
            return one_by_one(partial(_linear, context), fits)
        return side_by_side(partial(_boosted, context), fits, fitting_threads())

    def load(self, context: LoadContext, saved: Any) -> FittedStage:
        raise NotImplementedError


def _as_learner(context: FitContext, name: str) -> FitContext:
    return replace(context, stage=Stage(name, "builtin").with_params(context.stage.params))


@dataclass(eq=False)
class _Member(FittedEstimator):
    length: Any = None


def _linear(context: FitContext, data: FitData) -> _Member:
    """Ridge regression, whose penalty leaving one out chooses, or logistic regression."""
    from sklearn.dummy import DummyClassifier
    from sklearn.linear_model import LogisticRegression, RidgeCV

    learning = np.arange(len(data.rows)) if data.held is None else np.flatnonzero(~data.held)
    own = data.take(learning[:: -(-len(learning) * data.x.shape[1] // _LINEAR_CELLS)])
    estimator: Any = RidgeCV(_PENALTIES, alpha_per_target=True)
    if context.schema.classes:
        logistic = construct(LogisticRegression, {"C": _LOGISTIC_C, "max_iter": 200})
        estimator = logistic if np.ptp(own.y) else DummyClassifier()
    with warnings.catch_warnings(action="ignore"):  # the blend judges how well it has converged
        estimator.fit(own.x, own.y, None if own.weights is None else own.weights / own.weights.mean())
    if levels := context.schema.quantiles:  # parallel lines, through those quantiles of its errors
        offsets = constant_quantiles(own.y - estimator.predict(own.x).reshape(-1, 1), own.weights, levels)
        estimator.coef_ = np.tile(estimator.coef_, (len(levels), 1))
        estimator.intercept_ = estimator.intercept_ + offsets.outputs["quantiles"][0]
    model = portable.from_estimator(estimator)
    reach = np.ptp(own.x, axis=0)  # one wild cell must not carry the whole blend away
    model.arrays = {**model.arrays, "limits": np.array([own.x.min(axis=0) - reach, own.x.max(axis=0) + reach])}
    codes = model.classes_ if context.schema.classes else None
    return _Member(context, model, codes, training_rows=own.x, length=None if data.held is None else {})


def _boosted(context: FitContext, data: FitData, after_round: Callable[[], None]) -> _Member:
    """It stops by itself, within any `rounds` that it is given. With those, it needs no rows to stop on."""
    rows, classes = Rows(network_input(data.x), data.y, data.weights), len(context.schema.classes)
    suited, most = suited_to(rows.x.shape, context.schema.n_outputs, has_quantiles=bool(context.schema.quantiles))
    settings = _tree_settings(context.stage, suited)
    rounds, held = context.stage.params.get("rounds"), data.held
    if held is None and not rounds:
        held = context.validation_rows(data)
    replica = Replica(data.seed, rows) if held is None else Replica(data.seed, rows.take(~held), rows.take(held))
    boosted = boost(loss_for(classes, context.schema.quantiles), settings, rounds or most, replica, after_round)
    length = None if held is None else {f"{BLEND}.boosting.rounds": boosted.rounds}
    model, codes = _as_portable(boosted, rows.x, classes), np.arange(classes) if classes else None
    member = _Member(context, model, codes, training_rows=rows.x, length=length)
    member.library = "native"
    return member


def _tree_settings(stage: Stage, otherwise: TreeSettings) -> TreeSettings:
    params = {name: value for name, value in stage.params.items() if name != "rounds"}
    if not isinstance(rounds := stage.params.get("rounds", 1), int) or rounds < 1:
        raise InputError(f"boosting's rounds must be a whole number from 1, not {rounds!r}.")
    known = [each.name for each in fields(TreeSettings)]
    if unknown := sorted(params.keys() - known):
        raise InputError(f"auto's boosting has no parameter {unknown[0]!r}. {nearest(unknown[0], known)}")
    return replace(otherwise, **params)


def _as_portable(boosted: Boosted, x: np.ndarray, classes: int) -> portable.Portable:
    form = BoostingClassifier if classes else BoostingRegressor
    about = {"form": form.name, "features": x.shape[1], "loss": "log_loss" if classes else "squared_error"}
    return form(about | ({"labels": list(range(classes))} if classes else {}), boosted.arrays)


KIND = BlendKind()
