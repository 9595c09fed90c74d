"""The measures by which two models are compared: their leads over the baseline, and their losses on the same rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import stdtr

CLEARLY = 0.05  # one-sided
SURELY = 0.01
NOTICEABLY, MUCH, HARMED = 1.02, 1.2, 2.0  # one model's loss over another's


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

    @classmethod
    def pooled(cls, leads: Sequence["SkillScore"]) -> Self:
        """The mean of several groups', of which none can outweigh the others."""
        shares = np.clip([each.share for each in leads], -1, 1)
        error = math.hypot(*(each.error / max(1, -each.share) for each in leads)) / len(leads)
        if len(leads) > 1:
            error = max(error, float(shares.std(ddof=1)) / math.sqrt(len(leads)))
        rows = sum(each.rows for each in leads)
        return cls(float(shares.mean()), error, _p(float(shares.mean()), error, rows), rows)

    @property
    def is_likely(self) -> bool:
        """The paired test alone misses even a nearly perfect model on a few rows."""
        return self.p < CLEARLY or self.share > self.error


@dataclass(frozen=True)
class Shortfall:
    """How a candidate compares with the current model."""

    ratio: float  # of their losses
    p: float  # one-sided: of so much more loss, if the two were equally good

    @classmethod
    def in_leads(cls, pairs: Sequence[tuple[SkillScore, SkillScore]]) -> Self:
        """From each group's leads, the candidate's and the current model's, which may be on different rows."""
        now, before = (np.clip([each.share for each in side], -1, 1) for side in zip(*pairs, strict=True))
        error = math.hypot(*(each.error for pair in pairs for each in pair)) / len(pairs)
        p = _p(float(np.mean(before - now)), error, sum(min(each.rows for each in pair) for pair in pairs))
        if len(pairs) > 2:  # their rows are often the same, and then the groups agree better than their errors say
            p = min(p, chance_of_excess(before - now))
        return cls(_ratio(np.mean(1 - now), np.mean(1 - before)), p)


@dataclass(frozen=True, eq=False)
class Losses:
    """Of a candidate and of the current model, on the same rows."""

    candidate: np.ndarray
    current: np.ndarray
    rows: int  # a scorer has its losses for blocks of them

    @classmethod
    def of(cls, candidate: np.ndarray, current: np.ndarray, rows: int) -> Self | None:
        is_defined = len(candidate) == len(current) > 1 and np.isfinite(np.append(candidate, current)).all()
        return cls(candidate, current, rows) if is_defined else None

    @classmethod
    def pooled(cls, parts: Sequence["Losses"]) -> Self:
        """Each on its own scale, or the group with the largest values would decide alone."""
        scales = [np.abs(np.append(part.candidate, part.current)).mean() or 1.0 for part in parts]
        sides = [np.stack([part.candidate, part.current]) / scale for part, scale in zip(parts, scales, strict=True)]
        candidate, current = np.hstack(sides)
        return cls(candidate, current, sum(part.rows for part in parts))

    @property
    def shortfall(self) -> Shortfall:
        ratio = _ratio(self.candidate.mean(), self.current.mean())
        return Shortfall(ratio, chance_of_excess(self.candidate - self.current))


def _ratio(candidate: float, current: float) -> float:
    if current > 0:
        return float(candidate / current)
    return math.inf if candidate > current else 1.0
