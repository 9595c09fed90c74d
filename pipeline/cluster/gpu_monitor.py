"""Whether each worker's GPU works, and how hard it worked. Imports succeed without a GPU, so a check runs something."""

import asyncio
import ctypes
import functools
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.cluster.gpus import sample
from pipeline.cluster.pool import Pool, WorkerHandle
from pipeline.cluster.worker_process import deadline
from pipeline.runtime import Tag

HealthCheck = Callable[[], object]  # raises, with the reason, on a worker whose GPU does not work

CHECK_SECONDS = 180


def health_check_for(tag: Tag, backend: str) -> HealthCheck:
    return functools.partial(_check_training, backend) if tag == "TRAIN" else _check_estimating


def check_failure(check: HealthCheck, can_restart: bool) -> str:
    """Why this worker cannot use its GPU, on one line; empty if it can."""
    try:
        with deadline(CHECK_SECONDS if can_restart else None):
            check()
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__
    return ""


def check_cuda() -> None:
    """Write to the GPU through the driver alone, for work that may use any library."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"the CUDA driver cannot be loaded ({error}). Check the NVIDIA driver") from None

    def call(name: str, *args: Any) -> None:
        if status := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}. Check `nvidia-smi`")

    context, memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(256)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemsetD8_v2", memory, 1, size)
    call("cuCtxSynchronize")
    call("cuMemFree_v2", memory)


# The checks also set each library's memory cap, which must happen once in a process however many runs it serves.
@functools.cache
def _check_training(backend: Any) -> None:
    from pipeline.training.keras_setup import check_gpu

    check_gpu(backend)


@functools.cache
def _check_estimating() -> None:
    from pipeline.models.rapids import check_gpu

    try:
        check_gpu()
    except ImportError as error:
        raise RuntimeError(f"cuML cannot be imported ({error}). In a clone, run `pip install '.[gpu]'`") from None
    except Exception as error:
        raise RuntimeError(f"cuML cannot use the GPU ({error}). Check the driver with `nvidia-smi`") from None


SAMPLE_SECONDS = 0.25


@dataclass
class _Tally:
    peak_memory: int = 0
    utilisation: int = 0
    samples: int = 0  # of the utilisation

    def summary(self) -> dict[str, float | None]:
        utilisation = round(self.utilisation / self.samples, 1) if self.samples else None
        return {"peak_memory": self.peak_memory, "utilisation": utilisation}


class GpuUsage:
    """Workers read NVML and the driver keeps the totals, which therefore outlast any worker."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._tallies: defaultdict[int, _Tally] = defaultdict(_Tally)

    async def keep_sampling(self) -> None:
        while True:
            await self._sample_all()
            await asyncio.sleep(SAMPLE_SECONDS)

    async def summary(self) -> dict[int, dict[str, float | None]]:
        await self._sample_all()
        return {gpu: tally.summary() for gpu, tally in sorted(self._tallies.items())}

    async def _sample_all(self) -> None:
        one_per_card = {(m.info.host, m.info.gpu): m for m in self._pool.handles.values() if m.healthy}
        await asyncio.gather(*map(self._sample, one_per_card.values()))

    async def _sample(self, handle: WorkerHandle) -> None:
        if handle.info.gpu is None:
            return
        with suppress(Exception):  # a worker that is busy or dying costs a sample, never the run
            reading = self._pool.ask(handle.address, sample, handle.info.cuda_visible_devices)
            memory, utilisation = await asyncio.wait_for(reading, 2)
            tally = self._tallies[handle.info.gpu]
            tally.peak_memory = max(tally.peak_memory, memory)
            if utilisation is not None:
                tally.utilisation += utilisation
                tally.samples += 1
