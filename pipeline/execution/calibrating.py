"""A fit's interval, from its folds' predictions. It needs the rows' features, so it runs where those are."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.messages import Caution, Warn, counted
from pipeline.data.traits import traits_of
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.folds import with_weight
from pipeline.results import FitResult, Prediction
from pipeline.scoring.calibration import HeldFold, calibrate
from pipeline.scoring.intervals import WITHHELD, Calibration, fewest_rows


@dataclass(frozen=True, eq=False)
class Uncalibrated:
    fit: Fit
    prediction: Prediction | None
    folds: Sequence[HeldFold]

    @property
    def by(self) -> str | None:
        return self.fit.by

    def moved(self, to: Callable[[np.ndarray], np.ndarray]) -> "Uncalibrated":
        folds = [HeldFold(to(train), to(test), prediction) for train, test, prediction in self.folds]
        return replace(self, fit=self.fit.moved(to), folds=folds)


class Interval(NamedTuple):
    arrays: dict[str, np.ndarray]  # of its calibration
    prediction: Prediction | None  # with its bounds

    def added_to(self, result: FitResult) -> FitResult:
        artifact = result.artifact and replace(result.artifact, interval=self.arrays)
        return replace(result, key=digest(result.key, self.arrays), prediction=self.prediction, artifact=artifact)


def too_few_rows(level: float) -> str:
    rows = counted(fewest_rows(level), "row")
    return f"--interval {level:g} needs the errors of {rows} that are held out from the training rows."


def interval_of(experiment: Experiment, item: Uncalibrated, warn: Warn) -> Interval:
    dataset, level, log = experiment.dataset, experiment.settings.interval, experiment.settings.log_target
    assert level
    traits = partial(traits_of, experiment.inputs[item.fit.chain].x)
    if not item.folds:
        calibration = Calibration(np.full(dataset.y.shape[1], np.nan), log)
        warn(Caution("no-interval", f"{too_few_rows(level)} Groups that have fewer get no interval."))
    else:
        folds = [_with_weight(experiment, fold) for fold in item.folds]
        order = {"log": log, "in_time_order": experiment.is_in_time_order}
        train = with_weight(experiment, item.fit.train)
        calibration = calibrate(dataset, train, [fold for fold in folds if len(fold.test)], traits, level, **order)
    chain = experiment.chains[item.fit.chain]

    def of_the_model(caution: Caution) -> None:
        if not chain.is_baseline:  # whose bounds nobody asked for
            warn(caution.of(chain.name, ": "))

    if calibration.backtest is not None:
        of_the_model(WITHHELD)
    prediction = item.prediction and calibration.around(item.prediction, partial(traits, item.fit.test), of_the_model)
    return Interval(calibration.arrays, prediction)


def _with_weight(experiment: Experiment, fold: HeldFold) -> HeldFold:
    """A row of no weight is as good as absent."""
    is_counted = np.isin(fold.test, with_weight(experiment, fold.test))
    return HeldFold(with_weight(experiment, fold.train), fold.test[is_counted], fold.prediction.take(is_counted))
