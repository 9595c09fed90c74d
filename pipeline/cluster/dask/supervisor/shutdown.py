"""Killing the workers for good: they hold nothing worth saving, and a graceful close takes seconds or hangs."""

import multiprocessing
import threading
from contextlib import suppress

import psutil

has_begun = threading.Event()  # after which no nanny replaces its worker


def kill_workers() -> None:
    has_begun.set()
    workers: list[psutil.Process] = []
    doomed: list[psutil.Process] = []
    for child in multiprocessing.active_children():
        with suppress(psutil.Error):
            workers.append(psutil.Process(child.pid))
            doomed += [workers[-1], *workers[-1].children(recursive=True)]
    for process in doomed:
        with suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(workers, timeout=2)
