"""Getting workers for a run: our own, those of a scheduler, or those of a client."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from pipeline.cluster.hosting import Host, check_dashboard, request_for
from pipeline.cluster.work import Library, Notify
from pipeline.cluster.workers import Workers
from pipeline.errors import InputError

if TYPE_CHECKING:
    from pipeline.spec.settings import Placement

__all__ = ["Workers", "open_workers"]


@contextmanager
def open_workers(
    placement: "Placement",
    *,
    notify: Notify,
    client: Any = None,
    preload: Sequence[Library] = (),
    most_workers: int | None = None,
) -> Iterator[Workers]:
    """Start or find workers without waiting for them. On exit ours are stopped, and others' left as they were.

    Each of our CPU workers imports the `preload` libraries as it starts. `most_workers` is how many the work can use.
    """
    with ExitStack() as stack:
        host = None
        if client is None and placement.scheduler is None:
            check_dashboard(placement, notify)
            host = stack.enter_context(closing(Host(request_for(placement, preload, most_workers=most_workers))))
        else:
            _check_existing(placement, client, notify)
        yield stack.enter_context(closing(Workers(placement, notify, host, client)))


def _check_existing(placement: "Placement", client: Any, notify: Notify) -> None:
    if client is not None:
        from distributed import Client

        if placement.scheduler:
            raise InputError("Both a client and a scheduler address were given. Remove one.")
        if not isinstance(client, Client) or client.asynchronous or client.status != "running":
            raise InputError(f"client= must be an open, synchronous distributed.Client, not {client!r}.")
    sizes = {"--cpu-workers": placement.cpu_workers, "--gpu-memory": placement.gpu_memory}
    sizes["--workers-per-gpu"] = placement.workers_per_gpu - 1
    if ignored := [flag for flag, value in sizes.items() if value]:
        notify(f"Ignoring {' and '.join(ignored)}: an existing cluster keeps the workers that it was started with.")
