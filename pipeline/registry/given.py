"""The settings that a version was given: as its manifest keeps them for `retrain`, and as a command."""

import json
import os
import shlex
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.base.files import cache_folder, write_bytes
from pipeline.base.hashing import digest
from pipeline.base.messages import flag
from pipeline.base.redaction import redacted
from pipeline.data.dataset import LeftOut
from pipeline.registry.candidate import Candidate
from pipeline.spec.settings import Placement, Train
from pipeline.spec.summaries import jsonable
from pipeline.spec.values import names_code
from pipeline.store.model_version import Version

Given = dict[str, Any]  # None stands for a value that JSON cannot hold, or that is a secret

OF_THE_MODEL = [name for name in Train.model_fields if name not in {"data", "store", "quiet", *Placement.model_fields}]
_OF_CODE = ("model", "set", "tune", "metric")  # the settings that say which functions are called, and with what


def given_to(candidate: Candidate) -> Given:
    settings, arguments, chain = candidate.settings, candidate.arguments, candidate.chain
    values = {name: getattr(settings, name) for name in settings.given(*OF_THE_MODEL)}
    given = {
        name: jsonable(value) if _survives(value) else None for name, value in values.items() if value not in ((), {})
    }
    is_object = any(stage.source in ("function", "object") for stage in chain.stages)
    given["model"] = None if is_object else chain.spelling
    as_objects = {"weight": arguments.weights is not None, "metric": bool(arguments.metrics)}
    return given | {name: None for name, is_given in as_objects.items() if is_given}


def given_in(version: Version) -> Given:
    """Before format 3, a manifest had every setting's value, and a model's name."""
    if "given" in version.manifest:
        return version.manifest["given"]
    stored, stages = version.manifest["settings"], version.newest_recipe.stages
    defaults = {name: jsonable(Train.model_fields[name].default) for name in OF_THE_MODEL if name in stored}
    given = {name: stored[name] for name, default in defaults.items() if stored[name] not in (None, default)}
    given = {name: None if '"<' in json.dumps(value) else value for name, value in given.items()}
    if any(stage.is_builtin("mlp") for stage in stages) and not {"auto", "epochs"} & set(given.get("tune") or ()):
        given["epochs"] = stored["epochs"]  # which it did not choose by itself then
    if all(stage.source == "builtin" for stage in stages):
        return given | {"model": "+".join(stage.name for stage in stages)}
    return given | {"model": version.manifest["model"] if names_code(version.manifest["model"]) else None}


def runs_files(given: Given) -> bool:
    return any(mark in (given.get("model") or "") for mark in (".py:", ".keras")) or names_code(given.get("metric"))


def vouch_for(store: Path, given: Given) -> None:
    """Note, outside the store, that this account has run these files for it, and from which folder."""
    if runs_files(given) and (path := _voucher(store, given)):
        with suppress(OSError):  # then `retrain` asks for --model
            write_bytes(path, os.fsencode(Path.cwd()))


def vouched_folder(store: Path, given: Given) -> Path | None:
    """Whoever can write to a store could name any function on this machine, so its word is not enough."""
    path = _voucher(store, given)
    return Path(os.fsdecode(path.read_bytes())) if path and path.is_file() else None


def train_command(candidate: Candidate) -> str:
    """The one that trains on tonight's table as `retrain` would, without the gate."""
    given, settings = given_to(candidate), candidate.settings
    if not settings.data or None in given.values():
        return "manyfit train"
    new = [name for name, role in candidate.columns.items() if role is LeftOut.NEW]
    given["drop"] = [*given.get("drop", ()), *new]
    if settings.backend != Placement.model_fields["backend"].default:
        given["backend"] = settings.backend
    return shlex.join(["manyfit", "train", str(settings.data), *as_flags(given | {"store": str(settings.store)})])


def as_flags(given: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in given.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        values = [_assignment(*each) for each in value.items()] if isinstance(value, dict) else value
        words += [
            word for each in (values if isinstance(values, list) else [values]) for word in (flag(name), str(each))
        ]
    return words


def _assignment(key: str, value: Any) -> str:
    if key == "auto":
        return key
    is_range = isinstance(value, str) and ".." in value
    return f"{key}={value if is_range or value is None else json.dumps(value, separators=(',', '='))}"


def _survives(value: Any) -> bool:
    """Whether a manifest gives it back as it is, but for tuples that become lists."""
    return _with_lists(value) == redacted(jsonable(value))


def _with_lists(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_lists(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_with_lists, value))
    is_plain = value is None or isinstance(value, str | int | float) or getattr(value, "shape", None) == ()
    return value if is_plain else object()


def _voucher(store: Path, given: Given) -> Path | None:
    folder = cache_folder("stores")
    return folder and folder / digest(str(store.resolve()), json.dumps([given.get(name) for name in _OF_CODE]))
