"""Log a cross-validation to MLflow: one MLflow run for each model, with its settings, scores and the report.

pip install mlflow
python flows/mlflow_example.py
mlflow ui
"""

import tempfile
from pathlib import Path

import mlflow

import manyfit

SALES = Path(__file__).with_name("sales.csv")

mlflow.set_experiment("sales")
with tempfile.TemporaryDirectory() as folder:
    summary = manyfit.cross_validate(["ridge", "boosting"], SALES, "sales", time="day", out=folder).summary
    for name, model in summary["models"].items():
        with mlflow.start_run(run_name=name):
            mlflow.log_params(summary["settings"] | model["parameters"] | {"model": name})
            mlflow.set_tags({f"version.{library}": version for library, version in summary["libraries"].items()})
            means = {metric: figures["mean"] for metric, figures in model["metrics"].items()}
            mlflow.log_metrics({metric: mean for metric, mean in means.items() if mean is not None})
            mlflow.log_artifact(f"{folder}/report.html")
print(summary["verdict"])
