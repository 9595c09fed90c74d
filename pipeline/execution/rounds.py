"""Procedures, whose next fits depend on their last ones' results, and running many of them side by side.

They keep step: a round is sent once the one before has ended. So what is fitted, and what shares a stack, never depends
on timing, and a resumed run replays the saved rounds.
"""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from pipeline.execution.cache import FitCache
from pipeline.execution.experiment import ChainPlan, Fit
from pipeline.execution.session import Observer
from pipeline.results import FitResult

T = TypeVar("T")


class Round(NamedTuple):
    fits: list[Fit]
    is_trial: bool = False  # of candidates, whose warnings are not worth showing
    spared: int = 0  # fits that were counted on, and are not needed after all


Procedure = Generator[Round, list[FitResult], T]


class Runner(Protocol):
    def submit(self, plan: ChainPlan, fits: Iterable[Fit], count: int, *, warns: bool = True) -> None: ...

    def foresee(self, plan: ChainPlan, fits: int) -> None: ...

    def as_completed(self) -> Iterator[list[tuple[Fit, FitResult]]]: ...


def refit(runner: Runner, plan: ChainPlan, fits: Sequence[Fit]) -> list[FitResult]:
    """Results that are only looked at. The runner must have no other work."""
    runner.submit(plan, fits, len(fits), warns=False)
    results = dict(itertools.chain.from_iterable(runner.as_completed()))
    return [results[fit] for fit in fits]


class Rounds:
    """Runs the procedures of one chain, which make at most `total` fits between them."""

    def __init__(self, runner: Runner, plan: ChainPlan, cache: FitCache, observer: Observer, what: str, total: int):
        self._runner, self._plan, self._cache = runner, plan, cache
        self._observer, self._what, self._done, self._total = observer, what, 0, total

    def run(self, procedures: Iterable[Procedure[T]], at_once: int = 1) -> Iterator[T]:
        """What each returns, in order."""
        self._observer.progress(self._what, self._done, self._total)
        procedures = iter(procedures)
        while some := list(itertools.islice(procedures, at_once)):
            yield from self._together(some)
        self._runner.foresee(self._plan, 0)
        if self._done != self._total:
            self._observer.progress(self._what, self._done, self._done)

    def _together(self, procedures: Sequence[Procedure[T]]) -> list[T]:
        answers: dict[int, Any] = dict.fromkeys(range(len(procedures)))
        returned = {}
        while answers:
            rounds = {}
            for place, answer in answers.items():
                try:
                    rounds[place] = procedures[place].send(answer)
                except StopIteration as end:
                    returned[place] = end.value
            results = self._fit(list(rounds.values()))
            answers = {place: [results[fit] for fit in each.fits] for place, each in rounds.items()}
        return [returned[place] for place in range(len(procedures))]

    def _fit(self, rounds: Sequence[Round]) -> dict[Fit, FitResult]:
        wanted = [fit for each in rounds for fit in each.fits]
        self._cache.check(self._plan, wanted, partial(refit, self._runner, self._plan))
        results = dict(self._cache.saved(self._plan, wanted))
        self._total -= sum(each.spared for each in rounds)
        if results:
            self._count(len(results))
        self._runner.foresee(self._plan, self._total - self._done)
        is_stacked = any(choice.width > 1 for choice in self._plan.choices)
        queues: dict[tuple[bool, str], list[Fit]] = {}
        for each in rounds:
            for fit in itertools.filterfalse(results.__contains__, each.fits):
                queues.setdefault((each.is_trial, repr(fit.params) if is_stacked else ""), []).append(fit)
        for (is_trial, _), fits in queues.items():
            self._runner.submit(self._plan, fits, len(fits), warns=not is_trial)
        for finished in self._runner.as_completed():
            results.update(zip((fit for fit, _ in finished), self._cache.save(finished), strict=True))
            self._count(len(finished))
        return results

    def _count(self, fits: int) -> None:
        self._done += fits
        self._observer.progress(self._what, self._done, self._total)
