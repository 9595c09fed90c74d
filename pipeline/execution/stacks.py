"""A stage in three steps, so that a GPU's worker only trains: the CPU pool builds before it, and predicts after it.

The pool's workers each take a part of the batch, and the one that trains takes all parts together.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.tasks import FitBatch, FitState, advance, work_through
from pipeline.stages.base import FitContext, StageKind


def start_fits(before: FitBatch, experiment: Experiment, plan: ChainPlan, index: int) -> FitBatch:
    return work_through(_start, before, experiment, _one_by_one_on_the_cpu(plan, index), index)


def train_fits(
    parts: Sequence[FitBatch], experiment: Experiment, plan: ChainPlan, index: int, after_oom: bool
) -> list[FitBatch]:
    whole = FitBatch([state for part in parts for state in part.results])
    whole = work_through(_train, whole, experiment, plan, index, after_oom)
    states = iter(whole.results)
    first, *others = [replace(part, results=list(islice(states, len(part.results)))) for part in parts]
    seconds, observed = first.seconds + whole.seconds, first.observed + whole.observed
    return [replace(first, seconds=seconds, observed=observed, warnings=first.warnings + whole.warnings), *others]


def finish_fits(before: FitBatch, experiment: Experiment, plan: ChainPlan, index: int) -> FitBatch:
    return work_through(_finish, before, experiment, _one_by_one_on_the_cpu(plan, index), index)


def _one_by_one_on_the_cpu(plan: ChainPlan, index: int) -> ChainPlan:
    choice = plan.stages[index].choice
    return plan.with_stage(index, device="CPU", choice=choice and replace(choice, width=1))


def _start(
    batch: FitBatch, kind: StageKind, context: FitContext, states: list[FitState], experiment: Experiment
) -> list[FitState]:
    (state,), started = states, time.perf_counter()
    data, _ = state.training_data(kind, context, state.inputs(experiment)[0])
    state = replace(state, under_way=kind.start_fit(context, data))
    batch.observe(f"build {context.stage.name}", "PREP", context.settings.backend, False, started)
    return [state]


def _train(
    batch: FitBatch, kind: StageKind, context: FitContext, states: list[FitState], experiment: Experiment
) -> list[FitState]:
    started = time.perf_counter()
    trained = kind.train_started(context, [state.under_way for state in states])
    if seen := next((each for each in trained if not isinstance(each, Exception)), None):
        batch.observe(context.stage.name, context.plan.tag, seen.library, seen.on_gpu, started)
    return [
        state.failed(context, own) if isinstance(own, Exception) else replace(state, under_way=own)
        for state, own in zip(states, trained, strict=True)
    ]


def _finish(
    batch: FitBatch, kind: StageKind, context: FitContext, states: list[FitState], experiment: Experiment
) -> list[FitState]:
    (state,), started = states, time.perf_counter()
    inputs = state.inputs(experiment)
    data, transform = state.training_data(kind, context, inputs[0])
    fitted = kind.finish_fit(context, data, state.under_way)
    state = advance(experiment, context, state, fitted, inputs, transform)
    batch.observe(f"apply {context.stage.name}", "PREP", fitted.library, False, started)
    return [state]
