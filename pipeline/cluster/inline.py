"""The executor that is this process: one worker, on the CPU."""

import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import lru_cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from pipeline.base.role import Device, Tag
from pipeline.base.seeds import seeded
from pipeline.cluster.calls import Call, StepFailure, run_call
from pipeline.cluster.executor import Deal, Executor, Gather
from pipeline.cluster.gpus.checks import HealthCheck
from pipeline.cluster.jobs import Devices, Job, Step, WorkerInfo
from pipeline.cluster.serialization import Pickled
from pipeline.cluster.worker_process import whereabouts
from pipeline.data.io.pieces import FramePiece
from pipeline.data.memory import Room
from pipeline.training.keras.setup import visiting

one_at_a_time = threading.RLock()  # seeds and Keras's state belong to the process


@contextmanager
def open_inline(*, as_a_worker: bool = False) -> Iterator["InlineExecutor"]:
    """The caller's random generators and Keras are left as they were."""
    with one_at_a_time if as_a_worker else nullcontext(), seeded(0), visiting():
        yield InlineExecutor(_like_a_worker if as_a_worker else nullcontext)


@contextmanager
def _like_a_worker() -> Iterator[None]:
    """With one thread, and without the caller's choices of what is an error."""
    quiet = warnings.catch_warnings(action="ignore")
    with quiet, np.errstate(all="warn", under="ignore"), _thread_pools(len(sys.modules)).limit(limits=1):
        yield


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Looking for them takes longer than a small fit, and only an import brings another."""
    return ThreadpoolController()


class InlineExecutor(Executor):
    """Everything is pickled as it would be for a worker, so that what works here works there."""

    def __init__(self, surroundings: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._surroundings = surroundings

    def run(self, next_job: Callable[[], Job | None]) -> Iterator[tuple[Job, Any]]:
        while job := next_job():
            with self._surroundings():
                results = _results_of(job)
            yield job, results

    def on_each(self, step: Step) -> list[Any]:
        with self._surroundings():
            return _results_of(Job([[step]]))

    def warm_up(self, step: Step) -> None:
        """Nothing could run beside it."""

    def devices(self) -> Devices:
        return Devices(cores=1, gpus=0)

    def place(
        self, tags: Collection[Tag], *, needs_cudnn: bool = False, checks: Mapping[Tag, HealthCheck] = {}
    ) -> dict[Tag, Device]:
        return dict.fromkeys(tags, "CPU")

    def count(self, tag: Tag | None, device: Device) -> int:
        return int(device == "CPU")

    def fit_into_memory(self, each: int, room: Room) -> None:
        """The table is here already."""

    def spool(self, frame: Any) -> list[FramePiece]:
        return [FramePiece(partition.compute()) for partition in frame.partitions]

    def shuffle(self, pieces: Iterable[tuple[int, Any]], deal: Deal, gather: Gather, shards: int) -> list[FramePiece]:
        dealt = [deal(first_row, piece) for first_row, piece in pieces]
        return [FramePiece(gather(each[shard] for each in dealt if shard in each)) for shard in range(shards)]

    def describe(self) -> list[WorkerInfo]:
        return []


def _results_of(job: Job) -> list[Any]:
    results: list[Any] = []
    for calls in Call.all_of(job):
        if calls[0].step.is_joint:
            results = _run(calls[0], results)
        else:
            results = [_run(call, *results[part : part + 1]) for part, call in enumerate(calls)]
    return [result.value for result in results]


def _run(call: Call, *previous: Pickled | list[Pickled]) -> Any:
    inputs = dict(enumerate(previous)) | {place: shared.pickled for place, shared in call.shared.items()}
    try:
        return run_call(call.pickled, list(inputs), list(inputs.values()), (Exception, SystemExit))
    except StepFailure as failure:
        raise failure.as_ours(call.step, whereabouts()[0]) from None
