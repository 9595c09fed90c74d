"""The engines of a PyTorch module: the native core, a stack, and the plain loop against which those are checked."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from cachetools import LRUCache

from pipeline.base.messages import Caution, Notice
from pipeline.base.role import USABLE_GPU_SHARE, current_role
from pipeline.training.core.library import why_no_core
from pipeline.training.dense.graph import NotDense, require
from pipeline.training.engine import Declined, Engine
from pipeline.training.pytorch.build import Built, build_module, state_of
from pipeline.training.pytorch.equivalence import BriefFits
from pipeline.training.pytorch.inference import TrainedModule
from pipeline.training.pytorch.loop import Run, train_plainly
from pipeline.training.pytorch.native import NativeRun
from pipeline.training.pytorch.objective import Objective, examine
from pipeline.training.pytorch.stack import train_in_stacks
from pipeline.training.spec import Choice, Mode, Network, Replica

_WIDEST = {"cpu": 50, "cuda": 256}  # on a CPU, a wider stack gains little and leaves other workers idle
_STACK_BYTES = 1 << 29  # of rows and state, where no cap says more
_COMPARED_ROWS = 64
_MOST_PRODUCTS = 8_000_000  # in one batch. Beyond, a CPU's time goes into arithmetic, which a stack does not save

_objectives: LRUCache[tuple[str, tuple[int, ...]], Objective] = LRUCache(64)


def objective_of(network: Network, x: np.ndarray) -> Objective:
    if (key := (network.owner, network.input_shape)) not in _objectives:
        _objectives[key] = examine(build_module(network.build, 0), network, x)
    return _objectives[key]


def pytorch_engines(network: Network, device: str, *, many: bool, ragged: bool) -> list[Engine]:
    """A stack pays only if there are `many` fits. They are `ragged` if few have the same number of rows."""
    return [_Native(network, device), _Stacked(network, device, many, ragged), _Loop(network, device)]


@dataclass(frozen=True, eq=False)
class _Loop(Engine):
    network: Network
    device: str
    name = "loop"

    @property
    def flag_value(self) -> str:
        return "keras" if self.name == "loop" else self.name

    @property
    def is_default(self) -> bool:
        return True

    def check(self, sample: Replica, *, is_named: bool) -> Choice | Declined:
        if not build_module(self.network.build, sample.seed).is_trainable:
            return Choice("loop", trains=False)
        fits = BriefFits(self.network, objective_of(self.network, sample.train.x), sample, self.device)
        return self._check(fits, sample, is_named)

    def fit_many(self, choice: Choice, replicas: Sequence[Replica]) -> list[Any]:
        try:
            return _fit(self.network, choice, replicas, self.device)
        except Exception as error:
            if len(replicas) == 1:
                return [error]
        # One replica's fault, or too little memory for all.
        halves = replicas[: len(replicas) // 2], replicas[len(replicas) // 2 :]
        return [run for half in halves for run in self.fit_many(choice, half)]

    def _check(self, fits: BriefFits, sample: Replica, is_named: bool) -> Choice | Declined:
        return Choice("loop")


class _Native(_Loop):
    name = "native"

    @property
    def is_default(self) -> bool:
        return self.device == "cpu"

    def _check(self, fits: BriefFits, sample: Replica, is_named: bool) -> Choice | Declined:
        """Many modules are not for this engine, so unless it is asked for, only a failed check is a reason."""
        if obstacle := fits.obstacle_to_the_core(is_named=is_named):
            return Declined(obstacle * is_named)
        if problem := why_no_core():
            return Declined(problem * is_named, f"The native engine would be faster, but {problem}.")
        return Declined(reason) if (reason := fits.cores_difference()) else Choice("native")


@dataclass(frozen=True, eq=False)
class _Stacked(_Loop):
    many: bool
    ragged: bool
    name = "stacked"

    @property
    def is_default(self) -> bool:
        is_heavy = self.device == "cpu" and self.network.inspected and not self.network.inspected.stacks
        return self.many and not is_heavy

    def _check(self, fits: BriefFits, sample: Replica, is_named: bool) -> Choice | Declined:
        if reason := fits.obstacle_to_a_stack():
            return Declined(reason)
        for pads in (True, False) if fits.objective.reduction else (False,):
            if reason := fits.stacks_difference(pads):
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
    about = objective.about | {"form": "values"}
    builds = [build_module(network.build, sample.seed).to(each) for each in ("cpu", device)]
    wanted, found = (TrainedModule(each.module, about).apply(x) for each in builds)
    if not np.allclose(found, wanted, 1e-3, 1e-3 * np.nan_to_num(wanted).std(), equal_nan=True):
        return "before any training, its answers on the GPU differ from the CPU's"
    return BriefFits(network, objective, sample, "cpu").loop_difference(device) if builds[0].is_trainable else ""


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
        train_in_stacks(runs, choice.most_rows[0] if choice.mode.pads_training else None)
    elif choice.trains:
        for run in runs:
            _train_natively(run) if choice.engine == "native" else train_plainly(run)
    return runs


def _train_natively(run: Run) -> None:
    try:
        require(not why_no_core(), "a worker without the core")
        native = NativeRun(run)
    except NotDense as obstacle:
        text = f"some fits left the native engine for the plain loop: it has {obstacle}"
        warnings.warn(Caution("left-engine", text, "native"), stacklevel=1)
        return train_plainly(run)
    return native.train()


def _width(built: Built, sample: Replica, device: str) -> int:
    """Rows are held about four times, and each parameter has a gradient, two moments and a best copy."""
    each = 4 * sample.train.x.nbytes + 6 * sum(value.nbytes for value in state_of(built.module).values())
    room = USABLE_GPU_SHARE * ((device != "cpu" and current_role().network_memory) or 0) / 2 or _STACK_BYTES
    return int(np.clip(room // each, 1, _WIDEST[device]))
