"""The clock behind `retrain --cron`."""

import time
from collections.abc import Callable, Iterator
from datetime import datetime

from cronsim import CronSim


def rounds(
    cron: str,
    announce: Callable[[str], None],
    now: Callable[[], datetime] = datetime.now,
    sleep: Callable[[float], None] = time.sleep,
) -> Iterator[None]:
    """Yield at once, and then at each scheduled local time. Times that pass during a round are skipped."""
    while True:
        yield
        due = next(CronSim(cron, now()))
        announce(f"The next round is at {due:%Y-%m-%d %H:%M}.")
        while (left := (due - now()).total_seconds()) > 0:
            sleep(min(left, 30))  # in short naps, since a suspended machine's timers stand still
