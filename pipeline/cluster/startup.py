"""What a worker that manyfit started does first, and again after every restart."""

import ctypes
import gc
import logging
import signal
import sys
from collections.abc import Sequence
from typing import Any

from distributed import Worker, WorkerPlugin

from pipeline.cluster.work import Library
from pipeline.runtime import importing

_PR_SET_PDEATHSIG = 1


class Startup(WorkerPlugin):
    name = "manyfit-startup"

    def __init__(self, libraries: Sequence[Library], backend: str) -> None:
        self.libraries, self.backend = libraries, backend

    def setup(self, worker: Worker) -> None:
        if sys.platform == "linux":
            # Dask's own watch on the parent is a Python thread, which a task that holds the GIL would block.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        # On the one task thread: the worker registers at once, and its first task queues behind the imports.
        for library in self.libraries:
            worker.executor.submit(_preload, library, self.backend)


def _preload(library: Library, backend: Any) -> None:
    try:
        if library == "keras":
            from pipeline.training.loading import load_keras

            load_keras(backend)
        else:
            with importing():
                import sklearn.linear_model  # noqa: F401

                gc.freeze()
    except Exception:
        logging.getLogger(__name__).exception("Could not preload %s; the task that needs it will say why", library)
