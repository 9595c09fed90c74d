"""Stages that need no Keras: the built-in networks on the native engine, and any stored dense network."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from pipeline.base.hashing import digest
from pipeline.base.threads import own_threads
from pipeline.errors import InputError
from pipeline.models.chain import BAGGED, NETWORKS, Stage
from pipeline.results import Curve, SavedStage
from pipeline.stages.base import FitContext, FittedStage, LoadContext, StageContext, StagePlan
from pipeline.stages.network import FittedNetwork, NetworkKind, weights_in
from pipeline.stages.neural import check_probe, chosen_length, network_input
from pipeline.stages.sample import Sample
from pipeline.store.arrays import as_npz
from pipeline.training.core.library import why_no_core
from pipeline.training.dense.builtin import AnyBlueprint
from pipeline.training.dense.engine import BlueprintEngine, TrainedDense
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.dense.model import KERAS_ACTIVATIONS, Architecture
from pipeline.training.engine import Engine
from pipeline.training.keras.setup import is_visiting, load_keras
from pipeline.training.spec import Choice, Footprint, Network, NetworkFacts, Replica


class DenseKind(NetworkKind):
    """A built-in's function gives a `Blueprint`."""

    takes_named_inputs = False

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        return stage.is_builtin(*NETWORKS)

    def start(self, stage: Stage, backend: str, choice: Choice | None = None) -> None:
        if choice and choice.engine != "native":
            load_keras(backend)

    def builder(self, context: StageContext, input_shape: tuple[int, ...]) -> Callable[[], Any]:
        def build() -> Any:
            from pipeline.training.keras.builtin import keras_model

            return keras_model(blueprint())

        blueprint = cache(context.builder(input_shape))
        return build

    def inspect(self, context: FitContext, built: AnyBlueprint, sample: Sample) -> StagePlan:
        if not built.is_dense and _stays_arrays(context):
            raise InputError(f"With --quantiles, its activation must be one of {', '.join(KERAS_ACTIVATIONS)}.")
        if not built.is_dense or built.input_shape != sample.x.shape[1:]:
            load_keras(context.settings.backend)
            return super().inspect(context, None, sample)
        sample.libraries |= {"keras", context.settings.backend}
        x, start = network_input(sample.x), built.draw_start()
        model = built.dense_model(context.settings.backend, encodes=not context.last)
        untrained = DenseNetwork(model.architecture, start.weights, _form(context))
        if not context.last:
            sample.x = FittedNetwork(context, untrained).transform(x)
        goal: Any = "reconstruction" if context.stage.name == "autoencoder" else context.schema.task
        footprint = Footprint(untrained.architecture.products, stacks=True, pads=True)
        return self.plan(context, NetworkFacts(goal, True, False), footprint, x)

    def engines(self, context: FitContext, network: Network) -> Iterator[Engine]:
        """Keras is loaded only if the first will not do. Its own native engine may then still take the network."""
        blueprint, backend = context.builder(network.input_shape), context.settings.backend
        if blueprint().is_dense and not why_no_core():
            yield BlueprintEngine(network, blueprint, backend, context.plan.device == "CPU", fitting_threads())
        load_keras(backend)
        yield from super().engines(context, network)

    def fitted(self, context: FitContext, network: Any, replica: Replica) -> FittedStage:
        """One that Keras trained keeps its Keras file, unless that could not hold it."""
        is_native = isinstance(network, TrainedDense)
        if not (is_native or _stays_arrays(context)):
            return super().fitted(context, network, replica)
        stage = TrainedStage(context, self.dense_network(context, network, replica), network.curve, replica)
        if not is_native:
            trained = super().fitted(context, network, replica)
            stage.engine, stage.library, stage.on_gpu = trained.engine, trained.library, trained.on_gpu
        return stage

    def dense_network(self, context: FitContext, network: Any, replica: Replica) -> DenseNetwork:
        if isinstance(network, TrainedDense):
            return DenseNetwork(network.architecture, network.weights, _form(context))
        model = context.builder(replica.train.x.shape[1:])().dense_model("tensorflow", encodes=not context.last)
        return DenseNetwork(model.architecture, network.weights, _form(context))

    def load(self, context: LoadContext, saved: SavedStage) -> FittedNetwork:
        about = saved.about
        if (key := ("dense", about["network"])) not in context.cache:
            context.cache[key] = Architecture.from_json(about["dense"])
        network = DenseNetwork(context.cache[key], weights_in(saved), about["form"])
        check_probe(network, saved)
        return FittedNetwork(context, network)

    def export(self, context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
        if "state_dict" in saved.about or _stays_arrays(context):
            return _as_state_dict(context, saved)
        assert context.backend  # exports run on a worker
        load_keras(context.backend)
        from pipeline.training.keras.serialization import to_bytes

        if not saved.architecture:  # a built-in that never was a Keras model
            if (key := ("file", saved.about["network"])) not in context.cache:
                context.cache[key] = to_bytes(self.builder(context, tuple(saved.about["input_shape"]))())
            saved = replace(saved, architecture=context.cache[key])
        return super().export(context, saved)


class TrainedStage(FittedNetwork):
    engine: str | None = "native"

    def __init__(self, context: FitContext, network: DenseNetwork, curve: Curve, replica: Replica) -> None:
        super().__init__(context, network)
        self.curve, self._replica, self.length = curve, replica, chosen_length(context, curve)

    def save(self) -> SavedStage:
        architecture = self.network.architecture
        name = digest(architecture.to_json(), self._replica.train.x.shape[1:])
        return self.saved_as(self.network, name, self._replica, architecture)


def _stays_arrays(context: StageContext) -> bool:
    """A Keras file would need our code, for the squashing or for the pinball loss."""
    return context.stage.is_builtin(*BAGGED) or (context.stage.is_builtin("mlp") and bool(context.schema.quantiles))


def fitting_threads() -> int:
    """A worker has one core, and the caller's own process all."""
    return own_threads() if is_visiting() else 1


def _as_state_dict(context: LoadContext, saved: SavedStage) -> tuple[dict[str, Any], bytes]:
    """Arrays that the script applies by itself. A PyTorch module's own class loads them too."""
    about = saved.about
    weights = Architecture.from_json(about["dense"]).with_kernels_transposed(weights_in(saved))
    names = about.get("state_dict") or map(str, range(len(weights)))
    entry = {"file": f"{context.index}.npz", "output": about["form"], "dense": about["dense"]}
    return entry, as_npz(dict(zip(names, weights, strict=True)))


def _form(context: StageContext) -> str:
    if not context.last:
        return "encoding"
    return "logits" if context.schema.classes else "values"


KIND = DenseKind()
