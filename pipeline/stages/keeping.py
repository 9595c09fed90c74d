"""Fitted stages as bytes and arrays for a store, never as pickles."""

import re
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.errors import InputError, gist
from pipeline.models import usercode
from pipeline.models.chain import Stage
from pipeline.results import Kept
from pipeline.stages.isolation import isolated, sklearn_settings

# Not whole libraries: NumPy and scikit-learn have functions that read pickles or run text, which a file could name.
_HARMLESS = re.compile(
    r"sklearn\.(?!externals\.|utils\._testing\.)([a-z_]\w*\.)+_?[A-Z]\w*"  # its classes
    r"|sklearn\.(feature_selection|metrics)\.[\w.]+"  # and the scoring functions that they hold
    r"|numpy\.(dtype|random\.[\w.]+)|scipy\.(interpolate|sparse|spatial)\.([a-z_]\w*\.)*(_?[A-Z]\w*|\w+_(matrix|array))"
)


def foreign_types(types: list[str]) -> list[str]:
    """Those of the types in a skops file that need the user's trust."""
    return [name for name in types if not _HARMLESS.fullmatch(name)]


def keep_estimator(kept: Kept, stage: Stage, estimator: Any, class_codes: np.ndarray | None) -> None:
    import skops.io

    index = len(kept.stages)
    _list_column_names(estimator)
    try:
        data = skops.io.dumps(estimator)
    except (TypeError, skops.io.exceptions.UnsupportedTypeException) as error:
        raise InputError(
            f"it holds something that cannot be stored without a pickle ({gist(error)}). If that is a pandas Index, "
            "Series or DataFrame, keep a list, a dict or a NumPy array in its place."
        ) from None
    foreign = [] if stage.source == "builtin" else foreign_types(skops.io.get_untrusted_types(data=data))
    if lost := [name for name in foreign if "<" in name or name.startswith("__main__.")]:
        raise InputError(
            f"it holds {lost[0]}, which another process could not find. Define that by name at the top level of a "
            "file, and give the model as file.py:function."
        )
    kept.estimators[f"{index}.skops"] = data
    kept.stages.append({"kind": "estimator", "needs_code": bool(foreign), "sklearn": sklearn_settings()})
    if class_codes is not None:
        kept.arrays[f"{index}/classes"] = class_codes


def _list_column_names(estimator: Any) -> None:
    """A ColumnTransformer is often given `X.columns`. skops cannot write pandas's Index, and a list means the same."""
    if not (pandas := sys.modules.get("pandas")):
        return
    visited = set()

    def listed(value: Any) -> Any:
        if isinstance(value, pandas.Index | pandas.Series):
            return value.tolist()
        if type(value) in (list, tuple):
            return type(value)(map(listed, value))
        if type(value) is dict:
            return {key: listed(each) for key, each in value.items()}
        if hasattr(value, "get_params") and not isinstance(value, type) and id(value) not in visited:
            visited.add(id(value))
            own = type(value).__module__.startswith("sklearn.")  # another class may rely on pandas's methods
            converted = {name: listed(each) for name, each in vars(value).items()}
            vars(value).update(converted if own else {})
        return value

    listed(estimator)


def keep_network(kept: Kept, stage: Stage, trained: Any, seed: int, x: np.ndarray) -> None:
    from pipeline.training import saving

    index, probe = len(kept.stages), saving.probe_rows(x.shape[1:], x.dtype.name)
    with isolated(replace(stage, source="file")):  # for a function, the copy of its source that a store would run
        saved = saving.architecture(trained, probe, vars(usercode.load(stage.code)) if stage.code else {})
    if saved.needs_code and not stage.code:
        raise InputError(
            "it has custom layers or functions, and their source could not be copied for the store. "
            "Put them in a file, and give the model as file.py:function."
        )
    if saved.file:
        kept.networks[trained.signature] = saved.file
    kept.stages.append(
        {
            "kind": "network",
            "network": trained.signature,
            "needs_code": saved.needs_code,
            "form": trained.form,
            "seed": seed,
            "input_shape": list(x.shape[1:]),
            "input_type": x.dtype.name,
            "weights": len(trained.weights),
        }
    )
    kept.arrays |= {f"{index}/weights/{place}": np.asarray(each) for place, each in enumerate(trained.weights)}
    if saved.repeatable:
        kept.arrays[f"{index}/probe"] = np.asarray(trained.apply(probe))
