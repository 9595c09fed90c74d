"""Looking after a store: `models list` and `models rollback`."""

from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.store.model_store import FORMAT, Store


def list_versions(path: Path) -> dict[str, Any]:
    store = Store(path)
    current, versions = store.current(), []
    for number in store.versions():
        try:
            about = {key: value for key, value in store.manifest(number).items() if key != "files"}
        except InputError as error:
            about = {"version": number, "error": str(error)}
        versions.append(about | {"current": number == current})
    return {"format": FORMAT, "store": str(path), "current": current, "versions": versions}


def roll_back(path: Path, version: int | None) -> dict[str, Any]:
    """Make `version` current; by default, the one that the current version replaced."""
    from pipeline.store.model_version import Version

    Store(path)  # so that a mistyped path is not made into a store
    with Store.writing(path) as store:
        if version is None and (version := store.manifest(store.resolve(None)).get("previous")) is None:
            raise InputError("The current version replaced no other. Name one with --version.")
        Version.read(store, version)  # never switch to a damaged one
        store.promote(version)
        decision = {"status": "rolled back", "reason": "on request", "version": version}
        store.record(decision)
    return {"format": FORMAT, "store": str(path), **decision}
