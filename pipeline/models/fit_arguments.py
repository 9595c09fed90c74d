"""What an estimator is given beside X: its labels, weights and groups."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from pipeline.base.messages import Caution, nearest
from pipeline.data.dataset import Dataset
from pipeline.data.parse.labels import TRUTHS, typed_labels
from pipeline.errors import InputError
from pipeline.models import rapids
from pipeline.models.chain import Stage
from pipeline.models.estimators import params_of, steps_of


def label_forms(dataset: Dataset, stage: Stage, estimator: Any, y: np.ndarray, *, from_file: bool) -> list[np.ndarray]:
    """Arrays that give the label for each of our class codes, in the order in which to try them.

    The user's own labels come first. Some libraries take only 0, 1, 2, ... without a gap. They get such codes, unless
    a parameter names a class, which would then be another.
    """
    classes = dataset.schema.classes
    codes = np.arange(len(classes), dtype=np.int32)
    if stage.source == "builtin":
        return [codes]
    given = np.array(classes if dataset.labels is None else dataset.labels.tolist())
    named = {*keys_in(params_of(estimator).values()), *_positive_labels(params_of(estimator))}
    if from_file and given.dtype.kind == "U" and not named & set(classes):
        given = typed_labels(classes)
    if rapids.is_cuml(steps_of(estimator)[-1][1]):
        return [given.astype(np.int32) if given.dtype.kind in "iub" else codes]
    if named & set(given.tolist()) or any(isinstance(key, int | np.integer) for key in named):
        return [given]
    present = np.bincount(y, minlength=len(classes)) > 0
    gapless = np.where(present, np.cumsum(present) - 1, -1).astype(np.int32)
    distinct = {repr(form[present].tolist()): form for form in (gapless, codes, given)}
    return [form for form in (given, codes, gapless) if any(form is each for each in distinct.values())]


def with_coded_class_weight(stage: Stage, classes: Sequence[str], y: np.ndarray) -> Mapping[str, Any]:
    """A built-in's parameters. It is given codes, so the labels in its class_weight become codes too."""
    weights = stage.params.get("class_weight")
    if not isinstance(weights, Mapping):
        return stage.params
    codes = {name.lower() if name.lower() in TRUTHS else name: code for code, name in enumerate(classes)}
    coded = {}
    for label, weight in weights.items():
        name = str(label).lower() if str(label).lower() in TRUTHS else str(label)
        if name not in codes:
            raise InputError(f"{stage.name}.class_weight names {label!r}, which is no class. {nearest(name, classes)}")
        coded[codes[name]] = weight
    return {**stage.params, "class_weight": {code: coded.get(code, 1.0) for code in np.unique(y).tolist()}}


def keys_in(values: Any) -> Iterator[Any]:
    """The keys of every dictionary among an estimator's parameters, such as those in a search's grid."""
    for value in values:
        if isinstance(value, Mapping):
            yield from value
            yield from keys_in(value.values())
        elif isinstance(value, list | tuple):
            yield from keys_in(value)


def _positive_labels(params: Mapping[str, Any]) -> Iterator[Any]:
    """Each `pos_label`: an estimator's own, or that of a scorer, which shows it only in its repr."""
    for name, value in params.items():
        if name.endswith("pos_label") and value is not None:
            yield value
        elif name.endswith("scoring"):
            yield from map(ast.literal_eval, re.findall(r"pos_label=(-?\d+|'[^'\\]*'|True|False)", repr(value)))


def row_order(estimator: Any, times: np.ndarray | None) -> np.ndarray | None:
    """The order in which an inner TimeSeriesSplit needs the rows, since it goes by their positions."""
    from sklearn.model_selection import TimeSeriesSplit

    if times is None or not any(isinstance(value, TimeSeriesSplit) for value in params_of(estimator).values()):
        return None
    return np.argsort(times, kind="stable")


def is_search(estimator: Any) -> bool:
    params = params_of(estimator)
    return "estimator" in params and bool({"param_grid", "param_distributions"} & params.keys())


def weigh(estimator: Any, name: str, weights: np.ndarray | None, balanced: np.ndarray | None) -> dict[str, np.ndarray]:
    """The arguments of `fit` that give it the rows' `weights`.

    `balanced` are those with the classes balanced too, unless the estimator does that by its own parameter.
    """
    if weights is None and balanced is None:
        return {}
    prefix, final = _weighed_part(estimator)
    if balanced is not None and "class_weight" in params_of(final):
        if final.get_params()["class_weight"] not in (None, "balanced"):
            warnings.warn(
                Caution("class-weight-replaced", "--class-weight balanced replaces its own class_weight"), stacklevel=1
            )
        final.set_params(class_weight="balanced")
    elif balanced is not None:
        weights = balanced
    if weights is None:
        return {}
    flag = "--class-weight" if weights is balanced else "--weight"
    if samplers := [part for part in params_of(estimator).values() if hasattr(part, "fit_resample")]:
        raise InputError(
            f"{name} cannot weigh its rows, because its {type(samplers[0]).__name__} resamples them. "
            f"Leave out {flag}, or that step."
        )
    if not _takes_weights(final):
        raise InputError(f"{name} cannot weigh its rows. Leave out {flag}, or use another model.")
    return {_routed(estimator, name) or f"{prefix}sample_weight": weights}


def _weighed_part(estimator: Any) -> tuple[str, Any]:
    """The estimator inside any pipelines and searches, which hand their arguments on, and the prefix of those."""
    prefix, final = steps_of(estimator)[-1]
    params = params_of(final)
    if is_search(final):
        inner = final.estimator
    elif not (params.get("regressor") is not None and "inverse_func" in params):  # TransformedTargetRegressor
        return prefix, final
    else:
        inner = final.regressor
    more, part = _weighed_part(inner)
    return prefix + more, part


def _takes_weights(estimator: Any) -> bool:
    """A `**kwargs` may be ignored, unless it is scikit-learn's. An ensemble's members must all take weights."""
    from sklearn.utils.validation import has_fit_parameter

    is_stock = type(estimator).__module__.startswith("sklearn.")
    members = getattr(estimator, "estimators", None) or [("", getattr(estimator, "estimator", None))]
    members = [member for _, member in members if hasattr(member, "fit")] if is_stock else []
    named = has_fit_parameter(estimator, "sample_weight")
    resamples = named and hasattr(estimator, "n_estimators")  # bagging and AdaBoost
    return resamples or ((named or bool(members)) and all(has_fit_parameter(each, "sample_weight") for each in members))


def _routed(estimator: Any, name: str) -> str | None:
    """Under metadata routing, a pipeline or a search takes the weights without a prefix, if a part asks for them."""
    import sklearn
    from sklearn.utils.metadata_routing import MetadataRouter, get_routing_for_object

    if not sklearn.get_config()["enable_metadata_routing"]:
        return None
    routing = get_routing_for_object(estimator)
    if isinstance(routing, MetadataRouter) and not routing.consumes("fit", ["sample_weight"]):
        raise InputError(f"No part of {name} asks for the weights. Call `set_fit_request(sample_weight=True)` on it.")
    return "sample_weight"


@contextmanager
def passing_groups(estimator: Any, groups: np.ndarray | None) -> Iterator[dict[str, np.ndarray]]:
    """Yields the arguments of `fit` that take the rows' groups to a splitter inside the estimator, if it has one."""
    if groups is None:
        yield {}
        return
    import sklearn
    from sklearn.utils.metadata_routing import get_routing_for_object

    direct = [prefix for prefix, step in steps_of(estimator) if _hands_groups_on(step)]
    splitters = [value for value in params_of(estimator).values() if _wants_groups(value)]
    if direct and len(direct) >= len(splitters) and not sklearn.get_config()["enable_metadata_routing"]:
        yield {f"{prefix}groups": groups for prefix in direct}
        return
    routed = set()
    with sklearn.config_context(enable_metadata_routing=True), suppress(NotImplementedError):
        routed = get_routing_for_object(estimator).consumes("fit", ["groups"])
    if not routed:
        yield {f"{prefix}groups": groups for prefix in direct}
        return
    with sklearn.config_context(enable_metadata_routing=True):
        yield dict.fromkeys(routed, groups)


def _hands_groups_on(step: Any) -> bool:
    """Searches and RFECV do so without metadata routing."""
    passes = hasattr(step, "refit") or hasattr(step, "min_features_to_select")
    return passes and _wants_groups(getattr(step, "cv", None))


def _wants_groups(splitter: Any) -> bool:
    """Only scikit-learn's splitters say whether they do."""
    if not hasattr(splitter, "split") or isinstance(splitter, str | bytes | type):
        return False
    is_stock = type(splitter).__module__.startswith("sklearn.")
    return not is_stock or bool(splitter.get_metadata_routing().consumes("split", ["groups"]))
