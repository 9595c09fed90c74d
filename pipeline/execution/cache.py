"""Digests of what determines a fit, so that finished work is reused exactly when it would come out the same."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from pipeline.base.hashing import digest
from pipeline.base.messages import Notify
from pipeline.execution.experiment import ChainPlan, Experiment
from pipeline.execution.fit import Fit
from pipeline.execution.repetition import Answer, agree, answer_of, why_unlike
from pipeline.models.chain import Chain
from pipeline.models.lengths import own_settings
from pipeline.results import FitResult
from pipeline.scoring.constants import unless_the_mean_suits
from pipeline.spec.settings import Fitting
from pipeline.store.checkpoints import Checkpoints
from pipeline.training.core.builds import source_digest

_FEWEST_ROWS = 8  # on which a repeat is compared. On one, two different trees would often agree
_MOST_TRIALS = 8  # of a search, each of which may run other code

Refit = Callable[[Sequence[Fit]], list[FitResult]]


def model_digest(chain: Chain, settings: Fitting, *, network: bool = True) -> str:
    """A model's code and parameters, and the settings that shape its training."""
    names = settings.affecting("fits") + (settings.affecting("networks") if network else [])
    chosen = {name for stage in chain.stages for name in own_settings(stage, settings)}
    values = settings.model_dump(include=set(names) - chosen)
    values |= {"metric": settings.metric} if chain.is_blend else {}
    # Stores keep this digest, so a setting that is added must count only when it is used.
    return digest(chain.fingerprint, {name: value for name, value in values.items() if value != ()})


class FitCache:
    """Single fits that are saved, in the table's positions. `fingerprints` are those of each chain's input."""

    def __init__(
        self, checkpoints: Checkpoints, experiment: Experiment, fingerprints: Sequence[str], notify: Notify
    ) -> None:
        self.had_fits = bool(checkpoints.keys)
        self._checkpoints = checkpoints
        self._experiment = experiment
        self._fingerprints = fingerprints
        self._notify = notify
        self._digests: dict[int, str] = {}  # by chain

    def keyed(self, plan: ChainPlan, fits: Iterable[Fit], refit: Refit) -> ChainPlan:
        """The plan under which a chain's fits are saved. Of a user's code, the first of `fits` are repeated to know."""
        if plan.chain not in self._digests:
            common = self._digest(plan)
            if self._experiment.chains[plan.chain].has_users_code:
                repeated = self._repeated(plan, self._checkpoints.lineages(common), fits, refit)
                common = repeated or self._checkpoints.new_lineage(common)
            self._digests[plan.chain] = common
        return replace(plan, digest=self._digests[plan.chain])

    def load(self, fit: Fit) -> FitResult | None:
        """Use after `keyed`."""
        if result := self._load(self._digests[fit.chain], fit):
            result.model = self._experiment.chains[fit.chain].name  # it may have been saved under another
        return result

    def save(self, results: Sequence[FitResult]) -> None:
        self._checkpoints.save(results)

    def _load(self, common: str, fit: Fit) -> FitResult | None:
        key = fit.key(common) if self.had_fits and not fit.keep else ""  # only predictions are saved
        return self._checkpoints.load(key) if key in self._checkpoints.keys else None

    def _repeated(self, plan: ChainPlan, lineages: Sequence[str], fits: Iterable[Fit], refit: Refit) -> str | None:
        """The lineage whose saved fits come out the same again."""
        repeats: list[Fit] = []
        rows = Counter[str]()  # compared so far, by trial
        for fit in fits if lineages else ():
            if rows[repr(fit.params)] >= _FEWEST_ROWS:
                continue
            if holders := [lineage for lineage in lineages if self._load(lineage, fit)]:
                lineages = holders
                repeats.append(fit)
                rows[repr(fit.params)] += len(fit.test)
            is_enough = rows[repr(fit.params)] >= _FEWEST_ROWS
            if is_enough and (not fit.params or len(rows) >= _MOST_TRIALS):
                break
        if not repeats:
            return None
        found = list(map(_answer, refit(repeats)))
        for lineage in lineages:
            saved = [_answer(self._load(lineage, fit)) for fit in repeats]
            unlike = [place for place in range(len(repeats)) if not agree(found[place], saved[place], plan)]
            if not unlike:
                return lineage
        why = why_unlike(found[unlike[0]], lambda: _answer(*refit([repeats[unlike[0]]])), plan)
        self._notify(why.explained(self._experiment.chains[plan.chain].name))
        return None

    def _digest(self, plan: ChainPlan) -> str:
        """All that is known to shape its fits. The libraries include our own release."""
        chain = self._experiment.chains[plan.chain]
        recipe = model_digest(chain, self._experiment.settings, network=plan.can_stop_early)
        if chain.is_baseline and (metrics := unless_the_mean_suits(self._experiment.metrics)):
            recipe = digest(recipe, metrics.digest)
        devices = [stage.device for stage in plan.stages]
        return digest(recipe, self._fingerprints[plan.chain], devices, plan.engine, plan.libraries, source_digest())


def _answer(result: FitResult | None) -> Answer:
    return answer_of(result.prediction) if result and result.prediction else None
