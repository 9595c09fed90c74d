"""What every flow is given: an executor, and someone to tell. Light, so that workers start before other imports."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from pipeline.base.messages import Caution, Notice
from pipeline.base.threads import importing
from pipeline.cluster.dask.executor import DaskExecutor
from pipeline.cluster.dask.opening import open_cluster
from pipeline.cluster.executor import Executor
from pipeline.cluster.jobs import Library
from pipeline.spec.settings import Placement
from pipeline.spec.summaries import Closing


class Observer:
    """Hears how a flow is going. This one ignores it."""

    earlier_warnings: Sequence[Caution] = ()  # already shown, and wanted in the summary

    def notice(self, message: str) -> None:
        """Something to know, such as a fallback to the CPU."""

    def warning(self, message: str) -> None:
        """Something that bears on whether the results can be trusted."""

    def columns(self, rows: int, task: str, roles: Mapping[str, str]) -> None:
        """What became of each column."""

    def waiting(self, message: str) -> None:
        """Nothing has ended for a long time."""

    def workers(self, workers: Executor, chains: Mapping[str, str]) -> None:
        """The workers, and for each model where its stages will run."""

    def progress(self, what: str, done: int, total: int | None, unit: str = "fits") -> None:
        """`done` of `total` have ended."""


class Session:
    """One run's executor, which is started when first wanted, and all that the run has had to say."""

    def __init__(
        self, placement: Placement, observer: Observer, client: Any = None, *, inline: bool = False, keeps: bool = False
    ) -> None:
        """With `keeps`, workers that it starts wait for the next run of this process."""
        self.placement = placement
        self.observer = observer
        self.warnings = list(observer.earlier_warnings)
        self.notices: list[str] = []
        self.routine_warnings: list[Caution] = []  # those that the same kind of table will give again
        self._known: set[str] = set()
        self._client = client
        self._is_inline, self._keeps = inline, keeps
        self.is_small = False  # so it stays in this process, unless it turns out not to be
        self._exit = ExitStack()
        self._started = time.perf_counter()
        self._preload: list[Library] = []
        self._most_workers: int | None = None
        self._executor: Executor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: Any) -> None:
        self._exit.__exit__(*error)

    @property
    def shares_environment(self) -> bool:
        """Whether steps run with this process's own libraries."""
        return self._client is None and self.placement.scheduler is None

    @property
    def executor(self) -> Executor:
        return self._executor or self.start()

    @property
    def cluster(self) -> DaskExecutor:
        """The executor, for what only a cluster can do."""
        assert isinstance(self.executor, DaskExecutor)
        return self.executor

    def expect(self, libraries: Sequence[Library], most_workers: int | None = None, *, small: bool = False) -> Self:
        """Say what the workers will import, and how many the work can use. Fewer workers get more threads each."""
        self._preload = list(libraries)
        self._most_workers = most_workers
        self.is_small = small and not (self._is_inline or self._client is not None or self.placement.asks_for_workers)
        return self

    def start(self) -> Executor:
        """Begin starting the workers, without waiting for them."""
        opening: Any
        if self._is_inline or self.is_small:
            with importing():
                from pipeline.cluster.inline import open_inline

            opening = open_inline(as_a_worker=self.is_small)
        else:
            wanted = self._preload, self._most_workers, self.observer.waiting, self._keeps
            opening = open_cluster(self.placement, self.notify, self._client, *wanted)
        self._executor = executor = self._exit.enter_context(opening)
        return executor

    def outgrow(self) -> None:
        """The work is not small after all."""
        self._exit.close()
        self.is_small = False
        self.start()

    def keep_quiet_about(self, *known: Iterable[str]) -> None:
        """Warnings with these keys, or these very texts, are only in the summary."""
        self._known = set().union(*known)

    def warn(self, warning: Caution) -> None:
        if isinstance(warning, Notice):
            self.notify(str(warning))
        elif self._is_new(warning):
            self.routine_warnings.append(warning)
            self.warnings.append(warning)
            if not self._known & {warning.key, warning}:
                self.observer.warning(warning)

    def alert(self, warning: Caution) -> None:
        """A warning that no earlier run makes old news."""
        if self._is_new(warning):
            self.warnings.append(warning)
            self.observer.warning(warning)

    def notify(self, message: str) -> None:
        if message not in self.notices:
            self.notices.append(message)
            self.observer.notice(message)

    def closing_keys(self) -> Closing:
        """The keys that end every flow's summary."""
        seconds = round(time.perf_counter() - self._started, 3)
        return {"warnings": list(map(str, self.warnings)), "notices": self.notices, "seconds": seconds}

    def _is_new(self, warning: Caution) -> bool:
        return all((each.code, each.about) != (warning.code, warning.about) for each in self.warnings)
