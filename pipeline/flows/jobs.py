"""The way into each flow. Each refuses what it can, starts the workers, and only then imports the rest.

The workers' import of Keras is the longest part of a short run, so it must overlap our own import of pandas.
"""

import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.flows.session import Observer, Session
from pipeline.models.chain import Chain, configure, parse_chain
from pipeline.runtime import importing
from pipeline.spec.settings import Cv, Export, Fitting, Placement, Predict, Retrain, Train
from pipeline.store.model_store import Store

Summary = dict[str, Any]


def chains_of(settings: Fitting, folder: Path) -> list[Chain]:
    return configure(
        [parse_chain(text, folder) for text in settings.model], settings.set, getattr(settings, "grid", {})
    )


def cv(settings: Cv, folder: Path, observer: Observer) -> Summary:
    if settings.data is None:
        if settings.target:
            raise InputError("--target needs a table. Name one first: manyfit cv DATA --target COLUMN.")
        observer.notice("No table was given, so this is a demonstration on scikit-learn's diabetes data.")
        models = settings.model if settings.given("model") else ("mlp", "ridge")
        settings = settings.model_copy(update={"target": ("progression",), "model": models})
    chains = chains_of(settings, folder)
    with Session(settings, observer) as session:
        session.start_for(chains, most_workers(settings, chains))
        with importing():
            from pipeline.flows.cv import flow

        return flow.run(settings, chains, session)


def most_workers(settings: Cv, chains: Sequence[Chain]) -> int | None:
    """With fewer fits than cores, fewer workers get more threads each."""
    if settings.by or settings.splits_file:
        return None
    return len(chains) * ((settings.folds or 0) * settings.repeats or (5 if settings.time else settings.splits))


def train(settings: Train, folder: Path, observer: Observer) -> Summary:
    [chain] = chains_of(settings, folder)
    with Store.writing(settings.store) as store, Session(settings, observer) as session:
        session.start_for([chain], None if settings.by else 2)
        with importing():
            from pipeline.flows.train import flow

        return flow.run(settings, chain, store, session)


def retrain(settings: Retrain, folder: Path, observer: Observer) -> Summary:
    """Workers start only if there turns out to be something to train."""
    [chain] = chains_of(settings, folder)
    with Store.writing(settings.store) as store, Session(settings, observer) as session:
        with importing():
            from pipeline.flows.retrain import flow

        return flow.run(settings, chain, store, session)


def predict(settings: Predict, folder: Path, observer: Observer) -> Summary:
    store = Store(settings.store)
    number = store.resolve(settings.version)  # once, so that a promotion meanwhile changes nothing
    manifest = store.manifest(number)
    if not settings.given("backend"):
        settings = settings.model_copy(update={"backend": backend_for(manifest)})
    with Session(settings, observer) as session:
        session.start(["keras" if "keras" in manifest.get("libraries", ()) else "sklearn"])
        with importing():
            from pipeline.flows.predict import flow
        from pipeline.store.model_version import Version

        return flow.run(settings, Version.read(store, number), session)


def backend_for(manifest: dict[str, Any]) -> str:
    """The backend that this process already runs, else the one that trained the version, else what is installed."""
    if keras := sys.modules.get("keras"):
        return keras.backend.backend()
    preferred = [manifest.get("backend", "tensorflow"), "tensorflow", "jax"]
    return next((name for name in preferred if find_spec(name)), preferred[0])


def export(settings: Export, folder: Path, observer: Observer) -> Summary:
    store = Store(settings.store)
    manifest = store.manifest(number := store.resolve(settings.version))
    placement = Placement.model_validate({"backend": backend_for(manifest), "gpus": "none", "dashboard": "none"})
    with Session(placement, observer) as session:
        session.start(most_workers=1)
        from pipeline.flows import exporting
        from pipeline.store.model_version import Version

        return exporting.run(settings, Version.read(store, number), session)
