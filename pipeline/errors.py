"""The errors that users meet, as opposed to bugs."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The data, a setting or a model cannot be used. The message says what to do about it."""


class RunError(RuntimeError):
    """The input was accepted, but the work could not be finished."""


def nearest(name: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice closest to a mistyped `name`, or else listing the choices."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if close := get_close_matches(name.casefold(), by_folded, n=1):
        return f"Did you mean {by_folded[close[0]]!r}?"
    listed = [repr(choice) for choice in by_folded.values()]
    return f"Choose from {', '.join(listed[:15])}{', ...' if len(listed) > 15 else ''}." if listed else ""
