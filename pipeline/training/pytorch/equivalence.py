"""Brief fits of a module, by which a faster engine or a GPU is held to the plain loop on the CPU."""

import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from pipeline.base.hashing import digest
from pipeline.errors import InputError, describe, gist, is_out_of_memory
from pipeline.training.dense.graph import NotDense
from pipeline.training.dense.trainer import is_faster_than_xla
from pipeline.training.pytorch.build import as_array, build_module, state_of
from pipeline.training.pytorch.dropout import without_dropout
from pipeline.training.pytorch.loop import Run, train_plainly
from pipeline.training.pytorch.native import NativeRun
from pipeline.training.pytorch.objective import Objective
from pipeline.training.pytorch.stack import ELEMENTWISE, train_in_stacks
from pipeline.training.rounding import CHECKED_EPOCHS, ends_alike, nudge
from pipeline.training.spec import Network, Replica

Outcome = dict[str, np.ndarray]  # of a run: its losses and its variables, by their names in a message


class BriefFits:
    """Two of them, in the plain loop on the CPU and on another engine on the device."""

    def __init__(self, network: Network, objective: Objective, sample: Replica, device: str) -> None:
        self._network, self.objective, self._sample, self._device = network, objective, sample, device
        try:
            train_plainly(self._runs(False, device)[0])
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{network.name} cannot take a training step: {describe(error)}. Correct it.") from None

    def obstacle_to_a_stack(self) -> str:
        """What a few steps might not show. First comes what keeps it off the native engine too."""
        if reason := self._side_effect():
            return reason
        built, other = (run.built for run in self._runs(False, "cpu"))
        if type(built.optimizer) not in ELEMENTWISE:
            return f"its optimizer, {type(built.optimizer).__name__}, is not known to treat each number by itself"
        if built.schedule and built.schedule.watches_validation:
            return "its scheduler follows each fit's own loss"
        if built.schedule and not type(built.schedule.scheduler).__module__.startswith("torch."):
            return f"its scheduler, {type(built.schedule.scheduler).__name__}, is not known to go by the steps alone"
        is_alike = built.structure() == other.structure()
        return "" if is_alike else "its builds differ in more than their parameters and buffers"

    def obstacle_to_the_core(self, *, is_named: bool) -> str:
        if reason := self._side_effect():
            return reason
        network, sample = self._network, self._sample
        run = Run(build_module(network.build, sample.seed), self.objective, sample, network.schedule, "cpu")
        before = digest(random.getstate(), np.random.get_state())
        try:
            model = NativeRun(run).model
        except NotDense as obstacle:
            return f"it has {obstacle}"
        if digest(random.getstate(), np.random.get_state()) != before:
            return "its forward pass draws random numbers of its own"
        return "" if is_named or is_faster_than_xla(model, self._network.schedule.batch_size) else "it is too large"

    def stacks_difference(self, pads: bool) -> str:
        def train(runs: list[Run]) -> None:
            train_in_stacks(runs, runs[0].schedule.batch_size if pads else None)

        return self._difference(train, pads, "stacked", "under vmap")

    def cores_difference(self) -> str:
        def train(runs: list[Run]) -> None:
            for run in runs:
                NativeRun(run).train()

        return self._difference(train, False, "native", "on the native engine")

    def _side_effect(self) -> str:
        run = self._runs(False, "cpu")[0]
        if any(map(_has_hooks, [run.built.optimizer, *run.built.module.parameters()])):
            return "it has hooks on its gradients or its optimizer"
        if run.built.schedule and run.built.schedule.reaches_a_module():
            return "its scheduler has a function that may read or change the module"
        try:
            before = run.built.structure()
        except RuntimeError:
            return "it has lazy layers"
        train_plainly(run)
        return "" if run.built.structure() == before else "it keeps state outside its parameters and buffers"

    def _difference(self, train: Callable[[list[Run]], None], is_ragged: bool, engine: str, where: str) -> str:
        expected, found = self._runs(is_ragged, "cpu"), []
        starts = list(map(_outcome, expected))
        for run in expected:
            train_plainly(run)
        for nudging in range(3):
            _nudge(runs := self._runs(is_ragged, self._device), nudging)
            try:
                train(runs)
            except Exception as error:
                return f"it does not run {where} ({gist(error).partition('. ')[0].rstrip('.')})"
            found.append(list(map(_outcome, runs)))
        for start, wanted, *ends in zip(starts, map(_outcome, expected), *found, strict=True):
            if name := _unlike(start, wanted, ends):
                return f"after a few {engine} steps, {name} differs from the plain loop's"
        return ""

    def loop_difference(self, device: str) -> str:
        """Without dropout, whose masks a GPU draws otherwise. For any other noise, each nudged run has its own."""
        on_gpu, on_cpu = self._runs(False, device)[0], [self._runs(False, "cpu")[0] for _ in range(3)]
        start = _outcome(on_gpu)
        for nudging, run in enumerate(on_cpu):
            _nudge([run], nudging)
            if nudging:
                run.built.random_state = torch.Generator().manual_seed(nudging).get_state()
        for run in (on_gpu, *on_cpu):
            with without_dropout(run.built.module):
                train_plainly(run)
        name = _unlike(start, _outcome(on_gpu), list(map(_outcome, on_cpu)))
        return name and f"after a few steps on the GPU, {name} differs from the CPU's"

    def _runs(self, is_ragged: bool, device: str) -> list[Run]:
        schedule = replace(self._network.schedule, epochs=CHECKED_EPOCHS, patience=None)
        schedule = replace(schedule, batch_size=min(schedule.batch_size, 32))
        sizes = schedule.batch_size + 5, 3 if is_ragged else schedule.batch_size + 5
        runs = []
        for place, size in enumerate(sizes):
            rows = self._sample.train.take(np.linspace(place, len(self._sample.train.x) - 1, size).astype(int))
            replica = Replica(self._sample.seed ^ place, rows)
            built = build_module(self._network.build, replica.seed)
            if built.schedule:
                built.schedule.steps_left = self._network.schedule.epochs
            runs.append(Run(built, self.objective, replica, schedule, device))
        return runs


def _nudge(runs: Sequence[Run], nudging: int) -> None:
    """Number 0 leaves them as they are."""
    generator = np.random.default_rng(nudging)
    for parameter in (each for run in runs for each in run.built.module.parameters() if nudging):
        parameter.data.copy_(torch.from_numpy(nudge(as_array(parameter), generator)))


def _unlike(start: Outcome, one: Outcome, nudged: Sequence[Outcome]) -> str:
    """The name of what differs between `one` and the first of the others, by more than their nudges explain."""
    for name in one:
        before = one[name] if name == "the loss" else start[name]
        if not ends_alike(before, one[name], *(each[name] for each in nudged)):
            return name
    return ""


def _has_hooks(owner: torch.optim.Optimizer | torch.Tensor) -> bool:
    """PyTorch has no public way to ask."""
    names = "_backward_hooks", "_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
    return any(getattr(owner, name, None) for name in names)


def _outcome(run: Run) -> Outcome:
    state = {f"the variable {name!r}": value for name, value in state_of(run.built.module).items()}
    return {"the loss": run.curve.loss, **state}
