"""Whole runs through a real LocalCUDACluster on pretend GPUs, with a stand-in for cuML that deviates as it is told."""

import shutil
import sys
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from sklearn import decomposition, ensemble, impute, linear_model, neighbors, preprocessing, svm
from sklearn.compose import make_column_transformer
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.pipeline import make_pipeline

import pipeline
from tests.cluster.pretend_gpus import environment
from tests.flows.support import ROOT, command

pytestmark = [pytest.mark.processes, pytest.mark.slow]

STAND_IN = Path(__file__).with_name("rapids")
FOLDS = KFold(2)
_RANDOM = np.random.default_rng(0)
X = pd.DataFrame(_RANDOM.normal(size=(240, 22))).add_prefix("x")
Y = X.x0 * 2 + X.x1**2 + _RANDOM.normal(0, 0.3, 240)
LABELS, WEIGHTS = np.where(Y > 1, "high", "low"), np.where(X.x1 > 0, 199.0, 1.0)


@pytest.fixture(scope="module")
def card(tmp_path_factory):
    """Its workers, and the file that tells the stand-in how to deviate."""
    folder = tmp_path_factory.mktemp("card")
    (deviations := folder / "deviations.txt").touch()
    installed = shutil.copytree(STAND_IN, folder / "site-packages")  # or it would travel as the user's own code
    variables = environment(folder, 1) | {"CUML_DEVIATIONS": str(deviations), "PYTHONPATH": f"{installed}:{ROOT}"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.syspath_prepend(installed)
        warm = pipeline.start_cluster(model="ridge", cpu_workers=1)
        yield warm, deviations, variables
        warm.close()
    for name in [name for name in sys.modules if name.partition(".")[0] in ("cuml", "cudf", "dask_cudf")]:
        del sys.modules[name]


@pytest.fixture
def both(card, tmp_path):
    """Runs `cv` and `train` under one deviation. Gives their predictions, where the model ran, and the notices."""
    warm, deviations, _ = card

    def run(deviation, model, x, y, column="predicted", new=None, **settings):
        deviations.write_text(deviation)
        deviations.with_suffix(".log").write_text("")
        settings = {"client": warm, "gpus": "all", "scale": False if isinstance(model, str) else None} | settings
        result = pipeline.cross_validate(model, x, y, cv=FOLDS, **settings)
        trained = pipeline.train(model, x, y, store=tmp_path / "store", shuffle=True, **settings)
        stages = [each for each in result.summary["stages"] + trained["stages"] if each["tag"] == "ESTIMATE"]
        run.devices = {each["device"] for each in stages if each["stage"] != "baseline"}
        run.said = " ".join(result.summary["notices"] + trained["notices"] + trained["warnings"])
        run.inputs = set(deviations.with_suffix(".log").read_text().splitlines())
        stored = pipeline.load(tmp_path / "store")
        return result.predictions.sort_values("row")[column].to_numpy(), stored.predict(x if new is None else new)[
            column
        ]

    return run


def expected(estimator, x, y, weights=None, method="predict", new=None):
    params = {} if weights is None else {"sample_weight": weights}
    held_out = cross_val_predict(estimator, x, y, cv=FOLDS, params=params, method=method)
    found = held_out, getattr(estimator.fit(x, y, **params), method)(x if new is None else new)
    return [each[:, 0] if each.ndim == 2 else each for each in found]


def assert_alike(found, wanted, tolerance=1e-4):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=tolerance)


@pytest.mark.parametrize("balanced", [None, "balanced"])
def test_weighted_logistic_is_posed_so_that_a_mean_loss_gives_the_same(both, balanced):
    found = both("mean-loss", "logistic", X, LABELS, "proba_high", weight=WEIGHTS, class_weight=balanced)
    oracle = linear_model.LogisticRegression(max_iter=1000, class_weight=balanced)
    assert_alike(found, expected(oracle, X, LABELS, WEIGHTS, "predict_proba"), 0.02)
    assert both.devices == {"gpu:0"}
    assert not {"cuml", "cudf"} & sys.modules.keys()


def test_an_svm_of_the_shape_ovo_is_stored_as_arrays(both, tmp_path):
    found = both("ovo", "svm", X, LABELS)
    assert [list(each) for each in found] == [list(each) for each in expected(svm.SVC(), X, LABELS)]
    assert (both.devices, both.said) == ({"gpu:0"}, "")
    assert '"portable"' in (tmp_path / "store/versions/000001/manifest.json").read_text()


def test_knn_is_stored_with_the_method_that_broke_its_ties(both):
    x = X[["x0", "x1"]].round()
    assert_alike(both("brute", "knn", x, Y), expected(neighbors.KNeighborsRegressor(algorithm="brute"), x, Y))
    assert (both.devices, both.said) == ({"gpu:0"}, "")


@pytest.mark.parametrize(("deviation", "device"), [("collinear", "gpu:0"), ("collinear-everywhere", "cpu")])
@pytest.mark.filterwarnings("ignore:.*unseen|.*not see")
def test_linear_gives_an_unseen_category_what_scikit_learn_does(both, deviation, device):
    x = X[["x0"]].assign(kind=np.resize(list("abc"), len(X)))
    new = x.assign(kind="z")
    encode = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["kind"]), remainder="passthrough"
    )
    oracle = make_pipeline(encode, linear_model.LinearRegression())
    assert_alike(both(deviation, "linear", x, Y, new=new), expected(oracle, x, Y, new=new))
    assert both.devices == {device}


def test_a_forest_takes_weights_and_as_many_features_as_were_asked(both):
    params = {"n_estimators": 5, "max_features": 13, "random_state": 0}
    found = both("forest", "forest", X, Y, weight=WEIGHTS, set={"forest": params})
    assert_alike(found, expected(ensemble.RandomForestRegressor(**params), X, Y, WEIGHTS))
    assert both.devices == {"gpu:0"}
    params = {"n_estimators": 5, "class_weight": "balanced_subsample", "random_state": 0}
    found = both("forest", "forest", X, LABELS, "proba_high", set={"forest": params})
    assert_alike(found, expected(ensemble.RandomForestClassifier(**params), X, LABELS, method="predict_proba"))
    assert (both.devices, "balanced_subsample" in both.said) == ({"cpu"}, True)


@pytest.mark.parametrize(
    ("deviation", "words"), [("ignores-weights", "differ from the CPU's"), ("bad-conversion", "once it is stored")]
)
def test_a_deviation_that_nobody_foresaw_sends_the_stage_to_the_cpu(both, deviation, words):
    params = {"n_estimators": 5, "random_state": 0}
    forest = ensemble.RandomForestRegressor(**params)
    name, oracle, own = ("ridge", linear_model.Ridge(), {}) if "weights" in deviation else ("forest", forest, params)
    assert_alike(both(deviation, name, X, Y, weight=WEIGHTS, set={name: own}), expected(oracle, X, Y, WEIGHTS))
    assert both.devices == {"cpu"}
    assert words in both.said.partition(f"{name} runs on the CPU: ")[2]


def test_a_fit_that_outgrows_the_card_is_made_on_the_cpu(both):
    x, y = pd.concat([X] * 10, ignore_index=True), np.tile(Y, 10)
    assert_alike(both("small-card", "ridge", x, y), expected(linear_model.Ridge(), x, y))
    assert "ran on the CPU, having failed on the GPU (ridge ran out of GPU memory" in both.said


def test_a_users_pipeline_runs_on_the_gpu_and_gets_cudf_if_every_step_takes_it(both):
    import cudf
    import cuml

    wanted = expected(make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge(3)), X, Y)
    own = make_pipeline(cuml.StandardScaler(), cuml.Ridge(alpha=3))
    assert_alike(both("", own, cudf.from_pandas(X), cudf.from_pandas(Y)), wanted)
    assert (both.devices, both.inputs) == ({"gpu:0"}, {"StandardScaler cudf", "Ridge cudf"})
    assert_alike(both("", make_pipeline(cuml.StandardScaler(), linear_model.Ridge(3)), X, Y), wanted)
    assert (both.devices, both.inputs) == ({"gpu:0"}, {"StandardScaler pandas"})
    assert_alike(both("", own, X, Y, gpus="none"), wanted)
    assert (both.devices, both.inputs) == ({"cpu"}, set())


@pytest.mark.parametrize("name", ["PCA", "FactorAnalysis"])
def test_a_users_transformer_is_a_stage_on_the_gpu(both, name):
    import cuml

    oracle = make_pipeline(getattr(decomposition, name)(3), linear_model.Ridge())
    model = getattr(cuml, name)(n_components=3), linear_model.Ridge()
    assert_alike(both("", model, X, Y), expected(oracle, X, Y), 1e-3)
    assert (both.devices, both.inputs) == ({"gpu:0", "cpu"}, {f"{name} cudf"})
    if name == "FactorAnalysis":
        with pytest.raises(pipeline.InputError, match="needs a GPU"):
            both("", model, X, Y, gpus="none")


@pytest.mark.parametrize("deviation", ["", "uncentred"])
def test_a_transformer_is_held_to_its_values_and_may_pass_on_gaps(both, deviation):
    import cuml

    x, last = (X + 3).mask(X > 2), make_pipeline(impute.SimpleImputer(), linear_model.Ridge(fit_intercept=False))
    found = both(deviation, (cuml.StandardScaler(), last), x, Y)
    assert_alike(found, expected(make_pipeline(preprocessing.StandardScaler(), last), x, Y))
    assert ("gpu:0" in both.devices) == (not deviation)


def test_cudf_and_dask_cudf_frames_are_taken_as_pandas_ones_are(card, tmp_path):
    import cudf
    import dask_cudf

    frame, settings = X[["x0", "x1"]].assign(y=Y, shop=np.arange(len(X)) % 2), {"client": card[0], "gpus": "none"}
    answers = []
    for given in (frame, cudf.from_pandas(frame), dask_cudf.DataFrame(dd.from_pandas(frame, npartitions=3))):
        pipeline.train("ridge", given, "y", by="shop", store=tmp_path, **settings)
        answers.append(pipeline.load(tmp_path).predict(given).predicted)
    assert_alike(answers[1:], answers[:1] * 2, 0)


def test_doctor_runs_the_models_checks_and_times_them(card, tmp_path):
    _, deviations, variables = card
    deviations.write_text("ignores-weights")
    models = [word for name in ("logistic", "knn", "xgboost") for word in ("--model", name)]
    summary = command(
        "-m", "pipeline", "doctor", *models, "--cpu-workers", 1, "--json", cwd=tmp_path, env=variables
    ).summary
    assert [(each["model"], each["passed"]) for each in summary["checks"]] == [
        ("", True),
        ("logistic", False),
        ("knn", True),
    ]
    assert all(each["seconds"] > 0 for each in summary["checks"])
    assert (summary["stages"], summary["variables"]["CUDA_VISIBLE_DEVICES"]) == ({"ESTIMATE": "GPU"}, "0")


def test_a_stage_that_ends_its_worker_runs_on_the_cpu(both):
    """It comes last, since the worker takes a while to return."""
    assert_alike(both("crash", "ridge", X, Y), expected(linear_model.Ridge(), X, Y))
    assert "ridge runs on the CPU: on the GPU it ended its worker" in both.said
