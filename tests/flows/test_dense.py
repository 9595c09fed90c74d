"""Dense networks from end to end: the built-ins and stored ones do without Keras."""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.results import Prediction
from pipeline.scoring import metrics
from pipeline.scoring.overfitting import generalisation_gap
from tests.flows.support import NETWORKS, ROOT, classification_table, command, predictions_of, run_export

OWN = ("--gpus", "none", "--json")


@pytest.fixture
def without(tmp_path):
    """An environment in which importing these libraries ends the process."""

    def environment(*libraries):
        (folder := tmp_path / "-".join(libraries)).mkdir(exist_ok=True)
        for name in libraries:
            (folder / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'a').write({name!r})\n1 / 0")
        return {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}"}

    yield environment
    assert not (tmp_path / "imported").exists(), (tmp_path / "imported").read_text()


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("mlp", "--target y --set mlp.dropout=0.2 --set mlp.hidden=[9,5] --patience 2"),
        pytest.param("mlp", "--target kind --class-weight balanced --set mlp.activation=gelu", marks=pytest.mark.slow),
        pytest.param("autoencoder+ridge", "--target y --set autoencoder.encoding=2", marks=pytest.mark.slow),
    ],
)
def test_a_built_in_gives_the_same_without_keras_as_with_it(cli, table, model, flags):
    if "kind" in flags:
        classification_table().to_csv("table.csv", index=False)
    found = {}
    for engine in ("auto", "compiled" if "dropout" in flags else "keras"):  # Keras's own dropout has other draws
        done = cli(
            "cv", "table.csv", "--model", model, *flags.split(), "--splits", 2, "--epochs", 4, "--engine", engine
        )
        found[done.summary["models"][model]["engine"]] = predictions_of(done.summary["run"], model)
    native = found.pop("native")
    pd.testing.assert_frame_equal(native, *found.values(), rtol=1e-4, atol=1e-5)


@pytest.mark.processes
def test_mlp_is_cross_validated_with_no_framework(table, tmp_path, without):
    flags = "table.csv", "--target", "y", "--model", "mlp", "--splits", 3, *OWN
    variables = without("keras", "tensorflow", "jax", "sklearn")
    model = command("-m", "pipeline.flows.cv", *flags, cwd=tmp_path, env=variables).summary["models"]["mlp"]
    assert model["engine"] == "native"
    assert model["metrics"]["r2"]["mean"] > 0.9


@pytest.mark.processes
@pytest.mark.parametrize("model", ["mlp", pytest.param(f"{NETWORKS}:tiny", marks=pytest.mark.slow)])
def test_a_stored_dense_network_predicts_without_keras_what_its_export_does_with_it(
    cli, table, tmp_path, without, model
):
    cli("train", "table.csv", "--target", "y", "--model", model, "--scale-target", "--epochs", 20, "--store", "store")
    cli("models", "export", "--store", "store", "--out", "exported")
    run_export("table.csv", "keras.csv")
    variables = without("keras", "tensorflow", "jax")
    flags = "table.csv", "--store", "store", "--out", "command.csv", *OWN
    command("-m", "pipeline.flows.predict", *flags, cwd=tmp_path, env=variables)
    script = "import pandas, pipeline; pipeline.load('store').predict(pandas.read_csv('table.csv')).to_csv('load.csv')"
    command("-c", script, cwd=tmp_path, env=variables)
    for name in ("command.csv", "load.csv"):
        np.testing.assert_allclose(pd.read_csv(name).predicted, pd.read_csv("keras.csv").predicted, rtol=1e-5)


def test_an_activation_that_the_core_lacks_goes_to_keras_without_a_warning(cli, table):
    flags = "--model", "mlp", "--set", "mlp.activation=hard_tanh", "--splits", 1, "--epochs", 1
    summary = cli("cv", "table.csv", "--target", "y", *flags).summary
    assert summary["models"]["mlp"]["engine"] == "compiled"
    assert not [warning for warning in summary["warnings"] if "engine" in warning]


def test_a_built_in_takes_what_keras_takes(table):
    def rmse(params):
        settings = {"splits": 1, "epochs": 3, "set": params}
        return pipeline.cross_validate("mlp", table, "y", **settings).scores.rmse[0]

    expected = rmse({"mlp.activation": "linear", "mlp.hidden": [4, 5]})
    assert rmse({"mlp.activation": None, "mlp.hidden": range(4, 6)}) == pytest.approx(expected, rel=1e-5)


def test_fit_timeout_ends_a_native_fit(cli, cluster, table):
    flags = "--model", "mlp", "--set", "mlp.hidden=[256,256]", "--splits", 1, "--epochs", 100_000, "--fit-timeout", 1
    assert "longer than --fit-timeout" in cli("cv", "table.csv", "--target", "y", *flags, code=1).err


@pytest.mark.slow
def test_everything_works_without_the_core_and_doctor_says_so(table, tmp_path):
    shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline", ignore=shutil.ignore_patterns("*.so", "*.dll"))
    variables = {"PYTHONPATH": str(tmp_path)}
    doctor = command("-m", "pipeline", "doctor", *OWN, cwd=tmp_path, env=variables).summary
    assert (doctor["native"], "was not built" in doctor["no_native"]) == (None, True)
    flags = "table.csv", "--target", "y", "--model", "mlp", "--store", "store", *OWN
    summary = command("-m", "pipeline.flows.train", *flags, cwd=tmp_path, env=variables).summary
    assert summary["models"]["mlp"]["engine"] == "compiled"
    assert any("native engine would be faster" in notice for notice in summary["notices"])
    assert (pipeline.load(tmp_path / "store").predict(table).predicted - table.y).abs().mean() < 0.6


def test_the_report_says_when_a_network_has_overfitted(cli, table):
    table.assign(noise=np.random.default_rng(1).normal(size=len(table))).to_csv("table.csv", index=False)
    for target, has_overfitted in (("noise", True), ("y", False)):
        flags = "--model", "mlp", "--splits", 5, "--epochs", 400, "--out", target
        cli("cv", "table.csv", "--target", target, *flags)
        assert ("<b>mlp</b> has overfitted" in Path(target, "report.html").read_text()) == has_overfitted


def test_drift_is_not_called_overfitting(cli, table):
    table.assign(day=table.index, y=table.y + table.index**2 / 100).to_csv("table.csv", index=False)
    cli("cv", "table.csv", "--target", "y", "--time", "day", "--model", "mlp", "--set", "mlp.hidden=[]", "--out", "run")
    assert "overfitted" not in Path("run/report.html").read_text()


def test_the_generalisation_gap_by_hand():
    train, test = np.array([[0.0], [4.0]]), np.array([[1.0]])
    gap = generalisation_gap(
        metrics.Tested(train, Prediction(train + 1)), metrics.Tested(test, Prediction(test - 2)), classes=0
    )
    assert gap == (4 - 1) / 4
