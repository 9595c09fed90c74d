"""A user's model file as text: gathered by the driver, and imported from memory wherever it is needed.

Workers therefore need no shared filesystem, and an edited file, being other text, is never served from a cache.
"""

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from pipeline.errors import InputError, describe, nearest
from pipeline.seeds import digest

_GUARD = "Keep only definitions at the top level, and put the rest under `if __name__ == '__main__':`."
_KEPT = 8  # versions of users' code that a warm worker keeps imported


@dataclass(frozen=True)
class Code:
    """A Python file and the neighbours that it imports."""

    entry: str  # its file name
    files: dict[str, str]  # path relative to its folder -> source
    folder: str  # where they were, for tracebacks and __file__

    @cached_property
    def digest(self) -> str:
        return digest(self.entry, self.files)

    @property
    def module(self) -> str:
        # Prefixed, so that a file called random.py shadows nothing. Stored estimators refer to this name.
        return "manyfit_user_" + re.sub(r"\W", "_", self.entry.removesuffix(".py"))

    @cached_property
    def imports(self) -> set[str]:
        return {module for name, source in self.files.items() for module in _imports(source, name)}


def gather(path: Path) -> Code:
    """Read `path`, and every module or package beside it that it imports, directly or not."""
    folder, files, pending = path.resolve().parent, {}, [path.resolve()]
    while pending:
        file = pending.pop()
        relative = file.relative_to(folder).as_posix()
        if relative in files:
            continue
        try:
            files[relative] = decode_source(file.read_bytes())
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise InputError(f"Cannot read {file}: {error}. Save it as UTF-8 Python source.") from None
        for name in set(_imports(files[relative], str(file))) - {"pipeline"}:
            if (folder / f"{name}.py").is_file():
                pending.append(folder / f"{name}.py")
            elif (folder / name / "__init__.py").is_file():
                pending.extend((folder / name).rglob("*.py"))
    return Code(path.resolve().name, dict(sorted(files.items())), str(folder))


def _imports(source: str, where: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}, is not valid Python: {error.msg}. Correct it.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


class _Importer(MetaPathFinder, Loader):
    """Serves one Code's modules, and holds them while another's, perhaps of the same names, are in use."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.paths = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in code.files}
        self.paths[code.module] = self.paths.pop(code.entry.removesuffix(".py"))
        self.modules: dict[str, ModuleType] = {}

    def _origin(self, name: str) -> str:
        return str(Path(self.code.folder, self.paths[name]))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.paths:
            return None
        return ModuleSpec(name, self, origin=self._origin(name), is_package=self.paths[name].endswith("__init__.py"))

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self._origin(module.__name__)
        exec(compile(self.code.files[self.paths[module.__name__]], module.__file__, "exec"), vars(module))
        self.modules[module.__name__] = module

    def install(self) -> None:
        sys.meta_path.insert(0, self)
        sys.modules.update(self.modules)
        for name, path in self.paths.items():
            # TensorFlow's autograph reads source through linecache; it must get this text, not the disk's.
            source, origin = self.code.files[path], self._origin(name)
            linecache.cache[origin] = (len(source), None, source.splitlines(keepends=True), origin)

    def uninstall(self) -> None:
        sys.meta_path.remove(self)
        for name in self.modules:
            sys.modules.pop(name, None)


_importers: dict[str, _Importer] = {}  # the last one is installed


def load(code: Code) -> ModuleType:
    """Import `code` once per process, and make its modules the ones that their names mean."""
    key = code.digest + code.folder
    if next(reversed(_importers), None) != key:
        if _importers:
            next(reversed(_importers.values())).uninstall()
        _importers[key] = _importers.pop(key) if key in _importers else _Importer(code)
        _importers[key].install()
        if len(_importers) > _KEPT:
            del _importers[next(iter(_importers))]
    return _importers[key].modules.get(code.module) or _import_without_training(code)


def _import_without_training(code: Code) -> ModuleType:
    def watch(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_code.co_name == "fit" and frame.f_globals.get("__name__", "").startswith("keras."):
            raise InputError(f"{code.entry} trains a model while it is being imported. {_GUARD}")

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        return import_module(code.module)
    except InputError:
        raise
    except ModuleNotFoundError as error:
        raise InputError(f"{code.entry} needs {error.name!r}. Install it wherever the workers run.") from None
    except (Exception, SystemExit) as error:
        raise InputError(f"Importing {code.entry} raised {describe(error)}. {_GUARD}") from None
    finally:
        sys.settrace(previous)


def find_function(code: Code, name: str) -> Any:
    module = load(code)
    if callable(found := getattr(module, name, None)):
        return found
    defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == code.module]
    raise InputError(f"{code.entry} has no function {name!r}. {nearest(name, defined) or 'Define it there.'}")
