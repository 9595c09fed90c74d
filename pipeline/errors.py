"""The errors that users meet, as opposed to bugs."""

import os
import re
import traceback
from collections.abc import Iterable
from difflib import SequenceMatcher, get_close_matches
from pathlib import Path

from pipeline.installed import is_installed

# What TensorFlow and Keras put around the cause of an error.
_WRAPPING = re.compile(
    r"Graph execution error:|Detected at node |Exception encountered when |Traceback \(most|\d+ root error|in user code"
    r"|File \"|\[\[|<stack traces unavailable>|\d+ (successful operations|derived errors)"
)


class InputError(ValueError):
    """The data, a setting or a model cannot be used. The message says what to do about it."""


class RunError(RuntimeError):
    """The input was accepted, but the work could not be finished."""


def _misspelled(name: str, choices: Iterable[str]) -> str | None:
    """The choice that `name` is a slip for. To share a syllable is not enough: `offset` is not `set`."""
    for choice in get_close_matches(name, list(choices)):
        if abs(len(choice) - len(name)) <= 1 or SequenceMatcher(a=name, b=choice).ratio() >= 0.75:
            return choice
    return None


def nearest(name: str, choices: Iterable[str]) -> str:
    """A sentence offering the choice closest to a mistyped `name`, or else listing the choices."""
    by_folded = {choice.casefold(): choice for choice in choices}
    if close := _misspelled(name.casefold(), by_folded):
        return f"Did you mean {by_folded[close]!r}?"
    listed = [repr(choice) for choice in by_folded.values()]
    return f"Choose from {', '.join(listed[:15])}{', ...' if len(listed) > 15 else ''}." if listed else ""


def no_such_file(path: Path) -> InputError:
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    close = _misspelled(path.name, siblings)
    hint = f"Did you mean {str(path.with_name(close))!r}?" if close else "Check the path."
    return InputError(f"There is no file {str(path)!r}. {hint}")


def gist(error: BaseException) -> str:
    """An exception's message on one line, without the frames and arguments that a library has wrapped it in."""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).partition("Arguments received by")[0]
    lines = [line for line in message.splitlines() if not _WRAPPING.match(line.strip())]
    text = " ".join(" ".join(lines).split())
    return text if len(text) <= 500 else f"{text[:300]} ... {text[-200:]}"


def describe(error: BaseException) -> str:
    """One line about an exception: its type, its message and the last line of the user's code that it passed."""
    if isinstance(error, InputError):
        return gist(error)
    theirs = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(str(Path(__file__).parent)) and not is_installed(frame.filename)
    ]
    where = f" ({Path(theirs[-1].filename).name}, line {theirs[-1].lineno})" if theirs else ""
    return f"{type(error).__name__}: {gist(error)}".rstrip(": .") + where
