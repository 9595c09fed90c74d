"""Training: read, try the model on held-out rows, fit it on all rows, and publish it as a new version."""

from collections.abc import Callable, Mapping

from pipeline.data.io.precedent import NO_PRECEDENT, Precedent
from pipeline.errors import RunError
from pipeline.execution.session import Session
from pipeline.flows.commands import NO_INPUTS, Inputs
from pipeline.flows.inputs import load_experiment
from pipeline.flows.metrics import metrics_for
from pipeline.flows.train.candidate import Candidate
from pipeline.messages import listed
from pipeline.models.chain import Chain
from pipeline.records import SUMMARY_FORMAT, Decision, ModelSummary, Provenance, Timings, TrainSummary
from pipeline.serving.pieces import predict_in_order
from pipeline.serving.predictor import Predictor
from pipeline.spec.settings import Placement, Retrain, Train
from pipeline.store.draft import Draft, drafting
from pipeline.store.group_records import History
from pipeline.store.model_store import Store
from pipeline.store.recipe import jsonable

Models = dict[str, ModelSummary]
_NOT_THE_MODELS = {"data", "model", "store", "quiet", *Placement.model_fields}
_NOT_THE_MODELS |= Retrain.model_fields.keys() - Train.model_fields.keys()


def read_candidate(
    settings: Train, chain: Chain, session: Session, inputs: Inputs = NO_INPUTS, precedent: Precedent = NO_PRECEDENT
) -> Candidate:
    shuffled = not settings.time
    experiment, rows = load_experiment(
        settings, [chain], inputs, session.warn, session, shuffled=shuffled, precedent=precedent
    )
    return Candidate(session, experiment, rows, metrics_for(settings, experiment.dataset, inputs.metrics, session))


def train(candidate: Candidate, store: Store, reason: str = "trained on request") -> TrainSummary:
    candidate.rows.release(candidate.groups)
    with drafting(store) as draft:
        trials = [trial for trial in map(candidate.hold_out, candidate.groups) if trial]
        candidate.prepare(candidate.groups, trials, draft.number)
        candidate.fit(trials, candidate.groups, draft)
        if not draft.trained:
            error = next(iter(candidate.failures.values()))
            raise RunError(f"No model could be fitted, so the store is as it was. {error.rstrip('.')}.")
        models = publish(candidate, store, draft, candidate.history)
    held_out = {by: candidate.held_out(candidate.trials.get(by)) for by in draft.trained}
    if unscored := [by for by in candidate.trial_failures if by in held_out]:
        where = "" if unscored == [None] else f" for {listed(map(str, unscored))}"
        error = candidate.trial_failures[unscored[0]].rstrip(".")
        candidate.session.warn(f"The model is stored without a score{where}, because its held-out fit failed. {error}.")
    if behind := [by for by, record in held_out.items() if record and not record["ahead"] and by not in unscored]:
        where = "" if behind == [None] else f" in {len(behind):,} of {len(held_out):,} groups"
        candidate.session.warn(f"On held-out rows the model is not clearly better than a constant{where}.")
    return conclude(candidate, store, {"status": "promoted", "reason": reason}, models)


def publish(candidate: Candidate, store: Store, draft: Draft, history: Callable[[str | None], History]) -> Models:
    """Make the draft current, once a worker has predicted with it from nothing but its files. Returns its scores."""
    models = candidate.models(draft.trained)
    provenance = _provenance(candidate, models)
    provenance |= {"previous": store.current(), "trained": len(draft.trained)}
    version = draft.finish(history, provenance, candidate.fitter.search)
    sample = candidate.rows.as_given(candidate.rows.first(draft.trained[0]))
    predictor = Predictor(version, candidate.experiment.settings.backend, trust_code=version.manifest["needs_code"])
    list(predict_in_order(candidate.session, predictor, iter([sample])))
    store.publish(draft.folder, draft.number)
    store.promote(draft.number)
    return models


def conclude(candidate: Candidate, store: Store | None, decision: Decision, models: Models) -> TrainSummary:
    """Log the decision, unless this is a dry run, and return the summary."""
    session, dataset, settings = candidate.session, candidate.dataset, candidate.experiment.settings
    assert isinstance(settings, Train)
    if candidate.failures and dataset.schema.by:
        session.warn(f"The fit failed for {'/'.join(dataset.schema.by)} {listed(map(str, candidate.failures))}.")
    version, is_dry = store.current() if store else None, getattr(settings, "dry_run", False)
    if store and not is_dry:
        logged = {"version": version, "metric": candidate.metric, "models": models, **_briefly(decision)}
        store.record(logged | {"fingerprint": _settled_fingerprint(candidate), "build": candidate.build})
    has_fitted = models[candidate.chain.name]["fits"]
    summary: TrainSummary = {
        "format": SUMMARY_FORMAT,
        "store": str(settings.store),
        "task": dataset.schema.task,
        "rows": len(dataset),
        "version": version,
        "metric": candidate.metric,
        "models": models,
        **decision,
        "columns": dataset.roles,
        "skipped_groups": candidate.skipped,
        "failed_groups": {by: error for by, error in candidate.failures.items() if by is not None},
        **(candidate.fitter.runner.timings() if has_fitted else Timings(stages=[], gpus=[])),
        **session.closing_keys(),
    }
    if is_dry:
        summary["dry_run"] = True
    return summary


def _briefly(decision: Decision) -> Mapping[str, object]:
    """Without the groups that have not changed, which may be very many."""
    if "groups" not in decision:
        return decision
    return {
        **decision,
        "groups": {by: each for by, each in decision["groups"].items() if each["status"] != "unchanged"},
    }


def _settled_fingerprint(candidate: Candidate) -> str | None:
    """Without one, the next run tries again instead of finding nothing changed."""
    return None if candidate.failures else candidate.fingerprint


def _provenance(candidate: Candidate, models: Models) -> Provenance:
    settings, dataset = candidate.experiment.settings, candidate.dataset
    provenance: Provenance = {
        "model": candidate.chain.name,
        "fingerprint": _settled_fingerprint(candidate),
        "build": candidate.build,
        "data": {"name": settings.data and settings.data.name, "rows": len(dataset)}
        | {"fingerprint": dataset.fingerprint()},
        "settings": jsonable(settings.model_dump(exclude=_NOT_THE_MODELS) | {"by": dataset.schema.by_setting}),
        "backend": settings.backend,
        "metric": candidate.metric,
        "scores": {name: {key: each["mean"] for key, each in own["metrics"].items()} for name, own in models.items()},
        "warnings": candidate.session.routine_warnings,
    }
    if search := candidate.fitter.search:
        provenance["search"] = search.record
    return provenance
