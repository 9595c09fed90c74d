"""What a person sees while a flow runs. All of it goes to standard error."""

import os
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from pipeline.base.messages import Caution, plain_list
from pipeline.cluster.executor import Executor
from pipeline.execution.session import Observer

_SECONDS_BETWEEN_LINES = 5.0
_MOST_NAMES = 12


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """The reader has gone, as `head` does. The work goes on unseen."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def console(*, stderr: bool) -> Console:
    """Users' text is never read as markup, and lines in a log are never folded."""
    shown = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not shown.is_terminal:
        shown.width = 10_000
    return shown


class Terminal(Observer):
    """A progress bar on a terminal, and a plain line now and then anywhere else."""

    def __init__(self, warnings: Sequence[Caution] = (), *, quiet: bool = False) -> None:
        self.console, self._is_quiet = console(stderr=True), quiet
        self._exit = ExitStack()
        self._has_shown_workers = False
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._started: dict[str, float] = {}
        self._last_line = time.monotonic()
        self.earlier_warnings = warnings
        for warning in warnings:
            self.warning(warning)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.close()

    def say(self, label: str, message: str, style: str = "bold") -> None:
        if not self._is_quiet:
            self.insist(label, message, style)

    def insist(self, label: str, message: str, style: str) -> None:
        """Even under --quiet."""
        self.console.print(Text.assemble((label, style), message), soft_wrap=not self.console.is_terminal)

    def notice(self, message: str) -> None:
        self.say("", message)

    def warning(self, message: str) -> None:
        self.insist("Warning: ", message, "yellow")

    def columns(self, rows: int, task: str, roles: Mapping[str, str]) -> None:
        self.say("Data: ", f"{rows:,} rows, {task}")
        by_role = defaultdict(list)
        for name, role in roles.items():
            by_role[role].append(name)
        for role, names in by_role.items():
            self.say(f"  {role}: ", plain_list(names, _MOST_NAMES), "dim")

    def waiting(self, message: str) -> None:
        self.say("", message)

    def workers(self, workers: Executor, chains: Mapping[str, str]) -> None:
        if not self._has_shown_workers:
            self._show_workers(workers)
        if chains:
            self.say("Models:", "")
        for name, stages in list(chains.items())[:_MOST_NAMES]:
            self.say(f"  {name}: ", stages, "dim")

    def progress(self, what: str, done: int, total: int | None, unit: str = "fits") -> None:
        if self.console.is_terminal and not self._is_quiet:
            self._draw(what, done, total)
            return
        now = time.monotonic()
        elapsed = now - self._started.setdefault(what, now)
        if done == total or (done and now - self._last_line >= _SECONDS_BETWEEN_LINES):
            self._last_line = now
            counted = f"{done:,} of {total:,} {unit}" if total else f"{done:,}"
            left = round(elapsed * (total - done) / done) if total and done else 0
            self.say("", f"{what}: {counted}" + (f", about {timedelta(seconds=left)} left" if left else ""))

    def _show_workers(self, workers: Executor) -> None:
        self._has_shown_workers = True
        if not workers.describe():
            return self.say("Workers: ", "none, since this job is over sooner than they could start")
        dashboard = f"dashboard at {link}" if (link := workers.dashboard_link) else "no dashboard"
        self.say("Workers: ", dashboard + (f" and output in {workers.log}" if workers.log else ""))
        alike = defaultdict(list)
        for worker in workers.describe():
            alike[describe_worker(vars(worker))].append(worker.name)
        for description, names in alike.items():
            self.say(f"  {plain_list(names, _MOST_NAMES)}: ", description, "dim")
        return None

    def _draw(self, what: str, done: int, total: int | None) -> None:
        if self._bars is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            bars = Progress(*columns, TimeRemainingColumn(), console=self.console, transient=True, refresh_per_second=4)
            self._bars = self._exit.enter_context(bars)
        if what not in self._tasks:
            self._tasks[what] = self._bars.add_task(what, total=total)
        self._bars.update(self._tasks[what], completed=done, total=total, visible=done != total)


def describe_worker(worker: Mapping[str, Any]) -> str:
    tags = " ".join(worker["resources"]) or "no tags"
    caps = {"the network": worker["network_memory"], "cuML": worker["estimator_memory"]}
    parts = [tags, *(f"{size / 2**30:.1f} GiB for {user}" for user, size in caps.items() if size)]
    if worker["threads"]:
        parts.append(f"{worker['threads']} thread{'s' * (worker['threads'] > 1)}")
    return ", ".join(parts) + ("" if worker["usable"] else "; not usable")
