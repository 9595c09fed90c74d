"""The errors that users meet, as opposed to bugs."""

import os
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

from pipeline.base.installed import is_installed
from pipeline.base.messages import FLAG, misspelled
from pipeline.base.redaction import redacted

# What TensorFlow and Keras put around the cause of an error.
_WRAPPING = re.compile(
    r"Graph execution error:|Detected at node |Exception encountered when |Traceback \(most|\d+ root error|in user code"
    r"|File \"|\[\[|<stack traces unavailable>|\d+ (successful operations|derived errors)"
)


class InputError(ValueError):
    """The data, a setting or a model cannot be used. The message says what to do about it.

    Its `settings` are the keywords that the message names.
    """

    def __init__(self, message: str = "", settings: Iterable[str] | None = None) -> None:
        super().__init__(message)
        flags = filter(None, (match["flag"] for match in FLAG.finditer(message)))
        named = (name.removeprefix("no-").replace("-", "_") for name in flags)
        self.settings = tuple(dict.fromkeys(named if settings is None else settings))


class ShapeError(InputError):
    """A network does not take rows of this shape."""


class SpoiltRun(InputError):
    """One fit has shown that the run's others may be wrong, so the run ends."""


class RunError(RuntimeError):
    """The input was accepted, but the work could not be finished."""


class Refusal(RunError):
    """Under --strict: `retrain` has refused something that a person should look at."""


def no_such_file(path: Path) -> InputError:
    siblings = os.listdir(path.parent) if os.path.isdir(path.parent) and os.access(path.parent, os.R_OK) else []
    close = misspelled(path.name, siblings)
    hint = f"Did you mean {str(path.with_name(close))!r}?" if close else "Check the path."
    return InputError(f"There is no file {str(path)!r}. {hint}")


def gist(error: BaseException) -> str:
    """An exception's message on one line, without the frames and arguments that a library has wrapped it in."""
    message = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).partition("Arguments received by")[0]
    lines = [line for line in message.splitlines() if not _WRAPPING.match(line.strip())]
    text = redacted(" ".join(" ".join(lines).split()))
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


_OUT_OF_MEMORY_TYPES = {"ResourceExhaustedError", "OutOfMemoryError"}
_OUT_OF_MEMORY_WORDS = (
    "resource_exhausted",
    "out of memory",
    "out_of_memory",
    "cudaerrormemoryallocation",
    "_status_alloc_failed",
    "dst tensor is not initialized",  # TensorFlow, copying to a full card
    # cuBLAS on a full card
    "blas gemv launch failed",
    "blas gemm launch failed",
    "failed to create cublas handle",
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether any library ran out of memory. Goes by names, because the libraries may not be importable."""
    if error is None:
        return False
    message = re.sub(r'(?m)^\s*File ".*', "", str(error)).lower()  # TensorFlow quotes frames, whatever they are called
    return (
        isinstance(error, MemoryError)
        or any(kind.__name__ in _OUT_OF_MEMORY_TYPES for kind in type(error).__mro__)
        or any(words in message for words in _OUT_OF_MEMORY_WORDS)
        or is_out_of_memory(error.__cause__)
    )
