"""What still holds of earlier runs: a whole decision, a search, or the models of unchanged groups."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pipeline.errors import InputError
from pipeline.execution.repetition import Repetition
from pipeline.flows.retrain.repeats import Repeats
from pipeline.flows.train.candidate import Candidate
from pipeline.store.model_store import Store
from pipeline.store.model_version import Version

Record = Mapping[str, Any]  # a decision, or a manifest


def earlier_decision(candidate: Candidate, current: Version, store: Store, repeats: Repeats) -> Record | None:
    """Also that for what was rolled back, which would otherwise be promoted again by the next run."""

    def holds(record: Record) -> bool:
        if record.get("fingerprint") != candidate.fingerprint:
            return False
        if not candidate.has_libraries(record.get("libraries", current.manifest["libraries"])):
            return False
        return not candidate.chain.has_users_code or _is_same_model(record, current, store, repeats)

    for decision in store.decisions():
        if (decision.get("version") or 0) >= current.number and holds(decision):
            return decision
        if decision["status"] == "promoted" and decision["version"] <= current.number:
            break  # all before it are about earlier versions
    return current.manifest if holds(current.manifest) else None


def _is_same_model(record: Record, current: Version, store: Store, repeats: Repeats) -> bool:
    if record.get("status", "promoted") != "promoted":
        return repeats.answers_as(record.get("answer"))
    if record["version"] == current.number:
        return repeats.of(current).get(current.newest_recipe.lineage) is Repetition.SAME
    with suppress(InputError):  # it was pruned, or rolled back for being damaged
        rolled_back = Version.read(store, record["version"])
        return repeats.of(rolled_back).get(rolled_back.newest_recipe.lineage) is not Repetition.CHANGED
    return True


def build_on(candidate: Candidate, current: Version, lineages: Mapping[str, Repetition]) -> None:
    """Take over what still holds of the current version, and say why the rest does not."""
    unlike = {lineage: each for lineage, each in lineages.items() if each is not Repetition.SAME}
    candidate.lineage = next((lineage for lineage in lineages if lineage not in unlike), None)
    if unlike.get(current.newest_recipe.lineage) is not Repetition.CHANGED:
        candidate.take_over(current.search)
    for repetition in unlike.values():
        candidate.session.notify(repetition.explained(candidate.chain.name))
