"""`cross_validate`, `train` and `retrain`: they adapt their arguments, and call the flows that the commands call."""

import os
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Unpack

import pandas as pd

from pipeline.api.keywords import CvKeywords, RetrainKeywords, TrainKeywords
from pipeline.api.models import chains_from, name_of, task_of
from pipeline.api.session import in_callers_process, session_for, with_cluster_defaults
from pipeline.api.signatures import listing_keywords
from pipeline.api.stored_model import StoredModel
from pipeline.base.messages import figure, flag
from pipeline.data.frames import as_pandas, is_dask_frame
from pipeline.errors import InputError, RunError
from pipeline.execution.loading.held import with_implied
from pipeline.flows import start
from pipeline.flows.cv.flow import CvResult
from pipeline.flows.retrain.settings import night_of
from pipeline.models.chain import POOLED, Chain, configure
from pipeline.report import coverage
from pipeline.report.decisions import decision_lines, held_out_line, live_line
from pipeline.report.page import scores_html
from pipeline.scoring.choices import blend_lines
from pipeline.scoring.metrics import CLASSIFICATION, REGRESSION
from pipeline.scoring.scorers import name_in
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Cv, Retrain, Splitting, Train
from pipeline.spec.sources import validate
from pipeline.store.run_folder import IMPORTANCE, SCORES, SEGMENTS, TRIALS
from pipeline.store.run_tables import predictions_frame

Metric = Callable[..., float]


class CrossValidation:
    """What `cross_validate` returns. It prints as a table and a verdict, and in a notebook also shows a plot.

    summary: what `--json` prints, with the baseline's scores, the warnings and the notices.
    scores: a data frame with a row for each fit. The baseline is left out, so that it never dilutes a column's mean.
    predictions: a data frame of every held-out prediction, likewise.
    trials, importance, segments: data frames, or None without `tune=`, `importance=` and `segment=`.
    models: with `return_models=True`, `models[name][split]` predicts as a loaded model does, and gives that split's
        own predictions. With `by=` it has all the split's groups. Pooled models are not returned.
    """

    def __init__(self, result: CvResult, models: Sequence[str]) -> None:
        self.summary: dict[str, Any] = dict(result.summary)
        scores = result.tables[SCORES]
        self.scores = scores[scores["model"].isin(models)].reset_index(drop=True)
        self.trials = result.tables[TRIALS].infer_objects() if TRIALS in result.tables else None
        self.importance = result.tables.get(IMPORTANCE)
        segments = result.tables.get(SEGMENTS)
        self.segments = None if segments is None else segments[segments["model"].isin(models)].reset_index(drop=True)
        self.models = {
            name: {split: StoredModel(version, trust_code=True) for split, version in versions.items()}
            for name, versions in result.models.items()
        } or None
        self._fits = result.fits.in_memory()
        self._dataset = result.dataset
        self._models = models
        self._as_html = partial(scores_html, result.summary, scores)

    @cached_property
    def predictions(self) -> pd.DataFrame:
        fits = (fit for model in self._models for fit in self._fits.of(model))
        frame = predictions_frame(self._dataset, fits, self._models)
        if self._dataset.labels is not None:
            labels = dict(zip(self._dataset.schema.classes, self._dataset.labels.tolist(), strict=True))
            frame = frame.assign(**{name: frame[name].astype(object).map(labels) for name in ("actual", "predicted")})
        return frame

    def _repr_html_(self) -> str:
        return self._as_html()

    def __repr__(self) -> str:
        summary, metric = self.summary, self.summary["metric"]
        rows = {
            name: {**model["metrics"][metric], "fits": model["fits"], "failed": model["failed"]}
            | {"engine": model["engine"] or ""}
            for name, model in summary["models"].items()
        }
        table = pd.DataFrame.from_dict(rows, orient="index").rename(columns={"mean": metric})
        lines = *blend_lines(summary["models"]), summary["verdict"], *summary["notices"]
        words = [textwrap.fill(text, 100) for text in lines]
        return "\n".join([table.to_string(float_format=figure), "", *_coverage(summary["models"]), *words])


def _coverage(models: Mapping[str, Any]) -> list[str]:
    rows = coverage.rows_of(models)
    return [pd.DataFrame(rows, columns=coverage.HEADER).to_string(index=False), ""] if rows else []


@listing_keywords(Cv, CvKeywords)
def cross_validate(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    cv: Any = None,
    groups: Any = None,
    metric: str | Metric | Mapping[str, Metric] | None = None,
    weight: Any = None,
    client: Any = None,
    return_models: bool = False,
    **settings: Unpack[CvKeywords],
) -> CrossValidation:
    """Fit `model` on every split of X and y, and score it beside a constant baseline.

    model: a built-in's name, `"file.py:function"`, a function that builds a Keras model, a PyTorch module or an
        estimator, or an estimator. A tuple is a chain; a list or a dict is several models, on identical splits.
    X: a table's path or URL, a data frame (pandas, polars, Arrow, Dask or cuDF), an array of any rank, a sparse matrix,
        or a dict or list of arrays for a network's several inputs.
    y: the target's values, matched to X by position, or its column's name. Give classes as labels, not one-hot. Whole
        numbers need `task="classification"`, unless the model is a classifier object.
    cv: a scikit-learn splitter, a number of unshuffled folds, or (train, test) pairs. Without it, the settings decide.
    groups: values, or their column's name. Rows with the same value stay on one side of each split, and a `cv` that
        divides them is refused.
    metric: the headline: a name, or a scorer from `make_scorer`. A function of (y_true, y_pred) only adds a column.
        A dict holds several by name, and its first scorer is the headline.
    weight: row weights, or their column's name.
    client: a Dask client, or the result of `start_cluster`.
    return_models: keep each split's fitted model, compressed. One more fit tells their size first, and the call is
        refused if that passes half the free memory. Fits that a run folder has saved are made again.

    Returns a `CrossValidation`. A fit that fails has an `error` in its scores, and a warning. If all fail, the call
    raises `RunError`.
    """
    keywords, client = with_cluster_defaults(settings, client)
    X, y, groups = _as_table(X), as_pandas(y), as_pandas(groups)
    with in_callers_process():
        named, arguments = _scoring(metric, weight)
        given = validate(Cv, {"task": task_of(model), **named} | with_implied(keywords, X, y, groups))
        groups = None if given.group else groups
        if cv is not None and (other := given.given(*Splitting.model_fields, "time")):
            raise InputError(f"cv= fixes the splits, so {flag(other[0])} would do nothing. Remove one.")
        chains = configure(chains_from(model), given.set, given.grid)
        chains = [chain.in_process if return_models else chain for chain in chains]
        arguments = replace(arguments, x=X, y=y, groups=groups, cv=cv, returns_models=return_models)
    with in_callers_process(), session_for(given, client) as session:
        result = start.cv(given, chains, session, arguments)
    models = [result.summary["models"][chain.name] for chain in chains]
    if all(each["failed"] == each["fits"] for each in models):
        raise RunError(f"Every fit failed. {models[0]['errors'][0]['message']}")
    names = [chain.name for chain in chains]
    return CrossValidation(
        result, names + [POOLED + name for name in names if POOLED + name in result.summary["models"]]
    )


class Training(dict[str, Any]):
    """What `--json` prints, as a dict. It shows as a few lines."""

    def __repr__(self) -> str:
        decided, serves = decision_lines(self)
        alarm = self.get("alarm") or ""
        alarms = [f"Alarm: {alarm}."] * (alarm not in decided)
        lines = [decided, *alarms, live_line(self), held_out_line(self), *blend_lines(self["models"]), serves]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines if line)


@listing_keywords(Train, TrainKeywords)
def train(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    store: str | os.PathLike[str],
    metric: str | Metric | Mapping[str, Metric] | None = None,
    weight: Any = None,
    client: Any = None,
    **settings: Unpack[TrainKeywords],
) -> Training:
    """Fit `model` on all rows, or one for each value of `by=`, into a new current version of `store`.

    The arguments are as for `cross_validate`, but `group=` names a column in place of `groups`. Returns what the
    command prints with `--json`, as a dict.
    """
    keywords, client = with_cluster_defaults(settings, client)
    with in_callers_process():
        values, arguments = _for_a_store(model, X, y, metric, weight, keywords | {"store": store})
        given = validate(Train, values)
        [chain] = configure([_one_chain(model)], given.set, {})
    with in_callers_process(), session_for(given, client) as session:
        return Training(start.train(given, chain, session, arguments))


@listing_keywords(Retrain, RetrainKeywords)
def retrain(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    store: str | os.PathLike[str],
    metric: str | Metric | Mapping[str, Metric] | None = None,
    weight: Any = None,
    client: Any = None,
    **settings: Unpack[RetrainKeywords],
) -> Training:
    """Train on today's table, and promote the result if the table is sound and the model is not worse.

    The arguments are those of `train`. What is left out is as the store's current version had it, and so is a `model`
    of None. An empty value, such as `drop=[]` or `weight=""`, returns a setting to its default.

    Returns what the command prints with `--json`, as a dict: see its `status`, `reason`, `alarm` and `live`.
    """
    keywords, client = with_cluster_defaults(settings, client)
    with in_callers_process():
        values, arguments = _for_a_store(model, X, y, metric, weight, keywords | {"store": store})
        given, chain, kept = night_of(values, None if model is None else _one_chain(model), arguments=arguments)
    if given.cron:
        raise InputError("cron= is for the command. Call retrain from your own scheduler.")
    with in_callers_process(), session_for(given, client) as session:
        summary = start.retrain(given, chain, session, arguments, kept)
    if given.strict:
        start.raise_for_failures(summary)
    start.raise_for_alarm(given, summary)
    return Training(summary)


def _for_a_store(
    model: Any, x: Any, y: Any, metric: Any, weight: Any, settings: dict[str, Any]
) -> tuple[dict[str, Any], Arguments]:
    x, y = _as_table(x), as_pandas(y)
    named, arguments = _scoring(metric, weight)
    implied = {name: value for name, value in {"task": task_of(model), **named}.items() if value is not None}
    return implied | with_implied(settings, x, y), replace(arguments, x=x, y=y)


def _one_chain(model: Any) -> Chain:
    chains = chains_from(model, for_store=True)
    if len(chains) != 1:
        raise InputError("A store serves one model. Compare several with cross_validate, and train the best.")
    return chains[0]


def _as_table(x: Any) -> Any:
    """A Dask frame may be for the workers to compute."""
    return x if is_dask_frame(x) else as_pandas(x)


def _scoring(metric: Any, weight: Any) -> tuple[dict[str, Any], Arguments]:
    """Those of the two that are names, as settings, and those that are objects."""
    own = dict(metric) if isinstance(metric, Mapping) else {}
    if callable(metric):
        name = name_in(metric) or name_of(metric)
        own = {f"{name}_scorer" if name_in(metric) in (*REGRESSION, *CLASSIFICATION) else name: metric}
    is_name = weight is None or isinstance(weight, str | int)
    named = {"metric": None if own else metric, "weight": weight if is_name else None}
    return named, Arguments(weights=None if is_name else as_pandas(weight), metrics=own)
