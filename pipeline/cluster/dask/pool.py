"""Which workers are alive, and which of them are free. Everything here runs on the Dask client's event loop."""

import asyncio
import bisect
import itertools
import queue
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.base.messages import plain_list
from pipeline.base.role import Device, Tag
from pipeline.cluster import worker_health, worker_process
from pipeline.cluster.dask.handles import WorkerHandle
from pipeline.cluster.jobs import WorkerInfo
from pipeline.errors import InputError, RunError

if TYPE_CHECKING:
    from distributed import Client

POLL_SECONDS = 0.25
_TICKS_WHEN_SETTLED = 4  # between two polls, each of which costs the driver a few small fits
GRACE_SECONDS = 10  # for a worker that nobody has promised
RESTART_SECONDS = 90  # for one whose nanny is known to be restarting it
REPLACEMENT_SECONDS = 60  # for any worker at all, when the last has left
QUEUE_SECONDS = 30 * 60  # for workers that a queue has yet to start
SILENCE_SECONDS = 60  # for a scheduler that is connected but does not answer
_JOB_END_SECONDS = 3  # by which a nanny may outlive its worker, when their job is ended

_UNEXPLAINED = "died: it was killed, perhaps for lack of memory, or its code ended the process"
_GONE = "has left the cluster: its job has ended, or its machine cannot be reached"
_ADD_WORKERS = "Add some: `manyfit cluster --scheduler ADDRESS`."

Wanted = Callable[[WorkerInfo], bool]


@dataclass(eq=False)
class _Claim:
    wanted: Wanted
    what: str
    depth: int
    preferred: WorkerHandle | None
    granted: asyncio.Future[WorkerHandle]
    unserved_since: float | None = None


class Pool:
    """`watch` runs beside each introduction of a worker, and is given its address."""

    def __init__(
        self, client: "Client", prefix: str, watch: Callable[["Pool", str], Coroutine[Any, Any, None]]
    ) -> None:
        self.client = client
        self.handles: dict[str, WorkerHandle] = {}
        self.failure: Exception | None = None
        self.gpu_failures: dict[tuple[str, Tag | None], str] = {}  # by name, so that they outlast a restart
        self.notices: queue.SimpleQueue[str] = queue.SimpleQueue()  # for the driver's thread to pass on
        self.waits: queue.SimpleQueue[str] = queue.SimpleQueue()  # likewise
        self.on_arrival: Callable[[], None] = lambda: None  # of a worker
        self.is_adaptive = False
        self.rested: set[str] = set()  # workers that get no work, for want of memory
        self.has_leak = False
        self._prefix, self._watch = prefix, watch
        self._restarting: dict[WorkerHandle, float] = {}  # dead workers, and until when their successors are expected
        self._unintroduced: dict[str, asyncio.Task[None] | None] = {}
        self._claims: list[_Claim] = []
        self._tasks: set[asyncio.Task[Any]] = set()
        self._has_jobs = False  # some worker has run in a batch system's job
        self._is_queueing = False

    @property
    def demand(self) -> int:
        """How many workers have a step to run right now."""
        return sum(handle.busy for handle in self.handles.values())

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for handle in self.handles.values():
            handle.drop_copies()

    def serving(self, tag: Tag | None, device: Device) -> Wanted:
        def serves(info: WorkerInfo) -> bool:
            return (
                info.carries(tag, device) and (info.name, tag) not in self.gpu_failures and info.name not in self.rested
            )

        return serves

    def roster(self) -> list[WorkerInfo]:
        """The live workers and those about to return. Safe to call from any thread."""
        handles = [*self._restarting.copy(), *self.handles.copy().values()]
        return list({handle.info.name: handle.info for handle in handles}.values())

    def awaited(self) -> str:
        """What the run is waiting for. Safe to call from any thread."""
        busy = [handle for handle in self.handles.copy().values() if handle.busy]
        steps = [f"{each.step} on {each.info.name}{', behind another run' * each.is_behind_another}" for each in busy]
        steps += [f"worker {handle.info.name} to restart" for handle in self._restarting.copy()]
        if self._is_queueing:
            return "the cluster to start workers"
        return plain_list(
            steps or [f"a worker for {claim.what}" for claim in self._claims[:1]] or ["the workers to answer"]
        )

    async def restart(self, handle: WorkerHandle, reason: str) -> None:
        """Have the worker's nanny end it. One without a nanny is only taken for dead."""
        handle.restart_reason = reason
        if handle.process.nanny:
            await self.ask(handle.process.nanny, worker_health.end_worker, handle.info.pid)
        self.mark_dead(handle)

    async def ask(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call a quick function on a worker's or a nanny's event loop, beside whatever task it runs."""
        return (await self.client.run(function, *args, workers=[address]))[address]

    async def keep_polling(self) -> None:
        try:
            for tick in itertools.count():
                await asyncio.sleep(POLL_SECONDS)
                is_settled = self.handles and not (self._unintroduced or self._restarting)
                if not is_settled or tick % _TICKS_WHEN_SETTLED == 0:
                    await self._poll()
        except Exception as error:
            self.failure = RunError(f"The scheduler stopped answering ({error!r}). Check it, then run again.")

    async def keep_watching_for_scaling(self) -> None:
        seconds = POLL_SECONDS
        while not self.is_adaptive:
            self.is_adaptive = await self.client.run_on_scheduler(worker_health.is_adaptive)
            await asyncio.sleep(seconds := min(2 * seconds, GRACE_SECONDS / 2))

    async def assemble(self, names: Collection[str] = ()) -> None:
        """Wait for these workers, and briefly for all that the scheduler lists to introduce themselves."""
        started = time.monotonic()
        while self.failure is None:
            await self._poll()
            if introductions := [task for task in self._unintroduced.values() if task]:
                await asyncio.wait(introductions, timeout=GRACE_SECONDS)
            missing = set(names) - {handle.info.name for handle in self.handles.values()}
            if self.handles and not missing:
                break
            patient = missing or self._restarting or any(self._unintroduced.values())
            patience = max(self._wait_for_a_queue(), RESTART_SECONDS if patient else GRACE_SECONDS)
            if time.monotonic() - started > patience:
                if missing:
                    raise RunError(f"Worker {min(missing)} did not start.")
                if any(self._unintroduced.values()):
                    raise RunError("No worker answers. Another run's fits may hold them all; try again when it ends.")
                raise self._without_workers()
            await asyncio.sleep(POLL_SECONDS)
        if self.failure:
            raise self.failure

    async def acquire(
        self, wanted: Wanted, what: str, depth: int = 0, preferred: WorkerHandle | None = None
    ) -> WorkerHandle:
        """A free worker. Later steps go first, so that jobs finish and their intermediate results are released."""
        claim = _Claim(wanted, what, depth, preferred, asyncio.get_running_loop().create_future())
        bisect.insort(self._claims, claim, key=lambda waiting: -waiting.depth)
        self._grant()
        try:
            return await claim.granted
        except asyncio.CancelledError:
            if not claim.granted.cancelled() and claim.granted.exception() is None:
                self.release(claim.granted.result())
            raise

    def release(self, handle: WorkerHandle) -> None:
        handle.busy = False
        asyncio.get_running_loop().call_soon(self._grant)  # after the same job has claimed for its next step

    def mark_dead(self, handle: WorkerHandle) -> None:
        if self.handles.get(handle.address) is handle:
            del self.handles[handle.address]
            handle.drop_copies()
            self._restarting[handle] = time.monotonic() + RESTART_SECONDS
            self.spawn(self._diagnose_exit(handle))

    def _grant(self) -> None:
        free = [handle for handle in self.handles.values() if not handle.busy]
        for claim in self._claims:
            if not free:
                break
            able = [] if claim.granted.done() else [handle for handle in free if claim.wanted(handle.info)]
            if able:
                handle = claim.preferred if claim.preferred and claim.preferred in able else able[0]
                handle.busy = True
                free.remove(handle)
                claim.granted.set_result(handle)
        self._claims = [claim for claim in self._claims if not claim.granted.done()]

    async def _poll(self) -> None:
        known = list(self.handles.values())
        listed = await asyncio.wait_for(self._listed(), SILENCE_SECONDS)
        for handle in known:
            if handle.address not in listed:
                self.mark_dead(handle)
        for address in self._unintroduced.keys() - listed.keys():
            if introduction := self._unintroduced.pop(address):
                introduction.cancel()
        for address in listed.keys() - self.handles.keys() - self._unintroduced.keys():
            self._unintroduced[address] = self.spawn(self._introduce(address))
        self._refuse_unservable_claims()

    async def _listed(self) -> dict[str, int]:
        try:
            return await self.client.nthreads()
        except OSError:  # one connection can drop while the scheduler lives, as under TLS with OpenSSL 3.6
            return await self.client.nthreads()

    def _refuse_unservable_claims(self) -> None:
        now = time.monotonic()
        self._restarting = {handle: until for handle, until in self._restarting.items() if until > now}
        roster = self.roster()
        for claim in self._claims:
            if any(map(claim.wanted, roster)):
                claim.unserved_since = None
            elif claim.unserved_since is None:
                claim.unserved_since = now
            elif not claim.granted.done() and (refusal := self._refusal(claim, now - claim.unserved_since)):
                claim.granted.set_exception(refusal)

    def _refusal(self, claim: _Claim, waited: float) -> RunError | None:
        if not self.roster():
            return self._without_workers() if waited > (self._wait_for_a_queue() or REPLACEMENT_SECONDS) else None
        remedy = "`manyfit doctor` shows the workers and their tags."
        return RunError(f"No live worker can run {claim.what}. {remedy}") if waited > GRACE_SECONDS else None

    def _wait_for_a_queue(self) -> float:
        """How long workers are worth waiting for, if there are none and something is likely to start some."""
        is_asked_for = getattr(self.client.cluster, "plan", None)
        if self.handles or not (self.is_adaptive or self._has_jobs or is_asked_for):
            return 0
        if not self._is_queueing:
            self._is_queueing = True
            self.waits.put(
                f"The cluster has no workers. Waiting up to {QUEUE_SECONDS // 60} minutes for some to start."
            )
        return QUEUE_SECONDS

    def _without_workers(self) -> RunError:
        if self._is_queueing:
            return RunError(f"No worker has started in {QUEUE_SECONDS // 60} minutes. Check the queue, and its logs.")
        return RunError(f"The scheduler has no workers. {_ADD_WORKERS}")

    async def _introduce(self, address: str) -> None:
        watch = self.spawn(self._watch(self, address))
        try:
            about = await self.ask(address, worker_process.introduce)
        except OSError:  # it has just died, or is too busy to answer: the next poll tells
            self._unintroduced.pop(address, None)
            return
        except Exception as error:
            self.failure = incompatible(f"Worker {address}", str(error))
            return
        finally:
            watch.cancel()
        if conflict := worker_process.version_conflict(about.version):
            self.failure = incompatible(f"Worker {address}", conflict)
        elif not about.info.name.startswith(self._prefix):
            self._unintroduced[address] = None
        else:
            self._unintroduced.pop(address, None)
            self.handles[address] = WorkerHandle(address, about, asyncio.get_running_loop().create_future())
            self._restarting = {
                dead: t for dead, t in self._restarting.items() if dead.process.nanny != about.process.nanny
            }
            self._has_jobs |= about.is_in_a_job
            self._is_queueing = False
            self._grant()
            self.on_arrival()

    async def _diagnose_exit(self, handle: WorkerHandle) -> None:
        """Ask the nanny what happened. If it does not answer, nobody will restart the worker."""
        found = await self._ask_about_exit(handle)
        if found and not found.cause and handle.about.is_in_a_job:
            await asyncio.sleep(_JOB_END_SECONDS)
            found = await self._ask_about_exit(handle)
        if found is None:
            self._restarting.pop(handle, None)
            found = worker_health.Exit(cause=_GONE if handle.process.nanny else "")
        cause = handle.restart_reason or found.cause or _UNEXPLAINED
        handle.death.set_result(found._replace(cause=f"worker {handle.info.name} {cause}"))

    async def _ask_about_exit(self, handle: WorkerHandle) -> worker_health.Exit | None:
        if handle.process.nanny:
            with suppress(Exception):
                asking = self.ask(handle.process.nanny, worker_health.after_exit, handle.process.crash_log)
                return await asyncio.wait_for(asking, 5)
        return None


def incompatible(who: str, problem: str) -> InputError:
    return InputError(
        f"{who} cannot run manyfit: {problem}. "
        "Install the same manyfit, Dask and Python for the scheduler and every worker."
    )
