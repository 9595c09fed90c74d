"""An estimator gets what its own loop gave it: its columns, its target and its validation rows."""

import contextlib
import pickle
import pickletools
import runpy
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import polars as pl
import pytest
from catboost import CatBoostClassifier, CatBoostRegressor, Pool
from hypothesis import given, settings
from hypothesis import strategies as st
from lightgbm import LGBMRegressor, early_stopping
from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier, VotingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier, GridSearchCV
from sklearn.naive_bayes import MultinomialNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, KBinsDiscretizer, StandardScaler
from xgboost import XGBRegressor

import pipeline
from tests.flows import user_boosters
from tests.flows.support import run_export

BOOSTERS = Path(user_boosters.__file__)
TRAIN, TEST = np.arange(120), np.arange(120, 160)
SPLIT = {"cv": [(TRAIN, TEST)]}


def houses(seed=0):
    random = np.random.default_rng(seed)
    x = pd.DataFrame({"region": random.choice(list("nsew"), 160)})
    x["size"], x["age"] = random.uniform(20, 200, 160).round(2), random.integers(1, 60, 160)
    return x, (x["size"] - 2 * x.age + 20 * (x.region == "s") + random.normal(0, 5, 160)).round(2).rename("price")


def predicted(model, x, y, **settings):
    return pipeline.cross_validate(model, x, y, **(SPLIT | settings)).predictions.predicted.to_numpy()


def plainly(model, x, y):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for CatBoost's logs
        return model.fit(x.iloc[TRAIN], y.iloc[TRAIN]).predict(x.iloc[TEST])


def as_its_library_takes(name, x):
    return x.astype({"region": "category"}) if name in ("constrained", "light") else x


@pytest.mark.slow
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["by_name", "by_position", "by_type", "by_lambda", "constrained", "cat"]), st.integers(0, 99))
def test_an_object_or_a_function_on_a_frame_or_a_file_gives_the_plain_fit(name, seed):
    build, (x, y) = getattr(user_boosters, name), houses(seed)
    typed = as_its_library_takes(name, x)
    expected = plainly(build(), typed, y)
    with tempfile.TemporaryDirectory() as folder:
        table = x.copy()
        table.insert(seed % 4, "price", y)
        table.to_csv(csv := f"{folder}/t.csv", index=False, **({"sep": ";", "decimal": ","} if seed % 2 else {}))
        table.to_parquet(parquet := f"{folder}/t.parquet")
        ways = [(build(), typed, y), (build, x, y), (build(), csv, "price"), (f"{BOOSTERS}:{name}", parquet, "price")]
        for way in ways:
            np.testing.assert_allclose(predicted(*way), expected, rtol=1e-6)


def test_an_estimator_that_treats_its_columns_alike_is_still_preprocessed(tmp_path):
    x, y = houses()
    x[["size", "age"]].assign(price=y).to_csv(path := tmp_path / "t.csv", index=False)
    expected = plainly(make_pipeline(StandardScaler(), Ridge(50)), x[["size", "age"]], y)
    for way in (Ridge(50), path, "price"), (lambda: Ridge(50), x[["size", "age"]], y):
        np.testing.assert_allclose(predicted(*way), expected)


@pytest.mark.parametrize("name", ["by_name", "by_lambda", "constrained", "light", "cat"])
def test_from_the_command_line_it_is_stored_served_and_exported(cli, name):
    x, y = houses()
    x.loc[::9, "region"] = np.nan
    how = {"index": False, "sep": ";", "decimal": ",", "na_rep": "NA"}
    lines = x.assign(region=" " + x.region, price=y).iloc[TRAIN].to_csv(**how).splitlines()
    Path("train.csv").write_text("".join(f"{line};\n" for line in lines))
    x.iloc[TEST, ::-1].to_csv("new.csv", **how)
    flags = ["train.csv", "--target", "price", "--model", f"{BOOSTERS}:{name}", "--store", "store"]
    flags += ["--categorical", "region"] * (name == "light")
    assert [cli("retrain", *flags).summary["status"] for _ in "12"] == ["promoted", "unchanged"]
    expected = plainly(
        getattr(user_boosters, name)(), as_its_library_takes(name, x.fillna("") if name == "cat" else x), y
    )
    cli("predict", "new.csv", "--store", "store", "--out", "new.parquet", "--trust-code")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    loaded = pipeline.load("store", trust_code=True).predict(x.iloc[TEST])
    for served in pd.read_parquet("new.parquet"), run_export("new.csv", "out.csv"), loaded:
        np.testing.assert_allclose(served.predicted, expected, rtol=1e-6)
    assert not Path("catboost_info").exists()


def test_dates_and_booleans_arrive_typed_and_an_identifier_is_named(cli):
    x, y = houses()
    x = x.assign(day=pd.date_range("2024-01-01", periods=160), new=x.age < 9, row=range(160))
    x.assign(price=y, day=x.day.dt.strftime("%d/%m/%Y")).to_csv("t.csv", index=False)

    def parts(frame):
        return np.c_[frame.day.dt.month, ~frame.new, frame.row, frame["size"]]

    model = make_pipeline(FunctionTransformer(parts), Ridge())
    with pytest.warns(UserWarning, match="'row' among them"):
        found = predicted(model, "t.csv", "price")
    np.testing.assert_allclose(found, plainly(model, x, y))


def test_code_for_polars_gets_polars(cli):
    x, y = houses()
    frame = pl.from_pandas(x).cast({"region": pl.Enum(list("wesn"))})
    step = FunctionTransformer(lambda own: own.select(pl.col("size").log(), pl.col("region").to_physical()))
    model = make_pipeline(step, Ridge())
    expected = model.fit(frame[:120], y[:120]).predict(frame[120:])
    for each in model, lambda: model:
        np.testing.assert_allclose(predicted(each, frame, y), expected)
    pipeline.train(model, frame[:120], y[:120], store="store")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    for predict in pipeline.load("store", trust_code=True).predict, runpy.run_path("exported/predict.py")["predict"]:
        np.testing.assert_allclose(predict(x[120:]).predicted, expected)


class PerUnit(RegressorMixin, BaseEstimator):
    """A rate for each unit of the last column."""

    def fit(self, x, y):
        self.rate_ = y.sum() / (np.asarray(x)[:, -1] ** 2).sum()
        return self

    def predict(self, x):
        return self.rate_ * np.asarray(x)[:, -1] ** 2


@pytest.mark.parametrize("build", [PerUnit, lambda: make_pipeline(FunctionTransformer(np.square), Ridge())])
def test_own_code_whose_need_cannot_be_told_is_asked_about(build):
    x, y = houses()
    x = x[["size", "age"]]
    with pytest.raises(pipeline.InputError, match=r"'size', 'age'.*scale=False.*scale=True.*raw="):
        predicted(build, x, y)
    np.testing.assert_allclose(predicted(build, x, y, scale=False), plainly(build(), x, y))
    np.testing.assert_allclose(
        predicted(build, x, y, scale=True), plainly(make_pipeline(StandardScaler(), build()), x, y)
    )


class Wrapping(RegressorMixin, BaseEstimator):
    def __init__(self, inner=None, function=None):
        self.inner, self.function = inner, function

    def fit(self, x, y):
        self.inner_ = clone(self.inner).fit(self.function(np.asarray(x, float)), y)
        return self

    def predict(self, x):
        return self.inner_.predict(self.function(np.asarray(x, float)))


def test_own_code_is_preprocessed_only_if_brief_fits_show_that_it_does_not_mind():
    x, y = houses()
    x = x[["size", "age"]]
    expected = plainly(make_pipeline(StandardScaler(), Ridge(50)), x, y)
    np.testing.assert_allclose(predicted(lambda: Wrapping(Ridge(50), np.copy), x, y), expected)
    with pytest.raises(pipeline.InputError, match="cannot be told"):
        predicted(lambda: Wrapping(Ridge(), lambda rows: np.minimum(rows, 150)), x, y)
    slow_to_learn = HistGradientBoostingRegressor(max_iter=3, min_samples_leaf=150)
    with pytest.raises(pipeline.InputError, match="cannot be told"):
        predicted(lambda: Wrapping(slow_to_learn, lambda rows: rows[:, :1] / rows[:, 1:]), x, y)


def test_a_line_through_the_origin_keeps_its_origin():
    x, y = houses()
    x, model = x[["size", "age"]], Ridge(fit_intercept=False)
    np.testing.assert_allclose(predicted(lambda: model, x, y), plainly(clone(model), x, y))


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_pipeline(StandardScaler(), FunctionTransformer(lambda rows: rows[:, [1]]), Ridge()),
        lambda: GaussianProcessRegressor(RBF([1.0, 300, 100]), alpha=0.1, optimizer=None),
        lambda: make_pipeline(KBinsDiscretizer([2, 8, 3], strategy="uniform"), Ridge()),
    ],
)
def test_positions_count_the_tables_columns_whatever_encoding_would_do(build):
    x, y = houses()
    x = x.assign(region=x.region == "s")
    np.testing.assert_allclose(predicted(build, x, y), plainly(build(), x, y), rtol=1e-6)


def test_counts_are_encoded_and_not_standardised():
    x, y = houses()
    found = predicted(lambda: MultinomialNB(), x, y > 50)
    assert list(found) == list(plainly(MultinomialNB(), pd.get_dummies(x), y > 50))


def test_a_date_keeps_a_booster_from_its_own_categories():
    x, y = houses()
    x = x.assign(day=pd.date_range("2024-01-01", periods=160)).astype({"region": "category"})
    np.testing.assert_allclose(predicted(user_boosters.light, x, y), predicted(user_boosters.light, x, y, scale=True))
    with pytest.raises(pipeline.InputError, match="takes no dates, such as 'day'"):
        predicted(user_boosters.constrained, x, y)


@pytest.mark.parametrize("value", [{"age": -1, "size": 1}, [0, 1, -1], "(0,1,-1)"])
def test_a_built_ins_constraints_land_on_their_columns(value):
    x, y = houses()
    encoded = pd.get_dummies(x, dtype=float)
    encoded[["size", "age"]] = StandardScaler().fit(encoded.iloc[TRAIN, :2]).transform(encoded.iloc[:, :2])
    oracles = {
        "xgboost.monotone_constraints": XGBRegressor(monotone_constraints=(1, -1, 0, 0, 0, 0)),
        "boosting.monotonic_cst": HistGradientBoostingRegressor(monotonic_cst=[1, -1, 0, 0, 0, 0]),
    }
    for key, oracle in oracles.items():
        found = predicted(key.partition(".")[0], x, y, set={key: value})
        np.testing.assert_allclose(found, plainly(oracle, encoded, y), rtol=1e-5)


@pytest.mark.parametrize(
    ("value", "words"),
    [({"agee": 1}, "Did you mean 'age'"), ([1, -1], "by column name"), ({"region": 1}, "categories")],
)
def test_a_constraint_that_fits_no_column_is_refused(value, words):
    with pytest.raises(pipeline.InputError, match=words):
        predicted("xgboost", *houses(), set={"xgboost.monotone_constraints": value})


class Demanding(RegressorMixin, BaseEstimator):
    """As skorch is."""

    def fit(self, x, y):
        self.mean_ = y.mean() if (y.shape[1:], y.dtype) == ((1,), "float32") else 0
        return self

    def predict(self, x):
        return np.full((len(x), 1), self.mean_)


def test_own_code_gets_the_target_in_the_shape_and_type_that_were_given():
    x, y = houses()
    y = y.to_numpy("float32")[:, None]
    np.testing.assert_allclose(predicted(Demanding(), x, y), y[TRAIN].mean())


@pytest.mark.parametrize(
    ("model", "patience"),
    [
        (XGBRegressor(early_stopping_rounds=3, learning_rate=0.5, n_jobs=1), None),
        (XGBRegressor(early_stopping_rounds=50, learning_rate=0.5, n_jobs=1), 3),
        (LGBMRegressor(learning_rate=0.8, min_child_samples=3, verbose=-1, n_jobs=1), 3),
        (LGBMRegressor(learning_rate=0.8, min_child_samples=3, verbose=-1, n_jobs=1, early_stopping_rounds=3), None),
        (CatBoostRegressor(100, 0.8, verbose=0, thread_count=1, allow_writing_files=False), 3),
        (CatBoostRegressor(100, 0.8, verbose=0, thread_count=1, allow_writing_files=False, od_wait=3), None),
    ],
)
@pytest.mark.filterwarnings("ignore:.*eval_set")
def test_a_booster_stops_on_validation_rows_that_have_been_through_its_pipeline(model, patience):
    x, y = houses()
    weights = np.random.default_rng(0).uniform(0.5, 2, 160)
    head = make_column_transformer((StandardScaler(), ["size", "age"]))
    table = x.assign(day=range(160), weight=weights)  # in time order, the last tenth of the training rows is watched
    result = pipeline.cross_validate(
        make_pipeline(head, model), table, y, time="day", weight="weight", folds=3, patience=patience
    )
    rows = head.fit(x[:108]).transform(x)
    watched = rows[108:120], y[108:120]
    if isinstance(model, XGBRegressor):
        oracle = XGBRegressor(**model.get_params() | {"early_stopping_rounds": 3})
        stopping = {"eval_set": [watched], "sample_weight_eval_set": [weights[108:120]], "verbose": False}
    elif isinstance(model, LGBMRegressor):
        oracle = LGBMRegressor(**model.get_params())
        stopping = {"eval_set": [watched], "eval_sample_weight": [weights[108:120]], "callbacks": [early_stopping(3)]}
    else:
        oracle, stopping = (
            model.copy(),
            {"eval_set": Pool(*watched, weight=weights[108:120]), "early_stopping_rounds": 3},
        )
    expected = oracle.fit(rows[:108], y[:108], sample_weight=weights[:108], **stopping).predict(rows[TEST])
    np.testing.assert_allclose(result.predictions.query("row >= 120").predicted, expected, rtol=1e-6)


def test_the_built_in_xgboost_stops_early_and_a_run_folder_knows_its_patience(tmp_path):
    x, y = houses()
    x = x[["size", "age"]].assign(day=range(160))
    rows = StandardScaler().fit(x.iloc[TRAIN, :2]).transform(x.iloc[:, :2])
    for patience in 1, 30:
        result = pipeline.cross_validate("xgboost", x, y, time="day", folds=3, patience=patience, out=tmp_path)
        oracle = XGBRegressor(early_stopping_rounds=patience)
        oracle.fit(rows[:108], y[:108], eval_set=[(rows[108:120], y[108:120])], verbose=False)
        np.testing.assert_allclose(
            result.predictions.query("row >= 120").predicted, oracle.predict(rows[TEST]), rtol=1e-5
        )
        assert (result.summary["models"]["xgboost"]["reused"], result.summary["settings"]["patience"]) == (0, patience)


def test_early_stopping_reaches_into_a_search_and_is_refused_deeper():
    x, y = houses()
    booster, x = XGBRegressor(early_stopping_rounds=3, n_jobs=1), x[["size", "age"]]
    assert np.corrcoef(predicted(GridSearchCV(booster, {"max_depth": [1, 2]}, cv=2), x, y), y[TEST])[0, 1] > 0.9
    with pytest.raises(pipeline.InputError, match="no validation rows can reach"):
        predicted(VotingRegressor([("one", booster)]), x, y)


def test_catboost_classifies_with_labels_of_text():
    x, y = houses()
    y = pd.cut(y, 3, labels=["low", "mid", "top"]).astype(str)
    model = CatBoostClassifier(cat_features=["region"], **user_boosters.QUIET)
    assert list(predicted(model, x, y)) == list(plainly(model.copy(), x, y).ravel())


@pytest.mark.skipif(version("scikit-learn").startswith("1.10."), reason="imbalanced-learn cannot import it")
def test_resampled_rows_cannot_be_weighed():
    from imblearn.over_sampling import SMOTE
    from imblearn.pipeline import make_pipeline as make_resampling_pipeline

    x, y = houses()
    model = make_resampling_pipeline(SMOTE(random_state=0), LogisticRegression())
    with pytest.raises(pipeline.InputError, match="SMOTE resamples"):
        predicted(model, x[["size"]], y > 100, weight=x.age)


def test_an_ensemble_keeps_its_members_threshold(cli):
    x, y = houses()
    x, y = x[["size"]], y > 100
    model = FixedThresholdClassifier(RandomForestClassifier(10, min_samples_leaf=20, random_state=0), threshold=0.05)
    expected = plainly(model, x, y)
    assert (expected != model.predict_proba(x.iloc[TEST]).argmax(axis=1)).any()
    with pytest.warns(UserWarning, match="same under every seed"):
        assert list(predicted(model, x, y, ensemble=3)) == list(expected)
    with pytest.warns(UserWarning, match="same under every seed"):
        pipeline.train(model, x.iloc[TRAIN], y.iloc[TRAIN], ensemble=3, store="store")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    for predict in pipeline.load("store", trust_code=True).predict, runpy.run_path("exported/predict.py")["predict"]:
        assert list(predict(x.iloc[TEST]).predicted.astype(str)) == list(map(str, expected))


def test_a_function_may_read_an_optuna_trial_and_not_draw_from_it():
    x, y = houses()
    x, trial = x[["size"]].to_numpy(), optuna.create_study().ask()

    def build():
        return Ridge(trial.suggest_float("alpha", 1e4, 1e5))

    with pytest.raises(pipeline.InputError, match="outside the function"):
        predicted(build, x, y)
    expected = build().fit(x[TRAIN], y[TRAIN]).predict(x[TEST])
    np.testing.assert_allclose(predicted(build, x, y), expected)


def test_scikerass_keywords_are_told_where_they_belong():
    for keyword, words in ("verbose", "Remove it"), ("optimizer", "compile the model in your function"):
        with pytest.raises(pipeline.InputError, match=words):
            pipeline.Classifier("mlp", **{keyword: 0}).fit([[0], [1]], [0, 1])


class MeanOfRegion(TransformerMixin, BaseEstimator):
    """It keeps a Series, as category_encoders does."""

    def fit(self, x, y):
        self.means_ = pd.Series(np.asarray(y)).groupby(x.region.to_numpy()).mean()
        return self

    def transform(self, x):
        return x.assign(region=x.region.map(self.means_))


def test_what_skops_cannot_hold_is_pickled_and_needs_trust(tmp_path):
    x, y = houses()
    model = make_pipeline(MeanOfRegion(), Ridge())
    pipeline.train(model, x.iloc[TRAIN], y.iloc[TRAIN], store=tmp_path / "store")
    served = pipeline.load(tmp_path / "store", trust_code=True).predict(x.iloc[TEST])
    np.testing.assert_allclose(served.predicted, plainly(model, x, y))
    [manifest] = tmp_path.glob("store/versions/*/manifest.json")
    manifest.write_text(manifest.read_text().replace('"needs_code": true', '"needs_code": false'))
    with pytest.raises(pipeline.InputError, match="trust_code"):
        pipeline.load(tmp_path / "store").predict(x)


def test_our_own_classifier_is_stored_inside_a_calibration_and_pickles_without_our_inner_classes(tmp_path):
    x, y = houses()
    model = CalibratedClassifierCV(pipeline.Classifier("mlp", epochs=2), cv=2)
    pipeline.train(model, x, y > 50, store=tmp_path / "store")
    expected = model.fit(x, y > 50).predict_proba(x)[:, 1]
    np.testing.assert_allclose(pipeline.load(tmp_path / "store", trust_code=True).predict(x).proba_True, expected)
    pickled = pickle.dumps(model)
    np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(x)[:, 1], expected)
    modules = {text for _, text, _ in pickletools.genops(pickled) if str(text).startswith("pipeline.")}
    assert modules == {"pipeline.api.estimators"}
