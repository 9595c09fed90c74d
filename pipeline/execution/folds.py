"""Folds of a fit's own training rows: to search by, to calibrate an interval on, and to bag a model over."""

from dataclasses import replace

import numpy as np

from pipeline.base.seeds import derive_seed
from pipeline.data.dataset import Dataset
from pipeline.data.splits import Sides, inner_folds
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.models.blends import bagging_for
from pipeline.scoring import intervals
from pipeline.spec.settings import FOLDS


def search_folds(experiment: Experiment, plan: ChainPlan, fit: Fit) -> list[Fit]:
    """A trial is one fit, where its choice will be bagged."""
    return [replace(fold, is_bagged=False) for fold in _folds(experiment, plan, fit, "search")]


def calibration_folds(experiment: Experiment, plan: ChainPlan, fit: Fit) -> list[Fit]:
    """None at all if they would hold too few rows."""
    level = experiment.settings.interval
    if not (level and fit.is_calibrated) or not (folds := _folds(experiment, plan, fit, "calibration")):
        return []
    rows = with_weight(experiment, np.concatenate([fold.test for fold in folds]))
    return folds if len(rows) >= intervals.fewest_rows(level) else []


def with_weight(experiment: Experiment, rows: np.ndarray) -> np.ndarray:
    weights = experiment.dataset.weights_of(rows)
    return rows if weights is None else rows[weights > 0]


def bagging_folds(experiment: Experiment, fit: Fit) -> list[Sides]:
    """None at all if its rows are too few. Those of no weight show no progress, and teach nothing."""
    if not len(counted := with_weight(experiment, fit.train)):
        return []
    seed = derive_seed(fit.seed, "bagging")
    if are_of_one_unit(experiment.dataset, counted):
        return inner_folds(replace(experiment.dataset, units=None, times=None), counted, FOLDS, 0, seed)
    folds, used = bagging_for(len(counted), in_time_order=experiment.is_in_time_order)
    return _sides(experiment, fit, counted, folds, seed)[:used]


def are_of_one_unit(dataset: Dataset, rows: np.ndarray) -> bool:
    """Or of one time."""
    return any(each is not None and not np.ptp(each[rows]) for each in (dataset.units, dataset.times))


def _folds(experiment: Experiment, plan: ChainPlan, fit: Fit, purpose: str) -> list[Fit]:
    """Each purpose has its own shuffle. Time allows none, so there they take turns among twice the folds."""
    settings, seed = experiment.settings, derive_seed(fit.seed, purpose)
    turns = 2 if experiment.is_in_time_order and settings.interval and plan.trials else 1
    sides = _sides(experiment, fit, fit.train, turns * settings.inner_folds, seed)
    own = sides[turns - 1 if purpose == "search" else 0 :: turns]
    return [
        Fit(fit.chain, fit.split, fit.by, derive_seed(seed, number), *rows, members=fit.members, is_calibrated=False)
        for number, rows in enumerate(own)
    ]


def _sides(experiment: Experiment, fit: Fit, rows: np.ndarray, folds: int, seed: int) -> list[Sides]:
    dataset, gap = experiment.dataset, getattr(experiment.settings, "gap", 0)
    if experiment.is_in_row_order and dataset.times is None:
        dataset = replace(dataset, times=dataset.rows)
        if len(fit.test):  # a caller's splitter shows its gap between the two sides
            gap = max(0, int(dataset.rows[fit.test.min()] - dataset.rows[fit.train.max()]) - 1)
    return inner_folds(dataset, rows, folds, gap, seed)
