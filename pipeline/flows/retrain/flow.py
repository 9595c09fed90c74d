"""Retraining: stop if nothing changed or the table is not sound. Else try the candidate, and promote what passes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial

from pipeline.base.messages import Caution, quoted_list
from pipeline.execution.session import Session
from pipeline.flows.retrain.plan import Comparison
from pipeline.flows.retrain.table import watch_table
from pipeline.flows.train.flow import fit_groups, train
from pipeline.flows.train.plan import Training
from pipeline.models.chain import Chain
from pipeline.registry import differences
from pipeline.registry.candidate import Candidate
from pipeline.registry.champion import Champion, Contest, obstacles_in
from pipeline.registry.decisions import WINNING, Decisions, Finding, failed, of_groups, overall
from pipeline.registry.given import train_command
from pipeline.registry.lineages import Lineages
from pipeline.registry.publishing import conclude, publish
from pipeline.registry.scorecard import Scorecard
from pipeline.registry.tuning import Tuning, tune
from pipeline.scoring.promotion import judge_candidates
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Retrain
from pipeline.spec.summaries import NOT_LIVE, Decision, TrainSummary
from pipeline.store.draft import drafting
from pipeline.store.histories import WaitingHistories
from pipeline.store.model_store import Store
from pipeline.store.model_version import Version

Findings = dict[str | None, Finding]


def run(settings: Retrain, chain: Chain, store: Store | None, session: Session, arguments: Arguments) -> TrainSummary:
    """Only a dry run may lack a `store`. Workers start only if there turns out to be something to do."""
    writable = None if settings.dry_run else store
    if not store or store.serving() is None:
        first: Decision = {"status": "promoted", "reason": "the store had no current model", "live": NOT_LIVE.copy()}
        return train(Candidate(settings, chain, session, arguments), writable, first)

    current = Version.read(store, whole=True)  # first, so that a damaged version is never reported as `unchanged`
    if settings.quiet:
        session.keep_quiet_about(current.manifest.get("warning_keys", ()), current.manifest.get("warnings", ()))
    candidate = Candidate(settings, chain, session, arguments, current)
    champion = Champion(current, candidate.chain, settings, candidate.schema)
    obstacles = obstacles_in(current, champion, session)
    lineages = Lineages(candidate, current)
    scorecard = Scorecard(candidate)

    if not obstacles and (earlier := lineages.earlier_decision(store)):
        same: Decision = {"status": "unchanged", "reason": "same data, settings and code", "live": NOT_LIVE.copy()}
        same["alarm"] = earlier.get("alarm")
        _sound_any_alarm(candidate, same)
        return conclude(candidate, store, same, scorecard.models(()), scorecard)

    differences.require_same_question(candidate, current)
    kept, lineage = lineages.kept_search(), lineages.lineage()
    changed = lineages.changed_groups(obstacles)
    tonight = watch_table(candidate, current, champion, changed, obstacles)
    soundness = tonight.soundness
    sound = [] if soundness.whole else [by for by in changed if by not in soundness.groups]

    with closing(WaitingHistories()) as histories:
        tuning, findings = Tuning((), kept), Findings()
        if sound:
            others, alike = lineages.other_recipes(), differences.splits_alike(candidate, current)
            comparison = Comparison(candidate.hold_outs(kept), champion, others, set(obstacles), alike)
            contest = partial(Contest.of, current, memorised=tonight.memorised)
            tuning = tune(candidate, comparison, contest, sound, writable, kept)
            contest = partial(contest, members=tuning.members)
            findings = _compare(candidate, comparison, contest, sound, scorecard, histories)

        findings = {by: found for by, found in findings.items() if by not in scorecard.failures}
        ruling = judge_candidates({by: found.evidence for by, found in findings.items()}, len(candidate.groups))
        broken = _groups_of(current, obstacles)
        decisions = of_groups(candidate, changed, soundness, ruling, findings, broken)
        winners = [by for by, decision in decisions.items() if decision["status"] in WINNING]

        models = None
        if winners and writable:
            with drafting(store, current) as draft:
                final = Training(hold_outs=None)
                fit_groups(
                    candidate, final, winners, tuning, scorecard, draft, lineage=lineage, history_of=histories.get
                )
                if draft.trained:
                    models = scorecard.models(draft.trained, tuning)
                    publish(candidate, store, draft, models, tuning, scorecard, tonight.nights)

    decisions |= failed(scorecard.failures)  # on held-out rows, or in the final fit
    decisions |= {by: decisions[by] | {"live": live} for by, live in tonight.groups.items()}
    models = models or scorecard.models(winners or scorecard.held, tuning)
    _warn_of_unloadable(broken, decisions, session)
    decision = overall(soundness, ruling, decisions, tonight.live)
    if tonight.doubt:
        decision["reason"] += f"; but {tonight.doubt}"
    is_refused = decision["status"] == "kept" and chain.has_users_code and writable and not scorecard.failures
    notes = {"answer": lineages.sample_answer()} if is_refused else {}
    _sound_any_alarm(candidate, decision)
    return conclude(candidate, store, decision, models, scorecard, notes)


def _compare(
    candidate: Candidate,
    comparison: Comparison,
    contest: Callable[[str | None], Contest],
    groups: Sequence[str | None],
    scorecard: Scorecard,
    histories: WaitingHistories,
) -> Findings:
    """Of the groups that were not lost. Those whose fit failed are also among the scorecard's failures."""
    findings = {}
    records = candidate.run(comparison, contest, groups, f"{candidate.chain.name}, on held-out rows")
    for by, found in scorecard.entered(records):
        if found.held and found.held.error:
            scorecard.failures[by] = found.held.error
        histories.put(by, found.history)
        findings[by] = found._replace(history=b"")
    return {by: findings[by] for by in groups if by in findings}


def _groups_of(current: Version, obstacles: Mapping[str, str]) -> dict[str | None, str]:
    """Why each group's model no longer loads, from why its recipe's do not."""
    stored = current.groups.contents() if obstacles else ()
    return {by: obstacles[key] for by, key, _ in stored if key in obstacles}


def _warn_of_unloadable(broken: Mapping[str | None, str], decisions: Decisions, session: Session) -> None:
    if left := [by for by in broken if by not in decisions or decisions[by]["status"] not in WINNING]:
        which = "The current model" if left == [None] else f"The model of {quoted_list(map(str, left), 4)}"
        text = f"{which} no longer loads, and this table has not replaced it. {broken[left[0]]}"
        session.alert(Caution("champion-does-not-load", text))


def _sound_any_alarm(candidate: Candidate, decision: Decision) -> None:
    if alarm := decision.get("alarm"):
        is_again = decision["status"] == "unchanged"
        sentence = f"As when this table was last tried, {alarm}" if is_again else alarm[0].upper() + alarm[1:]
        kept = "The refused groups keep their models" if candidate.schema.by else "The current model still serves"
        remedy = f"If the world really has changed, or nothing is wrong, `{train_command(candidate)}` accepts it"
        candidate.session.alert(Caution("alarm", f"{sentence}. {kept}. {remedy}."))
