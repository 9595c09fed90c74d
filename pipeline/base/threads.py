"""Keeping other threads, and the garbage collector, out of the way."""

import gc
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_MOST_THREADS = 8  # more would mostly wait for the GIL
_LONGEST_HOLD_SECONDS = 30  # well within the time after which a scheduler gives a silent worker up


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector. Imports make no garbage, and looking for some slows them by a fifth."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


# On a worker: runs a function on Dask's event loop. Set for each step.
on_event_loop: ContextVar[Callable[[Callable[[], None]], Any] | None] = ContextVar("on_event_loop", default=None)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Hold the worker's event loop still, from seeding `random` until a model has drawn its seeds.

    Dask draws from the same generator on that thread, to size messages and to time retries. One such draw in the
    middle of a build would give the fit other starting weights.
    """
    held, released = threading.Event(), threading.Event()

    def hold() -> None:
        held.set()
        released.wait(_LONGEST_HOLD_SECONDS)

    try:
        if schedule := on_event_loop.get():
            schedule(hold)
            held.wait(_LONGEST_HOLD_SECONDS)
        yield
    finally:
        released.set()


def own_threads() -> int:
    """For work that the caller's process does without the GIL."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MOST_THREADS)


def in_new_thread(function: Callable[[], T]) -> T:
    """Call `function` without the state that Keras and scikit-learn keep for each thread, and leave none behind."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()
