"""Epochs of a dense model on the core."""

import math
from collections.abc import Callable, Sequence
from ctypes import addressof
from dataclasses import dataclass
from itertools import islice

import numpy as np

from pipeline.results import Curve
from pipeline.spec.training import TrainingSettings
from pipeline.training.core.library import cores
from pipeline.training.dense import structures
from pipeline.training.dense.forward import as_codes
from pipeline.training.dense.model import MOST_PRODUCTS_IN_A_BATCH, DenseModel
from pipeline.training.dense.state import CoreState
from pipeline.training.engine import EarlyStopping
from pipeline.training.order import row_orders
from pipeline.training.spec import Goal, Replica, Rows

_PRODUCTS_IN_A_CALL = 1 << 28  # some hundredths of a second, after which Python sees to Ctrl-C


def is_faster_than_xla(model: DenseModel, batch_size: int) -> bool:
    """Engines round differently, so this must not depend on the workers or on other groups' rows."""
    return model.architecture.products * batch_size <= MOST_PRODUCTS_IN_A_BATCH


@dataclass(frozen=True)
class Steps:
    """What a library would do from one step to the next, beyond the model."""

    # For so many steps from this one: (steps, optimisers, 2), with the learning rate and the momentum.
    schedule: Callable[[int, int], np.ndarray] | None = None
    # For batches of these sizes: each dropout layer's factors, (rows, units). Without it, the core draws them.
    masks: Callable[[list[int]], list[np.ndarray]] | None = None
    normalises_weights: bool = False  # a batch's loss is divided by the sum of its rows' weights
    skips_last_row: bool = False  # of each epoch


class _CoreRows:
    """Rows as the core reads them. It trusts their shapes, so they are checked here."""

    def __init__(self, model: DenseModel, weights: Sequence[np.ndarray], rows: Rows, goal: Goal) -> None:
        layers, count = model.architecture.layers, len(rows.x)
        columns = sum(layers[head.layer].units for head in model.heads)
        x = np.ascontiguousarray(rows.x, np.float32).reshape(count, layers[0].units)
        for layer in (each for each in layers if each.kind == "embedding"):
            as_codes(x[:, model.architecture.columns_of(layer.source)], len(weights[layer.weights[0] or 0]))
        self._arrays: dict[str, np.ndarray] = {"x": x}
        if goal == "classification" and columns > 1:
            self._arrays["classes"] = np.ascontiguousarray(rows.y, np.int32).reshape(count)
        else:
            y = x if goal == "reconstruction" else rows.y
            self._arrays["y"] = np.empty((count, columns), np.float32)
            self._arrays["y"][:] = y.reshape(count, -1)  # the quantiles of one target share it
        if rows.weights is not None:
            self._arrays["weights"] = np.ascontiguousarray(rows.weights, np.float32).reshape(count)
        self.structure = structures.Table(y_columns=columns, **{k: v.ctypes.data for k, v in self._arrays.items()})
        self.order = np.arange(count, dtype=np.int64)  # in which the next pass takes the rows
        self.addresses = addressof(self.structure), self.order.ctypes.data


class Trainer:
    """One fit. `state` may be read and changed between epochs."""

    def __init__(
        self, model: DenseModel, weights: Sequence[np.ndarray], replica: Replica, goal: Goal, batch_size: int,
        steps: Steps | None = None,
    ) -> None:  # fmt: skip
        self._core, self._model, self._steps = cores().usable[0], model, steps or Steps()
        sides = [rows for rows in (replica.train, replica.validation) if rows is not None]
        self._tables = [_CoreRows(model, weights, rows, goal) for rows in sides]
        self._tables[0].structure.normalises = self._steps.normalises_weights
        self._orders = row_orders(replica.seed, len(replica.train.x))
        self._batch_size = batch_size = min(batch_size, max(len(rows.x) for rows in sides))
        work = batch_size * (model.architecture.products + 99) + sum(map(np.size, weights))
        self._rows_in_a_call = batch_size * max(1, _PRODUCTS_IN_A_CALL // work)
        self.state = CoreState(model, weights, batch_size, self._core.lanes)
        self._outputs: list[np.ndarray] = []

    def record_outputs(self) -> list[np.ndarray]:
        """Arrays that each epoch fills with the last layer's output, for the training and any validation rows."""
        units = self._model.architecture.layers[-1].units
        self._outputs = [np.zeros((len(table.order), units), np.float32) for table in self._tables]
        for table, outputs in zip(self._tables, self._outputs, strict=True):
            table.structure.outputs = outputs.ctypes.data
        return self._outputs

    def epoch(self) -> list[float]:
        """Train once on every row. Gives the loss, and then any validation loss."""
        train, *held = self._tables
        train.order[:] = next(self._orders)
        return [self._run(train, training=True), *[self._run(table, training=False) for table in held]]

    def fit(
        self, schedule: TrainingSettings, after_epoch: Callable[[float], None] = lambda _: None
    ) -> tuple[list[np.ndarray], Curve]:
        """`after_epoch` is given the watched loss."""
        history, stopping = [], EarlyStopping(schedule.patience, self.copy_weights)
        for losses in islice(iter(self.epoch, None), schedule.epochs):
            history.append(losses)
            if not math.isfinite(losses[0]) or stopping.stops_after(float(np.float32(losses[-1]))):
                break
            after_epoch(losses[-1])
        return stopping.best or self.copy_weights(), Curve(*np.array(history, np.float32).T.copy())

    def copy_weights(self) -> list[np.ndarray]:
        return [np.array(weight, order="C") for weight in self.state.weights]

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        for own, value in zip(self.state.weights, weights, strict=True):
            own[...] = value

    def _run(self, table: _CoreRows, *, training: bool) -> float:
        network, (rows, order), total = addressof(self.state.network), table.addresses, 0.0
        count = len(table.order) - (training and self._steps.skips_last_row)
        for start in range(0, count, self._rows_in_a_call):
            part = min(self._rows_in_a_call, count - start)
            if training:
                self._supply(part)
            total += self._core.run_batches(network, rows, order + start * table.order.itemsize, part, training)
        return total / count

    def _supply(self, rows: int) -> None:
        """Point the core at what its steps over so many rows need. It trusts their shapes."""
        state, (full, tail) = self.state, divmod(rows, self._batch_size)
        self._supplied: list[np.ndarray] = []
        if schedule := self._steps.schedule:
            shape = full + bool(tail), len(self._model.optimizers), 2
            self._supplied.append(np.ascontiguousarray(schedule(int(state.iterations), shape[0]), float).reshape(shape))
            state.network.schedule = self._supplied[-1].ctypes.data
        if masks := self._steps.masks:
            for layer, mask in zip(state.dropouts, masks([self._batch_size] * full + [tail] * bool(tail)), strict=True):
                self._supplied.append(np.ascontiguousarray(mask, np.float32).reshape(rows, layer.units))
                layer.masks = self._supplied[-1].ctypes.data
