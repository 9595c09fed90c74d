"""Flags, made from the fields of the settings so that they cannot drift from the flow file's keys."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from pipeline.spec.settings import Settings, flag

Json = Annotated[bool, typer.Option("--json", help="Print the summary as JSON, and nothing else, on standard output.")]


def with_flags(kind: type[Settings], command: Callable[[dict[str, Any], bool], None]) -> Callable[..., None]:
    """A function for Typer that calls `command` with the flags that were typed, and whether --json was."""

    def entry(json: bool | None = None, **flags: Any) -> None:
        command({name: value for name, value in flags.items() if value not in (None, [], ())}, bool(json))

    annotations = {name: _annotation(kind, name, field) for name, field in kind.model_fields.items()} | {"json": Json}
    entry.__annotations__, entry.__doc__ = annotations, command.__doc__
    entry.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a)
            for name, a in annotations.items()
        ]
    )
    return entry


def _annotation(kind: type[Settings], name: str, field: FieldInfo) -> Any:
    """Values reach the settings as text, so that one validator words every complaint."""
    if name == "data":
        return Annotated[str | None, typer.Argument(help=f"{field.description} Or a .toml flow file.")]
    group = next(base for base in reversed(kind.__mro__) if name in getattr(base, "model_fields", ()))
    default = field.default[0] if isinstance(field.default, tuple) and field.default else field.default
    shown = not field.is_required() and type(default) in (int, float, str) and "Default" not in str(field.description)
    kinds = [field.annotation, *get_args(field.annotation)]
    # Among the metavars, choices would squeeze the help into a sliver of an 80-column terminal.
    choices = "".join(f"[{' | '.join(get_args(each))}] " for each in kinds if get_origin(each) is Literal)
    about: dict[str, Any] = {
        "help": f"{choices}{field.description}{f' Default: {default}.' * shown}".replace("[", r"\["),
        "rich_help_panel": group.__doc__,
        "show_default": False,
    }
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(f"{flag(name)}/{flag('no_' + name)}", metavar=" ", **about)]
    repeatable = get_origin(field.annotation) in (tuple, dict)
    option = typer.Option(flag(name), metavar="N" if int in kinds or float in kinds else "TEXT", **about)
    return Annotated[list[str] | None, option] if repeatable else Annotated[str | None, option]
