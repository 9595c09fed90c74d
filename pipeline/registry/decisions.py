"""From the evidence about each changed group to its decision, and from those to the night's."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pipeline.base.messages import plain_list
from pipeline.registry.candidate import Candidate
from pipeline.registry.held_rows import HeldOutRows
from pipeline.scoring.promotion import Evidence, Judgement, Ruling
from pipeline.scoring.soundness import Soundness
from pipeline.spec.summaries import Decision, Live, Status

WINNING = ("promoted", "added")
_UNCHANGED: Decision = {"status": "unchanged", "reason": "same rows, settings and code"}
_BY_TEST = {
    ("kept", "table"): "for their rows",
    ("kept", "recipe"): "with the recipe",
    ("kept", "fit"): "because their fits failed",
    ("promoted", "loading"): "because their models no longer load",
}

Decisions = dict[str | None, Decision]


class Finding(NamedTuple):
    """What a worker has found out about one group."""

    held: HeldOutRows | None
    evidence: Evidence
    figures: dict[str, Any]  # for its decision
    is_infinite: bool  # the candidate's score
    history: bytes  # to be stored, if it is promoted


def of_groups(
    candidate: Candidate,
    changed: Collection[str | None],
    soundness: Soundness,
    ruling: Ruling,
    findings: Mapping[str | None, Finding],
    broken: Collection[str | None],
) -> Decisions:
    """The champions of `broken` groups no longer load."""
    decisions = dict.fromkeys(candidate.groups, _UNCHANGED)
    for by, reason in (dict.fromkeys(changed, soundness.whole) if soundness.whole else soundness.groups).items():
        decisions[by] = {"status": "kept", "reason": _spoiled(reason), "test": "table"}
    for by, found in findings.items():
        decisions[by] = _decision_for(found, ruling.groups[by], candidate.metrics.headline, is_broken=by in broken)
    return decisions


def failed(failures: Mapping[str | None, str]) -> Decisions:
    return {
        by: {"status": "kept", "reason": f"the candidate's fit failed: {error}", "test": "fit"}
        for by, error in failures.items()
    }


def overall(soundness: Soundness, ruling: Ruling, decisions: Decisions, live: Live) -> Decision:
    counts = Counter(
        (each["status"], _BY_TEST.get((each["status"], each.get("test", "")), "")) for each in decisions.values()
    )
    statuses = {status for status, _ in counts}
    status: Status = "promoted" if statuses & set(WINNING) else "kept" if "kept" in statuses else "unchanged"
    alarm = "; and ".join(filter(None, [soundness.alarm and _spoiled(soundness.alarm), ruling.alarm])) or None
    if None in decisions:
        return decisions[None] | {"status": status, "alarm": alarm, "live": live}
    parts = [f"{count:,} {name} {why}".strip() for (name, why), count in sorted(counts.items())]
    reason = f"of the groups, {plain_list(parts, 12)}"
    found: Decision = {"status": status, "reason": reason, "alarm": alarm, "live": live, "groups": decisions}
    if whole := Judgement(False, "table", _spoiled(soundness.whole)) if soundness.whole else ruling.whole:
        found |= {"reason": f"{whole.reason}; {reason}", "test": whole.test, "p_worse": whole.p_worse}
    return found


def _decision_for(found: Finding, judgement: Judgement, metric: str, *, is_broken: bool) -> Decision:
    """With the figures behind it."""
    is_known = not found.evidence.is_new
    if is_known and found.is_infinite:
        judgement = Judgement(False, "fit", f"the candidate's {metric} is infinite on held-out rows")
    elif is_broken and (judgement.promote or judgement.test == "recipe"):
        judgement = Judgement(True, "loading", "the current model no longer loads")
    decision: Decision = {
        "status": "kept" if not judgement.promote else "promoted" if is_known else "added",
        "reason": judgement.reason,
        "test": judgement.test,
        "p_worse": judgement.p_worse,
    }
    return decision | found.figures  # type: ignore[return-value]


def _spoiled(reason: str) -> str:
    return f"the table looks spoiled: {reason}"
