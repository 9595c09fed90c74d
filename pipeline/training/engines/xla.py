"""The `compiled` and `stacked` engines: a fresh build for each replica, trained by a shared program."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pipeline.errors import is_out_of_memory
from pipeline.results import Curve
from pipeline.training.backends import NAME, backend
from pipeline.training.build import build_model
from pipeline.training.engines.callbacks import EpochCallbacks, NeedsPlainFit
from pipeline.training.engines.eligibility import ELEMENTWISE_OPTIMIZERS
from pipeline.training.engines.equivalence import find_difference
from pipeline.training.engines.program import Program, ReplicaArrays, ReplicaResult, forget_program, program_for
from pipeline.training.inference import TrainedNetwork
from pipeline.training.introspection import build_optimizer, read_state, variables_of, write_state
from pipeline.training.order import row_orders
from pipeline.training.signature import signature
from pipeline.training.spec import Choice, Network, Replica

NARROWEST_STACK = 8


def fit_compiled(network: Network, choice: Choice, replica: Replica) -> TrainedNetwork:
    return _train([_Replica(network, choice, replica)], None)[0]


def fit_stacked(network: Network, choice: Choice, replicas: Sequence[Replica]) -> list[TrainedNetwork | Exception]:
    """Fit the replicas in stacks, which become half as wide whenever one runs out of memory."""
    results: dict[int, TrainedNetwork | Exception] = {}
    widest = choice.width
    while pending := [place for place in range(len(replicas)) if place not in results][: choice.width]:
        groups: defaultdict[Any, list[tuple[int, _Replica]]] = defaultdict(list)
        for place in pending:
            try:
                fit = _Replica(network, choice, replicas[place])
                groups[fit.stack_key()].append((place, fit))
            except Exception as error:
                results[place] = error
        for group in groups.values():
            while group:
                stack, group = dict(group[:widest]), group[widest:]
                width = stack_width(len(stack), widest)
                try:
                    results.update(zip(stack, _train(list(stack.values()), width), strict=True))
                except Exception as error:
                    is_for_all = isinstance(error, NeedsPlainFit) or (len(stack) == 1 and not is_out_of_memory(error))
                    if width > 1 and not is_for_all:
                        widest = width // 2  # its replicas are built again in the next round
                    else:
                        results.update(dict.fromkeys(stack, error))
    return [results[place] for place in range(len(replicas))]


def stack_width(replicas: int, widest: int) -> int:
    """Few widths, so few compilations."""
    width = NARROWEST_STACK
    while width < replicas:
        width *= 2
    return min(width, widest)


class _Replica:
    """One replica's own model and callbacks, and the program that will train it."""

    def __init__(self, network: Network, choice: Choice, replica: Replica) -> None:
        built = build_model(network, replica.seed, quick=choice.quick_seeds)
        self.network = network
        self.model = built.model
        self.signature = traced = signature(self.model)
        self.callbacks = EpochCallbacks(network, built, replica) if built.callbacks else None
        if self.callbacks:
            self.callbacks.create_variables()
            before = signature(self.model)
            self.callbacks.begin()
            if (after := signature(self.model)) != before:  # a callback has changed the model's code
                traced = after
        self.program = program_for(network, choice, replica, built, traced)
        if not _serves(self.program, network, choice, replica):
            forget_program(self.program)
            self.program = program_for(network, choice, replica, built, traced)
        tables = self.program.tables(replica)
        self.job = ReplicaArrays(
            self.program.starting_state(self.model), tables, row_orders(replica.seed, len(tables[0].x))
        )
        self.layout = self.program.layout(tables)

    def stack_key(self) -> tuple[Any, ...]:
        """Equal for fits that can share a stack."""
        kinds = tuple((table.x.dtype, table.weights is None) for table in self.job.tables)
        if NAME == "jax":
            return self.program, self.layout, kinds
        # On TensorFlow one optimiser serves the stack, with one step count and one learning rate.
        counts = [len(table.x) for table in self.job.tables]
        steps = tuple(-(-rows // sizes.batch_size) for rows, sizes in zip(counts, self.layout.passes, strict=True))
        scalars = tuple(value.item() for value in self.job.state[len(self.model.variables) :] if not value.ndim)
        return self.program, self.layout, kinds, steps, scalars

    def finish(self, outcome: ReplicaResult) -> TrainedNetwork:
        weights = outcome.best_weights or [outcome.state[place] for place in self.program.weights_at]
        optimizer = self.model.optimizer
        if not outcome.best_weights and (optimizer.use_ema or type(optimizer) not in ELEMENTWISE_OPTIMIZERS):
            with backend.creating_variables():
                build_optimizer(self.model)
            write_state(variables_of(self.model), outcome.state)
            optimizer.finalize_variable_values(self.model.trainable_weights)
            weights = self.model.get_weights()
        return self._trained([np.array(weight) for weight in weights], outcome.curve)

    def _trained(self, weights: list[np.ndarray], curve: Curve) -> TrainedNetwork:
        return TrainedNetwork(weights, curve, self.signature, self.program.form, self.model, self.network.owner)

    def end_epoch(self, epoch: int, logs: dict[str, Any]) -> TrainedNetwork | None:
        """Show the callbacks this epoch, and take what they change. Gives the result once the fit is over."""
        assert self.callbacks
        model, variables = self.model, variables_of(self.model)
        write_state(variables, self.job.state)
        if self.callbacks.end_epoch(epoch, logs):
            return self._trained(model.get_weights(), self.callbacks.curve)
        self.job.state = read_state(variables)
        return None


def _serves(program: Program, network: Network, choice: Choice, replica: Replica) -> bool:
    """Whether the program computes this network's own steps. One that was traced from another model is checked."""
    if network.owner and network.owner not in program.proven:
        spare = build_model(network, replica.seed, quick=choice.quick_seeds)
        if find_difference(
            program, spare, replica, stack_width(1, choice.width) if choice.engine == "stacked" else None
        ):
            return False
        program.proven.add(network.owner)
    return True


def _train(fits: Sequence[_Replica], width: int | None) -> list[TrainedNetwork]:
    first, jobs = fits[0], [fit.job for fit in fits]
    if first.callbacks is None:
        outcomes = first.program.train(jobs, first.layout, width, first.network.schedule.epochs)
        return [fit.finish(outcome) for fit, outcome in zip(fits, outcomes, strict=True)]
    finished: dict[_Replica, TrainedNetwork] = {}
    for epoch, all_logs in enumerate(first.program.epochs(jobs, first.layout, width)):
        for fit, logs in zip(fits, all_logs, strict=True):
            if fit not in finished and (trained := fit.end_epoch(epoch, logs)):
                finished[fit] = trained
        if len(finished) == len(fits):
            break
    return [finished[fit] for fit in fits]
