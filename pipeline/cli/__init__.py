"""The command line: flags, progress, tables and exit codes. Nothing else in the package prints."""


def main(verb: str | None = None) -> None:
    from pipeline.cli.app import run

    run(verb)
