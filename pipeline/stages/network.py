"""Stages that are Keras networks. `pipeline.training` does the work, and is imported once Keras is loaded."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.data.splits import hold_out
from pipeline.errors import InputError
from pipeline.hashing import derive_seed
from pipeline.messages import listed
from pipeline.models import user_code
from pipeline.models.chain import Stage
from pipeline.results import Prediction, SavedStage
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageContext, StageKind, StagePlan
from pipeline.stages.factory import offered_arguments
from pipeline.stages.isolation import isolated
from pipeline.stages.sample import Sample
from pipeline.stages.target_transform import balanced_weights, require_finite
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.dense.model import Architecture
from pipeline.training.forms import agree, probe_rows
from pipeline.training.keras_setup import load_keras
from pipeline.training.spec import Choice, End, Footprint, Goal, Network, NetworkFacts, Replica, Rows, TrainingSettings

_VALIDATION_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Details:
    facts: NetworkFacts
    sample: np.ndarray | None  # a few input rows, for a network whose input comes from an earlier stage


class NetworkKind(StageKind):
    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        if stage.source in ("builtin", "object"):
            return False
        candidate = built()  # which may be what imports Keras
        if "keras" not in sys.modules:
            return False
        from pipeline.training.build import is_network

        return is_network(candidate)

    def start(self, stage: Stage, backend: str, choice: Choice | None = None) -> None:
        load_keras(backend)

    def builder(self, context: StageContext, input_shape: tuple[int, ...]) -> Callable[[], Any]:
        """A function that makes the Keras model."""
        return context.builder(input_shape)

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        from pipeline.training import serialization, validation
        from pipeline.training.footprint import footprint_of

        schema, shape, encodes = context.schema, sample.x.shape[1:], not context.last
        build = self.builder(context, shape)
        with explaining_the_width(context, sample):
            facts = validation.examine(build, shape, schema.task, schema.n_outputs, encodes)
        if context.stage.is_builtin("autoencoder"):  # with as many features as targets, its shape would not tell
            facts = replace(facts, goal="reconstruction")
        fingerprint, untrained = serialization.first_build(build, shape, facts.goal, encodes)
        if facts.goal == "regression":
            validation.check_output_order(untrained.model, schema.targets)
        suit_inputs(context, untrained.model, sample)
        sample.warnings += validation.callback_warnings(built)
        if facts.goal == "regression" and facts.trainable and not context.stage.scales_target:
            sample.warnings += _target_scale_warnings(context, sample)
        x = network_input(sample.x)
        if encodes:
            sample.x = FittedNetwork(context, untrained).transform(x)
        cost = footprint_of(self._network(context, shape, facts.goal), is_plain=context.settings.engine == "keras")
        return self.plan(context, fingerprint, facts, cost, x)

    def plan(self, context: FitContext, build: str, facts: NetworkFacts, cost: Footprint, x: np.ndarray) -> StagePlan:
        details = Details(facts, x[:64] if context.index else None)
        wants_gpu = context.settings.engine != "native"
        return StagePlan(
            "TRAIN", build, wants_gpu, trains=facts.trainable, uses_epochs=True, details=details, cost=cost
        )

    def select_engine(self, context: FitContext, data: FitData) -> Choice:
        from pipeline.training.engines.select import choose_engine

        if (sample := context.plan.details.sample) is not None:
            data = replace(data, x=sample[np.arange(len(data.rows)) % len(sample)])
        network = self._network(context, data.x.shape[1:])
        return choose_engine(network, context.settings.engine, replica_of(context, data))

    def fit(self, context: FitContext, data: FitData) -> FittedStage:
        if isinstance(fitted := self.fit_many(context, [data])[0], Exception):
            raise fitted
        return fitted

    def fit_many(self, context: FitContext, fits: Sequence[FitData]) -> list[FittedStage | Exception]:
        replicas: list[Replica | Exception] = []
        for data in fits:
            try:
                replicas.append(replica_of(context, data))
            except InputError as error:
                replicas.append(error)
        return [
            _Trained(context, network, replica) if _succeeded(network) and isinstance(replica, Replica) else network
            for network, replica in zip(self._train(context, replicas), replicas, strict=True)
        ]

    def start_fit(self, context: FitContext, data: FitData) -> Replica:
        from pipeline.training.engines.xla import with_start

        assert context.plan.choice
        return with_start(self._network(context, data.x.shape[1:]), context.plan.choice, replica_of(context, data))

    def train_started(self, context: FitContext, started: Sequence[Replica]) -> list[End | Exception]:
        from pipeline.training.engines.xla import end_of

        return [end_of(network) if _succeeded(network) else network for network in self._train(context, started)]

    def finish_fit(self, context: FitContext, data: FitData, trained: End) -> FittedStage:
        from pipeline.training.engines.xla import restored

        assert context.plan.choice
        network, replica = self._network(context, data.x.shape[1:]), replica_of(context, data)
        return _Trained(context, restored(network, context.plan.choice, replica.seed, trained), replica)

    def _train(self, context: FitContext, replicas: Sequence[Replica | Exception]) -> list[Any]:
        """Each replica's network, or its error. The engine is called once for each input shape."""
        from pipeline.training.engines.select import fit_networks

        assert context.plan.choice
        results: list[Any] = list(replicas)
        by_shape: dict[tuple[int, ...], dict[int, Replica]] = defaultdict(dict)
        for place, replica in enumerate(replicas):
            if isinstance(replica, Replica):
                by_shape[replica.train.x.shape[1:]][place] = replica
        for shape, alike in by_shape.items():
            networks = fit_networks(self._network(context, shape), context.plan.choice, list(alike.values()))
            for place, network in zip(alike, networks, strict=True):
                results[place] = network
        return results

    def load(self, context: LoadContext, saved: SavedStage) -> "FittedNetwork":
        return FittedNetwork(context, self._open(context, saved))

    def _open(self, context: LoadContext, saved: SavedStage) -> Any:
        """Each architecture is loaded once, however many groups share it."""
        from pipeline.training import serialization

        about, code = saved.about, context.stage.code
        if (key := (about["network"], about["form"], code and code.digest)) not in context.cache:
            names = context.users_names() if saved.needs_code or not saved.architecture else {}
            if saved.architecture:
                model = serialization.from_bytes(saved.architecture, names)
            else:
                shape = tuple(about["input_shape"])
                model = serialization.rebuild(context.builder(shape), shape, about["seed"])
            context.cache[key] = serialization.FrozenModel(model, about["form"])
        network = context.cache[key]
        if "weights" in about:
            network = network.with_weights(weights_in(saved))
        check_probe(network, saved)
        return network

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        network = self._open(context, saved)
        entry: dict[str, Any] = {"file": f"{context.index}.keras", "output": network.form}
        if not saved.architecture:
            if network.form == "encoding":
                raise InputError(
                    f"Keras cannot read back the encoder {context.stage.name}, so it cannot be exported. Replace its "
                    "Lambdas with layers that have get_config, or use `manyfit predict`."
                )
            offered = offered_arguments(saved.about["input_shape"], context.schema.n_outputs)
            entry["rebuild"] = {"offered": offered, "params": context.stage.params, "seed": saved.about["seed"]}
        return entry, network.standalone()

    def _network(self, context: FitContext, input_shape: tuple[int, ...], goal: Goal | None = None) -> Network:
        settings, stage, cost = context.settings, context.stage, context.plan.cost
        return Network(
            stage.name,
            self.builder(context, input_shape),
            input_shape,
            goal or context.plan.details.facts.goal,
            context.schema.n_outputs,
            encodes=not context.last,
            schedule=TrainingSettings(settings.epochs, settings.batch_size, settings.patience),
            owner="" if stage.source == "builtin" else context.owner,
            inspected=cost if isinstance(cost, Footprint) else None,
        )


def _succeeded(outcome: Any) -> bool:
    return not isinstance(outcome, Exception)


class FittedNetwork(FittedStage):
    """`network` has `apply(x)`, and the `form` of what that gives."""

    def __init__(self, context: StageContext, network: Any) -> None:
        self.context, self.network, self.library = context, network, "native"
        if not isinstance(getattr(network, "dense", None) or network, DenseNetwork):
            from pipeline.training.backends import NAME, backend

            self.library, self.on_gpu = NAME, isinstance(context, FitContext) and backend.observed_device() == "GPU"

    def transform(self, x: Any) -> np.ndarray:
        encoding = self.network.apply(network_input(x))
        return encoding.reshape(len(encoding), -1).astype(np.float64)

    def predict(self, x: Any) -> Prediction:
        output = self.network.apply(network_input(x))
        if not self.context.schema.classes:
            return Prediction(output)
        require_finite(output)
        if self.network.form == "scores":
            return Prediction(output.argmax(axis=1), decisions=output)
        return Prediction(output.argmax(axis=1), output / output.sum(axis=1, keepdims=True))

    def save(self) -> SavedStage:
        """As the file that the user gave."""
        stage = self.context.stage
        return SavedStage({"network": stage.fingerprint, "form": self.network.form}, architecture=stage.payload)

    def saved_as(self, name: str, replica: Replica, dense: Architecture | None, *, repeatable: bool) -> SavedStage:
        """A network that we trained. `name` is the same for all that differ only in their weights."""
        network, x = self.network, replica.train.x
        about = {
            "network": name,
            "form": network.form,
            "seed": replica.seed,
            "input_shape": list(x.shape[1:]),
            "input_type": x.dtype.name,
            "weights": len(network.weights),
        }
        arrays = {f"weights/{place}": np.asarray(each) for place, each in enumerate(network.weights)}
        if repeatable:
            arrays["probe"] = np.asarray(network.apply(probe_rows(x.shape[1:], x.dtype.name)))
        if dense:
            return SavedStage(about | {"dense": dense.to_json()}, arrays, kind="dense")
        return SavedStage(about, arrays, kind="network")


class _Trained(FittedNetwork):
    def __init__(self, context: FitContext, network: Any, replica: Replica) -> None:
        super().__init__(context, network)
        self.curve, self._replica = network.curve, replica
        self.engine = context.plan.choice.engine if context.plan.choice else None

    def save(self) -> SavedStage:
        from pipeline.training import serialization

        stage, network, x = self.context.stage, self.network, self._replica.train.x
        probe = probe_rows(x.shape[1:], x.dtype.name)
        with isolated(replace(stage, source="file")):  # for a function, the copy of its source that a store would run
            saved = serialization.architecture(network, probe, vars(user_code.load(stage.code)) if stage.code else {})
        if saved.needs_code and not stage.code:
            raise InputError(
                "it has custom layers or functions, and their source could not be copied for the store. "
                "Put them in a file, and give the model as file.py:function."
            )
        own = self.saved_as(network.signature, self._replica, saved.dense, repeatable=saved.repeatable)
        return replace(own, needs_code=saved.needs_code, architecture=saved.file)


def weights_in(saved: SavedStage) -> list[np.ndarray]:
    return [saved.arrays[f"weights/{place}"] for place in range(saved.about["weights"])]


def check_probe(network: Any, saved: SavedStage) -> None:
    if (expected := saved.arrays.get("probe")) is not None:
        probe = probe_rows(tuple(saved.about["input_shape"]), saved.about["input_type"])
        if not agree(network.apply(probe), expected):
            raise ValueError("it does not predict what it did when it was trained")


def network_input(x: Any) -> np.ndarray:
    """An array of numbers, of any type: each model converts it to its own."""
    array = np.asarray(x.toarray() if hasattr(x, "toarray") else x)
    try:
        return array if array.dtype.kind in "iuf" else array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"A network takes numbers ({error}). Give X as a data frame, whose text is encoded.") from None


@contextmanager
def explaining_the_width(context: FitContext, sample: Sample) -> Iterator[None]:
    """Add to a complaint about the rows' shape what became of the table's columns."""
    from pipeline.training.validation import ShapeError

    try:
        yield
    except ShapeError as error:
        if context.index or not sample.is_preprocessed:
            raise
        raise InputError(f"{error} {context.dataset.explain_width()}".strip()) from None


def suit_inputs(context: FitContext, model: Any, sample: Sample) -> None:
    """Stop standardising the columns that the network preprocesses by itself, and check its codes."""
    from pipeline.training.raw_inputs import check_codes, may_scale_itself, raw_columns

    settings, first = context.settings, context.index == 0
    sample.libraries |= {"keras", settings.backend}
    if context.stage.source == "builtin":
        return
    if first and sample.is_preprocessed and settings.scale:
        raw = sample.first_input(sample.rows, scale=False)
        for layer, columns in raw_columns(model, raw, sample.x, own_code=not settings.given("scale")).items():
            sample.stop_scaling(columns)
            names = listed(dict.fromkeys(context.schema.scalable[column] for column in sorted(columns)))
            sample.warnings.append(
                f"is given {names} unscaled, because {layer} expects raw values. "
                "To ask for that yourself, name them with --raw, or use --no-scale."
            )
        if not sample.unscaled and not settings.given("scale") and may_scale_itself(model, raw, sample.x):
            sample.warnings.append(
                "answers nearly the same for all standardised rows, so it may scale its input by itself. "
                "If it does, add --no-scale; if not, --scale silences this."
            )
    sample.warnings += check_codes(model, lambda: network_input(sample.extreme_rows() if first else sample.x))


def _target_scale_warnings(context: FitContext, sample: Sample) -> Iterator[str]:
    y = context.dataset.y[sample.rows]
    size = np.sqrt(np.mean((np.log1p(y) if context.settings.log_target else y) ** 2, axis=0))
    if not context.settings.scale_target and ((size > 10) | (size < 0.01)).any():
        yield (
            f"sees the target as it is, with values around {size.max():.3g}. Networks learn "
            "slowly that far from unit scale; unless its output or loss needs these units, add --scale-target."
        )


def replica_of(context: FitContext, data: FitData) -> Replica:
    """The fit as an engine takes it, with validation rows cut from the training rows if anything watches them."""
    settings, facts = context.settings, context.plan.details.facts
    weights = balanced_weights(data.y) if settings.class_weight and facts.goal == "classification" else None
    rows = Rows(network_input(data.x), data.y, weights)
    seed = derive_seed(data.seed, context.index)
    if not (settings.patience or settings.validation_size or facts.wants_validation):
        return Replica(seed, rows)
    share = settings.validation_size or _VALIDATION_SHARE
    _, validation = hold_out(context.dataset, data.rows, share, derive_seed(seed, "validation"))
    held = np.isin(data.rows, validation)
    return Replica(seed, rows.take(~held), rows.take(held))


KIND = NetworkKind()
