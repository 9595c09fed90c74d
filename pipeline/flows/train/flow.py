"""Training: read, try the model on held-out rows, fit it on all rows, and publish it as a new version."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from pipeline.data.io.precedent import NO_PRECEDENT, Precedent
from pipeline.errors import RunError
from pipeline.execution.session import Session
from pipeline.flows.commands import NO_INPUTS, Inputs
from pipeline.flows.inputs import load_experiment
from pipeline.flows.metrics import metrics_for
from pipeline.flows.train.candidate import Candidate
from pipeline.messages import listed
from pipeline.models.chain import Chain
from pipeline.records import SUMMARY_FORMAT, Decision, HeldOut, Timings, TrainSummary
from pipeline.serving.predictor import Predictor, predict_in_order
from pipeline.spec.settings import Train
from pipeline.store.model_store import Store
from pipeline.store.model_version import Draft


def read_candidate(
    settings: Train, chain: Chain, session: Session, inputs: Inputs = NO_INPUTS, precedent: Precedent = NO_PRECEDENT
) -> Candidate:
    shuffled = not settings.time
    experiment, rows = load_experiment(
        settings, [chain], inputs, session.warn, session, shuffled=shuffled, precedent=precedent
    )
    return Candidate(session, experiment, rows, metrics_for(settings, experiment.dataset, inputs.metrics, session))


def train(candidate: Candidate, store: Store, reason: str = "trained on request") -> TrainSummary:
    candidate.release_rows()
    with drafting(store) as draft:
        trials = [trial for trial in map(candidate.hold_out, candidate.groups) if trial]
        candidate.fit(trials, candidate.groups, draft)
        if not draft.groups:
            error = next(iter(candidate.failures.values()))
            raise RunError(f"No model could be fitted, so the store is as it was. {error.rstrip('.')}.")
        held_out = {by: candidate.held_out(by) for by in draft.groups}
        publish(candidate, store, draft, held_out)
    if unscored := [by for by in candidate.trial_failures if by in held_out]:
        where = "" if unscored == [None] else f" for {listed(map(str, unscored))}"
        error = candidate.trial_failures[unscored[0]].rstrip(".")
        candidate.session.warn(f"The model is stored without a score{where}, because its held-out fit failed. {error}.")
    if behind := [by for by, record in held_out.items() if record and not record["ahead"] and by not in unscored]:
        where = "" if behind == [None] else f" in {len(behind):,} of {len(held_out):,} groups"
        candidate.session.warn(f"On held-out rows the model is not clearly better than a constant{where}.")
    return conclude(candidate, store, {"status": "promoted", "reason": reason})


@contextmanager
def drafting(store: Store) -> Iterator[Draft]:
    with store.drafting() as folder, closing(Draft(folder, store.next_version())) as draft:
        yield draft


def publish(candidate: Candidate, store: Store, draft: Draft, held_out: Mapping[str | None, HeldOut]) -> None:
    """Make the draft current, once a worker has predicted with it from nothing but its files."""
    trained = [by for by, group in draft.groups.items() if group.trained == draft.number]
    if candidate.search:
        draft.keep(candidate.search)
    version = draft.finish(held_out, {**candidate.provenance(trained), "previous": store.current()})
    sample = candidate.input_rows(candidate.first_rows(trained[0]))
    predictor = Predictor(version, candidate.experiment.settings.backend, trust_code=version.manifest["needs_code"])
    list(predict_in_order(candidate.session, predictor, iter([sample])))
    store.publish(draft.folder, draft.number)
    store.promote(draft.number)


def conclude(candidate: Candidate, store: Store, decision: Decision) -> TrainSummary:
    """Log the decision, and return the summary."""
    session, dataset, models = candidate.session, candidate.dataset, candidate.models(candidate.trials)
    if candidate.failures and dataset.schema.by:
        session.warn(f"The fit failed for {'/'.join(dataset.schema.by)} {listed(map(str, candidate.failures))}.")
    version = store.current()
    # Without the fingerprint, the next run tries again instead of finding nothing changed.
    identity = {"fingerprint": None if candidate.failures else candidate.fingerprint, "build": candidate.build}
    store.record({"version": version, "metric": candidate.metric, "models": models, **decision, **identity})
    timings = candidate.runner.timings() if models[candidate.chain.name]["fits"] else Timings(stages=[], gpus=[])
    return {
        "format": SUMMARY_FORMAT,
        "store": str(store.path),
        "task": dataset.schema.task,
        "rows": len(dataset),
        "version": version,
        "metric": candidate.metric,
        "models": models,
        **decision,
        "columns": dataset.roles,
        "skipped_groups": candidate.skipped,
        "failed_groups": {by: error for by, error in candidate.failures.items() if by is not None},
        **timings,
        **session.closing_keys(),
    }
