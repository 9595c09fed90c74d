"""The command line: flags, progress, tables and exit codes. Nothing else in the package prints."""

import atexit
import gc
import os
import signal
import sys
from contextlib import suppress
from types import FrameType


def main(verb: str | None = None) -> None:
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # a second one would cut the clean-up short
            raise KeyboardInterrupt

    try:
        signal.signal(signal.SIGINT, interrupt)
        signal.signal(signal.SIGTERM, interrupt)
        _reopen_closed_streams()
        atexit.register(gc.freeze)  # or Python's last act is to search every imported module for garbage
        from pipeline.runtime import importing

        with importing():
            from pipeline.cli.app import run

        run(verb)
    except BaseException as error:  # a library that is interrupted while it loads raises an error of its own
        if not received or (isinstance(error, SystemExit) and not error.code):
            raise
        with suppress(OSError):
            os.write(2, b"Interrupted.\n")
        sys.exit(128 + received[0])


def _reopen_closed_streams() -> None:
    """After `>&-`, the next file to be opened would take the stream's number, and receive what libraries print."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
