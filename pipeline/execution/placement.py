"""Whether a stage has enough work to repay a GPU: a pure function of the table, the chain and the devices.

Every number here is an estimate. Those for the CPU are rounded from measurements; those for a GPU have not been
measured, and `python -m benchmarks gpu` prints them beside what it finds.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipeline.base.messages import plain_list
from pipeline.cluster.jobs import Devices
from pipeline.execution.small_jobs import CPU_FLOPS, CPU_STEP_SECONDS, EFFORTS
from pipeline.models.chain import Stage
from pipeline.models.lengths import training_for
from pipeline.spec.settings import Fitting
from pipeline.stages.base import EstimatorCost, StagePlan
from pipeline.training.spec import Footprint

FIT_STEP_SECONDS = 1e-3  # beyond a step's arithmetic in `model.fit`, on either device
BUILD_SECONDS = 0.02  # of a Keras model
GPU_FLOPS = 4e12
GPU_STEP_SECONDS = 80e-6  # beyond the arithmetic, for a whole stack
GPU_START_SECONDS = 15.0  # a worker, its imports and its health check
GPU_COMPILE_SECONDS = 5.0  # for each program
STACK_WIDTH = 512
CUML_FIT_SECONDS = 0.02  # however small the table
CUML_CELL_SECONDS = 1e-8  # to preprocess and copy, on the GPU's one worker
CUML_SPEED = 50  # against one core, beyond those


class Seconds(NamedTuple):
    cpu: float
    gpu: float

    @property
    def favour_gpu(self) -> bool:
        return self.gpu < self.cpu


@dataclass(frozen=True)
class Workload:
    """All the fits of one chain, whether or not some are saved already."""

    fits: Mapping[int, int]  # how many, by their number of training rows
    settings: Fitting
    devices: Devices
    is_search: bool = False  # trials differ, so they share no wide stack
    stage: Stage = field(default_factory=lambda: Stage("", "file"))  # a built-in may choose its own length

    def repeated(self, times: int, *, is_search: bool) -> "Workload":
        return replace(self, fits={rows: count * times for rows, count in self.fits.items()}, is_search=is_search)

    def repays_gpu(self, plan: StagePlan) -> bool:
        """A stage without a cost was written for the GPU."""
        return plan.cost is None or self.seconds(plan.cost, trains=plan.trains).favour_gpu

    def seconds(self, cost: Footprint | EstimatorCost, *, trains: bool = True) -> Seconds:
        if isinstance(cost, EstimatorCost):
            return self._estimator(cost)
        return self._network(cost) if trains else predicting(cost.products, self._rows, self.devices)

    @property
    def _rows(self) -> int:
        return sum(rows * count for rows, count in self.fits.items())

    def _network(self, network: Footprint) -> Seconds:
        training = training_for(self.stage, self.settings, round(self._rows / sum(self.fits.values())))
        epochs, size = training.likely_epochs, training.batch_size
        cpu_step, gpu_step = CPU_STEP_SECONDS, GPU_STEP_SECONDS
        if self.settings.engine == "keras":
            cpu_step = gpu_step = FIT_STEP_SECONDS
        cpu_step, gpu_step = network.step_seconds or (cpu_step, gpu_step)
        stacks = network.stacks and self.settings.engine in ("auto", "stacked") and not self.is_search
        alike: Counter[tuple[int, int]] = Counter()  # by steps in an epoch, and by the size of the last batch
        for rows, count in self.fits.items():
            alike[math.ceil(rows / size), 0 if network.pads else rows % size] += count
        own_steps = sum(steps * count for (steps, _), count in alike.items())
        stacked_steps = sum(steps * math.ceil(count / STACK_WIDTH) for (steps, _), count in alike.items())
        programs = len({(steps.bit_length() // 2, tail) for steps, tail in alike})
        flops = 6 * network.products * self._rows * epochs  # forwards, and backwards to the inputs and the weights
        on_cpu = epochs * own_steps * cpu_step + flops / CPU_FLOPS
        on_gpu = epochs * (stacked_steps if stacks else own_steps) * gpu_step + flops / GPU_FLOPS
        # The CPU pool builds a user's network either way, and a built-in only for a GPU.
        builds = (
            0
            if network.signature or network.step_seconds
            else sum(self.fits.values()) * BUILD_SECONDS / self.devices.cores
        )
        return self._shared_out(on_cpu, on_gpu, GPU_START_SECONDS + programs * GPU_COMPILE_SECONDS + builds)

    def _estimator(self, cost: EstimatorCost) -> Seconds:
        effort, on_cpu, on_gpu = EFFORTS[cost.name], 0.0, 0.0
        for rows, count in self.fits.items():
            cells = rows * cost.columns
            seconds = cells * (effort.per_cell + rows * effort.per_cell_and_row)
            on_cpu += count * seconds
            on_gpu += count * (CUML_FIT_SECONDS + cells * CUML_CELL_SECONDS + seconds / CUML_SPEED)
        return self._shared_out(on_cpu, on_gpu, GPU_START_SECONDS)

    def _shared_out(self, on_cpu: float, on_gpu: float, start: float) -> Seconds:
        fits = sum(self.fits.values())
        return Seconds(on_cpu / min(fits, self.devices.cores), start + on_gpu / min(fits, self.devices.gpus))


def predicting(products: int, rows: int, devices: Devices) -> Seconds:
    flops = 2 * products * rows
    start = GPU_START_SECONDS + GPU_COMPILE_SECONDS
    return Seconds(flops / CPU_FLOPS / devices.cores, start + flops / GPU_FLOPS / devices.gpus)


def small_work(names: Iterable[str]) -> str:
    return (
        f"Running {plain_list(list(dict.fromkeys(names)))} on the CPU: "
        "it should finish this much work sooner than a GPU. "
        "To use the GPU anyway, give --gpus all."
    )
