"""`models export`: a version as ordinary files, with a short script that needs no manyfit."""

import json
import re
import shutil
import uuid
from importlib.resources import files
from pathlib import Path
from typing import Any

from pipeline import spreadsheets
from pipeline.cluster.work import Job, Lost, Step
from pipeline.data import delimited, numbers
from pipeline.data.cells import MISSING_LABELS, MISSING_VALUES
from pipeline.errors import InputError, RunError, nearest
from pipeline.flows.session import SUMMARY_FORMAT, Session
from pipeline.spec.settings import Export
from pipeline.stages.exporting import Exporter
from pipeline.store.model_store import FORMAT
from pipeline.store.model_version import Version


def run(settings: Export, version: Version, session: Session) -> dict[str, Any]:
    version.require_trust(settings.trust_code)
    out, groups = settings.out, _chosen(settings, version)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Give --out a new folder.")
    workers = session.start()
    shared = workers.share(Exporter(version, session.placement.backend, settings.trust_code))
    # A --by value is text of any kind, so a folder is known by its number, with the value only as a hint.
    folders = {
        by: "." if by is None else f"{n}-{re.sub(r'[^A-Za-z0-9]+', '_', by)[:40]}" for n, by in enumerate(groups)
    }
    jobs = (Job([Step("export", "PREP", "CPU", Exporter.files, (shared, by))], by) for by in groups)
    draft = out.resolve().with_name(f".{out.resolve().name}.{uuid.uuid4().hex[:8]}.part")
    try:
        for done, (job, written) in enumerate(workers.run(lambda: next(jobs, None)), 1):
            if isinstance(written, Lost):
                raise RunError(f"Exporting ended its worker: {written.detail}.")
            _write(draft / folders[job.label], written)
            session.observer.progress("models", done, None)
        index = _index(version, folders)
        script = files("pipeline.store").joinpath("exported_predict.py").read_bytes()
        _write(draft, {"index.json": json.dumps(index, indent=1).encode(), "predict.py": script})
        if out.exists():
            out.rmdir()
        draft.rename(out)
    except OSError as error:
        raise RunError(f"Cannot write {out} ({error}). Check its permissions and free space.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return {"format": SUMMARY_FORMAT, "out": str(out), "version": version.number, "groups": len(groups)}


def _index(version: Version, folders: dict[str | None, str]) -> dict[str, Any]:
    """index.json: where each model is, and the rules by which the script reads cells as `predict` does."""
    schema, settings = next(iter(version.recipes.values())).schema, version.manifest["settings"]
    features = [column for recipe in version.recipes.values() for column in recipe.schema.features]
    return {
        "format": FORMAT,
        "by": schema.by_setting,
        "folders": {by or "": folder for by, folder in folders.items()},
        "separator": delimited.separator_pattern(settings["separator"]),
        "header": settings.get("header", True),
        "encoding": settings["encoding"] or "utf-8-sig",
        "percentages": sorted({each.name for each in features if each.unit == "%"}),
        "missing_labels": sorted(MISSING_LABELS),
        "missing_values": sorted(MISSING_VALUES),
        "respellings": numbers.respellings(numbers.UNITS),
        "formula": spreadsheets.FORMULA,
        "signed_number": spreadsheets.NUMBER,
    }


def _chosen(settings: Export, version: Version) -> list[str | None]:
    if missing := [by for by in settings.by if by not in version.groups]:
        hint = nearest(missing[0], filter(None, version.groups)) or "It has one model: leave out --by."
        raise InputError(f"Version {version.number} has no model for {missing[0]!r}. {hint}")
    return list(dict.fromkeys(settings.by or version.groups))


def _write(folder: Path, contents: dict[str, bytes]) -> None:
    for name, data in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
