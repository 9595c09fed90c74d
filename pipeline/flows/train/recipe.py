"""What makes a stored model: its recipe, and its fit on all rows."""

import numpy as np
import pandas as pd

from pipeline.data.drift import profile_of
from pipeline.data.frames import describe_frame
from pipeline.execution.cache import recipe_digest
from pipeline.execution.experiment import Experiment, Fit
from pipeline.hashing import derive_seed, digest
from pipeline.store.recipe import Recipe, jsonable

_NO_ROWS = np.empty(0, np.intp)


def final_fit(experiment: Experiment, by: str | None) -> Fit:
    """On all of a group's rows, to be kept."""
    seed = derive_seed(experiment.settings.seed, "final", by)
    return Fit(0, by, seed, experiment.dataset.members[by], _NO_ROWS, keep=True)


def recipe_of(experiment: Experiment) -> Recipe:
    """As far as it is known before any model is built."""
    chain, settings = experiment.chains[0], experiment.settings
    dataset, schema = experiment.dataset, experiment.dataset.schema
    raw, columns = None, [column.name for column in schema.features]
    if chain.raw and isinstance(experiment.raw, pd.DataFrame):
        raw = jsonable(describe_frame(experiment.raw))
        columns = list(map(str, experiment.raw))
    elif chain.raw:
        raw = {"shape": list(experiment.raw.shape[1:])}
    identifying = [*columns, *schema.targets, *filter(None, [settings.time])]
    kinds = sorted((column.name, column.kind, *filter(None, [column.input])) for column in schema.features)
    roles = schema.targets, schema.task, schema.by_setting, settings.group, settings.time, settings.positive
    layout = raw and {key: value for key, value in raw.items() if key != "values"}  # those belong to the data
    whole = digest(recipe_digest(chain, settings), kinds, layout, roles, *filter(None, [settings.method]))
    labels = [] if dataset.labels is None else jsonable(dataset.labels.tolist())
    profile = profile_of(experiment.raw if chain.raw else dataset.features, schema)
    return Recipe(schema, chain.stages, whole, labels, identifying, raw, interval=settings.interval, profile=profile)
