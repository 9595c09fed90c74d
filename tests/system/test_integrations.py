"""The examples for other people's tools, against those tools."""

import os
import subprocess
import sys

import pytest

import manyfit
from tests.flows.support import ROOT, command
from tests.flows.test_docs import blocks

pytestmark = pytest.mark.system


def test_the_mlflow_example_logs_each_model(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    command(ROOT / "flows/mlflow_example.py", cwd=tmp_path)
    runs = {run.info.run_name: run for run in mlflow.search_runs(experiment_names=["sales"], output_format="list")}
    assert sorted(runs) == ["baseline", "boosting", "ridge"]
    ridge = runs["ridge"]
    expected = manyfit.cross_validate("ridge", ROOT / "flows/sales.csv", "sales", time="day").scores.rmse.mean()
    assert ridge.data.metrics["rmse"] == pytest.approx(expected)
    assert (ridge.data.params["ridge.alpha"], ridge.data.params["folds"]) == ("1.0", "5")
    assert ridge.data.tags["version.manyfit"] == manyfit.__version__
    assert [file.path for file in mlflow.MlflowClient().list_artifacts(ridge.info.run_id)] == ["report.html"]


def test_the_kubernetes_examples_pods_have_commands_that_exist():
    [example] = [block for block in blocks(ROOT / "docs/how-to/clusters.md", "python") if "KubeCluster" in block]
    exec(example.partition("\nwith ")[0], names := {})
    for role in ("scheduler", "worker"):
        [container] = names["spec"]["spec"][role]["spec"]["containers"]
        path = {"PATH": os.path.dirname(sys.executable)}
        usage = subprocess.run([*container["args"], "--help"], env=path, capture_output=True, text=True, check=True)
        assert f"dask {role}" in usage.stdout
