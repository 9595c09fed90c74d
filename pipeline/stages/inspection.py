"""Before any fit: find out what each stage is, refuse what cannot work, and choose each network's engine."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.cluster.worker import deadline
from pipeline.data.preprocessing import learn_statistics, preprocess
from pipeline.data.wording import listed
from pipeline.errors import InputError, describe
from pipeline.installed import installed_version
from pipeline.models import rapids, usercode
from pipeline.models.chain import NETWORKS, Stage
from pipeline.models.estimators import gpu_obstacle
from pipeline.runtime import current_role, is_out_of_memory
from pipeline.seeds import digest
from pipeline.stages import estimator_checks
from pipeline.stages.class_labels import with_coded_class_weight
from pipeline.stages.estimating import fit_rows, weigh_classes
from pipeline.stages.isolation import isolated, seeded
from pipeline.stages.making import given_object, maker
from pipeline.stages.records import Fit, Plan, StagePlan, Study
from pipeline.stages.tasks import begin
from pipeline.stages.work import scales_target
from pipeline.training.contract import Choice
from pipeline.training.loading import load_keras

_SAMPLE_ROWS = 2_000
_SECONDS_TO_BUILD = 600.0  # without --fit-timeout: a builder that takes longer has hung
_SECONDS_TO_COMPILE = 30.0  # on top of --fit-timeout
_FRAMEWORKS = {"jax", "keras", "tensorflow"}  # a model's libraries only if it is a network


def inspect_chain(study: Study, chain_index: int, fit: Fit) -> Plan:
    """Build each stage once, passing a sample of `fit`'s rows down the chain to learn the shapes."""
    chain = study.chains[chain_index]
    if any(stage.uses_keras for stage in chain.stages):
        load_keras(study.settings.backend)
    rows = np.sort(np.random.default_rng(0).permutation(fit.train)[:_SAMPLE_ROWS])
    inspector = _Inspector(study, chain_index, replace(fit, train=rows, test=rows[:0], keep=False))
    stages = []
    versions: dict[str, str] = {}
    for index, stage in enumerate(chain.stages):
        with _trying(stage, study):
            planned = inspector.inspect(stage, first=index == 0, last=index == len(chain.stages) - 1)
            versions |= library_versions(inspector.libraries - versions.keys())  # while its own sys.path is in force
        if stage.code and (sources := usercode.other_sources(stage.code)):
            planned = replace(planned, build=digest(planned.build, sources))
        if index == 0 and inspector.unscaled:
            planned = replace(planned, build=digest(planned.build, sorted(inspector.unscaled)))
        stages.append(planned)
    warnings = tuple(dict.fromkeys(inspector.warnings))
    return Plan(chain_index, tuple(stages), dict(sorted(versions.items())), warnings, inspector.unscaled)


def library_versions(names: set[str]) -> dict[str, str]:
    def version(name: str) -> str | None:
        return installed_version(name) or getattr(sys.modules.get(name), "__version__", None)

    found = {name: version(name) for name in sorted({"manyfit", "numpy", *names})}
    return {name: str(each) for name, each in found.items() if each}


def builtin_libraries(stage: Stage, backend: str) -> set[str]:
    return {"keras", backend} if stage.is_builtin(*NETWORKS) else {"scikit-learn"}


def rehearse(study: Study, plan: Plan, index: int, fit: Fit) -> Choice:
    """Choose the engine on the device that will train, compiling the program that the fits will use."""
    load_keras(study.settings.backend)
    from pipeline.stages import networks
    from pipeline.training.engines import choose_engine

    work, sample = begin(study, plan, replace(fit, keep=False)), plan.stages[index].sample
    x = work.inputs(study)[0] if sample is None else sample[np.arange(len(fit.train)) % len(sample)]
    with _trying(study.chains[plan.chain].stages[index], study):
        x = networks.network_input(x)
        network = networks.request(study, plan, index, x.shape[1:])
        return choose_engine(network, study.settings.engine, networks.replica(work, study, plan, index, x)[0])


@contextmanager
def _trying(stage: Stage, study: Study) -> Iterator[None]:
    timeout = study.settings.fit_timeout
    try:
        seconds = timeout + _SECONDS_TO_COMPILE if timeout else _SECONDS_TO_BUILD
        with deadline(seconds, required=bool(timeout)), isolated(stage, study.settings.backend), seeded(0):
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

    def __init__(self, study: Study, chain: int, fit: Fit) -> None:
        self.study, self.chain, self.task = study, chain, study.dataset.schema.task
        self.work = begin(study, Plan(chain), fit)
        self.x, self.y = self.work.inputs(study)[0], study.dataset.y[fit.train]
        self.unscaled: tuple[int, ...] = ()
        self.warnings: list[str] = []
        self.libraries: set[str] = set()

    def inspect(self, stage: Stage, *, first: bool, last: bool) -> StagePlan:
        if stage.source == "saved":
            return self._frozen(stage, first, last)
        if stage.source == "builtin":
            self.libraries |= builtin_libraries(stage, self.study.settings.backend)
        elif stage.source == "file":
            self.libraries |= stage.imports - _FRAMEWORKS - sys.stdlib_module_names - {"sklearn", "pipeline"}
        if stage.source == "object":
            estimator_checks.check_protocol(stage.name, given_object(stage), self.task, last=last)
            estimator_checks.check_clone(stage.name, given_object(stage))
        build = maker(stage, self.x.shape[1:], self.task, self.study.n_outputs)
        if stage.is_builtin(*NETWORKS):
            return self._network(stage, build, None, first, last)
        if (network := _network_from(build)) is not None:
            return self._network(stage, build, network, first, last)
        return self._estimator(stage, build, last)

    def _network(self, stage: Stage, build: Any, built: Any, first: bool, last: bool) -> StagePlan:
        load_keras(self.study.settings.backend)
        from pipeline.stages.networks import flat, network_input
        from pipeline.training import pitfalls
        from pipeline.training.building import examine
        from pipeline.training.saving import first_build

        self.libraries |= {"keras", self.study.settings.backend}
        shape = self.x.shape[1:]
        with self._explaining_the_width(first):
            facts = examine(build, shape, self.task, self.study.n_outputs, not last)
        if stage.is_builtin("autoencoder"):  # with as many features as targets, its shape would not tell
            facts = replace(facts, goal="reconstruction")
        fingerprint, untrained = first_build(build, shape, facts.goal, not last)
        if facts.goal == "regression":
            pitfalls.check_output_order(untrained.model, self.study.dataset.schema.targets)
        self._suit_inputs(stage, untrained.model, first)
        self.warnings += [f"{stage.name} {warning}" for warning in pitfalls.callback_warnings(built)]
        x = network_input(self.x)
        if not last:
            self.x = flat(untrained.apply(x))
        if facts.goal == "regression" and facts.trainable and not scales_target(stage):
            self._mind_target_scale(stage)
        return StagePlan("network", "TRAIN", fingerprint, None if first else x[:64], facts, wants_gpu=True)

    @contextmanager
    def _explaining_the_width(self, first: bool) -> Iterator[None]:
        """Add to a complaint about the rows' shape what became of the table's columns."""
        from pipeline.training.building import ShapeError

        try:
            yield
        except ShapeError as error:
            if not first or self.work.statistics is None:
                raise
            raise InputError(f"{error} {self.study.dataset.explain_width()}".strip()) from None

    def _suit_inputs(self, stage: Stage, model: Any, first: bool) -> None:
        """Stop standardising the columns that the network preprocesses by itself, and check its codes."""
        from pipeline.stages.networks import network_input
        from pipeline.training.raw_inputs import check_codes, raw_columns

        if stage.source == "builtin":
            return
        dataset, settings, rows = self.study.dataset, self.study.settings, self.work.fit.train
        if first and self.work.statistics and settings.scale:
            plain = learn_statistics(dataset.features, dataset.schema, rows, scale=False)
            raw = preprocess(dataset.features, dataset.schema, plain, rows)
            for layer, columns in raw_columns(model, raw, self.x, own_code=not settings.given("scale")).items():
                self.unscaled += tuple(columns)
                names = listed(dict.fromkeys(dataset.schema.scalable[column] for column in sorted(columns)))
                self.warnings.append(
                    f"{stage.name} is given {names} unscaled, because {layer} expects raw values. "
                    "To ask for that yourself, name them with --raw, or use --no-scale."
                )
            self.work = begin(self.study, Plan(self.chain, unscaled=self.unscaled), self.work.fit)
            self.x = self.work.inputs(self.study)[0]
        found = check_codes(model, lambda: network_input(self._extreme_rows() if first else self.x))
        self.warnings += [f"{stage.name} {warning}" for warning in found]

    def _extreme_rows(self) -> Any:
        """The first stage's input for the sample, and for the rows in which any column is at its least or greatest."""
        values = self.study.dataset.features.numbers if self.work.statistics else self.study.raw
        if hasattr(values, "toarray"):
            return self.x
        values = np.asarray(values, np.float64).reshape(len(values), -1)
        gaps = np.isnan(values)
        ends = [np.where(gaps, np.inf, values).argmin(axis=0), np.where(gaps, -np.inf, values).argmax(axis=0)]
        rows = np.unique(np.concatenate([self.work.fit.train[:256], *ends]))
        return replace(self.work, fit=replace(self.work.fit, train=rows)).inputs(self.study)[0]

    def _mind_target_scale(self, stage: Stage) -> None:
        settings = self.study.settings
        y = np.log1p(self.y) if settings.log_target else self.y
        size = np.sqrt(np.mean(y**2, axis=0))
        if not settings.scale_target and ((size > 10) | (size < 0.01)).any():
            self.warnings.append(
                f"{stage.name} sees the target as it is, with values around {size.max():.3g}. Networks learn "
                "slowly that far from unit scale; unless its output or loss needs these units, add --scale-target."
            )

    def _frozen(self, stage: Stage, first: bool, last: bool) -> StagePlan:
        from pipeline.stages.networks import flat, network_input
        from pipeline.training import pitfalls
        from pipeline.training.building import check_input
        from pipeline.training.saving import frozen

        self.libraries |= {"keras", self.study.settings.backend}
        network = frozen(stage.payload, self.task, not last)
        with self._explaining_the_width(first):
            check_input(network.model, self.x.shape[1:], "Give it the columns that it was trained on, with --feature.")
        self._suit_inputs(stage, network.model, first)
        if last and self.task == "regression":
            pitfalls.check_output_order(network.model, self.study.dataset.schema.targets)
        self.x = flat(network.apply(network_input(self.x)))
        if last and self.x.shape[1] != self.study.n_outputs:
            raise InputError(
                f"{stage.name} gives {self.x.shape[1]} outputs, and the target needs {self.study.n_outputs}. "
                f"If it is an encoder, follow it with an estimator: {stage.name}.keras+ridge."
            )
        standardised = self.study.settings.scale and not self.unscaled
        scaled = " It is given standardised features; --no-scale leaves them as they are." * standardised
        handed = "" if last else f" It hands on its {network.form}, {self.x.shape[1]} numbers."
        self.warnings.append(
            f"{stage.name} is frozen: if it trained on these rows, the scores flatter.{handed}{scaled}"
        )
        return StagePlan("frozen", "TRAIN", "", wants_gpu=True)

    def _estimator(self, stage: Stage, build: Callable[[], Any], last: bool) -> StagePlan:
        built, settings = build(), self.study.settings
        estimator_checks.check_protocol(stage.name, built, self.task, last=last)
        packages = {type(part).__module__.partition(".")[0] for part in estimator_checks.parts_of(built)}
        self.libraries |= {"scikit-learn", *packages} - {"sklearn"}
        if part := rapids.cuml_part(built) or (type(built).__name__ if rapids.is_cuml(built) and not last else ""):
            raise InputError(
                f"{stage.name} has cuML's {part} where only the CPU is used. Return cuML's estimator by itself, as the "
                "last stage, with scikit-learn's transformers ahead of it: file.py:transformer+file.py:estimator."
            )
        if settings.given("epochs") and estimator_checks.counts_its_own_epochs(built):
            self.warnings.append(f"{stage.name} is an estimator with its own number of epochs; --epochs is not for it.")
        shared = stage.source in ("file", "function") and estimator_checks.shares_state(built, build())
        fingerprint = estimator_checks.fingerprint(built)
        if shared or self.task == "classification":  # 0.1 fitted some of these wrongly, so its saved fits do not serve
            fingerprint = digest(fingerprint)
        plan = StagePlan("estimator", "ESTIMATE", fingerprint, shares_state=shared)
        if not last:
            y = self.work.targets(self.study, self.study.chains[self.chain], stage)[0]
            fitted = fit_rows(self.study, stage, self.work, self.x, y, last=False, gpu=False, shares_state=shared)
            self.x = fitted.encoded
            return replace(plan, kind="transformer", tag="PREP")
        if settings.class_weight and not stage.is_builtin("baseline"):
            weigh_classes(copy.deepcopy(built) if shared else built, stage)
        if stage.source != "builtin":
            return replace(plan, wants_gpu=rapids.is_cuml(built))
        with_coded_class_weight(stage, self.study.dataset.schema.classes, self.y)
        estimator_checks.check_parameters(stage.name, built)
        obstacle = gpu_obstacle(stage.name, stage.params, self.task, self.study.n_outputs)
        return replace(plan, wants_gpu=not obstacle, gpu_obstacle=obstacle)


def _network_from(build: Callable[[], Any]) -> Any:
    """What `build` returns, if that is a network."""
    if "keras" not in sys.modules:
        build()  # which may be what imports Keras
    if "keras" not in sys.modules:
        return None
    from pipeline.training.building import is_network
    from pipeline.training.naming import as_first_build

    built = as_first_build(build, build)
    return built if is_network(built) else None
