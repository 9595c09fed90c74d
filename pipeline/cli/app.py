"""The commands, and the exit codes: 0 done, 1 the run or a fit failed, 2 bad input, 130 or 143 interrupted."""

import json
import logging
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console

from pipeline.cli import tables
from pipeline.cli.flags import Json, with_flags
from pipeline.cli.terminal import Terminal, console
from pipeline.errors import InputError, RunError
from pipeline.flows import jobs, versions
from pipeline.flows.session import Observer
from pipeline.spec import settings as spec
from pipeline.spec.sources import from_command_line, validate

S = TypeVar("S", bound=spec.Settings)
Flags = dict[str, Any]
Show = Callable[[Console, jobs.Summary], None]
StorePath = Annotated[Path, typer.Option("--store", help="The folder of model versions.")]

_QUIET: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False}


def _present(summary: jobs.Summary, as_json: bool, show: Show) -> None:
    if as_json:
        sys.stdout.write(json.dumps(summary, allow_nan=False) + "\n")
        sys.stdout.flush()
    else:
        show(console(stderr=False), summary)
    if failed := {name: model for name, model in summary.get("models", {}).items() if model.get("failed")}:
        name, model = next(iter(failed.items()))
        raise RunError(
            f"{model['failed']:,} of {model['fits']:,} fits of {name} failed. {model['errors'][0]['message']}"
        )


def _flow(kind: type[S], job: Callable[[S, Path, Observer], jobs.Summary], flags: Flags) -> jobs.Summary:
    with Terminal() as terminal:
        return job(*from_command_line(kind, flags, terminal.notice), terminal)


def cv(flags: Flags, as_json: bool) -> None:
    """Cross-validate models on identical splits. With no table, run a demonstration."""
    _present(_flow(spec.Cv, jobs.cv, flags), as_json, tables.show_cv)


def train(flags: Flags, as_json: bool) -> None:
    """Fit a model on all rows, or one for each --by value, into a new version of a store."""
    _present(_flow(spec.Train, jobs.train, flags), as_json, tables.show_training)


def predict(flags: Flags, as_json: bool) -> None:
    """Add a stored model's predictions to a table of any size."""
    _present(_flow(spec.Predict, jobs.predict, flags), as_json, tables.show_prediction)


def retrain(flags: Flags, as_json: bool) -> None:
    """Train on today's data, and promote the result unless it is worse than the model that serves."""
    from pipeline.flows.retrain.schedule import rounds

    def one_round() -> None:  # reads the flow file and the model's code afresh
        _present(_flow(spec.Retrain, jobs.retrain, flags), as_json, tables.show_training)

    settings, folder = from_command_line(spec.Retrain, flags, Observer().notice)
    if not settings.cron:
        return one_round()
    jobs.chains_of(settings, folder)  # a mistyped model should stop us now, not fail every night
    for _ in rounds(settings.cron, Terminal().notice):
        try:
            one_round()
        except (InputError, RunError) as error:
            Terminal().say("This round failed: ", str(error), "red")
        except Exception:
            Terminal().say("This round failed: ", traceback.format_exc(), "red")
    return None


def doctor(flags: Flags, as_json: bool) -> None:
    """Show the GPUs and libraries, start the workers that these flags would, and say which are usable."""
    from pipeline.flows.doctor import examine

    _present(examine(validate(spec.Doctor, flags), Terminal()), as_json, tables.show_doctor)


def cluster(flags: Flags, as_json: bool) -> None:
    """Keep warm workers up and print their scheduler's address, or join this host to --scheduler."""
    from pipeline.cluster.standing import standing_cluster
    from pipeline.flows.doctor import gpu_tags

    settings, terminal = validate(spec.Cluster, flags), Terminal()
    with standing_cluster(settings, gpu_tags(settings.model), notify=terminal.notice, port=settings.port) as workers:
        terminal.workers(workers.describe(), workers.dashboard_link, {})
        about = {"format": 1, "address": workers.client.scheduler.address, "dashboard": workers.dashboard_link}
        _present(about, as_json, lambda out, _: out.print(about["address"]))
        terminal.notice(f"Use it with --scheduler {about['address']}. Ctrl-C stops these workers.")
        try:
            workers.wait()
        except KeyboardInterrupt:
            return
    raise RunError("The scheduler has gone, so the workers have stopped.")


def list_models(store: StorePath, as_json: Json = False) -> None:
    """List a store's versions."""
    _present(versions.list_versions(store), as_json, tables.show_versions)


def rollback(
    store: StorePath,
    version: Annotated[int | None, typer.Option(min=1, help="Default: the one that the current replaced.")] = None,
    as_json: Json = False,
) -> None:
    """Make another version current."""
    _present(versions.roll_back(store, version), as_json, tables.show_rollback)


def export(flags: Flags, as_json: bool) -> None:
    """Write a version as ordinary Keras and scikit-learn files, for use without manyfit."""
    _present(_flow(spec.Export, jobs.export, flags), as_json, tables.show_export)


_VERBS: dict[str, tuple[type[spec.Settings], Callable[[Flags, bool], None]]] = {
    "cv": (spec.Cv, cv),
    "train": (spec.Train, train),
    "predict": (spec.Predict, predict),
    "retrain": (spec.Retrain, retrain),
    "doctor": (spec.Doctor, doctor),
    "cluster": (spec.Cluster, cluster),
}


def _application(only: str | None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=only is None, help="Fit one model many times, in seconds.", **_QUIET)
    for verb in [only] if only else _VERBS:
        app.command(verb)(with_flags(*_VERBS[verb]))
    if only is None:
        models = typer.Typer(no_args_is_help=True, help="List, roll back or export a store's versions.", **_QUIET)
        models.command("list")(list_models)
        models.command()(rollback)
        models.command("export")(with_flags(spec.Export, export))
        app.add_typer(models, name="models")
    return app


def run(verb: str | None) -> None:
    received: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        received.append(number)
        if len(received) == 1:  # a second one would cut the clean-up short
            raise KeyboardInterrupt

    logging.getLogger("distributed.client").disabled = True  # we report a lost scheduler ourselves, in one line
    signal.signal(signal.SIGINT, interrupt)
    signal.signal(signal.SIGTERM, interrupt)
    try:
        _application(verb)()
    except (InputError, RunError) as error:
        Terminal().say("Error: ", str(error), "red")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except (SystemExit, KeyboardInterrupt) as leaving:
        if not received or (isinstance(leaving, SystemExit) and not leaving.code):
            raise
        Terminal().notice("Interrupted.")
        sys.exit(128 + received[0])
