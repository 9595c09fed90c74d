"""Cross-conformal calibration: from the errors on held-out folds to the radius of an interval."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.data.traits import KEY_BITS, Traits
from pipeline.results import Prediction, combined
from pipeline.scoring.difficulty import PARTS, learn_difficulty
from pipeline.scoring.intervals import Calibration, are_strangers, clues, fewest_rows

_MOST_CATEGORIES = 1_000  # of a column in which a new one is a surprise
_LEAST_SPREAD = 0.1  # of the mean distance between the outer quantiles
_CHANCE = 2.5  # standard errors
_RECENT, _TESTED = 3, 2  # folds: that show the errors' growth, and on which the rule is tried
_REACH = 1.5  # folds, from the middle of the latest to the end of the next
_FALLEN = 0.6  # of the radius of all folds
_TOLERATED = 0.15  # below the level, in a backtest


class HeldFold(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    prediction: Prediction


def calibrate(
    dataset: Dataset,
    train: np.ndarray,
    folds: Sequence[HeldFold],
    traits: Callable[[np.ndarray], Traits],
    level: float,
    *,
    log: bool,
    in_time_order: bool,
) -> Calibration:
    """For a fit on the rows `train`. In time order its `folds` come the latest first. Every row counts once."""
    rows = np.concatenate([fold.test for fold in folds])
    ages = np.repeat(np.arange(len(folds)), [len(fold.test) for fold in folds])
    prediction, held = combined([fold.prediction for fold in folds], np.concatenate), traits(rows)
    floor = np.where(dataset.y[train].min(axis=0) >= 0, 0, -np.inf)
    seen = traits(train)
    calibration = Calibration(np.zeros(0), log, floor, _known(seen), ~np.isnan(seen.numbers).any(axis=0))
    if prediction.quantiles is not None:
        half = np.ptp(calibration.scaled(prediction.quantiles), axis=1).mean() / 2
        calibration = replace(calibration, least_spread=np.array([_LEAST_SPREAD * half or 1.0]))
    centre, spread = calibration.centre_and_spread(prediction)
    errors = np.abs(calibration.scaled(dataset.y[rows]) - centre) / spread
    if prediction.quantiles is None:
        relative = _within_folds(errors, ages) if in_time_order else errors
        trees, difficulty = learn_difficulty(clues(held, centre), relative, _parts(dataset, rows, in_time_order))
        calibration, errors = replace(calibration, trees=trees), errors / difficulty
    is_stranger = np.concatenate([_strangers(fold, traits, calibration.known) for fold in folds])
    is_usual = ~is_stranger if (~is_stranger).sum() >= fewest_rows(level) else np.ones(len(rows), bool)
    ages = ages * in_time_order

    def radius(chosen: np.ndarray) -> np.ndarray:
        return np.array([_radius_in_time(column, ages[chosen], level) for column in errors[chosen].T])

    coverage = min(_backtest(column, ages[is_usual], level) for column in errors[is_usual].T)
    if coverage < level:
        return Calibration(np.full(errors.shape[1], np.nan), log, backtest=np.array(coverage))
    return replace(calibration, radius=radius(is_usual), strangers_radius=radius(is_stranger))


def conformal_radius(errors: np.ndarray, level: float) -> float:
    """It leaves room for one more row, whose error may be the largest of all. NaN if they are too few."""
    rank = math.ceil(round(level * (len(errors) + 1), 9))
    return float(np.partition(errors, rank - 1)[rank - 1]) if rank <= len(errors) else math.nan


def _radius_in_time(errors: np.ndarray, ages: np.ndarray, level: float) -> float:
    """That of all the errors while they are steady. Otherwise the latest, grown as it has been growing."""
    overall = conformal_radius(errors, level)
    recent = [conformal_radius(errors[ages == age], level) for age in np.unique(ages)[:_RECENT]]
    if len(recent) < 2 or not min(recent) > 0 or np.isnan(recent).any():
        return overall
    if max(recent[:2]) < _FALLEN * overall:
        return max(recent[:2])
    is_latest = ages == ages.min()
    ranks = errors.argsort().argsort()
    is_growing = -np.corrcoef(ranks, ages)[0, 1] * math.sqrt(len(errors)) > _CHANCE
    if not (is_growing or _misses(errors[is_latest] <= overall, level)):
        return overall
    growth = max(1, recent[0] / recent[-1]) ** (1 / (len(recent) - 1))
    return max(overall, recent[0] * growth**_REACH)


def _backtest(errors: np.ndarray, ages: np.ndarray, level: float) -> float:
    """The share of the latest folds that the earlier ones' radius covered, if that is far too low; or else 1."""
    covered = [np.zeros(0, bool)]
    for age in np.unique(ages)[:-2][:_TESTED]:  # growth takes two folds to see
        radius = _radius_in_time(errors[ages > age], ages[ages > age], level)
        covered += [] if math.isnan(radius) else [errors[ages == age] <= radius]
    inside = np.concatenate(covered)
    return inside.mean() if len(inside) and _misses(inside, level) and inside.mean() < level - _TOLERATED else 1.0


def _misses(covered: np.ndarray, level: float) -> bool:
    """Whether it falls short of the level by more than chance."""
    return bool(covered.mean() < level - _CHANCE * math.sqrt(level * (1 - level) / len(covered)))


def _within_folds(errors: np.ndarray, ages: np.ndarray) -> np.ndarray:
    """Trees would take the growth out of the errors, and could not carry it on."""
    means = np.array([errors[ages == age].mean(axis=0) for age in range(ages.max() + 1)])
    return errors / np.where(means > 0, means, 1)[ages]


def _parts(dataset: Dataset, rows: np.ndarray, in_time_order: bool) -> np.ndarray:
    """Rows whose errors depend on each other stay together."""
    if in_time_order:
        times = rows if dataset.times is None else dataset.times[rows]
        return np.sort(times).searchsorted(times) * PARTS // len(rows)
    units = np.arange(len(rows)) if dataset.units is None else np.unique(dataset.units[rows], return_inverse=True)[1]
    return np.random.default_rng(0).permutation(units.max() + 1)[units] % PARTS


def _known(traits: Traits) -> np.ndarray | None:
    columns = [own for column in traits.keys.T if len(own := np.unique(column)) <= _MOST_CATEGORIES]
    return np.concatenate(columns) if columns else None


def _strangers(fold: HeldFold, traits: Callable[[np.ndarray], Traits], known: np.ndarray | None) -> np.ndarray:
    if known is None:
        return np.zeros(len(fold.test), bool)
    return are_strangers(traits(fold.test), np.unique(traits(fold.train).keys[:, np.unique(known >> KEY_BITS)]))
