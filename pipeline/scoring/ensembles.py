"""The mean of several fits' predictions, and the choice of fits to average."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pipeline.results import Prediction, combined


def mean_prediction(
    members: Sequence[Prediction], classes: int, shares: Sequence[float] | None = None, *, votes: bool = True
) -> Prediction:
    """For classes, the likeliest under the mean probabilities. Members without probabilities vote.

    With `votes`, so do all on a row for which one has not chosen its likeliest class, as under a threshold.
    """
    if len(members) == 1:
        return members[0]
    mean = combined(members, lambda parts: np.average(parts, axis=0, weights=shares))
    if not classes:
        return mean
    ballots = [each.values[:, None] == np.arange(classes) for each in members]
    counts = np.tensordot(np.ones(len(members)) if shares is None else shares, ballots, 1)
    if mean.probabilities is None:
        return replace(mean, values=counts.argmax(axis=1))
    is_voted = votes & ~np.all(list(map(_chooses_the_likeliest, members)), axis=0)
    return replace(mean, values=(counts * is_voted[:, None] + mean.probabilities).argmax(axis=1), decisions=None)


def blended(members: Sequence[Prediction], classes: int, blend: Mapping[str, Any]) -> Prediction:
    """Their sum under the blend's `shares`, and its `prior`."""
    mean, total = mean_prediction(members, classes, blend["shares"]), np.sum(blend["shares"])
    if mean.quantiles is not None:
        return Prediction.of_quantiles(total * mean.quantiles + blend["prior"])
    if mean.probabilities is None:
        return Prediction(total * mean.values + blend["prior"])
    probabilities = total * mean.probabilities + blend["prior"]
    return Prediction(probabilities.argmax(axis=1), probabilities)


def stored_mean(members: Sequence[Prediction], classes: int, blend: Mapping[str, Any], *, votes: bool) -> Prediction:
    """Of a stored or exported model, whose `blend` is empty unless it is bagged."""
    return blended(members, classes, blend) if blend else mean_prediction(members, classes, votes=votes)


def _chooses_the_likeliest(member: Prediction) -> np.ndarray:
    assert member.probabilities is not None
    chosen = np.take_along_axis(member.probabilities, member.values[:, None], axis=1)[:, 0]
    return chosen >= member.probabilities.max(axis=1)


def choose_members(
    trials: Sequence[Prediction], count: int, classes: int, loss: Callable[[Prediction], Any]
) -> list[int]:
    """Caruana's forward selection: each time, the trial that most improves the mean. One may be chosen again."""
    chosen: list[int] = []

    def loss_with(place: int) -> Any:
        times = Counter([*chosen, place])
        return loss(mean_prediction([trials[each] for each in times], classes, list(times.values())))

    for _ in range(count):
        chosen.append(min(range(len(trials)), key=loss_with))
    return chosen
