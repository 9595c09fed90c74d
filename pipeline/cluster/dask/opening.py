"""The ways to get workers: for one run, or standing for many."""

import secrets
import socket
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from pipeline.base.messages import Notify, ignore
from pipeline.base.role import Tag
from pipeline.cluster.dask import kept
from pipeline.cluster.dask.executor import DaskExecutor
from pipeline.cluster.dask.keys import own_cluster_at
from pipeline.cluster.dask.supervisor.client import Supervisor, cannot_listen, check_dashboard, request_for
from pipeline.cluster.gpus.checks import HealthCheck
from pipeline.cluster.jobs import Library
from pipeline.errors import InputError

if TYPE_CHECKING:
    from pipeline.spec.settings import Placement

_LIBRARY_OF: dict[Tag, Library] = {"TRAIN": "keras", "ESTIMATE": "sklearn.linear_model"}


@contextmanager
def open_cluster(
    placement: "Placement",
    notify: Notify,
    client: Any = None,
    preload: Sequence[Library] = (),
    most_workers: int | None = None,
    on_wait: Notify = ignore,
    keeps: bool = False,
) -> Iterator[DaskExecutor]:
    """Start or find workers without waiting for them. On exit others' are left as they were, and ours are stopped.

    Each of our CPU workers imports the `preload` libraries as it starts. `most_workers` is how many the work can use.
    With `keeps`, ours wait for this process's next run.
    """
    if client is not None or placement.scheduler:
        _check_existing(placement, client, notify)
        with closing(DaskExecutor(placement, notify, on_wait, None, client)) as workers:
            yield workers
        return
    request = request_for(placement, preload, most_workers=most_workers, unwanted=_unwanted(placement, preload))
    supervisor = kept.take(request, on_wait) if keeps else None
    if not supervisor:
        check_dashboard(placement, notify)
        supervisor = Supervisor(request, on_wait)
    with ExitStack() as stack:
        stack.callback(supervisor.close)
        with closing(DaskExecutor(placement, notify, on_wait, supervisor, None)) as workers:
            yield workers
        if keeps and not supervisor.has_gpu_workers:  # after an error, they may still be busy
            stack.pop_all()
            kept.keep(supervisor)


def _unwanted(placement: "Placement", preload: Sequence[Library]) -> list[str]:
    """A third of Keras's import goes to these, for sound, notebooks, plots, TFLite and its scikit-learn wrappers."""
    wanted = {placement.backend, *(library.partition(".")[0] for library in preload)}
    return [name for name in ("scipy.signal", "IPython", "matplotlib", "jax", "sklearn") if name not in wanted]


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


@contextmanager
def standing_cluster(
    placement: "Placement",
    tags: Collection[Tag],
    *,
    notify: Notify,
    checks: Mapping[Tag, HealthCheck] = {},
    port: int = 0,
    host: str | None = None,
) -> Iterator[DaskExecutor]:
    """A CPU pool and GPU workers for `tags`, on a scheduler of their own or joined to `placement.scheduler`."""
    preload = [library for tag, library in _LIBRARY_OF.items() if tag in tags and tag not in checks]
    with ExitStack() as stack:
        client = None
        if placement.scheduler:
            from pipeline.cluster.dask.connection import address_towards, close_quietly, connect

            if port:
                raise InputError("--port is for a scheduler of our own, and --scheduler joins another. Remove one.")
            if host and (problem := cannot_listen(host, 0)):
                raise InputError(f"Workers cannot listen on {host}: {problem}. Give --host an address of this machine.")
            client = connect(placement.scheduler)
            stack.callback(close_quietly, client)
            address = client.scheduler.address
            prefix = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(2)}-"
            key = str(own.key) if (own := own_cluster_at(address)) else None
            host = host or address_towards(address)
            request = request_for(placement, preload, join=address, key=key, host=host, prefix=prefix)
        else:
            if host:
                raise InputError("--host is where joined workers listen. Add --scheduler, or remove it.")
            if problem := cannot_listen("127.0.0.1", port):
                raise InputError(f"The scheduler cannot listen on port {port}: {problem}. Choose another --port.")
            check_dashboard(placement, notify)
            request = request_for(placement, preload, port=port)
        supervisor = stack.enter_context(closing(Supervisor(request, notify)))
        workers = stack.enter_context(closing(DaskExecutor(placement, notify, notify, supervisor, client)))
        workers.place([tag for tag in _LIBRARY_OF if tag in tags], checks=checks)
        workers.describe()  # returns once every worker is up
        yield workers
