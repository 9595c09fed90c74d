"""From `--metric`, or the metrics that a caller gives, to those of a run."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pipeline.base.messages import Caution, ignore
from pipeline.cluster.batches import run_each
from pipeline.cluster.jobs import Step, WorkerLost
from pipeline.cluster.serialization import pack
from pipeline.data.dataset import Dataset
from pipeline.data.tally import TargetTally
from pipeline.errors import InputError, describe
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.inspection import fetch_metric
from pipeline.execution.session import Session
from pipeline.models.chain import configure, parse_chain
from pipeline.scoring.constants import suits_the_mean
from pipeline.scoring.metric_set import MetricSet, PackedMetrics
from pipeline.spec.settings import Fitting
from pipeline.spec.values import names_code


def metrics_for(
    settings: Fitting,
    dataset: Dataset,
    own: Mapping[str, Any],
    session: Session,
    tally: TargetTally | None = None,
    stored: str | None = None,
) -> MetricSet:
    requested = settings.metric
    if requested and names_code(requested):
        own, requested = _from_file(requested, settings, session), None
    if settings.interval and dataset.schema.classes:
        raise InputError("--interval is for regression, and this target holds classes. Use their probabilities.")
    about = {"from_file": settings.data is not None, "has_intervals": bool(settings.interval)}
    metrics = MetricSet(dataset, requested, own, **about, warn=session.warn, tally=tally, stored=stored)
    if names_code(settings.metric) and metrics.columns:
        session.warn(
            Caution(
                "metric-ranks-nothing",
                f"{metrics.columns[0]} is a plain function, so it only adds a column, and {metrics.headline} ranks the "
                "models. To rank by it, wrap it in sklearn.metrics.make_scorer, which says which way is better.",
                metrics.columns[0],
            )
        )
    return metrics


def suited_to(metrics: MetricSet, plans: Iterable[ChainPlan]) -> MetricSet:
    """The default headline is one that every model has."""
    can_rank = all(plan.stages[-1].ranks for plan in plans if not plan.error)
    return metrics.for_labels() if metrics.presumes_ranks and not can_rank else metrics


def with_headline(metrics: MetricSet, experiment: Experiment, session: Session) -> Experiment:
    """The baseline is the best constant under the headline, and a blend the best mean."""
    if suits_the_mean(metrics.headline) and not any(chain.is_blend for chain in experiment.chains):
        return experiment
    return replace(experiment, metrics=packed_if_possible(metrics, session))


def packed_if_possible(metrics: MetricSet, session: Session) -> PackedMetrics | None:
    """None, with a notice, if a metric of the user's cannot get there."""
    try:
        return packed(metrics, session)
    except InputError as error:
        session.notify(f"{error} So this process scores every fit, which is slower, and no model can go by it.")
        return None


def packed(metrics: MetricSet, session: Session) -> PackedMetrics:
    bare = metrics.on(None, ignore)
    if not metrics.has_own:
        return PackedMetrics(pickle.dumps(bare))
    try:
        sent = PackedMetrics(pack(bare))
    except Exception as error:  # pickling runs the user's code, which may raise anything
        raise InputError(f"A metric cannot be sent to the workers ({describe(error)}).") from None
    [(_, problem)] = run_each(session.executor, [Step("metric", "PREP", "CPU", _obstacle, (sent,))], session.notify)
    if problem:
        raise InputError(f"A worker cannot load a metric ({getattr(problem, 'detail', problem)}).")
    return sent


def _obstacle(metrics: PackedMetrics) -> str:
    try:
        _ = metrics.unpacked
    except Exception as error:
        return describe(error)
    return ""


def _from_file(text: str, settings: Fitting, session: Session) -> dict[str, Any]:
    if text.rstrip(":").endswith(".py"):
        raise InputError(f"Name the scorer, as in --metric {text.rstrip(':')}:scorer.")
    stage = configure([parse_chain(f"metric={text}", Path())], {}, {})[0].stages[0]
    step = Step("metric", "PREP", "CPU", fetch_metric, (stage, settings))
    [(_, metric)] = run_each(session.executor, [step], session.notify)
    if isinstance(metric, WorkerLost):
        raise InputError(f"Importing {text} ended its worker ({metric.detail}). Keep only definitions in that file.")
    return {stage.name: metric}
