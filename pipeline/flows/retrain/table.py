"""The first half of a night: the champions are watched on tonight's table, which is then judged sound or not."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pipeline.base.messages import ignore
from pipeline.data.drift import Drift
from pipeline.execution.metrics import packed
from pipeline.execution.work import Lost
from pipeline.flows.retrain.watch import Sighting, Watch
from pipeline.registry import differences
from pipeline.registry.candidate import Candidate
from pipeline.registry.champion import Champion, Contest
from pipeline.registry.held_rows import HeldOutRows, pooled
from pipeline.scoring.breaks import far_after, roughness, typical_multiple
from pipeline.scoring.oddities import Oddity
from pipeline.scoring.soundness import Columns, Signs, Soundness, judge_table
from pipeline.scoring.statistics import number
from pipeline.spec.summaries import NOT_LIVE, Live
from pipeline.store.model_version import Version

_REMEMBERED_NIGHTS = 60
_FEWEST_ROWS = 3  # for a night to be remembered


@dataclass(frozen=True)
class Tonight:
    soundness: Soundness
    nights: list[float]  # the typical multiples of the usual loss on the latest sound ones, this one last
    live: Live = field(default_factory=NOT_LIVE.copy)
    groups: Mapping[str | None, Live] = field(default_factory=dict)
    memorised: Collection[str | None] = ()  # groups whose champion has trained on what look like new rows
    doubt: str = ""  # of new rows that passed


def watch_table(
    candidate: Candidate, current: Version, champion: Champion, changed: Sequence[str | None], broken: Collection[str]
) -> Tonight:
    """The models of `broken` recipes no longer load."""
    nights = current.manifest.get("nights", [])
    has_other_columns = differences.has_other_columns(candidate, current)
    metrics = packed(candidate.metrics.without_columns(), candidate.session)
    watch = Watch(champion, metrics, set(broken), far_after(nights), has_other_columns)
    watched = [by for by in changed if by in current.groups]
    records = dict(candidate.look(watch, partial(Contest.of, current), watched, "the current model, on new rows"))
    sightings = {by: _sighting(records[by]) for by in watched}

    signs = {by: each.signs for by, each in sightings.items()}
    columns = Columns(Drift(), Drift())
    for batch in {id(each.columns): each.columns for each in sightings.values()}.values():
        columns.changed.add(batch.changed)
        columns.unscored.add(batch.unscored)
    stored = sum(by in current.groups for by in candidate.groups)
    soundness = judge_table(signs, stored, columns, candidate.experiment.dataset, champion.profile)
    if gone := differences.what_has_gone(candidate, current):
        soundness = Soundness(gone)

    new = [each.new for by, each in signs.items() if each.new and by not in soundness.groups]
    if sum(each.rows for each in new) >= _FEWEST_ROWS:
        nights = [*nights, round(typical_multiple(new), 3)][-_REMEMBERED_NIGHTS:]
    return Tonight(
        soundness,
        nights,
        _pooled(candidate, [each.rows for each in sightings.values() if each.rows]),
        {by: each.live for by, each in sightings.items() if each.live},
        {by for by, each in sightings.items() if each.is_memorised},
        "" if soundness.whole else roughness(new),
    )


def _sighting(record: Sighting | Lost) -> Sighting:
    if not isinstance(record, Lost):
        return record
    unknown = Oddity(0.0, f"the current model could not be scored on it: {record.error}")
    return Sighting(Signs(oddity=unknown), None, None, False, Columns(Drift(), Drift()))


def _pooled(candidate: Candidate, parts: Sequence[HeldOutRows]) -> Live:
    if not parts:
        return NOT_LIVE.copy()
    rows, predictions = pooled(parts, candidate.experiment.dataset)
    metrics, everyone = candidate.metrics.on(rows, ignore), np.arange(len(rows))
    score, baseline = (number(metrics.headline_score(everyone, each)) if each else None for each in predictions)
    return {"rows": len(rows), "score": score, "baseline": baseline}
