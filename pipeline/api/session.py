"""What every call of the API shares: messages in Python's terms, and the warm cluster in force."""

import logging
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from pipeline.api.wording import for_python, in_python_terms
from pipeline.cluster.executor import Executor
from pipeline.errors import InputError
from pipeline.execution.session import Observer, Session
from pipeline.spec.settings import Placement

log = logging.getLogger("manyfit")
log.parent = logging.getLogger("pipeline")  # the package has both names, so either serves to configure it

# The cluster of the innermost `with start_cluster():`, which calls use unless they say otherwise.
warm_cluster: ContextVar[Any] = ContextVar("warm_cluster", default=None)


class Logged(Observer):
    """Sends notices to the `manyfit` logger at level INFO, and long waits at WARNING, which Python shows."""

    def __init__(self) -> None:
        self.warnings: list[str] = []

    def warning(self, message: str) -> None:
        self.warnings.append(message)

    def waiting(self, message: str) -> None:
        log.warning(message)

    def workers(self, workers: Executor, chains: Mapping[str, str]) -> None:
        if workers.log:
            log.info("What the workers print goes to %s", workers.log)

    def notice(self, message: str) -> None:
        log.info(in_python_terms(message))


@contextmanager
def in_callers_process() -> Iterator[None]:
    """Word errors for Python, and put back the state of `random`, from which Dask's client draws."""
    state = random.getstate()
    try:
        yield
    except InputError as error:
        raise for_python(error) from error.__cause__
    finally:
        random.setstate(state)


def with_cluster_defaults(settings: Mapping[str, Any], client: Any) -> tuple[dict[str, Any], Any]:
    """The settings and the Dask client for a call. A warm cluster of ours lends its backend."""
    cluster = warm_cluster.get() if client is None and not settings.get("scheduler") else client
    if getattr(warm := warm_cluster.get(), "client", False) is cluster:
        cluster = warm
    if hasattr(cluster, "placement"):
        return {"backend": cluster.placement.backend, **settings}, cluster.client
    return dict(settings), cluster


@contextmanager
def session_for(placement: Placement, client: Any, *, inline: bool = False) -> Iterator[Session]:
    """A session whose warnings end up as Python's, pointing at the caller's line."""
    observer = Logged()
    session = Session(placement, observer, client, inline=inline, keeps=True)
    try:
        with session:
            yield session
    finally:  # a warning often holds the cause of an error that follows
        for message in observer.warnings:
            warnings.warn(in_python_terms(message), stacklevel=4)
