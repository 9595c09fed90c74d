"""What makes a stored model: its recipe."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from pipeline.base.hashing import digest
from pipeline.data.drift import Ranges, profile_from, ranges_of
from pipeline.data.frames import describe_series
from pipeline.execution.cache import model_digest
from pipeline.execution.experiment import Experiment
from pipeline.spec.summaries import jsonable
from pipeline.store.recipe import Recipe


def identifying_columns(experiment: Experiment) -> list[str]:
    """Those whose values tell one row from another."""
    own = experiment.inputs[0]
    columns = list(map(str, own.columns)) or [each.name for each in own.schema.features]
    return [*columns, *own.schema.targets, *experiment.dataset.split_by.time_columns[:1]]


def held_recipe(experiment: Experiment, chain: int = 0) -> Recipe:
    """Of a chain whose rows are all in this process."""
    own = experiment.inputs[chain]
    alone = replace(experiment, chains=(experiment.chains[chain],), shard=replace(experiment.shard, inputs=(own,)))
    return recipe_of(alone, ranges_of(own.x, own.schema), own.series, len(experiment.dataset))


def recipe_of(experiment: Experiment, ranges: Ranges, columns: Sequence[pd.Series], rows: int) -> Recipe:
    """As far as it is known before any model is built. `columns` are those of a data frame that is passed as it is."""
    chain, own, settings = experiment.chains[0], experiment.inputs[0], experiment.settings
    dataset, schema = experiment.dataset, own.schema
    raw = None
    if not own.is_encoded:
        raw = (
            jsonable(describe_series(columns, own.columns, rows, own.notes))
            if columns
            else {"shape": list(own.x.shape[1:])}
        )
    kinds = sorted((column.name, column.kind, *filter(None, [column.input])) for column in schema.features)
    roles = (
        schema.targets,
        schema.task,
        schema.by_setting,
        dataset.split_by.group,
        dataset.split_by.time,
        settings.positive,
    )
    layout = raw and {key: value for key, value in raw.items() if key != "values"}  # those belong to the data
    whole = digest(model_digest(chain, settings), kinds, layout, roles, *filter(None, [settings.method]))
    labels = [] if dataset.labels is None else jsonable(dataset.labels.tolist())
    identifying, profile = identifying_columns(experiment), profile_from(ranges)
    for name in profile.keys() & dataset.split_by.time_columns:
        profile[name]["is_time"] = 1
    return Recipe(
        schema, chain.stages, whole, labels, identifying, raw, interval=settings.interval, profile=profile, votes=True
    )
