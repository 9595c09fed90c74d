"""How hard each GPU worked during a run."""

import asyncio
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from pipeline.cluster.dask.handles import WorkerHandle
from pipeline.cluster.dask.pool import Pool

SAMPLE_SECONDS = 0.25

_reader = ThreadPoolExecutor(1)  # on a worker, whose event loop must not wait for the driver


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
            reading = self._pool.ask(handle.address, _read, handle.info.cuda_visible_devices)
            memory, utilisation = await asyncio.wait_for(reading, 2)
            tally = self._tallies[handle.info.gpu]
            tally.peak_memory = max(tally.peak_memory, memory)
            if utilisation is not None:
                tally.utilisation += utilisation
                tally.samples += 1


async def _read(selector: str) -> tuple[int, int | None]:
    from pipeline.cluster.gpus.nvml import sample

    return await asyncio.get_running_loop().run_in_executor(_reader, sample, selector)
