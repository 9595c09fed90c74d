"""Fitting and using the stages that follow scikit-learn's protocol: transformers and estimators."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.models import rapids
from pipeline.models.chain import Stage
from pipeline.models.estimators import cpu_equivalent, params_of
from pipeline.results import Prediction
from pipeline.runtime import is_out_of_memory
from pipeline.stages.class_labels import label_forms, with_coded_class_weight
from pipeline.stages.isolation import isolated, seeded
from pipeline.stages.keeping import keep_estimator
from pipeline.stages.making import made_under, maker
from pipeline.stages.records import Plan, Study
from pipeline.stages.targets import TargetScale, balanced_weights, regression_prediction
from pipeline.stages.work import Work


@dataclass(frozen=True, eq=False)
class Fitted:
    estimator: Any
    codes: np.ndarray | None  # a classifier: our code for each of its `classes_`
    encoded: np.ndarray | None  # a transformer: its output for the training rows


def fit_estimator(work: Work, study: Study, plan: Plan, index: int) -> bool:
    """Fit stage `index` and leave its output in `work`. Returns whether cuML did it."""
    chain, planned = study.chains[plan.chain], plan.stages[index]
    stage, last = chain.stages[index], index == len(chain.stages) - 1
    x_train, x_test = work.inputs(study)
    y, scale = work.targets(study, chain, stage)
    with isolated(stage, study.settings.backend), seeded(work.fit.seed):
        options = {"last": last, "gpu": planned.device == "GPU", "shares_state": planned.shares_state}
        fitted = fit_rows(study, stage, work, x_train, y, **options)
        estimator = fitted.estimator
        if fitted.encoded is not None:
            work.handed = fitted.encoded, transform(estimator, x_test) if len(work.fit.test) else fitted.encoded[:0]
        elif len(work.fit.test):
            work.outcome.prediction = predict(estimator, x_test, scale, fitted.codes, study.n_outputs)
        if kept := work.outcome.kept:
            stored = rapids.to_sklearn(estimator) if rapids.is_cuml(estimator) else estimator
            keep_estimator(kept, stage, stored, fitted.codes)
            work.keep_scale(scale if last else None)
    return rapids.is_cuml(estimator)


def fit_rows(
    study: Study, stage: Stage, work: Work, x: Any, y: np.ndarray, *, last: bool, gpu: bool, shares_state: bool
) -> Fitted:
    """Fit a new estimator, with the classes in the first form that it accepts. Use inside `isolated` and `seeded`."""
    task, seed = study.dataset.schema.task, work.fit.seed
    is_baseline = stage.is_builtin("baseline")
    if task == "classification" and stage.source == "builtin":
        stage = replace(stage, params=with_coded_class_weight(stage, study.dataset.schema.classes, y))
        if not is_baseline and y.min() == y.max():
            warnings.warn("some fits had one class among their training rows, and predict that class", stacklevel=1)
            stage, gpu = Stage("baseline", "builtin"), False

    def new() -> Any:
        make = maker(stage, x.shape[1:], task, study.n_outputs, seed=seed, gpu=gpu)
        estimator = make() if stage.source == "builtin" else made_under(seed, make)
        if rapids.is_cuml(estimator):
            return estimator if gpu else cpu_equivalent(estimator)
        return copy.deepcopy(estimator) if shares_state else estimator

    def fit(estimator: Any, target: np.ndarray) -> np.ndarray | None:
        weighted = last and study.settings.class_weight and not is_baseline
        extra = {key: balanced_weights(y) for key in weigh_classes(estimator, stage)} if weighted else {}
        placed = rapids.placed(estimator, x), rapids.placed(estimator, target)
        groups = None if stage.source == "builtin" else study.dataset.groups
        with _passing(estimator, None if groups is None else groups[work.fit.train]) as routed:
            if last:
                estimator.fit(*placed, **extra, **routed)
                return None
            return _dense(estimator.fit_transform(*placed, **routed))

    estimator = new()
    if task == "regression":
        return Fitted(estimator, None, fit(estimator, y[:, 0] if y.shape[1] == 1 else y))
    forms = label_forms(study, stage, estimator, y)
    for labels in forms:
        try:
            encoded = fit(estimator, labels[y])
            return Fitted(estimator, _class_codes(estimator, labels) if last else None, encoded)
        except Exception as error:
            if labels is forms[-1] or is_out_of_memory(error):
                raise
        np.random.seed(seed)
        estimator = new()
    raise AssertionError("there is always a form")


def steps_of(estimator: Any, prefix: str = "") -> list[tuple[str, Any]]:
    """The steps of any nest of pipelines, in order, each with the prefix of its parameters."""
    if not hasattr(estimator, "steps"):
        return [(prefix, estimator)]
    return [each for name, step in estimator.steps for each in steps_of(step, f"{prefix}{name}__")]


def weigh_classes(estimator: Any, stage: Stage) -> list[str]:
    """Balance the classes by the estimator's own parameter, or else name the arguments of `fit` that take weights."""
    from sklearn.utils.validation import has_fit_parameter

    prefix, final = steps_of(estimator)[-1]
    if "class_weight" in (params := params_of(final)):
        if params["class_weight"] not in (None, "balanced"):
            warnings.warn("--class-weight balanced replaces its own class_weight", stacklevel=1)
        final.set_params(class_weight="balanced")
        return []
    if has_fit_parameter(final, "sample_weight"):
        return [f"{prefix}sample_weight"]
    raise InputError(f"{stage.name} cannot weigh its rows. Leave out --class-weight, or use another model.")


@contextmanager
def _passing(estimator: Any, groups: np.ndarray | None) -> Iterator[dict[str, np.ndarray]]:
    """Yields the arguments of `fit` that take the rows' groups to a splitter inside the estimator, if it has one."""
    if groups is None:
        yield {}
        return
    import sklearn
    from sklearn.utils.metadata_routing import get_routing_for_object

    direct = [prefix for prefix, step in steps_of(estimator) if _hands_groups_on(step)]
    if direct and not sklearn.get_config()["enable_metadata_routing"]:
        yield {f"{prefix}groups": groups for prefix in direct}
        return
    routed = set()
    with sklearn.config_context(enable_metadata_routing=True), suppress(NotImplementedError):
        routed = get_routing_for_object(estimator).consumes("fit", ["groups"])
    with sklearn.config_context(enable_metadata_routing=True) if routed else nullcontext():
        yield dict.fromkeys(routed, groups)


def _hands_groups_on(step: Any) -> bool:
    """Searches and RFECV do so without metadata routing. Only scikit-learn's splitters say if they want groups."""
    splitter: Any = getattr(step, "cv", None)
    if not hasattr(splitter, "split") or not (hasattr(step, "refit") or hasattr(step, "min_features_to_select")):
        return False
    is_stock = type(splitter).__module__.startswith("sklearn.")
    return not is_stock or bool(splitter.get_metadata_routing().consumes("split", ["groups"]))


def _class_codes(estimator: Any, labels: np.ndarray) -> np.ndarray:
    """Our code for each of the estimator's classes, which lack any that the training rows lacked."""
    codes = {label: code for code, label in enumerate(labels.tolist())}
    classes = rapids.to_host(estimator.classes_).tolist()
    if unknown := [each for each in classes if each not in codes]:
        raise ValueError(f"its classes_ has {unknown[0]!r}, which is not one of the labels that it was given")
    return np.array([codes[each] for each in classes], np.int64)


def _dense(output: Any) -> np.ndarray:
    return output.toarray() if hasattr(output, "toarray") else rapids.to_host(output)


def transform(transformer: Any, x: Any) -> np.ndarray:
    return _dense(transformer.transform(x))


def predict(estimator: Any, x: Any, scale: TargetScale | None, codes: np.ndarray | None, n_classes: int) -> Prediction:
    rows, x = x.shape[0], rapids.placed(estimator, x)
    output = rapids.to_host(estimator.predict(x))
    if len(output) != rows:
        raise ValueError(f"it gave {len(output):,} predictions for {rows:,} rows")
    if scale:
        return regression_prediction(output, scale)
    assert codes is not None
    classes, output = rapids.to_host(estimator.classes_), output.reshape(rows)
    order = np.argsort(classes)
    places = order[np.searchsorted(classes, output, sorter=order).clip(max=len(classes) - 1)]
    if (foreign := classes[places] != output).any():
        raise ValueError(f"it predicted {output[foreign][0]!r}, which is not one of its classes_")
    probabilities = None
    if hasattr(estimator, "predict_proba"):
        probabilities = np.zeros((rows, n_classes))
        probabilities[:, codes] = rapids.to_host(estimator.predict_proba(x))
    # Probabilities that have rounded to 0 or 1 tie rows that scikit-learn's roc_auc tells apart.
    saturated = probabilities is None or (n_classes == 2 and probabilities.max() > 1 - 1e-12)
    return Prediction(codes[places], probabilities, _decisions(estimator, x, codes, n_classes) if saturated else None)


def _decisions(estimator: Any, x: Any, codes: np.ndarray, n_classes: int) -> np.ndarray | None:
    """The estimator's confidence in each class, if it has a decision function with a column for each."""
    if not hasattr(estimator, "decision_function"):
        return None
    params = params_of(estimator)
    if len(codes) > 2 and any(key.endswith("decision_function_shape") and params[key] == "ovo" for key in params):
        return None
    found = rapids.to_host(estimator.decision_function(x))
    found = found.reshape(len(found), -1)
    found = np.hstack([-found, found]) if found.shape[1] == 1 else found
    if found.shape[1] != len(codes):
        return None
    decisions = np.full((len(found), n_classes), -np.inf)
    decisions[:, codes] = found
    return decisions
