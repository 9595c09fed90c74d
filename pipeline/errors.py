"""The errors that users meet, as opposed to bugs."""

import re
import sysconfig
import traceback
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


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


def no_such_file(path: Path) -> InputError:
    siblings = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
    close = get_close_matches(path.name, siblings, n=1)
    hint = f"Did you mean {str(path.with_name(close[0]))!r}?" if close else "Check the path."
    return InputError(f"There is no file {str(path)!r}. {hint}")


def describe(error: BaseException) -> str:
    """One line about an exception: its type, its message and the last line of the user's code that it passed."""
    text = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", str(error)).split())
    text = text if len(text) <= 500 else f"{text[:300]} ... {text[-200:]}"
    if isinstance(error, InputError):
        return text
    ours = (str(Path(__file__).parent), sysconfig.get_path("stdlib"), "<")
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(ours) and not re.search(r"(site|dist)-packages|\.pyx$", frame.filename)
    ]
    where = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {text}".rstrip(": .") + where
