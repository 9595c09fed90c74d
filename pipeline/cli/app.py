"""The commands, and the exit codes: 0 done, 1 a failure, 2 bad input, 3 a strict refusal, 130 or 143 interrupted."""

import json
import logging
import sys
import time
import traceback
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console

from pipeline.cli import summaries
from pipeline.cli.flags import Invocation, with_flags
from pipeline.cli.progress import Terminal, console
from pipeline.errors import InputError, Refusal, RunError
from pipeline.execution.session import Observer, Session
from pipeline.flows import start, versions
from pipeline.models.chain import Chain, configure, parse_chain
from pipeline.spec import settings as spec
from pipeline.spec.arguments import Arguments
from pipeline.spec.sources import from_command_line, validate
from pipeline.version import __version__

S = TypeVar("S", bound=spec.Settings)
Summary = TypeVar("Summary", bound=Mapping[str, Any])

_QUIET: dict[str, Any] = {"add_completion": False, "pretty_exceptions_enable": False}


def _present(
    summary: Summary, typed: Invocation, show: Callable[[Console, Summary], None], quiet: bool = False
) -> None:
    out = console(stderr=False)
    try:
        if typed.as_json:
            out.out(json.dumps(summary, allow_nan=False))
        elif not quiet:
            show(out, summary)
    except OSError as error:
        out.on_broken_pipe()
        raise RunError(f"The work is done, but standard output cannot be written ({error}).") from None
    start.raise_for_failures(summary)


@contextmanager
def _invoked(kind: type[S], typed: Invocation) -> Iterator[tuple[S, Path, Terminal]]:
    """The settings, the folder from which their files are found, and the terminal that shows the run."""
    notices: list[str] = []
    values, folder = from_command_line(kind, typed.flags, notices.append)
    settings = validate(kind, values)
    with _terminal(settings, typed, notices) as terminal:
        yield settings, folder, terminal


@contextmanager
def _terminal(settings: spec.Settings, typed: Invocation, notices: Iterable[str]) -> Iterator[Terminal]:
    with Terminal(typed.warnings, quiet=getattr(settings, "quiet", False)) as terminal:
        for notice in notices:
            terminal.notice(notice)
        yield terminal


def _chains(settings: spec.Fitting, folder: Path) -> list[Chain]:
    chains = [parse_chain(text, folder) for text in settings.model]
    return configure(chains, settings.set, getattr(settings, "grid", {}))


def _demonstration(settings: spec.Cv, terminal: Terminal) -> spec.Cv:
    terminal.notice("No table was given, so this is a demonstration on scikit-learn's diabetes data.")
    chosen: dict[str, Any] = {"target": ("progression",)}
    if not settings.given("model"):
        chosen["model"] = ("auto", "mlp", "ridge")
    return settings.model_copy(update=chosen)


def cv(typed: Invocation) -> None:
    """Cross-validate models on identical splits. With no table, run a demonstration."""
    with _invoked(spec.Cv, typed) as (settings, folder, terminal):
        if settings.data is None:
            if settings.target:
                raise InputError("--target needs a table. Name one first: manyfit cv DATA --target COLUMN.")
            settings = _demonstration(settings, terminal)
        new_folder = Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}")
        settings = settings.model_copy(update={"out": settings.out or new_folder})
        with Session(settings, terminal) as session:
            result = start.cv(settings, _chains(settings, folder), session, Arguments(demonstration=not settings.data))
    _present(result.summary, typed, summaries.show_cv, settings.quiet)


def train(typed: Invocation) -> None:
    """Fit a model on all rows, or one for each --by value, into a new version of a store."""
    with _invoked(spec.Train, typed) as (settings, folder, terminal), Session(settings, terminal) as session:
        summary = start.train(settings, _chains(settings, folder)[0], session)
    _present(summary, typed, summaries.show_training, settings.quiet)


def predict(typed: Invocation) -> None:
    """Add a stored model's predictions to a table of any size."""
    with _invoked(spec.Predict, typed) as (settings, _, terminal):
        summary = start.predict(settings, terminal)
    _present(summary, typed, summaries.show_prediction, settings.quiet)


def retrain(typed: Invocation) -> None:
    """Train on today's table as the store's model was, and promote the result if the table and the model are sound."""
    from pipeline.cli.schedule import rounds
    from pipeline.flows.retrain.settings import night_of

    def one_round() -> None:  # reads the flow file, the store and the model's code afresh
        notices: list[str] = []
        values, folder = from_command_line(spec.Retrain, typed.flags, notices.append)
        settings, chain, kept = night_of(values, folder=folder)
        with _terminal(settings, typed, notices) as terminal, Session(settings, terminal) as session:
            summary = start.retrain(settings, chain, session, kept=kept)
        _present(summary, typed, summaries.show_training, settings.quiet)
        start.raise_for_alarm(settings, summary)

    values, folder = from_command_line(spec.Retrain, typed.flags, Observer().notice)
    if not values.get("cron"):
        return one_round()
    settings = night_of(values, folder=folder).settings  # a mistyped model should stop us now, not fail every night
    for _ in rounds(str(settings.cron), Terminal(quiet=settings.quiet).notice):
        try:
            one_round()
        except (InputError, RunError) as error:
            Terminal().say("This round failed: ", str(error), "red")
        except Exception:
            Terminal().say("This round failed: ", traceback.format_exc(), "red")
    return None


def doctor(typed: Invocation) -> None:
    """Show the GPUs and libraries, start the workers that these flags would, and try the model on them."""
    from pipeline.flows.doctor import diagnose

    _present(diagnose(validate(spec.Doctor, typed.flags), Terminal(typed.warnings)), typed, summaries.show_doctor)


def cluster(typed: Invocation) -> None:
    """Keep warm workers up and print their scheduler's address, or join this host to --scheduler."""
    from pipeline.cluster.dask.opening import standing_cluster
    from pipeline.flows.gpu_needs import gpu_needs

    settings = validate(spec.Cluster, typed.flags)
    terminal = Terminal(typed.warnings, quiet=settings.quiet)
    where: dict[str, Any] = {"port": settings.port, "host": settings.host}
    needs = gpu_needs(settings.model)
    with standing_cluster(settings, needs.tags, checks=needs.checks, notify=terminal.notice, **where) as workers:
        terminal.workers(workers, {})
        about = {"format": 1, "address": workers.client.scheduler.address, "dashboard": workers.dashboard_link}
        _present(about | {"key": workers.key}, typed, lambda out, _: out.print(about["address"]))
        terminal.notice(f"Use it with --scheduler {about['address']}. Ctrl-C stops these workers.")
        if workers.key:
            terminal.notice(f"Only you can connect. A Dask client of your own needs the key {workers.key}")
        try:
            workers.wait()
        except KeyboardInterrupt:
            return
        is_finished = settings.scheduler and workers.client.status != "running"  # as a joined job is meant to end
    if not is_finished:
        raise RunError("The process that holds the workers has died, so they have stopped.")
    terminal.notice("The scheduler has gone, so the workers have stopped.")


def list_models(typed: Invocation) -> None:
    """List a store's versions."""
    with _invoked(spec.Versions, typed) as (settings, _, _):
        _present(versions.list_versions(settings), typed, summaries.show_versions)


def history(typed: Invocation) -> None:
    """Show every decision about a store, with its reason."""
    with _invoked(spec.Versions, typed) as (settings, _, _):
        _present(versions.history(settings), typed, summaries.show_history)


def prune(typed: Invocation) -> None:
    """Remove a store's old versions."""
    with _invoked(spec.Prune, typed) as (settings, _, terminal):
        _present(versions.prune(settings, terminal.warning), typed, summaries.show_pruning, settings.quiet)


def rollback(typed: Invocation) -> None:
    """Make another version current."""
    with _invoked(spec.Rollback, typed) as (settings, _, _):
        _present(versions.roll_back(settings), typed, summaries.show_rollback, settings.quiet)


def export(typed: Invocation) -> None:
    """Write a version as ordinary files and a script, for use without manyfit."""
    with _invoked(spec.Export, typed) as (settings, _, terminal):
        summary = start.export(settings, terminal)
    _present(summary, typed, summaries.show_export, settings.quiet)


Verbs = dict[str, tuple[type[spec.Settings], Callable[[Invocation], None]]]
VERBS: Verbs = {
    "cv": (spec.Cv, cv),
    "train": (spec.Train, train),
    "predict": (spec.Predict, predict),
    "retrain": (spec.Retrain, retrain),
    "doctor": (spec.Doctor, doctor),
    "cluster": (spec.Cluster, cluster),
}
VERBS_OF_MODELS: Verbs = {
    "list": (spec.Versions, list_models),
    "history": (spec.Versions, history),
    "prune": (spec.Prune, prune),
    "rollback": (spec.Rollback, rollback),
    "export": (spec.Export, export),
}


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"manyfit {__version__}")
        raise typer.Exit


def _before_any_verb(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Fit one model many times, in seconds."""


def _application(only: str | None) -> typer.Typer:
    app = typer.Typer(no_args_is_help=only is None, **_QUIET)
    for verb in [only] if only else VERBS:
        app.command(verb)(with_flags(*VERBS[verb]))
    if only is None:
        app.callback()(_before_any_verb)
        models = typer.Typer(no_args_is_help=True, help="Look after a store's versions.", **_QUIET)
        for verb, (kind, command) in VERBS_OF_MODELS.items():
            models.command(verb)(with_flags(kind, command))
        app.add_typer(models, name="models")
    return app


def run(verb: str | None) -> None:
    logging.getLogger("distributed.client").disabled = True  # we report a lost scheduler ourselves, in one line
    try:
        _application(verb)()
    except (InputError, RunError) as error:
        Terminal().say("Error: ", str(error), "red")
        sys.exit(2 if isinstance(error, InputError) else 3 if isinstance(error, Refusal) else 1)
