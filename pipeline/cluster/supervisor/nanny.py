"""A nanny that sees its worker through start-up, which Dask's own gives up on at the first death."""

import asyncio

from distributed import Nanny
from distributed.core import Status

from pipeline.cluster import worker_health
from pipeline.cluster.supervisor import fork_server

_STARTS = 5
_SECONDS_BETWEEN_LOOKS = 2


class WatchfulNanny(Nanny):
    async def instantiate(self) -> Status:
        if not hasattr(self, "_watch"):
            self._watch = asyncio.create_task(self._end_when_stopped())
        for _ in range(_STARTS):
            await asyncio.to_thread(fork_server.wait)
            status = await super().instantiate()
            if status == Status.running or self.status not in (Status.init, Status.starting):
                break  # once it is running itself, Dask's nanny does restart its worker
        return status

    async def _end_when_stopped(self) -> None:
        """The driver looks after workers that it has met. This is for one that is stopped before that."""
        stopped: list[int | None] = []
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            stopped = [*stopped, self.pid] if self.pid and worker_health.is_stopped(self.pid) else []
            if self.pid and stopped.count(self.pid) > 3:
                worker_health.end_worker(self.pid)
