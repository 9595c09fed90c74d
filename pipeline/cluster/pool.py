"""Which workers are alive, and which of them are free. Everything here runs on the Dask client's event loop."""

import asyncio
import bisect
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pipeline.cluster import worker
from pipeline.cluster.work import Shared, WorkerInfo
from pipeline.errors import InputError, RunError
from pipeline.runtime import Device, Tag

if TYPE_CHECKING:
    from distributed import Client, Future

ROLL_CALL_SECONDS = 0.25
GRACE_SECONDS = 10  # for a worker that nobody has promised
RESTART_SECONDS = 90  # for one whose nanny is known to be restarting it
SILENCE_SECONDS = 60  # for a scheduler that is connected but does not answer

Wanted = Callable[[WorkerInfo], bool]


@dataclass(eq=False)
class Member:
    """One life of one worker."""

    address: str
    about: worker.Introduction
    death: asyncio.Future[tuple[bool, str]]  # whether it timed out, and what ended it
    busy: bool = False
    copies: dict[Shared | str, "Future"] = field(default_factory=dict)  # shared values, and anchors by step name
    proven: set[Tag | None] = field(default_factory=set)

    @property
    def info(self) -> WorkerInfo:
        return self.about.info


@dataclass(eq=False)
class _Claim:
    wanted: Wanted
    what: str
    depth: int
    preferred: Member | None
    granted: asyncio.Future[Member]
    unserved_since: float | None = None


class Pool:
    def __init__(self, client: "Client", prefix: str = "") -> None:
        self.client = client
        self.members: dict[str, Member] = {}
        self.failure: Exception | None = None
        self.objections: dict[tuple[str, Tag | None], str] = {}  # by name, so that they outlast a restart
        self._prefix = prefix
        self._returning: dict[Member, float] = {}  # dead workers, and until when their successors are expected
        self._strangers: dict[str, asyncio.Task[None] | None] = {}
        self._claims: list[_Claim] = []
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for member in self.members.values():
            self._drop_copies(member)

    def serving(self, tag: Tag | None, device: Device) -> Wanted:
        return lambda info: info.carries(tag, device) and (info.name, tag) not in self.objections

    def roster(self) -> list[WorkerInfo]:
        """The live workers and those about to return. Safe to call from any thread."""
        members = [*self._returning.copy(), *self.members.copy().values()]
        return list({member.info.name: member.info for member in members}.values())

    async def ask(self, address: str, function: Callable[..., Any], *args: Any) -> Any:
        """Call a quick function on a worker's or a nanny's event loop, beside whatever task it runs."""
        return (await self.client.run(function, *args, workers=[address]))[address]

    async def keep_watch(self) -> None:
        try:
            while True:
                await asyncio.sleep(ROLL_CALL_SECONDS)
                await self._roll_call()
        except Exception as error:
            self.failure = RunError(f"The scheduler stopped answering ({error!r}). Check it, then run again.")

    async def assemble(self, names: Collection[str] = ()) -> None:
        """Wait for these workers, and briefly for all that the scheduler lists to introduce themselves."""
        started = time.monotonic()
        while self.failure is None:
            await self._roll_call()
            if introductions := [task for task in self._strangers.values() if task]:
                await asyncio.wait(introductions, timeout=GRACE_SECONDS)
            missing = set(names) - {member.info.name for member in self.members.values()}
            if self.members and not missing:
                break
            patient = missing or self._returning or any(self._strangers.values())
            if time.monotonic() - started > (RESTART_SECONDS if patient else GRACE_SECONDS):
                raise RunError(
                    f"Worker {min(missing)} did not start."
                    if missing
                    else "The scheduler has no workers. Add some: `python -m pipeline cluster --scheduler ADDRESS`."
                )
            await asyncio.sleep(ROLL_CALL_SECONDS)
        if self.failure:
            raise self.failure

    async def acquire(self, wanted: Wanted, what: str, depth: int = 0, preferred: Member | None = None) -> Member:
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

    def release(self, member: Member) -> None:
        member.busy = False
        asyncio.get_running_loop().call_soon(self._grant)  # after the same job has claimed for its next step

    def bury(self, member: Member) -> None:
        if self.members.get(member.address) is member:
            del self.members[member.address]
            self._drop_copies(member)
            self._returning[member] = time.monotonic() + RESTART_SECONDS
            self.spawn(self._hold_inquest(member))

    def _grant(self) -> None:
        free = [member for member in self.members.values() if not member.busy]
        for claim in self._claims:
            if not free:
                break
            able = [] if claim.granted.done() else [member for member in free if claim.wanted(member.info)]
            if able:
                member = claim.preferred if claim.preferred and claim.preferred in able else able[0]
                member.busy = True
                free.remove(member)
                claim.granted.set_result(member)
        self._claims = [claim for claim in self._claims if not claim.granted.done()]

    async def _roll_call(self) -> None:
        known = list(self.members.values())
        listed = await asyncio.wait_for(self.client.nthreads(), SILENCE_SECONDS)
        for member in known:
            if member.address not in listed:
                self.bury(member)
        for address in self._strangers.keys() - listed.keys():
            if introduction := self._strangers.pop(address):
                introduction.cancel()
        for address in listed.keys() - self.members.keys() - self._strangers.keys():
            self._strangers[address] = self.spawn(self._meet(address))
        self._refuse_hopeless_claims()

    def _refuse_hopeless_claims(self) -> None:
        now = time.monotonic()
        self._returning = {member: until for member, until in self._returning.items() if until > now}
        roster = self.roster()
        for claim in self._claims:
            if any(map(claim.wanted, roster)):
                claim.unserved_since = None
            elif claim.unserved_since is None:
                claim.unserved_since = now
            elif now - claim.unserved_since > GRACE_SECONDS and not claim.granted.done():
                remedy = "`python -m pipeline doctor` shows the workers and their tags."
                claim.granted.set_exception(RunError(f"No live worker can run {claim.what}. {remedy}"))

    async def _meet(self, address: str) -> None:
        try:
            about = await self.ask(address, worker.introduce)
        except OSError:  # it has just died, or is too busy to answer: the next roll call tells
            self._strangers.pop(address, None)
            return
        except Exception as error:
            self.failure = incompatible(f"Worker {address}", str(error))
            return
        if conflict := worker.version_conflict(about.version):
            self.failure = incompatible(f"Worker {address}", conflict)
        elif not about.info.name.startswith(self._prefix):
            self._strangers[address] = None
        else:
            self._strangers.pop(address, None)
            self.members[address] = Member(address, about, asyncio.get_running_loop().create_future())
            self._returning = {dead: t for dead, t in self._returning.items() if dead.about.nanny != about.nanny}
            self._grant()

    async def _hold_inquest(self, member: Member) -> None:
        """Ask the nanny what happened. If it does not answer, nobody will restart the worker."""
        verdict = None
        if member.about.nanny:
            with suppress(Exception):
                asking = self.ask(member.about.nanny, worker.read_last_words, member.about.crash_log)
                verdict = await asyncio.wait_for(asking, 5)
        if verdict is None:
            self._returning.pop(member, None)
        timed_out, cause = verdict or (False, "")
        cause = cause or "died: it was killed, perhaps for lack of memory, or its code ended the process"
        member.death.set_result((timed_out, f"worker {member.info.name} {cause}"))

    @staticmethod
    def _drop_copies(member: Member) -> None:
        while member.copies:
            member.copies.popitem()[1].release()


def incompatible(who: str, problem: str) -> InputError:
    return InputError(
        f"{who} cannot run manyfit: {problem}. "
        "Install the same manyfit, Dask and Python for the scheduler and every worker."
    )
