"""What a worker runs before any fit: finding out what each stage is, and selecting its engine."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from pipeline.base.installed import distributions_of
from pipeline.base.messages import plain_list
from pipeline.base.role import Device, current_role
from pipeline.base.seeds import seeded
from pipeline.cluster.worker_process import deadline
from pipeline.data.dataset import FEATURES, NamedInput, take
from pipeline.data.own_columns import TextForm
from pipeline.errors import InputError, describe, is_out_of_memory
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.models.chain import BAGGED, BLEND, Stage
from pipeline.models.estimators import ESTIMATORS
from pipeline.models.lengths import training_for
from pipeline.models.spaces import Extent, Space, space_of
from pipeline.spec.settings import Fitting
from pipeline.stages import KINDS, kind_named
from pipeline.stages.base import FitContext, Head, StageContext, StageKind, StagePlan
from pipeline.stages.factory import Categories, function_of, maker, modules_of, offered_arguments, requires, steps_for
from pipeline.stages.isolation import isolated
from pipeline.stages.parameters import values_in_use
from pipeline.stages.sample import CHECKED_ROWS, Sample
from pipeline.training.keras.setup import load_keras
from pipeline.training.spec import Choice
from pipeline.version import __version__

_SECONDS_TO_BUILD = 600.0  # without --fit-timeout: a builder that takes longer has hung
_SECONDS_TO_COMPILE = {"CPU": 30.0, "GPU": 120.0}  # on top of --fit-timeout
_TRIALS = 16  # enough for each value of a list, though not for their combinations
HEAD_ROWS = 256
_NOT_BY_IMPORT = {"cloudpickle", "jax", "keras", "pipeline", "sklearn", "tensorflow"}  # a kind says which it uses


def inspect_chain(experiment: Experiment, chain_index: int, fit: Fit) -> ChainPlan:
    """A tuned chain is inspected as one of its trials, and refused only if none of several works."""
    chain, settings = experiment.chains[chain_index], experiment.settings
    space = space_of(chain, settings, Extent.of(experiment.dataset, settings, [fit.train]), has_epochs=True)
    random, errors = np.random.default_rng(0), []
    drawn = (space.draw(random) for _ in range(_TRIALS))
    for point in space.points() if space.size <= _TRIALS else drawn:
        try:
            plan = _inspect_trial(experiment, ChainPlan(chain_index, params=space.params(point)), fit)
        except InputError as error:
            errors.append(error)
        else:
            _require_like_trials(experiment, plan, space, fit)
            return plan
    raise errors[0]


def _require_like_trials(experiment: Experiment, plan: ChainPlan, space: Space, fit: Fit) -> None:
    """All are fitted by one plan, and a function of the user's may build anything from its arguments."""
    chain = experiment.chains[plan.chain]
    functions = [stage for stage in chain.stages if stage.source in ("file", "function")]
    own = {name: each for stage in functions for name, each in space.dimensions.items() if stage.own({name: each})}
    varied, premises = Space(own), _premises(plan)
    for params in map(varied.params, varied.survey(_TRIALS)):
        if all(repr(value) == repr(plan.params[name]) for name, value in params.items()):
            continue
        try:
            trial = _inspect_trial(experiment, ChainPlan(plan.chain, params={**plan.params, **params}), fit)
        except InputError:
            continue  # it will fail and lose
        other = _premises(trial)
        if unlike := [what for what, value in premises.items() if other.get(what) != value]:
            raise InputError(
                f"The trials of {chain.name} differ in {unlike[0][1]}. "
                "One search cannot hold both sorts; --grid compares them as separate models."
            )


def _premises(plan: ChainPlan) -> dict[tuple[int, str], Any]:
    """By stage and description."""
    found: dict[tuple[int, str], Any] = {}
    for index, stage in enumerate(plan.stages):
        found |= {(index, what): each for what, each in {"their kind of model": stage.kind, **stage.premises}.items()}
    return found | {(0, "which columns they scale by themselves, which --no-scale leaves to all"): plan.unscaled}


def _inspect_trial(experiment: Experiment, plan: ChainPlan, fit: Fit) -> ChainPlan:
    """Build each stage once, passing a sample of `fit`'s rows down the chain to learn the shapes."""
    chain, settings = experiment.chains[plan.chain], experiment.settings
    if any(stage.uses_keras and stage.source != "builtin" for stage in chain.stages):
        load_keras(settings.backend)
    sample = Sample(experiment.inputs[plan.chain], fit.train, scale=settings.scale)
    for index, stage in enumerate(chain.stages):
        with _trying(stage, settings):
            sample.libraries |= modules_of(stage) - _NOT_BY_IMPORT - sys.stdlib_module_names
            planned = _inspect_stage(experiment.context(plan, index).for_rows(len(fit.train)), sample)
            libraries = library_versions(sample.libraries - plan.libraries.keys())  # with the stage's own sys.path
            values = values_in_use(stage, experiment.dataset.schema.task)
        fixed = {name: value for name, value in values.items() if name not in plan.params}
        warnings = dict.fromkeys(warning.of(stage.name) for warning in sample.warnings)
        sample.warnings.clear()
        plan = replace(
            plan,
            stages=(*plan.stages, planned),
            libraries=plan.libraries | libraries,
            parameters=plan.parameters | fixed,
            warnings=(*plan.warnings, *warnings),
            unscaled=sample.unscaled,
        )
    return plan


def find_inputs(context: StageContext, head: Head, settings: Fitting) -> tuple[NamedInput, ...] | TextForm:
    """What a first stage takes: a network's named inputs, the table's own columns, or with () the usual features.

    What is left for `features` depends on the answer, so this build is given the whole table's width.
    """
    stage, schema = context.stage, context.schema
    if stage.uses_keras:
        load_keras(settings.backend)
    whole = replace(schema, inputs=(NamedInput(FEATURES, (schema.width,), "float32"),))
    offered = offered_arguments((), whole, by_name=True)
    offered["categories"] = Categories(offered["categories"], otherwise=2)
    with _users_code(stage, settings):
        with time_to_build(settings):
            context = replace(context, steps=steps_for(stage, HEAD_ROWS, training_for(stage, settings, HEAD_ROWS)))
            offered |= context.steps
            insists = stage.source in ("file", "function") and requires(stage, "categories")
            try:
                _, kind, built = _recognise(stage, lambda: maker(stage, offered, schema.task), settings.backend)
            except Exception:
                if insists:
                    raise
                return ()  # inspection builds it as any other, and says what is wrong
            inputs = kind.named_inputs(context, built)
        if text := kind.own_columns(context, built, head, settings):  # its fits are timed one by one
            return text
        return inputs if insists or len(inputs) > 1 else ()


def fetch_metric(stage: Stage, settings: Fitting) -> Any:
    """A function or a scorer from the user's file. It travels without that file, which may import a framework."""
    if stage.uses_keras:
        load_keras(settings.backend)
    with _trying(stage, settings):
        return function_of(stage)


def select_engine(experiment: Experiment, plan: ChainPlan, index: int, fit: Fit) -> Choice | None:
    """Run on the device that will train, which compiles the program that the fits will use."""
    context = experiment.context(plan, index)
    kind = kind_named(context.plan.kind)
    kind.start(context.stage, context.settings.backend)
    x = experiment.training_input(plan.chain, experiment.statistics(plan, fit.train), fit.train)
    with _trying(context.stage, context.settings, context.plan.device):
        return kind.select_engine(context, kind.training_data(context, x, fit.train, fit.seed)[0])


def import_engines(backend: str) -> None:
    load_keras(backend)
    import_module("pipeline.training.keras.engines.catalogue")


def library_versions(names: set[str]) -> dict[str, str]:
    """By distribution, for these distributions or the modules that they provide."""
    found = {"manyfit": __version__}
    for name in {"numpy", *names} - {"manyfit"}:
        found |= distributions_of(name)
    return dict(sorted(found.items()))


def _inspect_stage(context: FitContext, sample: Sample) -> StagePlan:
    stage, settings = context.stage, context.settings
    name, kind, built = _recognise(stage, lambda: context.builder(sample.x.shape[1:]), settings.backend)
    if context.inputs and not kind.takes_named_inputs:
        raise InputError(
            f"X is several arrays, which only a network takes, and {stage.name} is none. Give a data frame."
        )
    if context.schema.quantiles and context.last and stage.source in ("builtin", "column"):
        able = [*BAGGED, "mlp", *(name for name, entry in ESTIMATORS.items() if entry.for_quantiles)]
        if not stage.is_builtin(*able, "baseline"):
            raise InputError(f"{stage.name} cannot predict --quantiles. Use --interval, or one of {plain_list(able)}.")
    is_weighted = context.dataset.weights is not None or settings.class_weight
    if is_weighted and not kind.takes_weights:
        raise InputError(
            f"{stage.name} cannot weigh its rows. Leave out --weight and --class-weight, or use another model."
        )
    chosen = np.arange(0, len(sample.rows), math.ceil(len(sample.rows) / CHECKED_ROWS))
    rows = (take(sample.x, chosen), sample.rows[chosen]) if context.index else None
    plan = kind.inspect(context, built, sample)
    return replace(plan, kind=name, rows=rows if plan.wants_gpu and plan.is_checked_on_gpu else None)


def _recognise(stage: Stage, builder: Callable[[], Callable[[], Any]], backend: str) -> tuple[str, StageKind, Any]:
    """The stage's kind with its name, and what the stage's function returns."""

    @cache
    def built() -> Any:
        if stage.source in ("saved", "column") or stage.is_builtin("baseline", BLEND):
            return None
        build = builder()
        if "keras" not in sys.modules or stage.source in ("builtin", "object"):
            return build()
        from pipeline.training.keras.build import as_first_build

        return as_first_build(build, build)

    name = next(name for name in KINDS if kind_named(name).recognises(stage, built))
    kind_named(name).start(stage, backend)
    return name, kind_named(name), built()


@contextmanager
def _trying(stage: Stage, settings: Fitting, device: Device = "CPU") -> Iterator[None]:
    """Run the user's code for the first time: under a deadline, and with the stage's name in any error."""
    with time_to_build(settings, device), _users_code(stage, settings):
        yield


def time_to_build(settings: Fitting, device: Device = "CPU") -> AbstractContextManager[None]:
    timeout = settings.fit_timeout
    return deadline(timeout + _SECONDS_TO_COMPILE[device] if timeout else _SECONDS_TO_BUILD, required=bool(timeout))


@contextmanager
def _users_code(stage: Stage, settings: Fitting) -> Iterator[None]:
    try:
        with isolated(stage, settings.backend), seeded(0):
            yield
    except InputError as error:
        message = stage.without_secrets(str(error))
        raise InputError(message if stage.name in message else f"{stage.name}: {message}") from None
    except (Exception, SystemExit) as error:
        if (role := current_role()).gpu is not None and is_out_of_memory(error):
            raise InputError(role.out_of_memory(stage.name)) from None
        remedy = (
            f"Check its --set{' and --tune' * bool(settings.tune)} values."
            if stage.source == "builtin"
            else "Correct it and run again."
        )
        raise InputError(f"The model {stage.name} raised {stage.without_secrets(describe(error))}. {remedy}") from None
