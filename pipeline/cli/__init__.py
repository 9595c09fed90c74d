"""The command line: flags, progress, tables and exit codes. Nothing else in the package prints."""

import atexit
import gc

from pipeline.runtime import importing


def main(verb: str | None = None) -> None:
    atexit.register(gc.freeze)  # or Python's last act is to search every imported module for garbage
    with importing():
        from pipeline.cli.app import run

    run(verb)
