"""A nanny that sees its worker through start-up, which Dask's own gives up on at the first death."""

import asyncio
from typing import Any

from distributed import Nanny
from distributed.core import Status

from pipeline.cluster import worker_health
from pipeline.cluster.dask.supervisor import fork_server, shutdown

_STARTS = 5
_SECONDS_BETWEEN_LOOKS = 2


class WatchfulNanny(Nanny):
    _is_forking = False

    async def instantiate(self) -> Status:
        if not hasattr(self, "_watch"):
            self._watch = asyncio.create_task(self._end_when_stopped())
        for _ in range(_STARTS):
            status = await self._start_worker()
            if status == Status.running or self.status not in (Status.init, Status.starting):
                break  # once it is running itself, Dask's nanny does restart its worker
        return status

    async def _start_worker(self) -> Status:
        self._is_forking = await asyncio.to_thread(fork_server.wait)
        if shutdown.has_begun.is_set():
            await asyncio.Future()  # until this process ends: a new worker could outlive it
        try:
            return await super().instantiate()
        except Exception:
            if not self._is_forking:
                raise
        fork_server.stop_forking()  # it may have died as it forked
        self._is_forking, self.process = False, None
        return await super().instantiate()

    async def close(self, timeout: float = 5, reason: str = "nanny-close") -> Any:  # type: ignore[override]
        if not (self._is_forking and reason == "nanny-instantiate-failed"):
            return await super().close(timeout, reason)
        return "OK"

    async def _end_when_stopped(self) -> None:
        """The driver looks after workers that it has met. This is for one that is stopped before that."""
        stopped: list[int | None] = []
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            stopped = [*stopped, self.pid] if self.pid and worker_health.is_stopped(self.pid) else []
            if self.pid and stopped.count(self.pid) > 3:
                worker_health.end_worker(self.pid)
