"""Builds the native core with the C compiler that pip fetches as the `ziglang` package, or else with the system's."""

import os
import platform
import runpy
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
CORE = runpy.run_path(str(ROOT / "pipeline/training/core/builds.py"))


def compilers():
    if find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline", "-s"]  # its default is this very processor
    yield [os.environ.get("CC", "cc")]


def build_core(report):
    """The files that could be built. The rest of manyfit works without them."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    files = {CORE["file_of"](name): build for name, build in CORE["BUILDS"].items() if is_x86 or not build.instructions}
    for old in CORE["FOLDER"].glob("*-*.*"):
        old.unlink()
    for compiler in compilers():
        try:
            for file, build in files.items():
                command = [*compiler, *build.flags, CORE["FOLDER"] / "core.c", "-o", file]
                subprocess.run(command, check=True, timeout=600)
            break
        except (OSError, subprocess.SubprocessError) as error:
            report(f"The native core could not be built this way: {error}")
    return [file for file in files if file.exists()]


class CoreHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if files := build_core(self.app.display_warning):
            build_data["artifacts"] += [f"/{file.relative_to(ROOT).as_posix()}" for file in files]
            build_data["pure_python"] = False
            # The core does not use Python's C API, so one wheel serves every version of Python.
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"


if __name__ == "__main__":
    print(*build_core(print), sep="\n")
