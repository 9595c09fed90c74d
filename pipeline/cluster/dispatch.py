"""Carries jobs through the pool, step by step. Everything here runs on the Dask client's event loop.

Each task is pinned to the free worker that it was given. Dask neither queues nor reliably steals tasks that have
resources, and would rerun one that kills its worker on three more.
"""

import asyncio
import uuid
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import dask
from distributed import Future, KilledWorker

from pipeline.cluster import proofs, worker
from pipeline.cluster.pool import Member, Pool, Wanted
from pipeline.cluster.shipping import Parcel
from pipeline.cluster.work import Job, Lost, Shared, Step
from pipeline.errors import InputError, RunError
from pipeline.runtime import Tag

RESTARTS = 3  # of a job whose intermediate result died with a worker that was running something else
LARGE_CALL_BYTES = 1_000_000


@dataclass(frozen=True)
class Call:
    """A step as bytes, with its shared values set apart."""

    step: Step
    parcel: Parcel
    shared: dict[int, Shared]  # by place among the arguments

    @classmethod
    def of(cls, step: Step, follows: bool = False) -> "Call":
        args = [None, *step.args] if follows else list(step.args)
        shared = {place: arg for place, arg in enumerate(args) if isinstance(arg, Shared)}
        return cls(step, Parcel.of((step.function, [None if isinstance(a, Shared) else a for a in args])), shared)

    @classmethod
    def all_of(cls, job: Job) -> list["Call"]:
        return [cls.of(step, follows=depth > 0) for depth, step in enumerate(job.steps)]


@dataclass(frozen=True)
class _Held:
    """An intermediate result, still on the worker that made it."""

    future: Future
    holder: Member


class _InputLost(Exception):
    pass


class Dispatcher:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.proofs: dict[Tag | None, proofs.Proof] = {}

    async def run(self, calls: list[Call], only: str | None = None) -> Parcel | Lost:
        """A job's last result; `only` names the one worker that may run it."""
        for _ in range(RESTARTS):
            try:
                return await self._run_once(calls, only)
            except _InputLost:
                continue
        return Lost(calls[0].step.name, False, "the workers that held its intermediate results kept dying")

    async def prove(self, name: str, tag: Tag | None) -> None:
        """Have one GPU worker prove its device for a stage. A failure is recorded among the pool's objections."""
        member = await self.pool.acquire(lambda info: info.name == name, f"the check of worker {name}")
        try:
            await self._is_proven(member, tag)
        finally:
            self.pool.release(member)

    async def _run_once(self, calls: list[Call], only: str | None) -> Parcel | Lost:
        outcome: Any = None
        for depth, call in enumerate(calls):
            previous: _Held | None = outcome
            try:
                member = await self._acquire(call.step, only, depth, previous)
                try:
                    outcome = await self._attempt(member, call, previous, fetch=call is calls[-1])
                finally:
                    self.pool.release(member)
            finally:
                if previous:
                    previous.future.release()
            if isinstance(outcome, Lost):
                break
        return outcome

    async def _acquire(self, step: Step, only: str | None, depth: int, previous: _Held | None) -> Member:
        serving = self.pool.serving(step.tag, step.device)
        wanted: Wanted = serving if only is None else lambda info: info.name == only and serving(info)
        what = f"{step.name}, which needs the tags {' and '.join(filter(None, (step.tag, step.device)))}"
        while True:
            member = await self.pool.acquire(wanted, what, depth, previous.holder if previous else None)
            with ExitStack() as unless_proven:
                unless_proven.callback(self.pool.release, member)
                if await self._is_proven(member, step.tag):
                    unless_proven.pop_all()
                    return member

    async def _is_proven(self, member: Member, tag: Tag | None) -> bool:
        """A GPU worker proves itself once in each life, which also puts its memory caps back after a restart."""
        if member.info.device == "CPU" or tag in member.proven or tag not in self.proofs:
            return True
        step = Step("prove", tag, "GPU", proofs.objection, (self.proofs[tag], member.about.nanny is not None))
        outcome: Any = await self._attempt(member, Call.of(step), None, fetch=True)
        if objection := outcome.detail if isinstance(outcome, Lost) else outcome.value:
            self.pool.objections[member.info.name, tag] = objection
        else:
            member.proven.add(tag)
        return not objection

    async def _attempt(self, member: Member, call: Call, previous: _Held | None, fetch: bool) -> Parcel | _Held | Lost:
        """Run one step on one worker, unless that worker or the step's input dies first."""
        if previous and previous.future.status != "finished":
            raise _InputLost
        task = asyncio.create_task(self._submit(member, call, previous, fetch))
        ends: set[asyncio.Future[Any]] = {task, member.death}
        try:
            await asyncio.wait(ends | ({previous.holder.death} if previous else set()), return_when="FIRST_COMPLETED")
            if previous and not any(end.done() for end in ends):
                if not any((await self.pool.client.who_has([previous.future])).values()):
                    raise _InputLost
                await asyncio.wait(ends, return_when="FIRST_COMPLETED")
            if task.done() and (outcome := task.result()) is not None:
                return outcome
        finally:
            task.cancel()
        if previous and previous.holder is not member and await self.pool.client.nthreads([member.address]):
            raise _InputLost  # Dask gave up on the task, yet its worker lives
        self.pool.bury(member)
        return Lost(call.step.name, *await asyncio.shield(member.death))

    async def _submit(self, member: Member, call: Call, previous: _Held | None, fetch: bool) -> Parcel | _Held | None:
        """None means that Dask has noticed the worker's death."""
        client, step = self.pool.client, call.step
        inputs = {0: previous.future} if previous else {}
        try:
            await self._anchor(member, step.name)
            for place, shared in call.shared.items():
                inputs[place] = await self._copy_on(member, shared)
        except OSError:
            return None
        tags = filter(None, (step.tag, step.device)) if member.info.tagged else ()
        with ExitStack() as quiet:
            if call.parcel.__sizeof__() > LARGE_CALL_BYTES:  # Dask's advice to scatter is not for our users
                quiet.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}))
            future = client.submit(
                worker.execute,
                call.parcel,
                tuple(inputs),
                *inputs.values(),
                key=f"{step.name}-{uuid.uuid4().hex}",
                workers=[member.address],
                resources=dict.fromkeys(tags, 1) or None,
            )
        with ExitStack() as unless_held:
            unless_held.callback(future.release)
            error = await future.exception()
            if error is not None and not isinstance(error, KilledWorker):
                raise _as_ours(error, step, member)
            if future.status != "finished":
                return None
            if fetch:
                # Before the worker's next step, which could crash and take this result with it.
                results = await client.gather([future], errors="skip")
                return results[0] if results else None
            unless_held.pop_all()
            return _Held(future, member)

    async def _anchor(self, member: Member, name: str) -> None:
        """Keep one key of each name alive. Whenever a name has no task left, the scheduler leaks 5 kB of statistics."""
        if not any(name in other.copies for other in self.pool.members.values()):
            key = f"{name}-{uuid.uuid4().hex}"
            member.copies[name] = (await self.pool.client.scatter({key: 0}, workers=[member.address], timeout=600))[key]

    async def _copy_on(self, member: Member, shared: Shared) -> Future:
        """Each worker has a copy under its own key, which Dask removes even if the driver is killed."""
        if shared not in member.copies:
            key = f"data-{uuid.uuid4().hex}"
            copies = await self.pool.client.scatter({key: shared.parcel}, workers=[member.address], timeout=600)
            member.copies[shared] = copies[key]
        return member.copies[shared]


def _as_ours(error: BaseException, step: Step, member: Member) -> Exception:
    if isinstance(error, worker.StepFailure) and error.is_input_error:
        return InputError(error.message)
    trace = error.trace if isinstance(error, worker.StepFailure) else repr(error)
    return RunError(f"{step.name} failed on worker {member.info.name}:\n{trace.rstrip()}")
