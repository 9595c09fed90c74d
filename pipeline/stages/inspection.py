"""Before any fit: find out what each stage is, refuse what cannot work, and choose each network's engine."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.cluster.worker import deadline
from pipeline.errors import InputError, describe
from pipeline.models import rapids
from pipeline.models.chain import NETWORKS, Stage
from pipeline.models.estimators import gpu_obstacle
from pipeline.runtime import current_role, installed_version, is_out_of_memory
from pipeline.seeds import digest
from pipeline.stages.estimating import weigh_classes
from pipeline.stages.making import maker, seeded
from pipeline.stages.records import Fit, Plan, StagePlan, Study
from pipeline.stages.tasks import begin
from pipeline.stages.work import scales_target
from pipeline.training.contract import Choice
from pipeline.training.loading import load_keras

_SAMPLE_ROWS = 2_000
_SECONDS_TO_BUILD = 600.0  # without --fit-timeout: a builder that takes longer has hung
_SECONDS_TO_COMPILE = 30.0  # on top of --fit-timeout


def inspect_chain(study: Study, chain_index: int, fit: Fit) -> Plan:
    """Build each stage once, passing a sample of `fit`'s rows down the chain to learn the shapes."""
    chain = study.chains[chain_index]
    if any(stage.uses_keras for stage in chain.stages):
        load_keras(study.settings.backend)
    rows = np.sort(np.random.default_rng(0).permutation(fit.train)[:_SAMPLE_ROWS])
    work = begin(study, chain_index, replace(fit, train=rows, test=rows[:0], keep=False))
    inspector = _Inspector(study, work.inputs(study)[0], study.dataset.y[rows])
    stages = []
    for index, stage in enumerate(chain.stages):
        with _trying(stage, study):
            stages.append(inspector.inspect(stage, first=index == 0, last=index == len(chain.stages) - 1))
    return Plan(chain_index, tuple(stages), inspector.versions(), tuple(inspector.warnings))


def rehearse(study: Study, plan: Plan, index: int, fit: Fit) -> Choice:
    """Choose the engine on the device that will train, compiling the program that the fits will use."""
    load_keras(study.settings.backend)
    from pipeline.stages import networks
    from pipeline.training.engines import choose_engine

    work, sample = begin(study, plan.chain, replace(fit, keep=False)), plan.stages[index].sample
    x = work.inputs(study)[0] if sample is None else sample[np.arange(len(fit.train)) % len(sample)]
    x = networks.network_input(x)
    with _trying(study.chains[plan.chain].stages[index], study):
        network = networks.request(study, plan, index, x.shape[1:])
        return choose_engine(network, study.settings.engine, networks.replica(work, study, plan, index, x)[0])


@contextmanager
def _trying(stage: Stage, study: Study) -> Iterator[None]:
    timeout = study.settings.fit_timeout
    try:
        with deadline(timeout + _SECONDS_TO_COMPILE if timeout else _SECONDS_TO_BUILD), seeded(0):
            yield
    except InputError as error:
        raise InputError(str(error) if stage.name in str(error) else f"{stage.name}: {error}") from None
    except (Exception, SystemExit) as error:
        if (role := current_role()).gpu is not None and is_out_of_memory(error):
            raise InputError(role.out_of_memory(stage.name)) from None
        remedy = "Check its --set values." if stage.source == "builtin" else "Correct it and run again."
        raise InputError(f"The model {stage.name} raised {describe(error)}. {remedy}") from None


class _Inspector:
    """Follows sample rows `x` through a chain."""

    def __init__(self, study: Study, x: Any, y: np.ndarray) -> None:
        self.study, self.task, self.x, self.y = study, study.dataset.schema.task, x, y
        self.warnings: list[str] = []
        self.libraries = {"manyfit", "numpy"}

    def versions(self) -> dict[str, str]:
        return {
            name: installed_version(name) or str(getattr(sys.modules.get(name), "__version__", "unknown"))
            for name in sorted(self.libraries)
        }

    def inspect(self, stage: Stage, *, first: bool, last: bool) -> StagePlan:
        if stage.source == "saved":
            return self._frozen(stage, last)
        build = maker(stage, self.x.shape[1:], self.task, self.study.n_outputs)
        built = None if stage.is_builtin(*NETWORKS) else build()
        if stage.is_builtin(*NETWORKS) or _is_network(built):
            return self._network(stage, build, built, first, last)
        needed = ("fit", "predict") if last else ("fit_transform", "transform")
        if isinstance(built, type) or not all(hasattr(built, method) for method in needed):
            wanted = "an estimator, which has fit and predict" if last else "a transformer, which has fit_transform"
            found = "nothing" if built is None else f"a {type(built).__name__}"
            raise InputError(f"{stage.name} returned {found}. Return a compiled Keras model or {wanted}.")
        return self._estimator(stage, built, last)

    def _network(self, stage: Stage, build: Any, built: Any, first: bool, last: bool) -> StagePlan:
        load_keras(self.study.settings.backend)
        from pipeline.stages.networks import flat, network_input
        from pipeline.training import pitfalls
        from pipeline.training.building import examine
        from pipeline.training.saving import first_build

        self.libraries |= {"keras", self.study.settings.backend}
        x = network_input(self.x)
        facts = examine(build, x.shape[1:], self.task, self.study.n_outputs, not last)
        if stage.is_builtin("autoencoder"):  # with as many features as targets, its shape would not tell
            facts = replace(facts, goal="reconstruction")
        fingerprint, untrained = first_build(build, x.shape[1:], facts.goal, not last)
        if facts.goal == "regression":
            pitfalls.check_output_order(untrained.model, self.study.dataset.schema.targets)
        found = [*pitfalls.input_warnings(untrained.model, x), *pitfalls.callback_warnings(built)]
        self.warnings += [f"{stage.name} {warning}" for warning in found]
        if not last:
            self.x = flat(untrained.apply(x))
        if facts.goal == "regression" and facts.trainable and not scales_target(stage):
            self._mind_target_scale(stage)
        return StagePlan("network", "TRAIN", fingerprint, None if first else x[:64], facts, wants_gpu=True)

    def _mind_target_scale(self, stage: Stage) -> None:
        settings = self.study.settings
        y = np.log1p(self.y) if settings.log_target else self.y
        size = np.sqrt(np.mean(y**2, axis=0))
        if not settings.scale_target and ((size > 10) | (size < 0.01)).any():
            self.warnings.append(
                f"{stage.name} sees the target as it is, with values around {size.max():.3g}. Networks learn "
                "slowly that far from unit scale; unless its output or loss needs these units, add --scale-target."
            )

    def _frozen(self, stage: Stage, last: bool) -> StagePlan:
        from pipeline.stages.networks import flat, network_input
        from pipeline.training import pitfalls
        from pipeline.training.saving import frozen

        self.libraries |= {"keras", self.study.settings.backend}
        network = frozen(stage.payload, self.task, not last)
        expected = tuple(network.model.inputs[0].shape[1:])
        if None not in expected and expected != self.x.shape[1:]:
            raise InputError(
                f"{stage.name} takes rows of shape {expected}, and these are {self.x.shape[1:]}. "
                "Give it the columns that it was trained on, with --feature."
            )
        x = network_input(self.x)
        self.warnings += [f"{stage.name} {warning}" for warning in pitfalls.input_warnings(network.model, x)]
        if last and self.task == "regression":
            pitfalls.check_output_order(network.model, self.study.dataset.schema.targets)
        self.x = flat(network.apply(x))
        if last and self.x.shape[1] != self.study.n_outputs:
            raise InputError(
                f"{stage.name} gives {self.x.shape[1]} outputs, and the target needs {self.study.n_outputs}. "
                f"If it is an encoder, follow it with an estimator: {stage.name}.keras+ridge."
            )
        scaled = " It is given standardised features; --no-scale leaves them as they are." * self.study.settings.scale
        handed = "" if last else f" It hands on its {network.form}, {self.x.shape[1]} numbers."
        self.warnings.append(
            f"{stage.name} is frozen: if it trained on these rows, the scores flatter.{handed}{scaled}"
        )
        return StagePlan("frozen", "TRAIN", "", wants_gpu=True)

    def _estimator(self, stage: Stage, built: Any, last: bool) -> StagePlan:
        import joblib

        self.libraries |= {"scikit-learn", type(built).__module__.partition(".")[0]} - {"sklearn"}
        fingerprint = digest(type(built).__name__)
        with suppress(Exception):  # what cannot be pickled is known by its code and parameters alone
            fingerprint = joblib.hash(built)
        if part := rapids.cuml_part(built) or (type(built).__name__ if rapids.is_cuml(built) and not last else ""):
            raise InputError(
                f"{stage.name} has cuML's {part} where only the CPU is used. Return cuML's estimator by itself, as the "
                "last stage, with scikit-learn's transformers ahead of it: file.py:transformer+file.py:estimator."
            )
        if not last:
            y = self.y[:, 0] if self.y.ndim == 2 and self.y.shape[1] == 1 else self.y
            output = built.fit_transform(self.x, y)
            self.x = output.toarray() if hasattr(output, "toarray") else np.asarray(output)
            return StagePlan("transformer", "PREP", fingerprint)
        self._check_task(stage, built)
        if self.study.settings.class_weight and not stage.is_builtin("baseline"):
            weigh_classes(built, stage)
        if stage.source != "builtin":
            return StagePlan("estimator", "ESTIMATE", fingerprint, wants_gpu=rapids.is_cuml(built))
        _check_parameters(stage, built)
        obstacle = gpu_obstacle(stage.name, stage.params, self.task, self.study.n_outputs)
        return StagePlan("estimator", "ESTIMATE", fingerprint, wants_gpu=not obstacle, gpu_obstacle=obstacle)

    def _check_task(self, stage: Stage, built: Any) -> None:
        kind = built.__sklearn_tags__().estimator_type if hasattr(built, "__sklearn_tags__") else None
        if kind and kind != {"regression": "regressor", "classification": "classifier"}[self.task]:
            raise InputError(f"{stage.name} gives a {kind}, but the task is {self.task}. Change it, or set --task.")


def _is_network(built: Any) -> bool:
    if "keras" not in sys.modules:
        return False
    from pipeline.training.building import is_network

    return is_network(built)


def _check_parameters(stage: Stage, estimator: Any) -> None:
    """scikit-learn checks parameters at the start of `fit`, before it looks at the data."""
    try:
        getattr(estimator, "estimator", estimator).fit(None, None)
    except Exception as error:
        if type(error).__name__ == "InvalidParameterError":
            raise InputError(f"{stage.name}: {error} Correct its --set or --grid value.") from None
