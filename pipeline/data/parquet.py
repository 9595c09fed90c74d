"""A Parquet file, or a folder of them, as blocks that keep their types."""

import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.headers import column_names
from pipeline.data.wording import Warn, listed
from pipeline.errors import InputError

_BLOCK_ROWS = 65_536
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_parquet(path: Path, warn: Warn) -> Iterator[pa.Table]:
    """Files are read one at a time: a dataset scan reads ahead of its consumer without bound."""
    files = _files(path) if path.is_dir() else {path: {}}
    schemas = {file: _schema(file, keys) for file, keys in files.items()}
    first = next(iter(schemas.values()))
    for file, schema in schemas.items():
        if different := set(schema.names) ^ set(first.names):
            raise InputError(f"{file} and the folder's other files differ in {listed(sorted(different))}. Move it out.")
    unified = pa.unify_schemas(list(schemas.values()), promote_options="permissive") if len(files) > 1 else first
    named = pa.schema(zip(column_names(unified.names, warn), unified.types, strict=True))
    yield named.empty_table()
    for file, keys in files.items():
        with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as source:
            for batch in source.iter_batches(_BLOCK_ROWS, use_threads=False):
                block = pa.Table.from_batches([batch])
                for name in [name for name in keys if name not in block.column_names]:
                    block = block.append_column(name, pa.repeat(pa.scalar(keys[name], pa.string()), len(block)))
                if block.column_names != unified.names:
                    block = block.select(unified.names)
                yield block.rename_columns(named.names).cast(named)


def _schema(file: Path, keys: dict[str, str | None]) -> pa.Schema:
    stored = pq.read_schema(file)
    types = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in stored.types]
    partitions = [(name, pa.string()) for name in keys if name not in stored.names]
    return pa.schema([*zip(stored.names, types, strict=True), *partitions])


def _files(folder: Path) -> dict[Path, dict[str, str | None]]:
    """Each data file with its `key=value` folders, as text; part.2 comes before part.10."""
    found = {}
    for file in sorted(folder.rglob("*"), key=lambda file: re.sub(r"\d+", lambda m: m[0].zfill(20), file.as_posix())):
        parts = file.relative_to(folder).parts
        hidden = any(part.startswith((".", "_")) and "=" not in part for part in parts)
        if file.is_file() and not hidden and is_parquet(file, unnamed_too=True):
            pairs = [map(unquote, part.split("=", 1)) for part in parts[:-1] if "=" in part]
            found[file] = {key: None if value == _HIVE_NULL else value for key, value in pairs}
    if not found:
        raise InputError(f"The folder {folder} holds no Parquet files. Give the path of the table itself.")
    return found


def is_parquet(file: Path, *, unnamed_too: bool = False) -> bool:
    return file.suffix.lower() in (".parquet", ".parq", ".pq") or (unnamed_too and not file.suffix)
