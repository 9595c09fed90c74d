"""Whether a serving model's errors on some rows are a break, or only a season or slow drift."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc, ndtr

from pipeline.base.messages import counted
from pipeline.data.dataset import Dataset
from pipeline.data.row_keys import Values
from pipeline.scoring.comparisons import HARMED, SkillScore
from pipeline.scoring.oddities import FEWEST_ROWS, Beside, Oddity
from pipeline.scoring.residuals import Residuals
from pipeline.spec.summaries import Usual

_FAR, _FARTHEST = 10, 100  # a row's loss over the usual one, from which it is far: at least, and at most
_BEYOND_NIGHTS = 5  # times the loss of nine earlier nights in ten
_MISSED = 5  # times far
_FAR_BY_CHANCE = 0.15  # by Markov's inequality a tenth at most, if the usual loss were known exactly
_ROUGH = 5  # times the usual loss, which is worth a word even where it is no break
_PASSING = 5  # periods that a holiday or a storm may last
_RARE, _FEWEST_ZEROS = 0.05, 4  # the share of old labels that are zero, and how many new ones are then too many
_LEAST_RISE, _FEWEST_SAMPLED = 1.5, 100  # of the loss on old rows, and how many of those a group needs
_UNRELATED = 0.3  # a correlation


def far_after(nights: Sequence[float]) -> float:
    """How many times its usual loss a row must have to be far. `nights` are the earlier ones' typical multiples."""
    return float(np.clip(_BEYOND_NIGHTS * np.quantile(nights, 0.9), _FAR, _FARTHEST)) if nights else _FAR


@dataclass(frozen=True)
class Errors:
    """A serving model's, on some rows of its group. A *multiple* is a row's loss over the model's usual loss."""

    rows: int
    mean: float  # multiple
    median: float
    capped: float  # the mean, with no row counting for more than a far one
    far: int  # rows
    is_passing: bool  # so far, those may be a holiday: they are of a few periods, and their values are ordinary
    lead: SkillScore | None
    before: SkillScore | None
    correlation: float  # of its predictions with the target
    oddities: list[Oddity]
    example: str  # of a value that is out of range
    is_all_zero: bool  # the target, as in few old rows

    @classmethod
    def of(
        cls, dataset: Dataset, values: Values, rows: np.ndarray, old: np.ndarray, residuals: Residuals, usual: Usual,
        far: float,
    ) -> Self:  # fmt: skip
        """`old` rows are as the model saw them. If they are few, and it predicts most others well, those stand in."""
        times = dataset.times
        order = slice(None) if times is None else np.argsort(times[rows], kind="stable")
        rows = rows[order]
        with np.errstate(divide="ignore", invalid="ignore"):
            multiples = np.nan_to_num(residuals.losses[order] / usual["loss"], posinf=1e99)
        is_far = multiples > far
        stands_in = len(old) < max(FEWEST_ROWS, len(rows) / 2) and is_far.mean() < 0.5
        like = np.union1d(old, rows[~is_far]) if stands_in else old
        like = like if times is None else like[np.argsort(times[like], kind="stable")]
        beside = Beside(values.names, values.at(like), values.at(rows))
        is_feature = np.arange(len(values.names)) < values.features  # a label's jump may be a holiday
        periods = np.arange(len(rows)) if times is None else np.unique(times[rows], return_inverse=True)[1]
        is_passing = False
        if times is not None and is_far.any():
            is_passing = len(set(periods[is_far])) <= _PASSING and beside.is_ordinary(is_far, periods + 1)
        return cls(
            rows=len(rows),
            mean=float(multiples.mean()),
            median=float(np.median(multiples)),
            capped=float(multiples.clip(max=_FAR).mean()),
            far=int(is_far.sum()),
            is_passing=is_passing,
            lead=residuals.lead,
            before=SkillScore(**usual["lead"]) if usual["lead"] else None,
            correlation=residuals.correlation,
            oddities=beside.oddities(multiples > _MISSED * far, is_feature & beside.moved(multiples, periods)),
            example=beside.example(int(multiples.argmax())) if is_far.any() and not stands_in else "",
            is_all_zero=not dataset.schema.classes and _is_newly_zero(dataset.y[rows], dataset.y[old]),
        )


def break_in_new_rows(groups: Sequence[Errors], level: float, *, in_time: bool) -> str:
    """Why they are a break, with no more than this chance of a false alarm; empty if they are none."""
    broken = [each for each in groups if each.far > each.rows / 2]
    is_holiday = sum(each.is_passing for each in broken) >= len(broken) / 2  # which is common to the groups
    if reason := _far_off(groups, [] if is_holiday else broken, level, "new row") or _all_zero(groups):
        return reason
    if not in_time:
        return _lost_lead(groups, level, "new row", keeps=0.5)
    # A model of the seasons explains nothing within a week, and on a holiday any model overshoots.
    is_unrelated = np.median([each.correlation for each in groups]) < _UNRELATED
    return _lost_lead(groups, level, "new row", keeps=0) if is_unrelated and _loss_has_risen(groups) else ""


def break_in_history(groups: Sequence[Errors], level: float, *, in_time: bool) -> str:
    """The same for the old rows, of which some were rewritten. No season explains a change in those."""
    broken = [each for each in groups if each.far > each.rows / 4]
    return (
        _far_off(groups, broken, level, "old row")
        or _lost_lead(groups, level, "old row", keeps=0.5)
        or _lost_lead(groups, level, "old row", keeps=0)
        or ("" if in_time else _worse_than_its_sample(groups))
    )


def is_harmed(groups: Sequence[Errors]) -> bool:
    """Without a test, for where there is other evidence: its loss has doubled, or its lead has halved."""
    pairs = [(each.lead.share, each.before.share) for each in groups if each.lead and each.before]
    has_halved = sum(now < before / 2 and before > 0 for now, before in pairs) > len(groups) / 2
    return has_halved or _loss_has_risen(groups)


def has_seen(errors: Errors) -> bool:
    """Whether it predicts the rows too well for them to be new."""
    return errors.rows >= FEWEST_ROWS and errors.mean < 1 / HARMED


def roughness(groups: Sequence[Errors]) -> str:
    """Words for new rows that are no break, but on which it did far worse than usual."""
    if not groups or (multiple := np.median([each.mean for each in groups])) <= _ROUGH:
        return ""
    return (
        f"the serving model's loss on the new rows was {_times(multiple)} times its usual one, "
        "so check them unless a holiday or a season explains that"
    )


def typical_multiple(groups: Sequence[Errors]) -> float:
    return float(np.median([each.median for each in groups]))


def _loss_has_risen(groups: Sequence[Errors]) -> bool:
    return float(np.median([each.mean for each in groups])) > HARMED


def _worse_than_its_sample(groups: Sequence[Errors]) -> str:
    """Unless they are in time order, the rows that gave its usual loss were a random fifth of these."""
    rows, multiple = sum(each.rows for each in groups), np.median([each.capped for each in groups])
    allowed = max(_LEAST_RISE, 1 + 4 * math.sqrt(2 * 5 / rows))  # four standard errors of a mean of squares
    if rows < _FEWEST_SAMPLED * len(groups) or multiple <= allowed:
        return ""
    return f"on {rows:,} old rows, the current model's loss is over {multiple:.1f} times its usual one"


def _far_off(groups: Sequence[Errors], broken: Sequence[Errors], level: float, noun: str) -> str:
    rows, far = sum(each.rows for each in groups), sum(each.far for each in groups)
    if len(broken) <= len(groups) / 2 or bdtrc(far - 1, rows, _FAR_BY_CHANCE) >= level:
        return ""
    example = next((f" ({each.example})" for each in broken if each.example), "")
    times = _times(np.median([each.mean for each in broken]))
    return f"on {counted(rows, noun)}, the current model's loss is {times} times its usual one{example}"


def _times(multiple: float) -> str:
    return f"{multiple:,.0f}" if multiple < 1e6 else "over a million"


def _all_zero(groups: Sequence[Errors]) -> str:
    """A poor model would not notice."""
    rows = sum(each.rows for each in groups)
    if rows < _FEWEST_ZEROS or not all(each.is_all_zero for each in groups):
        return ""
    return f"the target is 0 in all {rows:,} new rows, and in few old ones or none"


def _lost_lead(groups: Sequence[Errors], level: float, noun: str, *, keeps: float) -> str:
    """Whether it is clearly below the share that a model `keeps`. Scrambled labels raise a poor model's loss little."""
    pairs = [(each.lead, each.before) for each in groups if each.lead and each.before]
    if len(pairs) <= len(groups) / 2:
        return ""
    now, before = (SkillScore.pooled(side) for side in zip(*pairs, strict=True))
    if before.share < -2 * before.error:  # it never had one
        return ""
    error = math.hypot(now.error, keeps * before.error)
    shortfall = (keeps * before.share if before.share > 0 else before.share) - now.share
    if shortfall <= 0 or (error and ndtr(-shortfall / error) >= level):
        return ""
    rows = counted(sum(each.rows for each in groups), noun)
    explained = f"{now.share:.0%}" if now.share > 0 else "none"
    once = f", against {before.share:.0%} when it was trained" if before.share >= 0.005 else ""
    return f"on {rows}, the current model explains {explained} of the target's variation{once}"


def _is_newly_zero(new: np.ndarray, old: np.ndarray) -> bool:
    return not new.any() and (~old.any(axis=1)).sum() <= _RARE * len(old)
