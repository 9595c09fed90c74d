"""Predict with the files beside this script: `python predict.py INPUT OUTPUT.csv`, or import `predict`.

INPUT is CSV, Parquet or Excel. The script needs NumPy and pandas, and the libraries of the stages: Keras, PyTorch,
XGBoost, or skops and scikit-learn. It loads the exported models and any code beside them: trust their source.
"""

import importlib.util
import inspect
import json
import math
import random
import re
import runpy
import sys
import unicodedata
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
INDEX = json.loads((HERE / "index.json").read_text())
DAYS_IN = {"year": 365.2425, "week": 7.0, "day": 1.0}
TRUTHS = {"false": 0.0, "true": 1.0}
DECIMAL = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?"
Spec = dict[str, Any]


def label(value: Any) -> str:
    """A cell as training named it: 1.0 is "1", and TRUE is "True"."""
    text = "" if pd.isna(value) else unicodedata.normalize("NFC", str(value).strip())
    text = re.sub(r"^(-?\d+)\.0+$", r"\1", text if isinstance(value, str) else text.removesuffix(" 00:00:00"))
    return text.capitalize() if text.lower() in TRUTHS else text


def loosely(name: str) -> str | float:
    """What two spellings of one label have in common, such as 02134 and 2134."""
    if len(name) < 16 and re.fullmatch(DECIMAL, name):
        return float(name)
    name = re.sub(r"(?<=:\d\d)\.0+$", "", name)
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).removesuffix(".")


def spelled(name: Any, names: Any) -> Any:
    """The one of `names` that differs from `name` in case and spacing at most."""
    similar = [each for each in names if loosely(str(each).replace("_", " ")) == loosely(str(name).replace("_", " "))]
    return similar[0] if name not in names and len(similar) == 1 else name


def cells(frame: pd.DataFrame, name: Any, missing: Sequence[str]) -> pd.Series:
    """A column as Python objects, with None for each --missing code."""
    column = frame[spelled(name, frame)]
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    single = str(column.dtype).lower() == "float32"  # its 0.1 is not Python's
    values = pd.Series([float(str(each)) if single and pd.notna(each) else each for each in column.array], dtype=object)
    codes = {code.strip().lower() for code in missing} | set(code_numbers(missing))

    def is_code(value: Any) -> bool:
        grouped = isinstance(value, str) and re.fullmatch(r"\s*[+-]?[1-9]\d{0,2}[.,]\d{3}\s*", value)
        text = str(value).strip() if grouped else label(value)
        return text.lower() in codes or (not grouped and loosely(text.replace(",", ".")) in codes)

    return values.mask([is_code(value) for value in values], None) if missing else values


def code_numbers(missing: Sequence[str]) -> list[float]:
    texts = [code if re.search(r",\d{3}$", code) else code.replace(",", ".") for code in missing]
    return [float(text) for text in texts if re.fullmatch(DECIMAL, text.strip())]


def labels(column: pd.Series, known: Sequence[str]) -> list[str]:
    """Each cell as the `known` label that it stands for, if any; as "" if it is missing."""
    counts, exact = Counter(map(loosely, known)), set(known)
    loose = {loosely(name): name for name in known if counts[loosely(name)] == 1}
    for truth, digit in TRUTHS.items():
        if (name := loose.get(truth, loose.get(digit))) is not None:
            loose.setdefault(truth, name)
            loose.setdefault(digit, name)
    gaps = set(INDEX["missing_labels"])
    names = map(label, column)
    return [name if name in exact else "" if name.lower() in gaps else loose.get(loosely(name), name) for name in names]


def number(value: Any, feature: Spec) -> float:
    if not isinstance(value, str):
        return np.nan if pd.isna(value) else float(value)
    text, mark = value.strip(), feature.get("decimal", ".")
    if text.lower() in INDEX["missing_values"] or text.lower() in TRUTHS:
        return TRUTHS.get(text.lower(), np.nan)
    signs = set(text) & set("$€£¥₹%") - {feature.get("unit")}
    for pattern, replacement in INDEX["respellings"]:
        text = re.sub(pattern, replacement, text)
    gap = "[, '_]" if mark == "." else "[. '_]"
    if feature.get("thousands") and re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({gap}\d\d\d?)*{gap}\d{{3}}(\{mark}\d*)?", text):
        text = re.sub(gap, "", text)
    if signs or re.search(gap, text):
        raise ValueError(f"{feature['name']!r} has {value!r}, which is not a number as training's table wrote them")
    return float(text.replace(",", "."))


def numbers(column: pd.Series, feature: Spec, missing: Sequence[str]) -> np.ndarray:
    values = np.array([number(value, feature) for value in column], float)
    return np.where(np.isfinite(values) & ~np.isin(values, code_numbers(missing)), values, np.nan)


def dates(column: pd.Series, form: str | None) -> pd.Series:
    """In UTC. ISO 8601 is understood beside the form that training saw."""
    text = pd.Series([label(value) for value in column], dtype=object)
    text = text.mask(text.str.lower().isin(INDEX["missing_values"]))
    found = pd.to_datetime(text, format=form or "ISO8601", utc=True, errors="coerce").dt.as_unit("us")
    return found.fillna(pd.to_datetime(text.where(found.isna()), format="ISO8601", utc=True).dt.as_unit("us"))


def date_parts(column: pd.Series, feature: Spec) -> np.ndarray:
    """(rows, parts): the days since 1970, and the place in the year, the week and the day."""
    instants = dates(column, feature["date_format"]).dt.tz_localize(None).to_numpy()
    days = (instants - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    parts = []
    for cycle, _, wave in (part.partition("_") for part in feature["parts"]):
        parts.append(getattr(np, wave)(2 * np.pi * (days % DAYS_IN[cycle]) / DAYS_IN[cycle]).round(9) if wave else days)
    return np.column_stack(parts)


def as_trained(column: pd.Series, name: Any, dtype: str, about: Spec) -> pd.Series:
    """A column in the type that it had, for a model that took its data frame as it was."""
    holds = about.get("holds", "text" if dtype in ("object", "str") else "number")
    known = about.get("labels")
    if dtype == "category" and not about:  # an old store does not say what its categories were
        column = column.mask(column == "")
        is_numeric = column.dropna().astype(str).str.fullmatch(DECIMAL).all()
        return (pd.to_numeric(column) if is_numeric else column).astype("category")
    if holds in ("date", "day"):
        own = about.get("dtype", dtype)
        values = dates(column, None)
        values = values.dt.date if holds == "day" else values if "," in own else values.dt.tz_localize(None)
    elif holds in ("number", "boolean"):
        values = pd.Series(numbers(column, {"name": name}, ()))
        if values.abs().max() > 2**53 and "int" in about.get("dtype", dtype).lower():  # a float drops digits
            values = pd.Series(
                pd.array([None if gap else int(each) for each, gap in zip(column, values.isna(), strict=True)])
            )
        values = values.map({0.0: False, 1.0: True}) if holds == "boolean" else values
    elif holds == "mixed":
        own = {str(each): each for each in known or ()}
        values = pd.Series([own.get(each, each or np.nan) for each in labels(column, list(own))], dtype=object)
    elif holds == "text":
        matched = (
            labels(column, known) if known else [value if isinstance(value, str) else label(value) for value in column]
        )
        exact = set(known or ())
        texts = [value if value in exact else match or np.nan for value, match in zip(column, matched, strict=True)]
        values = pd.Series(texts, dtype=object)
    elif dtype in ("object", "category") and pd.api.types.infer_dtype(column) == "string":
        raise ValueError(f"{name!r} held objects in training, such as intervals or times of day, and now holds text")
    else:
        values = column
    if dtype == "category" and known and holds != "other":
        own = {"holds": holds, "labels": known if holds == "mixed" else None}
        order = as_trained(pd.Series(known, dtype=object), name, about["dtype"], own)
        order = pd.Index(pd.concat([order, values.dropna().astype(order.dtype)]).unique(), order.dtype)
        return values.astype(pd.CategoricalDtype(order, about["ordered"]))
    if dtype == "object":
        return values.astype(object).where(values.notna(), None if about.get("none") else np.nan)
    whole = dtype.startswith(("int", "uint", "bool")) and dtype != "boolean"
    return values.astype(float) if whole and (values.astype(float) % 1 != 0).any() else values.astype(dtype)


def preprocess(frame: pd.DataFrame, model: Spec) -> Any:
    """Imputed and standardised numbers, then indicators of their gaps, then categories: one-hot, or as codes."""
    raw, missing = model["raw"], model["missing"]
    if raw and "shape" in raw:
        if any(math.prod(shape) > 1 for _, shape, *_ in model["inputs"]):
            parts = [np.stack(frame[name]).reshape(len(frame), -1) for name, *_ in model["inputs"]]
            return np.hstack(parts, dtype=float)
        columns = [name for name, *_ in model["inputs"]] or frame
        return np.column_stack([numbers(cells(frame, name, missing), {"name": name}, missing) for name in columns])
    if raw:
        described = zip(raw["columns"], raw.get("values") or [{}] * len(raw["columns"]), strict=True)
        return pd.DataFrame(
            {n: as_trained(cells(frame, n, missing), n, dtype, about) for (n, dtype), about in described}
        )
    values, gaps, categories = [np.empty((len(frame), 0))], [], []
    known = iter(model["statistics"]["known"])
    for feature in model["features"]:
        column = cells(frame, feature["name"], missing)
        if feature["kind"] == "category":
            names = np.array(labels(column, feature["categories"]), object)
            if feature["input"]:
                trained = [category for category in feature["categories"] if next(known)]
                categories.append(pd.Index(trained, object).get_indexer(names) + 1)
            else:
                categories += [names == category for category in feature["categories"]]
        else:
            is_date = feature["kind"] == "date"
            values.append(date_parts(column, feature) if is_date else numbers(column, feature, missing)[:, None])
            gaps += [np.isnan(values[-1][:, 0])] * feature["gaps"]
    learned, x = model["statistics"], np.hstack(values)
    x = (np.column_stack([np.where(np.isnan(x), learned["median"], x), *gaps]) - learned["mean"]) / learned["scale"]
    return np.where(learned["seen"], np.column_stack([x, *categories]), 0.0)[:, model["input_order"]]


def load(folder: Path, stage: Spec, inputs: Sequence[Any]) -> Any:
    """An estimator or, for a stage with an `output`, a function of its rows."""
    names = {}
    for name, module in list(sys.modules.items()):  # another stage's code may have modules of the same names
        if Path(getattr(module, "__dict__", {}).get("__file__") or "").is_relative_to(HERE) and name != __name__:
            del sys.modules[name]
    if code := stage.get("code"):
        sys.path.insert(0, str((folder / code["file"]).parent))
        spec: Any = importlib.util.spec_from_file_location(code["module"], folder / code["file"])
        module = sys.modules[code["module"]] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        names = vars(module)
    path = folder / stage["file"]
    if "loader" in stage:
        loader = runpy.run_path(str(folder / stage["loader"]))["load"]
        return loader(path, stage, lambda: built(names[stage["name"]], **stage["rebuild"]))
    if path.suffix == ".keras":
        if "rebuild" in stage:
            network = rebuilt(names[stage["name"]], path, stage["rebuild"], inputs)
        else:
            network = importlib.import_module("keras").saving.load_model(path, names, compile=False, safe_mode=not code)
        return lambda x: network_output(network, x, inputs)
    skops = importlib.import_module("skops.io")
    return skops.load(path, trusted=skops.get_untrusted_types(file=path))


class Categories(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return dict(self)[spelled(name, self)]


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
    with importlib.import_module("sklearn").config_context(**stage["sklearn"]):
        output = getattr(estimator, method)(x)
    return output.toarray() if hasattr(output, "toarray") else np.asarray(output)


def by_name(network: Any, x: np.ndarray, inputs: Sequence[Any]) -> Any:
    """Rows cut into a network's Inputs, in the structure in which it declared them."""
    pieces = np.split(x, np.cumsum([math.prod(shape) for _, shape, *_ in inputs])[:-1], axis=1)
    parts = {
        name: piece.reshape(len(x), *shape).astype(dtype)
        for (name, shape, dtype, _), piece in zip(inputs, pieces, strict=True)
    }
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


def member_output(folder: Path, model: Spec, stages: Sequence[Spec], x: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Values in the target's own units or, for classes, their places and any probabilities."""
    inputs, last, rows = model["inputs"], stages[-1], len(x)  # only the first stage takes inputs by name
    for stage in stages[:-1]:
        loaded, inputs = load(folder, stage, inputs), ()
        x = loaded(x).astype(float) if "output" in stage else call(loaded, "transform", x, stage)
    final = load(folder, last, inputs)
    output = final(x) if "output" in last else call(final, "predict", x, last)
    if target := model["target"]:
        values = output.reshape(rows, -1).astype(float) * target["scale"] + target["mean"]
        return np.expm1(values) if target["log"] else values, None
    if "output" not in last:
        places = np.array(last["classes"])[[list(final.classes_).index(each) for each in output.ravel()]]
        if not hasattr(final, "predict_proba"):
            return places, None
        chances = np.zeros((rows, len(model["classes"])))
        chances[:, last["classes"]] = call(final, "predict_proba", x, last)
        return places, chances
    output = output.clip(0, 1) if last["output"] == "probabilities" else output
    if output.shape[1] == 1:
        output = np.hstack([1 - output if last["output"] == "probabilities" else 0 * output, output])
    weights = np.exp(output - output.max(axis=1, keepdims=True)) if last["output"] == "logits" else output
    return output.argmax(axis=1), None if last["output"] == "scores" else weights / weights.sum(axis=1, keepdims=True)


def value_columns(model: Spec, values: np.ndarray) -> dict[str, np.ndarray]:
    """An interval is symmetric on the scale that the model trained on."""
    columns, log = {}, model["target"]["log"]
    for place, target in enumerate(model["targets"]):
        name = f"predicted_{target}" if len(model["targets"]) > 1 else "predicted"
        columns[name] = values[:, place]
        if "interval" in model:
            centre = np.log1p(columns[name]) if log else columns[name]
            radius = np.array(model["interval"]["radius"], float)[place]
            for end, bound in {"low": centre - radius, "high": centre + radius}.items():
                columns[f"{name}_{end}"] = np.expm1(bound) if log else bound
    return columns


def predict_group(folder: Path, frame: pd.DataFrame) -> pd.DataFrame:
    """The mean of the model's members. Those without probabilities vote."""
    model = json.loads((folder / "model.json").read_text())
    x, classes, length = preprocess(frame, model), np.array(model["classes"]), len(model["stages"]) // model["members"]
    members = [model["stages"][start : start + length] for start in range(0, len(model["stages"]), length)]
    values, chances = zip(*(member_output(folder, model, stages, x.copy()) for stages in members), strict=True)
    if model["target"]:
        return pd.DataFrame(value_columns(model, np.mean(values, axis=0)), frame.index)
    mean = None if any(each is None for each in chances) else np.mean(chances, axis=0)
    votes = np.sum([places[:, None] == np.arange(len(classes)) for places in values], axis=0)
    predicted = classes[(votes if mean is None or len(members) == 1 else mean).argmax(axis=1)]
    answer = pd.DataFrame(mean, frame.index, classes, float).add_prefix("proba_")
    return pd.concat([pd.Series(predicted, frame.index, name="predicted"), answer], axis=1)


def group_names(frame: pd.DataFrame) -> list[str]:
    """Each row's --by value. That of several columns is theirs joined by `/`."""
    if not isinstance(INDEX["by"], list):
        return list(map(label, cells(frame, INDEX["by"], ()))) if INDEX["by"] else [""] * len(frame)
    rows = zip(*(map(label, cells(frame, name, ())) for name in INDEX["by"]), strict=True)
    return ["/".join(re.sub(r"([\\/])", r"\\\1", value) for value in row) for row in rows]


def predict(frame: pd.DataFrame | Mapping[str, Any]) -> pd.DataFrame:
    """`predicted` for each row, in order, with `proba_<class>` or any `predicted_low` and `predicted_high`."""
    if isinstance(frame, Mapping):  # an array for each Input
        arrays = {name: np.reshape(each, (len(each), -1)) for name, each in frame.items()}
        frame = pd.DataFrame({name: list(each) if each.shape[1] > 1 else each[:, 0] for name, each in arrays.items()})
    rows = frame.reset_index(drop=True)
    groups = rows.groupby(np.array(group_names(rows), object))
    answers = [predict_group(HERE / INDEX["folders"][name], members) for name, members in groups]
    return pd.concat(answers).sort_index().set_axis(frame.index)


def read(path: Path) -> pd.DataFrame:
    """Text stays text, so that it is read as training read it."""
    if path.is_dir():
        parquet = importlib.import_module("pyarrow.parquet")
        files = sorted(
            parquet.ParquetDataset(path).files, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(20), file)
        )
        return parquet.read_table(files).to_pandas()
    if path.suffix.lower() == ".parquet":
        return pd.read_parquet(path)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        sheets = importlib.import_module("openpyxl").load_workbook(path, data_only=True).worksheets
        sheet = next((each for each in sheets if each.sheet_state == "visible"), sheets[0])
        rows = [row for row in sheet.iter_rows() if any(cell.value is not None for cell in row)]
        names = [cell.value if INDEX["header"] else f"column{place + 1}" for place, cell in enumerate(rows[0])]
        body = [list(map(shown, row, names)) for row in rows[INDEX["header"] :]]
        return pd.DataFrame(body, columns=names, dtype=object)
    text = {"dtype": str, "keep_default_na": False, "encoding": INDEX["encoding"]}
    separator = INDEX["separator"] or max(",;\t|", key=lambda mark: pd.read_csv(path, sep=mark, nrows=0, **text).shape)
    table = pd.read_csv(path, sep=separator, header=0 if INDEX["header"] else None, index_col=False, **text)
    return table if INDEX["header"] else table.rename(columns=lambda place: f"column{place + 1}")


def shown(cell: Any, name: str) -> Any:
    """A cell as the sheet shows it, if that is 02134 or 27%. But 27% is 0.27 where training saw fractions."""
    if type(cell.value) is int and re.fullmatch("00+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    is_percentage = type(cell.value) in (int, float) and "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
    if is_percentage and " ".join(str(name).replace("_", " ").split()).casefold() not in INDEX["fractions"]:
        return f"{Decimal(str(cell.value)).scaleb(2):f}%"
    return cell.value


def inert(value: Any) -> Any:
    """With the apostrophe that keeps a spreadsheet from running text as a formula."""
    runs = isinstance(value, str) and re.match(INDEX["formula"], value)
    return f"'{value}" if runs and not re.fullmatch(INDEX["signed_number"], value) else value


def may_replace(out: Path, source: Path) -> bool:
    """Only an earlier prediction, and never the input."""
    if not out.is_file() or not out.stat().st_size:
        return True
    with out.open("rb") as file:
        ends_as_ours = re.search(rb',"?(predicted|proba)(_[^,]*|_[^"]*")?\r?\n$', file.readline())
    return bool(ends_as_ours) and not out.samefile(source)


if __name__ == "__main__":
    if not may_replace(Path(sys.argv[2]), source := Path(sys.argv[1])):
        sys.exit(f"{sys.argv[2]} is the input, or is not an earlier prediction. Name another file, or remove it.")
    table = read(source)
    kept = table.map(inert) if source.suffix.lower() in (".parquet", ".xlsx", ".xlsm", "") else table
    pd.concat([kept, predict(table).map(inert)], axis=1).rename(columns=inert).to_csv(sys.argv[2], index=False)
