"""The one search behind a stored model: run it, or take over that of the current version."""

from collections.abc import Sequence

import numpy as np

from pipeline.errors import RunError
from pipeline.execution.experiment import Fit
from pipeline.execution.method import Method, Params
from pipeline.execution.rounds import Rounds
from pipeline.flows import searches
from pipeline.records import StoredSearch
from pipeline.scoring.metric_set import MetricSet
from pipeline.store.model_version import KeptSearch
from pipeline.store.run_tables import as_csv


def run_search(
    method: Method, rounds: Rounds, fits: Sequence[Fit], metrics: MetricSet, digests: np.ndarray, key: str, version: int
) -> KeptSearch:
    """On the training rows of `fits`. `digests` are those of the dataset's rows."""
    [outcome] = rounds.run([method.search(fits, metrics)])
    if outcome.error:
        raise RunError(f"No model could be fitted, so the store is as it was: {outcome.error.rstrip('.')}.")
    searches.warn_of_failures(method.chain.name, [outcome], method.warn)
    points = [trial.point for trial in outcome.members]
    record: StoredSearch = {**searches.searched(0, outcome), "key": key, "version": version, "points": points}
    table = searches.trials_table({method.chain.name: {0: outcome}})
    return KeptSearch(record, as_csv(table), np.unique(digests[outcome.rows]))


def members_of(search: StoredSearch, method: Method) -> list[Params]:
    """The user's own values are looked up again, since JSON may not hold them. Those of `auto` are as it chose them."""
    space, named = method.space(1), method.experiment.settings.tune
    return [
        {name: space.value(name, point) if name in named else value for name, value in params.items()}
        for params, point in zip(search["members"], search["points"], strict=True)
    ]
