"""Importing a user's model file from memory, wherever it is needed.

Workers therefore need no shared filesystem, and an edited file, being other text, is never served from a cache.
"""

import linecache
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path, PurePosixPath
from types import FrameType, ModuleType
from typing import Any

from cachetools import LRUCache

from pipeline.base.installed import is_installed
from pipeline.base.messages import nearest
from pipeline.errors import InputError, describe
from pipeline.models.sources import Code

_GUARD = "Keep only definitions at the top level, and put the rest under `if __name__ == '__main__':`."
_SUPPLY = "Install it wherever the workers run or, if it lies beside that file, name it in an `import` statement."
_KEPT = 8  # versions of users' code that a warm worker keeps imported


class _Importer(MetaPathFinder, Loader):
    """Serves one Code's modules, and holds them while others, perhaps of the same names, are in use."""

    def __init__(self, code: Code) -> None:
        self.code = code  # with any files that turn out to be imported too
        self.imports = code.imports  # not in `find_spec`: parsing may import a module, which would ask us again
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
        if name not in self.paths and not self._is_on_disk(name):
            return None
        spec = ModuleSpec(name, self, origin=self._origin(name), is_package=self.paths[name].endswith("__init__.py"))
        if spec.submodule_search_locations is not None and Path(self.code.folder).is_absolute():
            spec.submodule_search_locations.append(str(Path(self._origin(name)).parent))
        return spec

    def _is_on_disk(self, name: str) -> bool:
        """Whether it is a module beside the others that was not gathered, since its name is computed."""
        top = name.partition(".")[0]
        is_users = top in self.paths if top != name else name in self.imports and name != "pipeline"
        stem = name.replace(".", "/")
        for file in (f"{stem}/__init__.py", f"{stem}.py") if is_users else ():
            if self.code.on_disk(file) is not None:
                self.paths[name] = file
                return True
        return False

    def exec_module(self, module: ModuleType) -> None:
        module.__file__ = self._origin(module.__name__)
        file = self.paths[module.__name__]
        if file not in self.code.files and (late := self.code.on_disk(file)) is not None:
            self.code = self.code.with_files({file: late})
            self.imports = self.code.imports
        source = self.code.files.get(file, "")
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


def late_files(code: Code) -> dict[str, str]:
    """The sources that `code` has imported in this process, beyond those that were gathered."""
    return {name: source for name, source in _importer_of(code).code.files.items() if name not in code.files}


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
        raise InputError(f"{code.entry} needs {error.name!r}. {_SUPPLY}") from None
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
