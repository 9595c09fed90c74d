"""Ending this process when its time is up. Importing a library, which only its first fit does, can be left out."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import IO, Any, Self

_LONGEST_PAUSE_SECONDS = 600.0  # an import that takes longer has hung


class Countdown:
    """faulthandler's watchdog is a C thread, which fires even while the GIL is held."""

    def __init__(self, seconds: float, log: IO[str], *, counts_imports: bool) -> None:
        self._left = seconds
        self._log = log
        self._finder = None if counts_imports else _PausingFinder(self)
        self._since = 0.0
        self._is_over = False
        self._lock = threading.RLock()
        self._pid = os.getpid()
        self._pauses = 0

    def __enter__(self) -> Self:
        if self._finder:
            sys.meta_path.insert(0, self._finder)
        self._arm(self._left)
        return self

    def __exit__(self, *error: Any) -> None:
        with self._lock:
            self._is_over = True
            faulthandler.cancel_dump_traceback_later()
        if self._finder:
            sys.meta_path.remove(self._finder)

    @property
    def is_counting(self) -> bool:
        return not (self._pauses or self._is_over) and os.getpid() == self._pid

    @contextmanager
    def importing(self) -> Iterator[None]:
        self._pause(1)
        try:
            yield
        finally:
            self._pause(-1)

    def _pause(self, change: int) -> None:
        if os.getpid() != self._pid:  # a fork has no watchdog, and would wait for ever for it to stop
            return
        with self._lock:
            if self._is_over or not self._finder:
                return
            if not self._pauses:
                self._left -= time.monotonic() - self._since
                self._arm(self._left + _LONGEST_PAUSE_SECONDS)
            self._pauses += change
            if not self._pauses:
                self._arm(self._left)

    def _arm(self, seconds: float) -> None:
        self._since = time.monotonic()
        faulthandler.dump_traceback_later(min(max(seconds, 1e-3), threading.TIMEOUT_MAX / 2), exit=True, file=self._log)


class _PausingFinder(MetaPathFinder):
    """Finds what the others would. The imports within an import need nothing from it."""

    def __init__(self, countdown: Countdown) -> None:
        self._countdown = countdown

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self._countdown.is_counting:
            return None
        with self._countdown.importing():
            others = [finder for finder in sys.meta_path if finder is not self]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and isinstance(spec.loader, SourceFileLoader | ExtensionFileLoader):
            spec.loader = _PausingLoader(spec.loader, self._countdown)  # type: ignore[assignment]
        return spec


class _PausingLoader:
    """It steps aside before the module runs, which therefore sees its own loader."""

    def __init__(self, loader: Any, countdown: Countdown) -> None:
        self._loader = loader
        self._countdown = countdown

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        with self._countdown.importing():
            return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        with self._countdown.importing():
            self._loader.exec_module(module)
