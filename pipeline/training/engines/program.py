"""A compiled training program for one architecture, kept for every fit that has the same signature."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import keras
import numpy as np
from cachetools import LRUCache

from pipeline.results import Curve
from pipeline.training.backends import backend
from pipeline.training.build import Built, build_model
from pipeline.training.engines.dropout import hashed_calls
from pipeline.training.engines.eligibility import ELEMENTWISE_OPTIMIZERS, best_mode
from pipeline.training.engines.loop import Logs, Loop, Pass, Progress
from pipeline.training.introspection import (
    State,
    build_optimizer,
    calling,
    layers_of,
    read_state,
    variables_of,
    weight_positions,
)
from pipeline.training.outputs import ModelRows, columns_for, output_form, outputs_of
from pipeline.training.signature import signature
from pipeline.training.spec import Choice, Mode, Network, Replica

_FEWEST_ROWS = 1024
_ORDER_SIZE = 1 << 17  # row numbers sent in one call, for one replica

_programs: LRUCache[tuple[Any, ...], "Program"] = LRUCache(8)


class Layout(NamedTuple):
    """The sizes that a compilation is tied to: for the training rows, then for any validation rows."""

    capacities: tuple[int, ...]
    passes: tuple[Pass, ...]


@dataclass
class ReplicaArrays:
    """One replica, as arrays."""

    state: State
    tables: list[ModelRows]
    orders: Iterator[np.ndarray]


class ReplicaResult(NamedTuple):
    state: State
    best_weights: list[np.ndarray]  # empty without patience
    curve: Curve


class Program:
    """Trains any state of one architecture. Its template model only lends its code to the trace."""

    def __init__(self, network: Network, template: Built, replica: Replica, choice: Choice) -> None:
        model = self._model = template.model
        self._network = network
        self.proven = {network.owner}  # the owners whose steps it is known to compute
        self._outputs = outputs_of(model, network.input_shape)
        allowed = best_mode(template, self._outputs, choice.engine == "stacked")
        self.mode = Mode(
            fused=choice.mode.fused,
            pads_training=choice.mode.pads_training and allowed.pads_training,
            pads_validation=choice.mode.pads_validation and allowed.pads_validation,
        )
        self.form = output_form(model, network.goal, network.encodes)
        backend.build_metrics(model, head(self.tables(replica)[0], 2))
        build_optimizer(model)
        self.weights_at = weight_positions(model)
        self._blank = read_state(variables_of(model))
        self._noise = hashed_calls(layers_of(model)) if self.mode.fused else {}
        self._steps: LRUCache[int | None, Any] = LRUCache(4)
        self._loops: LRUCache[tuple[Any, ...], Loop] = LRUCache(64)

    def tables(self, replica: Replica) -> list[ModelRows]:
        sides = [rows for rows in (replica.train, replica.validation) if rows is not None]
        return [columns_for(self._network, self._model, self._outputs, rows) for rows in sides]

    def starting_state(self, model: keras.Model) -> State:
        """Building an optimiser is slow, so the template's empty slots serve where they are known to be constants."""
        if type(model.optimizer) not in ELEMENTWISE_OPTIMIZERS:
            with backend.creating_variables():
                build_optimizer(model)
        state = read_state(variables_of(model))
        return state + self._blank[len(state) :]

    def layout(self, tables: Sequence[ModelRows]) -> Layout:
        capacities, passes = [], []
        for table, pads in zip(tables, (self.mode.pads_training, self.mode.pads_validation), strict=False):
            rows = len(table.x)
            capacities.append(max(_FEWEST_ROWS, 1 << (rows - 1).bit_length()))
            size = min(self._network.schedule.batch_size, capacities[-1])
            passes.append(Pass(size, None if pads else (rows - 1) % size + 1))
        return Layout(tuple(capacities), tuple(passes))

    def train(
        self, jobs: Sequence[ReplicaArrays], layout: Layout, width: int | None, epochs: int
    ) -> list[ReplicaResult]:
        """Run the jobs to their end. `width` is the size of the stack; None runs one job by itself."""
        loop = self._loop(layout, width)
        counts, tables = _pack_tables(jobs, layout, width)
        state = _pack([job.state for job in jobs], width)
        progress = _pack([self._no_progress(job.state) for job in jobs], width)
        chunk = max(1, _ORDER_SIZE // layout.capacities[0])
        curves = []
        for done in range(0, epochs, chunk):
            count = min(chunk, epochs - done)
            # A GPU is still busy with the last chunk while this one is shuffled.
            orders = _pack([_next_orders(job, count, (chunk, layout.capacities[0])) for job in jobs], width)
            if done and not np.any(backend.fetch(progress.going)):
                break
            with calling(self._noise):
                limit = _pack([np.int32(count)], width)
                state, progress, curve = loop.many_epochs(counts, tables, state, progress, orders, limit)
            curves.append(curve)
        state, progress, curves = backend.fetch((state, progress, curves))
        ends = _unpack((state, progress, np.concatenate(curves, axis=-2)), len(jobs), width)
        return [_outcome(state, progress, curve, len(tables) > 1) for state, progress, curve in ends]

    def epochs(self, jobs: Sequence[ReplicaArrays], layout: Layout, width: int | None) -> Iterator[list[Logs]]:
        """Run one epoch at a time. Between epochs each job's `state` is current, and may be replaced."""
        loop = self._loop(layout, width)
        counts, tables = _pack_tables(jobs, layout, width)
        while True:
            order = _pack([_next_orders(job, 1, (1, layout.capacities[0]))[0] for job in jobs], width)
            with calling(self._noise):
                result = loop.one_epoch(counts, tables, _pack([job.state for job in jobs], width), order)
            ends = _unpack(backend.fetch(result), len(jobs), width)
            for job, (state, _) in zip(jobs, ends, strict=True):
                job.state = state
            yield [logs for _, logs in ends]

    def _loop(self, layout: Layout, width: int | None) -> Loop:
        if width not in self._steps:
            self._steps[width] = backend.steps_for(self._model, self.mode.fused, width)
        if (key := (layout, width)) not in self._loops:
            self._loops[key] = Loop(self._steps[width], layout.passes, self._network.schedule.patience, self.weights_at)
        return self._loops[key]

    def _no_progress(self, state: State) -> Progress:
        best = [] if self._network.schedule.patience is None else [state[place] for place in self.weights_at]
        return Progress(np.int32(0), np.True_, np.int32(0), np.float32(np.inf), best)


def program_for(network: Network, choice: Choice, replica: Replica, built: Built, digest: str) -> Program:
    """The program for `built`, the model of `replica`, whose signature is `digest`."""
    schedule = network.schedule
    task = network.input_shape, network.goal, network.n_outputs, network.encodes, schedule.batch_size, schedule.patience
    key = digest, task, choice.engine, choice.mode, bool(built.callbacks)
    if key not in _programs:
        twin = build_model(network, replica.seed, quick=choice.quick_seeds)
        if signature(twin.model) != digest:  # nothing can reproduce this model, so it is its own template
            return Program(network, built, replica, choice)
        _programs[key] = Program(network, twin, replica, choice)
    return _programs[key]


def forget_program(program: Program) -> None:
    for key in [key for key, each in _programs.items() if each is program]:
        del _programs[key]


def forget_programs() -> None:
    _programs.clear()


def head(table: ModelRows, rows: int) -> ModelRows:
    return select(table, slice(rows))


def select(table: ModelRows, rows: Any) -> ModelRows:
    return _map(lambda column: column[rows], table)


def _map(function: Any, *structures: Any) -> Any:
    return keras.tree.map_structure(lambda *leaves: None if leaves[0] is None else function(*leaves), *structures)


def _pack(parts: Sequence[Any], width: int | None) -> Any:
    """One replica's arrays as they are, or several on a leading axis, filled up with copies of the first."""
    if width is None:
        return parts[0]
    return _map(lambda *leaves: np.stack(leaves), *parts, *[parts[0]] * (width - len(parts)))


def _unpack(packed: Any, count: int, width: int | None) -> list[Any]:
    if width is None:
        return [packed]
    return [_map(lambda leaf, place=place: np.array(leaf[place]), packed) for place in range(count)]


def _pack_tables(jobs: Sequence[ReplicaArrays], layout: Layout, width: int | None) -> tuple[Any, Any]:
    def enlarge(table: ModelRows, capacity: int) -> ModelRows:
        def pad(column: np.ndarray) -> np.ndarray:
            padded = np.zeros((capacity, *column.shape[1:]), column.dtype)
            padded[: len(column)] = column
            return padded

        return _map(pad, table)

    counts = _pack([[np.int32(len(table.x)) for table in job.tables] for job in jobs], width)
    tables = _pack([list(map(enlarge, job.tables, layout.capacities)) for job in jobs], width)
    return counts, backend.place(tables)


def _next_orders(job: ReplicaArrays, epochs: int, shape: tuple[int, int]) -> np.ndarray:
    orders = np.zeros(shape, np.int32)
    for epoch, order in enumerate(islice(job.orders, epochs)):
        orders[epoch, : len(order)] = order
    return orders


def _outcome(state: State, progress: Progress, curve: np.ndarray, validated: bool) -> ReplicaResult:
    loss, validation_loss = curve[: int(progress.epochs)].T.copy()
    return ReplicaResult(state, progress.best_weights, Curve(loss, validation_loss if validated else None))
