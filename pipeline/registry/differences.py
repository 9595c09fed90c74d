"""How tonight's settings and table differ from the current version's, as far as the driver can see."""

from pipeline.base.messages import flag, quoted_list
from pipeline.data.dataset import LeftOut
from pipeline.data.parse.names import folded
from pipeline.errors import InputError
from pipeline.registry.candidate import Candidate
from pipeline.spec.summaries import jsonable
from pipeline.store.model_version import Version
from pipeline.store.recipe import Recipe

_OF_COLUMNS = ("feature", "drop", "categorical", "raw", "time", "group")
_OTHER_UNIT = 10  # times the greatest value


def require_same_question(candidate: Candidate, current: Version) -> None:
    new, old = candidate.schema, current.newest_recipe.schema
    for field, setting in {"targets": "target", "task": "task", "by_setting": "by"}.items():
        if folded(str(getattr(new, field))) != folded(str(getattr(old, field))):
            raise InputError(
                f"{flag(setting)} is {getattr(new, field)!r}, "
                f"and version {current.number} has {getattr(old, field)!r}, "
                "so they cannot be compared. To replace it anyway, use `manyfit train`."
            )
    if absent := _absent_groups(candidate, current):
        candidate.session.notify(
            f"The table lacks {absent:,} of the {len(current.groups):,} stored groups. They keep their models."
        )


def splits_alike(candidate: Candidate, current: Version) -> bool:
    """Whether the current version was tried under today's rule of splitting."""
    return candidate.experiment.dataset.split_by.to_json().keys() == current.split_by.to_json().keys()


def has_other_columns(candidate: Candidate, current: Version) -> bool:
    """Whether the user has asked for other columns than the current version's, or for another model."""
    asked, stored = candidate.asked, current.manifest["settings"]
    is_changed = any((jsonable(getattr(asked, name)) or None) != (stored.get(name) or None) for name in _OF_COLUMNS)
    stages = [[stage.name for stage in each.stages] for each in (candidate.recipe, current.newest_recipe)]
    return is_changed or asked.takes_any_columns or stages[0] != stages[1]


def what_has_gone(candidate: Candidate, current: Version) -> str:
    """A column, a class or a unit of the current version's that the table lacks, in words. Empty if there is none."""
    recipe, asked = current.newest_recipe, candidate.asked
    roles = {folded(name): role for name, role in candidate.columns.items()}
    wanted = set(map(folded, asked.feature or recipe.identifying)) - set(map(folded, asked.drop))
    is_table = bool(asked.data) or hasattr(candidate.arguments.x, "columns")
    needed = [
        name for name in recipe.identifying if folded(name) in wanted and is_table and not asked.takes_any_columns
    ]
    if gone := [name for name in needed if folded(name) not in roles]:
        return f"it has no column {quoted_list(gone)}, which the current model uses"
    if unit := _in_another_unit(candidate.recipe, recipe):
        return f"{quoted_list(unit)} has gone from percentages to fractions, or back"
    if _absent_groups(candidate, current) > len(current.groups) / 2:  # those may be the ones that had them
        return ""
    had_values = [name for name in needed if recipe.profile.get(name, {}).get("empty") != 1]
    if empty := [name for name in had_values if roles[folded(name)] is LeftOut.EMPTY]:
        return f"{quoted_list(empty)}, which the current model uses, is empty"
    if classes := sorted(set(recipe.schema.classes) - set(candidate.schema.classes)):
        return f"no row has the class {quoted_list(classes)} any more"
    return ""


def _in_another_unit(new: Recipe, old: Recipe) -> list[str]:
    """27% is read as 27, so a column that has gained or lost its signs may well have changed its scale."""
    found = []
    for name in sorted(new.schema.percentages ^ old.schema.percentages):
        low, high = sorted(abs(each.profile.get(name, {}).get("high", 0)) for each in (new, old))
        if 0 < _OTHER_UNIT * low < high:
            found.append(name)
    return found


def _absent_groups(candidate: Candidate, current: Version) -> int:
    return sum(by not in candidate.table.sizes for by in current.groups)
