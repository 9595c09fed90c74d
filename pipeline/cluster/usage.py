"""How hard each GPU worked during a run."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from pipeline.cluster.devices import sample
from pipeline.cluster.pool import Member, Pool

SAMPLE_SECONDS = 0.25


@dataclass
class _Tally:
    peak_memory: int = 0
    utilisation: int = 0
    samples: int = 0


class GpuUsage:
    """Workers read NVML and the driver keeps the totals, which therefore outlast any worker."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._tallies: defaultdict[int, _Tally] = defaultdict(_Tally)

    async def keep_sampling(self) -> None:
        while True:
            await self._sample_all()
            await asyncio.sleep(SAMPLE_SECONDS)

    async def summary(self) -> dict[int, dict[str, float]]:
        await self._sample_all()
        return {
            gpu: {"peak_memory": tally.peak_memory, "utilisation": round(tally.utilisation / tally.samples, 1)}
            for gpu, tally in sorted(self._tallies.items())
        }

    async def _sample_all(self) -> None:
        one_per_card = {(m.info.host, m.info.gpu): m for m in self._pool.members.values() if m.proven}
        await asyncio.gather(*map(self._sample, one_per_card.values()))

    async def _sample(self, member: Member) -> None:
        if member.info.gpu is None:
            return
        with suppress(Exception):  # a worker that is busy or dying costs a sample, never the run
            reading = self._pool.ask(member.address, sample, member.info.cuda_visible_devices)
            memory, utilisation = await asyncio.wait_for(reading, 2)
            tally = self._tallies[member.info.gpu]
            tally.peak_memory = max(tally.peak_memory, memory)
            tally.utilisation += utilisation
            tally.samples += 1
