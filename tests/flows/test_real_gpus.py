"""For real hardware: `pytest -m gpu`. Each test skips by itself for a missing GPU or library."""

from importlib.util import find_spec

import numpy as np
import pytest

import pipeline
from pipeline.cluster.gpus.survey import survey
from tests.flows.support import ROOT, classification_table, command, regression_table

pytestmark = pytest.mark.gpu

BACKEND = "tensorflow" if find_spec("tensorflow") else "jax"
FRAME = regression_table(400)


def needs(*libraries):
    for library in libraries:
        if not find_spec(library):
            pytest.skip(f"{library} is not installed")


@pytest.fixture(scope="module")
def card():
    """A cluster whose stages all share one GPU."""
    needs("dask_cuda")
    if not (usable := [gpu for gpu in survey()[0] if gpu.usable]):
        pytest.skip("there is no usable GPU")
    model = "mlp+ridge" if find_spec("cuml") else "mlp"
    warm = pipeline.start_cluster(model=model, gpus=usable[0].index, backend=BACKEND, cpu_workers=1, gpu_memory="3GB")
    yield warm
    warm.close()


def where(result, stage):
    return {(each["device"][:3], each["library"]) for each in result.summary["stages"] if each["stage"] == stage}


@pytest.mark.parametrize("engine", ["auto", "compiled", "keras"])
def test_a_network_scores_on_the_gpu_as_on_the_cpu(card, engine):
    settings = {"splits": 4, "epochs": 5, "client": card}
    on_gpu = pipeline.cross_validate("mlp", FRAME, "y", engine=engine, gpus="all", **settings)
    on_cpu = pipeline.cross_validate("mlp", FRAME, "y", gpus="none", **settings)
    assert (where(on_gpu, "mlp"), where(on_cpu, "mlp")) == ({("gpu", BACKEND)}, {("cpu", "native")})
    assert on_gpu.summary["models"]["mlp"]["engine"] == engine.replace("auto", "stacked")
    assert on_gpu.summary["gpus"][0]["peak_memory"] > 0
    np.testing.assert_allclose(on_gpu.scores.mse, on_cpu.scores.mse, rtol=1e-2)


@pytest.mark.parametrize("model", ["linear", "ridge", "lasso", "elasticnet", "svm", "knn", "forest", "logistic"])
def test_cuml_solves_scikit_learns_problem_and_is_stored_as_scikit_learn(card, model, tmp_path):
    needs("cuml")
    frame, target, metric = (classification_table(), "kind", "log_loss") if model == "logistic" else (FRAME, "y", "mse")
    on_gpu, on_cpu = (
        pipeline.cross_validate(model, frame, target, splits=3, gpus=gpus, client=card) for gpus in ("all", "none")
    )
    assert (where(on_gpu, model), where(on_cpu, model)) == ({("gpu", "cuml")}, {("cpu", "scikit-learn")})
    np.testing.assert_allclose(on_gpu.scores[metric], on_cpu.scores[metric], rtol=0.25 if model == "forest" else 0.02)
    answers = []
    for gpus in ("all", "none"):
        pipeline.train(model, frame, target, store=tmp_path, gpus=gpus, client=card)
        answers.append(pipeline.load(tmp_path).predict(frame)["proba_bee" if model == "logistic" else "predicted"])
    assert np.corrcoef(answers)[0, 1] > 0.99


def test_a_stored_forest_sends_rows_on_a_threshold_the_way_that_it_learnt(card, tmp_path):
    needs("cuml")
    frame = FRAME[["a"]].round().assign(y=lambda frame: frame.a**2 + 0.5)
    pipeline.train("forest", frame, "y", store=tmp_path, gpus="all", client=card)
    common = frame[frame.a.abs() < 3]
    np.testing.assert_allclose(pipeline.load(tmp_path).predict(common).predicted, common.y, atol=0.01)


def test_weighted_logistic_and_a_cudf_pipeline_stay_on_the_gpu_and_give_scikit_learns_answer(card):
    needs("cuml")
    import cudf
    import cuml
    from sklearn.pipeline import make_pipeline

    x, weights = FRAME[list("abc")], np.where(FRAME.c > -5, 199.0, 1.0)
    own = make_pipeline(cuml.preprocessing.StandardScaler(), cuml.Ridge())
    for model, y, settings in [("logistic", FRAME.y > 25, {"weight": weights}), (own, FRAME.y, {})]:
        on_gpu, on_cpu = (
            pipeline.cross_validate(model, rows, y, splits=3, gpus=gpus, client=card, **settings)
            for rows, gpus in ((cudf.from_pandas(x), "all"), (x, "none"))
        )
        metric = "mse" if model is own else "log_loss"
        assert where(on_gpu, next(iter(on_gpu.summary["models"]))) == {("gpu", "cuml")}
        np.testing.assert_allclose(on_gpu.scores[metric], on_cpu.scores[metric], rtol=0.02)


def test_keras_then_cuml_then_keras_share_one_card(card):
    needs("cuml")
    runs = [
        pipeline.cross_validate(model, FRAME, "y", splits=2, epochs=5, gpus="all", client=card)
        for model in ("mlp", "mlp+forest", "mlp")
    ]
    assert where(runs[1], "forest") == {("gpu", "cuml")}
    np.testing.assert_allclose(runs[0].predictions.predicted, runs[2].predictions.predicted, rtol=1e-4)


def test_the_numba_example_runs_on_the_gpu(card, tmp_path):
    needs("numba_cuda")
    powers = [line.split()[-1] for line in command(ROOT / "flows/numba_kernel.py", cwd=tmp_path).stdout.splitlines()]
    assert powers == ["0.000"] + ["0.500"] * 7
