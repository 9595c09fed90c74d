"""Predicting a table with one version of a store, on a worker or in the caller's own process."""

import copy
import sys
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from cachetools import LRUCache

from pipeline.base.hashing import digest
from pipeline.base.messages import Caution
from pipeline.base.role import current_role
from pipeline.data.dataset import Schema
from pipeline.data.drift import Drift, may_drift
from pipeline.data.input import Input
from pipeline.errors import InputError
from pipeline.results import PER_CLASS, Prediction
from pipeline.serving.rows import columns_of, first_unknown, groups_in, input_from
from pipeline.serving.stored_chain import Exported, StoredChain
from pipeline.spec.settings import Reading
from pipeline.store.group_records import Groups
from pipeline.store.model_version import Version
from pipeline.store.recipe import Recipe

_KEPT_BYTES = 1 << 29  # of loaded models
_BYTES_OF_OBJECTS = 10_000  # that any loaded model takes


@dataclass
class Answer:
    """For each row of a table. Classes are numbered as in `Predictor.classes`.

    An output is NaN where a model does not give it. `decisions` is whatever ranks a model's rows best.
    """

    prediction: Prediction
    known: np.ndarray  # (rows,) whether the row's group has a model
    warnings: list[Caution] = field(default_factory=list)
    drift: Drift = field(default_factory=Drift)


class Predictor:
    """Holds a version, and loads each group's model when a row first asks for it."""

    def __init__(self, version: Version, backend: str | None, trust_code: bool, reading: Reading | None = None) -> None:
        self.version = version
        self._spelling = reading.model_dump(include={"decimal", "date_format"}) if reading else {}
        self._missing = reading.missing if reading else ()
        self._backend, self._trust_code = backend, trust_code
        self._shared: dict[Any, Any] = {}
        self._chains = _chain_cache()
        self._readings: dict[Recipe, str] = {}
        recipes = version.recipes.values()
        self.schema = version.newest_recipe.schema
        self.classes = {name: label for r in recipes for name, label in zip(r.schema.classes, r.labels, strict=True)}

    def __getstate__(self) -> dict[str, Any]:
        """Without the models that it has loaded, which may not pickle."""
        return vars(self) | {"_shared": {}, "_chains": None, "_readings": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _chains=_chain_cache())

    def without_models(self) -> "Predictor":
        """One that is given them with each piece."""
        light = copy.copy(self)
        light.version = self.version.with_groups(self.version.groups.take(()))
        return light

    def predict(
        self, rows: Any, first_row: int, blank_unknown: bool, models: Groups | None = None, *, is_whole: bool = False
    ) -> Answer:
        """`rows` is a data frame, an Arrow table, or an array if training was given one.

        Unless it `is_whole`, its drift will be added to that of other pieces.
        """
        version = self.version if models is None else self.version.with_groups(models)
        answer = self._blank(rows.shape[0])
        groups = groups_in(rows, self.schema)
        if not blank_unknown and (row := first_unknown(groups, version.groups, self.schema, first_row)):
            raise InputError(
                f"{row}, for which version {version.number} has no model. Retrain, or add --unknown blank."
            )
        by_recipe: dict[Recipe, dict[str | None, np.ndarray]] = defaultdict(dict)
        for by in (by for by in groups if by in version.groups):
            by_recipe[version.recipe(by)][by] = groups[by]
        inputs: dict[str, Input] = {}
        for recipe, alike in by_recipe.items():
            if (reading := self._reading(recipe)) not in inputs:
                how = {"first_row": first_row, "missing": self._missing, **self._spelling}
                inputs[reading] = input_from(rows, recipe.schema, recipe.raw, answer.warnings.append, **how)
            own = inputs[reading]
            if not (is_whole and len(by_recipe) == 1) or may_drift(own.x, recipe.schema, recipe.profile):
                answer.drift.look_at(own.x, recipe.schema, np.concatenate(list(alike.values())), recipe.profile)
            for by, members in alike.items():
                chain = self._chains.get(by) or self._chains.setdefault(by, self._stored(version, by))
                self._enter(answer, members, chain.predict(own, members, answer.warnings.append), recipe.schema)
        return answer

    def obstacle(self, by: str | None, models: Groups) -> str:
        """Why the group's model no longer loads; empty if it does."""
        try:
            self._stored(self.version.with_groups(models), by).load()
        except InputError as error:
            return str(error)
        return ""

    def _blank(self, rows: int) -> Answer:
        targets = len(self.schema.targets)
        if self.classes:
            outputs = {name: np.full((rows, len(self.classes)), np.nan) for name in PER_CLASS}
            return Answer(Prediction(np.zeros(rows, int), **outputs), np.zeros(rows, bool))
        has_intervals = any(recipe.interval for recipe in self.version.recipes.values())
        bounds = np.full((rows, 2, targets), np.nan) if has_intervals else None
        quantiles = np.full((rows, len(self.schema.quantiles)), np.nan) if self.schema.quantiles else None
        values = np.full((rows, targets), np.nan)
        return Answer(Prediction(values, bounds=bounds, quantiles=quantiles), np.zeros(rows, bool))

    def _enter(self, whole: Answer, rows: np.ndarray, prediction: Prediction, schema: Schema) -> None:
        """One group's prediction, whose model may know fewer classes than the version, or other quantiles."""
        if schema.quantiles != self.schema.quantiles:
            prediction = replace(prediction, quantiles=None)
        if classes := schema.classes:
            codes = np.array(list(map(list(self.classes).index, classes)), int)
            prediction = replace(prediction, decisions=prediction.confidence).among(codes, len(self.classes))
        whole.known[rows] = True
        for name, output in prediction.outputs.items():
            getattr(whole.prediction, name)[rows] = output

    def _reading(self, recipe: Recipe) -> str:
        """The same for all recipes that read a table alike. Each night's has ranges of its own."""
        if recipe not in self._readings:
            schema = recipe.schema.without_ranges
            self._readings[recipe] = digest(schema.features, schema.missing, schema.inputs, recipe.raw)
        return self._readings[recipe]

    def columns(self, answer: Answer) -> dict[str, pa.Array]:
        """The columns that `predict` adds to its input. A row without a model is blank."""
        blank = ~answer.known
        columns = columns_of(answer.prediction, self.schema, list(self.classes))
        added = {name: pa.array(values, mask=blank | np.isnan(values)) for name, values in columns.items()}
        if labels := list(self.classes.values()):
            uniform = pa.array(labels if len(set(map(type, labels))) == 1 else list(self.classes))
            added["predicted"] = uniform.take(added["predicted"])
        return added | {"version": pa.array(np.full(len(blank), self.version.number))}

    def arrays(self, answer: Answer) -> dict[str, Any]:
        """The same columns for a data frame."""
        if self.classes or not answer.known.all():
            return {name: column.to_pandas().array for name, column in self.columns(answer).items()}
        columns = columns_of(answer.prediction, self.schema, ())
        return columns | {"version": np.full(len(answer.known), self.version.number)}

    def export(self, by: str | None) -> Exported:
        return self._stored(self.version, by).export()

    def _stored(self, version: Version, by: str | None) -> StoredChain:
        return StoredChain(version, by, self._backend, self._trust_code, self._shared)


def _chain_cache() -> LRUCache[str | None, StoredChain]:
    most = min(_KEPT_BYTES, (current_role().memory or sys.maxsize) // 16)
    return LRUCache(most, partial(_size_in_cache, most))


def _size_in_cache(most: int, chain: StoredChain) -> int:
    return min(most, chain.size + _BYTES_OF_OBJECTS)
