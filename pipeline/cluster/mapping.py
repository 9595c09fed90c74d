"""`pipeline.map`: any function over any items, on the same isolated workers."""

import functools
import pickle
import reprlib
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import cloudpickle

from pipeline.cluster.devices import gigabytes
from pipeline.cluster.proofs import prove_cuda
from pipeline.cluster.shipping import pack
from pipeline.cluster.work import Job, Lost, Notify, Step
from pipeline.cluster.workers import Workers
from pipeline.errors import InputError, RunError
from pipeline.runtime import Device, is_out_of_memory

BATCH_SECONDS = 0.25  # long enough to hide a round trip, short enough to keep the workers level
LARGEST_BATCH = 10_000
DEATHS_ALLOWED = 1


class MapError(RunError):
    """An item could not be finished. `results` holds those that were, by position."""

    def __init__(self, message: str, index: int | None = None, results: dict[int, Any] | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.results = results or {}


def map_items(
    workers: Workers,
    fn: Callable[..., Any],
    items: Iterable[Any],
    *,
    device: Literal["cpu", "gpu", "auto"],
    setup: Callable[[], Any] | None = None,
    notify: Notify,
) -> list[Any]:
    """`[fn(item) for item in items]`, or `fn(item, state)` if `setup`, run once in each worker, returns a state."""
    if device not in ("cpu", "gpu", "auto"):
        raise InputError(f"device must be 'cpu', 'gpu' or 'auto', not {device!r}.")
    if not callable(fn) or not (setup is None or callable(setup)):
        raise InputError("fn and setup must be functions. Pass the function itself, without calling it.")
    if device == "gpu" and workers.placement.gpus == "none":
        raise InputError("device='gpu' contradicts gpus='none'. Remove one.")
    program = _Program(_packed((fn, setup), "The function"))
    items = list(items)
    if not items:
        return []
    on_gpu = device != "cpu" and workers.claim_gpus({None: prove_cuda}, required=device == "gpu")
    return _Mapping(workers, program, items, "GPU" if on_gpu else "CPU", notify).run()


@dataclass
class _Progress:
    """How far a worker got with a batch. It stops at the first item that raises."""

    results: list[bytes] = field(default_factory=list)
    seconds: float = 0
    trace: str = ""
    out_of_memory: bool = False


class _Program:
    """The user's code. It is shared, so each worker unpickles it and runs its set-up once."""

    def __init__(self, code: bytes) -> None:
        self._code = code

    @functools.cached_property
    def _function(self) -> Callable[[Any], Any]:
        fn, setup = pickle.loads(self._code)
        state = setup() if setup else None
        return fn if state is None else lambda item: fn(item, state)

    def apply(self, batch: bytes) -> _Progress:
        function, progress = self._function, _Progress()
        started = time.perf_counter()
        try:
            for item in pickle.loads(batch):
                progress.results.append(cloudpickle.dumps(function(item)))
        except (Exception, SystemExit) as error:
            progress.trace, progress.out_of_memory = traceback.format_exc(), is_out_of_memory(error)
        progress.seconds = time.perf_counter() - started
        return progress


class _Mapping:
    """One call's bookkeeping. A batch is a range of positions."""

    def __init__(self, workers: Workers, program: _Program, items: list[Any], device: Device, notify: Notify) -> None:
        self._workers, self._items, self._device, self._notify = workers, items, device, notify
        self._program = workers.share(program)
        self._results: dict[int, Any] = {}
        self._unsent = range(len(items))
        self._retries: deque[range] = deque()
        self._deaths: Counter[int] = Counter()
        self._batch_size = 1
        self._in_flight = 0
        self._at_once: int | None = None  # lowered whenever a GPU runs out of memory
        self._failure: tuple[int, str] | None = None

    def run(self) -> list[Any]:
        try:
            for job, outcome in self._workers.run(self._next_job):
                self._in_flight -= 1
                batch, alone = job.label
                if isinstance(outcome, Lost):
                    self._after_loss(batch, outcome)
                else:
                    self._after_progress(batch, outcome, alone)
        except RunError as error:
            raise MapError(str(error), None, self._results) from None
        if self._failure:
            index, what = self._failure
            kept = f"The error's `results` holds the {len(self._results):,} of {len(self._items):,} that finished."
            raise MapError(f"Item {index}, {reprlib.repr(self._items[index])}, {what}\n{kept}", index, self._results)
        return [self._results[index] for index in range(len(self._items))]

    def _next_job(self) -> Job | None:
        crowded = self._at_once is not None and self._in_flight >= self._at_once
        if self._failure or crowded or not (self._retries or self._unsent):
            return None
        if self._retries:
            batch = self._retries.popleft()
        else:
            fair_share = len(self._unsent) // (2 * max(1, self._workers.count(None, self._device)))
            size = max(1, min(self._batch_size, fair_share))
            batch, self._unsent = self._unsent[:size], self._unsent[size:]
        self._in_flight += 1
        items = _packed(self._items[batch.start : batch.stop], "An item")
        return Job(
            [Step("map", None, self._device, _Program.apply, (self._program, items))], (batch, self._at_once == 1)
        )

    def _after_progress(self, batch: range, progress: _Progress, alone: bool) -> None:
        self._results.update(zip(batch, map(pickle.loads, progress.results), strict=False))
        rest = batch[len(progress.results) :]
        if not rest:
            fitting = int(BATCH_SECONDS * len(batch) / max(progress.seconds, 1e-9))
            self._batch_size = max(1, min(fitting, 8 * len(batch), LARGEST_BATCH))
        elif not (progress.out_of_memory and self._device == "GPU"):
            self._fail(rest[0], f"raised:\n{progress.trace.rstrip()}")
        elif alone:
            self._fail(rest[0], f"ran out of GPU memory even on its own. {self._memory_advice()}\n{progress.trace}")
        else:
            if self._at_once is None:
                self._notify("A GPU ran out of memory, so fewer items now run at once.")
            self._at_once = max(1, (self._at_once or self._workers.count(None, "GPU")) // 2)
            self._retries.append(rest)

    def _after_loss(self, batch: range, lost: Lost) -> None:
        if len(batch) > 1:  # any of them may be to blame: narrow it down in few restarts
            size = -(-len(batch) // 32)
            self._retries.extend(batch[start : start + size] for start in range(0, len(batch), size))
            return
        self._deaths[batch[0]] += 1
        if self._deaths[batch[0]] > DEATHS_ALLOWED:
            self._fail(batch[0], f"ended its worker twice: {lost.detail}.")
        else:
            self._retries.appendleft(batch)

    def _fail(self, index: int, what: str) -> None:
        self._failure = min(self._failure or (index, what), (index, what))

    def _memory_advice(self) -> str:
        budgets = [(w.network_memory or 0) + (w.estimator_memory or 0) for w in self._workers.describe()]
        budget = f"A worker's budget is {gigabytes(max(budgets))}. " if any(budgets) else ""
        return f"{budget}Make the items smaller, lower workers_per_gpu (--workers-per-gpu) or raise --gpu-memory."


def _packed(value: Any, what: str) -> bytes:
    try:
        return pack(value)
    except Exception as error:  # pickling runs the user's code, which may raise anything
        raise InputError(
            f"{what} cannot be sent to the workers: {error}. Create open files, locks and GPU objects in setup=."
        ) from None
