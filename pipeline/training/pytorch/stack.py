"""Many replicas of a module as one: their parameters on a leading axis, under `vmap`, with one optimizer.

Every replica takes a step at every step of the stack, so the optimizer's counter is right for all. One with fewer rows
simply begins its next epoch sooner, unless there is a scheduler: then all have the same number of steps.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn, optim

from pipeline.training.pytorch.build import Built, as_array
from pipeline.training.pytorch.dropout import TRIAL_ROWS, Dropout, Masking, draw_masks
from pipeline.training.pytorch.loop import Run
from pipeline.training.pytorch.schedules import Schedule
from pipeline.training.pytorch.smoothing import SmoothingWithWeights

_FUSED = (optim.Adam, optim.AdamW)
# Each treats every number by itself, so it cannot tell a stack from one large parameter.
ELEMENTWISE = (
    *_FUSED,
    *(optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
    *(optim.Adamax, optim.NAdam, optim.RAdam, optim.ASGD, optim.Rprop),
)


def train_stack(runs: Sequence[Run], padded_rows: int | None) -> None:
    """Batches are filled up to `padded_rows` with rows of no weight. Without that, all runs must be of one size."""
    with _steady_arithmetic(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over that one operation
        stack = _Stack(runs, padded_rows)
        while stack.is_training.any():
            if stack.is_training.mean() <= 0.5:
                stack.narrow()
            stack.step()


class _BatchLoss(nn.Module):
    """The loss is inside the functional call, since it may hold a penalty on the module's parameters."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.module, self._run = run.built.module, run

    def forward(self, x: Tensor, y: Tensor, shares: Tensor | None, masks: list[Tensor]) -> Tensor:
        with Masking(masks) if masks else nullcontext():
            output = self.module(x)
        loss = self._run.built.loss
        if shares is not None:
            return (self._run.objective.row_losses(loss, output, y) * shares).sum()
        with SmoothingWithWeights():
            return loss(output, y)


class _Stack:
    def __init__(self, runs: Sequence[Run], padded_rows: int | None) -> None:
        self._runs, self._padded_rows, self._device = list(runs), padded_rows, runs[0].device
        self._loss = _BatchLoss(runs[0]).train()
        self._dropouts, self._transposed = _dropouts_of(runs[0]), _transposable(runs[0], self._loss)
        self._generators = [torch.Generator().set_state(run.built.random_state) for run in runs]
        self._stack_variables()
        self._leader = runs[0].built  # its scheduler stands for all
        if self._leader.schedule:
            self._leader.optimizer.step()  # with no gradients, to no effect, but a scheduler warns without it
        self._x, self._y = torch.cat([run.rows.x for run in runs]), torch.cat([run.rows.y for run in runs])
        self._weights = [
            np.ones(len(x)) if weights is None else as_array(weights) for x, _, weights in (run.rows for run in runs)
        ]
        self._firsts = np.cumsum([0, *(len(run.rows.x) for run in runs)])[:-1]
        self._last_steps = np.array([len(run.batch_sizes) for run in runs])
        shape = len(runs), self._last_steps.max(), padded_rows or runs[0].batch_sizes[0]
        # Each replica's current epoch, by step.
        self._batches, self._shares, self._sizes = np.zeros(shape, int), np.zeros(shape), np.zeros(shape[:2], int)
        self._steps = np.zeros(len(runs), int)
        self._totals = torch.zeros(len(runs), dtype=torch.float64, device=self._device)
        self.is_training = np.ones(len(runs), bool)
        for place in range(len(runs)):
            self._begin_epoch(place)

    def step(self) -> None:
        now = np.arange(len(self._runs)), self._steps
        sizes = self._sizes[now]
        rows = self._padded_rows or sizes[0]
        batch, shares = self._tensor(self._batches[now][:, :rows]), None
        if self._padded_rows or self._runs[0].rows.weights is not None:
            shares = self._tensor(self._shares[now][:, :rows]).to(self._runs[0].objective.output_type)
        masks = [mask.to(self._device) for mask in draw_masks(self._dropouts, self._generators, sizes.tolist(), rows)]
        losses = torch.func.vmap(self._call, in_dims=(0, 0, 0, None if shares is None else 0, 0))(
            self._variables(), _gather(self._x, batch), _gather(self._y, batch), shares, masks
        )
        self._optimizer.zero_grad()
        losses.sum().backward()
        self._optimizer.step()
        self._totals += losses.detach().double() * self._tensor(sizes)
        self._steps += 1
        if len(ended := np.flatnonzero(self._steps == self._last_steps)):
            self._end_epochs(ended)
        if self._leader.schedule:
            self._follow_schedule(self._leader.schedule, ends_epoch=bool(len(ended)))

    def narrow(self) -> None:
        """Drop the replicas that have finished."""
        kept, saved = np.flatnonzero(self.is_training), self._optimizer.state_dict()
        for name in ("_runs", "_generators", "_weights"):
            setattr(self, name, [getattr(self, name)[place] for place in kept])
        for name in ("_firsts", "_last_steps", "_batches", "_shares", "_sizes", "_steps", "_totals", "is_training"):
            setattr(self, name, getattr(self, name)[kept])
        for state in saved["state"].values():
            state.update({name: value[kept] for name, value in state.items() if getattr(value, "ndim", 0)})
        self._stack_variables()
        self._optimizer.load_state_dict(saved)

    def _follow_schedule(self, schedule: Schedule, *, ends_epoch: bool) -> None:
        schedule.after_batch()
        if ends_epoch and self.is_training.any():
            schedule.after_epoch(math.nan)
        for own, scheduled in zip(self._optimizer.param_groups, self._leader.optimizer.param_groups, strict=True):
            own.update({name: value for name, value in scheduled.items() if name not in ("params", "fused", "foreach")})

    def _call(self, variables: dict[str, Tensor], *batch: Any) -> Tensor:
        return torch.func.functional_call(self._loss, variables, batch, tie_weights=self._has_ties)

    def _variables(self) -> dict[str, Tensor]:
        return {f"module.{name}": each.mT if name in self._transposed else each for name, each in self._stored.items()}

    def _stack_variables(self) -> None:
        """Each replica's own module becomes a view of the stack, so it validates and is saved as in a plain loop."""
        parameters = _stacked([dict(run.built.module.named_parameters()) for run in self._runs])
        buffers = _stacked([dict(run.built.module.named_buffers()) for run in self._runs])
        parameters |= {name: parameters[name].detach().mT.contiguous().requires_grad_() for name in self._transposed}
        self._stored = parameters | buffers
        stacked = self._variables()
        for place, run in enumerate(self._runs):
            for name, own in _variables_of(run.built.module):
                own.data = stacked[f"module.{name}"].detach()[place]
        self._has_ties = len(list(_variables_of(self._runs[0].built.module, remove_duplicate=False))) > len(stacked)
        self._optimizer = _optimizer_for(self._runs[0].built, parameters)

    def _begin_epoch(self, place: int) -> None:
        run, rows = self._runs[place], self._batches.shape[2]
        sizes = np.array(run.batch_sizes)
        order = next(run.orders)[: sizes.sum()]
        is_real = np.arange(rows) < sizes[:, None]
        batches = np.full(is_real.shape, order[-1])
        batches[is_real] = order
        shares = is_real * self._weights[place][batches]
        self._batches[place, : len(sizes)] = self._firsts[place] + batches
        self._shares[place, : len(sizes)] = shares / sizes[:, None] if run.objective.reduction == "mean" else shares
        self._sizes[place, : len(sizes)] = sizes

    def _end_epochs(self, places: np.ndarray) -> None:
        totals = self._totals.tolist()
        self._totals[places], self._steps[places] = 0, 0
        for place in places[self.is_training[places]]:
            run = self._runs[place]
            if not run.end_epoch(totals[place]):
                self._begin_epoch(place)
                continue
            self.is_training[place] = False  # its slot repeats its last epoch, to no effect
            for _, own in _variables_of(run.built.module):
                own.data = own.data.clone(memory_format=torch.contiguous_format)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _stacked(states: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """`stack_module_state` would refuse a class that the user's function defines anew in each call."""
    return {
        name: torch.stack([state[name].detach() for state in states]).requires_grad_(first.requires_grad)
        for name, first in states[0].items()
    }


def _gather(rows: Tensor, batch: Tensor) -> Tensor:
    """`rows[batch]`, which is several times slower."""
    return rows.index_select(0, batch.flatten()).unflatten(0, batch.shape)


def _variables_of(module: nn.Module, remove_duplicate: bool = True) -> Iterator[tuple[str, Tensor]]:
    parameters = module.named_parameters(remove_duplicate=remove_duplicate)
    return chain(parameters, module.named_buffers(remove_duplicate=remove_duplicate))


def _optimizer_for(built: Built, stacked: dict[str, Tensor]) -> optim.Optimizer:
    names = {parameter: name for name, parameter in built.module.named_parameters()}
    fused = {"fused": True, "foreach": None} if type(built.optimizer) in _FUSED else {}
    groups = [
        {**group, **fused, "params": [stacked[names[parameter]] for parameter in group["params"]]}
        for group in built.optimizer.param_groups
    ]
    settings = {"initial_accumulator_value"} & built.optimizer.defaults.keys()  # Adagrad reads it only here
    return type(built.optimizer)(groups, **{name: built.optimizer.defaults[name] for name in settings})


def _dropouts_of(run: Run) -> list[Dropout]:
    """From a pass that leaves the module's buffers as they were."""
    buffers = {name: value.clone() for name, value in run.built.module.named_buffers()}
    with torch.no_grad(), Masking() as masking:
        torch.func.functional_call(run.built.module, buffers, run.rows.x[[0] * TRIAL_ROWS])
    return masking.calls


def _transposable(run: Run, loss: _BatchLoss) -> list[str]:
    """A matrix's gradient comes out transposed. Keeping the matrix so saves a copy, unless the code takes a `view`."""
    module = run.built.module
    matrices = {name: each for name, each in module.named_parameters() if each.ndim == 2 and each.requires_grad}
    trial = {name: each.clone() for name, each in module.named_buffers()}
    trial |= {name: each.detach().mT.contiguous().mT for name, each in matrices.items()}
    batch: Any = run.rows.x[[0, -1]], run.rows.y[[0, -1]], None, []
    try:
        with torch.no_grad(), Masking():
            torch.func.functional_call(loss, {f"module.{name}": each for name, each in trial.items()}, batch)
    except RuntimeError:
        return []
    return list(matrices)


@contextmanager
def _steady_arithmetic() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # their number changes the rounding, and follows that of the workers
    torch.set_flush_denormal(True)  # a dead unit's momentum decays into these, on which some processors crawl
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


def train_in_stacks(runs: Sequence[Run], most_rows: int | None) -> None:
    """With `most_rows`, batches are padded, and so runs of any size can share a stack."""
    stacks = defaultdict(list)
    for run in runs:
        padded = most_rows and min(run.schedule.batch_size, max(most_rows, len(run.rows.x)))
        steps = len(run.batch_sizes) if run.built.schedule else None
        stacks[padded, None if padded else len(run.rows.x), steps, run.built.structure()].append(run)
    for (padded, *_), alike in stacks.items():
        train_stack(alike, padded)
