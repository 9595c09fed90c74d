"""The gate's first question, from what was seen in each changed group: is tonight's table sound?"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pipeline.base.messages import counted, quoted_list
from pipeline.data.dataset import Dataset, LeftOut
from pipeline.data.drift import Drift
from pipeline.scoring.breaks import Errors, break_in_history, break_in_new_rows, is_harmed
from pipeline.scoring.comparisons import SURELY
from pipeline.scoring.oddities import ClassCounts, Oddity, lost_class

_LEVEL = 0.001  # of a false alarm from one test on one night
_FEWEST_GROUPS = 3  # to speak for a table that has more
_FEWEST_UNSCORED = 3  # rows, for their range to say anything

Reasons = dict[str | None, str]


@dataclass(frozen=True, eq=False)
class Signs:
    """Of one group that has a model."""

    new: Errors | None = None
    history: Errors | None = None  # on all its old rows, if any of them were rewritten
    oddity: Oddity | None = None  # of its rows as a whole
    replaces: bool = False  # the rows that it was scored on stand in for some that are gone
    classes: Mapping[str, ClassCounts] = field(default_factory=dict)  # by a description of the rows

    @property
    def errors(self) -> list[Errors]:
        return list(filter(None, (self.new, self.history)))


@dataclass(frozen=True)
class Soundness:
    whole: str = ""  # why no group may be trained
    groups: Reasons = field(default_factory=dict)  # why some may not

    @property
    def alarm(self) -> str:
        return self.whole or about_groups(self.groups)


class Columns(NamedTuple):
    """The current model's, beside what training saw."""

    changed: Drift  # in the new and rewritten rows
    unscored: Drift  # in those of them that the model gave no answer for


def judge_table(
    groups: Mapping[str | None, Signs], stored: int, columns: Columns, table: Dataset, used: Collection[str]
) -> Soundness:
    """`groups` have changed, of so many `stored`. `used` are the names of the `columns`."""
    if not groups:
        return Soundness()
    in_time, signs = table.times is not None, list(groups.values())
    own = {by: _break_in([each], _LEVEL / len(groups), in_time) for by, each in groups.items()}
    odd = _with_odd_rows(groups)
    unsound = {by: reason for by in groups if (reason := own[by] or odd.get(by))}
    constant = [name for name in used if table.roles.get(name) is LeftOut.CONSTANT]
    common = (
        _emptied(columns.changed)
        or _lost_class(signs, table.schema.classes)
        or _rescaled(signs, columns.changed, constant, in_time)
        or _in_doubt(columns.unscored, constant)
    )
    if len(groups) < min(_FEWEST_GROUPS, stored):
        return Soundness(groups=dict.fromkeys(groups, common) if common else unsound)
    if reason := common or _break_in(signs, _LEVEL, in_time):
        return Soundness(reason)
    return Soundness(about_groups(unsound)) if len(unsound) > len(groups) / 2 else Soundness(groups=unsound)


def about_groups(reasons: Reasons) -> str:
    if not reasons:
        return ""
    by, first = next(iter(reasons.items()))
    if by is None:
        return first
    if len(reasons) == 1:
        return f"in the group {by!r}, {first}"
    return f"{counted(len(reasons), 'group')} are refused ({quoted_list(map(str, reasons), 4)}). In the first, {first}"


def _break_in(groups: Sequence[Signs], level: float, in_time: bool) -> str:
    """Of one kind of rows, only if most groups have them."""
    new = [each.new for each in groups if each.new]
    history = [each.history for each in groups if each.history]
    if len(history) > len(groups) / 2 and (reason := break_in_history(history, level, in_time=in_time)):
        return f"the history is rewritten: {reason}"
    return break_in_new_rows(new, level, in_time=in_time) if len(new) > len(groups) / 2 else ""


def _with_odd_rows(groups: Mapping[str | None, Signs]) -> Reasons:
    """By Benjamini and Hochberg's rule over all rows, so many odd ones count even if each might be luck."""
    found = [(odd, by) for by, each in groups.items() for errors in each.errors for odd in errors.oddities]
    found.sort(key=lambda each: each[0].chance)
    rows = sum(errors.rows for each in groups.values() for errors in each.errors)
    is_beyond_luck = [odd.chance * rows <= SURELY * rank for rank, (odd, _) in enumerate(found, 1)]
    count = int(np.flatnonzero(is_beyond_luck).max(initial=-1)) + 1
    reasons = {by: odd.reason for odd, by in reversed(found[:count])}
    wholes = {by: each.oddity for by, each in groups.items() if each.oddity}
    is_common = len(wholes) > len(groups) / 2
    return reasons | {by: odd.reason for by, odd in wholes.items() if is_common or odd.chance < SURELY / len(groups)}


def _emptied(drift: Drift) -> str:
    names = drift.emptied()
    return f"{quoted_list(names)} is empty or zero in the new rows, and was filled in training" if names else ""


def _lost_class(groups: Sequence[Signs], classes: Sequence[str]) -> str:
    kinds = dict.fromkeys(rows for each in groups for rows in each.classes)
    found = (
        lost_class([each.classes[rows] for each in groups if rows in each.classes], classes, rows) for rows in kinds
    )
    return next(filter(None, found), "")


def _rescaled(groups: Sequence[Signs], drift: Drift, constant: Sequence[str], in_time: bool) -> str:
    """A column in another unit may matter too little for a break. In new rows of a time order, it may be a season."""
    replacing = [each.errors[-1] for each in groups if each.replaces and each.errors]
    is_rewritten = len(replacing) > len(groups) / 2
    scored = replacing if is_rewritten else [each.new for each in groups if each.new and not in_time]
    if not scored or not is_harmed(scored):
        return ""
    clue = _clue(drift.shrunk(), drift.beyond_training() if is_rewritten else [], constant)
    return clue and f"{clue}, and the current model does much worse than usual"


def _in_doubt(unscored: Drift, constant: Sequence[str]) -> str:
    """Only the model could have told a season from another unit."""
    clue = _clue(unscored.shrunk(), unscored.beyond_training(), constant) if unscored.rows >= _FEWEST_UNSCORED else ""
    return clue and f"{clue}, and the current model cannot be tried on those rows"


def _clue(tiny: Sequence[str], outside: Sequence[str], constant: Sequence[str]) -> str:
    clues = {
        "the values of {} are tiny beside training's": tiny,
        "most values of {} lie outside training's range": outside,
        "{} has become a constant": constant,
    }
    return next((words.format(quoted_list(names, 3)) for words, names in clues.items() if names), "")
