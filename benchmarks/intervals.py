"""90% intervals: what they cover by fifths, and their width beside one radius for all rows and MAPIE's."""

import logging

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_val_predict, train_test_split

import pipeline
from benchmarks.accuracy import Table

LEVEL = 0.9
REAL = (Table("modeldata", "deliveries", "time_to_delivery"), Table("mosaicData", "SaratogaHouses", "price"))
_TRAINING_ROWS, _SEEDS = 2_000, 5
NOISE = {
    "a fan": lambda x, draw: (0.2 + 1.5 * x[:, 0]) * draw.normal(size=len(x)),
    "a hard seventh": lambda x, draw: np.where(x[:, 2] > 0.85, 5, 0.5) * draw.normal(size=len(x)),
    "a skewed fan": lambda x, draw: (0.2 + 1.5 * x[:, 0]) * (draw.exponential(size=len(x)) - 1),
    "even": lambda x, draw: draw.normal(size=len(x)),
}


def intervals(bench):
    """90% intervals of boosting on simulated noise, and of three models on real tables"""
    for name, noise in NOISE.items():
        runs = [_simulated(noise, seed) for seed in range(_SEEDS)]
        rows = pd.concat(each[0] for each in runs)
        width, (one, mapie) = _coverage(bench, name, rows), np.mean([each[1:] for each in runs], axis=0)
        is_even = name == "even"
        bench.report(f"{name}: width, against one radius", f"{width:.2f}", width / one, at_most=1.05 if is_even else 1)
        bench.report(f"{name}: width, against MAPIE's", "", width / mapie, at_most=None if is_even else 1.1)
    table = pd.read_csv(bench.data)
    real = {each.name: each.rows for each in REAL} | {
        bench.data.stem: (table.drop(columns=bench.target), table[bench.target])
    }
    for name, (x, y) in real.items():
        for model in ("ridge", "boosting", "auto"):
            found = pipeline.cross_validate(model, x, y, folds=5, shuffle=True, interval=LEVEL, quiet=True)
            _coverage(bench, f"{model} on {name}", found.predictions.dropna(subset="predicted_low"))


def _coverage(bench, name, rows):
    """Returns the mean width."""
    covered = 100 * rows.actual.between(rows.predicted_low, rows.predicted_high)
    fifths = covered.groupby(pd.qcut(rows.predicted.rank(method="first"), 5, labels=False).to_numpy()).mean()
    bench.report(
        f"{name}: coverage, from 90.5%", f"{covered.mean():.1f}%", abs(covered.mean() - 90.5), at_most=2.5, unit="%"
    )
    bench.report(f"{name}: in the worst fifth by prediction", "", fifths.min(), at_least=84, unit="%")
    return (rows.predicted_high - rows.predicted_low).mean()


def _simulated(noise, seed):
    """Our rows, and the widths of the two others."""
    from mapie.regression import ConformalizedQuantileRegressor

    draw = np.random.default_rng(seed)
    x = draw.random((2 * _TRAINING_ROWS, 5))
    y = 4 * x[:, 0] + np.sin(6 * x[:, 1]) + noise(x, draw)
    train, test = np.split(np.arange(len(x)), 2)
    ours = pipeline.cross_validate("boosting", x, y, cv=[(train, test)], interval=LEVEL, seed=seed, quiet=True)
    held_out = cross_val_predict(HistGradientBoostingRegressor(), x[train], y[train], cv=KFold(5))
    learning, held = train_test_split(train, test_size=0.25, random_state=seed)
    theirs = ConformalizedQuantileRegressor(HistGradientBoostingRegressor(loss="quantile"), confidence_level=LEVEL)
    logging.disable(logging.INFO)  # it mentions each pair of quantiles that cross
    theirs.fit(x[learning], y[learning]).conformalize(x[held], y[held])
    bounds = theirs.predict_interval(x[test])[1]
    return ours.predictions, 2 * np.quantile(np.abs(held_out - y[train]), LEVEL), np.mean(bounds[:, 1] - bounds[:, 0])
