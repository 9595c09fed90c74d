"""Fitted stages as bytes and arrays for a store, never as pickles."""

import re
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.models import usercode
from pipeline.models.chain import Stage
from pipeline.results import Kept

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

    index, data = len(kept.stages), skops.io.dumps(estimator)
    foreign = [] if stage.source == "builtin" else foreign_types(skops.io.get_untrusted_types(data=data))
    if lost := [name for name in foreign if "<" in name or name.startswith("__main__.")]:
        raise InputError(
            f"it holds {lost[0]}, which another process could not find. Define that by name at the top level of a "
            "file, and give the model as file.py:function."
        )
    kept.estimators[f"{index}.skops"] = data
    kept.stages.append({"kind": "estimator", "needs_code": bool(foreign)})
    if class_codes is not None:
        kept.arrays[f"{index}/classes"] = class_codes


def keep_network(kept: Kept, stage: Stage, trained: Any, seed: int, x: np.ndarray) -> None:
    from pipeline.training import saving

    index, probe = len(kept.stages), saving.probe_rows(x.shape[1:], x.dtype.name)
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
