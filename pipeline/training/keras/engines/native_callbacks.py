"""A fit's callbacks between epochs of the core, with the metrics that they may read."""

from itertools import count
from typing import Any, NamedTuple

import keras
import numpy as np

from pipeline.results import Curve
from pipeline.training.dense.graph import require
from pipeline.training.dense.model import Architecture
from pipeline.training.dense.trainer import Trainer
from pipeline.training.keras.backends import backend
from pipeline.training.keras.build import Built
from pipeline.training.keras.dense_training import compile_settings
from pipeline.training.keras.engines.callbacks import EpochCallbacks
from pipeline.training.keras.engines.eligibility import why_not_compiled
from pipeline.training.keras.introspection import State, is_custom, is_stock, read_state, variables_of, write_state
from pipeline.training.keras.outputs import ModelRows, columns_for, outputs_of, row_shapes
from pipeline.training.keras.reach import keras_objects_in
from pipeline.training.keras.schedules import schedule_of
from pipeline.training.spec import Network, Replica

# These read nothing but their monitor, and change nothing but the weights and the learning rate.
_SIMPLE = tuple(
    getattr(keras.callbacks, name)
    for name in ("EarlyStopping", "ReduceLROnPlateau", "LearningRateScheduler", "TerminateOnNaN")
)


class _Side(NamedTuple):
    prefix: str  # of its metrics' names
    rows: ModelRows
    outputs: Any  # as the last epoch left them


def require_callbacks(built: Built, architecture: Architecture) -> None:
    """Raises `NotDense` unless the core can show them all that they may look at."""
    require(not why_not_compiled(built), "a callback that acts within an epoch")
    has_one_output = architecture.outputs == (len(architecture.layers) - 1,)
    if _watched_sides(built):  # Keras's own metrics are the same over a whole epoch as batch by batch
        require(has_one_output and not is_custom(_metrics_of(built.model)), "a callback that may watch such a metric")
    if not _are_simple(built):
        require(has_one_output, "several outputs and a callback that may read their losses")
        schedule = schedule_of(built.model.optimizer)
        require(schedule is None or is_stock(schedule), "a callback that may change its own kind of schedule")


class NativeCallbacks:
    def __init__(self, network: Network, built: Built, replica: Replica) -> None:
        self._network, self._built, self._model, self._replica = network, built, built.model, replica
        self._callbacks = EpochCallbacks(network, built, replica)
        self.may_change_the_model = not _are_simple(built)
        if self.may_change_the_model:
            self._callbacks.create_variables()
        self._callbacks.begin()

    def train(self, trainer: Trainer, views: State) -> tuple[list[np.ndarray], Curve]:
        """`views` are the trainer's arrays, for each of the model's variables."""
        model, sides = self._model, self._sides(trainer)
        pairs = list(zip(variables_of(model), views, strict=True))
        if not self.may_change_the_model:  # copying every variable would take longer than an epoch
            pairs = [(variable, view) for variable, view in pairs if not view.ndim]
            vars(model).update(get_weights=trainer.copy_weights, set_weights=trainer.set_weights)
        variables = [variable for variable, _ in pairs]
        for epoch in count():
            losses = np.array(trainer.epoch(), np.float32).tolist()
            logs = {name: value for side in sides for name, value in self._metrics(side).items()}
            logs |= zip(("loss", "val_loss"), losses, strict=False)
            write_state(variables, [view.astype(variable.dtype, order="C") for variable, view in pairs])
            is_over = self._callbacks.end_epoch(epoch, logs)
            for (_, view), value in zip(pairs, read_state(variables), strict=True):
                view[...] = value
            if is_over:
                break
        for name in ("get_weights", "set_weights"):
            vars(model).pop(name, None)
        return trainer.copy_weights(), self._callbacks.curve

    def _sides(self, trainer: Trainer) -> list[_Side]:
        network, model, sides = self._network, self._model, []
        if watched := _watched_sides(self._built):
            outputs, tables = outputs_of(model, network.input_shape), (self._replica.train, self._replica.validation)
            for prefix, rows, recorded in zip(("", "val_"), tables, trainer.record_outputs(), strict=False):
                if rows and prefix in watched:
                    shaped = keras.tree.pack_sequence_as(outputs, [recorded.reshape(-1, *row_shapes(outputs)[0])])
                    sides.append(_Side(prefix, backend.place(columns_for(network, model, outputs, rows)), shaped))
        return sides

    def _metrics(self, side: _Side) -> dict[str, float]:
        x, y, weights = side.rows
        self._model.reset_metrics()
        found = self._model.compute_metrics(x, y, backend.place(side.outputs), weights)
        return {side.prefix + name: keras.ops.convert_to_numpy(value).tolist() for name, value in found.items()}


def _are_simple(built: Built) -> bool:
    """A scheduler's function may reach the model."""
    return all(type(each) in _SIMPLE and not _reaches_keras(each) for each in built.callbacks)


def _reaches_keras(callback: Any) -> bool:
    return hasattr(callback, "schedule") and bool(
        keras_objects_in(callback.schedule, (keras.Variable, keras.Optimizer))
    )


def _metrics_of(model: keras.Model) -> list[Any]:
    return [compile_settings(model).get(name) for name in ("metrics", "weighted_metrics")]


def _watched_sides(built: Built) -> set[str]:
    """The prefixes of the metrics that a callback may read."""
    watched = {getattr(each, "monitor", "loss") for each in built.callbacks} - {"loss", "val_loss"}
    if not _are_simple(built) and any(_metrics_of(built.model)):
        return {"", "val_"}
    return {"val_" if name.startswith("val_") else "" for name in watched}
