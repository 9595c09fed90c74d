"""Sending values to one worker, so that none outlasts the run. This runs on the Dask client's event loop."""

import asyncio
from typing import Any

from distributed import Client, Future

WORKER_GONE = (OSError, KeyError)  # from `scatter`, before and after the scheduler has noticed


async def scatter(client: Client, values: dict[str, Any], address: str, **options: Any) -> dict[str, Future]:
    """Dask keeps the values of a cancelled scatter while the client lives, so it is left to end, and undone."""
    sending = asyncio.create_task(client.scatter(values, workers=[address], **options))
    try:
        await asyncio.wait([sending])
    except asyncio.CancelledError:
        sending.add_done_callback(_release)
        raise
    return sending.result()


def _release(sending: asyncio.Task[dict[str, Future]]) -> None:
    if not sending.cancelled() and sending.exception() is None:
        for future in sending.result().values():
            future.release()
