import runpy
from pathlib import Path

import numpy as np
import pytest

simulation = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "coverage.py"))


@pytest.mark.parametrize("name", ["LeastSquares", "NearestMean"])
def test_the_simulations_truth_is_the_error_on_new_rows(name):
    problem, random, scores = simulation[name](), np.random.default_rng(0), []
    for _ in range(1000):
        x, y = problem.draw(540, random)
        squared = np.mean((problem.predict(x[:40, :5], y[:40], x[40:, :5]) - y[40:]) ** 2)
        scores.append(squared if problem.metric == "mse" else 1 - squared)
    assert np.mean(scores) == pytest.approx(problem.truth(40, random), rel=0.01)


def test_the_interval_covers_the_truth_where_the_naive_one_does_not():
    rates = simulation["measure"](simulation["LeastSquares"](), "5 folds, 5 repeats", 100, trials=100, seed=0)
    coverage, naive_coverage, false_alarms, naive_false_alarms = rates
    assert coverage > 0.85 > 0.75 > naive_coverage
    assert false_alarms < 0.12 < 0.25 < naive_false_alarms
