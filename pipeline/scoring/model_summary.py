"""A model's entry in the summary of any flow."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean

from pipeline.base.messages import Caution
from pipeline.scoring.metrics import BASELINE
from pipeline.spec.summaries import Figures, ModelSummary

_SHORTFALL = 0.1  # of coverage


def model_summary(
    metrics: dict[str, Figures], fits: int, errors: Counter[str], engines: Counter[str], reused: int = 0
) -> ModelSummary:
    by_use = dict(_commonest_first(engines))
    return {
        "engine": next(iter(by_use), None),
        "engines": by_use,
        "fits": fits,
        "reused": reused,
        "failed": errors.total(),
        "metrics": metrics,
        "errors": [{"message": message, "count": count} for message, count in _commonest_first(errors)],
    }


def mean_shares(blends: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Of each learner, over the fits that are blends."""
    blends = list(filter(None, blends))
    return {name: round(fmean(each[name] for each in blends), 4) for name in (blends[0] if blends else ())}


def coverage_warnings(models: Mapping[str, ModelSummary], level: float) -> Iterator[Caution]:
    for name, model in models.items():
        covered = model["metrics"]["coverage"]
        if name != BASELINE and covered["mean"] is not None and covered["mean"] < level - _SHORTFALL:
            text = (
                f"The intervals of {name} held only {covered['mean']:.0%} of the test rows. Those differ from the "
                "training rows, or lie too far ahead of them."
            )
            yield Caution("low-coverage", text, name)


def _commonest_first(counts: Counter[str]) -> list[tuple[str, int]]:
    """Unlike `most_common`, breaks ties without regard to the order of arrival."""
    return sorted(counts.items(), key=lambda item: (-item[1], item[0]))
