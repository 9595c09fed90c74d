"""Before any fit: refusing settings that would do nothing or cannot work, and saying how many fits a run takes."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from pipeline.base.limits import MAX_FITS, MAX_SHUFFLED_COLUMNS
from pipeline.base.messages import Caution, Warn, counted, flag, plain_list
from pipeline.errors import InputError
from pipeline.execution.calibrating import too_few_rows
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.folds import calibration_folds, search_folds
from pipeline.execution.search import SEARCHED_GROUPS
from pipeline.execution.session import Session
from pipeline.scoring import intervals
from pipeline.spec.spaces import TRAINING_SETTINGS
from pipeline.stages.base import STOPPING


def mind_idle_settings(session: Session, experiment: Experiment, plans: Collection[ChainPlan]) -> None:
    if not any(plan.error for plan in plans):
        _mind_idle_training(session, experiment, plans)
        _mind_idle_searches(session, experiment, plans)


def announce(session: Session, fits: int, groups: int, *, searches: bool) -> None:
    if fits > MAX_FITS:
        raise InputError(
            f"That is up to {fits:,} fits, over the limit of {MAX_FITS:,}. "
            "Lower --trials, --inner-folds, --ensemble or the number of splits."
        )
    session.notify(f"This takes at most {counted(fits, 'fit')}{'; hopeless trials are dropped early' * searches}.")
    if searches and groups > SEARCHED_GROUPS:
        session.notify(f"The search runs its trials on {SEARCHED_GROUPS} of the {groups:,} groups, drawn at random.")


def check_inner_folds(experiment: Experiment, plan: ChainPlan, fits: Sequence[Fit], warn: Warn) -> None:
    """Refuse a split whose groups, which are `fits`, are all too small."""
    level, units = experiment.settings.interval, experiment.dataset.units
    more = "rows" if units is None else "groups"
    if plan.trials and not any(search_folds(experiment, plan, fit) for fit in fits):
        raise InputError(
            "The training rows are too few to cut into folds, so --tune has nothing to judge by. "
            f"Add {more}, or leave out --tune."
        )
    if level and not any(calibration_folds(experiment, plan, fit) for fit in fits):
        raise InputError(f"{too_few_rows(level)} Add {more}, or lower --interval.")
    if level and units is not None:
        count = max(len(np.unique(units[fit.train])) for fit in fits)
        if count < (needed := intervals.fewest_rows(level)):
            text = (
                f"--interval {level:g} is calibrated on only {count} values of --group, and needs {needed} to "
                "cover a new one. If the groups differ, it is too narrow."
            )
            warn(Caution("few-groups-for-interval", text, count))


def check_importance(columns: Collection[Collection[str]], fits: Sequence[Fit]) -> None:
    """For each model's columns, and the fits of one split."""
    if (most := max(map(len, columns), default=0)) > MAX_SHUFFLED_COLUMNS:
        raise InputError(
            f"--importance takes at most {MAX_SHUFFLED_COLUMNS:,} columns, and there are {most:,}. "
            "Choose some with --feature."
        )
    if all(len(fit.test) < 2 for fit in fits):
        raise InputError("--importance shuffles a split's test rows, and there is only one. Use larger test sets.")


def _mind_idle_training(session: Session, experiment: Experiment, plans: Collection[ChainPlan]) -> None:
    settings = experiment.settings
    stages = [stage for plan in plans if not experiment.chains[plan.chain].is_baseline for stage in plan.stages]
    networks = [stage for stage in stages if stage.uses_epochs]
    boosts = any(stage.stops_early for stage in stages)
    if not networks and not boosts and (idle := settings.given(*STOPPING)):
        raise InputError(
            f"{flag(idle[0])} is for networks, and for XGBoost, LightGBM and CatBoost. No model here is one, or ends "
            "its Pipeline in one, so remove it."
        )
    if not any(stage.trains for stage in networks):
        for name in settings.given("engine", *settings.affecting("networks")):
            if name != "backend" and not (boosts and name in STOPPING):
                text = f"{flag(name)} is for networks, and no model here trains one, so it has no effect."
                session.warn(Caution("idle-setting", text, name))
    if not networks and not any(stage.trains for stage in stages):
        for name in filter(partial(getattr, settings), ("scale_target", "log_target", "class_weight")):
            text = f"{flag(name)} is for training, and no model here trains, so it has no effect."
            session.warn(Caution("idle-setting", text, name))


def _mind_idle_searches(session: Session, experiment: Experiment, plans: Collection[ChainPlan]) -> None:
    if not (spaces := experiment.settings.tune):
        return
    if (idle := TRAINING_SETTINGS.keys() & spaces.keys()) and not any(plan.has_epochs for plan in plans):
        raise InputError(f"--tune {min(idle)} is for networks, and no model here trains one. Remove it.")
    if not any(plan.trials for plan in plans):
        raise InputError(
            "--tune auto finds nothing to search: it knows only built-ins' parameters, and leaves those that are set. "
            "Name what to search, as in --tune STAGE.PARAM=LOW..HIGH."
        )
    chains = [experiment.chains[plan.chain] for plan in plans if not plan.trials]
    if untuned := [chain.name for chain in chains if chain.learns]:
        session.notify(f"--tune has nothing to search for {plain_list(untuned)}.")
