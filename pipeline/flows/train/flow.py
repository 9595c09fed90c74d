"""Training: read, try the model on held-out rows, fit it on all rows, and publish it as a new version."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from pipeline.data.columns import build_dataset
from pipeline.data.precedent import NO_PRECEDENT, Precedent
from pipeline.data.reading import read_table
from pipeline.data.wording import listed
from pipeline.errors import RunError
from pipeline.flows.predict.flow import predict_in_order
from pipeline.flows.session import SUMMARY_FORMAT, Session
from pipeline.flows.train.candidate import Candidate
from pipeline.models.chain import Chain, with_baseline
from pipeline.spec.settings import Train
from pipeline.stages.records import Study
from pipeline.stages.serving import Server
from pipeline.store.model_store import Store
from pipeline.store.model_version import Draft


def run(settings: Train, chain: Chain, store: Store, session: Session) -> dict[str, Any]:
    return train(read_candidate(settings, chain, session), store)


def read_candidate(settings: Train, chain: Chain, session: Session, precedent: Precedent = NO_PRECEDENT) -> Candidate:
    frame = read_table(settings, session.warn, precedent)
    dataset = build_dataset(frame, settings, session.warn, shuffled=not settings.time)
    return Candidate(session, Study(dataset, with_baseline([chain]), settings), frame)


def train(candidate: Candidate, store: Store, reason: str = "trained on request") -> dict[str, Any]:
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


def publish(candidate: Candidate, store: Store, draft: Draft, held_out: Mapping[str | None, dict[str, Any]]) -> None:
    """Make the draft current, once a worker has predicted with it from nothing but its files."""
    trained = [by for by, group in draft.groups.items() if group.trained == draft.number]
    version = draft.finish(held_out, candidate.about(trained) | {"previous": store.current()})
    settings, sample = candidate.study.settings, candidate.input_rows(candidate.dataset.members[trained[0]][:4])
    server = Server(version, settings.backend, trust_code=version.manifest["needs_code"])
    list(predict_in_order(candidate.fitter.workers, server, iter([sample])))
    store.publish(draft.folder, draft.number)
    store.promote(draft.number)


def conclude(candidate: Candidate, store: Store, decision: dict[str, Any]) -> dict[str, Any]:
    """Log the decision, and return the summary."""
    session, dataset, models = candidate.session, candidate.dataset, candidate.models(candidate.trials)
    if candidate.failures and dataset.schema.by:
        session.warn(f"The fit failed for {'/'.join(dataset.schema.by)} {listed(map(str, candidate.failures))}.")
    decision = {"version": store.current(), "metric": candidate.metric, "models": models, **decision}
    # Without the fingerprint, the next run tries again instead of finding nothing changed.
    fingerprint = None if candidate.failures else candidate.fingerprint
    store.record(decision | {"fingerprint": fingerprint, "build": candidate.build})
    return {
        "format": SUMMARY_FORMAT,
        "store": str(store.path),
        "task": dataset.schema.task,
        "rows": len(dataset),
        **decision,
        "columns": dataset.roles,
        "skipped_groups": candidate.skipped,
        "failed_groups": {by: error for by, error in candidate.failures.items() if by is not None},
        **(candidate.fitter.observed() if models[candidate.chain.name]["fits"] else {"stages": [], "gpus": []}),
        **session.closing_words(),
    }
