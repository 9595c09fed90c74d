"""Intervals whose width follows the row, and the warnings of `predict` about rows that training has not met."""

import runpy
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import pipeline
from pipeline.results import Prediction
from pipeline.scoring import calibration, intervals, metrics
from pipeline.scoring.difficulty import learn_difficulty

NORMAL_WIDTH = 2 * 1.645


def uneven_table(rows=2_400):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=rows), "kind": np.where(random.random(rows) < 0.2, "hard", "easy")})
    return frame.assign(y=frame.x + random.normal(size=rows) * np.where(frame.kind == "hard", 5, 0.5))


def judged(predictions, actual=None):
    low, high = predictions.predicted_low, predictions.predicted_high
    actual = predictions.actual if actual is None else actual
    return pd.DataFrame({"covered": actual.between(low, high), "width": high - low})


def own_columns():
    columns = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["kind"]), remainder=SimpleImputer())
    return make_pipeline(columns, Ridge())


@pytest.mark.parametrize("form", ["encoded", "frame", "array"])
def test_easy_and_hard_rows_each_get_their_own_width(form):
    table = uneven_table()
    x = np.c_[table.x, table.kind == "hard"] if form == "array" else table.drop(columns="y")
    model = {"encoded": "ridge", "frame": own_columns(), "array": Ridge()}[form]
    result = pipeline.cross_validate(model, x, table.y, folds=2, interval=0.9)
    by_kind = judged(result.predictions).groupby(table.kind[result.predictions.row].to_numpy()).mean()
    assert by_kind.covered.between(0.85, 0.95).all()
    np.testing.assert_allclose(by_kind.width[["easy", "hard"]], [0.5 * NORMAL_WIDTH, 5 * NORMAL_WIDTH], rtol=0.2)
    assert result.scores.width_hardest.mean() > 5 * result.scores.width_easiest.mean()


def test_even_noise_keeps_one_width():
    table = uneven_table().assign(y=lambda frame: frame.x + np.random.default_rng(1).standard_t(4, len(frame)))
    found = pipeline.cross_validate("ridge", table, "y", folds=4, interval=0.9).predictions
    assert (judged(found).width.groupby(found.split).std() < 1e-9).all()


def test_no_row_has_a_say_in_its_own_difficulty():
    random = np.random.default_rng(0)
    clues, parts = random.normal(size=(500, 2)), np.arange(500) % 5
    errors = np.abs(random.normal(size=(500, 1)) * np.exp(clues[:, :1]))
    changed = errors.copy()
    changed[:50:5] = errors[:50:5][::-1]  # ten of the first part change places
    one, other = (learn_difficulty(clues, each, parts).of_rows for each in (errors, changed))
    assert one.std() > 0.5
    np.testing.assert_allclose(one[parts == 0], other[parts == 0], rtol=1e-6)


def test_a_target_that_was_never_negative_gets_no_negative_bound():
    table = uneven_table(400)
    found = pipeline.cross_validate("ridge", table.assign(y=np.exp(table.x)), "y", folds=2, interval=0.9).predictions
    assert found.predicted_low.min() == 0 > found.predicted.min()
    assert pipeline.cross_validate("ridge", table, "y", folds=2, interval=0.9).predictions.predicted_low.min() < 0


def test_with_weights_it_covers_the_rows_and_says_so():
    random = np.random.default_rng(0)
    x, exposure = random.normal(size=(900, 2)), random.choice([0, 0.05, 1], 900)
    y = x[:, 0] + random.normal(size=900) / np.sqrt(exposure + 1e-6)
    result = pipeline.cross_validate("ridge", x, y, folds=3, interval=0.9, weight=exposure)
    counted = result.predictions.query("weight > 0")
    assert judged(counted).covered.mean() == pytest.approx(0.9, abs=0.03)
    np.testing.assert_allclose(result.scores.coverage, judged(counted).covered.groupby(counted.split).mean())


DAYS = np.arange(500)
COURSES = {
    "steady": lambda x, noise: x + noise,
    "trend": lambda x, noise: x + noise + 0.02 * DAYS,
    "growth": lambda x, noise: 100 * 1.002**DAYS * (1 + 0.1 * x + 0.05 * noise),
    "calmer": lambda x, noise: x + noise * np.where(DAYS < 230, 6, 1),
    "shock": lambda x, noise: x + noise + 30 * (DAYS > 345),
}


def next_hundred_days(course, store, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, len(DAYS)))
    table = pd.DataFrame(
        {"day": pd.date_range("2020-01-01", periods=len(DAYS)), "x": x, "y": COURSES[course](x, noise)}
    )
    summary = pipeline.train("ridge", table[:400], "y", store=store, time="day", interval=0.9)
    return summary, judged(pipeline.load(store).predict(table[400:]), table.y[400:])


@pytest.mark.parametrize(("course", "widest"), [("steady", 3.8), ("calmer", 4.5), ("trend", 15), ("growth", 280)])
def test_in_time_order_bounds_follow_the_latest_errors_and_their_growth(tmp_path, course, widest):
    found = pd.concat(next_hundred_days(course, tmp_path / str(seed), seed)[1] for seed in range(3))
    assert found.covered.mean() > 0.85
    assert found.width.mean(skipna=False) < widest


def test_bounds_that_fail_their_backtest_are_withheld_with_the_reason(tmp_path):
    with pytest.warns(UserWarning, match="withheld") as caught:
        summary, found = next_hundred_days("shock", tmp_path)
    assert found.width.isna().all()
    assert any("withheld" in each for each in summary["warnings"])
    assert str(caught[-1].message).startswith("Bounds are withheld")  # by `predict`


@pytest.mark.parametrize("model", ["ridge", own_columns()], ids=["encoded", "frame"])
def test_a_new_category_or_gap_gets_no_bounds_from_a_store_or_its_export(cli, model):
    table, rows = (
        uneven_table(600),
        pd.DataFrame({"x": [0, 0, 0, 0, np.nan], "kind": ["easy", "hard", "hadr", None, "easy"]}),
    )
    pipeline.train(model, table, "y", store="store", interval=0.9)
    cli("models", "export", "--store", "store", "--out", "exported")
    with pytest.warns(UserWarning, match="get no bounds"):
        served, exported = pipeline.load("store").predict(rows), runpy.run_path("exported/predict.py")["predict"](rows)
    widths = served.predicted_high - served.predicted_low
    assert widths.isna().tolist() == [False, False, True, True, True]
    assert widths[1] > 4 * widths[0]
    pd.testing.assert_frame_equal(exported, served[exported.columns])


def test_where_new_categories_are_common_they_get_a_width_of_their_own():
    random = np.random.default_rng(0)
    shop = np.concatenate([random.integers(0, 5, 900), 5 + random.integers(0, 70, 100)])
    table = pd.DataFrame({"shop": shop, "y": random.normal(0, 10, 75)[shop] + random.normal(size=1_000)})
    table["x"] = random.normal(size=1_000)
    result = pipeline.cross_validate("ridge", table, "y", categorical="shop", folds=5, interval=0.9, shuffle=True)
    found = result.predictions.assign(shop=shop[result.predictions.row])
    is_new = found.groupby("shop").split.transform("nunique") == 1
    assert judged(found[is_new]).width.min(skipna=False) > 15
    assert judged(found[is_new]).covered.mean() > 0.75


def test_predict_warns_of_a_column_that_is_wholly_outside_training_or_has_many_more_gaps(tmp_path):
    random = np.random.default_rng(0)
    table = pd.DataFrame({"day": range(300), "temp": random.uniform(0, 30, 300), "y": random.normal(size=300)})
    table["veneer"] = random.choice(["none", "brick", None], 300, p=[0.35, 0.63, 0.02])
    pipeline.train("ridge", table, "y", store=tmp_path, time="day", feature=["day", "temp", "veneer"])

    def warned(**columns):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pipeline.load(tmp_path).predict(table.assign(**columns))
        return " ".join(str(each.message) for each in caught)

    assert not warned(day=table.day + 300, temp=table.temp + 5)
    assert "outside training's range in 'temp'" in warned(temp=1.8 * table.temp + 32)
    assert "Many of these rows are empty in 'veneer'" in warned(veneer=table.veneer.replace("none", None))


def test_the_fifths_by_hand():
    half = np.arange(1.0, 11)[:, None]
    actual = np.where(half > 9, 99, np.where(half < 2, -99, 0))
    prediction = Prediction(np.zeros((10, 1)), bounds=np.stack([-half, half], axis=1))
    assert intervals.scores(metrics.Tested(actual, prediction)) == {
        **{"coverage": 0.8, "width": 11},
        **{"coverage_easiest": 0.5, "width_easiest": 3, "coverage_hardest": 0.5, "width_hardest": 19},
    }
    assert calibration.conformal_radius(half[:, 0], 0.8) == 9
    assert np.isnan(calibration.conformal_radius(half[:8, 0], 0.9))


def test_the_console_a_printed_result_and_the_report_show_the_fifths(cli):
    (table := uneven_table(600)).to_csv("table.csv", index=False)
    result = pipeline.cross_validate("ridge", table, "y", folds=2, interval=0.9)
    flags = "--target", "y", "--model", "ridge", "--folds", 2, "--interval", 0.9, "--out", "run"
    shown = cli("cv", "table.csv", *flags, as_json=False).out, repr(result), Path("run/report.html").read_text("utf-8")
    for text in shown:
        assert "hardest fifth" in text
        assert f"{result.scores.width_hardest.mean():.4g}" in text


def test_cv_warns_of_a_coverage_that_falls_far_short():
    table = uneven_table(600).sort_values("kind").drop(columns="kind")
    result = pipeline.cross_validate("ridge", table, "y", cv=[(np.arange(400), np.arange(500, 600))], interval=0.9)
    assert f"held only {result.scores.coverage.item():.0%}" in " ".join(result.summary["warnings"])
