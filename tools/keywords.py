"""Write pipeline/api/keywords.py from the settings. Run `python -m tools.keywords` after changing one."""

import json
import textwrap
from pathlib import Path
from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pipeline.api.parameters import SETTINGS
from pipeline.api.signatures import keyword_default, keyword_help
from pipeline.spec.settings import Cv, Fitting, Joining, Placement, Retrain

TARGET = Path(__file__).parents[1] / "pipeline/api/keywords.py"
HEADER = '''"""The API's keywords, for editors and type checkers. Written by `python -m tools.keywords`."""

from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any, Literal, TypedDict
'''
# Where a validator takes more than its field holds.
ACCEPTED = {
    "missing": "str | float | Iterable[str | float] | None",
    "positive": "str | int | None",
    "quantiles": "str | float | Iterable[float] | None",
    "scale": "bool | None",
    **dict.fromkeys(("splits", "epochs", "batch_size"), "int | None"),
    "gpus": "str | int | list[int] | tuple[int, ...]",
    "gpu_memory": "str | int | None",
    "dashboard": "str | int",
    "model": "str | Iterable[str]",
    "tune": "str | Mapping[str, Any] | Iterable[str] | None",
    **dict.fromkeys(("group", "time", "weight", "sheet"), "str | int | None"),
}
# Arguments of their own, or for the command alone.
NOT_KEYWORDS = {"data", "model", "metric", "weight", "store", "cron"}


def spelled(annotation):
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return spelled(parts[0])
    if origin in (Union, UnionType):
        return " | ".join(map(spelled, parts))
    if origin is Literal:
        return f"Literal[{', '.join(map(json.dumps, parts))}]"
    wider = {
        tuple: "str | int | Iterable[str | int] | None",
        dict: "str | Mapping[str, Any] | Iterable[str]",
        Path: "str | PathLike[str]",
        type(None): "None",
    }
    return wider.get(origin or annotation) or annotation.__name__


def entry(name, field):
    default = keyword_default(name, field)
    if isinstance(default, tuple) and default:
        default = default[0]
    is_shown = isinstance(default, int | float | str) and "Default" not in field.description
    words = keyword_help(name, field) + f" Default: {default!r}." * is_shown
    return [f"{name}: {ACCEPTED.get(name) or spelled(field.annotation)}", *textwrap.wrap(f'"""{words}"""', 116)]


def source():
    classes, known = [HEADER], {}

    def add(name, kind, names, *bases):
        inherited = {each for base in bases for each in known[base]}
        fields = [each for each in kind.model_fields.items() if each[0] in names - inherited]
        known[name] = names
        lines = [f"    {line}\n" for field in fields for line in entry(*field)]
        classes.append(f"class {name}({', '.join(bases) or 'TypedDict'}, total=False):\n{''.join(lines)}")

    placement, fitting = set(Placement.model_fields), Fitting.model_fields.keys() - NOT_KEYWORDS
    add("_OneFit", Fitting, SETTINGS - NOT_KEYWORDS - placement)
    add("EstimatorKeywords", Fitting, SETTINGS, "_OneFit")
    add("PlacementKeywords", Placement, placement)
    add("ClusterKeywords", Joining, set(Joining.model_fields), "PlacementKeywords")
    add("TrainKeywords", Fitting, fitting, "_OneFit", "PlacementKeywords")
    add("RetrainKeywords", Retrain, Retrain.model_fields.keys() - NOT_KEYWORDS, "TrainKeywords")
    add("CvKeywords", Cv, Cv.model_fields.keys() - NOT_KEYWORDS, "TrainKeywords")
    return "\n\n".join(classes)


if __name__ == "__main__":
    TARGET.write_text(source(), encoding="utf-8", newline="\n")
