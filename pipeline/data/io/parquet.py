"""A Parquet file, or a folder of them, as blocks that keep their types."""

import base64
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.data.io.headers import column_names
from pipeline.errors import InputError
from pipeline.messages import Warn, listed

_BLOCK_ROWS = 65_536
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_MAGIC = b"PAR1"
# Tables whose folder keeps the files of deleted and replaced rows. Only their log says which files count.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi", "metadata/*.metadata.json": "Iceberg"}


def read_parquet(path: Path, warn: Warn, int96_unit: str) -> Iterator[pa.Table]:
    """Files are read one at a time: a dataset scan reads ahead of its consumer without bound.

    The first block's metadata lists the columns that were saved as categories.
    """
    files = _parts(path, warn) if path.is_dir() else {path: {}}
    schemas = {file: _schema(file, keys, int96_unit) for file, keys in files.items()}
    first = next(iter(schemas.values()))
    for file, schema in schemas.items():
        if different := set(schema.names) ^ set(first.names):
            raise InputError(f"{file} and the folder's other files differ in {listed(sorted(different))}. Move it out.")
    unified = pa.unify_schemas(list(schemas.values()), promote_options="permissive") if len(files) > 1 else first
    named = pa.schema(zip(column_names(unified.names, warn), unified.types, strict=True))
    saved_as_categories = _categorical(next(iter(files)))
    categorical = [name for name, own in zip(named.names, unified.names, strict=True) if own in saved_as_categories]
    yield named.with_metadata({"categorical": json.dumps(categorical)}).empty_table()
    for file, keys in files.items():
        with _open(file, int96_unit) as source:
            for batch in source.iter_batches(_BLOCK_ROWS, use_threads=False):
                block = pa.Table.from_batches([batch])
                for name in [name for name in keys if name not in block.column_names]:
                    block = block.append_column(name, pa.repeat(pa.scalar(keys[name], pa.string()), len(block)))
                if block.column_names != unified.names:
                    block = block.select(unified.names)
                yield block.rename_columns(named.names).cast(named)


def is_parquet(file: Path) -> bool:
    """By its name, so that a torn file is reported; otherwise by its content, as for `part-0.c000`."""
    if file.suffix.lower() in (".parquet", ".parq", ".pq"):
        return True
    if not file.is_file():  # to look into a pipe would use up its first bytes
        return False
    with file.open("rb") as content:
        start = content.read(len(_MAGIC) + 1)
    return start.startswith(_MAGIC) and start[len(_MAGIC) :] < b" " and not start.endswith((b"\t", b"\r", b"\n"))


def files_in(folder: Path) -> list[Path]:
    """The files that are not hidden, at any depth and through links. part.2 comes before part.10."""
    import pyarrow.dataset

    root = folder.absolute()
    discovered = pyarrow.dataset.dataset(root, schema=pa.schema([]), format="parquet", ignore_prefixes=["."])
    once = {os.path.realpath(file): Path(file).relative_to(root) for file in sorted(discovered.files, reverse=True)}
    found = [folder / file for file in once.values() if not _is_hidden(file)]
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.as_posix()))


def _is_hidden(path: Path) -> bool:
    """Arrow's own rule for `_` would also hide a partition such as `_day=1`."""
    return any(name.startswith("_") and "=" not in name for name in path.parts)


def _open(file: Path, int96_unit: str) -> pq.ParquetFile:
    return pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=int96_unit)


def _schema(file: Path, keys: dict[str, str | None], int96_unit: str) -> pa.Schema:
    with _open(file, int96_unit) as source:
        stored = source.schema_arrow
    types = [kind.value_type if pa.types.is_dictionary(kind) else kind for kind in stored.types]
    partitions = [(name, pa.string()) for name in keys if name not in stored.names]
    return pa.schema([*zip(stored.names, types, strict=True), *partitions])


def _categorical(file: Path) -> set[str]:
    """Arrow gives categories of numbers back as plain numbers. Only the schema that it saved still tells."""
    saved = (pq.read_metadata(file).metadata or {}).get(b"ARROW:schema")
    fields = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(saved))) if saved else ()
    return {field.name for field in fields if pa.types.is_dictionary(field.type)}


def _parts(folder: Path, warn: Warn) -> dict[Path, dict[str, str | None]]:
    """Each data file with its `key=value` folders, as text."""
    files = files_in(folder)
    _refuse_logged_tables(folder, files)
    found = {}
    for file in filter(is_parquet, files):
        pairs = [map(unquote, part.split("=", 1)) for part in file.relative_to(folder).parts[:-1] if "=" in part]
        found[file] = {key: None if value == _HIVE_NULL else value for key, value in pairs}
    if not found:
        raise InputError(f"The folder {folder} holds no Parquet files. Give the path of the table itself.")
    if others := [file.name for file in files if file not in found]:
        warn(f"Ignored {listed(others, 3)} in {folder}: only Parquet files are read from a folder.")
    endings = {file: re.sub(r"\d", "0", file.suffix) for file in found}
    [(usual, _)] = Counter(endings.values()).most_common(1)
    if odd := [file.name for file, ending in endings.items() if ending != usual]:
        warn(f"Read {listed(odd, 3)} as part of the table in {folder}. If that is a copy or a backup, move it out.")
    if (folder / "_temporary").is_dir():
        warn(f"{folder} has a folder '_temporary', so the job that writes it may not have finished.")
    return found


def _refuse_logged_tables(folder: Path, files: list[Path]) -> None:
    """The log may lie beside the files, or above a folder that is one partition of the table."""
    places = {parent for file in files for parent in file.parents if parent.is_relative_to(folder)}
    above = folder.resolve()
    while "=" in above.name or (above.name == "data" and (above.parent / "metadata").is_dir()):
        places.add(above := above.parent)
    for place in places:
        for pattern, kind in _LOGS.items():
            if any(place.glob(pattern)):
                raise InputError(
                    f"{place} is a {kind} table, whose Parquet files also hold rows that were deleted or replaced. "
                    f"Read it with {kind}'s own library, and pass that data frame or save it as plain Parquet."
                )
