"""What a worker runs for a batch of fits: `prepare`, then `run_stage` once for each stage of their chain."""

import copy
import re
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from cachetools import LRUCache

from pipeline.base.messages import Caution, Notice
from pipeline.base.redaction import secrets_in
from pipeline.base.role import Tag, current_role
from pipeline.base.seeds import seeded
from pipeline.cluster.batches import BatchResult
from pipeline.cluster.gpus.checks import restart_if_gpu_is_broken
from pipeline.cluster.worker_process import deadline, whereabouts
from pipeline.data.dataset import take
from pipeline.data.preprocessing import Statistics
from pipeline.data.shard import Shard
from pipeline.data.target_transform import TargetTransform
from pipeline.errors import SpoiltRun, describe, is_out_of_memory
from pipeline.execution.experiment import ChainPlan, Experiment, Plans
from pipeline.execution.fit import Fit
from pipeline.models import user_code
from pipeline.models.chain import Stage
from pipeline.results import FitArtifact, FitResult, Prediction, SavedStage, combined
from pipeline.scoring.metrics import Tested
from pipeline.scoring.overfitting import TRAINING_ROWS, generalisation_gap
from pipeline.stages import kind_named
from pipeline.stages.base import FitContext, FitData, FittedStage, StageKind
from pipeline.stages.isolation import isolated
from pipeline.training.keras.setup import release_programs
from pipeline.training.spec import Choice

_FIGURES = re.compile(r"[-+]?\d[\d.,]*(e[-+]?\d+)?")
_choices: LRUCache[str, Choice | None] = LRUCache(4096)  # of stages that a fit gives parameters of its own


@dataclass(frozen=True)
class Observation:
    """Where a stage really ran, as its worker saw it. The fields are keys of the summary."""

    stage: str
    tag: Tag
    worker: str
    device: str
    library: str


@dataclass(frozen=True, eq=False)
class FitState:
    """One single fit between two stages. Dask may run a task twice on one input, so it is never changed."""

    fit: Fit
    statistics: Statistics | None
    result: FitResult  # so far
    features: tuple[Any, Any] | None = None  # training and test rows, as the previous stage left them
    engines: tuple[str, ...] = ()
    out_of_gpu_memory: bool = False
    under_way: Any = None  # what its stage's kind hands from one worker to the next
    shuffled: Sequence[Any] = ()  # like the test rows, for each shuffled column

    def inputs(self, experiment: Experiment) -> tuple[Any, Any]:
        """The first stage's rows are made here, so that they never travel."""
        if self.features:
            return self.features
        x_train = experiment.training_input(self.fit.chain, self.statistics, self.fit.train)
        return x_train, experiment.inputs[self.fit.chain].prepared(self.statistics, self.fit.test)

    def training_data(self, kind: StageKind, context: FitContext, x: Any) -> tuple[FitData, TargetTransform | None]:
        """A model's fits on inner folds share the target's transform. Only the last stage sees a fold's held rows."""
        data, transform = kind.training_data(context, x, self.fit.train, self.fit.seed)
        if not (inner := self.fit.inner):
            return data, transform
        return data.within(inner) if context.last else data.take(np.isin(data.rows, inner[0])), transform

    def shuffled_inputs(self, experiment: Experiment, x_test: Any) -> Iterable[Any]:
        if self.features or not self.fit.shuffling:
            return self.shuffled
        return self.fit.shuffling.copies(x_test, list(experiment.inputs[self.fit.chain].places().values()))

    def failed(self, context: FitContext, error: BaseException) -> "FitState":
        if isinstance(error, SpoiltRun):
            raise error
        name, is_on_gpu = context.stage.name, context.plan.device == "GPU"
        if is_on_gpu and is_out_of_memory(error):
            return FitState(self.fit, None, self.result.failed(current_role().out_of_memory(name)), None, (), True)
        if is_on_gpu:
            restart_if_gpu_is_broken(describe(error))
        return FitState(self.fit, None, self.result.failed(f"{name}: {context.stage.without_secrets(describe(error))}"))


@dataclass
class FitBatch(BatchResult):
    """`results` holds each single fit's state, and after the last step each item's record."""

    observed: Counter[Observation] = field(default_factory=Counter)  # seconds
    warnings: list[Caution] = field(default_factory=list)
    shard: Shard | None = None  # the fits' rows, if they are not the experiment's
    planned: Any = None  # what the first step hands to the last

    def observe(self, stage: str, tag: Tag, library: str, on_gpu: bool, started: float) -> None:
        worker, gpu = whereabouts()
        seconds = time.perf_counter() - started
        self.observed[Observation(stage, tag, worker, f"gpu:{gpu or 0}" if on_gpu else "cpu", library)] += seconds  # type: ignore[assignment]
        self.seconds += seconds


def prepare(experiment: Experiment, plans: Plans, fits: Sequence[Fit]) -> FitBatch:
    """Learn each fit's preprocessing."""
    batch, started = FitBatch([]), time.perf_counter()
    engines = {chain: plan.engine for chain, plan in plans.items()}
    for fit in fits:
        plan = plans[fit.chain]
        statistics = experiment.statistics(plan, fit.train)
        result = experiment.result(fit, key=plan.digest and fit.moved(experiment.shard.in_table).key(plan.digest))
        result.engine = engines[fit.chain]
        if fit.keep:
            result.artifact = FitArtifact(statistics=statistics.arrays if statistics else {})
        batch.results.append(FitState(fit, statistics, result))
    batch.observe("preprocess", "PREP", "numpy", False, started)
    return batch


Task = Callable[[FitBatch, StageKind, FitContext, list[FitState], Experiment], list[FitState]]


def run_stage(before: FitBatch, experiment: Experiment, plan: ChainPlan, index: int, after_oom: bool) -> FitBatch:
    """Fit stage `index` for every fit that has not failed."""
    return work_through(_fit_together, before, experiment, plan, index, after_oom)


def work_through(
    task: Task, before: FitBatch, experiment: Experiment, plan: ChainPlan, index: int, after_oom: bool = False
) -> FitBatch:
    """Apply `task` to the chain's fits that have not failed, as many at once as the stage's engine takes."""
    experiment = experiment.on(before.shard)
    batch = replace(before, results=[*before.results], observed=before.observed.copy(), warnings=[*before.warnings])
    planned, stage = plan.stages[index], experiment.chains[plan.chain].stages[index]
    kind = kind_named(planned.kind)
    kind.start(stage, experiment.settings.backend, planned.choice)
    if after_oom:
        release_programs()
    for places in _stacks(batch.results, plan.chain, planned.choice.width if planned.choice else 1):
        states = [batch.results[place] for place in places]
        context = experiment.context(plan, index, states[0].fit.params)
        with _watched(batch, context, len(states)):
            before_stage = states
            states = _attempt(task, batch, kind, context, states, experiment)
            if planned.can_leave_gpu and (error := states[0].result.error):
                on_cpu = replace(context, plan=replace(context.plan, device="CPU"))
                states = _attempt(task, batch, kind, on_cpu, before_stage, experiment)
                if not states[0].result.error:
                    text = f"some fits ran on the CPU, having failed on the GPU ({error.rstrip('.')})"
                    warnings.warn(Notice("left-the-gpu", text), stacklevel=1)
        for place, state in zip(places, states, strict=True):
            batch.results[place] = state
    return batch


def _attempt(
    task: Task, batch: FitBatch, kind: StageKind, context: FitContext, states: list[FitState], experiment: Experiment
) -> list[FitState]:
    try:
        with isolated(context.stage, context.settings.backend), seeded(states[0].fit.seed):
            return task(batch, kind, context, states, experiment)
    except (Exception, SystemExit) as error:
        return [state.failed(context, error) for state in states]


def _stacks(states: Sequence[FitState], chain: int, width: int) -> Iterator[list[int]]:
    """The places of the chain's fits that have not failed, up to `width` at a time, with equal parameters in each."""
    alike = defaultdict(list)
    for place, state in enumerate(states):
        if state.fit.chain == chain and not state.result.error:
            alike[repr(state.fit.params)].append(place)
    for places in alike.values():
        yield from (places[start : start + width] for start in range(0, len(places), width))


def _fit_together(
    batch: FitBatch, kind: StageKind, context: FitContext, states: list[FitState], experiment: Experiment
) -> list[FitState]:
    started = time.perf_counter()
    inputs = [state.inputs(experiment) for state in states]
    prepared = [state.training_data(kind, context, x) for state, (x, _) in zip(states, inputs, strict=True)]
    if states[0].fit.params:
        context = _with_own_engine(kind, context, prepared[0][0])
    fitted = kind.fit_many(context, [data for data, _ in prepared])
    states = [
        advance(experiment, context, state, stage, rows, transform)
        for state, stage, rows, (_, transform) in zip(states, fitted, inputs, prepared, strict=True)
    ]
    if seen := next((each for each in fitted if not isinstance(each, Exception)), None):
        batch.observe(context.stage.name, context.plan.tag, seen.library, seen.on_gpu, started)
    return states


def _with_own_engine(kind: StageKind, context: FitContext, data: FitData) -> FitContext:
    """The run's was checked with other parameters."""
    if not context.plan.choice:
        return context
    if context.owner not in _choices:
        _choices[context.owner] = kind.select_engine(context, data)
    if (choice := _choices[context.owner]) and choice.reason not in ("", context.plan.choice.reason):
        warnings.warn(choice.explained("a trial"), stacklevel=1)
    return replace(context, plan=replace(context.plan, choice=choice))


def _on_all_rows(context: FitContext, fit: Fit, x: Any) -> FittedStage:
    """In time order, the rows that it stopped on are the ones that matter most."""
    kind = kind_named(context.plan.kind)
    data, _ = kind.training_data(context, x, fit.train, fit.seed)
    return kind.fit(_with_own_engine(kind, context, data), data)


def advance(
    experiment: Experiment,
    context: FitContext,
    state: FitState,
    fitted: FittedStage | Exception,
    inputs: tuple[Any, Any],
    transform: TargetTransform | None,
) -> FitState:
    """The fit after this stage: with its rows transformed for the next, or with its prediction."""
    if isinstance(fitted, Exception):
        return state.failed(context, fitted)
    (x_train, x_test), result = inputs, copy.copy(state.result)
    is_tested = len(state.fit.test) > 0
    features, shuffled, curve = None, [], fitted.curve
    try:
        if context.last and (inner := state.fit.inner):
            result.held_out = _predict(fitted, transform, take(x_train, np.isin(state.fit.train, inner[1])))
        if fitted.length is not None and experiment.is_in_time_order and (context.last or not state.fit.inner):
            fitted = _on_all_rows(context.with_params(fitted.length), state.fit, x_train)
        if not context.last:
            encoded = _encoded(fitted, state.fit, x_train)
            features = encoded, fitted.transform(x_test) if is_tested else encoded[:0]
            shuffled = list(map(fitted.transform, state.shuffled_inputs(experiment, x_test)))
        elif is_tested:
            predict = partial(_predict, fitted, transform)
            result.prediction = predict(x_test)
            if curve and not state.fit.inner:
                result.gap = _measure_overfitting(context, state.fit, predict, x_train, result.prediction)
            if copies := list(map(predict, state.shuffled_inputs(experiment, x_test))):
                result.shuffled = combined(copies, np.concatenate)
        if result.artifact:
            stages = (*result.artifact.stages, _saved(context, fitted))
            target = asdict(transform) if transform and context.last else {}
            result.artifact = replace(result.artifact, stages=stages, target=target)
    except Exception as error:
        return state.failed(context, error)
    if curve:
        result.curves = {**result.curves, context.stage.name: curve}
    engines = tuple(dict.fromkeys([*state.engines, *filter(None, [fitted.engine])]))
    result.engine = "+".join(engines) or result.engine
    return FitState(state.fit, state.statistics, result, features, engines, shuffled=shuffled)


def _encoded(fitted: FittedStage, fit: Fit, x: Any) -> Any:
    if not fit.inner:
        return fitted.transform_training_rows(x)
    encoded, is_learned = np.array(fitted.transform(x)), np.isin(fit.train, fit.inner[0])
    encoded[is_learned] = fitted.transform_training_rows(take(x, is_learned))
    return encoded


def _predict(fitted: FittedStage, transform: TargetTransform | None, x: Any) -> Prediction:
    return transform.undo(fitted.predict(x)) if transform else fitted.predict(x)


def _saved(context: FitContext, fitted: FittedStage) -> SavedStage:
    stage, saved = context.stage, fitted.save()
    late = user_code.late_files(stage.code) if stage.code and saved.needs_code else {}
    saved = replace(saved, kind=saved.kind or context.plan.kind, late_files=late)
    return saved.checked_for(secrets_in(stage.params))


def _measure_overfitting(
    context: FitContext, fit: Fit, predict: Callable[[Any], Prediction], x_train: Any, prediction: Prediction
) -> float | None:
    rows = np.arange(0, len(fit.train), -(-len(fit.train) // TRAINING_ROWS))
    try:
        fitted = predict(take(x_train, rows))
    except FloatingPointError:  # on a training row, which is no reason to lose the held-out predictions
        return None
    train, test = Tested.of(context.dataset, fit.train[rows], fitted), Tested.of(context.dataset, fit.test, prediction)
    return generalisation_gap(train, test, len(context.schema.classes))


@contextmanager
def _watched(batch: FitBatch, context: FitContext, fits: int) -> Iterator[None]:
    """Hold the block to --fit-timeout, and pass on its warnings."""
    timeout = context.settings.fit_timeout
    with warnings.catch_warnings(record=True) as caught, deadline(timeout and timeout * fits, counts_imports=False):
        warnings.simplefilter("always", UserWarning)
        yield
    for each in caught:
        if issubclass(each.category, UserWarning) and (warning := _as_caution(each.message, context.stage)):
            batch.warnings += [warning] * (warning not in batch.warnings)


def _as_caution(warning: Warning | str, stage: Stage) -> Caution | None:
    """Our own keep their code. A library's is the same warning in every fit, whatever figures it quotes."""
    if not (lines := str(warning).strip().splitlines()):
        return None
    text = stage.without_secrets(lines[0])
    given = next(iter(getattr(warning, "args", ())), None)
    if isinstance(given, Caution):
        return type(given)(given.code, text, *given.about).of(stage.name, ": ")
    return Caution("from-the-model", text, _FIGURES.sub("", text)).of(stage.name, ": ")
