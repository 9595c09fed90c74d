"""Stages that are Keras networks. `pipeline.training` does the work, and is imported once Keras is loaded."""

import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.base.hashing import digest
from pipeline.data.dataset import NamedInput
from pipeline.errors import InputError
from pipeline.models import user_code
from pipeline.models.chain import Stage
from pipeline.results import SavedStage
from pipeline.stages.base import FitContext, FitData, FittedStage, LoadContext, StageContext, StagePlan
from pipeline.stages.isolation import isolated
from pipeline.stages.neural import (
    AppliedNetwork,
    NeuralKind,
    check_probe,
    check_quantile_loss,
    check_scaled_target,
    chosen_length,
    explaining_the_width,
    input_scale_warnings,
    network_input,
    rebuilding,
    require_code,
    sized_for,
    succeeded,
    suit_scaling,
    target_scale_warnings,
)
from pipeline.stages.sample import Sample
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.engine import Engine
from pipeline.training.forms import probe_rows
from pipeline.training.keras.setup import load_keras
from pipeline.training.spec import Choice, End, Network, Replica


class NetworkKind(NeuralKind):
    takes_named_inputs = True

    def recognises(self, stage: Stage, built: Callable[[], Any]) -> bool:
        if stage.source in ("builtin", "object"):
            return False
        candidate = built()  # which may be what imports Keras
        if "keras" not in sys.modules:
            return False
        from pipeline.training.keras.build import is_network

        return is_network(candidate)

    def start(self, stage: Stage, backend: str, choice: Choice | None = None) -> None:
        load_keras(backend)

    def builder(self, context: StageContext, input_shape: tuple[int, ...]) -> Callable[[], Any]:
        """A function that makes the Keras model."""
        from pipeline.training.keras.build import unpack_built
        from pipeline.training.keras.inputs import give_inputs

        build, inputs = context.builder(input_shape), context.inputs

        def with_inputs() -> Any:
            give_inputs(unpack_built(built := build()).model, inputs)
            return built

        return with_inputs if inputs else build

    def named_inputs(self, context: StageContext, built: Any) -> tuple[NamedInput, ...]:
        from pipeline.training.keras.build import unpack_built
        from pipeline.training.keras.inputs import named_inputs

        return named_inputs(unpack_built(built).model)

    def inspect(self, context: FitContext, built: Any, sample: Sample) -> StagePlan:
        from pipeline.training.keras import serialization, validation
        from pipeline.training.keras.footprint import footprint_of
        from pipeline.training.keras.introspection import is_stock
        from pipeline.training.keras.outputs import losses_of

        schema, shape, encodes = context.schema, sample.x.shape[1:], not context.last
        build = self.builder(context, shape)
        with explaining_the_width(context, sample):
            facts = validation.examine(build, shape, schema.task, schema.n_outputs, encodes)
        if context.stage.is_builtin("autoencoder"):  # with as many features as targets, its shape would not tell
            facts = replace(facts, goal="reconstruction")
        untrained = serialization.untrained(build, shape, facts.goal, encodes)
        if facts.goal == "regression":
            validation.check_output_order(untrained.model, schema.targets)
        check_quantile_loss(context, facts, all(map(is_stock, losses_of(untrained.model))))
        suit_inputs(context, untrained.model, sample)
        if context.dataset.weights is not None and facts.trainable:
            validation.check_loss_takes_weights(untrained.model, shape)
        sample.warnings += validation.callback_warnings(built)
        sample.warnings += target_scale_warnings(context, sample, facts)
        x = network_input(sample.x)
        check_scaled_target(context, facts, partial(validation.is_bounded, untrained.model, x[:16]))
        if encodes:
            sample.x = FittedNetwork(context, untrained).transform(x)
        cost = footprint_of(self.network(context, shape, facts.goal), is_plain=context.settings.engine == "keras")
        return self.plan(context, facts, cost, x, digest(cost.signature, untrained.model.get_weights()))

    def engines(self, context: FitContext, network: Network) -> Iterable[Engine]:
        from pipeline.training.keras.engines.catalogue import keras_engines

        return keras_engines(network)

    def fitted(self, context: FitContext, network: Any, replica: Replica) -> FittedStage:
        return _Trained(context, network, replica)

    def start_fit(self, context: FitContext, data: FitData) -> Replica:
        from pipeline.training.keras.engines.xla import with_start

        assert context.plan.choice
        replica = self.replica(context, data)
        return with_start(self.network(sized_for(context, replica), data.x.shape[1:]), context.plan.choice, replica)

    def train_started(self, context: FitContext, started: Sequence[Replica]) -> list[End | Exception]:
        from pipeline.training.keras.engines.xla import end_of

        return [end_of(network) if succeeded(network) else network for network in self.train(context, started)]

    def finish_fit(self, context: FitContext, data: FitData, trained: End) -> FittedStage:
        from pipeline.training.keras.engines.xla import restored

        assert context.plan.choice
        replica = self.replica(context, data)
        sized = sized_for(context, replica)
        network = restored(self.network(sized, data.x.shape[1:]), context.plan.choice, replica.seed, trained)
        return self.fitted(sized, network, replica)

    def load(self, context: LoadContext, saved: SavedStage) -> "FittedNetwork":
        return FittedNetwork(context, self._open(context, saved))

    def _open(self, context: LoadContext, saved: SavedStage) -> Any:
        """Each architecture is loaded once, however many groups share it."""
        from pipeline.training.keras import serialization
        from pipeline.training.keras.inputs import give_inputs

        about, code = saved.about, context.stage.code
        if (key := (about["network"], about["form"], code and code.digest, context.inputs)) not in context.cache:
            names = context.users_names() if saved.needs_code or not saved.architecture else {}
            if saved.architecture:
                model = give_inputs(serialization.from_bytes(saved.architecture, names), context.inputs)
            else:
                shape = tuple(about["input_shape"])
                model = serialization.rebuild(self.builder(context, shape), shape, about["seed"])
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
            entry["rebuild"] = rebuilding(context, saved)
        return entry, network.standalone()


class FittedNetwork(AppliedNetwork):
    def __init__(self, context: StageContext, network: Any) -> None:
        super().__init__(context, network)
        self.library = "native"
        if not isinstance(getattr(network, "dense", None) or network, DenseNetwork):
            from pipeline.training.keras.backends import NAME, backend

            self.library, self.on_gpu = NAME, isinstance(context, FitContext) and backend.observed_device() == "GPU"

    def save(self) -> SavedStage:
        """As the file that the user gave."""
        stage = self.context.stage
        return SavedStage({"network": stage.fingerprint, "form": self.network.form}, architecture=stage.payload)


class _Trained(FittedNetwork):
    def __init__(self, context: FitContext, network: Any, replica: Replica) -> None:
        super().__init__(context, network)
        self.curve, self._replica = network.curve, replica
        self.length = chosen_length(context, network.curve)
        self.engine = context.plan.choice.engine if context.plan.choice else None

    def save(self) -> SavedStage:
        from pipeline.training.keras import serialization

        stage, network, x = self.context.stage, self.network, self._replica.train.x
        probe = probe_rows(x.shape[1:], x.dtype.name)
        with isolated(replace(stage, source="file")):  # for a function, the copy of its source that a store would run
            saved = serialization.architecture(network, probe, vars(user_code.load(stage.code)) if stage.code else {})
        if saved.needs_code and not stage.code and stage.in_process:
            saved = replace(saved, file=b"")  # its function rebuilds it
        if saved.needs_code:
            require_code(stage)
        own = self.saved_as(network, network.signature, self._replica, saved.dense, repeatable=saved.repeatable)
        return replace(own, needs_code=saved.needs_code, architecture=saved.file)


def weights_in(saved: SavedStage) -> list[np.ndarray]:
    return [saved.arrays[f"weights/{place}"] for place in range(saved.about["weights"])]


def suit_inputs(context: FitContext, model: Any, sample: Sample, *, learns: bool = True) -> None:
    """Settle which columns the network gets standardised, and check its codes."""
    from pipeline.training.keras.listening import check_codes, looked_up, needs_of, starts_with_weights

    settings, first = context.settings, context.index == 0
    sample.libraries |= {"keras", settings.backend}
    if context.stage.source == "builtin":
        return
    suit_scaling(context, sample, partial(needs_of, model, learns=learns))
    if starts_with_weights(model) and type(model.layers[0]).__name__ == "Dense":
        sample.warnings += input_scale_warnings(context, sample)
    coded = sample.coded_columns() if first else {}
    if coded and (places := looked_up(model, sample.x, list(coded))):
        name = coded[places[0]].name
        raise InputError(
            f"An integer Input gets the codes 1, 2, 3, ..., but the network looks up or scales the values of {name!r}. "
            f"Remove that layer, or give --raw {name}."
        )
    sample.warnings += check_codes(model, lambda: network_input(sample.extreme_rows() if first else sample.x))


KIND = NetworkKind()
