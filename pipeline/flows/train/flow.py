"""Training: read, search, try the model on held-out rows, fit it on all rows, and publish it as a new version."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from pipeline.base.messages import Caution, Warn, quoted_list
from pipeline.errors import RunError
from pipeline.execution.session import Session
from pipeline.flows.train.plan import Training
from pipeline.models.chain import Chain
from pipeline.registry.candidate import Candidate
from pipeline.registry.hold_out import Group
from pipeline.registry.publishing import conclude, publish
from pipeline.registry.scorecard import Scorecard
from pipeline.registry.tuning import Tuning, tune
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Train
from pipeline.spec.summaries import Decision, TrainSummary
from pipeline.store.draft import Draft, drafting
from pipeline.store.model_store import Store


def run(settings: Train, chain: Chain, store: Store, session: Session, arguments: Arguments) -> TrainSummary:
    decision: Decision = {"status": "promoted", "reason": "trained on request"}
    return train(Candidate(settings, chain, session, arguments), store, decision)


def train(candidate: Candidate, store: Store | None, decision: Decision) -> TrainSummary:
    """Without a store, the model is only tried."""
    scorecard = Scorecard(candidate)
    training = Training(candidate.hold_outs(), keeps=bool(store))
    tuning = tune(candidate, training, Group, candidate.groups, store)
    if not store:
        fit_groups(candidate, training, candidate.groups, tuning, scorecard)
        return conclude(candidate, None, decision, scorecard.models(scorecard.held, tuning), scorecard)

    with drafting(store) as draft:
        fit_groups(candidate, training, candidate.groups, tuning, scorecard, draft)
        if not draft.trained:
            error = next(iter(scorecard.failures.values()))
            raise RunError(f"No model could be fitted, so the store is as it was. {error.rstrip('.')}.")
        models = scorecard.models(draft.trained, tuning)
        publish(candidate, store, draft, models, tuning, scorecard)
    _warn_of_poor_scores(scorecard, draft.trained, candidate.session.warn)
    return conclude(candidate, store, decision, models, scorecard)


def fit_groups(
    candidate: Candidate,
    training: Training,
    groups: Sequence[str | None],
    tuning: Tuning,
    scorecard: Scorecard,
    draft: Draft | None = None,
    *,
    lineage: str | None = None,
    history_of: Callable[[str | None], bytes] = lambda by: b"",
) -> None:
    """Add each group's final fit to the draft. One that was tried earlier has its history from then.

    `lineage` is that of the stored recipes whose fits the candidate has repeated, if any.
    """
    recipe = candidate.fitted_recipe(tuning.members, str(draft and draft.number) if lineage is None else lineage)
    sizes, contents = candidate.inventory.sizes, candidate.inventory.contents
    label = candidate.chain.name if training.keeps else f"{candidate.chain.name}, on held-out rows"
    fits_each = bool(training.hold_outs) + training.keeps
    records = candidate.run(training, partial(Group, members=tuning.members), groups, label, fits_each)
    for by, trained in scorecard.entered(records):
        if trained.model and draft:
            draft.add(by, recipe, trained.model, trained.history or history_of(by), sizes[by], contents[by])
            scorecard.blends.append(trained.shares)
        elif trained.error:
            scorecard.failures[by] = trained.error
        if training.keeps:
            scorecard.attempted.add(by)


def _warn_of_poor_scores(scorecard: Scorecard, stored: Iterable[str | None], warn: Warn) -> None:
    held = {by: scorecard.held.get(by) for by in stored}
    if unscored := {by: own.error for by, own in held.items() if own and own.error}:
        where = "" if None in unscored else f" for {quoted_list(map(str, unscored))}"
        error = next(iter(unscored.values())).rstrip(".")
        text = f"The model is stored without a score{where}, because its held-out fit failed. {error}."
        warn(Caution("stored-without-score", text, *unscored))
    if behind := [by for by, own in held.items() if own and not own.is_ahead and not own.error]:
        where = "" if behind == [None] else f" in {len(behind):,} of {len(held):,} groups"
        text = f"On held-out rows the model is not clearly better than a constant{where}."
        warn(Caution("no-better-than-constant", text, len(behind)))
