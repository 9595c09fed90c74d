"""Carries jobs through the pool, step by step. Everything here runs on the Dask client's event loop.

Each task is pinned to the free worker that it was given. Dask neither queues nor reliably steals tasks that have
resources, and would rerun one that kills its worker on three more.
"""

import asyncio
import operator
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Future, KilledWorker

from pipeline.base.role import Tag
from pipeline.cluster import worker_process
from pipeline.cluster.calls import Call, StepFailure
from pipeline.cluster.dask.handles import WorkerHandle
from pipeline.cluster.dask.pool import Pool, Wanted
from pipeline.cluster.dask.scattering import WORKER_GONE, scatter
from pipeline.cluster.dask.watchdog import restart_if_leaking, watch_task
from pipeline.cluster.gpus.checks import HealthCheck, check_failure
from pipeline.cluster.jobs import Shared, Step, WorkerLost
from pipeline.cluster.serialization import Pickled
from pipeline.errors import InputError, RunError, describe

RESTARTS = 50  # of a job whose worker or intermediate result died under some other task
LARGE_CALL_BYTES = 1_000_000
_READING = "reading the table"


@dataclass(frozen=True)
class _Held:
    """An intermediate result, still on the worker that made it."""

    future: Future
    holder: WorkerHandle


_Outcome = list[Pickled] | list[_Held] | WorkerLost  # of a step: one result, or after a joint one, one for each part


class _Bystander(Exception):
    """The job has lost its worker or its input through no fault of its own."""


class Dispatcher:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.checks: dict[Tag | None, HealthCheck] = {}

    async def run(self, calls: list[list[Call]], only: str | None = None) -> list[Pickled] | WorkerLost:
        """The last result of each part of a job; `only` names the one worker that may run it."""
        for _ in range(RESTARTS):
            try:
                return await self._run_once(calls, only)
            except _Bystander:
                continue
        return WorkerLost(calls[0][0].step.name, False, "its workers kept dying under other tasks")

    async def check_gpu(self, name: str, tag: Tag | None) -> None:
        """Have one GPU worker check its device for a stage. A failure is recorded in the pool."""
        handle = await self.pool.acquire(lambda info: info.name == name, f"the check of worker {name}")
        try:
            with suppress(_Bystander):  # its successor is checked before its first step
                await self._is_healthy(handle, tag)
        finally:
            self.pool.release(handle)

    async def _run_once(self, calls: list[list[Call]], only: str | None) -> list[Pickled] | WorkerLost:
        results: list[Any] = []
        for depth, alike in enumerate(calls):
            inputs = [results] if len(alike) == 1 else [results[part : part + 1] for part in range(len(alike))]
            steps = [self._run_step(*own, only, depth, alike is calls[-1]) for own in zip(alike, inputs, strict=True)]
            # Each is seen to its end, since a task that is dropped would cost its worker a restart.
            # `gather` yields to the loop, in which time another job would take the worker that holds this one's input.
            outcomes = await asyncio.gather(*steps, return_exceptions=True) if steps[1:] else [await steps[0]]
            results = [result for outcome in outcomes if isinstance(outcome, list) for result in outcome]
            if failures := [outcome for outcome in outcomes if not isinstance(outcome, list)]:
                _release(results)
                if isinstance(failure := min(failures, key=lambda each: isinstance(each, _Bystander)), WorkerLost):
                    return failure
                raise failure
        return results

    async def _run_step(self, call: Call, previous: list[_Held], only: str | None, depth: int, fetch: bool) -> _Outcome:
        try:
            handle = await self._acquire(call.step, only, depth, previous[0].holder if previous else None)
            try:
                outcome = await self._attempt(handle, call, previous, fetch)
                if fetch and isinstance(outcome, list):
                    await restart_if_leaking(self.pool, handle)
                return outcome
            finally:
                self.pool.release(handle)
        finally:
            _release(previous)

    async def _acquire(self, step: Step, only: str | None, depth: int, preferred: WorkerHandle | None) -> WorkerHandle:
        serving = self.pool.serving(step.tag, step.device)
        wanted: Wanted = serving if only is None else lambda info: info.name == only and serving(info)
        what = f"{step.name}, which needs the tags {' and '.join(filter(None, (step.tag, step.device)))}"
        while True:
            handle = await self.pool.acquire(wanted, what, depth, preferred)
            with ExitStack() as unless_healthy:
                unless_healthy.callback(self.pool.release, handle)
                if await self._is_healthy(handle, step.tag):
                    unless_healthy.pop_all()
                    return handle

    async def _is_healthy(self, handle: WorkerHandle, tag: Tag | None) -> bool:
        """A GPU worker is checked once in each life, which also puts its memory caps back after a restart."""
        if handle.info.device == "CPU" or tag in handle.healthy or tag not in self.checks:
            return True
        failed = [other for name, other in self.pool.gpu_failures if name == handle.info.name]
        arguments = self.checks[tag], handle.process.nanny is not None, failed
        step = Step("check GPU", tag, "GPU", check_failure, arguments)
        outcome: Any = await self._attempt(handle, Call.of(step), [], fetch=True)
        is_lost = isinstance(outcome, WorkerLost)
        if gpu_failure := f"{outcome.detail}, as its GPU was being checked" if is_lost else outcome[0].value:
            self.pool.gpu_failures[handle.info.name, tag] = gpu_failure
        else:
            handle.healthy.add(tag)
        return not gpu_failure

    async def _attempt(self, handle: WorkerHandle, call: Call, previous: Sequence[_Held], fetch: bool) -> _Outcome:
        """Run one step on one worker, unless that worker or the step's input dies first."""
        if any(held.future.status != "finished" for held in previous):
            raise _Bystander
        handle.step, handle.task = call.step.name, f"{call.step.name}-{uuid.uuid4().hex}"
        handle.is_behind_another = False
        if handle.step not in handle.steps_seen or set(call.shared.values()) - handle.copies.keys():
            handle.steps_seen.add(handle.step)
            handle.memory_peaks.clear()  # it is about to import, compile or receive something
        task = asyncio.create_task(self._submit(handle, call, previous, fetch))
        watch = self.pool.spawn(watch_task(self.pool, handle))
        ends: set[asyncio.Future[Any]] = {task, handle.death}
        holders = {held.holder.death for held in previous}
        try:
            while True:
                ended, _ = await asyncio.wait(ends | holders, return_when="FIRST_COMPLETED")
                if ended & ends:
                    break
                holders -= ended
                copies = await self.pool.client.who_has([held.future for held in previous])
                if not all(copies.values()):
                    raise _Bystander
            if task.done() and (outcome := task.result()) is not None:
                return outcome
        finally:
            task.cancel()
            watch.cancel()
        if any(held.holder is not handle for held in previous) and await self.pool.client.nthreads([handle.address]):
            raise _Bystander  # Dask gave up on the task, yet its worker lives
        self.pool.mark_dead(handle)
        death = await asyncio.shield(handle.death)
        if death.task not in ("", handle.task):
            raise _Bystander
        return WorkerLost(call.step.name, death.timed_out, death.cause)

    async def _submit(
        self, handle: WorkerHandle, call: Call, previous: Sequence[_Held], fetch: bool
    ) -> _Outcome | None:
        """None means that Dask has noticed the worker's death."""
        client, step, futures = self.pool.client, call.step, [held.future for held in previous]
        inputs: dict[int, Any] = {0: futures if step.is_joint else futures[0]} if previous else {}
        inputs |= call.remote
        try:
            await self._anchor(handle, step.name)
            for place, shared in call.shared.items():
                inputs[place] = await self._copy_on(handle, shared)
        except WORKER_GONE:
            return None
        tags = filter(None, (step.tag, step.device)) if handle.info.tagged else ()
        with ExitStack() as quiet:
            if call.pickled.__sizeof__() > LARGE_CALL_BYTES:  # Dask's advice to scatter is not for our users
                quiet.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}))
            future = client.submit(
                worker_process.execute,
                call.pickled,
                tuple(inputs),
                *inputs.values(),
                key=handle.task,
                workers=[handle.address],
                resources=dict.fromkeys(tags, 1) or None,
            )
        with ExitStack() as unless_held:
            unless_held.callback(future.release)
            error = await future.exception()
            if call.remote and future.status != "finished" and (lost := await self._blame_inputs(call, handle, error)):
                return lost
            if error is not None and not isinstance(error, KilledWorker):
                raise _as_ours(error, step, handle)
            if future.status != "finished":
                return None
            if fetch:
                # Before the worker's next step, which could crash and take this result with it.
                return await client.gather([future], errors="skip") or None
            if step.is_joint:
                return await self._divide(handle, future, len(previous))
            unless_held.pop_all()
            return [_Held(future, handle)]

    async def _blame_inputs(self, call: Call, handle: WorkerHandle, error: BaseException | None) -> WorkerLost | None:
        """For a task that has failed, if that was because one which computes a `Remote` has."""
        futures = list(call.remote.values())
        if isinstance(error, KilledWorker):
            if error.task == handle.task:
                return None
            await self.pool.client.retry(futures)
            return WorkerLost(_READING, False, "it died under one of Dask's own tasks, perhaps for lack of memory")
        if isinstance(error, StepFailure):
            return None
        for failed in [future for future in futures if future.status == "error"][:1]:
            error = await failed.exception()
        if error is None:
            return None
        raise error if isinstance(error, InputError) else RunError(f"Dask failed in {_READING}: {describe(error)}.")

    async def _divide(self, handle: WorkerHandle, whole: Future, parts: int) -> list[_Held] | None:
        """A key for each part of a joint result, so that the part's next worker fetches that alone."""
        keys = [f"{handle.step}-{uuid.uuid4().hex}" for _ in range(parts)]
        pieces = self.pool.client.map(
            operator.getitem, [whole] * parts, range(parts), key=keys, workers=[handle.address]
        )
        held = [_Held(piece, handle) for piece in pieces]
        with ExitStack() as unless_held:
            unless_held.callback(_release, held)
            for piece in pieces:
                await piece.exception()
            if any(piece.status != "finished" for piece in pieces):
                return None
            unless_held.pop_all()
            return held

    async def _anchor(self, handle: WorkerHandle, name: str) -> None:
        """Keep one key of each name alive. Whenever a name has no task left, the scheduler leaks 5 kB of statistics."""
        if not any(name in other.copies for other in self.pool.handles.values()):
            key = f"{name}-{uuid.uuid4().hex}"
            handle.copies[name] = (await scatter(self.pool.client, {key: 0}, handle.address, timeout=600))[key]

    async def _copy_on(self, handle: WorkerHandle, shared: Shared) -> Future:
        """Each worker has a copy under its own key, which Dask removes even if the driver is killed."""
        if shared not in handle.copies:
            key = f"data-{uuid.uuid4().hex}"
            copies = await scatter(self.pool.client, {key: shared.pickled}, handle.address, timeout=600)
            handle.copies[shared] = copies[key]
        return handle.copies[shared]


def _release(results: Sequence[_Held | Pickled]) -> None:
    for result in results:
        if isinstance(result, _Held):
            result.future.release()


def _as_ours(error: BaseException, step: Step, handle: WorkerHandle) -> Exception:
    failure = error if isinstance(error, StepFailure) else StepFailure("", repr(error), False)
    return failure.as_ours(step, handle.info.name)
