"""Pieces of the messages that state what happened to a table."""

from collections.abc import Callable, Iterable

Warn = Callable[[str], None]


def ignore(message: str) -> None:
    """A `Warn` for a second look at something that has been reported."""


def quoted(text: str) -> str:
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: Iterable[str], most: int = 8) -> str:
    every = list(texts)
    rest = f" and {len(every) - most:,} more" if len(every) > most else ""
    return ", ".join(map(quoted, every[:most])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
