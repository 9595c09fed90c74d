"""What every engine is, whatever its library: how one is chosen, how it is run, and when a fit stops early."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from pipeline.errors import InputError
from pipeline.training.spec import Choice, Replica, divergence

R = TypeVar("R")
T = TypeVar("T")


class Declined(NamedTuple):
    reason: str = ""  # none, if the engine is simply not for such a network
    notice: str = ""  # what keeps this machine from it


class Engine(Protocol):
    """One way to train one network. A library lists its engines fastest first, and its plain loop last."""

    name: str

    @property
    def flag_value(self) -> str:
        """By which --engine asks for it."""
        return self.name

    @property
    def is_default(self) -> bool:
        """Whether `auto` tries it, on this device."""

    def check(self, sample: Replica, *, is_named: bool) -> Choice | Declined:
        """Compare a few of its steps with the plain loop's. That itself raises InputError if it cannot train."""

    def fit_many(self, choice: Choice, replicas: Sequence[Replica]) -> list[Any]:
        """For each replica a network with its `curve` and `weights`, or the error that stopped it."""


def choose_engine(engines: Iterable[Engine], model: str, requested: str, sample: Replica) -> Choice:
    """The first that passes its check. One that is named is used or refused, never swapped."""
    declined: list[Declined] = []
    for engine in engines:
        is_named = engine.flag_value == requested
        if is_named or (requested == "auto" and engine.is_default):
            outcome = engine.check(sample, is_named=is_named)
            if isinstance(outcome, Choice):
                reason = _together(*(each.reason for each in declined), outcome.reason)
                return replace(
                    outcome, reason=reason, notice=_together(*(each.notice for each in declined), outcome.notice)
                )
            declined.append(outcome)
    if declined:
        engine.check(sample, is_named=False)  # a model that cannot train at all is told so
    reason = declined[-1].reason if declined else "that is for Keras"
    raise InputError(f"{model} cannot use --engine {requested}: {reason}. Use --engine auto.")


def fit_many(engines: Iterable[Engine], choice: Choice, replicas: Sequence[Replica]) -> list[Any]:
    """A trained network for each replica, or in its place the error that stopped it."""
    engine = next(each for each in engines if each.name == choice.engine)
    results = engine.fit_many(choice, replicas)
    return [each if isinstance(each, Exception) else divergence(each.curve, each.weights) or each for each in results]


def one_by_one(fit: Callable[[R], T], replicas: Sequence[R]) -> list[T | Exception]:
    results: list[T | Exception] = []
    for replica in replicas:
        try:
            results.append(fit(replica))
        except Exception as error:
            results.append(error)
    return results


def side_by_side(
    fit: Callable[[R, Callable[..., None]], T], replicas: Sequence[R], threads: int
) -> list[T | Exception]:
    """For fits that do not hold the GIL. Each calls its second argument often, so that Ctrl-C ends them all."""
    is_over = threading.Event()

    def go_on(*_: Any) -> None:
        if is_over.is_set():
            raise CancelledError

    fit_some = partial(one_by_one, lambda replica: fit(replica, go_on))
    if threads == 1 or len(replicas) == 1:
        return fit_some(replicas)
    with ThreadPoolExecutor(threads) as pool:
        try:
            return [each for [each] in pool.map(fit_some, zip(replicas))]
        finally:
            is_over.set()


class EarlyStopping(Generic[T]):
    """As `keras.callbacks.EarlyStopping(restore_best_weights=True)`. Without `patience` it keeps and stops nothing."""

    def __init__(self, patience: int | None, copy_weights: Callable[[], T]) -> None:
        self.best: T | None = None
        self._patience = patience
        self._copy_weights = copy_weights
        self._least = 0.0
        self._waited = 0

    def stops_after(self, loss: float) -> bool:
        """Given an epoch's watched loss."""
        if self._patience is None:
            return False
        self._waited += 1
        if self.best is None or loss < self._least:
            self.best = self._copy_weights()
            self._least = loss
            self._waited = 0
        return self._waited >= self._patience


def _together(*sentences: str) -> str:
    return "; ".join(dict.fromkeys(filter(None, sentences)))
