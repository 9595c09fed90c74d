"""The scheduler and nannies inside the supervisor process."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import dask
import pynvml
from distributed import LocalCluster, Nanny, Worker, WorkerPlugin
from distributed.comm import unparse_host_port

from pipeline.base.role import Tag
from pipeline.cluster.dask import keys
from pipeline.cluster.dask.supervisor import dashboard, fork_server
from pipeline.cluster.dask.supervisor.nanny import WatchfulNanny
from pipeline.cluster.dask.supervisor.preload import preload
from pipeline.cluster.dask.supervisor.worker_specs import Request, WorkerSpec, plan_gpus
from pipeline.cluster.dask.tls import security_for
from pipeline.cluster.gpus.survey import Gpu, has_driver, survey
from pipeline.cluster.jobs import Library
from pipeline.errors import gist

DASK_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.allowed-failures": 0,  # the driver decides what is retried
    "distributed.scheduler.work-stealing": False,  # and where it runs
    "distributed.scheduler.worker-ttl": None,  # a fit may hold the GIL for hours
    "distributed.scheduler.idle-timeout": None,
    "distributed.scheduler.http.routes": [],  # they need no key. The dashboard brings its own
    "distributed.worker.use-file-locking": False,  # the folder is ours alone, and Windows cannot remove a held lock
    "distributed.deploy.lost-worker-timeout": "365 days",  # a slow restart must not lose the worker for good
    "distributed.worker.daemon": False,  # daemons cannot have children, which joblib and data loaders start
    "distributed.worker.lifetime.duration": None,
    "distributed.worker.profile.enabled": False,  # it takes the GIL 100 times a second
    "distributed.worker.http.routes": [],
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,  # it makes every large array a system call
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1h",
    "distributed.admin.system-monitor.gil.enabled": False,
}
GPU_START_TIMEOUT = 90


class LocalWorkers:
    """Starts the CPU pool at once, and GPU workers when the driver knows which stages want them."""

    def __init__(
        self, request: Request, folder: Path, cpu_specs: list[WorkerSpec], gpus: list[Gpu], no_gpu_reason: str
    ) -> None:
        self.request = request
        dask.config.set(DASK_SETTINGS | {"temporary-directory": str(folder)})
        self._key = request.key if request.join else str(keys.new_key(folder))
        self.cpu_specs, self.threads = cpu_specs, cpu_specs[0].role.threads or 1
        self.gpus, self.no_gpu_reason = gpus, no_gpu_reason
        self._gpu_reply: dict[str, Any] = {}
        self.cluster = self._start(folder)

    def greeting(self) -> dict[str, Any]:
        return {
            "address": self.cluster.scheduler_address,
            "key": self._key,
            "workers": [spec.role.name for spec in self.cpu_specs],
            "has_driver": has_driver(),
            "gpus": 0 if self.no_gpu_reason else sum(gpu.usable for gpu in self.gpus),
        }

    def add_gpus(self, tags: Collection[Tag]) -> dict[str, Any]:
        """Start the GPU workers for these stages, unless an earlier call has divided the GPUs already."""
        if self.no_gpu_reason:
            return {"workers": [], "skipped": [self.no_gpu_reason]}
        if self._gpu_reply:
            return self._gpu_reply
        specs, skipped = plan_gpus(self.request, survey()[0], tags, self.threads)  # with the memory that is free now
        if not specs:
            return {"workers": [], "skipped": skipped}
        fork_server.stop_forking()
        errors = self.cluster.add(
            [(spec, self._options(spec) | {"death_timeout": GPU_START_TIMEOUT}) for spec in specs]
        )
        started = []
        for spec, error in zip(specs, errors, strict=True):
            if error:
                skipped.append(f"the worker on GPU {spec.role.gpu} did not start ({gist(error)}). Check `nvidia-smi`")
            else:
                started.append(spec.role.name)
        self._gpu_reply = {"workers": started, "skipped": skipped}
        return self._gpu_reply

    def _options(self, spec: WorkerSpec) -> dict[str, Any]:
        # A GPU worker imports its libraries in its health checks, which set their memory caps first.
        libraries: Sequence[Library] = () if spec.gpu else self.request.preload
        return {
            "name": spec.role.name,
            "nthreads": 1,
            "resources": spec.resources,
            "env": spec.environment,
            "memory_limit": 0,  # a paused worker would wait for ever, since its memory is not Dask's to spill
            "plugins": [Startup(libraries, self.request.backend)],
        } | self._network

    @property
    def _network(self) -> dict[str, Any]:
        """Left to itself, a joined worker listens on every interface, and so does its HTTP server."""
        options: dict[str, Any] = {"security": security_for(self._key)} if self._key else {}
        if host := self.request.host:
            options |= {"host": host, "dashboard_address": unparse_host_port(host, 0)}
        return options

    def _start(self, folder: Path) -> Any:
        workers = [(spec, self._options(spec)) for spec in self.cpu_specs]
        if self.request.join:
            return _Joined(self.request.join, workers)
        options = {
            "host": "127.0.0.1",
            "protocol": "tls",
            **self._network,
            "scheduler_port": self.request.port,
            "dashboard_address": self.request.dashboard or "127.0.0.1:0",
            "scheduler_kwargs": {"dashboard": False},
            "threads_per_worker": 1,
            "memory_limit": 0,
        }
        cluster = self._cuda_cluster(workers, options) or _CpuCluster(workers, options)
        if self.request.dashboard:
            dashboard.mount(cluster.scheduler, self.request.dashboard.rpartition(":")[0])
        keys.announce(folder, cluster.scheduler_address)
        return cluster

    def _cuda_cluster(self, workers: list[tuple[WorkerSpec, dict[str, Any]]], options: dict[str, Any]) -> Any:
        usable = [gpu for gpu in self.gpus if gpu.usable]
        if not usable:
            return None
        try:
            from pipeline.cluster.dask.supervisor.cuda import IsolatedCudaCluster
        except Exception as error:  # a broken CUDA installation fails in many ways
            self.no_gpu_reason = f"dask-cuda cannot be imported ({error}). See docs/how-to/gpus.md"
            return None
        try:
            return IsolatedCudaCluster(usable, workers, options)
        except pynvml.NVMLError as error:  # from its constructor, before it has started anything
            self.no_gpu_reason = f"dask-cuda cannot read the NVIDIA driver ({error}). Check `nvidia-smi`"
            return None


class _CpuCluster(LocalCluster):
    def __init__(self, workers: list[tuple[WorkerSpec, dict[str, Any]]], options: dict[str, Any]) -> None:
        super().__init__(n_workers=0, processes=True, **options)
        for spec, own in workers:
            self.worker_spec[spec.role.name] = {"cls": WatchfulNanny, "options": self.new_spec["options"] | own}
        self.sync(self._await_workers)

    async def _await_workers(self) -> None:
        await self


class _Joined:
    """Nannies for a scheduler that runs elsewhere."""

    def __init__(self, address: str, workers: list[tuple[WorkerSpec, dict[str, Any]]]) -> None:
        self.scheduler_address = address
        self._nannies: list[Nanny] = []
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        for error in filter(None, self.add(workers)):
            raise error

    def add(self, workers: list[tuple[WorkerSpec, dict[str, Any]]]) -> list[BaseException | None]:
        """Gives for each worker the error, if it did not start."""

        async def start(own: dict[str, Any]) -> None:
            self._nannies.append(await WatchfulNanny(self.scheduler_address, **own))

        async def start_all() -> list[BaseException | None]:
            return await asyncio.gather(*(start(own) for _, own in workers), return_exceptions=True)

        return asyncio.run_coroutine_threadsafe(start_all(), self._loop).result()


_PR_SET_PDEATHSIG = 1


class Startup(WorkerPlugin):
    name = "manyfit-startup"

    def __init__(self, libraries: Sequence[Library], backend: str) -> None:
        self.libraries, self.backend = libraries, backend

    def setup(self, worker: Worker) -> None:
        if sys.platform == "linux":
            _die_with_the_supervisor()
        if random := sys.modules.get("numpy.random"):
            random.seed()  # or all forked workers would draw the same numbers
        # On the one task thread: the worker registers at once, and its first task queues behind the imports.
        for library in self.libraries:
            worker.executor.submit(preload, library, self.backend)


def _die_with_the_supervisor() -> None:
    """Dask's own watch is a Python thread, which a task that holds the GIL would block. The kernel's is not."""
    import fcntl

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # our parent may be the fork server
    if supervisor := multiprocessing.parent_process():  # and this pipe's other end is the supervisor's
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(supervisor.sentinel, fcntl.F_SETFL, os.O_ASYNC)
