"""Deciding where each stage runs, and on which engine."""

import itertools
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pipeline.base.role import Tag
from pipeline.cluster.batches import run_each
from pipeline.cluster.gpus.checks import HealthCheck
from pipeline.cluster.jobs import Shared, Step, WorkerLost
from pipeline.errors import InputError
from pipeline.execution.device_checks import DeviceChecks, why_lost
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.inspection import import_engines, inspect_chain, select_engine
from pipeline.execution.placement import Workload, small_work
from pipeline.execution.session import Session
from pipeline.stages.base import StagePlan
from pipeline.training.spec import Choice, Footprint, safest

WAVE = 8  # networks whose programs are compiled together: few enough for the workers to keep them all


class Planner:
    """Inspects every chain at once, so that bad input is refused before any fit."""

    def __init__(
        self, session: Session, experiment: Experiment, shared: Shared, sample: Fit, fits: Mapping[int, int]
    ) -> None:
        """`fits` counts one chain's fits by their number of training rows."""
        self._session = session
        self._experiment = experiment
        self._shared = shared
        self._sample = sample
        self._fits = fits
        self.checks = DeviceChecks(session, experiment, shared, sample)
        self.plans = {plan.chain: self._with_trials(plan) for plan in self._inspect()}  # `waves` completes them

    def adopt(self, known: ChainPlan) -> None:
        """Take over the engines of a plan that was checked on the same workers, for the same chain and shapes."""
        plan = replace(self.plans[known.chain], token=known.token)
        for index, stage in enumerate(known.stages):
            plan = plan.with_stage(index, choice=stage.choice)
        self.plans[known.chain] = plan

    def waves(self) -> Iterator[list[ChainPlan]]:
        """Place every stage, and give the plans a few networks at a time, each with its engines selected just then."""
        work = Workload(self._fits, self._experiment.settings, self._session.executor.devices())
        placed = self.checks.checked(self._place(list(self.plans.values()), work))
        networks = [plan.chain for plan in placed if any(each.uses_epochs for each in plan.stages)]
        edges = [0, *networks[WAVE::WAVE], len(placed)]
        for start, end in itertools.pairwise(edges):
            plans = self._with_engines(placed[start:end], everywhere=start == 0)
            self.plans |= {plan.chain: plan for plan in plans}
            described = self._describe(plans)
            if start == 0:
                self._session.observer.workers(self._session.executor, described)
            yield plans

    def complete(self) -> None:
        """All waves at once."""
        deque(self.waves(), maxlen=0)

    def chose_gpu_for(self, chain: int) -> bool:
        """By the amount of work, so that another run of the same model may have stayed on the CPU."""
        is_weighed = self._experiment.settings.gpus == "auto"
        return is_weighed and any(stage.device == "GPU" and stage.cost for stage in self.plans[chain].stages)

    def _with_trials(self, plan: ChainPlan) -> ChainPlan:
        if not self._experiment.settings.tune:
            return plan
        space = self._experiment.space(plan, [self._sample.train])
        return replace(plan, trials=int(min(self._experiment.settings.trials, space.size)) if space else 0)

    def _inspect(self) -> list[ChainPlan]:
        chains, found = range(len(self._experiment.chains)), dict[int, Any](self._experiment.lost)
        left = [chain for chain in chains if chain not in found]
        steps = [Step("inspect", "PREP", "CPU", inspect_chain, (self._shared, chain, self._sample)) for chain in left]
        for place, plan in run_each(self._session.executor, steps, self._session.notify):
            found[left[place]] = plan
            if len(chains) > WAVE:
                self._session.observer.progress("checking", len(found), len(chains), "models")
        return [
            self._failed(chain, found[chain]) if isinstance(found[chain], WorkerLost) else found[chain]
            for chain in chains
        ]

    def _place(self, plans: Sequence[ChainPlan], work: Workload) -> list[ChainPlan]:
        wanting = self._wanting_gpus(plans, work)
        checks = {stage.tag: stage.gpu_check for stage in wanting if stage.gpu_check}
        self._give_way(plans, wanting, checks, announce=bool(work.devices.gpus))
        uses_keras = any(stage.uses_epochs and not stage.gpu_check for stage in wanting)
        if work.devices.gpus and uses_keras:  # while the GPU's worker does the same
            self._session.executor.warm_up(Step("import", "PREP", "CPU", import_engines, (work.settings.backend,)))
        needs_cudnn = any(isinstance(stage.cost, Footprint) and stage.cost.needs_cudnn for stage in wanting)
        places = self._session.executor.place({stage.tag for stage in wanting}, needs_cudnn=needs_cudnn, checks=checks)

        def placed(stage: StagePlan) -> StagePlan:
            device = places[stage.tag] if stage in wanting else "CPU"
            if device == "CPU" and stage.cpu_obstacle:
                raise InputError(stage.cpu_obstacle)
            return replace(stage, device=device)

        return [replace(plan, stages=tuple(map(placed, plan.stages))) for plan in plans]

    def _give_way(
        self, plans: Sequence[ChainPlan], wanting: set[StagePlan], checks: Mapping[Tag, HealthCheck], *, announce: bool
    ) -> None:
        """A stage's share of a GPU is one library's cap, so a second library for that stage stays on the CPU."""
        for plan in plans:
            for stage, planned in zip(self._experiment.chains[plan.chain].stages, plan.stages, strict=False):
                if planned in wanting and planned.gpu_check is not checks.get(planned.tag):
                    wanting.remove(planned)
                    if announce:
                        self._session.notify(
                            f"{stage.name} runs on the CPU: another model's library has the GPU's {planned.tag} "
                            "share. To use the GPU, give it a run of its own."
                        )

    def _wanting_gpus(self, plans: Sequence[ChainPlan], work: Workload) -> set[StagePlan]:
        """Without a GPU nothing is weighed, so that one which is unusable is mentioned."""
        wanting, small = set(), []
        weighs = work.devices.gpus and work.settings.gpus == "auto"
        for plan in plans:
            singles = self._experiment.single_fits(plan.chain) + plan.trials * work.settings.inner_folds
            own = work.repeated(singles, is_search=bool(plan.trials))
            stages = zip(self._experiment.chains[plan.chain].stages, plan.stages, strict=False)
            for index, (stage, planned) in enumerate(stages):
                is_small = weighs and not self._repays_gpu(replace(own, stage=stage), plan, index)
                if planned.wants_gpu and is_small:
                    small.append(stage.name)
                elif planned.wants_gpu:
                    wanting.add(planned)
                elif planned.gpu_obstacle and work.devices.gpus and not is_small:
                    self._session.notify(f"{stage.name} runs on the CPU: {planned.gpu_obstacle}.")
        if small:
            self._session.notify(small_work(small))
        return wanting

    def _repays_gpu(self, work: Workload, plan: ChainPlan, index: int) -> bool:
        """If only a stack would, the engine's trial on the CPU tells whether there will be one."""
        planned = plan.stages[index]
        if not work.repays_gpu(planned):
            return False
        alone = planned.cost.unless_stacked if isinstance(planned.cost, Footprint) and planned.wants_gpu else None
        if not alone or work.repays_gpu(replace(planned, cost=alone)):
            return True
        [(_, choice)] = run_each(self._session.executor, [self._selecting(plan, index)], self._session.notify)
        return isinstance(choice, Choice) and choice.engine in ("stacked", "native")

    def _with_engines(self, plans: Sequence[ChainPlan], *, everywhere: bool) -> list[ChainPlan]:
        executor = self._session.executor
        by_chain = {plan.chain: self._with_gpu_engines(plan) for plan in plans}
        networks = [(plan, index) for plan in by_chain.values() for index in _without_engine(plan)]
        steps = [self._selecting(plan, index) for plan, index in networks]
        choices: dict[int, Choice | WorkerLost | None] = {}
        for place, step in enumerate(steps):
            # Every worker is about to need the first network's program, so they all compile it now, side by side.
            # A stack is built by several workers, so those must all agree on every network.
            is_for_all = (everywhere and not place) or self._experiment.settings.engine == "stacked"
            if is_for_all and (found := [each for each in executor.on_each(step) if isinstance(each, Choice)]):
                choices[place] = safest(found)
        others = [place for place in range(len(steps)) if place not in choices]
        for number, choice in run_each(executor, [steps[place] for place in others], self._session.notify):
            choices[others[number]] = choice
        for place, (plan, index) in enumerate(networks):
            choice = choices[place]
            if isinstance(choice, WorkerLost):
                by_chain[plan.chain] = replace(self._failed(plan.chain, choice), trials=plan.trials)
            elif not by_chain[plan.chain].error:
                by_chain[plan.chain] = by_chain[plan.chain].with_stage(index, choice=choice)
        return list(by_chain.values())

    def _with_gpu_engines(self, plan: ChainPlan) -> ChainPlan:
        """Cards may differ, so all are asked. If they cannot train a network, the CPU does, or says what is wrong."""
        for index in (index for index in _without_engine(plan) if plan.stages[index].device == "GPU"):
            started = time.perf_counter()
            try:
                found = self._session.executor.on_each(self._selecting(plan, index))
                choices = [each for each in found if isinstance(each, Choice)]
                reason = "" if choices else why_lost(found[0])
            except InputError as error:
                choices, reason = [], f"on the GPU, {error}"
            plan = plan.with_stage(index, choice=safest(choices) if choices else None)
            plan = self.checks.after(
                plan, index, "its engine against the plain loop", reason, time.perf_counter() - started
            )
        return plan

    def _selecting(self, plan: ChainPlan, index: int) -> Step:
        arguments = self._shared, plan, index, self._sample
        return Step("select engine", "TRAIN", plan.stages[index].device, select_engine, arguments)

    def _describe(self, plans: Sequence[ChainPlan]) -> dict[str, str]:
        """Pass on each plan's warnings, and return where its stages will run."""
        session, described = self._session, {}
        for plan in plans:
            chain = self._experiment.chains[plan.chain]
            for warning in plan.warnings:
                session.warn(warning)
            steps = ["preprocess (PREP, CPU)"] * self._experiment.inputs[plan.chain].is_encoded
            for stage, planned in zip(chain.stages, plan.stages, strict=False):
                choice = planned.choice
                steps.append(f"{stage.name} ({planned.tag}, {planned.device}{f', {choice.engine}' if choice else ''})")
                if choice and choice.reason:
                    session.warn(choice.explained(stage.name))
                if choice and choice.notice:
                    session.notify(choice.notice)
            described[chain.name] = plan.error or " > ".join(steps)
        return described

    def _failed(self, chain: int, lost: WorkerLost) -> ChainPlan:
        late = "took longer than --fit-timeout allows" if self._experiment.settings.fit_timeout else "hung"
        what = late if lost.timed_out else f"ended its worker ({lost.detail})"
        return ChainPlan(chain, error=f"building the model and taking its first steps {what}")


def _without_engine(plan: ChainPlan) -> list[int]:
    return [index for index, stage in enumerate(plan.stages) if stage.uses_epochs and not stage.choice]
