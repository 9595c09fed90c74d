"""Flags, made from the fields of the settings so that they cannot drift from the flow file's keys."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from pipeline.base.messages import Caution, flag
from pipeline.base.redaction import redacted
from pipeline.spec.settings import Settings

Json = Annotated[bool, typer.Option("--json", help="Print the summary as JSON, and nothing else, on standard output.")]


@dataclass(frozen=True)
class Invocation:
    """What was typed."""

    flags: dict[str, Any]
    as_json: bool
    warnings: list[Caution]


def with_flags(kind: type[Settings], command: Callable[[Invocation], None]) -> Callable[..., None]:
    """A function for Typer that calls `command` with the flags that were typed."""

    def entry(json: bool | None = None, **typed: Any) -> None:
        flags, warnings = {}, []
        for name, values in typed.items():
            if values in (None, [], ()):
                continue
            single = name != "data" and get_origin(kind.model_fields[name].annotation) not in (tuple, dict)
            flags[name] = values[-1] if single else values
            if single:
                warnings += _overridden(flag(name), values)
            elif name in ("set", "grid", "tune"):
                warnings += _overridden_parameters(flag(name), values)
        command(Invocation(flags, bool(json), warnings))

    annotations = {name: _annotation(kind, name, field) for name, field in kind.model_fields.items()} | {"json": Json}
    entry.__annotations__, entry.__doc__ = annotations, command.__doc__
    entry.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a)
            for name, a in annotations.items()
        ]
    )
    return entry


def _overridden(what: str, values: list[Any]) -> list[Caution]:
    if len(set(values)) < 2:
        return []
    given = ", ".join(map(repr, redacted(values, what)))
    return [Caution("flag-repeated", f"{what} takes one value, and was given {given}. Only the last is used.", what)]


def _overridden_parameters(option: str, assignments: list[str]) -> list[Caution]:
    values = defaultdict(list)
    for key, _, value in (assignment.partition("=") for assignment in assignments):
        values[key.strip()].append(value.strip())
    return [warning for key, given in values.items() for warning in _overridden(f"{option} {key}", given)]


def flag_help(field: FieldInfo) -> str:
    """Among the metavars, choices would squeeze the help into a sliver of an 80-column terminal."""
    default = field.default[0] if isinstance(field.default, tuple) and field.default else field.default
    shown = not field.is_required() and type(default) in (int, float, str) and "Default" not in str(field.description)
    choices = "".join(f"[{' | '.join(get_args(each))}] " for each in _types(field) if get_origin(each) is Literal)
    return f"{choices}{field.description}{f' Default: {default}.' * shown}"


def metavar(field: FieldInfo) -> str:
    return "N" if int in _types(field) or float in _types(field) else "TEXT"


def _types(field: FieldInfo) -> list[Any]:
    return [field.annotation, *get_args(field.annotation)]


def _annotation(kind: type[Settings], name: str, field: FieldInfo) -> Any:
    """Values reach the settings as text, so that one validator words every complaint. Every repeat is collected."""
    if name == "data":
        return Annotated[str | None, typer.Argument(help=f"{field.description} Or a .toml flow file.")]
    about: dict[str, Any] = {
        "help": flag_help(field).replace("[", r"\["),
        "rich_help_panel": kind.group_of(name).__doc__,
        "show_default": False,
    }
    if field.annotation is bool:
        return Annotated[list[bool] | None, typer.Option(f"{flag(name)}/{flag('no_' + name)}", metavar=" ", **about)]
    option = typer.Option(flag(name), metavar=metavar(field), **about)
    return Annotated[list[str] | None, option]
