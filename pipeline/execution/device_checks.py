"""No stage is trusted on a GPU: each first fits a sample there and on the CPU, and leaves the GPU if the two differ."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.role import current_role
from pipeline.base.seeds import seeded
from pipeline.cluster.batches import run_each
from pipeline.cluster.gpus.checks import restart_if_gpu_is_broken
from pipeline.cluster.jobs import Shared, Step, WorkerLost
from pipeline.errors import InputError, describe, is_out_of_memory
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit, Params
from pipeline.execution.inspection import time_to_build
from pipeline.execution.session import Session
from pipeline.stages import kind_named
from pipeline.stages.isolation import isolated
from pipeline.stages.sample import CHECKED_ROWS, Sample

_TRIALS = 6  # of a search, among which are its lists' values and its ranges' ends


class DeviceCheck(NamedTuple):
    """The fields are keys of `doctor`'s summary."""

    model: str
    stage: str
    check: str
    passed: bool
    reason: str
    seconds: float


class DeviceChecks:
    """The driver's side. It keeps a record of each check."""

    def __init__(self, session: Session, experiment: Experiment, shared: Shared, sample: Fit) -> None:
        self.done: list[DeviceCheck] = []
        self._session = session
        self._experiment = experiment
        self._arguments = shared, sample

    def checked(self, plans: Sequence[ChainPlan]) -> list[ChainPlan]:
        """The plans, with each stage that fails moved to the CPU."""
        by_chain = {plan.chain: plan for plan in plans}
        places = [
            (plan, index)
            for plan in plans
            for index, stage in enumerate(plan.stages)
            if stage.device == "GPU" and stage.is_checked_on_gpu
        ]
        steps = [
            Step("check", plan.stages[at].tag, "GPU", check_stage, (*self._arguments, plan, at)) for plan, at in places
        ]
        outcomes = dict(run_each(self._session.executor, steps, self._session.notify))
        for number, (plan, index) in enumerate(places):
            outcome = outcomes[number]
            reason, seconds = (why_lost(outcome), 0.0) if isinstance(outcome, WorkerLost) else outcome
            check = "once stored; it has no form for the CPU" if plan.stages[index].cpu_obstacle else "against the CPU"
            by_chain[plan.chain] = self.after(by_chain[plan.chain], index, check, reason, seconds)
        return [
            replace(plan, stages=tuple(replace(each, rows=None) for each in plan.stages)) for plan in by_chain.values()
        ]

    def after(self, plan: ChainPlan, index: int, check: str, reason: str, seconds: float) -> ChainPlan:
        """The plan, given a check that failed for this `reason`, or passed."""
        chain = self._experiment.chains[plan.chain]
        stage = chain.stages[index]
        reason = stage.without_secrets(reason).rstrip(".")
        self.done.append(DeviceCheck(chain.name, stage.name, check, not reason, reason, round(seconds, 3)))
        if plan.stages[index].cpu_obstacle:
            if reason:
                raise InputError(f"{stage.name} runs only on a GPU, and {reason}. Use scikit-learn's in its place.")
            self._session.notify(f"{stage.name} has no known equivalent on the CPU, so it is not checked against one.")
        elif reason:
            self._session.notify(f"{stage.name} runs on the CPU: {reason}.")
            return plan.with_stage(index, device="CPU")
        return plan


def why_lost(lost: WorkerLost) -> str:
    return "on the GPU it hung" if lost.timed_out else f"on the GPU it ended its worker ({lost.detail})"


def check_stage(experiment: Experiment, fit: Fit, plan: ChainPlan, index: int) -> tuple[str, float]:
    """On a GPU's worker: why the stage may not stay there, if anything, and the seconds that this took."""
    started, reason = time.perf_counter(), ""
    space = experiment.space(plan, [fit.train]) if plan.trials else None
    stage = experiment.chains[plan.chain].stages[index]
    trials = [params for params in map(space.params, space.survey(_TRIALS)) if stage.own(params)] if space else []
    for params in [{}, *trials]:
        reason = reason or _difference(experiment, fit, plan, index, params)
    return reason, time.perf_counter() - started


def _difference(experiment: Experiment, fit: Fit, plan: ChainPlan, index: int, params: Params) -> str:
    context, settings = experiment.context(plan, index, params), experiment.settings
    kind = kind_named(context.plan.kind)
    x, rows = context.plan.rows or _first_stages_rows(experiment, fit, plan)
    try:
        with time_to_build(settings, "GPU"), isolated(context.stage, settings.backend), seeded(0):
            return kind.check_on_gpu(context.for_rows(len(rows)), kind.training_data(context, x, rows, 0)[0])
    except (Exception, SystemExit) as error:
        if is_out_of_memory(error):
            return current_role().out_of_memory("it")
        restart_if_gpu_is_broken(describe(error))
        return f"its trial on the GPU raised {describe(error)}"


def _first_stages_rows(experiment: Experiment, fit: Fit, plan: ChainPlan) -> tuple[Any, np.ndarray]:
    sample = Sample(experiment.inputs[plan.chain], fit.train, scale=experiment.settings.scale, size=CHECKED_ROWS)
    sample.unscaled = plan.unscaled
    return sample.first_input(sample.rows), sample.rows
