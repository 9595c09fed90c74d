"""Flags, a flow file or keywords in; one validated settings object, or one message about every mistake, out."""

import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from pipeline.base.messages import flag, nearest
from pipeline.base.redaction import may_hold_a_secret, redacted
from pipeline.errors import InputError, no_such_file
from pipeline.spec.settings import Cv, Predict, Retrain, Settings
from pipeline.spec.values import is_url, listed, names_code

S = TypeVar("S", bound=Settings)

_FLOW_KEYS = {name for kind in (Cv, Retrain, Predict) for name in kind.model_fields}
_PATH_KEYS = ("data", "out", "store", "splits_file")
_WAYS_TO_SPLIT = ({"splits", "test_size"}, {"folds", "repeats"}, {"splits_file"})
# For scikit-learn's names.
_IN_OUR_WORDS = {"scoring": "metric", "n_jobs": "cpu_workers", "random_state": "seed", "sample_weight": "weight"}
_IN_OUR_WORDS |= {"validation_split": "validation_size"}
_IN_THE_FUNCTION = "Leave out the keyword, and compile the model in your function, which can also return callbacks."
_NOT_NEEDED = dict.fromkeys(("loss", "optimizer", "callbacks"), _IN_THE_FUNCTION)
_NOT_NEEDED["verbose"] = "Remove it: a fit prints nothing."


def instead_of(name: str, known: Iterable[str]) -> str:
    """Advice on a keyword that we lack, and that scikit-learn or SciKeras may have."""
    return _NOT_NEEDED.get(name) or nearest(_IN_OUR_WORDS.get(name, name), known)


def validate(kind: type[S], values: Mapping[str, Any]) -> S:
    try:
        return kind(**values)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(kind, problem) for problem in error.errors())
        raise InputError("\n".join(problems)) from None


def _explain(kind: type[Settings], problem: Any) -> str:
    text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not problem["loc"]:
        return f"{text[0].upper()}{text[1:]}."
    name = str(problem["loc"][0])
    if problem["type"] == "extra_forbidden":
        return f"There is no setting {name!r}. {instead_of(name, kind.model_fields)}"
    if problem["type"] == "missing":
        return f"{flag(name)} is required. {kind.model_fields[name].description}"
    if is_url(given := str(problem["input"])) and may_hold_a_secret(given):
        return f"{flag(name)} {text}."
    return f"{flag(name)} {redacted(text)} (it is {redacted(repr(problem['input'])):.100})."


def from_command_line(
    kind: type[Settings], flags: Mapping[str, Any], notify: Callable[[str], None]
) -> tuple[dict[str, Any], Path]:
    """The settings' values, and the folder that their models' paths are relative to. Flags override a flow file."""
    source = Path(flags.get("data", ""))
    if source.suffix.lower() != ".toml" or is_url(flags["data"]):
        return dict(flags), Path()
    values = read_flow_file(source)
    if "data" not in values:
        raise InputError(f'{source} names no table. Add a line such as data = "table.csv".')
    if unused := [key for key in values if key not in kind.model_fields]:
        notify(f"{source.name}: not used by this command: {', '.join(unused)}.")
    if chosen := [way for way in _WAYS_TO_SPLIT if way & set(flags)]:
        unused += [key for way in _WAYS_TO_SPLIT if way not in chosen for key in way]
    merged = {key: value for key, value in values.items() if key not in unused}
    for key, value in flags.items():
        if key in ("set", "grid", "tune") and key in merged:
            merged[key] = [*listed(merged[key]), *value]
        elif key != "data":
            merged[key] = value
    return merged, Path("" if "model" in flags else os.path.expanduser(source.parent))


def read_flow_file(path: Path) -> dict[str, Any]:
    """Its keys as the settings spell them, and its paths relative to the file."""
    path = Path(os.path.expanduser(path))
    if not os.path.isfile(path):
        raise no_such_file(path)
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path} is not UTF-8 TOML: {error}. Text needs quotes, and a Windows path single quotes."
        ) from None
    values: dict[str, Any] = {}
    for key, value in written.items():
        name = key.lower().replace("-", "_")
        if name.removeprefix("no_") in _FLOW_KEYS and name.startswith("no_") and isinstance(value, bool):
            name, value = name.removeprefix("no_"), not value
        if name not in _FLOW_KEYS:
            raise InputError(f"{path} has an unknown key {key!r}. {nearest(name, sorted(_FLOW_KEYS))}")
        if name in values:
            raise InputError(f"{path} sets {name!r} twice. Remove one.")
        is_path = name in _PATH_KEYS and isinstance(value, str) and not is_url(value)
        values[name] = path.parent / os.path.expanduser(value) if is_path else value
        if name == "metric" and names_code(value):
            values[name] = str(path.parent / os.path.expanduser(value))
    return values
