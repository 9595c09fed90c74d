"""The way into each flow, for the command line and the API alike.

Each starts the workers, and only then imports the rest. The workers' import of Keras is the longest part of a short
run, so it must overlap our own import of pandas.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from pipeline.base.threads import importing
from pipeline.cluster.jobs import Library
from pipeline.errors import InputError, Refusal, RunError
from pipeline.execution.session import Observer, Session
from pipeline.execution.small_jobs import is_small_prediction, needs_no_worker, seems_small
from pipeline.models.chain import NETWORKS, Chain, require_stages
from pipeline.spec.arguments import NO_ARGUMENTS, Arguments
from pipeline.spec.settings import FOLDS, Cv, Export, Fitting, Placement, Predict, Retrain, Train
from pipeline.spec.summaries import Manifest, TrainSummary
from pipeline.store.model_store import Store, backend_for, needs_keras

if TYPE_CHECKING:
    from pipeline.flows.cv.flow import CvResult


_TO_FIT = ("pipeline.execution.inspection", "pipeline.execution.stacks", "pipeline.stages.dense")
_PLANS = {Cv: "pipeline.flows.cv.plan", Train: "pipeline.flows.train.plan", Retrain: "pipeline.flows.retrain.plan"}


def cv(settings: Cv, chains: Sequence[Chain], session: Session, arguments: Arguments) -> "CvResult":
    _check_spaces(chains, settings)
    are_given = settings.splits_file or arguments.cv is not None
    if any(chain.is_blend for chain in chains) and not (are_given or settings.given("splits", "test_size", "folds")):
        settings = settings.model_copy(update={"folds": FOLDS})
    fits = None if are_given or _has_many_fits(settings, chains) else len(chains) * settings.split_count
    session.expect(_libraries_to_fit(settings, chains), fits, small=seems_small(settings, chains, arguments)).start()
    with importing():
        from pipeline.flows.cv import flow

    return flow.run(settings, chains, session, arguments)


def train(settings: Train, chain: Chain, session: Session, arguments: Arguments = NO_ARGUMENTS) -> TrainSummary:
    with Store.writing(settings.store) as store:
        _expect_training(settings, chain, session, arguments).start()
        with importing():
            from pipeline.flows.train import flow

        return flow.run(settings, chain, store, session, arguments)


def retrain(
    settings: Retrain, chain: Chain, session: Session, arguments: Arguments = NO_ARGUMENTS, kept: str = ""
) -> TrainSummary:
    """`kept` tells which of the settings are the store's."""
    if kept:
        session.notify(kept)
    with nullcontext(Store.if_made(settings.store)) if settings.dry_run else Store.writing(settings.store) as store:
        _expect_training(settings, chain, session, arguments, _has_a_light_champion(store))
        with importing():
            from pipeline.flows.retrain import flow

        return flow.run(settings, chain, store, session, arguments)


def predict(settings: Predict, observer: Observer) -> dict[str, Any]:
    store = Store(settings.store)
    with store.reading(settings.version) as number:
        manifest = store.manifest(number)
        if not settings.given("backend"):
            settings = settings.model_copy(update={"backend": backend_for(manifest)})
        with Session(settings, observer) as session:
            session.expect(_libraries_to_predict(manifest), small=is_small_prediction(manifest, settings.data)).start()
            with importing():
                from pipeline.flows.predict import flow
                from pipeline.store.model_version import Version

            return flow.run(settings, Version.read(store, number), session)


def export(settings: Export, observer: Observer) -> dict[str, Any]:
    store = Store(settings.store)
    with store.reading(settings.version) as number:
        backend = backend_for(store.manifest(number))
        placement = Placement.model_validate({"backend": backend, "gpus": "none", "dashboard": "none"})
        with Session(placement, observer) as session:
            session.expect([], 1).start()
            from pipeline.flows import export
            from pipeline.store.model_version import Version

            return export.run(settings, Version.read(store, number), session)


def raise_for_failures(summary: Mapping[str, Any]) -> None:
    for name, model in summary.get("models", {}).items():
        if model["failed"]:
            cause = model["errors"][0]["message"]
            raise RunError(f"{model['failed']:,} of {model['fits']:,} fits of {name} failed. {cause}")


def raise_for_alarm(settings: Retrain, summary: TrainSummary) -> None:
    if settings.strict and summary.get("alarm"):
        raise Refusal(f"The alarm is raised: {summary['alarm']}. Version {summary['version']} serves.")


def _check_spaces(chains: Sequence[Chain], settings: Fitting) -> None:
    """What can be refused before any model is built."""
    require_stages(chains, [name for name in settings.tune if "." in name])
    for option in ("set", "grid"):
        if both := [name for name in settings.tune if name in getattr(settings, option, ())]:
            raise InputError(f"{both[0]} is given by both --{option} and --tune. Remove one.")


def _expect_training(
    settings: Train, chain: Chain, session: Session, arguments: Arguments, may_be_small: bool = True
) -> Session:
    """A single model has two fits: without some held-out rows, and on all."""
    _check_spaces([chain], settings)
    most_workers = None if _has_many_fits(settings, [chain]) else 2
    small = may_be_small and seems_small(settings, [chain], arguments)
    return session.expect(_libraries_to_fit(settings, [chain]), most_workers, small=small)


def _has_many_fits(settings: Fitting, chains: Sequence[Chain]) -> bool:
    """For each split."""
    return bool(settings.by or settings.method) or any(chain.is_bagged for chain in chains)


def _has_a_light_champion(store: Store | None) -> bool:
    return not store or (number := store.serving()) is None or needs_no_worker(store.manifest(number))


def _libraries_to_fit(settings: Fitting, chains: Sequence[Chain]) -> list[Library]:
    """A guess. Whatever else a worker turns out to need, it imports then."""
    stages = [stage for chain in chains for stage in chain.stages]
    if settings.engine in ("auto", "native"):
        stages = [stage for stage in stages if not stage.is_builtin(*NETWORKS)]
    libraries = [*_TO_FIT, _PLANS[type(settings)]]
    if any(stage.uses_keras for stage in stages):
        libraries += ["keras", "pipeline.training.keras.engines.catalogue", "pipeline.training.keras.serialization"]
        libraries.append("pipeline.training.keras.footprint")
    if any("torch" in stage.imports for stage in stages):
        libraries += ["pipeline.training.pytorch.engines", "torch._dynamo"]  # the first optimizer imports the latter
    if not all(stage.is_network_alone for stage in stages):
        libraries.append("sklearn.linear_model")
    return libraries


def _libraries_to_predict(manifest: Manifest) -> list[Library]:
    libraries = ["pipeline.serving.predictor", "pipeline.stages.dense"]
    if needs_keras(manifest):
        libraries.append("keras")
    if "estimator" in manifest["kinds"]:
        libraries.append("sklearn.linear_model")
    return libraries
