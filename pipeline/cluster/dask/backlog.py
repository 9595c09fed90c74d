"""Shows Dask the work that the dispatcher still holds. Everything here runs on the Dask client's event loop.

Dask knows of a batch only while a worker runs it, so markers stand for the rest. None ever runs. The dashboard counts
a waiting task for each fit to come, and a scattered value for each that is done. An adaptive cluster counts tasks
that want a resource which no worker has, and so grows by the time that is left.
"""

import asyncio
import math
import time
import uuid
from collections import Counter, defaultdict
from contextlib import suppress

import dask
from dask.utils import parse_timedelta
from distributed import Future

from pipeline.cluster.dask.pool import Pool
from pipeline.cluster.dask.scattering import WORKER_GONE, scatter
from pipeline.cluster.progress import Progress, Stages, by_stage

UPDATE_SECONDS = 1.0
_WORTH_SHOWING_SECONDS = 3  # a shorter run is over before anyone has looked, and would only pay for the markers
_MOST_MARKERS = 500  # of one stage. Past that, its bar is in percent
_MOST_WORKERS = 100  # that a run asks for
_NOWHERE = {"manyfit-backlog": 1}


class Backlog:
    def __init__(self, pool: Pool, progress: dict[Stages, Progress]) -> None:
        self._pool, self._progress = pool, progress
        self._demand: list[Future] = []
        self._waiting: dict[str, list[Future]] = defaultdict(list)
        self._done: dict[str, list[Future]] = defaultdict(list)

    async def keep_showing(self) -> None:
        try:
            while True:
                progress = self._progress.copy()
                if self._pool.is_adaptive:
                    self._ask_for_workers(progress)
                if self._waiting or self._is_long(progress):
                    await self._show(progress)
                await asyncio.sleep(UPDATE_SECONDS)
        finally:
            for markers in (*self._waiting.values(), *self._done.values(), self._demand):
                _trim(markers, 0)

    def _is_long(self, progress: dict[Stages, Progress]) -> bool:
        workers, now = max(1, len(self._pool.handles)), time.monotonic()
        return any(
            own.left and now - own.first_sent + own.seconds_left / workers > _WORTH_SHOWING_SECONDS
            for own in progress.values()
            if own.first_sent
        )

    def _ask_for_workers(self, progress: dict[Stages, Progress]) -> None:
        """Dask takes each marker for a task of unknown duration, and wants a worker for every few seconds of those."""
        each = parse_timedelta(dask.config.get("distributed.scheduler.unknown-task-duration"))
        a_worker = parse_timedelta(dask.config.get("distributed.adaptive.target-duration"))
        seconds = sum(min(own.seconds_left, own.left * a_worker) for own in progress.values())
        workers = min(_MOST_WORKERS, max(math.ceil(seconds / a_worker), self._pool.demand))
        # One stays for as long as the run does, so that its last worker is not taken between two rounds.
        self._hold_demand(max(1, math.floor(workers * a_worker / each) - 1))

    def _hold_demand(self, count: int) -> None:
        _trim(self._demand, count)
        if keys := _keys("backlog", count - len(self._demand)):
            self._demand += self._pool.client.map(bool, range(len(keys)), key=keys, resources=_NOWHERE)

    async def _show(self, progress: dict[Stages, Progress]) -> None:
        self._hold_demand(max(1, len(self._demand)))
        handles = list(self._pool.handles.values())
        running = Counter(handle.step for handle in handles if handle.busy)
        for stage, (done, left) in by_stage(progress).items():
            if done + left > _MOST_MARKERS:
                left = math.ceil(100 * left / (done + left))
                done = 100 - left
            # Dask also counts the batches that are running, and the key that keeps each step's name alive.
            self._show_waiting(stage, left - running[stage])
            if handles:
                anchors = sum(stage in handle.copies for handle in handles)
                await self._show_done(stage, done - anchors, handles[0].address)

    def _show_waiting(self, stage: str, count: int) -> None:
        markers = self._waiting[stage]
        _trim(markers, count)
        if keys := _keys(stage, count - len(markers)):
            markers += self._pool.client.map(bool, self._demand[:1] * len(keys), key=keys)

    async def _show_done(self, stage: str, count: int, worker: str) -> None:
        markers = self._done[stage]
        markers[:] = [each for each in markers if each.status == "finished"]  # the others went with their worker
        _trim(markers, count)
        if keys := _keys(stage, count - len(markers)):
            with suppress(*WORKER_GONE):
                markers += (await scatter(self._pool.client, dict.fromkeys(keys, 0), worker)).values()


def _keys(name: str, count: int) -> list[str]:
    return [f"{name}-{uuid.uuid4().hex}" for _ in range(count)]


def _trim(markers: list[Future], count: int) -> None:
    while len(markers) > max(0, count):
        markers.pop().release()
