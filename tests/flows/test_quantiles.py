"""--quantiles, and the fold models of `return_models`."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_pinball_loss

import pipeline
from pipeline.data.memory import Room
from pipeline.flows.cv import fold_models
from tests.flows.support import MODULES, NETWORKS, classification_table, grouped_table, run_export

LEVELS = [0.1, 0.5, 0.9]
COLUMNS = [f"quantile_{level}" for level in LEVELS]
SIDES = [(np.arange(1_200), np.arange(1_200, 1_600))]


def fanning_table(rows=1_600):
    random = np.random.default_rng(0)
    x = random.uniform(0, 1, rows)
    return pd.DataFrame(
        {"x": x, "other": random.normal(size=rows), "y": 50 + 10 * x + (1 + 6 * x) * random.normal(size=rows)}
    )


def pinball(rows, **weights):
    pairs = zip(LEVELS, COLUMNS, strict=True)
    return np.mean([mean_pinball_loss(rows.actual, rows[column], alpha=level, **weights) for level, column in pairs])


def booster(quantiles):
    from xgboost import XGBRegressor

    return XGBRegressor(objective="reg:quantileerror", quantile_alpha=quantiles, n_estimators=30, max_depth=2, n_jobs=1)


@pytest.mark.parametrize(
    ("model", "settings", "engine"),
    [
        ("auto", {}, "native"),
        ("tabular", {"log_target": True}, "native"),
        ("mlp", {}, "native"),
        ("auto", {"set": {"auto.learner": "boosting"}}, "native"),
        ("boosting", {"set": {"boosting.max_depth": 2}}, None),
        ("xgboost", {"set": {"xgboost.max_depth": 2, "xgboost.n_estimators": 30}}, None),
        (booster, {}, None),
        (f"{NETWORKS}:quantile_network", {"scale_target": True, "epochs": 20}, "compiled"),
        (f"{NETWORKS}:flat_quantile_network", {"scale_target": True, "epochs": 20}, "compiled"),
        pytest.param(f"{MODULES}:quantile_module", {"scale_target": True, "epochs": 20}, None, marks=pytest.mark.slow),
    ],
)
def test_each_model_finds_the_true_quantiles_and_is_scored_as_scikit_learn_would(model, settings, engine):
    table = fanning_table()
    result = pipeline.cross_validate(model, table, "y", cv=SIDES, quantiles=LEVELS, **settings)
    rows, x = result.predictions, table.x[1_200:].to_numpy()[:, None]
    true = 50 + 10 * x + (1 + 6 * x) * norm.ppf(LEVELS)
    assert pinball(rows) < 1.08 * pinball(rows.assign(**dict(zip(COLUMNS, true.T, strict=True))))
    assert (np.diff(rows[COLUMNS]) >= 0).all()
    assert (rows.predicted == rows["quantile_0.5"]).all()
    own, baseline = result.summary["models"].values()
    assert (result.summary["metric"], own["metrics"]["pinball"]["mean"]) == ("pinball", pytest.approx(pinball(rows)))
    constants = np.quantile(table.y[:1_200], LEVELS, method="inverted_cdf")
    assert baseline["metrics"]["pinball"]["mean"] == pytest.approx(
        pinball(rows.assign(**dict(zip(COLUMNS, constants, strict=True))))
    )
    assert engine in (None, own["engine"])


def test_weighted_boosting_is_scikit_learns_for_each_quantile():
    table, weights = fanning_table(400), np.linspace(1, 3, 400)
    settings = {"quantiles": "0.9,0.1, 0.5", "weight": weights, "set": {"boosting.max_iter": 5}, "scale": False}
    result = pipeline.cross_validate("boosting", table, "y", cv=[(np.arange(300), np.arange(300, 400))], **settings)
    x, y = table.drop(columns="y"), table.y
    fits = [HistGradientBoostingRegressor("quantile", quantile=each, max_iter=5) for each in LEVELS]
    expected = np.column_stack([each.fit(x[:300], y[:300], weights[:300]).predict(x[300:]) for each in fits])
    np.testing.assert_allclose(result.predictions[COLUMNS], np.sort(expected))
    assert result.scores.pinball.item() == pytest.approx(pinball(result.predictions, sample_weight=weights[300:]))


@pytest.mark.parametrize("model", ["mlp", pytest.param("tabular", marks=pytest.mark.slow)])
def test_the_cores_pinball_loss_is_that_of_the_keras_form(model):
    settings = {"cv": [(np.arange(100), np.arange(100, 200))], "epochs": 3, "batch_size": 32, "quantiles": LEVELS}
    native, keras = (
        pipeline.cross_validate(model, fanning_table(200), "y", engine=engine, **settings).predictions
        for engine in ("native", "keras")
    )
    pd.testing.assert_frame_equal(native, keras, rtol=1e-4)


def test_with_an_interval_the_outer_pair_is_conformalised():
    settings = {"cv": SIDES, "quantiles": [0.3, 0.7], "interval": 0.9}
    result = pipeline.cross_validate("mlp", fanning_table(), "y", **settings)
    rows = result.predictions
    assert result.scores.coverage.item() == pytest.approx(0.9, abs=0.04)
    np.testing.assert_allclose(rows.predicted_low + rows.predicted_high, rows["quantile_0.3"] + rows["quantile_0.7"])
    assert result.scores.width_hardest.item() > 2 * result.scores.width_easiest.item()


@pytest.mark.parametrize(
    ("model", "settings", "words"),
    [
        ("ridge", {"quantiles": LEVELS}, "cannot predict quantiles"),
        ("mlp", {"quantiles": [0, 50]}, "between 0 and 1"),
        ("mlp", {"quantiles": 0.9, "interval": 0.9}, "needs two"),
        ("mlp", {"quantiles": LEVELS, "task": "classification", "y": "kind"}, "is for regression"),
        ("mlp", {"quantiles": LEVELS, "y": ["x", "y"]}, "one target"),
        ("boosting", {"quantiles": LEVELS, "set": {"boosting.loss": "gamma"}}, "sets boosting.loss"),
        (f"{NETWORKS}:tiny", {"quantiles": 0.9}, "give it a pinball loss"),
        (Ridge(), {"quantiles": LEVELS}, "predicts 1 number for each row, and .*quantiles.* names 3"),
        (Ridge(), {"quantiles": 0.9}, "aims at about 0.50"),
        (booster([0.25, 0.5, 0.75]), {"quantiles": LEVELS}, "aims at about 0.25, 0.50 and 0.75"),
        (booster(LEVELS), {}, "predicts 3 numbers for each row.*name them with .*quantiles"),
    ],
)
def test_what_cannot_give_them_is_told_why(model, settings, words):
    table, settings = fanning_table(60).assign(kind=[0, 1] * 30), dict(settings)
    with pytest.raises((pipeline.InputError, pipeline.RunError), match=words):
        pipeline.cross_validate(model, table, settings.pop("y", "y"), splits=1, **settings)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--interval 0.8", marks=pytest.mark.slow),
        "--model mlp --interval 0.8",
        "--model mlp --tune mlp.hidden=[[4],[8]]",
        "--model boosting --set boosting.max_iter=5",
        "--model xgboost --set xgboost.n_estimators=5",
        "--model baseline",
    ],
)
def test_they_survive_groups_a_store_a_retraining_and_an_export(cli, flags):
    frame = grouped_table({"north": 60, "south": 50})
    frame[:-10].to_csv("old.csv", index=False)
    frame.to_csv("table.csv", index=False)
    given = "--target", "y", "--by", "shop", "--quantiles", "0.1,0.5,0.9", *flags.split()
    assert cli("train", "old.csv", *given, "--store", "store").summary["metric"] == "pinball"
    assert cli("retrain", "table.csv", "--store", "store").summary["live"]["score"] > 0
    for _ in range(2):  # the first output is known for an earlier prediction
        cli("predict", "table.csv", "--store", "store", "--out", "served.csv")
        cli("models", "export", "--store", "store", "--out", f"exported{_}")
        exported = run_export("table.csv", "out.csv", "exported0")
    served = pd.read_csv("served.csv")
    pd.testing.assert_frame_equal(exported, served.drop(columns="version"), rtol=1e-5)
    assert 0.5 < served.y.between(served["quantile_0.1"], served["quantile_0.9"]).mean() < 0.98


def test_a_built_in_gives_no_negative_quantile_of_a_target_that_has_none():
    table = fanning_table().assign(y=lambda frame: (frame.y - 58).clip(0))
    assert pipeline.cross_validate("mlp", table, "y", cv=SIDES, quantiles=LEVELS).predictions["quantile_0.1"].min() == 0


@pytest.mark.slow
def test_adding_them_does_not_let_a_worse_model_through_the_gate(tmp_path):
    table = fanning_table(2_000).assign(day=range(2_000), y=lambda frame: 3 * frame.x + 1.2 * frame.other + frame.y / 5)
    pipeline.train("boosting", table[:1_400], "y", store=tmp_path, time="day", set={"boosting.max_iter": 40})

    def night(rows, **settings):
        summary = pipeline.retrain(None, table[:rows], store=tmp_path, quantiles=[0.05, 0.5, 0.95], **settings)
        return summary["status"], summary["metric"]

    assert night(1_800, drop="other", dry_run=True) == ("kept", "mae")
    assert [night(1_800), night(2_000)] == [("promoted", "mae"), ("promoted", "pinball")]


def assert_reproduces(result, name, table):
    assert list(result.models[name]) == sorted(set(result.predictions.split))
    for split, rows in result.predictions.query("model == @name").groupby("split"):
        found = result.models[name][split].predict(table.iloc[rows.row]).reset_index(drop=True)
        columns = rows.filter(regex="^(predicted|quantile|proba)").reset_index(drop=True)
        pd.testing.assert_frame_equal(found[columns.columns], columns, rtol=1e-5, check_dtype=False)


def test_fold_models_give_their_splits_own_predictions_under_groups_a_search_and_quantiles():
    table = grouped_table({"north": 60, "south": 50})
    settings = {"by": "shop", "folds": 2, "quantiles": LEVELS, "interval": 0.8, "tune": {"mlp.hidden": [[4], [8]]}}
    result = pipeline.cross_validate(
        ["mlp", "auto"], table, "y", return_models=True, ensemble=2, inner_folds=2, **settings
    )
    assert list(result.models) == ["mlp", "auto"]
    for name in result.models:
        assert_reproduces(result, name, table)


@pytest.mark.slow
def test_fold_models_of_your_own_come_out_also_where_the_fits_were_saved(cluster, tmp_path):
    def network(n_features, n_outputs):
        import keras

        parts = [keras.Input((n_features,)), keras.layers.Lambda(lambda x: x), keras.layers.Dense(n_outputs, "softmax")]
        model = keras.Sequential(parts)
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    table, settings = classification_table(), {"folds": 2, "epochs": 2, "scale": True, "out": tmp_path / "run"}
    models = {"net": network, "trees": "forest"}
    assert pipeline.cross_validate(models, table, "kind", client=cluster, **settings).models is None
    result = pipeline.cross_validate(models, table, "kind", client=cluster, return_models=True, **settings)
    for name in models:
        assert_reproduces(result, name, table)


def test_their_memory_is_stated_and_refused_before_the_fits(monkeypatch):
    table = fanning_table(200)
    result = pipeline.cross_validate("forest", table, "y", splits=3, return_models=True)
    held = sum(model._predictor.version.groups.size for model in result.models["forest"].values())
    [stated] = [float(each.split(" up to ")[1].split()[0]) for each in result.summary["notices"] if "3 models" in each]
    assert stated == pytest.approx(held / 1e6, abs=0.1)
    monkeypatch.setattr(fold_models, "own_room", lambda: Room(10**7, ""))
    with pytest.raises(pipeline.InputError, match=r"1,000 models of forest take up to .* room for 5.0 MB"):
        pipeline.cross_validate("forest", table, "y", splits=1_000, return_models=True)


def test_the_example_of_costs_serves_a_threshold_that_pays(tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "flows/costs.py"))["main"](tmp_path / "store")
    tuned, at_a_half = (float(line.split(": ")[1].split()[0]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert tuned < at_a_half
