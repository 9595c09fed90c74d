"""What has changed in a group since its model was trained: which rows are old, which rewritten, and which new."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pipeline.data.dataset import Dataset
from pipeline.data.row_hashes import places_among
from pipeline.data.row_keys import Values, features_of
from pipeline.data.shard import Identity
from pipeline.errors import InputError
from pipeline.store.group_records import GroupModel, History
from pipeline.store.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Change:
    """`places` and the masks have an entry for each of the group's `members`."""

    group: GroupModel  # the champion
    recipe: Recipe
    history: History
    members: np.ndarray
    places: np.ndarray  # among the rows that the model saw, or -1
    is_same: np.ndarray  # to the last digit
    is_new: np.ndarray  # a row that is neither was rewritten, and may or may not have a place
    relabelled: np.ndarray  # those of the `members` that have a place, and another target
    digests: np.ndarray | None = None  # None if no row could be recognised
    problem: InputError | None = None  # why not, if the table is to blame

    @classmethod
    def of(
        cls, group: GroupModel, recipe: Recipe, history: History, dataset: Dataset, identity: Identity, values: Values
    ) -> Self:
        members = dataset.members[group.by]
        none = np.zeros(len(members), bool)
        unknown = cls(
            group,
            recipe,
            history,
            members,
            np.full(len(members), -1),
            is_same=none,
            is_new=none,
            relabelled=members[:0],
        )
        if not history.knows_its_rows:
            return unknown
        try:
            digests = identity.digests_by(recipe.identifying)[members]
        except InputError as error:
            return replace(unknown, problem=error)
        exact = places_among(digests, history.seen)
        is_earlier = _is_earlier(dataset, members, exact, history)
        is_doubted = np.ones(len(members), bool) if dataset.times is None else is_earlier
        places, relabelled = _with_rewritten(exact, members, is_doubted, history, values)
        has_lost_rows = (places >= 0).sum() < len(history.seen)
        # An unknown row of an old period stands in for one that is lost. If none is, it has only come late.
        is_new = (places < 0) & ~is_earlier if has_lost_rows else places < 0
        return cls(group, recipe, history, members, places, exact >= 0, is_new, relabelled, digests)

    @property
    def by(self) -> str | None:
        return self.group.by

    @property
    def new(self) -> np.ndarray:
        return self.members[self.is_new]

    @property
    def old(self) -> np.ndarray:
        return self.members[~self.is_new]

    @property
    def same(self) -> np.ndarray:
        return self.members[self.is_same]

    @property
    def rewritten(self) -> np.ndarray:
        return self.members[~self.is_new & ~self.is_same]

    @property
    def gone(self) -> int:
        """How many of the rows that it saw are not known again."""
        return len(self.history.seen) - int((self.places >= 0).sum())

    @property
    def held(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the champion was tried on, and their places among that hold-out's."""
        if (was_held := self.history.was_held) is None:
            return self.members[:0], self.members[:0]
        is_held = (self.places >= 0) & was_held[self.places]
        return self.members[is_held], (np.cumsum(was_held) - 1)[self.places[is_held]]

    def searched(self, digests: np.ndarray) -> np.ndarray:
        """The rows that a search saw, when they had these `digests`."""
        was_searched = np.isin(self.history.seen, digests)
        if self.history.was_searched is not None:
            was_searched |= self.history.was_searched
        return self.members[(self.places >= 0) & was_searched[self.places]]

    def without_new_rows(self) -> Self:
        """For a model that has evidently trained on them, in another form."""
        return replace(self, is_new=np.zeros_like(self.is_new))

    def without_its_hold_out(self) -> Self:
        """For a model that was tried under another rule of splitting, whose scores say nothing about today's."""
        return replace(self, history=replace(self.history, held_out={}, was_held=None, prediction=None))


def _is_earlier(dataset: Dataset, members: np.ndarray, exact: np.ndarray, history: History) -> np.ndarray:
    """Whether each row is of a time that the model has seen."""
    if dataset.times is None:
        return np.zeros(len(members), bool)
    times = dataset.times[members]
    return times <= (times[exact >= 0].max(initial=-np.inf) if history.latest is None else history.latest)


def _with_rewritten(
    exact: np.ndarray, members: np.ndarray, is_doubted: np.ndarray, history: History, values: Values
) -> tuple[np.ndarray, np.ndarray]:
    """The places with those of rows that were rounded or relabelled, and the latter rows."""
    is_gone = np.ones(len(history.seen), bool)
    is_gone[exact[exact >= 0]] = False
    at_stake = min(is_gone.sum(), (is_doubted & (exact < 0)).sum())
    if history.keys is None or history.grid is None or not at_stake:
        return exact, members[:0]
    # Features that a remaining row shares are a common combination, and do not stand for one row.
    features = features_of(history.keys)
    is_singular = ~np.isin(features, features[~is_gone])
    places = exact.copy()
    for relabelled in (False, True):
        rows = np.flatnonzero(is_doubted & (places < 0))
        gone = np.flatnonzero(is_gone & is_singular if relabelled else is_gone)
        found = values.places_among(members[rows], history.grid, history.keys[gone], relabelled=relabelled)
        rows, matched = rows[found >= 0], gone[found[found >= 0]]
        places[rows] = matched
        is_gone[matched] = False
    is_chance = (places != exact).sum() < at_stake / 2
    return (exact, members[:0]) if is_chance else (places, members[rows])
