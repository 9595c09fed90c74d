"""The gate's second question, for a sound table: is a new recipe good enough, and did every fit go well?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from pipeline.scoring.comparisons import CLEARLY, HARMED, MUCH, NOTICEABLY, SURELY, Losses, Shortfall, SkillScore
from pipeline.scoring.soundness import about_groups
from pipeline.spec.summaries import Test

_LIKELY = 0.3  # a p-value that is enough against a recipe that looks much worse
_HARM = 0.1  # of the baseline's loss. A good network's small loss can double with another order of its rows


@dataclass(frozen=True, eq=False)
class Evidence:
    """About one group's candidate."""

    is_new: bool = False  # the group has no current model
    has_other_recipe: bool = False
    leads: tuple[SkillScore, SkillScore] | None = None  # the candidate's, and the one that the current model recorded
    on_new_rows: Losses | None = None  # that neither has trained on
    on_same_split: Losses | None = None  # the rows on which the current model was tried before it was stored
    baseline: float = 0.0  # its mean loss there

    @property
    def losses(self) -> list[Losses]:
        return list(filter(None, (self.on_new_rows, self.on_same_split)))


@dataclass(frozen=True)
class Judgement:
    promote: bool
    test: Test
    reason: str
    p_worse: float | None = None
    is_alarming: bool = False  # beyond what luck gives one of so many groups


@dataclass(frozen=True)
class Ruling:
    groups: dict[str | None, Judgement] = field(default_factory=dict)
    whole: Judgement | None = None  # by a test that pooled the groups
    alarm: str = ""


def judge_candidates(groups: Mapping[str | None, Evidence], in_table: int) -> Ruling:
    """`groups` are those that were tried, of so many `in_table`."""
    others = [each for each in groups.values() if each.has_other_recipe]
    is_new_recipe = len(others) > (in_table - sum(each.is_new for each in groups.values())) / 2
    recipe = _judge_recipe(others) if is_new_recipe else None
    if recipe and not recipe.promote:
        return Ruling(dict.fromkeys(groups, recipe), recipe, recipe.reason)
    own = {by: _judge_group(each, len(groups), recipe) for by, each in groups.items()}
    return Ruling(own, recipe, about_groups({by: each.reason for by, each in own.items() if each.is_alarming}))


def _judge_recipe(groups: Sequence[Evidence]) -> Judgement:
    paired = [each for each in groups if each.losses]
    leads = [each.leads for each in groups if each.leads]
    if paired and 2 * len(paired) >= len(leads):
        losses = Losses.pooled([part for each in paired for part in each.losses])
        found, count = losses.shortfall, len(paired)
        how = f"on the same {losses.rows:,} rows that neither trained on"
    elif leads:
        found, count = Shortfall.in_leads(leads), len(leads)
        how = "by its recorded lead over the baseline"
    else:
        return Judgement(True, "none", "there is nothing to compare the new recipe with")
    is_worse = (found.ratio > NOTICEABLY and found.p < CLEARLY) or (found.ratio > MUCH and found.p < _LIKELY)
    how += f", pooled over {count:,} groups" * (count > 1)
    reason = f"the new recipe is {'worse' if is_worse else 'not clearly worse'} than the current one {how}"
    return Judgement(not is_worse, "recipe", f"{reason} ({found.ratio:.3g} times the loss, p = {found.p:.2g})", found.p)


def _judge_group(group: Evidence, among: int, recipe: Judgement | None) -> Judgement:
    """Following a drift costs a little on the old rows, so only a fit that went badly wrong is refused."""
    if group.is_new:
        return Judgement(True, "none", "a new group")
    test: Test
    if group.losses:
        losses = group.losses[0]
        found, is_large = losses.shortfall, losses.candidate.mean() - losses.current.mean() > _HARM * group.baseline
        test = "new rows" if group.on_new_rows else "same split"
        where = f"on {losses.rows:,} rows that {'neither trained on' if group.on_new_rows else 'it was tried on'}"
    elif group.leads:
        found, is_large = Shortfall.in_leads([group.leads]), group.leads[0].share < group.leads[1].share / 2
        test, where = "recorded lead", "by its recorded lead over the baseline"
    else:
        return recipe or Judgement(True, "none", "there is nothing to compare the candidate with")
    if is_large and found.ratio > HARMED and found.p < SURELY:
        reason = f"the candidate is much worse than the current model {where}"
        return Judgement(False, test, reason, found.p, found.p < SURELY / among)
    reason = f"the table is sound, and the candidate is not much worse than the current model {where}"
    return recipe or Judgement(True, test, reason, found.p)
