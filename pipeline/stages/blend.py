"""`auto`: each single fit is one of its learners. `execution/blending.py` plans them, and weighs them."""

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
from pipeline.models.portable.trees import BoostingClassifier, BoostingRegressor
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind, StagePlan
from pipeline.stages.dense import fitting_threads
from pipeline.stages.fitted_estimator import FittedEstimator
from pipeline.stages.neural import network_input
from pipeline.stages.sample import Sample
from pipeline.stages.tabular import KIND as TABULAR
from pipeline.training.boosting.grower import TreeSettings
from pipeline.training.boosting.rounds import Boosted, boost
from pipeline.training.core.library import why_no_core
from pipeline.training.engine import one_by_one, side_by_side
from pipeline.training.spec import Choice, Replica, Rows

_BOOSTING_CELLS = 4e9  # over all its trees
_ROUNDS = (50, 1_000)
_SHORTEST_BOOSTING, _FASTEST_RATE = 40, 0.3  # rounds times their rate, which rises where the rounds are few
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
                raise InputError(f"auto has no parameter {name!r}. It takes tabular.PARAM and boosting.PARAM.")
        _tree_settings(_as_learner(context, "boosting").stage)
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
        if isinstance(fitted := self.fit_many(context, [data])[0], Exception):
            raise fitted
        return fitted

    def fit_many(self, context: FitContext, fits: Sequence[FitData]) -> Sequence[FittedStage | Exception]:
        context = _as_learner(context, context.stage.params["learner"])
        if context.stage.name == "tabular":
            return TABULAR.fit_many(context, fits)
        if context.stage.name == "linear":
            return one_by_one(partial(_linear, context), fits)
        return _boosted(context, fits)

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
        estimator = LogisticRegression(C=_LOGISTIC_C, max_iter=200) if np.ptp(own.y) else DummyClassifier()
    with warnings.catch_warnings(action="ignore"):  # the blend judges how well it has converged
        estimator.fit(own.x, own.y, None if own.weights is None else own.weights / own.weights.mean())
    model = portable.from_estimator(estimator)
    codes = model.classes_ if context.schema.classes else None
    return _Member(context, model, codes, training_rows=own.x, length=None if data.held is None else {})


def _boosted(context: FitContext, fits: Sequence[FitData]) -> list[FittedStage | Exception]:
    classes, given = len(context.schema.classes), context.stage.params.get("rounds")

    def fit(data: FitData, after_round: Callable[[], None]) -> _Member:
        rows = Rows(network_input(data.x), data.y, data.weights)
        most = int(np.clip(_BOOSTING_CELLS / (rows.x.size * context.schema.n_outputs), *_ROUNDS))
        settings = _tree_settings(context.stage)
        rate = max(settings.learning_rate, min(_SHORTEST_BOOSTING / most, _FASTEST_RATE))
        settings = settings if most == _ROUNDS[1] else replace(settings, learning_rate=rate)
        held = None if given else context.validation_rows(data)
        replica = Replica(data.seed, rows) if held is None else Replica(data.seed, rows.take(~held), rows.take(held))
        boosted = boost(classes, settings, given or most, replica, after_round)
        length = None if given else {f"{BLEND}.boosting.rounds": boosted.rounds}
        codes = np.arange(classes) if classes else None
        member = _Member(context, _as_portable(boosted, rows.x, classes), codes, training_rows=rows.x, length=length)
        member.library = "native"
        return member

    return list(side_by_side(fit, fits, fitting_threads()))


def _tree_settings(stage: Stage) -> TreeSettings:
    params = {name: value for name, value in stage.params.items() if name != "rounds"}
    known = [each.name for each in fields(TreeSettings)]
    if unknown := sorted(params.keys() - known):
        raise InputError(f"auto's boosting has no parameter {unknown[0]!r}. {nearest(unknown[0], known)}")
    return TreeSettings(**params)


def _as_portable(boosted: Boosted, x: np.ndarray, classes: int) -> portable.Portable:
    form = BoostingClassifier if classes else BoostingRegressor
    about = {"form": form.name, "features": x.shape[1], "loss": "log_loss" if classes else "squared_error"}
    return form(about | ({"labels": list(range(classes))} if classes else {}), boosted.arrays)


KIND = BlendKind()
