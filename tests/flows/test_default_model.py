"""`auto`, `tabular`, and an `mlp` that chooses its length."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

import pipeline
from pipeline.base.seeds import derive_seed
from pipeline.execution import bagging
from pipeline.registry import hold_out
from pipeline.stages import blend
from tests.flows.support import (
    ROOT,
    classification_table,
    command,
    grouped_table,
    predictions_of,
    regression_table,
    run_export,
)

SIDES = [(np.arange(200), np.arange(200, 600))]


def features(rows=600, seed=0, columns=4):
    random = np.random.default_rng(seed)
    return pd.DataFrame(random.normal(size=(rows, columns))).add_prefix("x"), random


def model_in(result, name="auto"):
    return result.summary["models"][name]


def against_the_baseline(result, metric, name="auto"):
    return model_in(result, name)["metrics"][metric]["mean"] / model_in(result, "baseline")["metrics"][metric]["mean"]


@pytest.fixture
def inner_folds(monkeypatch):
    """Those of every bagged fit: its training rows, and each fold's two sides."""
    seen, folds_of = [], bagging.bagging_folds

    def spy(experiment, fit):
        folds = folds_of(experiment, fit)
        if experiment.chains[fit.chain].is_bagged:
            seen.append((experiment.dataset, fit.train, folds))
        return folds

    monkeypatch.setattr(bagging, "bagging_folds", spy)
    return seen


def test_a_target_alone_gives_auto_on_five_folds_and_says_what_it_chose(cli, table):
    done = cli("cv", "table.csv", "--target", "y", "--out", "run", as_json=False)
    summary = cli("cv", "table.csv", "--target", "y", "--out", "run").summary
    auto = summary["models"]["auto"]
    assert (summary["splits"], auto["reused"], summary["warnings"]) == (5, 5, [])
    assert auto["metrics"]["rmse"]["mean"] < 0.6  # the noise is 0.5
    assert sum(auto["blend"].values()) == pytest.approx(1, abs=1e-3)
    line = f"auto chose {auto['blend']['linear']:.0%} linear"
    assert line in done.out
    assert line in Path("run/report.html").read_text(encoding="utf-8")
    assert not {"epochs", "batch_size"} & summary["settings"].keys()


@pytest.mark.parametrize("learner", ["linear", "boosting", "tabular"])
def test_it_leans_on_the_learner_that_suits_the_table(learner):
    x, random = features(1_000)
    signals = {"linear": 3 * x.x0 - x.x1, "boosting": 4.0 * (x.x0 > 0.3) * (x.x1 < 0), "tabular": x.x0 * x.x1 + x.x2}
    y = signals[learner] + random.normal(0, 0.05, len(x))
    x = np.exp(6 * x) if learner == "boosting" else x  # trees go by order alone
    result = pipeline.cross_validate("auto", x, y, cv=[(np.arange(800), np.arange(800, 1_000))])
    assert model_in(result)["blend"][learner] > 0.6


def test_it_blends_under_the_headline():
    x, random = features()
    y = x.x0 + np.where(random.random(len(x)) < 0.1, 30 * x.x1.abs(), 0)

    def chosen(metric):
        return model_in(pipeline.cross_validate("auto", x, y, cv=SIDES, metric=metric))["blend"]

    assert chosen("mae") != chosen("rmse") == chosen(None)


@pytest.mark.parametrize(("model", "most"), [("auto", 1.02), ("tabular", 1.02), ("mlp", 1.08)])
@pytest.mark.parametrize("metric", ["rmse", "log_loss"])
def test_on_noise_it_is_about_a_constant(model, most, metric):
    def ratio(seed):
        x, random = features(seed=seed)
        y = random.normal(size=len(x)) if metric == "rmse" else random.choice(["no", "yes"], len(x), p=[0.7, 0.3])
        return against_the_baseline(pipeline.cross_validate(model, x, y, cv=SIDES), metric, model)

    assert np.mean(list(map(ratio, range(4)))) < most


@pytest.mark.parametrize("settings", [{}, pytest.param({"tune": "auto", "trials": 3}, marks=pytest.mark.slow)])
def test_the_test_rows_change_nothing_that_it_chose(settings):
    x, random = features(260)
    y = np.sin(x.x0) + x.x1 + random.normal(0, 0.3, len(x))
    sides = [(np.arange(200), np.arange(200, 260))]
    first = pipeline.cross_validate("auto", x, y, cv=sides, **settings)
    x.iloc[230:], y.iloc[200:] = 50 * x.iloc[230:], -y.iloc[200:]
    second = pipeline.cross_validate("auto", x, y, cv=sides, **settings)
    assert model_in(first)["blend"] == model_in(second)["blend"]
    np.testing.assert_array_equal(first.predictions.predicted[:30], second.predictions.predicted[:30])


def test_its_folds_keep_groups_together_and_hold_each_row_out_once(inner_folds):
    table = regression_table().assign(patient=lambda frame: frame.index % 30)
    pipeline.cross_validate("auto", table, "y", group="patient", folds=2)
    assert len(inner_folds) == 2
    for dataset, train, folds in inner_folds:
        assert sorted(np.concatenate([held for _, held in folds])) == sorted(train)
        assert not any(set(dataset.units[learning]) & set(dataset.units[held]) for learning, held in folds)


def test_in_time_order_it_judges_on_the_future_and_then_learns_from_all_rows(inner_folds):
    x, random = features(300, columns=1)
    table = x.assign(day=x.index, is_late=(x.index >= 235) * 1.0)
    table["y"] = table.x0 + 10 * table.is_late + random.normal(0, 0.1, len(x))
    for model in ("auto", "mlp"):
        result = pipeline.cross_validate(model, table, "y", time="day", folds=2, test_size=45)
        # Only the latest training rows show the jump.
        assert result.predictions.query("split == 1").eval("abs(predicted - actual)").mean() < 5
    for dataset, _, folds in inner_folds:
        assert all(dataset.times[learning].max() < dataset.times[held].min() for learning, held in folds)


def test_a_member_never_learns_from_the_rows_that_weigh_it(monkeypatch):
    boost, learned = blend.boost, []

    def spy(classes, settings, rounds, replica, after_round):
        learned.append(replica.sizes)
        return boost(classes, settings, rounds, replica, after_round)

    monkeypatch.setattr(blend, "boost", spy)
    x, random = features()
    pipeline.cross_validate("auto", x, random.normal(size=len(x)), cv=SIDES, set={"auto.boosting.rounds": 5})
    assert learned == [(160, 40)] * 5


def test_its_probabilities_are_near_the_true_ones_and_never_certain():
    x, random = features(3_000)
    true = 1 / (1 + np.exp(-(2 * np.tanh(x.x0) + x.x1 * x.x2)))
    y = np.where(random.random(len(x)) < true, "yes", "no")
    found = pipeline.Classifier().fit(x[:1_500], y[:1_500]).predict_proba(x[1_500:])[:, 1]
    assert log_loss(y[1_500:], found) < log_loss(y[1_500:], true[1_500:]) + 0.025
    separable = pipeline.Classifier().fit(x[:30], np.where(x.x0[:30] > 0, "yes", "no"))
    assert separable.predict_proba(100 * x).min() > 0.02


@pytest.mark.parametrize("model", ["auto", "tabular"])
def test_it_takes_weights_gaps_many_categories_several_targets_and_any_unit(model):
    x, random = features(1_400, columns=2)
    shop, effects = random.integers(0, 120, len(x)), random.normal(size=120)
    y = pd.DataFrame({"near": x.x0 + effects[shop], "far": 1e6 + 1e4 * x.x1.abs()})
    is_spoilt = random.random(len(x)) < 0.3
    y[is_spoilt] *= -5
    x = x.assign(x0=x.x0.where(x.x0 < 1.5), x1=1e5 * x.x1, shop=[f"shop {each}" for each in shop])
    sides = [(np.arange(1_100), np.arange(1_100, 1_400))]
    result = pipeline.cross_validate(model, x, y, cv=sides, weight=1.0 - is_spoilt, scale=False)
    assert result.scores[["r2:near", "r2:far"]].to_numpy().min() > 0.75


@pytest.mark.parametrize("model", ["auto", "tabular", "mlp"])
def test_it_fits_five_rows_of_one_group(model):
    table = regression_table(5).assign(day=1)
    fitted = pipeline.Regressor(model, group="day").fit(table.drop(columns="y"), table.y)
    assert np.abs(fitted.predict(table.drop(columns="y")) - table.y).mean() < np.abs(table.y - table.y.mean()).mean()


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["keras", "stacked"])
def test_tabular_gives_the_same_with_keras_as_without(engine):
    table, settings = classification_table(), {"cv": [(np.arange(100), np.arange(100, 150))], "epochs": 3}
    native, other = (
        pipeline.cross_validate("tabular", table, "kind", engine=each, batch_size=32, **settings)
        for each in ("native", engine)
    )
    assert model_in(other, "tabular")["engine"] == engine
    pd.testing.assert_frame_equal(native.predictions, other.predictions, atol=1e-4)


@pytest.mark.parametrize("model", ["auto", "tabular"])
@pytest.mark.slow
def test_a_search_chooses_among_its_own_parameters(cli, table, model):
    flags = "--model", model, "--tune", "auto", "--trials", 6, "--store", "store"
    members = cli("train", "table.csv", "--target", "y", *flags).summary["models"][model]["searches"][0]["members"]
    for params in members:
        prefix = f"auto.{params.pop('auto.learner')}." if model == "auto" else "tabular."
        assert params
        assert all(name.startswith(prefix) for name in params)
    assert (pipeline.load("store").predict(table).predicted - table.y).abs().mean() < 0.5


@pytest.mark.parametrize(
    ("frame", "flags"),
    [
        (grouped_table({"north": 60, "south": 30}), "--target y --by shop --interval 0.8 --log-target"),
        (classification_table(), "--target kind --class-weight balanced"),
        pytest.param(
            regression_table(),
            "--target y --target c --model autoencoder+tabular --ensemble 2 --epochs 9",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["groups", "classes", "a chain"],
)
def test_a_store_and_its_export_predict_alike(cli, frame, flags):
    frame.to_csv("table.csv", index=False)
    cli("train", "table.csv", *flags.split(), "--store", "store")
    cli("models", "export", "--store", "store", "--out", "exported")
    expected = pipeline.load("store").predict(frame).drop(columns="version", errors="ignore")
    found = run_export("table.csv", "out.csv")[expected.columns]
    pd.testing.assert_frame_equal(found, expected, rtol=1e-5, check_dtype=False, check_categorical=False)


def test_the_stored_blend_is_the_one_that_was_scored(monkeypatch):
    table = classification_table()
    x, y = table.drop(columns="kind"), table.kind
    monkeypatch.setattr(hold_out, "derive_seed", lambda *_: derive_seed(0, "fit", 0, None))  # the first split's
    fitted = pipeline.Classifier().fit(x[:100], y[:100])
    scored = pipeline.cross_validate("auto", x, y, cv=[(np.arange(100), np.arange(100, 150))]).predictions
    np.testing.assert_allclose(fitted.predict_proba(x[100:]), scored.filter(like="proba_"), atol=1e-6)


@pytest.mark.processes
def test_auto_trains_without_keras_and_predicts_alike_in_a_new_process_without_any_library(tmp_path):
    def without(*libraries):
        for name in libraries:
            (tmp_path / "barred" / f"{name}.py").write_text("1 / 0")
        return {"PYTHONPATH": f"{tmp_path / 'barred'}{os.pathsep}{ROOT}"}

    (tmp_path / "barred").mkdir()
    (frame := classification_table()).to_csv(tmp_path / "table.csv", index=False)
    variables = without("keras", "tensorflow", "jax")
    for verb in (("train", "table.csv", "--target", "kind"), ("models", "export", "--out", "exported")):
        command("-m", "pipeline", *verb, "--store", "store", cwd=tmp_path, env=variables)
    without("sklearn", "skops")
    command("-m", "pipeline", "predict", "table.csv", "--store", "store", "--out", "a.csv", cwd=tmp_path, env=variables)
    command("exported/predict.py", "table.csv", "b.csv", cwd=tmp_path, env=without("pipeline"))
    expected = pipeline.load(tmp_path / "store").predict(frame).filter(like="proba_")
    for name in ("a.csv", "b.csv"):
        np.testing.assert_allclose(pd.read_csv(tmp_path / name).filter(like="proba_"), expected, atol=1e-9)


@pytest.mark.processes
@pytest.mark.slow
def test_workers_give_the_same_as_this_process(cli, cluster):
    table = grouped_table({f"shop {number}": 30 for number in range(8)})
    here = pipeline.cross_validate("auto", table, "y", by="shop", cpu_workers=1).predictions
    table.to_csv("table.csv", index=False)
    there = pipeline.cross_validate("auto", table, "y", by="shop", client=cluster).predictions
    cli("cv", "table.csv", "--target", "y", "--by", "shop", "--out", "run")  # which spreads its single fits
    for found in (there, predictions_of("run", "auto")):
        np.testing.assert_allclose(found.predicted, here.predicted, rtol=1e-9)


def test_mlp_stops_by_itself_unless_it_is_told_a_length():
    x, random = features(200)
    y = random.normal(size=len(x))
    own = pipeline.Regressor("mlp").fit(x, y).history_
    assert len(own["loss"]) == np.argmin(own["val_loss"]) + 1 + 10
    assert pipeline.Regressor("mlp", epochs=100).fit(x, y).history_.keys() == {"loss"}
    patient = pipeline.Regressor("mlp", patience=500).fit(x, y).history_
    assert len(patient["loss"]) == 100


def test_a_length_that_was_chosen_is_not_reused_for_one_that_is_given(cli, table):
    def reused(*flags):
        flags = "--model", "mlp", "--splits", 1, "--out", "run", *flags
        return cli("cv", "table.csv", "--target", "y", *flags).summary["models"]["mlp"]["reused"]

    assert [reused(), reused("--epochs", 100), reused()] == [0, 0, 1]


@pytest.mark.parametrize("model", ["auto", "tabular"])
def test_one_mistyped_target_does_not_make_it_a_constant(model):
    x, random = features()
    y = 50 + 5 * x.x0 + 10 * x.x1 + random.normal(size=len(x))
    y[0] = 99_999
    assert pipeline.cross_validate(model, x, y, cv=SIDES, log_target=True).scores.mae.item() < 4


def test_one_wild_cell_does_not_carry_it_away():
    x, random = features(200)
    fitted = pipeline.Regressor().fit(x, x.x0 + random.normal(0, 0.1, len(x)))
    assert 2 < fitted.predict(x[:1].assign(x0=1e9)).item() < 10


def test_it_carries_a_trend_on_and_bends_where_the_table_does(cli):
    x, random = features(columns=1)
    table = x.assign(day=x.index, y=0.05 * x.index + 3 * np.sin(2 * x.x0) + random.normal(size=len(x)))
    table[:450].to_csv("table.csv", index=False)
    cli(
        "train",
        "table.csv",
        "--target",
        "y",
        "--time",
        "day",
        "--feature",
        "day",
        "--feature",
        "x0",
        "--store",
        "store",
    )
    cli("models", "export", "--store", "store", "--out", "exported")
    table[450:].to_csv("new.csv", index=False)
    for found in (pipeline.load("store").predict(table[450:]), run_export("new.csv", "out.csv")):
        assert np.sqrt(np.mean((found.predicted - found.y) ** 2)) < 1.4  # the noise is 1, and a line leaves 2.3


def test_rows_of_one_group_are_still_blended_with_a_notice():
    x, _ = features(500)
    result = pipeline.cross_validate("auto", x.assign(site=x.index % 2), x.x0 * x.x1, group="site", folds=2)
    assert against_the_baseline(result, "rmse") < 0.3
    assert any("one group" in each for each in result.summary["notices"])


def test_a_rate_that_is_given_is_used():
    x, _ = features()
    slow = {"auto.learner": "boosting", "auto.boosting.learning_rate": 0.001, "auto.boosting.rounds": 10}
    assert against_the_baseline(pipeline.cross_validate("auto", x, 2 * x.x0, cv=SIDES, set=slow), "rmse") > 0.98


def test_an_earlier_stage_does_not_learn_from_the_rows_that_weigh_the_blend():
    x, random = features(columns=30)
    result = pipeline.cross_validate("mlp+auto", x, random.normal(size=len(x)), cv=SIDES, epochs=40)
    assert model_in(result, "mlp+auto")["blend"]["constant"] > 0.3


def test_a_trend_that_has_levelled_off_is_not_carried_on():
    x, random = features(columns=1)
    table = x.assign(t=x.index, day=x.index, y=100 * np.exp(-x.index / 50) + 2 * x.x0 + random.normal(size=len(x)))
    assert pipeline.cross_validate("tabular", table, "y", time="day", folds=2).scores.rmse.iloc[-1] < 2
