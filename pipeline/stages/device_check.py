"""Whether an estimator gives on a GPU what it gives on the CPU, and still does once it is stored.

Two fits on the CPU, with other seeds and another order of the rows, show how much its algorithm leaves to chance.
"""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist

from pipeline.base.seeds import seeded
from pipeline.data.dataset import take
from pipeline.results import SavedStage
from pipeline.spec.settings import Train
from pipeline.stages import kind_named
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind

EXACT, BINNED = 0.02, 0.2  # of the answers' spread. On a GPU, trees split between bins and not between values
_TIMES_CHANCE = 2
_FEWEST_TO_HOLD_OUT = 25  # rows
_LEAST_SPREAD = 0.05  # of the target's, for a model whose answers hardly vary


def difference_on_gpu(kind: StageKind, context: FitContext, data: FitData, tolerance: float) -> str:
    """In words; empty if there is none. A stage that has no form for the CPU is only tried, and stored."""
    train, x = _split(data)
    with warnings.catch_warnings(action="ignore"):  # the run's own fits will give them
        found = _fit(kind, context, train)
        answer = _answer(context, found, x)
        if not np.isfinite(answer).all():
            return "its answers on the GPU are not all numbers"
        spread = _spread(context, answer, data)
        allowed, on_cpu = tolerance * spread, None
        if not context.plan.cpu_obstacle:
            cpu = replace(context, plan=replace(context.plan, device="CPU"))
            shuffled = replace(train.take(np.random.default_rng(0).permutation(len(train.y))), seed=train.seed + 1)
            on_cpu = _fit(kind, cpu, train)
            wanted, other = _answer(cpu, on_cpu, x), _answer(cpu, _fit(kind, cpu, shuffled), x)
            spread = _spread(context, wanted, data)
            allowed = tolerance * spread + _TIMES_CHANCE * _distance(wanted, other)
            if not (distance := _distance(wanted, answer)) <= allowed:
                return f"its answers on the GPU differ from the CPU's by {distance / spread:.0%} of their spread"
        if context.stage.source != "builtin" and not isinstance(context.settings, Train):
            return ""  # it will not be stored, and was not sent with what that takes
        saved = found.save()
        if on_cpu and saved.kind != on_cpu.save().kind:
            return "what the GPU fits cannot be stored as arrays"
        is_alike = _distance(answer, _answer(context, _loaded(context, saved), x)) <= allowed
    return "" if is_alike else "what the GPU fits answers differently once it is stored"


def _split(data: FitData) -> tuple[FitData, Any]:
    """Some rows to train on, and some to answer. Among those are combinations of values that no row has."""
    is_held = np.arange(len(data.y)) % 5 == 0
    x = take(data.x, np.flatnonzero(is_held))
    if isinstance(x, np.ndarray) and x.ndim == 2:
        x = np.vstack([x, np.random.default_rng(0).permuted(x, axis=0)])
    # A frame may be for an encoder of the user's, which refuses a category that it has not seen.
    holds_out = len(data.y) >= _FEWEST_TO_HOLD_OUT and isinstance(x, np.ndarray)
    return data.take(np.flatnonzero(~is_held)) if holds_out else data, x


def _fit(kind: StageKind, context: FitContext, data: FitData) -> FittedStage:
    with seeded(data.seed):
        return kind.fit(context, replace(data, x=data.x.copy()))  # which it may overwrite


def _answer(context: FitContext, fitted: FittedStage, x: Any) -> np.ndarray:
    """Of a transformer the distances between the rows, since the signs of its components are arbitrary."""
    if not context.last:
        return pdist(np.asarray(fitted.transform(x), float))
    prediction = fitted.predict(x)
    outputs = (prediction.probabilities, prediction.decisions, prediction.values)
    answer = np.asarray(next(each for each in outputs if each is not None), float)
    return np.where(answer == -np.inf, 0, answer).reshape(len(answer), -1)  # for a class that the sample lacks


def _loaded(context: FitContext, saved: SavedStage) -> FittedStage:
    loading = LoadContext(context.stage, context.index, context.last, context.schema, True, {}, None)
    return kind_named(saved.kind or context.plan.kind).load(loading, saved)


def _spread(context: FitContext, answer: np.ndarray, data: FitData) -> float:
    of_target = 0.5 if context.schema.classes or not context.last else float(data.y.std(axis=0).mean())
    return max(float(np.sqrt(answer.var(axis=0).mean())), _LEAST_SPREAD * of_target, 1e-12)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.sqrt(np.square(one - other).mean())) if one.shape == other.shape else np.inf
