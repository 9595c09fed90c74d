"""Telling installed libraries from the user's own source files."""

import sysconfig
from functools import cache
from importlib import machinery, metadata
from pathlib import Path


@cache
def is_installed(file: str) -> bool:
    """Whether a source file belongs to Python or to an installed package, wherever that was put."""
    path = Path(file)
    if path.suffix != ".py" or path.is_relative_to(sysconfig.get_path("stdlib")):
        return True
    if {"site-packages", "dist-packages"} & set(path.parts):
        return True
    return any(top.name in _installed_in(top.parent) or _is_compiled(top) for top in (path, *path.parents))


@cache
def _installed_in(folder: Path) -> set[str]:
    """The top-level files and folders that an installer recorded there, as `pip install --target` does."""
    records = (each.read_text("RECORD") or "" for each in metadata.distributions(path=[str(folder)]))
    return {line.partition(",")[0].partition("/")[0] for record in records for line in record.splitlines()}


@cache
def _is_compiled(folder: Path) -> bool:
    """A package with extension modules cannot travel as text, so it must be present wherever it runs."""
    return (folder / "__init__.py").is_file() and any(folder.rglob(f"*{machinery.EXTENSION_SUFFIXES[0]}"))


def installed_version(library: str) -> str | None:
    """Found without importing the library, under any of the names that its builds go by."""
    builds = (library + suffix for suffix in ("", "-cpu", "-cu12", "-cu13"))
    return next((each.version for build in builds for each in metadata.distributions(name=build)), None)
