"""The end of a training run: making its draft the current version, logging its decision, and its summary."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.base.messages import Caution, quoted_list
from pipeline.base.redaction import redacted
from pipeline.data.dataset import LeftOut
from pipeline.execution.run_setup import setup_of
from pipeline.registry.candidate import Candidate
from pipeline.registry.given import OF_THE_MODEL, given_to, vouch_for
from pipeline.registry.scorecard import Models, Scorecard
from pipeline.registry.tuning import Tuning
from pipeline.serving.pieces import predict_in_order
from pipeline.serving.predictor import Predictor
from pipeline.spec.summaries import SUMMARY_FORMAT, Decision, Provenance, Timings, TrainSummary, jsonable
from pipeline.store.draft import Draft
from pipeline.store.model_store import Store


def publish(
    candidate: Candidate,
    store: Store,
    draft: Draft,
    models: Models,
    tuning: Tuning,
    scorecard: Scorecard,
    nights: Sequence[float] = (),
) -> None:
    """Make the draft current, once a worker has predicted with it from nothing but its files."""
    if draft.private:
        text = (
            f"The model needs a secret, so the store keeps it, and only this account can read "
            f"{quoted_list(draft.private)} there. To share the store, have your code read the secret from the "
            "environment, and not keep it."
        )
        candidate.session.warn(Caution("secret-kept", text, draft.private))
    provenance = _provenance(candidate, models, scorecard)
    if tuning.search:
        provenance["search"] = tuning.search.record
    provenance |= {"previous": store.current(), "trained": len(draft.trained), "nights": list(nights)}
    version = draft.finish(provenance, tuning.search)
    sample = candidate.table.examples(draft.trained[0])
    predictor = Predictor(version, candidate.settings.backend, trust_code=version.manifest["needs_code"])
    list(predict_in_order(candidate.session, predictor, iter([sample])))
    store.publish(draft.folder, draft.number)
    store.promote(draft.number)


def conclude(
    candidate: Candidate,
    store: Store | None,
    decision: Decision,
    models: Models,
    scorecard: Scorecard,
    notes: Mapping[str, Any] = {},
) -> TrainSummary:
    """Log the decision with the `notes`, unless this is a dry run, and return the summary."""
    session, schema, settings = candidate.session, candidate.schema, candidate.settings
    metric, failures = candidate.metrics.headline, scorecard.failures
    if failures and schema.by:
        text = f"The fit failed for {'/'.join(schema.by)} {quoted_list(map(str, failures))}."
        session.warn(Caution("groups-failed", text, *failures))
    version = store.current() if store else None
    is_dry = getattr(settings, "dry_run", False)
    if store and not is_dry:
        logged = {"version": version, "metric": metric, "models": models, **_briefly(decision)}
        logged |= {"fingerprint": _settled_fingerprint(candidate, scorecard), "libraries": candidate.libraries()}
        store.record({**logged, **notes})
        vouch_for(store.path, given_to(candidate))
        if decision["status"] != "unchanged":  # or a scheduled run would undo another's interrupted search
            store.forget_search()
    runner = candidate.start() if scorecard.attempted else None
    summary: TrainSummary = {
        "format": SUMMARY_FORMAT,
        "store": str(settings.store),
        "task": schema.task,
        "rows": candidate.rows,
        "version": version,
        "split_by": candidate.experiment.dataset.split_by.to_json(),
        "metric": metric,
        "models": models,
        **decision,
        "columns": candidate.experiment.dataset.roles,
        "skipped_groups": candidate.skipped,
        "failed_groups": {by: error for by, error in failures.items() if by is not None},
        **setup_of(settings, [candidate.chain], runner.planner.plans.values() if runner else (), candidate.arguments),
        **(runner.timings() if runner else Timings(stages=[], gpus=[])),
        **session.closing_keys(),
    }
    if is_dry:
        summary["dry_run"] = True
    return summary


def _briefly(decision: Decision) -> Mapping[str, object]:
    """Without the groups that have not changed, which may be very many."""
    if "groups" not in decision:
        return decision
    changed = {by: each for by, each in decision["groups"].items() if each["status"] != "unchanged"}
    return {**decision, "groups": changed}


def _settled_fingerprint(candidate: Candidate, scorecard: Scorecard) -> str | None:
    """Without one, the next run tries again instead of finding nothing changed."""
    return None if scorecard.failures else candidate.fingerprint


def _provenance(candidate: Candidate, models: Models, scorecard: Scorecard) -> Provenance:
    settings, warnings = candidate.settings, candidate.session.routine_warnings
    data = {"name": settings.data and settings.data.name, "rows": candidate.rows}
    own = settings.model_dump(include=set(OF_THE_MODEL) - {"model"}) | {"by": candidate.schema.by_setting}
    return {
        "model": candidate.chain.name,
        "fingerprint": _settled_fingerprint(candidate, scorecard),
        "data": data | {"fingerprint": candidate.inventory.fingerprint()},
        "settings": redacted(jsonable(own)),
        "parameters": models[candidate.chain.name]["parameters"],
        "backend": settings.backend,
        "split_by": candidate.experiment.dataset.split_by.to_json(),
        "given": given_to(candidate),
        "columns": [name for name, role in candidate.columns.items() if role is not LeftOut.NEW],
        "metric": candidate.metrics.headline,
        "scores": {name: {key: each["mean"] for key, each in own["metrics"].items()} for name, own in models.items()},
        "warnings": list(map(str, warnings)),
        "warning_keys": [warning.key for warning in warnings],
    }
