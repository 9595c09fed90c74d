"""Looking after a store: `models list` and `models rollback`."""

from typing import Any

from pipeline.errors import InputError
from pipeline.records import SUMMARY_FORMAT
from pipeline.spec.settings import Rollback, Versions
from pipeline.store.model_store import Store


def list_versions(settings: Versions) -> dict[str, Any]:
    store = Store(settings.store)
    current, versions = store.current(), []
    for number in store.versions():
        try:
            about = {key: value for key, value in store.manifest(number).items() if key != "files"}
        except InputError as error:
            about = {"version": number, "error": str(error)}
        versions.append(about | {"current": number == current})
    return {"format": SUMMARY_FORMAT, "store": str(store.path), "current": current, "versions": versions}


def roll_back(settings: Rollback) -> dict[str, Any]:
    """Make `version` current; by default, the one that the current version replaced."""
    from pipeline.store.model_version import Version

    path, version = settings.store, settings.version
    Store(path)  # so that a mistyped path is not made into a store
    with Store.writing(path) as store:
        if version is None and (version := store.manifest(store.resolve(None)).get("previous")) is None:
            raise InputError("The current version replaced no other. Name one with --version.")
        Version.read(store, version)  # never switch to a damaged one
        store.promote(version)
        decision = {"status": "rolled back", "reason": "on request", "version": version}
        store.record(decision)
    return {"format": SUMMARY_FORMAT, "store": str(path), **decision}
