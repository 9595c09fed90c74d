"""Whether a candidate should replace the current model. docs/retraining.md explains the rules."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtr

from pipeline.records import HeldOut

_CLEARLY = 0.05  # one-sided
_SURELY = 0.01


def chance_of_excess(differences: np.ndarray) -> float:
    """The one-sided p-value of a paired t-test that the differences' mean is above zero."""
    if len(differences) < 2 or not np.isfinite(differences).all():
        return 1.0
    return _p(float(differences.mean()), float(differences.std(ddof=1)) / math.sqrt(len(differences)), len(differences))


def _p(excess: float, error: float, rows: int) -> float:
    return float(excess <= 0) if error == 0 else float(stdtr(rows - 1, -excess / error))


@dataclass(frozen=True)
class SkillScore:
    """How far a model is ahead of the constant baseline, on rows that neither trained on."""

    share: float  # of the baseline's loss that the model removes: 1 is perfect, 0 no better
    error: float  # the standard error of `share`
    p: float
    rows: int  # for a scorer, blocks of rows

    @classmethod
    def of(cls, losses: np.ndarray, baseline: np.ndarray) -> Self | None:
        if len(losses) < 2 or not np.isfinite(np.append(losses, baseline)).all() or baseline.mean() <= 0:
            return None
        ratio = losses.mean() / baseline.mean()
        error = (losses - ratio * baseline).std(ddof=1) / math.sqrt(len(losses)) / baseline.mean()
        return cls(float(1 - ratio), float(error), chance_of_excess(baseline - losses), len(losses))

    @property
    def is_likely(self) -> bool:
        """Worth defending. The paired test alone misses even a nearly perfect model on a few rows."""
        return self.p < _CLEARLY or self.share > self.error

    def stands_out(self, among: int) -> bool:
        """Whether luck alone would hardly give one of so many models this lead."""
        return _p(self.share, self.error, self.rows) < _SURELY / among


@dataclass(frozen=True)
class Judgement:
    promote: bool
    reason: str
    p_worse: float | None = None
    lost_lead: bool = False


def judge(lead: SkillScore | None, recorded: HeldOut, excess: np.ndarray | None, rows: int) -> Judgement:
    """`recorded` is the current model's held-out record. `excess` is the candidate's loss less the current model's,
    on so many `rows` that neither trained on, or None if there were too few.
    """
    before = SkillScore(**saved) if (saved := recorded.get("lead")) else None
    if before and recorded["ahead"]:
        if lead is None:
            return Judgement(False, "the candidate cannot be compared with the baseline on these rows")
        if lead.share < before.share / 2 and lead.p >= _SURELY:
            reason = f"the lead over the baseline is lost: it was {before.share:.0%}, and is now {lead.share:.0%}"
            return Judgement(False, reason, lost_lead=True)
    if excess is not None:
        p, against = chance_of_excess(excess), f"the current model on {rows} rows that neither trained on"
    elif lead and before:
        p = _p(before.share - lead.share, math.hypot(before.error, lead.error), min(before.rows, lead.rows))
        against = "the current model's recorded lead over the baseline, for want of rows to compare them on"
    else:
        return Judgement(True, "there is nothing to compare the candidate with")
    worse = p < _CLEARLY
    return Judgement(not worse, f"the candidate is {'' if worse else 'not '}clearly worse than {against}", p)
