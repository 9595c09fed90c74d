"""The `native` engine: a fit's own Keras build, or a replay of it, is read as a dense model and trained by the core."""

from functools import cache, lru_cache

import keras
import numpy as np

from pipeline.base.hashing import digest
from pipeline.training.core.library import why_no_core
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.dense.graph import require
from pipeline.training.dense.trainer import Steps, Trainer
from pipeline.training.forms import agree
from pipeline.training.keras.backends import backend
from pipeline.training.keras.build import Built, build_model
from pipeline.training.keras.dense_layers import DenseLayers
from pipeline.training.keras.dense_training import dense_model
from pipeline.training.keras.engines.equivalence import first_difference
from pipeline.training.keras.engines.native_callbacks import NativeCallbacks, require_callbacks
from pipeline.training.keras.engines.replay import origin_of
from pipeline.training.keras.inference import ForwardPass, TrainedNetwork
from pipeline.training.keras.introspection import State, build_optimizer, read_state, variables_of
from pipeline.training.keras.outputs import columns_for, output_form, outputs_of
from pipeline.training.keras.schedules import Rates, schedule_of
from pipeline.training.rounding import CHECKED_EPOCHS
from pipeline.training.spec import Choice, Goal, Network, Replica

# Our name for each of Keras's slots, by the end of its name.
_SLOTS = {"momentum": "momentum", "velocity": "velocity", "velocity_hat": "extra", "average_gradient": "extra"}
_CHECKED_BATCH = 24


def fit_natively(network: Network, choice: Choice, replica: Replica) -> TrainedNetwork:
    require(not why_no_core(), "a worker without the core")
    built, state, is_replayed, _ = origin_of(network, choice, replica.seed)
    about = built.model, network.input_shape, network.goal, network.encodes
    native, schedule = _shared(*about) if is_replayed else NativeModel(*about), network.schedule
    if built.callbacks:
        native.require_callbacks(built)
        callbacks = NativeCallbacks(network, built, replica)
        if callbacks.may_change_the_model:  # `fit` traces it as their first calls leave it
            native = NativeModel(*about)
        state = read_state(variables_of(built.model))
        weights, curve = callbacks.train(*native.trainer(state, replica, schedule.batch_size))
        if callbacks.may_change_the_model:  # and `predict` as they leave it in the end
            native = NativeModel(*about)
    else:
        weights, curve = native.trainer(state, replica, schedule.batch_size)[0].fit(schedule)

    @cache
    def own_model() -> keras.Model:
        return build_model(network, replica.seed, quick=True).model if is_replayed else built.model

    dense = DenseNetwork(native.dense.architecture, weights, native.form)
    return TrainedNetwork(weights, curve, native.signature, native.form, own_model, network.owner, dense)


class NativeModel:
    """A Keras model as the core sees it. Raises `NotDense` for one that the core would not train as Keras does."""

    def __init__(self, model: keras.Model, input_shape: tuple[int, ...], goal: Goal, encodes: bool) -> None:
        self._model, self._goal, self.form = model, goal, output_form(model, goal, encodes)
        self._layers = DenseLayers(model, input_shape, self.form)
        self.dense = dense_model(model, self._layers, goal)
        self.signature = digest(self.dense.architecture.to_json())
        schedule = schedule_of(model.optimizer)
        self._steps = Steps(schedule and Rates(schedule, self.dense.optimizers[0].momentum))

    def require_callbacks(self, built: Built) -> None:
        if built.callbacks:
            require_callbacks(built, self.dense.architecture)

    def find_difference(self, network: Network, replica: Replica) -> str:
        """What the core computes differently from Keras; empty if nothing. This uses up the model."""
        model = self._model
        size = min(_CHECKED_BATCH, network.schedule.batch_size)
        train, held = replica.train, replica.validation
        few = Replica(
            replica.seed,
            train.take(np.arange(2 * size) % len(train.x)),
            held and held.take(np.arange(size) % len(held.x)),
        )
        weights, x = model.get_weights(), few.train.x
        found = DenseNetwork(self.dense.architecture, weights, self.form).apply(x)
        if not agree(found, ForwardPass(model, self.form).apply_eagerly(weights, x), 1e-3):
            return "its output"

        def run(start: State) -> State:
            trainer, views = self.trainer(start, few, size)
            losses = np.array([trainer.epoch() for _ in range(CHECKED_EPOCHS)])
            return [losses.T.ravel(), *(view.astype(like.dtype) for like, view in zip(start, views, strict=True))]

        with backend.creating_variables():
            build_optimizer(model)
        outputs = outputs_of(model, network.input_shape)
        tables = [columns_for(network, model, outputs, rows) for rows in (few.train, few.validation) if rows]
        start = read_state(variables_of(model))
        return first_difference(model, start, lambda starts: list(map(run, starts)), tables, [size, size], few.seed)

    def trainer(self, start: State, replica: Replica, batch_size: int) -> tuple[Trainer, State]:
        """A trainer, and for each of the model's variables the array in which the trainer has it."""
        model, optimizer = self._model, self._model.optimizer
        shapes = [np.zeros(weight.shape, weight.dtype) for weight in model.weights]
        trainer = Trainer(self.dense, shapes, replica, self._goal, batch_size, self._steps)
        state = trainer.state
        pairs = [*zip(model.weights, state.weights, strict=True), *zip(self._layers.seeds, state.seeds, strict=True)]
        pairs.append((optimizer.iterations, state.iterations))
        if not self._steps.schedule:
            pairs.append((optimizer.learning_rate, state.learning_rate))
        for theirs, ours in _SLOTS.items():
            slots = [variable for variable in optimizer.variables if variable.name.endswith(f"_{theirs}")]
            pairs += zip(slots, (state.slots[place, ours] for place in self.dense.trainable), strict=False)
        views = {id(variable): view for variable, view in pairs}
        require(all(id(variable) in views for variable in variables_of(model)), "variables outside its layers")
        own = [views[id(variable)] for variable in variables_of(model)]
        for view, value in zip(own, start, strict=False):  # slots that Keras has yet to make are zero
            view[...] = value
        return trainer, own


_shared = lru_cache(maxsize=8)(NativeModel)
