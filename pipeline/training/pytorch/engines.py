"""The engines of a PyTorch module: a stack, and the plain loop against which that is checked."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache

from pipeline.base.messages import Notice
from pipeline.base.role import USABLE_GPU_SHARE, current_role
from pipeline.errors import InputError, describe, gist, is_out_of_memory
from pipeline.training.engine import Declined, Engine
from pipeline.training.pytorch.build import Built, as_array, build_module, state_of
from pipeline.training.pytorch.dropout import without_dropout
from pipeline.training.pytorch.inference import TrainedModule
from pipeline.training.pytorch.loop import Run, train_plainly
from pipeline.training.pytorch.objective import Objective, examine
from pipeline.training.pytorch.stack import ELEMENTWISE, train_stack
from pipeline.training.rounding import CHECKED_EPOCHS, ends_alike, nudge
from pipeline.training.spec import Choice, Mode, Network, Replica

_WIDEST = {"cpu": 50, "cuda": 256}  # on a CPU, a wider stack gains little and leaves other workers idle
_STACK_BYTES = 1 << 29  # of rows and state, where no cap says more
_COMPARED_ROWS = 64
_MOST_PRODUCTS = 8_000_000  # in one batch. Beyond, a CPU's time goes into arithmetic, which a stack does not save

Outcome = dict[str, np.ndarray]  # of a run: its losses and its variables, by their names in a message
_objectives: LRUCache[tuple[str, tuple[int, ...]], Objective] = LRUCache(64)


def objective_of(network: Network, x: np.ndarray) -> Objective:
    if (key := (network.owner, network.input_shape)) not in _objectives:
        _objectives[key] = examine(build_module(network.build, 0), network, x)
    return _objectives[key]


def pytorch_engines(network: Network, device: str, *, many: bool, ragged: bool) -> list[Engine]:
    """A stack pays only if there are `many` fits. They are `ragged` if few have the same number of rows."""
    return [_Stacked(network, device, many, ragged), _Loop(network, device)]


@dataclass(frozen=True, eq=False)
class _Loop(Engine):
    network: Network
    device: str
    name = "loop"

    @property
    def flag_value(self) -> str:
        return "keras"

    @property
    def is_default(self) -> bool:
        return True

    def check(self, sample: Replica, *, is_named: bool) -> Choice | Declined:
        if not build_module(self.network.build, sample.seed).is_trainable:
            return Choice("loop", trains=False)
        return self._check(_BriefFits(self.network, sample, self.device), sample, is_named)

    def fit_many(self, choice: Choice, replicas: Sequence[Replica]) -> list[Any]:
        try:
            return _fit(self.network, choice, replicas, self.device)
        except Exception as error:
            if len(replicas) == 1:
                return [error]
        # One replica's fault, or too little memory for all.
        halves = replicas[: len(replicas) // 2], replicas[len(replicas) // 2 :]
        return [run for half in halves for run in self.fit_many(choice, half)]

    def _check(self, fits: "_BriefFits", sample: Replica, is_named: bool) -> Choice | Declined:
        return Choice("loop")


@dataclass(frozen=True, eq=False)
class _Stacked(_Loop):
    many: bool
    ragged: bool
    name = "stacked"

    @property
    def flag_value(self) -> str:
        return self.name

    @property
    def is_default(self) -> bool:
        is_heavy = self.device == "cpu" and self.network.inspected and not self.network.inspected.stacks
        return self.many and not is_heavy

    def _check(self, fits: "_BriefFits", sample: Replica, is_named: bool) -> Choice | Declined:
        if reason := fits.obstacle():
            return Declined(reason)
        for pads in (True, False) if fits.objective.reduction else (False,):
            if reason := fits.difference(pads):
                continue
            if self.ragged and not pads and not is_named:
                return Declined("its rows bear on one another, so fits of different sizes cannot be stacked")
            width = _width(build_module(self.network.build, sample.seed), sample, self.device)
            return Choice(
                "stacked", width=width, mode=Mode(pads_training=pads), most_rows=sample.sizes, is_fixed_width=True
            )
        return Declined(reason)


def difference_on(device: str, network: Network, sample: Replica) -> str:
    """How the module's answers or its plain loop differ there from the CPU's; empty if they do not."""
    objective, x = objective_of(network, sample.train.x), sample.train.x[:_COMPARED_ROWS]
    about = {"form": "values", "tensor_type": str(objective.input_type).removeprefix("torch.")}
    builds = [build_module(network.build, sample.seed).to(each) for each in ("cpu", device)]
    wanted, found = (TrainedModule(each.module, about).apply(x) for each in builds)
    if not np.allclose(found, wanted, 1e-3, 1e-3 * np.nan_to_num(wanted).std(), equal_nan=True):
        return "before any training, its answers on the GPU differ from the CPU's"
    return _BriefFits(network, sample, "cpu").loop_difference(device) if builds[0].is_trainable else ""


def suits_a_cpu_stack(built: Built, products: int, batch_size: int) -> bool:
    """`vmap` turns convolutions into grouped ones, which are slower on a CPU."""
    convolves = any(hasattr(part, "kernel_size") and hasattr(part, "weight") for part in built.module.modules())
    return not convolves and products * batch_size <= _MOST_PRODUCTS


def _fit(network: Network, choice: Choice, replicas: Sequence[Replica], device: str) -> list[Run]:
    objective = objective_of(network, replicas[0].train.x)
    runs = [Run(build_module(network.build, each.seed), objective, each, network.schedule, device) for each in replicas]
    if any(sum(run.batch_sizes) < len(run.rows.x) for run in runs):
        warnings.warn(
            Notice("last-row-skipped", "it cannot train on a single row, so a last batch of one row is skipped"),
            stacklevel=1,
        )
    if choice.engine == "stacked":
        _train_in_stacks(runs, choice.most_rows[0] if choice.mode.pads_training else None)
    elif choice.trains:
        for run in runs:
            train_plainly(run)
    return runs


def _train_in_stacks(runs: Sequence[Run], most_rows: int | None) -> None:
    """With `most_rows`, batches are padded, and so runs of any size can share a stack."""
    stacks = defaultdict(list)
    for run in runs:
        padded = most_rows and min(run.schedule.batch_size, max(most_rows, len(run.rows.x)))
        steps = len(run.batch_sizes) if run.built.schedule else None
        stacks[padded, None if padded else len(run.rows.x), steps, run.built.structure()].append(run)
    for (padded, *_), alike in stacks.items():
        train_stack(alike, padded)


def _width(built: Built, sample: Replica, device: str) -> int:
    """Rows are held about four times, and each parameter has a gradient, two moments and a best copy."""
    each = 4 * sample.train.x.nbytes + 6 * sum(value.nbytes for value in state_of(built.module).values())
    room = USABLE_GPU_SHARE * ((device != "cpu" and current_role().network_memory) or 0) / 2 or _STACK_BYTES
    return int(np.clip(room // each, 1, _WIDEST[device]))


class _BriefFits:
    """Two brief fits of the network, in the plain loop on the CPU and as a stack on the device."""

    def __init__(self, network: Network, sample: Replica, device: str) -> None:
        self._network, self._sample, self._device = network, sample, device
        self.objective = objective_of(network, sample.train.x)
        try:
            train_plainly(self._runs(False, device)[0])
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{network.name} cannot take a training step: {describe(error)}. Correct it.") from None

    def obstacle(self) -> str:
        """What a few steps might not show."""
        first, second = self._runs(False, "cpu")
        built = first.built
        if type(built.optimizer) not in ELEMENTWISE:
            return f"its optimizer, {type(built.optimizer).__name__}, is not known to treat each number by itself"
        if any(map(_has_hooks, [built.optimizer, *built.module.parameters()])):
            return "it has hooks on its gradients or its optimizer"
        if built.schedule and built.schedule.watches_validation:
            return "its scheduler follows each fit's own loss"
        if built.schedule and not type(built.schedule.scheduler).__module__.startswith("torch."):
            return f"its scheduler, {type(built.schedule.scheduler).__name__}, is not known to go by the steps alone"
        try:
            before = built.structure()
        except RuntimeError:
            return "it has lazy layers"
        if before != second.built.structure():
            return "its builds differ in more than their parameters and buffers"
        train_plainly(first)
        return "" if built.structure() == before else "it keeps state outside its parameters and buffers"

    def difference(self, pads: bool) -> str:
        expected = self._runs(pads, "cpu")
        starts = list(map(_outcome, expected))
        for run in expected:
            train_plainly(run)
        try:
            found = [self._stacked(pads, nudging) for nudging in range(3)]
        except Exception as error:
            return f"it does not run under vmap ({gist(error).partition('. ')[0].rstrip('.')})"
        for start, wanted, *ends in zip(starts, map(_outcome, expected), *found, strict=True):
            if name := _unlike(start, wanted, ends):
                return f"after a few stacked steps, {name} differs from the plain loop's"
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

    def _stacked(self, pads: bool, nudging: int) -> list[Outcome]:
        runs = self._runs(pads, self._device)
        _nudge(runs, nudging)
        _train_in_stacks(runs, runs[0].schedule.batch_size if pads else None)
        return list(map(_outcome, runs))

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
