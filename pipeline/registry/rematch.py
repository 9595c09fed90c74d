"""On which rows a changed group's candidate is tried against its champion."""

import numpy as np

from pipeline.execution.fit import Fit
from pipeline.registry.changes import Change
from pipeline.registry.hold_out import HELD_SHARE, Splitter
from pipeline.scoring.oddities import FEWEST_ROWS


def on_new_rows(splitter: Splitter, change: Change) -> Fit | None:
    """If there are enough that the champion has not seen."""
    new, dataset = change.new, splitter.dataset
    if dataset.units is not None:  # --group: it has seen others of these rows' values
        new = new[~np.isin(dataset.units[new], dataset.units[change.old])]
    new = new[~splitter.searched[new]]
    # The candidate gets half of the new rows at least, or it could not show that it has followed a drift.
    wanted = max(FEWEST_ROWS, min(len(new) / 2, HELD_SHARE * len(change.members)))
    return splitter.hold_out(change.by, new, wanted) if len(new) > wanted else None


def on_same_split(splitter: Splitter, change: Change) -> Fit | None:
    """It holds out what the champion's hold-out did, and a share of the new rows. So two can be paired."""
    held, dataset = change.held[0], splitter.dataset
    if dataset.times is not None:
        fit = splitter.hold_out(change.by, np.union1d(held, change.new))
    else:
        fit = splitter.holding(change.by, _with_new_rows(splitter, change, held))
    if len(held) and fit and HELD_SHARE / 3 < len(fit.test) / len(change.members) < 2 * HELD_SHARE:
        return fit
    return splitter.hold_out(change.by)


def _with_new_rows(splitter: Splitter, change: Change, held: np.ndarray) -> np.ndarray:
    """A new row's digest decides, so that no night's order of rows does. Rows of one --group value stay together."""
    members, new = change.members, change.new
    is_drawn = splitter.digests[new] % np.uint64(round(1 / HELD_SHARE)) == 0
    if (units := splitter.dataset.units) is None:
        held = np.union1d(held, new[is_drawn])
    else:
        own, first = np.unique(units[new], return_index=True)
        drawn = np.setdiff1d(own[is_drawn[first]], units[change.old])
        held = members[np.isin(units[members], np.union1d(units[held], drawn))]
    return held[~splitter.searched[held]]
