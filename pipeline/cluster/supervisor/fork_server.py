"""On Linux, CPU workers are forked from one process that has imported their libraries, and has done nothing else.

So Keras is imported once and not on every core, its pages are shared, and a dead worker is back in a moment.
`multiprocessing` imports this module in that process, and the last lines then do the rest.
"""

import json
import logging
import multiprocessing
import os
import sys
import threading
import time
from contextlib import suppress
from functools import cache

import dask
import psutil

from pipeline.cluster.supervisor.preload import hidden, preload
from pipeline.cluster.worker_specs import Request, WorkerSpec

METHOD = "distributed.worker.multiprocessing-method"
_VARIABLE = "MANYFIT_FORK_SERVER"


def start(request: Request, worker: WorkerSpec) -> None:
    """Returns at once, so that the libraries load while the scheduler starts."""
    if sys.platform != "linux":
        return stop_forking()
    from multiprocessing import forkserver

    os.environ["PYTHONHASHSEED"] = "6640"  # as a nanny sets it for a spawned worker
    libraries = ["pipeline.cluster.supervisor.local", *request.preload]
    os.environ[_VARIABLE] = json.dumps([worker.environment, libraries, request.backend, request.unwanted])
    forkserver.set_forkserver_preload([__name__])
    forkserver.ensure_running()
    del os.environ[_VARIABLE]
    threading.Thread(target=_keep_awake, daemon=True).start()
    dask.config.set({METHOD: "forkserver"})
    return None


@cache
def wait() -> None:
    """Until the libraries are loaded. If that ends the server, each worker meets the cause itself, and reports it."""
    if dask.config.get(METHOD) == "forkserver":
        try:
            multiprocessing.get_context("forkserver").Process(target=os._exit, args=[0]).start()
        except (EOFError, OSError):
            logging.getLogger(__name__).warning("The fork server has ended, so each worker imports its own libraries")
            stop_forking()


def _keep_awake() -> None:
    """A stopped worker is replaced. Replacing a stopped server would end every worker, so it is woken instead."""
    while True:
        time.sleep(5)
        with suppress(psutil.Error):
            for child in psutil.Process().children():
                if child.status() == psutil.STATUS_STOPPED and __name__ in " ".join(child.cmdline()):
                    child.resume()


def stop_forking() -> None:
    """CUDA does not survive a fork. Dask has one setting for all workers."""
    dask.config.set({METHOD: "spawn"})


def _load(environment: dict[str, str], libraries: list[str], backend: str, unwanted: list[str]) -> None:
    os.environ.update(environment)
    with hidden(unwanted):
        for library in libraries:
            preload(library, backend)


if _VARIABLE in os.environ:
    _load(*json.loads(os.environ.pop(_VARIABLE)))
