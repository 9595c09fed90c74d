"""What models chose: a blend for its learners, and the searches of several splits for each parameter."""

import json
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pipeline.base.messages import plain_list
from pipeline.spec.summaries import ModelSummary, Searched

_MOST_LISTED = 3


class Choice(NamedTuple):
    typical: str  # the median of numbers, and otherwise the commonest
    spread: str  # empty for a single search


def choices(searches: Sequence[Searched]) -> dict[str, Choice]:
    """By parameter, for each search's best trial."""
    best = [search["members"][0] for search in searches if search["members"]]
    names = dict.fromkeys(name for params in best for name in params)
    return {name: _choice([params[name] for params in best if name in params]) for name in names}


def blend_lines(models: Mapping[str, ModelSummary]) -> list[str]:
    lines = []
    for name, model in models.items():
        ranked = sorted(model.get("blend", {}).items(), key=lambda each: -each[1])
        if shares := [f"{share:.0%} {learner}" for learner, share in ranked if share >= 0.005]:
            lines.append(f"{name} chose {plain_list(shares)}{', on average over its fits' * (model['fits'] > 1)}.")
    return lines


def spelled(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}"
    return value.replace(", ", ",") if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _choice(values: list[Any]) -> Choice:
    counts = Counter(map(spelled, values))
    if len(counts) > _MOST_LISTED and all(type(each) in (int, float) for each in values):
        return Choice(spelled(statistics.median_low(values)), f"from {spelled(min(values))} to {spelled(max(values))}")
    (typical, count), *others = counts.most_common(_MOST_LISTED)
    rest = "".join(f"; {text} in {times:,}" for text, times in others)
    return Choice(typical, f"in {count:,} of {len(values):,} splits{rest}" if len(values) > 1 else "")
