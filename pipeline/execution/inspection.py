"""What a worker runs before any fit: finding out what each stage is, and selecting its engine."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from pipeline.cluster.worker_process import deadline
from pipeline.errors import InputError, describe, is_out_of_memory
from pipeline.execution.experiment import ChainPlan, Experiment, Fit
from pipeline.hashing import digest, seeded
from pipeline.installed import installed_version
from pipeline.models import user_code
from pipeline.models.chain import Stage
from pipeline.runtime import Device, current_role
from pipeline.spec.settings import Fitting
from pipeline.stages import KINDS, kind_named
from pipeline.stages.base import FitContext, StagePlan
from pipeline.stages.isolation import isolated
from pipeline.stages.sample import Sample, first_input
from pipeline.training.keras_setup import load_keras
from pipeline.training.spec import Choice

_SECONDS_TO_BUILD = 600.0  # without --fit-timeout: a builder that takes longer has hung
_SECONDS_TO_COMPILE = {"CPU": 30.0, "GPU": 120.0}  # on top of --fit-timeout
_NOT_BY_IMPORT = {"jax", "keras", "pipeline", "sklearn", "tensorflow"}  # a stage's kind says which of these it uses


def inspect_chain(experiment: Experiment, chain_index: int, fit: Fit) -> ChainPlan:
    """Build each stage once, passing a sample of `fit`'s rows down the chain to learn the shapes."""
    chain, settings = experiment.chains[chain_index], experiment.settings
    if any(stage.uses_keras and stage.source != "builtin" for stage in chain.stages):
        load_keras(settings.backend)
    sample = Sample(experiment.dataset, experiment.raw if chain.raw else None, fit.train, scale=settings.scale)
    plan = ChainPlan(chain_index)
    for index, stage in enumerate(chain.stages):
        if stage.source == "file":
            sample.libraries |= stage.imports - _NOT_BY_IMPORT - sys.stdlib_module_names
        with _trying(stage, settings):
            planned = _inspect_stage(experiment.context(plan, index), sample)
            libraries = library_versions(sample.libraries - plan.libraries.keys())  # with the stage's own sys.path
        if stage.code and (sources := user_code.other_sources(stage.code)):
            planned = replace(planned, build=digest(planned.build, sources))
        if index == 0 and sample.unscaled:
            planned = replace(planned, build=digest(planned.build, sorted(sample.unscaled)))
        warnings = dict.fromkeys(f"{stage.name} {warning}" for warning in sample.warnings)
        sample.warnings.clear()
        plan = ChainPlan(
            chain_index,
            (*plan.stages, planned),
            plan.libraries | libraries,
            (*plan.warnings, *warnings),
            sample.unscaled,
        )
    return plan


def select_engine(experiment: Experiment, plan: ChainPlan, index: int, fit: Fit) -> Choice | None:
    """Run on the device that will train, which compiles the program that the fits will use."""
    context = experiment.context(plan, index)
    kind = kind_named(context.plan.kind)
    kind.start(context.stage, context.settings.backend)
    x = first_input(experiment.dataset, experiment.raw, experiment.statistics(plan, fit.train), fit.train)
    with _trying(context.stage, context.settings, context.plan.device):
        return kind.select_engine(context, kind.training_data(context, x, fit.train, fit.seed)[0])


def import_engines(backend: str) -> None:
    load_keras(backend)
    import_module("pipeline.training.engines.select")


def library_versions(names: set[str]) -> dict[str, str]:
    def version(name: str) -> str | None:
        return installed_version(name) or getattr(sys.modules.get(name), "__version__", None)

    found = {name: version(name) for name in sorted({"manyfit", "numpy", *names})}
    return {name: str(each) for name, each in found.items() if each}


def _inspect_stage(context: FitContext, sample: Sample) -> StagePlan:
    @cache
    def built() -> Any:
        if context.stage.source == "saved" or context.stage.is_builtin("baseline"):
            return None
        build = context.builder(sample.x.shape[1:])
        if "keras" not in sys.modules or context.stage.source == "builtin":
            return build()
        from pipeline.training.build import as_first_build

        return as_first_build(build, build)

    name = next(name for name in KINDS if kind_named(name).recognises(context.stage, built))
    kind = kind_named(name)
    kind.start(context.stage, context.settings.backend)
    return replace(kind.inspect(context, built(), sample), kind=name)


@contextmanager
def _trying(stage: Stage, settings: Fitting, device: Device = "CPU") -> Iterator[None]:
    """Run the user's code for the first time: under a deadline, and with the stage's name in any error."""
    timeout = settings.fit_timeout
    seconds = timeout + _SECONDS_TO_COMPILE[device] if timeout else _SECONDS_TO_BUILD
    try:
        with deadline(seconds, required=bool(timeout)), isolated(stage, settings.backend), seeded(0):
            yield
    except InputError as error:
        raise InputError(str(error) if stage.name in str(error) else f"{stage.name}: {error}") from None
    except (Exception, SystemExit) as error:
        if (role := current_role()).gpu is not None and is_out_of_memory(error):
            raise InputError(role.out_of_memory(stage.name)) from None
        remedy = "Check its --set values." if stage.source == "builtin" else "Correct it and run again."
        raise InputError(f"The model {stage.name} raised {describe(error)}. {remedy}") from None
