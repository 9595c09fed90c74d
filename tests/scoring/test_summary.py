import json
import random
import subprocess
import sys
import weakref
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.linear_model import Ridge
from sklearn.metrics import f1_score, max_error, r2_score, roc_auc_score

from pipeline.errors import InputError
from pipeline.results import Prediction
from pipeline.scoring.statistics import corrected_t, holm
from tests.scoring.samples import CLASSIFIERS, REGRESSORS, board_of, classification, dataset_of, fits, regression, shops

THREE = {"ridge": Ridge(), "stiff": Ridge(200), "baseline": REGRESSORS["baseline"]}


def failing(results, when):
    return [replace(fit, prediction=None, error="loss became NaN") if when(fit) else fit for fit in results]


def by_hand(values):
    error = np.std(values, ddof=1) * np.sqrt(1 / len(values) + 1 / 4)
    low, high = stats.t.interval(0.95, len(values) - 1, np.mean(values), error)
    return low, high, 2 * stats.t.sf(abs(np.mean(values)) / error, len(values) - 1)


def test_the_interval_counts_splits_not_rows():
    dataset = regression(500)
    results = fits(dataset, REGRESSORS, 30)
    mse = [np.mean((fit.prediction.values - dataset.y[fit.test]) ** 2) for fit in results if fit.model == "ridge"]
    low, high, _ = by_hand(mse)
    summary = board_of(dataset, results).summarise()
    expected = {"mean": np.mean(mse), "std": np.std(mse, ddof=1), "low": low, "high": high}
    assert summary["models"]["ridge"]["metrics"]["mse"] == pytest.approx(expected)
    assert (summary["interval"], summary["warnings"]) == ("corrected-t", [])


def test_comparisons_pair_the_splits_that_both_finished():
    dataset = regression()
    results = failing(fits(dataset, THREE), lambda fit: fit.model == "stiff" and fit.split < 2)
    board = board_of(dataset, results)
    summary, rmse = board.summarise(), board.scores().pivot(index="split", columns="model", values="rmse")
    pairs = [(test["a"], test["b"]) for test in summary["comparisons"]]
    assert pairs == [("ridge", "stiff"), ("ridge", "baseline"), ("stiff", "baseline")]
    for test in summary["comparisons"]:
        differences = (rmse[test["a"]] - rmse[test["b"]]).dropna()
        found = [test[key] for key in ("difference", "low", "high", "p")]
        assert found == pytest.approx([differences.mean(), *by_hand(differences)], rel=1e-6, abs=0)
    smallest = min(summary["comparisons"], key=lambda test: test["p"])
    assert smallest["p_adjusted"] == 3 * smallest["p"]
    stiff = summary["models"]["stiff"]
    assert (stiff["fits"], stiff["failed"], stiff["errors"]) == (10, 2, [{"message": "loss became NaN", "count": 2}])
    assert "stiff: 2 of 10 splits failed" in summary["warnings"][0]
    assert "It beats the baseline" in summary["verdict"]
    assert "clearly better than stiff" in summary["verdict"]


def test_equal_scores_have_no_spread():
    estimate = corrected_t(np.array([0.1, 0.1, np.nan, 0.1]), np.full(4, 80), np.full(4, 20))
    assert (estimate.mean, estimate.std, estimate.low, estimate.high) == (0.1, 0, 0.1, 0.1)


def test_holm_by_hand():
    adjusted = holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.9])


def test_equal_models_cannot_be_told_apart():
    dataset = regression()
    summary = board_of(dataset, fits(dataset, {"twin": Ridge()} | REGRESSORS)).summarise()
    assert summary["comparisons"][0]["p"] == 1
    assert "cannot tell these apart" in summary["verdict"]


def test_a_model_worse_than_the_baseline_is_called_so():
    dataset = regression()
    results = fits(dataset, REGRESSORS)
    for fit in results[::2]:
        fit.prediction.values *= -1
    assert "It is worse than the baseline" in board_of(dataset, results).summarise()["verdict"]


def test_a_large_grid_lists_few_pairs_but_adjusts_for_all():
    dataset = regression()
    grid = {f"ridge[{alpha}]": Ridge(alpha) for alpha in range(0, 1200, 100)}
    results = fits(dataset, grid | {"baseline": REGRESSORS["baseline"]}, 4)
    summary = board_of(dataset, results, grids={"ridge": list(grid)}).summarise()
    assert len(summary["comparisons"]) == 12 + 11
    assert all({"ridge[0]", "baseline"} & {test["a"], test["b"]} for test in summary["comparisons"])
    assert max(test["p_adjusted"] / test["p"] for test in summary["comparisons"]) > 23
    assert "optimistic" in summary["verdict"]


def test_rare_positives_bring_recall_and_the_baseline_into_the_verdict():
    dataset = classification((0.95, 0.05), rows=1000)
    board = board_of(dataset, fits(dataset, CLASSIFIERS))
    means, verdict = board.scores().groupby("model").mean(numeric_only=True), board.summarise()["verdict"]
    assert f"recall of logistic on them is {means.recall['logistic']:#.4g}" in verdict
    assert f"recall 0.000 and yet accuracy {means.accuracy['baseline']:#.4g}" in verdict


@pytest.mark.parametrize(
    ("models", "splits", "fails", "words"),
    [
        (REGRESSORS, 1, (), "from one split"),
        (REGRESSORS, 3, ("ridge",), "no verdict"),
        (REGRESSORS, 3, ("ridge", "baseline"), "no verdict"),
        ({"baseline": REGRESSORS["baseline"]}, 3, (), "rmse of baseline is"),
    ],
)
@pytest.mark.parametrize("dataset", [regression(), shops()], ids=["plain", "by"])
@pytest.mark.filterwarnings("error")
def test_degenerate_runs_are_strict_json(dataset, models, splits, fails, words):
    summary = board_of(dataset, failing(fits(dataset, models, splits), lambda fit: fit.model in fails)).summarise()
    assert json.loads(json.dumps(summary, allow_nan=False)) == summary
    assert words in summary["verdict"]
    assert all(test["p"] is None for test in summary["comparisons"])


def test_an_undefined_headline_is_explained():
    dataset = classification()
    results = [replace(fit, prediction=Prediction(fit.prediction.values)) for fit in fits(dataset, CLASSIFIERS, 2)]
    summary = board_of(dataset, results, metric="roc_auc", split_kind="time").summarise()
    assert "roc_auc is undefined in 2 of 2 splits" in summary["warnings"][0]
    assert summary["interval"] == "corrected-t-unvalidated"


@pytest.mark.parametrize("dataset", [regression(), shops()], ids=["plain", "by"])
def test_the_order_of_arrival_changes_nothing(dataset):
    results = fits(dataset, THREE, 5)
    first = board_of(dataset, results)
    second = board_of(dataset, random.Random(0).sample(results, len(results)), THREE)
    assert json.dumps(first.summarise()) == json.dumps(second.summarise())
    pd.testing.assert_frame_equal(first.scores(), second.scores(), check_exact=True)
    assert list(first.scores().model.unique()) == list(THREE)


def pooled(results, model, split, field):
    chosen = [fit for fit in results if (fit.model, fit.split) == (model, split)]
    values = [getattr(fit.prediction, field) for fit in chosen]
    return np.concatenate([fit.test for fit in chosen]), np.concatenate(values)


def test_groups_are_pooled_within_a_split_and_flattery_is_pointed_out():
    dataset = shops()
    results = fits(dataset, REGRESSORS)
    r2 = [
        r2_score(dataset.y[test], values) for test, values in (pooled(results, "ridge", s, "values") for s in range(10))
    ]
    summary = board_of(dataset, results).summarise()
    found = summary["models"]["ridge"]["metrics"]["r2"]
    assert (found["low"], found["high"]) == pytest.approx(by_hand(r2)[:2])
    own = [r2_score(dataset.y[f.test], f.prediction.values) for f in results if (f.model, f.by) == ("baseline", "b")]
    assert summary["groups"]["b"]["baseline"]["r2"] == pytest.approx(np.mean(own))
    assert found["mean"] > 0.8 > 0.2 > summary["groups"]["b"]["ridge"]["r2"]
    assert "flatters" in summary["warnings"][0]


def test_pooling_is_exact_for_ranks_when_a_group_misses_a_split():
    plain = classification()
    dataset = dataset_of(plain.features.numbers, plain.y, classes=("no", "yes"), positive=1, by=np.arange(400) % 2)
    results = fits(dataset, CLASSIFIERS, 3)[:-2]
    splits = [pooled(results, "logistic", split, "probabilities") for split in range(3)]
    expected = np.mean([roc_auc_score(dataset.y[test], given[:, 1]) for test, given in splits])
    summary = board_of(dataset, results).summarise()
    assert summary["models"]["logistic"]["metrics"]["roc_auc"]["mean"] == pytest.approx(expected)


def test_a_split_with_a_failed_group_is_left_out_whole():
    dataset = shops()
    results = fits(dataset, REGRESSORS, 4)
    summary = board_of(dataset, failing(results, lambda fit: fit.key == "ridge/c/3")).summarise()
    without = board_of(dataset, [fit for fit in results if fit.split < 3]).summarise()
    assert summary["models"]["ridge"]["metrics"]["mse"] == pytest.approx(without["models"]["ridge"]["metrics"]["mse"])
    assert "failed in 1 of 4 splits" in summary["warnings"][0]


def test_predictions_are_let_go_once_their_split_is_complete():
    dataset = shops()
    results = fits(dataset, REGRESSORS, 2)[:-1]
    held = [weakref.ref(fit.prediction) for fit in results]
    board = board_of(dataset, iter(results), REGRESSORS)
    del results
    assert sum(reference() is not None for reference in held) == 2
    assert len(board.scores()) == 11


def test_users_metrics_get_what_scikit_learn_would_give_them():
    dataset = classification(classes=("3", "7"), labels=np.array([3, 7]))
    custom = {"mine": lambda actual, predicted: f1_score(actual, predicted, pos_label=7)}
    scores = board_of(dataset, fits(dataset, CLASSIFIERS, 2), custom=custom).scores()
    np.testing.assert_allclose(scores.mine, scores.f1)
    dataset = regression()
    (fit,) = fits(dataset, {"ridge": Ridge()}, 1)
    scores = board_of(dataset, [fit], custom={"worst": max_error, "rank": lambda actual, _: actual.ndim}).scores()
    assert (scores.worst[0], scores["rank"][0]) == (np.abs(dataset.y[fit.test] - fit.prediction.values).max(), 1)
    with pytest.raises(InputError, match="'many' failed"):
        board_of(dataset, [fit], custom={"many": np.subtract})
    with pytest.raises(InputError, match="another name"):
        board_of(dataset, [fit], custom={"mse": max_error})


def test_scoring_and_reporting_import_nothing_slow():
    code = "import sys, pipeline.scoring.scoreboard, pipeline.report.page; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sklearn", "scipy.stats"} & set(loaded)


def test_small_groups_that_are_alike_are_not_said_to_flatter():
    random = np.random.default_rng(0)
    x = random.normal(size=(300, 1))
    dataset = dataset_of(x, 2 * x + random.normal(size=(300, 1)), by=np.arange(300) % 20)
    summary = board_of(dataset, fits(dataset, REGRESSORS)).summarise()
    within = np.median([group["ridge"]["r2"] for group in summary["groups"].values()])
    assert summary["models"]["ridge"]["metrics"]["r2"]["mean"] - within > 0.2
    assert summary["warnings"] == []


def test_when_the_positive_class_is_the_common_one_the_verdict_names_the_rare_one():
    dataset = classification((0.05, 0.95), rows=1000)
    assert "make 'no' the positive" in board_of(dataset, fits(dataset, CLASSIFIERS, 2)).summarise()["verdict"]
