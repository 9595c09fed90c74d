"""Predict with the files beside this script: `python predict.py INPUT.csv OUTPUT.csv`, or import `predict`.

It needs NumPy and pandas, and Keras or skops and scikit-learn for the stages that use them. It reads plain
comma-separated text with decimal points. It loads the exported models and any code beside them: trust their source.
"""

import importlib.util
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

HERE = Path(__file__).parent
DAYS_IN = {"year": 365.2425, "week": 7.0, "day": 1.0}
MISSING = {"", "?", "-", "na", "n/a", "nan", "null", "none", "#n/a"}


def labels(column: pd.Series) -> pd.Series:
    """Values as training named them: 1.0 is "1", and TRUE is "True"."""
    text = column.astype(object).where(column.notna(), "").map(lambda value: str(value).strip())
    text = text.map(lambda value: re.sub(r"^(-?\d+)\.0+$", r"\1", value))
    return text.map(lambda value: value.capitalize() if value.lower() in ("true", "false") else value)


def numbers(column: pd.Series, feature: dict[str, Any]) -> np.ndarray:
    """A number, or the numbers that a date expands to: (rows, parts), with NaN for a gap."""
    text = labels(column)
    text = text.where(~text.str.lower().isin(MISSING))
    if feature["kind"] == "number":
        values = pd.to_numeric(text.replace({"True": "1", "False": "0"})).to_numpy(float)
        return np.where(np.isfinite(values), values, np.nan)[:, None]
    dates = pd.to_datetime(text, format=feature["date_format"] or "ISO8601", utc=True)
    days = ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)
    parts = []
    for cycle, _, wave in (part.partition("_") for part in feature["parts"]):
        parts.append(getattr(np, wave)(2 * np.pi * (days % DAYS_IN[cycle]) / DAYS_IN[cycle]).round(9) if wave else days)
    return np.column_stack(parts)


def preprocess(frame: pd.DataFrame, model: dict[str, Any]) -> Any:
    """Imputed and standardised numbers, then indicators of their gaps, then one-hot categories."""
    if model["raw"]:
        return frame[[name for name, _ in model["raw"]["columns"]]] if "columns" in model["raw"] else np.asarray(frame)
    values, gaps, one_hot = [np.empty((len(frame), 0))], [], []
    for feature in model["features"]:
        if feature["kind"] == "category":
            text = labels(frame[feature["name"]])
            text = text.where(text.isin(feature["categories"]) | ~text.str.lower().isin(MISSING), "")
            one_hot += [text == category for category in feature["categories"]]
        else:
            values.append(numbers(frame[feature["name"]], feature))
            gaps += [np.isnan(values[-1][:, 0])] * feature["gaps"]
    learned, x = model["statistics"], np.hstack(values)
    x = (np.column_stack([np.where(np.isnan(x), learned["median"], x), *gaps]) - learned["mean"]) / learned["scale"]
    return np.column_stack([x, *one_hot]) * learned["seen"]


def load(folder: Path, stage: dict[str, Any]) -> Any:
    names = {}
    if code := stage.get("code"):
        sys.path.insert(0, str((folder / code["file"]).parent))
        spec: Any = importlib.util.spec_from_file_location(code["module"], folder / code["file"])
        module = sys.modules[code["module"]] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        names = vars(module)
    path = folder / stage["file"]
    if path.suffix == ".keras":
        return importlib.import_module("keras").saving.load_model(path, names, compile=False, safe_mode=not code)
    skops = importlib.import_module("skops.io")
    return skops.load(path, trusted=skops.get_untrusted_types(file=path))


def network_output(network: Any, x: Any) -> np.ndarray:
    output = network.predict(np.asarray(x), verbose=0)
    heads = [output[key] for key in sorted(output)] if isinstance(output, dict) else output
    return np.hstack([head.reshape(len(x), -1) for head in (heads if isinstance(heads, list | tuple) else [heads])])


def predict_group(folder: Path, frame: pd.DataFrame) -> pd.DataFrame:
    model = json.loads((folder / "model.json").read_text())
    x, classes, last = preprocess(frame, model), np.array(model["classes"]), model["stages"][-1]
    for stage in model["stages"][:-1]:
        x = (
            network_output(load(folder, stage), x).astype(float)
            if "output" in stage
            else load(folder, stage).transform(x)
        )
    final = load(folder, last)
    output = network_output(final, x) if "output" in last else final.predict(x)
    if target := model["target"]:
        values = output.reshape(len(frame), -1) * target["scale"] + target["mean"]
        names = [f"predicted_{name}" for name in model["targets"]] if values.shape[1] > 1 else ["predicted"]
        return pd.DataFrame(np.expm1(values) if target["log"] else values, frame.index, names)
    if "output" not in last:
        known, chances = classes[last["classes"]], final.predict_proba(x) if hasattr(final, "predict_proba") else None
        predicted = known[[list(final.classes_).index(label) for label in output]]
    else:
        if output.shape[1] == 1:
            output = np.hstack([1 - output if last["output"] == "probabilities" else 0 * output, output])
        weights = np.exp(output - output.max(axis=1, keepdims=True)) if last["output"] == "logits" else output
        known, predicted = classes, classes[output.argmax(axis=1)]
        chances = None if last["output"] == "scores" else weights / weights.sum(axis=1, keepdims=True)
    answer = pd.DataFrame(chances, frame.index, known, float)
    answer = answer.reindex(columns=classes, fill_value=0.0).add_prefix("proba_")
    return pd.concat([pd.Series(predicted, frame.index, name="predicted"), answer], axis=1)


def predict(frame: pd.DataFrame) -> pd.DataFrame:
    """`predicted` and `proba_<class>` for each row, in order."""
    index, rows = json.loads((HERE / "index.json").read_text()), frame.reset_index(drop=True)
    groups = rows.groupby(labels(rows[index["by"]])) if index["by"] else [("", rows)]
    answers = [predict_group(HERE / index["folders"][name], members) for name, members in groups]
    return pd.concat(answers).sort_index().set_axis(frame.index)


if __name__ == "__main__":
    table = pd.read_csv(sys.argv[1], dtype=str, keep_default_na=False)
    pd.concat([table, predict(table)], axis=1).to_csv(sys.argv[2], index=False)
