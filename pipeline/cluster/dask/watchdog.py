"""Ends workers that will never get to our task, or that leak. Everything here runs on the Dask client's event loop."""

import asyncio
from contextlib import suppress

from pipeline.base.messages import gigabytes
from pipeline.cluster import worker_health
from pipeline.cluster.dask.handles import WorkerHandle
from pipeline.cluster.dask.pool import Pool
from pipeline.cluster.worker_health import WorkerProcess

LOOK_SECONDS = 1.0
ANSWER_SECONDS = 10
LEAK_BYTES = 512 * 2**20
_LOOKS = 3  # that must all find the same trouble
_RISES = 3  # of a worker's memory, to tell a leak from one large allocation


async def watch_task(pool: Pool, handle: WorkerHandle) -> None:
    """Runs beside a task, for as long as that takes."""
    trouble = await _lasting_trouble(pool, handle.process, handle)
    with suppress(OSError):
        await pool.restart(handle, trouble)


async def watch_newcomer(pool: Pool, address: str) -> None:
    """Runs until a worker has introduced itself, which it cannot while an abandoned task holds the GIL."""
    await asyncio.sleep(LOOK_SECONDS)
    with suppress(OSError):
        process = await pool.client.run_on_scheduler(worker_health.locate, address)
        if process.nanny:
            await _lasting_trouble(pool, process, None)
            await pool.ask(process.nanny, worker_health.end_worker, process.pid)


async def restart_if_leaking(pool: Pool, handle: WorkerHandle) -> None:
    """Runs between two jobs. A worker leaks if its memory has risen several times, and has doubled."""
    process, peaks = handle.process, handle.memory_peaks
    with suppress(OSError):
        memory = await asyncio.wait_for(pool.ask(handle.address, worker_health.resident_memory), LOOK_SECONDS)
        if not peaks or memory > peaks[-1] + LEAK_BYTES / 256:
            peaks.append(memory)
        if len(peaks) <= (1 if pool.has_leak else _RISES) or memory - peaks[0] < max(LEAK_BYTES, peaks[0]):
            return
        pool.has_leak = True
        remedy = "It is restarted between batches" if process.nanny else "It has no nanny to restart it"
        limit = gigabytes(LEAK_BYTES)
        pool.notices.put(f"A worker's memory keeps growing, by over {limit} so far: a model may leak. {remedy}.")
        _, running = await _look_at(pool, process)
        if process.nanny and not running:  # which would be another run's task
            await pool.restart(handle, "had grown too large")


async def _lasting_trouble(pool: Pool, process: WorkerProcess, handle: WorkerHandle | None) -> str:
    troubles: list[str] = []
    while not troubles or troubles.count(troubles[-1]) < _LOOKS:
        await asyncio.sleep(LOOK_SECONDS)
        with suppress(OSError):  # nobody answered; the polls tell whether anybody has died
            trouble = await asyncio.wait_for(_trouble(pool, process, handle), ANSWER_SECONDS)
            troubles = [*troubles, trouble] if trouble else []
    return troubles[-1]


async def _look_at(pool: Pool, process: WorkerProcess) -> tuple[bool, str]:
    if not process.nanny:
        return False, ""
    return await pool.ask(process.nanny, worker_health.look_at, process.pid, process.crash_log)


async def _trouble(pool: Pool, process: WorkerProcess, handle: WorkerHandle | None) -> str:
    is_stopped, running = await _look_at(pool, process)
    is_anothers = running not in ("", handle and handle.task)
    if handle:
        handle.is_behind_another = is_anothers
    is_paused, is_abandoned = await pool.client.run_on_scheduler(worker_health.scheduler_view, process.address, running)
    if is_stopped:
        return "was stopped by a signal"
    if is_abandoned and is_anothers:
        name = handle.info.name if handle else process.address
        pool.notices.put(f"Worker {name} is busy with a task that no run waits for. It will be restarted.")
        return "was busy with an abandoned task"
    if is_paused and not running:
        return "was paused by Dask, because its memory is near its limit. Raise the worker's --memory-limit"
    return ""
