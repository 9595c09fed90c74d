"""Whether an estimator gives on a GPU what it gives on the CPU, and still does once it is stored."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.base.seeds import seeded
from pipeline.data.dataset import take
from pipeline.errors import describe
from pipeline.spec.settings import Train
from pipeline.stages import kind_named
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageKind

_EXACT, _BINNED = 0.02, 0.2  # of the answers' spread. On a GPU, trees split between bins and not between values
_TIMES_CHANCE = 2
_FEWEST_TO_HOLD_OUT = 25  # rows
_LEAST_SPREAD = 0.05  # of the target's, for a model whose answers hardly vary


def difference_on_gpu(kind: StageKind, context: FitContext, data: FitData, *, has_trees: bool) -> str:
    """In words; empty if there is none."""
    trial = _Trial(kind, context, *_split(data))
    with warnings.catch_warnings(action="ignore"):  # the run's own fits will give them
        return _without_reference(trial) if context.plan.cpu_obstacle else _against_the_cpu(trial, has_trees)


def _against_the_cpu(trial: "_Trial", has_trees: bool) -> str:
    """A second fit on the CPU, with another seed and order of the rows, shows what the algorithm leaves to chance."""
    try:
        on_cpu = trial.fit("CPU")
        wanted = trial.answer(on_cpu)
        chance = _TIMES_CHANCE * trial.distance(wanted, trial.answer(trial.reshuffled().fit("CPU")))
    except Exception as error:
        return f"it cannot be checked on {len(trial.train.y):,} rows, on which the CPU too raises {describe(error)}"
    on_gpu = trial.fit("GPU")
    if not (distance := trial.distance(wanted, trial.answer(on_gpu))) <= chance + (_BINNED if has_trees else _EXACT):
        return f"its answers on the GPU differ from the CPU's by {distance:.0%} of their spread"
    # A tree's copy has its splits. That of a knn may break ties in another way.
    return trial.difference_once_stored(on_gpu, _EXACT if has_trees else _EXACT + chance, like=on_cpu)


def _without_reference(trial: "_Trial") -> str:
    try:
        on_gpu = trial.fit("GPU")
    except Exception:  # perhaps for want of rows. If not, the run's own fits will say
        return ""
    return trial.difference_once_stored(on_gpu, _EXACT)


@dataclass(frozen=True, eq=False)
class _Trial:
    kind: StageKind
    context: FitContext
    train: FitData
    x: Any  # the rows that are answered

    def reshuffled(self) -> "_Trial":
        order = np.random.default_rng(0).permutation(len(self.train.y))
        return replace(self, train=replace(self.train.take(order), seed=self.train.seed + 1))

    def fit(self, device: Any) -> FittedStage:
        context = replace(self.context, plan=replace(self.context.plan, device=device))
        with seeded(self.train.seed):
            return self.kind.fit(context, replace(self.train, x=self.train.x.copy()))  # which it may overwrite

    def answer(self, fitted: FittedStage) -> np.ndarray:
        if self.context.last:
            prediction = fitted.predict(self.x)
            outputs = (prediction.probabilities, prediction.decisions, prediction.values)
            answer = next(each for each in outputs if each is not None)
        else:
            answer = fitted.transform(self.x)
        return np.asarray(answer, float).reshape(len(answer), -1)

    def distance(self, wanted: np.ndarray, found: np.ndarray) -> float:
        """The root mean square of their differences, over the spread of the first."""
        if wanted.shape != found.shape or (np.isfinite(wanted) != np.isfinite(found)).any():
            return np.inf
        wanted, found = (np.where(np.isfinite(each), each, 0) for each in (wanted, found))
        spread = wanted.std(axis=0)
        if self.context.last:
            of_target = 0.5 if self.context.schema.classes else self.train.y.std(axis=0)
            spread = np.maximum(spread, _LEAST_SPREAD * of_target)
        else:  # the sign of a principal component is arbitrary
            found = found * np.where((wanted * found).sum(axis=0) < 0, -1, 1)
        return float(np.sqrt(np.square((found - wanted) / np.where(spread > 1e-9, spread, 1)).mean()))

    def difference_once_stored(self, fitted: FittedStage, allowed: float, like: FittedStage | None = None) -> str:
        context = self.context
        if context.stage.source != "builtin" and not isinstance(context.settings, Train):
            return ""  # it will not be stored, and was not sent with what that takes
        saved = fitted.save()
        if like and saved.kind != like.save().kind:
            return "what the GPU fits cannot be stored as arrays"
        loading = LoadContext(context.stage, context.index, context.last, context.schema, True, {}, None)
        loaded = kind_named(saved.kind or context.plan.kind).load(loading, saved)
        is_alike = self.distance(self.answer(fitted), self.answer(loaded)) <= allowed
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
