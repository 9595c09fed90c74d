"""Workers that wait between the runs of one process, for as long as new ones would be no different."""

import atexit
import os
import threading
from dataclasses import replace
from functools import partial

from pipeline.base.messages import Notify
from pipeline.cluster import worker_state
from pipeline.cluster.dask.supervisor.client import Supervisor, surroundings
from pipeline.cluster.dask.supervisor.worker_specs import Request

IDLE_SECONDS = 300
_ANSWER_SECONDS = 5

_lock = threading.Lock()
_waiting: dict[Supervisor, threading.Timer] = {}  # one at most


def keep(supervisor: Supervisor) -> None:
    release()
    timer = threading.Timer(IDLE_SECONDS, release)
    timer.daemon = True
    with _lock:
        _waiting[supervisor] = timer
    timer.start()


def take(request: Request, on_wait: Notify) -> Supervisor | None:
    """The kept workers, if they will do. Otherwise they are stopped."""
    if not (supervisor := _withdrawn()):
        return None
    try:
        is_current = supervisor.alive and supervisor.surroundings == surroundings()
        if is_current and _serves(supervisor.request, request) and _are_as_new(supervisor):
            supervisor.on_wait = on_wait
            return supervisor
    except BaseException:
        supervisor.close()
        raise
    supervisor.close()
    return None


@atexit.register
def release() -> None:
    while supervisor := _withdrawn():
        supervisor.close()


def _withdrawn() -> Supervisor | None:
    with _lock:
        if not _waiting:
            return None
        supervisor, timer = _waiting.popitem()
    timer.cancel()
    return supervisor


def _serves(kept: Request, wanted: Request) -> bool:
    """They can import more later, but Keras takes more room, and remembers what was hidden from it."""

    def essence(request: Request) -> Request:
        return replace(request, most_workers=min(request.most_workers or cores, cores), preload=(), unwanted=())

    cores = os.cpu_count() or 1
    has_its_keras = "keras" in kept.preload and set(kept.unwanted) <= set(wanted.unwanted)
    is_same_use = bool(kept.preload) == bool(wanted.preload)  # `map` may have changed anything in its workers
    return is_same_use and (has_its_keras or "keras" not in wanted.preload) and essence(kept) == essence(wanted)


def _are_as_new(supervisor: Supervisor) -> bool:
    from pipeline.cluster.dask.connection import close_quietly, connect_locally

    try:
        client = connect_locally(supervisor)
    except Exception:  # however they have broken, new ones will do
        return False
    try:
        ask = partial(client.run, worker_state.has_changed, supervisor.started)
        changed = client.sync(ask, callback_timeout=_ANSWER_SECONDS)
    except Exception:
        return False
    finally:
        close_quietly(client)
    return len(changed) == len(supervisor.greeting["workers"]) and not any(changed.values())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)
