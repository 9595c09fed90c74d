"""The `compiled` and `stacked` engines: each replica starts as its own build does, and is trained by a shared program.

The build may be another worker's: `with_start` makes it there, and `restored` turns the `End` into a network again.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from typing import Any

import keras
import numpy as np

from pipeline.base.messages import Caution
from pipeline.errors import RunError, gist, is_out_of_memory
from pipeline.results import Curve
from pipeline.training.keras.backends import NAME, backend
from pipeline.training.keras.build import Built, build_for_xla
from pipeline.training.keras.engines.callbacks import EpochCallbacks
from pipeline.training.keras.engines.equivalence import find_difference
from pipeline.training.keras.engines.packing import NARROWEST_STACK, ReplicaArrays, stack_width
from pipeline.training.keras.engines.program import (
    Program,
    forget_program,
    freeing_if_full,
    own_state,
    program_for,
    proven_program,
)
from pipeline.training.keras.engines.replay import Origin, origin_of
from pipeline.training.keras.inference import TrainedNetwork
from pipeline.training.keras.introspection import State, read_state, variables_of, write_state
from pipeline.training.keras.signature import signature
from pipeline.training.order import RowOrders
from pipeline.training.spec import Choice, End, Network, Replica, Start

ORDERS_AHEAD = 1 << 20  # row numbers in a `Start`. The worker that trains draws any others, on a thread

Outcome = TrainedNetwork | Exception


def with_start(network: Network, choice: Choice, replica: Replica) -> Replica:
    origin, rows = origin_of(network, choice, replica.seed), len(replica.train.x)
    orders = RowOrders.draw(replica.seed, rows, min(network.schedule.epochs, ORDERS_AHEAD // rows))
    return replace(replica, start=_start_from(origin, orders))


def _start_from(origin: Origin, orders: RowOrders) -> Start:
    model = origin.built.model
    if not origin.is_replayed:
        return Start(signature(model), own_state(model), orders)
    return Start(origin.signature, origin.state + _slots_of(model, len(origin.state)), orders)


@lru_cache(maxsize=4)
def _slots_of(model: keras.Model, first: int) -> State:
    return own_state(model)[first:]


def end_of(trained: TrainedNetwork) -> End:
    on_gpu = backend.observed_device() == "GPU"
    return End(trained.weights, trained.curve, trained.signature, trained.form, NAME, on_gpu)


def restored(network: Network, choice: Choice, seed: int, end: End) -> TrainedNetwork:
    model = _built_when_needed(network, choice, seed, end.signature)
    return TrainedNetwork(end.weights, end.curve, end.signature, end.form, model, network.owner)


def fit_with_xla(network: Network, choice: Choice, replicas: Sequence[Replica]) -> list[Outcome]:
    """Fit the replicas, as many at once as the choice is wide."""
    results: dict[int, Outcome] = {}
    while pending := [place for place in range(len(replicas)) if place not in results][: choice.width]:
        alike: defaultdict[Any, dict[int, _Fit]] = defaultdict(dict)
        for place in pending:
            try:
                fit = _Fit(network, choice, replicas[place])
                alike[fit.stack_key()][place] = fit
            except Exception as error:
                results[place] = error
        for fits in alike.values():
            outcomes, narrower = _fit_alike(choice, fits)
            results |= outcomes
            choice = replace(choice, width=narrower or choice.width)
    return [results[place] for place in range(len(replicas))]


def _fit_alike(choice: Choice, fits: dict[int, "_Fit"]) -> tuple[dict[int, Outcome], int | None]:
    """Stack after stack, until one fails. Gives the outcomes, and the width at which to try the other fits afresh."""
    results: dict[int, Outcome] = {}
    places, first = list(fits), next(iter(fits.values()))
    program, key = first.program, (first.network.owner, first.layout)
    choice = replace(choice, width=min(choice.width, program.widest.get(key, choice.width)))
    for start in range(0, len(places), choice.width):
        stack = places[start : start + choice.width]
        width = stack_width(choice, len(stack))
        train = partial(_train, [fits[place] for place in stack], width)
        try:
            results.update(zip(stack, freeing_if_full(program, train), strict=True))
        except Exception as error:
            if width and width > 1 and is_out_of_memory(error):
                program.widest[key] = width // 2
                return results, width // 2
            if width and width > NARROWEST_STACK:  # one more try, at the width that was checked
                warnings.warn(
                    Caution("stack-narrowed", f"a stack of {width} failed ({gist(error)}), so narrow ones are tried"),
                    stacklevel=1,
                )
                return results, NARROWEST_STACK
            return results | dict.fromkeys(places[start:], error), None
    return results, None


class _Fit:
    """One replica's arrays and callbacks, and the program that will train it."""

    def __init__(self, network: Network, choice: Choice, replica: Replica) -> None:
        self.network, start, built = network, replica.start, None
        self.callbacks: EpochCallbacks | None = None
        if not start and (origin := origin_of(network, choice, replica.seed)).is_replayed:
            start = _start_from(origin, RowOrders.draw(replica.seed, len(replica.train.x)))
        elif not start:
            built = origin.built
        if start and (program := proven_program(network, choice, start.signature)):
            self.program, self._signature, state = program, start.signature, start.state
            self._model = _built_when_needed(network, choice, replica.seed, start.signature)
        else:
            self._adopt(built or build_for_xla(network, replica.seed, quick=choice.quick_seeds), choice, replica)
            state = own_state(self._model())
        tables = self.program.tables(replica)
        orders = start.orders if start else RowOrders.draw(replica.seed, len(replica.train.x))
        self.job = ReplicaArrays(self.program.completed(state), tables, orders)
        self.layout = self.program.layout(tables, choice.most_rows)

    def _adopt(self, built: Built, choice: Choice, replica: Replica) -> None:
        network = self.network
        self._model = lambda: built.model
        self._signature = traced = signature(built.model)
        if built.callbacks:
            self.callbacks = EpochCallbacks(network, built, replica)
            self.callbacks.create_variables()
            before = signature(built.model)
            self.callbacks.begin()
            if (after := signature(built.model)) != before:  # a callback has changed the model's code
                traced = after
        self.program = program_for(network, choice, replica, built, traced)
        if not _serves(self.program, network, choice, replica):
            forget_program(self.program)
            self.program = program_for(network, choice, replica, built, traced)

    def stack_key(self) -> tuple[Any, ...]:
        """Equal for fits that can share a stack."""
        kinds = tuple(None if column is None else column.dtype for column in keras.tree.flatten(self.job.tables))
        if NAME == "jax":
            return self.program, self.layout, kinds
        # On TensorFlow one optimiser serves the stack, with one step count and one learning rate.
        counts = [table.n_rows for table in self.job.tables]
        steps = tuple(-(-rows // sizes.batch_size) for rows, sizes in zip(counts, self.layout.passes, strict=True))
        scalars = tuple(value.item() for value in self.job.state[self.program.optimizer_at :] if not value.ndim)
        return self.program, self.layout, kinds, steps, scalars

    def trained(self, weights: list[np.ndarray], curve: Curve) -> TrainedNetwork:
        weights = [np.array(weight) for weight in weights]
        return TrainedNetwork(weights, curve, self._signature, self.program.form, self._model, self.network.owner)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> Outcome | None:
        """Show the callbacks this epoch, and take what they change. Gives the outcome once the fit is over."""
        assert self.callbacks
        model = self._model()
        write_state(variables := variables_of(model), self.job.state)
        try:
            if self.callbacks.end_epoch(epoch, logs):
                return self.trained(model.get_weights(), self.callbacks.curve)
        except Exception as error:  # it is this fit's alone
            return error
        self.job.state = read_state(variables)
        return None


def _built_when_needed(network: Network, choice: Choice, seed: int, expected: str) -> Callable[[], keras.Model]:
    """Most fits never need their model again, since they share one forward pass."""

    @cache
    def build() -> keras.Model:
        model = build_for_xla(network, seed, quick=choice.quick_seeds).model
        if signature(model) != expected:
            raise RunError(
                "With one seed, it builds one network where it trains and another where it predicts. Draw its "
                "random constants from `random` or `numpy.random`, or use --engine keras."
            )
        return model

    return build


def _serves(program: Program, network: Network, choice: Choice, replica: Replica) -> bool:
    """Whether the program computes this network's own steps. One that was traced from another model is checked."""
    if network.owner and network.owner not in program.proven:
        spare = build_for_xla(network, replica.seed, quick=choice.quick_seeds)
        with suppress(Exception):  # a program of its own will meet the error again, and report it
            if not find_difference(program, spare, replica, choice):
                program.proven.add(network.owner)
    return not network.owner or network.owner in program.proven


def _train(fits: Sequence[_Fit], width: int | None) -> list[Outcome]:
    first, jobs = fits[0], [fit.job for fit in fits]
    if first.callbacks is None:
        results = first.program.train(jobs, first.layout, width, first.network.schedule.epochs)
        return [
            fit.trained(first.program.final_weights(end), end.curve) for fit, end in zip(fits, results, strict=True)
        ]
    finished: dict[_Fit, Outcome] = {}
    for epoch, all_logs in enumerate(first.program.epochs(jobs, first.layout, width)):
        for fit, logs in zip(fits, all_logs, strict=True):
            if fit not in finished and (outcome := fit.end_epoch(epoch, logs)):
                finished[fit] = outcome
        if len(finished) == len(fits):
            break
    return [finished[fit] for fit in fits]
