"""What `auto` and `tabular` consist of: their learners, and how many inner folds each is fitted on."""

from typing import NamedTuple

from pipeline.models.chain import BLEND
from pipeline.spec.settings import FOLDS

LEARNERS = ("tabular", "boosting", "linear")
LEARNER = f"{BLEND}.learner"  # the parameter that makes a single fit one of them
CHOSEN_TRIALS = 8  # of a search, which join the three in the blend
_FOLDS_IN_TIME = 3  # the earlier ones train on too few rows to judge by


class Bagging(NamedTuple):
    folds: int  # into which the rows are cut
    used: int


def bagging_for(rows: int, *, in_time_order: bool = False) -> Bagging:
    """A large table gains little from the mean of several fits, and needs no fifth of its rows to stop on."""
    if rows > 200_000:
        return Bagging(4 * FOLDS, 1)
    if rows > 30_000:
        return Bagging(2 * FOLDS, 2)
    return Bagging(FOLDS, _FOLDS_IN_TIME if in_time_order else FOLDS)


def is_for_learner(name: str, learner: str | None) -> bool:
    """Whether a parameter bears on its fits. None stands for all learners."""
    return not learner or not any(name.startswith(f"{BLEND}.{other}.") for other in LEARNERS if other != learner)
