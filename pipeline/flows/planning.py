"""Deciding, before any fit, where each stage runs and on which engine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from pipeline.cluster.launch import Workers
from pipeline.cluster.work import Job, Lost, Shared, Step
from pipeline.errors import InputError
from pipeline.flows.session import Session
from pipeline.runtime import Device, Tag
from pipeline.spec.settings import flag
from pipeline.stages.inspection import inspect_chain, rehearse
from pipeline.stages.records import Fit, Plan, Study
from pipeline.training.contract import safest

_ATTEMPTS = 3  # a worker may die for reasons of its own


def plan_chains(session: Session, study: Study, shared: Shared, sample: Fit) -> list[Plan]:
    """A plan for each chain of the study, found by trying it on the rows of one fit."""
    workers = session.start_for(study.chains)
    steps = [Step("inspect", "PREP", "CPU", inspect_chain, (shared, n, sample)) for n in range(len(study.chains))]
    plans = [
        _failed(n, found) if isinstance(found, Lost) else found for n, found in enumerate(_run_all(workers, steps))
    ]
    _mind_idle_settings(session, study, plans)
    places = workers.place({stage.tag for plan in plans for stage in plan.stages if stage.wants_gpu})
    plans = _with_engines(workers, shared, [_placed(plan, places) for plan in plans], sample)
    for plan in plans:
        _explain(session, study, plan, has_gpus=_has_gpus(workers))
    described = {study.chains[plan.chain].name: _describe(study, plan) for plan in plans}
    session.observer.workers(workers.describe(), workers.dashboard_link, described)
    return plans


def _run_all(workers: Workers, steps: Sequence[Step]) -> list[Any]:
    results: list[Any] = [None] * len(steps)
    waiting = [Job([step], (place, 1)) for place, step in enumerate(steps)][::-1]
    for job, result in workers.run(lambda: waiting.pop() if waiting else None):
        place, attempt = job.label
        results[place] = result
        if isinstance(result, Lost) and not result.timed_out and attempt < _ATTEMPTS:
            waiting.append(Job(job.steps, (place, attempt + 1)))
    return results


def _failed(chain: int, lost: Lost) -> Plan:
    what = "hung" if lost.timed_out else f"ended its worker ({lost.detail})"
    return Plan(chain, error=f"building the model and taking its first steps {what}")


def _mind_idle_settings(session: Session, study: Study, plans: Sequence[Plan]) -> None:
    if any(plan.error for plan in plans):
        return
    settings = study.settings
    stages = [stage for plan in plans if not study.chains[plan.chain].is_baseline for stage in plan.stages]
    networks = [stage.facts for stage in stages if stage.facts]
    if not networks and (idle := settings.given("patience", "validation_size")):
        raise InputError(f"{flag(idle[0])} is for networks, and no model here trains one. Remove it.")
    if not any(facts.trainable for facts in networks):
        for name in settings.given("epochs", "batch_size", "engine", "patience", "validation_size"):
            session.warn(f"{flag(name)} is for networks, and no model here trains one, so it has no effect.")
    if all(stage.kind == "frozen" for stage in stages):
        for name in (name for name in ("scale_target", "log_target", "class_weight") if getattr(settings, name)):
            session.warn(f"{flag(name)} is for training, and no model here trains, so it has no effect.")


def _placed(plan: Plan, places: dict[Tag, Device]) -> Plan:
    stages = [replace(stage, device=places[stage.tag]) if stage.wants_gpu else stage for stage in plan.stages]
    return replace(plan, stages=tuple(stages))


def _with_engines(workers: Workers, shared: Shared, plans: list[Plan], sample: Fit) -> list[Plan]:
    networks = [(plan, index) for plan in plans for index, stage in enumerate(plan.stages) if stage.kind == "network"]
    steps = [
        Step("rehearse", "TRAIN", plan.stages[index].device, rehearse, (shared, plan, index, sample))
        for plan, index in networks
    ]
    # Every worker is about to need the first network's program, so they all compile it now, side by side.
    first = [each for each in workers.on_each(steps[0]) if not isinstance(each, Lost)] if steps else []
    choices = [safest(first)] if first else []
    choices += _run_all(workers, steps[len(choices) :])
    for (planned, index), choice in zip(networks, choices, strict=True):
        plan = plans[planned.chain]
        if isinstance(choice, Lost):
            plans[plan.chain] = _failed(plan.chain, choice)
        elif not plan.error:
            stages = [replace(each, choice=choice) if n == index else each for n, each in enumerate(plan.stages)]
            plans[plan.chain] = replace(plan, stages=tuple(stages))
    return plans


def _has_gpus(workers: Workers) -> bool:
    from pipeline.cluster.devices import discover_gpus

    return workers.placement.gpus != "none" and bool(workers.count(None, "GPU") or discover_gpus())


def _explain(session: Session, study: Study, plan: Plan, *, has_gpus: bool) -> None:
    for warning in plan.warnings:
        session.warn(warning)
    for stage, planned in zip(study.chains[plan.chain].stages, plan.stages, strict=False):
        if planned.choice and planned.choice.reason:
            session.warn(f"{stage.name} uses the {planned.choice.engine} engine: {planned.choice.reason.rstrip('.')}.")
        if planned.gpu_obstacle and has_gpus and not stage.is_builtin("baseline"):
            session.notify(f"{stage.name} runs on the CPU: {planned.gpu_obstacle}.")


def _describe(study: Study, plan: Plan) -> str:
    chain = study.chains[plan.chain]
    stages = [
        f"{stage.name} ({planned.tag}, {planned.device}{f', {planned.choice.engine}' if planned.choice else ''})"
        for stage, planned in zip(chain.stages, plan.stages, strict=False)
    ]
    return plan.error or " > ".join(["preprocess (PREP, CPU)"] * (not chain.raw) + stages)
