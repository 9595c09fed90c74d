"""Loading the widest build of the core that this processor runs."""

import ctypes
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pipeline.training.core.builds import BUILDS, file_of

_REMEDY = "Install manyfit again; `pip install -v` shows how the build goes"


class Core:
    """ctypes releases the GIL for each call."""

    def __init__(self, name: str, file: Path) -> None:
        library = ctypes.CDLL(str(file))
        self.name, self.lanes, self.supported_lanes = name, library.lanes(), library.supported_lanes()
        self.run_batches = library.run_batches
        self.run_batches.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
        self.run_batches.restype = ctypes.c_double
        self.grow_tree = library.grow_tree
        self.grow_tree.argtypes = [ctypes.c_void_p] * 3


@dataclass(frozen=True)
class Cores:
    usable: tuple[Core, ...]  # the fastest first
    problem: str = ""  # why there is none


@cache
def cores() -> Cores:
    if not file_of("portable").exists():
        return Cores((), "its core was not built for this version")
    try:
        lanes = Core("portable", file_of("portable")).supported_lanes
        names = [name for name, build in BUILDS.items() if build.lanes <= lanes and file_of(name).exists()]
        return Cores(tuple(Core(name, file_of(name)) for name in names))
    except OSError as error:
        return Cores((), f"its core cannot be loaded ({error})")


def why_no_core() -> str:
    return "" if cores().usable else f"{cores().problem}. {_REMEDY}"


def describe_core() -> tuple[str | None, str | None]:
    """The build in use, or why there is none."""
    return (cores().usable[0].name, None) if cores().usable else (None, why_no_core())
