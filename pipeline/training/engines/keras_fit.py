"""The `keras` engine: one plain `model.fit`, which defines what the other engines must compute."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from pipeline.results import Curve
from pipeline.training.backends import NAME, backend
from pipeline.training.build import Built, build_model
from pipeline.training.inference import TrainedNetwork
from pipeline.training.order import row_orders
from pipeline.training.outputs import columns_for, output_form, outputs_of
from pipeline.training.signature import signature
from pipeline.training.spec import Choice, Network, Replica


def fit_plainly(network: Network, choice: Choice, replica: Replica) -> TrainedNetwork:
    # On TensorFlow a layer may draw from the global generators while it trains; JAX refuses that.
    built = build_model(network, replica.seed, quick=choice.quick_seeds and NAME == "jax")
    model, schedule = built.model, network.schedule
    digest, form = signature(model), output_form(model, network.goal, network.encodes)
    if not model.trainable_weights:
        return TrainedNetwork(model.get_weights(), Curve(np.empty(0, np.float32)), digest, form, model, network.owner)
    outputs = outputs_of(model, network.input_shape)
    train = columns_for(network, model, outputs, replica.train)
    batches, reorder = backend.ordered_batches(train.batch(), schedule.batch_size)
    validation = None
    if replica.validation is not None:
        held = columns_for(network, model, outputs, replica.validation)
        validation, _ = backend.ordered_batches(held.batch(), schedule.batch_size)
    shuffle = _Shuffle(row_orders(replica.seed, len(train.x)), reorder)
    history = model.fit(
        batches,
        epochs=schedule.epochs,
        validation_data=validation,
        callbacks=[shuffle, *callbacks_for(network, built, replica)],
        shuffle=False,
        verbose=0,
    )
    model.train_function = model.test_function = model.history = None  # the traces, which dwarf the model
    return TrainedNetwork(model.get_weights(), curve_of(history.history), digest, form, model, network.owner)


def callbacks_for(network: Network, built: Built, replica: Replica) -> list[keras.callbacks.Callback]:
    """The user's callbacks, then the one that `patience` stands for."""
    if (patience := network.schedule.patience) is None:
        return built.callbacks
    monitor = "loss" if replica.validation is None else "val_loss"
    stopping = keras.callbacks.EarlyStopping(monitor, patience=patience, mode="min", restore_best_weights=True)
    return [*built.callbacks, stopping]


def curve_of(history: Mapping[str, list[float]]) -> Curve:
    validation = np.asarray(history["val_loss"], np.float32) if "val_loss" in history else None
    return Curve(np.asarray(history.get("loss", []), np.float32), validation)


class _Shuffle(keras.callbacks.Callback):
    def __init__(self, orders: Iterator[np.ndarray], reorder: Callable[[np.ndarray], Any]) -> None:
        super().__init__()
        self._orders = orders
        self._reorder = reorder

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._reorder(next(self._orders))
