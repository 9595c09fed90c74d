"""Workers that stay up between runs."""

import secrets
import socket
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING

from pipeline.cluster.hosting import Host, cannot_listen, check_dashboard, request_for
from pipeline.cluster.work import Library, Notify
from pipeline.cluster.workers import Workers
from pipeline.errors import InputError
from pipeline.runtime import Tag

if TYPE_CHECKING:
    from pipeline.spec.settings import Placement

_LIBRARY_OF: dict[Tag, Library] = {"TRAIN": "keras", "ESTIMATE": "sklearn"}


@contextmanager
def standing_cluster(
    placement: "Placement", tags: Collection[Tag], *, notify: Notify, port: int = 0
) -> Iterator[Workers]:
    """A CPU pool and GPU workers for `tags`, on a scheduler of their own or joined to `placement.scheduler`."""
    preload = [library for tag, library in _LIBRARY_OF.items() if tag in tags]
    with ExitStack() as stack:
        client = None
        if placement.scheduler:
            from pipeline.cluster.connection import connect

            if port:
                raise InputError("--port is for a scheduler of our own, and --scheduler joins another. Remove one.")
            client = stack.enter_context(closing(connect(placement.scheduler)))
            prefix = f"{socket.gethostname().partition('.')[0]}-{secrets.token_hex(2)}-"
            request = request_for(placement, preload, join=client.scheduler.address, prefix=prefix)
        else:
            if problem := cannot_listen("127.0.0.1", port):
                raise InputError(f"The scheduler cannot listen on port {port}: {problem}. Choose another --port.")
            check_dashboard(placement, notify)
            request = request_for(placement, preload, port=port)
        host = stack.enter_context(closing(Host(request)))
        workers = stack.enter_context(closing(Workers(placement, notify, host, client)))
        workers.place([tag for tag in _LIBRARY_OF if tag in tags])
        workers.describe()  # returns once every worker is up
        yield workers
