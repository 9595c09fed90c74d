"""Ensembles and intervals: the single fits behind each fit that a flow asks for, and its result from theirs."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from pipeline.base.hashing import digest
from pipeline.base.messages import Caution, Notice, Warn
from pipeline.base.seeds import derive_seed
from pipeline.execution.bagging import Member, bagged
from pipeline.execution.blending import blend_of, by_learner
from pipeline.execution.calibrating import Interval, Uncalibrated, interval_of
from pipeline.execution.experiment import ChainPlan, Experiment, Plans
from pipeline.execution.fit import Fit
from pipeline.execution.folds import are_of_one_unit, calibration_folds
from pipeline.results import FitResult, Prediction
from pipeline.scoring.calibration import HeldFold
from pipeline.scoring.ensembles import blended, mean_prediction

Fits = Mapping[Hashable, Fit]  # of one item, by names of the flow's choosing
Results = Mapping[Hashable, FitResult]  # by the same names
Part = dict[Fit, Member]  # the single fits whose mean is one prediction


class Ensembles:
    """The fits of some items. Each is its members' fits on its own rows, and then on each fold of its interval."""

    def __init__(self, experiment: Experiment, plans: Plans, planned: Sequence[Fits]) -> None:
        self._planned = planned
        self._parts = {fit: _parts(experiment, plans[fit.chain], fit) for fits in planned for fit in fits.values()}

    @property
    def single_fits(self) -> list[Fit]:
        return [single for parts in self._parts.values() for part in parts for single in part]

    def counts(self) -> list[int]:
        """Of each item's single fits."""
        return [sum(len(part) for fit in fits.values() for part in self._parts[fit]) for fits in self._planned]

    def results(
        self,
        experiment: Experiment,
        plans: Plans,
        singles: Iterable[FitResult],
        warn: Warn,
        intervals: Callable[[list[Uncalibrated]], list[Interval | str]] | None = None,
    ) -> list[Results]:
        """For each item, from the results of `single_fits`. `intervals` has others find those, or give an error."""
        singles, found, waiting = iter(singles), {}, []
        for fit, parts in self._parts.items():
            own = [(part, list(islice(singles, len(part)))) for part in parts]
            if fit in parts[0]:  # a single fit already
                found[fit] = own[0][1][0]
                continue
            result, *folds = (_mean(experiment, plans[fit.chain], *each, warn) for each in own)
            found[fit] = replace(result, reused=all(each.reused for each in (result, *folds)))
            if not result.error and (errors := [each.error for each in folds if each.error]):
                found[fit] = result.failed(f"in a fold for --interval, {errors[0]}")
            elif not result.error and experiment.settings.interval and fit.is_calibrated:
                waiting.append(Uncalibrated(fit, result.prediction, list(map(_held_fold, parts[1:], folds))))
        found_here = (interval_of(experiment, each, warn) for each in waiting)
        answers = intervals(waiting) if intervals and waiting else found_here
        for item, answer in zip(waiting, answers, strict=True):
            result = found[item.fit]
            found[item.fit] = result.failed(answer) if isinstance(answer, str) else answer.added_to(result)
        return [{name: found[fit] for name, fit in fits.items()} for fits in self._planned]


def _held_fold(part: Part, result: FitResult) -> HeldFold:
    assert result.prediction
    fit = next(iter(part))
    return HeldFold(fit.train, fit.test, result.prediction)


def _parts(experiment: Experiment, plan: ChainPlan, fit: Fit) -> list[Part]:
    asked = fit.members or [{}] * experiment.members(fit.chain)
    members = bagged(experiment, fit, asked)
    is_whole = len(members) == 1 and not members[0].inner and members[0].params == asked[0]
    if is_whole and not (experiment.settings.interval and fit.is_calibrated):
        return [{fit: members[0]}]
    folds = calibration_folds(experiment, plan, fit)
    return [_part(fit, members), *(_part(fold, bagged(experiment, fold, asked)) for fold in folds)]


def _part(fit: Fit, members: Sequence[Member]) -> Part:
    single = partial(replace, fit, is_calibrated=False, is_bagged=False)
    return {
        single(seed=_seed(fit, number), members=[member.params], inner=member.inner): member
        for number, member in enumerate(members)
    }


def _seed(fit: Fit, member: int) -> int:
    """The first has the seed that a single fit would have."""
    return derive_seed(fit.seed, "member", member) if member else fit.seed


def _mean(experiment: Experiment, plan: ChainPlan, part: Part, results: list[FitResult], warn: Warn) -> FitResult:
    first, classes = results[0], len(experiment.dataset.schema.classes)
    if errors := [each.error for each in results if each.error]:
        return first.failed(errors[0])
    if experiment.chains[plan.chain].is_bagged:
        if are_of_one_unit(experiment.dataset, next(iter(part)).train):
            text = f"Some fits of {first.model} train on one group or one time, so their inner folds are of its rows."
            warn(Notice("folds-of-one-unit", text, first.model))
        return _blended(experiment, part, results)
    if len(results) == 1:
        return first
    if not plan.trials and _are_identical([each.prediction for each in results if each.prediction], classes):
        text = f"{first.model} is the same under every seed, so --ensemble only repeats its fits."
        warn(Caution("identical-members", text, first.model))
    return _joined(results, partial(mean_prediction, classes=classes))


def _blended(experiment: Experiment, part: Part, results: list[FitResult]) -> FitResult:
    """Only the members with a share are kept."""
    members, classes = list(part.values()), len(experiment.dataset.schema.classes)
    shares, prior = blend_of(experiment, next(iter(part)), members, results)
    used = np.flatnonzero(shares)
    blend = {"shares": shares[used], "prior": prior, "members": np.array([members[place].origin for place in used])}
    result = _joined([results[place] for place in used], lambda own: blended(own, classes, blend))
    return replace(
        result,
        key=digest(result.key, blend),
        artifact=result.artifact and replace(result.artifact, blend=blend),
        engine=results[0].engine,
        curves=results[0].curves,
        reused=all(each.reused for each in results),
        shares=by_learner(members, shares),
    )


def _joined(members: list[FitResult], mean: Callable[[list[Prediction]], Prediction]) -> FitResult:
    first = members[0]
    predictions = [each.prediction for each in members if each.prediction]
    shuffled = [each.shuffled for each in members if each.shuffled]
    stages = tuple(stage for each in members if each.artifact for stage in each.artifact.stages)
    return replace(
        first,
        key=digest([each.key for each in members]),
        prediction=mean(predictions) if predictions else None,
        shuffled=mean(shuffled) if shuffled else None,
        artifact=first.artifact and replace(first.artifact, stages=stages),
        reused=all(each.reused for each in members),
        gap=None,  # a member's says little about their mean
        held_out=None,
    )


def _are_identical(predictions: Sequence[Prediction], classes: int) -> bool:
    answers = [found for each in predictions if (found := each.confidence if classes else each.values) is not None]
    return bool(answers) and all(np.array_equal(each, answers[0]) for each in answers)
