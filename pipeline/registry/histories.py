"""What is recorded of a group when its model is trained, for the next night's gate to go by."""

from dataclasses import replace

import numpy as np

from pipeline.base.messages import ignore
from pipeline.data.dataset import Dataset
from pipeline.data.row_keys import Values
from pipeline.execution.experiment import Experiment
from pipeline.registry.hold_out import HoldOut, HoldOuts
from pipeline.results import Prediction
from pipeline.scoring.constants import best_constant
from pipeline.scoring.residuals import Residuals, spread_of, usual_of
from pipeline.spec.summaries import HeldOut
from pipeline.store.group_records import History

_MOST_RECORDED = 100_000  # numbers, of a hold-out's predictions


class Historian:
    """For the groups of one batch. `searched` marks the rows that a search saw, if their digests may not."""

    def __init__(self, experiment: Experiment, hold_outs: HoldOuts, searched: np.ndarray | None = None) -> None:
        self._experiment = experiment
        self._digests = hold_outs.digests(experiment)
        self._values = Values.of(experiment.inputs[0], experiment.dataset)
        self._searched = searched

    def history(self, by: str | None, tried: HoldOut | None) -> History:
        dataset = self._experiment.dataset
        members = dataset.members[by]
        order = np.argsort(self._digests[members], kind="stable")
        rows = members[order]
        spread, grid = spread_of(dataset, members), self._values.grid(members)
        history = History(
            self._digests[rows],
            tried.figures.copy() if tried else HeldOut(),
            spread=spread,
            usual=usual_of(dataset, weighty(dataset, members), spread, _residuals(dataset, tried, spread)),
            constant=constant_of(self._experiment, members),
            latest=None if dataset.times is None else float(dataset.times[members].max()),
            keys=self._values.keys(rows, grid),
            grid=grid,
            was_searched=None if self._searched is None else self._searched[rows],
        )
        if not tried or not tried.model.prediction:
            return history
        places = np.searchsorted(tried.rows, rows)
        was_held = tried.rows.take(places, mode="clip") == rows
        recorded = places[was_held][: _MOST_RECORDED // dataset.schema.n_outputs]
        prediction = replace(tried.model.prediction.take(recorded), bounds=None)
        has_users_code = self._experiment.chains[0].has_users_code
        return replace(history, was_held=was_held, prediction=prediction, order=order if has_users_code else None)


def constant_of(experiment: Experiment, rows: np.ndarray) -> Prediction:
    """The baseline's one answer, if it is trained on these rows."""
    dataset, metrics = experiment.dataset, experiment.metrics
    return best_constant(dataset, rows, metrics.on(dataset, ignore) if metrics else None)


def weighty(dataset: Dataset, rows: np.ndarray) -> np.ndarray:
    """A row of no weight is as good as absent."""
    return rows if dataset.weights is None else rows[dataset.weights[rows] > 0]


def _residuals(dataset: Dataset, tried: HoldOut | None, spread: list[float]) -> Residuals | None:
    if not tried or not tried.model.prediction:
        return None
    rows = weighty(dataset, tried.rows)
    return Residuals.of(dataset, rows, tried.model.prediction.take(np.searchsorted(tried.rows, rows)), spread)
