"""Carries jobs through the pool, step by step. Everything here runs on the Dask client's event loop.

Each task is pinned to the free worker that it was given. Dask neither queues nor reliably steals tasks that have
resources, and would rerun one that kills its worker on three more.
"""

import asyncio
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Future, KilledWorker

from pipeline.cluster import worker_process
from pipeline.cluster.gpu_monitor import HealthCheck, check_failure
from pipeline.cluster.jobs import Job, Shared, Step, WorkerLost
from pipeline.cluster.pool import Pool, Wanted, WorkerHandle
from pipeline.cluster.serialization import Pickled
from pipeline.cluster.watchdog import restart_if_leaking, watch_task
from pipeline.errors import InputError, RunError
from pipeline.runtime import Tag

RESTARTS = 50  # of a job whose worker or intermediate result died under some other task
LARGE_CALL_BYTES = 1_000_000


@dataclass(frozen=True)
class Call:
    """A step as bytes, with its shared values set apart."""

    step: Step
    pickled: Pickled
    shared: dict[int, Shared]  # by place among the arguments

    @classmethod
    def of(cls, step: Step, follows: bool = False) -> "Call":
        args = [None, *step.args] if follows else list(step.args)
        shared = {place: arg for place, arg in enumerate(args) if isinstance(arg, Shared)}
        return cls(step, Pickled.of((step.function, [None if isinstance(a, Shared) else a for a in args])), shared)

    @classmethod
    def all_of(cls, job: Job) -> list["Call"]:
        return [cls.of(step, follows=depth > 0) for depth, step in enumerate(job.steps)]


@dataclass(frozen=True)
class _Held:
    """An intermediate result, still on the worker that made it."""

    future: Future
    holder: WorkerHandle


class _Bystander(Exception):
    """The job has lost its worker or its input through no fault of its own."""


class Dispatcher:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.checks: dict[Tag | None, HealthCheck] = {}

    async def run(self, calls: list[Call], only: str | None = None) -> Pickled | WorkerLost:
        """A job's last result; `only` names the one worker that may run it."""
        for _ in range(RESTARTS):
            try:
                return await self._run_once(calls, only)
            except _Bystander:
                continue
        return WorkerLost(calls[0].step.name, False, "its workers kept dying under other tasks")

    async def check_gpu(self, name: str, tag: Tag | None) -> None:
        """Have one GPU worker check its device for a stage. A failure is recorded in the pool."""
        handle = await self.pool.acquire(lambda info: info.name == name, f"the check of worker {name}")
        try:
            with suppress(_Bystander):  # its successor is checked before its first step
                await self._is_healthy(handle, tag)
        finally:
            self.pool.release(handle)

    async def _run_once(self, calls: list[Call], only: str | None) -> Pickled | WorkerLost:
        outcome: Any = None
        for depth, call in enumerate(calls):
            previous: _Held | None = outcome
            try:
                handle = await self._acquire(call.step, only, depth, previous)
                try:
                    outcome = await self._attempt(handle, call, previous, fetch=call is calls[-1])
                    if isinstance(outcome, Pickled):
                        await restart_if_leaking(self.pool, handle)
                finally:
                    self.pool.release(handle)
            finally:
                if previous:
                    previous.future.release()
            if isinstance(outcome, WorkerLost):
                break
        return outcome

    async def _acquire(self, step: Step, only: str | None, depth: int, previous: _Held | None) -> WorkerHandle:
        serving = self.pool.serving(step.tag, step.device)
        wanted: Wanted = serving if only is None else lambda info: info.name == only and serving(info)
        what = f"{step.name}, which needs the tags {' and '.join(filter(None, (step.tag, step.device)))}"
        while True:
            handle = await self.pool.acquire(wanted, what, depth, previous.holder if previous else None)
            with ExitStack() as unless_healthy:
                unless_healthy.callback(self.pool.release, handle)
                if await self._is_healthy(handle, step.tag):
                    unless_healthy.pop_all()
                    return handle

    async def _is_healthy(self, handle: WorkerHandle, tag: Tag | None) -> bool:
        """A GPU worker is checked once in each life, which also puts its memory caps back after a restart."""
        if handle.info.device == "CPU" or tag in handle.healthy or tag not in self.checks:
            return True
        step = Step("check GPU", tag, "GPU", check_failure, (self.checks[tag], handle.process.nanny is not None))
        outcome: Any = await self._attempt(handle, Call.of(step), None, fetch=True)
        if gpu_failure := outcome.detail if isinstance(outcome, WorkerLost) else outcome.value:
            self.pool.gpu_failures[handle.info.name, tag] = gpu_failure
        else:
            handle.healthy.add(tag)
        return not gpu_failure

    async def _attempt(
        self, handle: WorkerHandle, call: Call, previous: _Held | None, fetch: bool
    ) -> Pickled | _Held | WorkerLost:
        """Run one step on one worker, unless that worker or the step's input dies first."""
        if previous and previous.future.status != "finished":
            raise _Bystander
        handle.step, handle.task = call.step.name, f"{call.step.name}-{uuid.uuid4().hex}"
        handle.is_behind_another = False
        if handle.step not in handle.steps_seen or set(call.shared.values()) - handle.copies.keys():
            handle.steps_seen.add(handle.step)
            handle.memory_peaks.clear()  # it is about to import, compile or receive something
        task = asyncio.create_task(self._submit(handle, call, previous, fetch))
        watch = self.pool.spawn(watch_task(self.pool, handle))
        ends: set[asyncio.Future[Any]] = {task, handle.death}
        try:
            await asyncio.wait(ends | ({previous.holder.death} if previous else set()), return_when="FIRST_COMPLETED")
            if previous and not any(end.done() for end in ends):
                if not any((await self.pool.client.who_has([previous.future])).values()):
                    raise _Bystander
                await asyncio.wait(ends, return_when="FIRST_COMPLETED")
            if task.done() and (outcome := task.result()) is not None:
                return outcome
        finally:
            task.cancel()
            watch.cancel()
        if previous and previous.holder is not handle and await self.pool.client.nthreads([handle.address]):
            raise _Bystander  # Dask gave up on the task, yet its worker lives
        self.pool.mark_dead(handle)
        death = await asyncio.shield(handle.death)
        if death.task not in ("", handle.task):
            raise _Bystander
        return WorkerLost(call.step.name, death.timed_out, death.cause)

    async def _submit(
        self, handle: WorkerHandle, call: Call, previous: _Held | None, fetch: bool
    ) -> Pickled | _Held | None:
        """None means that Dask has noticed the worker's death."""
        client, step = self.pool.client, call.step
        inputs = {0: previous.future} if previous else {}
        try:
            await self._anchor(handle, step.name)
            for place, shared in call.shared.items():
                inputs[place] = await self._copy_on(handle, shared)
        except OSError:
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
            if error is not None and not isinstance(error, KilledWorker):
                raise _as_ours(error, step, handle)
            if future.status != "finished":
                return None
            if fetch:
                # Before the worker's next step, which could crash and take this result with it.
                results = await client.gather([future], errors="skip")
                return results[0] if results else None
            unless_held.pop_all()
            return _Held(future, handle)

    async def _anchor(self, handle: WorkerHandle, name: str) -> None:
        """Keep one key of each name alive. Whenever a name has no task left, the scheduler leaks 5 kB of statistics."""
        if not any(name in other.copies for other in self.pool.handles.values()):
            key = f"{name}-{uuid.uuid4().hex}"
            handle.copies[name] = (await self.pool.client.scatter({key: 0}, workers=[handle.address], timeout=600))[key]

    async def _copy_on(self, handle: WorkerHandle, shared: Shared) -> Future:
        """Each worker has a copy under its own key, which Dask removes even if the driver is killed."""
        if shared not in handle.copies:
            key = f"data-{uuid.uuid4().hex}"
            copies = await self.pool.client.scatter({key: shared.pickled}, workers=[handle.address], timeout=600)
            handle.copies[shared] = copies[key]
        return handle.copies[shared]


def _as_ours(error: BaseException, step: Step, handle: WorkerHandle) -> Exception:
    if isinstance(error, worker_process.StepFailure) and error.is_input_error:
        return InputError(error.message)
    trace = error.trace if isinstance(error, worker_process.StepFailure) else repr(error)
    return RunError(f"{step.name} failed on worker {handle.info.name}:\n{trace.rstrip()}")
