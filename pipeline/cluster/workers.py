"""What the flows see of a cluster."""

import asyncio
import functools
import queue
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pipeline.cluster.hosting import Host
from pipeline.cluster.proofs import Proof, proof_for
from pipeline.cluster.shipping import Parcel
from pipeline.cluster.usage import GpuUsage
from pipeline.cluster.work import Job, Lost, Notify, Shared, Step, WorkerInfo
from pipeline.cluster.worker import has_dashboard
from pipeline.errors import InputError, RunError
from pipeline.runtime import Device, Tag, importing

if TYPE_CHECKING:
    from distributed import Client

    from pipeline.cluster.connection import Connection
    from pipeline.spec.settings import Placement

JOBS_PER_WORKER = 2
JOIN_COMMAND = "`python -m pipeline cluster --scheduler ADDRESS`"
_WORK_OF = {"TRAIN": "networks", "ESTIMATE": "estimators", None: "the items"}


class Workers:
    """A cluster's workers. Nothing imports Dask or waits for them until they are first needed."""

    def __init__(self, placement: "Placement", notify: Notify, host: Host | None, client: "Client | None") -> None:
        self.placement = placement
        self._notify = functools.cache(notify)  # each thing is said once
        self._host = host
        self._given_client = client
        self._usage: GpuUsage | None = None
        self._exit = ExitStack()

    @property
    def client(self) -> "Client":
        return self._connection.client

    @property
    def dashboard_link(self) -> str | None:
        if self._host and not self._host.request.join:
            return self._host.greeting["dashboard"]
        return self.client.dashboard_link if self.client.run_on_scheduler(has_dashboard) else None

    def place(self, tags: Collection[Tag]) -> dict[Tag, Device]:
        """Where each of these stages runs: on the GPUs that prove that they can run it, otherwise on the CPU."""
        proven = self.claim_gpus({tag: proof_for(tag, self.placement.backend) for tag in sorted(tags)})
        return {tag: "GPU" if tag in proven else "CPU" for tag in tags}

    def claim_gpus(self, proofs: Mapping[Tag | None, Proof], *, required: bool = False) -> set[Tag | None]:
        """The tags for which some GPU worker passes its proof. A fallback is announced or, if `required`, refused."""
        named = self.placement.named_gpus
        if self.placement.gpus == "none" or not (proofs or named):
            return set()
        problems = self._start_gpu_workers(proofs)
        if not (named and problems):
            problems += self._connection.finish(self._prove(proofs))
        proven = {tag for tag in proofs if self.count(tag, "GPU")}
        fallen = " and ".join(_WORK_OF[tag] for tag in proofs if tag not in proven)
        if fallen and not problems:
            problems = [f"the cluster has no GPU worker for {fallen}. Add some with {JOIN_COMMAND}"]
        why = " Also, ".join(f"{problem.rstrip('.')}." for problem in dict.fromkeys(problems))
        if named and problems:
            raise InputError(f"--gpus {self.placement.gpus} cannot be used: {why} With --gpus auto, the CPU steps in.")
        if required and fallen:
            raise InputError(f"No GPU can be used: {why}")
        if problems:
            self._notify(f"Running {fallen} on the CPU: {why}" if fallen else f"Not every GPU is used: {why}")
        return proven

    def describe(self) -> list[WorkerInfo]:
        pool = self._connection.pool
        self._connection.finish(pool.assemble())
        described = []
        for info in (member.info for member in pool.members.copy().values()):
            objections = {tag: why for (name, tag), why in pool.objections.copy().items() if name == info.name}
            asked = [tag for tag in self._connection.dispatcher.proofs if info.carries(tag, "GPU")]
            usable = not objections or any(tag not in objections for tag in asked)
            described.append(replace(info, usable=usable, reason="; ".join(dict.fromkeys(objections.values()))))
        return sorted(described, key=lambda info: (info.device, info.host, len(info.name), info.name))

    def count(self, tag: Tag | None, device: Device) -> int:
        """How many workers can run such a step, those that are being restarted included."""
        return len(self._names(tag, device))

    def share(self, value: Any) -> Shared:
        """Wrap a value that many steps need. Its arrays are not copied, so nobody may change them afterwards."""
        return Shared(Parcel.of(value))

    def run(self, next_job: Callable[[], Job | None]) -> Iterator[tuple[Job, Any]]:
        """Yield each job with its result, or with `Lost`, as it ends. `next_job` is asked again after every one."""
        from pipeline.cluster.dispatch import Call

        connection = self._connection
        ended: queue.SimpleQueue[Future[Parcel | Lost]] = queue.SimpleQueue()
        in_flight: dict[Future[Parcel | Lost], Job] = {}
        load: Counter[Device] = Counter()
        try:
            while True:
                while self._has_room(load) and (job := next_job()) is not None:
                    future = connection.start(connection.dispatcher.run(Call.all_of(job)))
                    in_flight[future] = job
                    load[_scarcest_device(job)] += 1
                    future.add_done_callback(ended.put)
                if not in_flight:
                    return
                future = connection.take(ended)
                job = in_flight.pop(future)
                load[_scarcest_device(job)] -= 1
                yield job, _opened(future.result())
        finally:
            for future in in_flight:
                future.cancel()

    def on_each(self, step: Step) -> list[Any]:
        """Run a step once on every worker that can, in parallel. A worker that dies gives `Lost`."""
        from pipeline.cluster.dispatch import Call

        dispatcher, call = self._connection.dispatcher, Call.of(step)
        names: list[str | None] = [*self._names(step.tag, step.device)] or [None]  # nobody: fails like any step
        outcomes = self._connection.finish(_all(dispatcher.run([call], only=name) for name in names))
        return [_opened(outcome) for outcome in outcomes]

    def gpu_usage(self) -> dict[int, dict[str, float]]:
        """For each GPU in use: the most bytes seen in use on the whole card, and its mean utilisation in percent."""
        return self._connection.finish(self._usage.summary()) if self._usage else {}

    def wait(self) -> None:
        """Block until the host or the scheduler ends."""
        connection = self._connection
        with suppress(RunError):
            while True:
                connection.check()
                time.sleep(0.25)

    def close(self) -> None:
        self._exit.close()

    @functools.cached_property
    def _connection(self) -> "Connection":
        with importing():
            from pipeline.cluster.connection import Connection, connect, connect_locally

        client = self._given_client
        if client is None:
            if self._host and not self.placement.scheduler:
                client = connect_locally(self._host.greeting["address"])
            else:
                client = connect(str(self.placement.scheduler))
            self._exit.callback(_close_quietly, client)
        connection = Connection(client, self._host)
        self._exit.callback(connection.close)
        if self._host:
            _ = self._host.greeting  # here, since waiting for it would block the event loop
        connection.finish(connection.open())
        if untagged := sum(not info.tagged for info in connection.pool.roster()):
            self._notify(
                f"{untagged} of the cluster's workers lack manyfit's tags, so each runs one task at a time as a CPU "
                f"worker. For a worker on every core and isolated GPUs, run {JOIN_COMMAND} on each machine."
            )
        return connection

    def _names(self, tag: Tag | None, device: Device) -> list[str]:
        pool = self._connection.pool
        return sorted(info.name for info in filter(pool.serving(tag, device), pool.roster()))

    def _has_room(self, load: Counter[Device]) -> bool:
        return all(jobs < JOBS_PER_WORKER * max(1, self.count(None, device)) for device, jobs in load.items())

    def _start_gpu_workers(self, tags: Collection[Tag | None]) -> list[str]:
        """Returns why GPUs were skipped. A cluster that is not ours keeps the workers that it has."""
        connection = self._connection
        if self._host is None:
            present = {info.gpu for info in connection.pool.roster()}
            absent = [gpu for gpu in self.placement.named_gpus or () if gpu not in present]
            return [f"the cluster has no worker on GPU {gpu}. Add one with {JOIN_COMMAND}" for gpu in absent]
        names, skipped = self._host.add_gpus({tag or "TRAIN" for tag in tags})
        if names:
            connection.finish(connection.pool.assemble(names))
        return skipped

    async def _prove(self, proofs: Mapping[Tag | None, Proof]) -> list[str]:
        """Have every GPU worker prove itself for each of its stages, and return the objections."""
        pool, dispatcher, named = self._connection.pool, self._connection.dispatcher, self.placement.named_gpus
        dispatcher.proofs |= proofs
        trials = []
        for info in pool.roster():
            for tag in (tag for tag in proofs if info.carries(tag, "GPU")):
                if named and info.gpu not in named:
                    pool.objections[info.name, tag] = "--gpus does not name its GPU"
                else:
                    trials.append((info.name, tag))
        await _all(dispatcher.prove(*trial) for trial in trials if trial not in pool.objections)
        if self._usage is None and any(trial not in pool.objections for trial in trials):
            self._usage = GpuUsage(pool)
            pool.spawn(self._usage.keep_sampling())
        return [pool.objections[trial] for trial in sorted(trials) if trial in pool.objections]


async def _all(work: Iterable[Any]) -> list[Any]:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _scarcest_device(job: Job) -> Device:
    """A job with a GPU step counts against the GPUs, or a large CPU pool would pile up inputs in front of them."""
    return "GPU" if any(step.device == "GPU" for step in job.steps) else "CPU"


def _opened(outcome: Parcel | Lost) -> Any:
    return outcome if isinstance(outcome, Lost) else outcome.value


def _close_quietly(client: "Client") -> None:
    with suppress(TimeoutError):
        client.close(timeout=2)
