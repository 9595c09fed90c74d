"""Predict with the files beside this script: `python predict.py INPUT OUTPUT.csv`, or import `predict`.

INPUT is CSV, Parquet or Excel. The script needs NumPy, pandas and pyarrow, and the libraries of the stages: Keras,
PyTorch, XGBoost, SciPy for a GELU, or skops and scikit-learn. The package beside it is manyfit's own reader and
preprocessing. It loads the exported models and any code beside them: trust their source.
"""

import importlib.util
import inspect
import json
import math
import pickle
import random
import runpy
import sys
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

sys.path.append(str(Path(__file__).resolve().parent))

from pipeline.base.messages import Caution, Warn
from pipeline.base.spreadsheets import inert
from pipeline.data.dataset import NamedInput, Schema, are_by_position
from pipeline.data.frames import as_polars
from pipeline.data.input import Input
from pipeline.data.io.blocks import read_blocks
from pipeline.data.io.conventions import Conventions
from pipeline.data.io.parquet import is_parquet
from pipeline.data.parse.cells import FrameCells
from pipeline.data.parse.names import folded
from pipeline.data.parse.numbers import Spelling, parse_numbers
from pipeline.data.preprocessing import Statistics
from pipeline.data.target_transform import TargetTransform
from pipeline.data.traits import traits_of
from pipeline.errors import InputError
from pipeline.models import portable
from pipeline.results import Prediction
from pipeline.scoring.ensembles import stored_mean
from pipeline.scoring.intervals import Calibration
from pipeline.serving.rows import columns_of, first_unknown, from_records, groups_in, input_from, rows_from
from pipeline.serving.writer import holds_predictions, is_in_table, kept_names
from pipeline.training.dense.forward import DenseNetwork
from pipeline.training.dense.model import Architecture
from pipeline.training.forms import read_output

HERE = Path(__file__).resolve().parent
INDEX = json.loads((HERE / "index.json").read_text())

Spec = dict[str, Any]


def predict(rows: Any, warn: Warn = warnings.warn) -> pd.DataFrame:
    """`predicted` for each row, in order, with `proba_<class>` or any bounds and quantiles.

    `rows` is a data frame, a dict, a list of dicts, or whatever else the model was trained on.
    """
    first, rows = first_model(), from_records(rows)
    if not hasattr(rows, "shape"):
        rows = rows_from(rows, first["schema"], first["raw"])
    groups = groups_in(rows, first["schema"])
    if row := first_unknown(groups, {by or None for by in INDEX["folders"]}, first["schema"]):
        raise InputError(f"{row}, for which this export has no model.")
    inputs: dict[str, Input] = {}
    answers = []
    for by, members in groups.items():
        model = described(INDEX["folders"][by or ""])
        if (key := repr((model["schema"].without_ranges, model["raw"]))) not in inputs:
            inputs[key] = model_input(rows, model, warn)
        answers.append(predict_group(model, inputs[key], members, warn))
    answer = pd.concat(answers).sort_index() if answers else pd.DataFrame({"predicted": []})
    return answer.set_axis(rows.index) if isinstance(rows, pd.DataFrame) else answer


def described(folder: str) -> Spec:
    """A group's model.json."""
    model = json.loads((HERE / folder / "model.json").read_text())
    schema = Schema.from_json({field.name: model[field.name] for field in fields(Schema)})
    return model | {"schema": schema, "folder": HERE / folder}


def first_model() -> Spec:
    return described(next(iter(INDEX["folders"].values())))


def takes_an_array(model: Spec) -> bool:
    return "shape" in (model["raw"] or {}) and not model["inputs"]


def model_input(rows: Any, model: Spec, warn: Warn) -> Input:
    if takes_an_array(model) and isinstance(rows, pd.DataFrame | pa.Table):
        table = FrameCells(rows)
        rows = np.column_stack([parse_numbers(table.cells(name), Spelling(), "") for name in table.names.places])
    return input_from(rows, model["schema"], model["raw"], warn)


def predict_group(model: Spec, source: Input, rows: np.ndarray, warn: Warn) -> pd.DataFrame:
    """The mean of the model's members."""
    schema, stages = model["schema"], model["stages"]
    types = {"seen": bool, "known": bool, "mean_keys": np.int64, "as_they_are": np.int64}
    learned = {name: np.array(each, types.get(name, float)) for name, each in model["statistics"].items()}
    x = source.prepared(Statistics(**learned) if learned else None, rows)
    length = len(stages) // model["members"]
    members = [
        member_prediction(model, stages[start : start + length], x.copy()) for start in range(0, len(stages), length)
    ]
    prediction = stored_mean(members, len(schema.classes), model["blend"], votes=model["votes"])
    if "interval" in model:
        calibration = Calibration.from_arrays(dict(np.load(model["folder"] / model["interval"]["file"])))
        prediction = calibration.around(prediction, partial(traits_of, source.x, rows), warn)
    columns = columns_of(prediction, schema, schema.classes)
    if schema.classes:
        columns["predicted"] = np.array(schema.classes)[prediction.values]
    return pd.DataFrame(columns, rows)


def member_prediction(model: Spec, stages: Sequence[Spec], x: Any) -> Prediction:
    folder, inputs, last = model["folder"], model["inputs"], stages[-1]
    for stage in stages[:-1]:
        loaded, inputs = load(folder, stage, inputs), ()  # only the first stage takes inputs by name
        x = loaded(x).astype(float) if "output" in stage else call(loaded, "transform", x, stage)
    final = load(folder, last, inputs)
    output = read_output(final(x), last["output"]) if "output" in last else call(final, "predict", x, last)
    if target := model["target"]:
        return TargetTransform(**{name: np.array(each) for name, each in target.items()}).undo(Prediction(output))
    if "output" not in last:
        places = np.array([list(final.classes_).index(each) for each in output.ravel()])
        chances = call(final, "predict_proba", x, last) if hasattr(final, "predict_proba") else None
        return Prediction(places, chances).among(np.array(last["classes"]), len(model["classes"]))
    return Prediction(output.argmax(axis=1), None if last["output"] == "scores" else output)


def load(folder: Path, stage: Spec, inputs: Sequence[Any]) -> Any:
    """An estimator or, for a stage with an `output`, a function of its rows."""
    names = {}
    for name, module in list(sys.modules.items()):  # another stage's code may have modules of the same names
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
        is_ours = name == __name__ or name.partition(".")[0] == Schema.__module__.partition(".")[0]
        if file.is_relative_to(HERE) and not is_ours:
            del sys.modules[name]
    if code := stage.get("code"):
        sys.path.insert(0, str((folder / code["file"]).parent))
        spec: Any = importlib.util.spec_from_file_location(code["module"], folder / code["file"])
        module = sys.modules[code["module"]] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        names = vars(module)
    path = folder / stage["file"]
    if "dense" in stage:
        architecture = Architecture.from_json(stage["dense"])
        weights = architecture.with_kernels_transposed(list(np.load(path).values()))
        return DenseNetwork(architecture, weights, "output").apply
    if "portable" in stage:
        return portable.from_arrays(stage["portable"], dict(np.load(path)))
    if "loader" in stage:
        loader = runpy.run_path(str(folder / stage["loader"]))["load"]
        return loader(path, stage, lambda: built(names[stage["name"]], **stage["rebuild"]))
    if path.suffix == ".keras":
        if "rebuild" in stage:
            network = rebuilt(names[stage["name"]], path, stage["rebuild"], inputs)
        else:
            network = importlib.import_module("keras").saving.load_model(path, names, compile=False, safe_mode=not code)
        return lambda x: network_output(network, x, inputs)
    if path.suffix == ".pickle":
        return pickle.loads(path.read_bytes())
    skops = importlib.import_module("skops.io")
    return skops.load(path, trusted=skops.get_untrusted_types(file=path))


class Categories(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return {folded(column): count for column, count in self.items()}[folded(name)]


def built(function: Any, offered: Spec, params: Spec, seed: int) -> Any:
    """What the user's function returns, called as training called it."""
    random.seed(seed)
    np.random.seed(seed)
    if keras := sys.modules.get("keras"):
        keras.utils.set_random_seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    wanted, offered = inspect.signature(function).parameters, offered | {"input_shape": tuple(offered["input_shape"])}
    if counts := offered.pop("categories", None):
        has_own = "categories" in wanted and wanted["categories"].default not in (None, inspect.Parameter.empty)
        offered |= {} if has_own else {"categories": Categories(counts)}
    return function(**{key: offered[key] for key in wanted if key in offered} | params)


def rebuilt(function: Any, weights: Path, arguments: Spec, inputs: Sequence[Any]) -> Any:
    """A network that its .keras file cannot hold whole, such as one with a Lambda, from the function that builds it."""
    importlib.import_module("keras")
    network = made[0] if isinstance(made := built(function, **arguments), tuple | list) else made
    shape = [sum(math.prod(shape) for _, shape, *_ in inputs)] if inputs else arguments["offered"]["input_shape"]
    network_output(network, np.zeros((1, *shape)), inputs)  # this creates the weights
    with warnings.catch_warnings(action="ignore"):  # about the optimiser's state, which is not needed
        network.load_weights(weights)
    return network


def call(estimator: Any, method: str, x: Any, stage: Spec) -> np.ndarray:
    is_ours = "portable" in stage
    with nullcontext() if is_ours else importlib.import_module("sklearn").config_context(**stage["sklearn"]):
        output = getattr(estimator, method)(as_polars(x, stage["polars"]) if stage.get("polars") else x)
    return output.toarray() if hasattr(output, "toarray") else np.asarray(output)


def by_name(network: Any, x: np.ndarray, inputs: Sequence[Any]) -> Any:
    """Rows cut into a network's Inputs, in the structure in which it declared them."""
    pieces = np.split(x, np.cumsum([math.prod(shape) for _, shape, *_ in inputs])[:-1], axis=1)
    parts = {
        name: piece.reshape(len(x), *shape).astype(dtype)
        for (name, shape, dtype, _), piece in zip(inputs, pieces, strict=True)
    }
    if are_by_position([NamedInput(*each) for each in inputs]):
        return [parts[str(place)] for place in range(len(parts))]
    if not (declared := getattr(network, "inputs", None)):  # a subclassed model
        return parts
    structure = declared[0] if isinstance(network, sys.modules["keras"].Sequential) else network.input
    if isinstance(structure, dict) and len(structure) == len(declared):
        return {name: parts[name].reshape(len(x), *each.shape[1:]) for name, each in structure.items()}
    return sys.modules["keras"].tree.map_structure(
        lambda each: parts[each.name].reshape(len(x), *each.shape[1:]), structure
    )


def network_output(network: Any, x: Any, inputs: Sequence[Any]) -> np.ndarray:
    output = network.predict(by_name(network, x, inputs) if inputs else np.asarray(x), verbose=0)
    heads = [output[key] for key in sorted(output)] if isinstance(output, dict) else output
    return np.hstack([head.reshape(len(x), -1) for head in (heads if isinstance(heads, list | tuple) else [heads])])


@dataclass(frozen=True)
class Source:
    """A file, to be read as training's was."""

    data: Path
    header: bool
    encoding: str | None = INDEX["encoding"]
    separator: str | None = INDEX["separator"]
    decimal = skip_rows = sheet = None

    def given(self, *names: str) -> list[str]:
        return []


def read(path: Path, warn: Warn) -> pa.Table:
    known: Any = {
        name: each if isinstance(each, str) else frozenset(each) for name, each in INDEX["conventions"].items()
    }

    def blocks(header: bool, warn: Warn) -> pa.Table:
        return pa.concat_tables(read_blocks(Source(path, header), warn, Conventions(**known)))

    found: list[Caution] = []
    table = blocks(INDEX["header"] or path.is_dir() or is_parquet(path), found.append)
    if takes_an_array(first_model()) and any(each.code == "header-like-data" for each in found):
        return blocks(False, warn)  # an array has no names, so it is usually saved without any
    for warning in found:
        warn(warning)
    return table.select([name for name in table.column_names if not name.startswith("__index_level_")])


def as_text_only(cell: Any) -> Any:
    return inert(cell) if isinstance(cell, str) else cell


def main(source: Path, out: Path) -> None:
    def warn(message: str) -> None:
        sys.stderr.write(f"Warning: {message}\n")

    is_taken = out.is_file() and out.stat().st_size and not holds_predictions(out, versioned=False)
    if is_taken or is_in_table(out, source):
        raise InputError(f"{out} is the input, or is not an earlier prediction. Name another file, or remove it.")
    table = read(source, warn)
    added = predict(table, warn).map(as_text_only)
    kept = table.to_pandas(ignore_metadata=True).set_axis(kept_names(table.column_names, list(added), warn), axis=1)
    is_text = b"separator" in (table.schema.metadata or {})  # a spreadsheet would read those cells no differently
    pd.concat([kept if is_text else kept.map(as_text_only), added], axis=1).rename(columns=inert).to_csv(
        out, index=False
    )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: python predict.py INPUT OUTPUT.csv")
    try:
        main(*map(Path, sys.argv[1:]))
    except InputError as error:
        instead = " This script has no flags: save the file as training's was, or use `manyfit predict`."
        sys.exit(f"{error}{instead * bool(error.settings)}")
