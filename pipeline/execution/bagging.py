"""The single fits of a bagged model: each of its candidates on each of their shared inner folds."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.data.splits import Sides
from pipeline.execution.experiment import Experiment
from pipeline.execution.fit import Fit, Params
from pipeline.execution.folds import bagging_folds
from pipeline.models.blends import LEARNER, LEARNERS
from pipeline.models.chain import BLEND, Stage
from pipeline.training.core.library import why_no_core


class Member(NamedTuple):
    """One single fit of an ensemble."""

    params: Params
    origin: int = 0  # the place, among those that were asked for, of the member whose parameters it has
    inner: Sides | None = None


def bagged(experiment: Experiment, fit: Fit, members: Sequence[Params]) -> list[Member]:
    """Each candidate on each inner fold. A fit that is not bagged stays whole, if it has only one."""
    chain = experiment.chains[fit.chain]
    candidates = _candidates(chain.stages[-1], members)
    if not (chain.is_bagged and (fit.is_bagged or len(candidates) > 1)):
        return candidates
    if folds := bagging_folds(experiment, fit):
        return [each._replace(inner=fold) for each in candidates for fold in folds]
    return [each for each in candidates if each.params.get(LEARNER) == "linear"] or candidates


def _candidates(stage: Stage, members: Sequence[Params]) -> list[Member]:
    """A member of `auto` is all three learners. One that a search chose is a single learner, beside those three."""
    if not stage.is_builtin(BLEND) or (len(members) == 1 and LEARNER in members[0]):
        return [Member(params, place) for place, params in enumerate(members)]
    chosen = {repr(params): Member(params, place) for place, params in enumerate(members) if LEARNER in params}
    if chosen:
        members = [{name: value for name, value in members[0].items() if not name.startswith(f"{BLEND}.")}]
    usable = [name for name in LEARNERS if name != "boosting" or not why_no_core()]
    usable = [stage.params["learner"]] if "learner" in stage.params else usable
    untuned = [Member({**params, LEARNER: name}, place) for place, params in enumerate(members) for name in usable]
    return [*untuned, *chosen.values()]
