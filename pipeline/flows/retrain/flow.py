"""Retraining: stop if nothing changed; else try the candidate against the current model, and promote what passes."""

import itertools
from collections import Counter

from pipeline.errors import InputError
from pipeline.execution.cache import build_digest
from pipeline.execution.session import Session
from pipeline.flows.retrain.challenge import WINNING, Challenge
from pipeline.flows.train.candidate import Candidate
from pipeline.flows.train.flow import conclude, drafting, publish, read_candidate, train
from pipeline.messages import listed
from pipeline.models.chain import Chain
from pipeline.records import Decision, Status, TrainSummary
from pipeline.spec.settings import Retrain
from pipeline.store.model_store import Store
from pipeline.store.model_version import Version


def run(settings: Retrain, chain: Chain, store: Store, session: Session) -> TrainSummary:
    if store.current() is None:
        return train(read_candidate(settings, chain, session), store, "the store had no current model")
    current = Version.read(store)  # first, so that a damaged version is never reported as `unchanged`
    candidate = read_candidate(
        _with_stored_codes(settings, current, session), chain, session, precedent=current.precedent
    )
    if _already_decided(candidate, current, store):
        return conclude(candidate, store, {"status": "unchanged", "reason": "same data, settings and code"})
    _require_same_question(candidate, current)
    _warn_of_changed_units(candidate, current)

    candidate.take_over(current)
    challenge = Challenge(candidate, current, trust_code=settings.trust_code)
    with drafting(store) as draft:
        if trials := challenge.trials():
            candidate.fit(trials, [], draft)
        decisions = challenge.decide()
        if winners := [by for by, decision in decisions.items() if decision["status"] in WINNING]:
            candidate.fit([], winners, draft)
        for by, error in candidate.failures.items():
            decisions[by] |= {"status": "kept", "reason": f"the candidate's fit failed: {error}"}
        if promoted := list(draft.groups):
            for by in [by for by in current.groups if by not in draft.groups]:
                draft.carry_over(current, by)
            records = {by: group.held_out for by, group in current.groups.items()}
            publish(candidate, store, draft, records | {by: challenge.record(by) for by in promoted})
    return conclude(candidate, store, _overall(decisions))


def _with_stored_codes(settings: Retrain, current: Version, session: Session) -> Retrain:
    """A store remembers --missing. Without it, -200 would be trained on as a number again."""
    stored = tuple(current.manifest["settings"].get("missing", ()))
    if settings.missing or not stored:
        return settings
    session.notify(f"As for version {current.number}, these are missing values: {listed(stored)}.")
    return settings.model_copy(update={"missing": stored})


def _already_decided(candidate: Candidate, current: Version, store: Store) -> bool:
    """Also true of what was rolled back, which would otherwise be promoted again by the next run."""
    # Format 1 did not record what was built, which is enough to know a built-in again.
    unrecorded = build_digest([], current.manifest["libraries"])
    later = (each for each in store.decisions() if each.get("version", 0) >= current.number)
    return any(
        each.get("fingerprint") == candidate.fingerprint and each.get("build", unrecorded) == candidate.build
        for each in itertools.chain([current.manifest], later)
    )


def _require_same_question(candidate: Candidate, current: Version) -> None:
    new, old = candidate.dataset.schema, next(iter(current.recipes.values())).schema
    for what, flag in (("targets", "--target"), ("task", "--task"), ("by_setting", "--by")):
        if getattr(new, what) != getattr(old, what):
            raise InputError(
                f"{flag} is {getattr(new, what)!r}, and version {current.number} has {getattr(old, what)!r}, so they "
                "cannot be compared. To replace it anyway, use `manyfit train`."
            )


def _warn_of_changed_units(candidate: Candidate, current: Version) -> None:
    new, old = candidate.dataset.schema, next(iter(current.recipes.values())).schema
    shared = set.intersection(*({*each.targets, *each.scalable} for each in (new, old)))
    if changed := sorted((new.percentages ^ old.percentages) & shared):
        candidate.session.warn(
            f"Of this table and that of version {current.number}, only one writes {listed(changed)} with % signs. "
            "27% is read as 27, so if the other has 0.27, the unit changes with the model."
        )


def _overall(decisions: dict[str | None, Decision]) -> Decision:
    counts = Counter(decision["status"] for decision in decisions.values())
    status: Status = "promoted" if counts["promoted"] or counts["added"] else "kept" if counts["kept"] else "unchanged"
    if None in decisions:
        return decisions[None] | {"status": status}
    reason = "of the groups, " + ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
    return {"status": status, "reason": reason, "groups": decisions}
