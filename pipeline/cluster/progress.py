"""How much of a run's work is done, and how long the rest will take. The driver's thread writes, and Dask's reads."""

import time
from collections import defaultdict
from dataclasses import dataclass

Stages = tuple[str, ...]  # the names of the steps that some work goes through


@dataclass
class Progress:
    """Of the work that goes through the same steps, in fits or in items."""

    done: int = 0
    queued: int = 0
    foreseen: int = 0  # what is left of work that is queued a round at a time
    first_sent: float | None = None
    seconds_each: float | None = None

    @property
    def left(self) -> int:
        return max(0, self.queued, self.foreseen)

    @property
    def seconds_left(self) -> float:
        """For one worker. Until something has ended, the time that it has taken so far stands in."""
        if self.seconds_each is not None:
            return self.left * self.seconds_each
        return self.left * (time.monotonic() - self.first_sent) if self.first_sent else 0.0

    def advance(self, count: int) -> None:
        self.done += count
        self.queued -= count
        self.foreseen -= count


def by_stage(progress: dict[Stages, Progress]) -> dict[str, tuple[int, int]]:
    """What is done and what is left. Several models may share a stage, as all do the preprocessing."""
    found: dict[str, tuple[int, int]] = defaultdict(lambda: (0, 0))
    for stages, own in progress.items():
        for stage in stages:
            found[stage] = found[stage][0] + own.done, found[stage][1] + own.left
    return found
