"""A user's model file as text: gathered by the driver, and imported from memory wherever it is needed.

Workers therefore need no shared filesystem, and an edited file, being other text, is never served from a cache.
"""

import ast
import linecache
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source, find_spec
from pathlib import Path, PurePosixPath
from types import FrameType, ModuleType
from typing import Any

from cachetools import LRUCache

from pipeline.errors import InputError, describe
from pipeline.hashing import digest
from pipeline.installed import is_installed
from pipeline.messages import nearest

_GUARD = "Keep only definitions at the top level, and put the rest under `if __name__ == '__main__':`."
_KEPT = 8  # versions of users' code that a warm worker keeps imported


@dataclass(frozen=True)
class Code:
    """A Python file and the neighbours that it imports."""

    entry: str  # its file name
    files: dict[str, str]  # path relative to its folder -> source
    folder: str  # where they were, for tracebacks and __file__
    run: str = ""  # each run imports afresh, since the top level may load weights that have changed

    @cached_property
    def digest(self) -> str:
        return digest(self.entry, self.files)

    @property
    def module(self) -> str:
        # Prefixed, so that a file called random.py shadows nothing. Stored estimators refer to this name.
        return "manyfit_user_" + re.sub(r"\W", "_", self.entry.removesuffix(".py"))

    @cached_property
    def imports(self) -> set[str]:
        """The top-level names that any of the files imports."""
        return {parts[0] for name, source in self.files.items() for parts in _imports(source, name, name)}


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
        for parts in set(_imports(files[relative], relative, str(file))):
            pending += _files_of(folder, parts) if parts[0] != "pipeline" else []
    return Code(path.resolve().name, dict(sorted(files.items())), str(folder))


def _files_of(folder: Path, parts: tuple[str, ...]) -> list[Path]:
    """The files under `folder` that importing a dotted name reads. A package is taken whole."""
    for depth, name in enumerate(parts):
        if (folder / f"{name}.py").is_file():
            return [folder / f"{name}.py"]
        folder /= name
        if (folder / "__init__.py").is_file():
            return list(folder.rglob("*.py"))
        # A folder without __init__.py is a package too, unless a real one has its name.
        if not folder.is_dir() or (not depth and _is_importable(name)):
            break
    return []


def _is_importable(name: str) -> bool:
    with suppress(ValueError):
        return bool((spec := find_spec(name)) and spec.origin)
    return True


def _imports(source: str, relative: str, where: str) -> Iterator[tuple[str, ...]]:
    """Each dotted name that may be a module, for the file at the path `relative`."""
    try:
        tree = ast.parse(source)
    except SyntaxError as error:
        raise InputError(f"{where}, line {error.lineno}, is not valid Python: {error.msg}. Correct it.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (tuple(alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = PurePosixPath(relative).parts[: -node.level] if node.level else ()
            module = (*package, *(node.module.split(".") if node.module else ()))
            yield from ((*module, alias.name) for alias in node.names)


class _Importer(MetaPathFinder, Loader):
    """Serves one Code's modules, and holds them while others, perhaps of the same names, are in use."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.paths = {name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): name for name in code.files}
        self.paths[code.module] = self.paths.pop(code.entry.removesuffix(".py"))
        for folder in {parent for name in code.files for parent in PurePosixPath(name).parents[:-1]}:
            self.paths.setdefault(".".join(folder.parts), f"{folder}/__init__.py")
        self.modules: dict[str, ModuleType] = {}  # with any of the user's that they found elsewhere on the path
        self.search_path: list[str] = []  # what the code added to sys.path
        self.registered: dict[str, Any] = {}  # what it registered with Keras

    def _origin(self, name: str) -> str:
        return str(Path(self.code.folder, self.paths[name]))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.paths:
            return None
        spec = ModuleSpec(name, self, origin=self._origin(name), is_package=self.paths[name].endswith("__init__.py"))
        if spec.submodule_search_locations is not None and Path(self.code.folder).is_absolute():
            spec.submodule_search_locations.append(str(Path(self._origin(name)).parent))  # for import_module(text)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self._origin(module.__name__)
        source = self.code.files.get(self.paths[module.__name__], "")
        # TensorFlow's autograph reads source through linecache; it must get this text, not the disk's.
        linecache.cache[module.__file__] = (len(source), None, source.splitlines(keepends=True), module.__file__)
        exec(compile(source, module.__file__, "exec"), vars(module))

    @contextmanager
    def installed(self) -> Iterator[None]:
        names = (self.paths.keys() | self.modules.keys()) - sys.stdlib_module_names
        displaced = {name: sys.modules.pop(name) for name in names if name in sys.modules}
        sys.modules.update(self.modules)
        loaded, search_path, registered = sys.modules.copy(), sys.path[:], _keras_registry().copy()
        sys.path[:0] = self.search_path
        _keras_registry().update(self.registered)
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            if len(sys.modules) != len(loaded):
                new = {name: module for name, module in sys.modules.copy().items() if name not in loaded}
                self.modules |= {name: module for name, module in new.items() if self._owns(name, module)}
            for name in self.modules:
                sys.modules.pop(name, None)
            sys.modules.update(displaced)
            self.search_path = [entry for entry in sys.path if entry not in search_path and not _is_library(entry)]
            sys.path[:] = [entry for entry in sys.path if entry not in self.search_path]
            self._withdraw_from_keras(registered)

    def _owns(self, name: str, module: object) -> bool:
        if name in self.paths or type(module) is not ModuleType or name.partition(".")[0] == "pipeline":
            return name in self.paths
        file = vars(module).get("__file__")
        folders = list(vars(module).get("__path__", ())) if file is None else []
        return not is_installed(file) if isinstance(file, str) else bool(folders) and not any(map(_is_library, folders))

    def _withdraw_from_keras(self, before: dict[str, Any]) -> None:
        registry = _keras_registry()
        self.registered = {key: each for key, each in registry.items() if each.__module__ in self.modules}
        self.registered = {key: each for key, each in self.registered.items() if each is not before.get(key)}
        for key in self.registered:
            del registry[key]
        registry.update({key: before[key] for key in self.registered if key in before})


def _is_library(folder: Any) -> bool:
    return is_installed(str(Path(folder, "__init__.py")))


def _keras_registry() -> dict[str, Any]:
    keras = sys.modules.get("keras")
    return keras.saving.get_custom_objects() if keras else {}


_importers: LRUCache[tuple[str, ...], _Importer] = LRUCache(_KEPT)
_one_at_a_time = threading.RLock()  # sys.modules belongs to the whole process


def _importer_of(code: Code) -> _Importer:
    if (key := (code.digest, code.folder, code.run)) not in _importers:
        _importers[key] = _Importer(code)
    return _importers[key]


@contextmanager
def running(code: Code) -> Iterator[None]:
    """Within the block, the names of `code`'s modules mean those modules. Outside it, the process has its own."""
    with _one_at_a_time:
        if (importer := _importer_of(code)) in sys.meta_path:
            yield
        else:
            with importer.installed():
                yield


def load(code: Code) -> ModuleType:
    """`code`'s module, imported once. Use inside `running`."""
    return sys.modules.get(code.module) or _import_without_training(code)


def other_sources(code: Code) -> dict[str, bytes]:
    """The source of the user's modules that `code` has imported from elsewhere on the path. Use outside `running`."""
    importer = _importer_of(code)
    files = {name: vars(module).get("__file__") for name, module in importer.modules.items()}
    return {name: Path(file).read_bytes() for name, file in files.items() if file and name not in importer.paths}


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
