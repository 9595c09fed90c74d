"""The script of an export, with a copy of each of our modules that it imports. So there is only one parser."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.base.hashing import digest

_PACKAGE = Path(__file__).parents[1]
_SCRIPT = "serving/script.py"
_OUR_IMPORT = re.compile(r"^(\s*from )pipeline\b", re.MULTILINE)


def bundle() -> dict[str, bytes]:
    """By path. The copies' package is named after their content, so that any two exports can share a process."""
    sources, waiting = {}, [_SCRIPT]
    while waiting:
        if (path := waiting.pop()) not in sources:
            sources[path] = (_PACKAGE / path).read_text(encoding="utf-8")
            waiting += _imported_by(sources[path])
    package = f"manyfit_{digest(sources)[:8]}"
    files = {f"{package}/{folder}/__init__.py": "" for path in sources for folder in Path(path).parents}
    files |= {f"{package}/{path}": _OUR_IMPORT.sub(rf"\1{package}", source) for path, source in sources.items()}
    files["predict.py"] = files.pop(f"{package}/{_SCRIPT}")
    return {Path(path).as_posix(): source.encode() for path, source in files.items()}


def _imported_by(source: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.module and node.module.partition(".")[0] == "pipeline":
            stem = node.module.replace(".", "/").removeprefix("pipeline/")
            is_package = (_PACKAGE / stem).is_dir()
            for path in [f"{stem}/{name.name}" for name in node.names] if is_package else [stem]:
                yield f"{path}/__init__.py" if (_PACKAGE / path).is_dir() else f"{path}.py"
