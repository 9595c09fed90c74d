"""The form in which an estimator is given the classes, so that a parameter such as class_weight={1: 20} names them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pipeline.data.labels import TRUTHS
from pipeline.errors import InputError, nearest
from pipeline.models import rapids
from pipeline.models.chain import Stage
from pipeline.models.estimators import params_of
from pipeline.stages.records import Study


def label_forms(study: Study, stage: Stage, estimator: Any, y: np.ndarray) -> list[np.ndarray]:
    """Arrays that give the label for each of our class codes, in the order in which to try them.

    The user's own labels come first. Some libraries take only 0, 1, 2, ... without a gap. They get such codes, unless
    a parameter names a class, which would then be another.
    """
    classes = study.dataset.schema.classes
    codes = np.arange(len(classes), dtype=np.int32)
    if stage.source == "builtin":
        return [codes]
    given = np.array(classes if study.dataset.labels is None else study.dataset.labels.tolist())
    named = set(_keys(params_of(estimator).values()))
    if study.settings.data and given.dtype.kind == "U" and not named & set(classes):
        given = _typed(classes)
    if rapids.is_cuml(estimator):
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


def _typed(classes: Sequence[str]) -> np.ndarray:
    """A text file's labels as `pandas.read_csv` would give them."""
    if all(re.fullmatch(r"0|-?[1-9]\d{0,17}", name) for name in classes):
        return np.array([int(name) for name in classes])
    if all(name.lower() in TRUTHS for name in classes):
        return np.array([name.lower() == "true" for name in classes])
    return np.array(classes)


def _keys(values: Any) -> Iterator[Any]:
    """The keys of every dictionary among an estimator's parameters, such as those in a search's grid."""
    for value in values:
        if isinstance(value, Mapping):
            yield from value
            yield from _keys(value.values())
        elif isinstance(value, list | tuple):
            yield from _keys(value)
