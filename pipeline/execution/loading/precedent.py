"""How a store's current version read its table, which is how `retrain` reads tonight's."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from pipeline.base.messages import Notice, Warn, ignore, quoted_list
from pipeline.data.dataset import LeftOut, SplitBy
from pipeline.data.io.conventions import NO_CONVENTIONS, Conventions
from pipeline.data.parse.names import column_names, folded
from pipeline.data.roles import Named
from pipeline.execution.experiment import Experiment
from pipeline.spec.settings import Fitting
from pipeline.spec.values import listed

_MAY_BE_GONE = ("feature", "drop", "categorical", "raw")  # the gate has its say on those, and not the reader


class Precedent(NamedTuple):
    """The defaults are for a table that no model has seen."""

    conventions: Conventions = NO_CONVENTIONS
    split: SplitBy | None = None  # that the table decided on
    columns: Collection[str] | None = None  # that the table had

    def narrowed(self, frame: pd.DataFrame, settings: Fitting, warn: Warn) -> tuple[pd.DataFrame, Fitting, list[str]]:
        """The table without its new columns, the settings without those that have gone, and the new ones' names.

        A new column that a setting names is kept.
        """
        if self.columns is None:
            return frame, settings, []
        names = column_names(list(frame.columns), ignore)
        known = set(map(folded, self.columns))
        gone = known - set(map(folded, names))
        wanted = known | {folded(name) for role in Named.__annotations__ for name in listed(getattr(settings, role))}
        left = {
            role: tuple(name for name in getattr(settings, role) if folded(name) not in gone) for role in _MAY_BE_GONE
        }
        settings = settings.model_copy(update={role: own for role, own in left.items() if getattr(settings, role)})
        if not (new := [name for name in names if folded(name) not in wanted]):
            return frame, settings, []
        text = (
            f"Left out {quoted_list(new)} (new): the current model was trained without. To use new columns, give "
            "--feature an empty value, or the whole list of features."
        )
        warn(Notice("columns-new", text, new))
        return frame.iloc[:, [name not in new for name in names]], settings, new


NO_PRECEDENT = Precedent()


def listing(new: Sequence[str], experiment: Experiment) -> Experiment:
    """With the columns that were left out for being new among its roles."""
    dataset = replace(experiment.dataset, roles=experiment.dataset.roles | dict.fromkeys(new, LeftOut.NEW))
    return experiment.on(replace(experiment.shard, dataset=dataset)) if new else experiment
