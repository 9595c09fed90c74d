"""From `--metric`, or the metrics that a caller gives, to those of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.cluster.batches import run_each
from pipeline.cluster.jobs import Step, WorkerLost
from pipeline.data.dataset import Dataset
from pipeline.errors import InputError
from pipeline.execution.inspection import fetch_metric
from pipeline.execution.session import Session
from pipeline.models.chain import configure, parse_chain
from pipeline.scoring.metric_set import MetricSet
from pipeline.spec.settings import Fitting
from pipeline.spec.values import names_code


def metrics_for(settings: Fitting, dataset: Dataset, own: Mapping[str, Any], session: Session) -> MetricSet:
    requested = settings.metric
    if requested and names_code(requested):
        own, requested = _from_file(requested, settings, session), None
    if settings.interval and dataset.schema.classes:
        raise InputError("--interval is for regression, and this target holds classes. Use their probabilities.")
    from_file, has_intervals = settings.data is not None, bool(settings.interval)
    metrics = MetricSet(dataset, requested, own, from_file=from_file, has_intervals=has_intervals, warn=session.warn)
    if names_code(settings.metric) and metrics.columns:
        session.warn(
            f"{metrics.columns[0]} is a plain function, so it only adds a column, and {metrics.headline} ranks the "
            "models. To rank by it, wrap it in sklearn.metrics.make_scorer, which says which way is better."
        )
    return metrics


def _from_file(text: str, settings: Fitting, session: Session) -> dict[str, Any]:
    if text.rstrip(":").endswith(".py"):
        raise InputError(f"Name the scorer, as in --metric {text.rstrip(':')}:scorer.")
    stage = configure([parse_chain(f"metric={text}", Path())], {}, {})[0].stages[0]
    step = Step("metric", "PREP", "CPU", fetch_metric, (stage, settings))
    [(_, metric)] = run_each(session.workers, [step], session.notify)
    if isinstance(metric, WorkerLost):
        raise InputError(f"Importing {text} ended its worker ({metric.detail}). Keep only definitions in that file.")
    return {stage.name: metric}
