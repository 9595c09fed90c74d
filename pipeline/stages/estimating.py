"""Fitting and using the stages that follow scikit-learn's protocol: transformers and estimators."""

import warnings
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.models import rapids
from pipeline.models.chain import Stage
from pipeline.models.estimators import cpu_equivalent, make_estimator
from pipeline.results import Prediction
from pipeline.stages.keeping import keep_estimator
from pipeline.stages.making import made_under, maker, seeded
from pipeline.stages.records import Plan, Study
from pipeline.stages.targets import TargetScale, balanced_weights, regression_prediction
from pipeline.stages.work import Work


def fit_estimator(work: Work, study: Study, plan: Plan, index: int) -> bool:
    """Fit stage `index` and leave its output in `work`. Returns whether cuML did it."""
    chain, schema = study.chains[plan.chain], study.dataset.schema
    stage, last, gpu = chain.stages[index], index == len(chain.stages) - 1, plan.stages[index].device == "GPU"
    x_train, x_test = work.inputs(study)
    y, scale = work.targets(study, chain, stage)
    with seeded(work.fit.seed):
        make = maker(stage, x_train.shape[1:], schema.task, study.n_outputs, seed=work.fit.seed, gpu=gpu)
        estimator = make() if stage.source == "builtin" else made_under(work.fit.seed, make)
        if rapids.is_cuml(estimator) and not gpu:
            estimator = cpu_equivalent(estimator)
        if not scale and stage.source == "builtin" and not chain.is_baseline and y.min() == y.max():
            warnings.warn("some fits had one class among their training rows, and predict that class", stacklevel=1)
            estimator = make_estimator("baseline", {}, schema.task, study.n_outputs, seed=0, gpu=False)
        weighted = last and study.settings.class_weight and not chain.is_baseline
        extra = {key: balanced_weights(y) for key in weigh_classes(estimator, stage)} if weighted else {}
        labels = _labels(y, study, stage, estimator)
        placed = rapids.placed(estimator, x_train), rapids.placed(estimator, labels)
        if last:
            estimator.fit(*placed, **extra)
            codes = None if scale else _class_codes(estimator, labels, y)
            if len(work.fit.test):
                work.outcome.prediction = predict(estimator, x_test, scale, codes, study.n_outputs)
        else:
            codes, encoded = None, _dense(estimator.fit_transform(*placed))
            work.handed = encoded, transform(estimator, x_test) if len(work.fit.test) else encoded[:0]
    if kept := work.outcome.kept:
        keep_estimator(kept, stage, rapids.to_sklearn(estimator) if rapids.is_cuml(estimator) else estimator, codes)
        work.keep_scale(scale if last else None)
    return rapids.is_cuml(estimator)


def weigh_classes(estimator: Any, stage: Stage) -> list[str]:
    """Balance the classes by the estimator's own parameter, or else name the arguments of `fit` that take weights."""
    from sklearn.utils.validation import has_fit_parameter

    prefix, final = "", estimator
    if hasattr(estimator, "steps"):
        name, final = estimator.steps[-1]
        prefix = f"{name}__"
    if "class_weight" in getattr(final, "get_params", dict)():
        final.set_params(class_weight="balanced")
        return []
    if has_fit_parameter(final, "sample_weight"):
        return [f"{prefix}sample_weight"]
    raise InputError(f"{stage.name} cannot weigh its rows. Leave out --class-weight, or use another model.")


def _labels(y: np.ndarray, study: Study, stage: Stage, estimator: Any) -> np.ndarray:
    if y.ndim == 2:
        return y[:, 0] if y.shape[1] == 1 else y
    # A user's estimator may name classes, as in class_weight={"fraud": 9}. Others get codes, which all libraries take.
    labels = study.dataset.labels
    if labels is not None and stage.source != "builtin" and type(estimator).__module__.startswith("sklearn."):
        return np.array(labels.tolist())[y]
    return y.astype(np.int32)


def _class_codes(estimator: Any, labels: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Our code for each of the estimator's classes, which lack any that the training rows lacked."""
    distinct, first = np.unique(labels, return_index=True)
    return codes[first][np.searchsorted(distinct, rapids.to_host(estimator.classes_))]


def _dense(output: Any) -> np.ndarray:
    return output.toarray() if hasattr(output, "toarray") else rapids.to_host(output)


def transform(transformer: Any, x: Any) -> np.ndarray:
    return _dense(transformer.transform(x))


def predict(estimator: Any, x: Any, scale: TargetScale | None, codes: np.ndarray | None, n_classes: int) -> Prediction:
    x = rapids.placed(estimator, x)
    output = rapids.to_host(estimator.predict(x))
    if scale:
        return regression_prediction(output, scale)
    assert codes is not None
    classes = rapids.to_host(estimator.classes_)
    order = np.argsort(classes)
    predicted = codes[order[np.searchsorted(classes, output.ravel(), sorter=order)]]
    if not hasattr(estimator, "predict_proba"):
        return Prediction(predicted)
    probabilities = np.zeros((len(predicted), n_classes))
    probabilities[:, codes] = rapids.to_host(estimator.predict_proba(x))
    return Prediction(predicted, probabilities)
