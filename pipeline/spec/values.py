"""How the spellings that people type become settings' values."""

import errno
import math
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    PlainSerializer,
    TypeAdapter,
    ValidationError,
    WrapValidator,
)

from pipeline.base import limits
from pipeline.base.redaction import may_hold_a_secret

PARAMETER_FORM = (
    "STAGE.PARAM. STAGE is the name of the built-in, your function or your estimator's class, as in ridge.alpha, "
    "build.width or Pipeline.step__alpha"
)


def lowercase(value: Any) -> Any:
    """Choices are not case-sensitive."""
    return value.strip().lower() if isinstance(value, str) else value


def metric_name(value: Any) -> Any:
    """The path in `file.py:scorer` keeps its case."""
    return value.strip() if names_code(value) else lowercase(value)


def names_code(value: Any) -> bool:
    return isinstance(value, str) and bool(re.search(r"\.py(:\w*)?\s*$", value))


def as_text(value: Any) -> Any:
    """TOML and Python write `0`, `true` and `[0, 2]` where a flag has text."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return value if value is None else str(value)


def usable_path(value: Any) -> Any:
    """`~` is the home folder, whether or not a shell has seen it."""
    if not isinstance(value, str | os.PathLike):
        return value
    if is_url(value) or _is_remote(value):
        raise ValueError("is a URL, which only the table may be. Give a local path, and copy what is there yourself")
    path = os.path.expanduser(value)
    if "\0" in path:
        raise ValueError("has a NUL character, which no path may have")
    try:
        os.stat(path)
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG or any(len(part) > 255 for part in Path(path).parts):
            raise ValueError("is longer than the file system allows. Use a shorter name") from None
    return path


def is_url(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"[A-Za-z][\w+.-]+:(//|:)", value))


def _is_remote(value: Any) -> bool:
    return getattr(value, "protocol", "") not in ("", "file", "local")


def _path_or_url(value: Any, as_path: Callable[[Any], Path]) -> Any:
    """A URL becomes a path of universal-pathlib, which has the methods of a local one."""
    is_remote = _is_remote(value)
    if not (is_remote or is_url(value)):
        return as_path(usable_path(value))
    if may_hold_a_secret(str(value)):
        raise ValueError(
            "has a password or a query in its URL, which would be written into summaries and messages. "
            "Put credentials in the storage library's own configuration, such as ~/.aws/credentials"
        )
    from upath import UPath

    try:
        url = value if is_remote else UPath(value)
        _ = url.fs
    except (ImportError, ValueError, NotImplementedError) as error:
        raise ValueError(f"cannot be opened: {str(error).rstrip('.')}") from None
    return Path(url.path) if url.protocol in ("file", "local") else url


def _several(value: Any) -> Any:
    return () if value is None else (value,) if isinstance(value, str | int | float) else value


def listed(value: Any) -> list[Any]:
    """Of a setting that takes several values, and may have been given one or none."""
    return [value] if isinstance(value, Mapping) else list(_several(value))


def _levels(value: Any) -> tuple[float, ...]:
    """`"0.1,0.5"`, `["0.1", "0.5"]` and `[0.5, 0.1]` are alike."""
    try:
        levels = {float(word) for each in _several(value) for word in str(each).strip("[]").replace(",", " ").split()}
    except (TypeError, ValueError):
        levels = {math.nan}
    if not all(0 < level < 1 for level in levels) or len(levels) > limits.MAX_QUANTILES:
        raise ValueError(f"must be up to {limits.MAX_QUANTILES} numbers between 0 and 1, such as 0.1,0.5,0.9")
    return tuple(sorted(levels))


Levels = Annotated[tuple[float, ...], BeforeValidator(_levels)]


def byte_size(value: Any) -> int | None:
    if value is None:
        return None
    try:
        size = int(TypeAdapter(ByteSize).validate_python(value))
    except ValidationError:
        size = 0
    if size < 64 * 2**20:
        raise ValueError("must be a size of at least 64MiB, with its unit, such as 4GB")
    return size


def toml_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        # Shells eat quotes, so bare words are text, inside a list too.
        if text.startswith("[") and text.endswith("]") and "[" not in text[1:]:
            return [toml_value(item.strip()) for item in text[1:-1].split(",")]
        if not text or text.startswith(("[", "{")):
            raise ValueError(f"has {text!r}, which is not a TOML value") from None
        if re.fullmatch(r"[+-]?(\.\d+|\d+\.)(e[+-]?\d+)?", text):  # TOML wants a digit on each side of the point
            return float(text)
        return {"true": True, "false": False, "none": None}.get(text.lower(), text)


def assignments(value: Any, form: str, read: Callable[[str], Any] = toml_value) -> dict[str, Any]:
    """`["mlp.hidden=[8]"]`, `{"mlp.hidden": [8]}` and `{"mlp": {"hidden": [8]}}` all give the second."""
    found: dict[str, Any] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, Mapping):
            for key, inner in item.items():
                nested = isinstance(inner, Mapping) and "." not in key
                found |= {f"{key}.{name}": each for name, each in inner.items()} if nested else {key: inner}
        else:
            key, equals, text = str(item).partition("=")
            if not equals:
                raise ValueError(f"must be {form}")
            found[key.strip()] = read(text.strip())
    return found


def _parameters(value: Any) -> dict[str, Any]:
    found = assignments(value, "STAGE.PARAM=VALUE, such as ridge.alpha=0.5")
    for key in found:
        if not all(key.partition(".")):
            raise ValueError(f"has {key!r}, which must be {PARAMETER_FORM}")
    return found


def _lists_only(grid: dict[str, Any]) -> dict[str, Any]:
    grid = {key: values.tolist() if hasattr(values, "tolist") else values for key, values in grid.items()}
    for key, values in grid.items():
        if not isinstance(values, list | tuple | range) or not values:
            raise ValueError(f"needs a list of values for {key}, such as {key}=[0.1,1]")
    return grid


Listed = BeforeValidator(_several)
Location = Annotated[Path, BeforeValidator(usable_path)]
PathOrUrl = Annotated[Path, WrapValidator(_path_or_url), PlainSerializer(str)]
Overrides = Annotated[dict[str, Any], BeforeValidator(_parameters)]
Grid = Annotated[Overrides, AfterValidator(_lists_only)]
