"""Ends workers that will never get to our task, or that leak. Everything here runs on the Dask client's event loop."""

import asyncio
from contextlib import suppress

from pipeline.cluster import worker_health
from pipeline.cluster.pool import Pool, WorkerHandle
from pipeline.messages import gigabytes

LOOK_SECONDS = 1.0
ANSWER_SECONDS = 10
LEAK_BYTES = 512 * 2**20
_LOOKS = 3  # that must all find the same trouble
_RISES = 3  # of a worker's memory, to tell a leak from one large allocation


async def watch_task(pool: Pool, handle: WorkerHandle) -> None:
    """Runs beside a task, for as long as that takes."""
    troubles: list[str] = []
    while True:
        await asyncio.sleep(LOOK_SECONDS)
        with suppress(OSError):  # nobody answered; the polls tell whether anybody has died
            trouble = await asyncio.wait_for(_trouble(pool, handle), ANSWER_SECONDS)
            troubles = [*troubles, trouble] if trouble else []
            if troubles.count(trouble) >= _LOOKS:
                return await pool.restart(handle, trouble)


async def restart_if_leaking(pool: Pool, handle: WorkerHandle) -> None:
    """Runs between two jobs. A worker leaks if its memory has risen several times, and has doubled."""
    with suppress(OSError):
        memory = await asyncio.wait_for(pool.ask(handle.address, worker_health.resident_memory), LOOK_SECONDS)
        peaks = handle.memory_peaks
        if not peaks or memory > peaks[-1] + LEAK_BYTES / 256:
            peaks.append(memory)
        if len(peaks) <= _RISES or memory - peaks[0] < max(LEAK_BYTES, peaks[0]):
            return
        remedy = "It is restarted between batches" if handle.about.nanny else "It has no nanny to restart it"
        limit = gigabytes(LEAK_BYTES)
        pool.notices.put(f"A worker's memory keeps growing, by over {limit} so far: a model may leak. {remedy}.")
        if handle.about.nanny:
            await pool.restart(handle, "had grown too large")


async def _trouble(pool: Pool, handle: WorkerHandle) -> str:
    about, is_stopped, running = handle.about, False, ""
    if about.nanny:
        is_stopped, running = await pool.ask(about.nanny, worker_health.look_at, about.info.pid, about.crash_log)
    handle.is_behind_another = running not in ("", handle.task)
    is_paused, is_abandoned = await pool.client.run_on_scheduler(worker_health.scheduler_view, handle.address, running)
    if is_stopped:
        return "was stopped by a signal"
    if is_abandoned and handle.is_behind_another:
        pool.notices.put(f"Worker {about.info.name} is busy with a task that no run waits for. It will be restarted.")
        return "was busy with an abandoned task"
    if is_paused and not running:
        return "was paused by Dask, because its memory is near its limit. Raise the worker's --memory-limit"
    return ""
