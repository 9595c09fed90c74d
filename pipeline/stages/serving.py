"""Predicting a table with one version of a store, on a worker or in the caller's own process."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.data.encoding import by_values, encode
from pipeline.data.frames import as_trained, untyped_categories, without_missing_codes
from pipeline.data.preprocessing import preprocess
from pipeline.errors import InputError
from pipeline.stages.restoring import FittedChain, Restorer
from pipeline.stages.work import take
from pipeline.store.model_version import Recipe, Version


@dataclass
class Answer:
    """A prediction for each row. Classes are numbered as in `Server.classes`."""

    values: np.ndarray  # (rows, targets) floats, or (rows,) class numbers
    probabilities: np.ndarray  # (rows, classes); NaN where a model gives none
    confidence: np.ndarray  # (rows, classes): what ranks the rows; NaN where a model gives nothing
    known: np.ndarray  # (rows,) whether the row's group has a model
    warnings: list[str] = field(default_factory=list)


class Server:
    """Holds a version, and loads each group's model when a row first asks for it."""

    def __init__(
        self,
        version: Version,
        backend: str | None,
        *,
        trust_code: bool,
        decimal: str | None = None,
        date_format: str | None = None,
        missing: Sequence[str] = (),
    ) -> None:
        self.version = version
        self._spelling: dict[str, Any] = {"decimal": decimal, "date_format": date_format}
        self._missing = missing
        self._restorer = Restorer(backend, trust_code)
        self._chains: dict[str | None, FittedChain] = {}
        recipes = version.recipes.values()
        self.schema = next(iter(recipes)).schema  # the targets, task and --by column are those of every recipe
        self.classes = {name: label for r in recipes for name, label in zip(r.schema.classes, r.labels, strict=True)}

    def predict(self, rows: Any, first_row: int, blank_unknown: bool) -> Answer:
        """`rows` is a data frame, an Arrow table, or an array if training was given one."""
        count, classes = rows.shape[0], list(self.classes)
        values = np.zeros(count, int) if classes else np.full((count, len(self.schema.targets)), np.nan)
        probabilities, confidence = np.full((2, count, len(classes)), np.nan)
        answer = Answer(values, probabilities, confidence, np.zeros(count, bool))
        inputs: dict[str, Any] = {}
        for by, members in self._groups(rows, first_row, blank_unknown).items():
            key = self.version.groups[by].recipe
            recipe = self.version.recipes[key]
            if key not in inputs:
                inputs[key] = self._read(rows, recipe, first_row, answer.warnings)
            if by not in self._chains:
                self._chains[by] = self._restorer.chain(recipe, self.version.kept(by))
            chain = self._chains[by]
            if chain.statistics:
                prediction = chain.predict(preprocess(inputs[key], recipe.schema, chain.statistics, members))
            else:
                prediction = chain.predict(take(inputs[key], members))
            own = np.array([classes.index(name) for name in recipe.schema.classes], int)
            answer.known[members] = True
            answer.values[members] = own[prediction.values] if classes else prediction.values
            if prediction.probabilities is not None:
                answer.probabilities[members] = 0
                answer.probabilities[np.ix_(members, own)] = prediction.probabilities
            if prediction.confidence is not None:
                answer.confidence[members] = -np.inf
                answer.confidence[np.ix_(members, own)] = prediction.confidence
        return answer

    def columns(self, answer: Answer) -> dict[str, pa.Array]:
        """The columns that `predict` adds to its input. A row without a model is blank."""
        blank, targets = ~answer.known, self.schema.targets
        if self.classes:
            labels = list(self.classes.values())
            uniform = pa.array(labels if len(set(map(type, labels))) == 1 else list(self.classes))
            added = {"predicted": uniform.take(pa.array(answer.values, mask=blank))}
            for name, each in zip(self.classes, answer.probabilities.T, strict=True):
                added[f"proba_{name}"] = pa.array(each, from_pandas=True)
        else:
            names = [f"predicted_{target}" for target in targets] if len(targets) > 1 else ["predicted"]
            added = {name: pa.array(each, mask=blank) for name, each in zip(names, answer.values.T, strict=True)}
        return added | {"version": pa.array(np.full(len(blank), self.version.number))}

    def _groups(self, rows: Any, first_row: int, blank_unknown: bool) -> dict[str | None, np.ndarray]:
        if not self.schema.by:
            return {None: np.arange(rows.shape[0])} if rows.shape[0] else {}
        codes, names = pd.factorize(by_values(rows, self.schema))
        order = np.argsort(codes, kind="stable")
        parts = np.split(order, np.searchsorted(codes[order], np.arange(len(names))))
        groups = {by: members for by, members in zip([None, *names], parts, strict=True) if len(members)}
        unknown = [by for by in groups if by not in self.version.groups]
        if unknown and not blank_unknown:
            raise InputError(
                f"Data row {first_row + groups[unknown[0]][0] + 1} has {'/'.join(self.schema.by)} = "
                f"{unknown[0] or ''!r}, for which version {self.version.number} has no model. "
                "Retrain, or add --unknown blank."
            )
        return {by: members for by, members in groups.items() if by in self.version.groups}

    def _read(self, rows: Any, recipe: Recipe, first_row: int, warnings: list[str]) -> Any:
        is_table, missing = isinstance(rows, pd.DataFrame | pa.Table), [*recipe.schema.missing, *self._missing]
        if recipe.raw and "shape" in recipe.raw:
            if isinstance(rows, pa.Table) or list(rows.shape[1:]) != recipe.raw["shape"]:
                raise InputError(
                    f"This model was trained on an array with rows of shape {tuple(recipe.raw['shape'])}. "
                    "Give such an array to pipeline.load(store).predict."
                )
            return without_missing_codes(rows.to_numpy() if is_table else rows, missing)
        if not is_table:
            dense = rows.toarray() if hasattr(rows, "toarray") else without_missing_codes(rows, ())
            rows = pd.DataFrame(dense.reshape(len(dense), -1)).add_prefix("x")
        if not recipe.raw:
            return encode(
                rows, recipe.schema, first_row=first_row, warn=warnings.append, missing=missing, **self._spelling
            )
        for name in untyped_categories(rows, recipe.raw):
            warnings.append(
                f"Column {name!r} is passed as text, and version {self.version.number} does not record whether its "
                "categories were numbers. If they were, these predictions are wrong: use Parquet, or train again."
            )
        return as_trained(rows, recipe.raw, first_row=first_row, missing=missing, **self._spelling)
