"""What runs inside a worker. The scheduler and the nannies import this too, so it stays light."""

import faulthandler
import functools
import importlib.metadata
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from pipeline.base.files import patiently
from pipeline.base.role import current_role, keep_to
from pipeline.base.threads import on_event_loop
from pipeline.cluster import worker_state
from pipeline.cluster.calls import run_call
from pipeline.cluster.countdown import Countdown
from pipeline.cluster.jobs import WorkerInfo
from pipeline.cluster.serialization import Pickled
from pipeline.cluster.worker_health import GAVE_UP, OWNER_VARIABLE, WorkerProcess, crash_log_beside
from pipeline.errors import InputError

# Seeds and Keras's state belong to the process, so even a worker with many threads runs one step at a time.
_one_at_a_time = threading.Lock()
_JOB_VARIABLES = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "SGE_TASK_ID")


@dataclass
class _Running:
    worker: str | None = None
    folder: str | None = None
    crash_log: IO[str] | None = None
    countdown: Countdown | None = None


_running = _Running()


@dataclass(frozen=True)
class WorkerDetails:
    info: WorkerInfo
    version: str | None
    process: WorkerProcess
    is_in_a_job: bool  # of a batch system, whose queue may start another
    memory_limit: int  # Dask's, or 0


def whereabouts() -> tuple[str, int | None]:
    """This worker's name, and the number of the GPU that it was given."""
    role = current_role()
    return _running.worker or role.name, role.gpu


def scratch_folder() -> Path:
    """This worker's own, which Dask clears. A value that arrives from another worker does so outside any task."""
    from distributed import get_worker

    with suppress(ValueError):
        return Path(get_worker().local_directory)
    return Path(_running.folder or tempfile.gettempdir())


@contextmanager
def deadline(seconds: float | None, *, required: bool = True, counts_imports: bool = True) -> Iterator[None]:
    """End this worker if the block takes longer, which its job reports as `timed_out`. Of two, the outer one holds.

    A worker without a nanny cannot be ended. It refuses a `required` deadline, and ignores any other.
    """
    if seconds is None or _running.countdown or (_running.crash_log is None and not required):
        yield
        return
    if _running.crash_log is None:
        raise InputError(
            f"--fit-timeout stops a fit by ending its process, and worker {whereabouts()[0]} has no nanny to restart "
            "it. Start workers as processes, without --no-nanny, or remove --fit-timeout."
        )
    try:
        with Countdown(seconds, _running.crash_log, counts_imports=counts_imports) as _running.countdown:
            yield
    finally:
        _running.countdown = None


def as_an_import() -> AbstractContextManager[None]:
    """For a block that is to count against the deadline only if imports do."""
    return _running.countdown.importing() if _running.countdown else nullcontext()


def end_this_worker(cause: str) -> None:
    """End this worker, if it has a nanny to start another. Its job is then lost, for this `cause`."""
    if _running.crash_log:
        print(f"{GAVE_UP}{cause}", file=_running.crash_log, flush=True)
        os._exit(1)


def execute(call: Pickled, places: tuple[int, ...], *inputs: Pickled | list[Pickled]) -> Pickled | list[Pickled]:
    """The Dask task of one step."""
    from distributed import get_worker

    worker = get_worker()
    with _one_at_a_time, _as_worker(worker), _recording_crashes(worker, str(worker.get_current_task())):
        on_event_loop.set(worker.loop.add_callback)
        if worker.nanny:  # so the process is the worker's own
            keep_to(threads=worker.state.nthreads, memory=worker.memory_manager.memory_limit)
        worker_state.first_settings()
        return run_call(call, places, inputs, (BaseException,))  # SystemExit would take the worker with it


@functools.cache
def version() -> str | None:
    """None in a checkout that was never installed."""
    try:
        return importlib.metadata.version("manyfit")
    except importlib.metadata.PackageNotFoundError:
        return None


def has_dashboard(dask_scheduler: Any) -> bool:
    """Every scheduler serves HTTP and advertises a dashboard's port, whether or not a dashboard is mounted there."""
    return bool(dask_scheduler.http_application.applications)


def version_conflict(theirs: str | None) -> str:
    ours = version()
    return f"it has version {theirs}, and this process has {ours}" if ours and theirs and ours != theirs else ""


def introduce(dask_worker: Any) -> WorkerDetails:
    role = current_role()
    info = WorkerInfo(
        name=_name(dask_worker),
        pid=os.getpid(),
        host=socket.gethostname(),
        cuda_visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        resources=dict(dask_worker.state.total_resources),
        threads=role.threads,
        gpu=role.gpu,
        network_memory=role.network_memory,
        estimator_memory=role.estimator_memory,
    )
    _running.folder = dask_worker.local_directory
    crash_log = crash_log_beside(dask_worker.local_directory)
    process = WorkerProcess(dask_worker.address, dask_worker.nanny, info.pid, crash_log)
    is_in_a_job = any(name in os.environ for name in _JOB_VARIABLES)
    return WorkerDetails(info, version(), process, is_in_a_job, dask_worker.memory_manager.memory_limit or 0)


def _name(dask_worker: Any) -> str:
    # A worker without a name goes by its address, which changes when it restarts. Its nanny's does not.
    unnamed = dask_worker.name == dask_worker.address
    return str(dask_worker.nanny if unnamed and dask_worker.nanny else dask_worker.name)


@contextmanager
def _as_worker(worker: Any) -> Iterator[None]:
    """Only for the step, since a worker's process may also be the caller's."""
    _running.worker = _name(worker)
    try:
        yield
    finally:
        _running.worker = None


@contextmanager
def _recording_crashes(worker: Any, task: str) -> Iterator[None]:
    """Keep a file open with the task's key, and for faulthandler's report. It stays behind if the process dies."""
    if not worker.nanny:
        yield
        return
    path, already_enabled = Path(crash_log_beside(worker.local_directory)), faulthandler.is_enabled()
    try:
        with path.open("w") as _running.crash_log:
            print(task, file=_running.crash_log, flush=True)
            os.environ[OWNER_VARIABLE] = str(path)
            if not already_enabled:
                faulthandler.enable(_running.crash_log)
            yield
    finally:
        if not already_enabled:
            faulthandler.disable()
        _running.crash_log = None
        with suppress(FileNotFoundError):
            patiently(path.unlink)  # the watchdog may be reading it
