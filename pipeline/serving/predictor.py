"""Predicting a table with one version of a store, on a worker or in the caller's own process."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from pipeline.cluster.batches import Batches, Queue
from pipeline.cluster.jobs import Step, WorkerLost
from pipeline.data.dataset import take
from pipeline.data.features import by_values, encode
from pipeline.data.frames import as_trained, untyped_categories, without_missing_codes
from pipeline.data.named_inputs import inputs_in, side_by_side
from pipeline.data.preprocessing import preprocess
from pipeline.errors import InputError, RunError
from pipeline.execution.placement import predicting, small_work
from pipeline.execution.session import Session
from pipeline.runtime import Device, Tag
from pipeline.serving.stored_chain import StoredChain
from pipeline.spec.settings import Reading
from pipeline.store.model_store import needs_keras
from pipeline.store.model_version import Recipe, Version


@dataclass
class Predictions:
    """A prediction for each row. Classes are numbered as in `Predictor.classes`."""

    values: np.ndarray  # (rows, targets) floats, or (rows,) class numbers
    probabilities: np.ndarray  # (rows, classes); NaN where a model gives none
    confidence: np.ndarray  # (rows, classes): what ranks the rows; NaN where a model gives nothing
    known: np.ndarray  # (rows,) whether the row's group has a model
    bounds: np.ndarray | None = None  # (rows, 2, targets), if any model has intervals; NaN where one has none
    warnings: list[str] = field(default_factory=list)


class Predictor:
    """Holds a version, and loads each group's model when a row first asks for it."""

    def __init__(self, version: Version, backend: str | None, trust_code: bool, reading: Reading | None = None) -> None:
        self.version = version
        self._spelling = reading.model_dump(include={"decimal", "date_format"}) if reading else {}
        self._missing = reading.missing if reading else ()
        self._backend, self._trust_code = backend, trust_code
        self._shared: dict[Any, Any] = {}
        self._chains: dict[str | None, StoredChain] = {}
        recipes = version.recipes.values()
        self.schema = next(iter(recipes)).schema  # the targets, task and --by column are those of every recipe
        self.classes = {name: label for r in recipes for name, label in zip(r.schema.classes, r.labels, strict=True)}

    def __getstate__(self) -> dict[str, Any]:
        """Without the models that it has loaded, which may not pickle."""
        return vars(self) | {"_shared": {}, "_chains": {}}

    def predict(self, rows: Any, first_row: int, blank_unknown: bool) -> Predictions:
        """`rows` is a data frame, an Arrow table, or an array if training was given one."""
        count, classes = rows.shape[0], list(self.classes)
        values = np.zeros(count, int) if classes else np.full((count, len(self.schema.targets)), np.nan)
        probabilities, confidence = np.full((2, count, len(classes)), np.nan)
        predictions = Predictions(values, probabilities, confidence, np.zeros(count, bool))
        if any(recipe.interval for recipe in self.version.recipes.values()):
            predictions.bounds = np.full((count, 2, len(self.schema.targets)), np.nan)
        inputs: dict[str, Any] = {}
        for by, members in self._groups(rows, first_row, blank_unknown).items():
            key = self.version.groups[by].recipe
            recipe = self.version.recipes[key]
            if key not in inputs:
                inputs[key] = self._read(rows, recipe, first_row, predictions.warnings)
            if by not in self._chains:
                self._chains[by] = self._stored(by)
            chain = self._chains[by]
            if chain.statistics:
                prediction = chain.predict(preprocess(inputs[key], recipe.schema, chain.statistics, members))
            else:
                prediction = chain.predict(take(inputs[key], members))
            own = np.array([classes.index(name) for name in recipe.schema.classes], int)
            predictions.known[members] = True
            predictions.values[members] = own[prediction.values] if classes else prediction.values
            if prediction.bounds is not None and predictions.bounds is not None:
                predictions.bounds[members] = prediction.bounds
            if prediction.probabilities is not None:
                predictions.probabilities[members] = 0
                predictions.probabilities[np.ix_(members, own)] = prediction.probabilities
            if prediction.confidence is not None:
                predictions.confidence[members] = -np.inf
                predictions.confidence[np.ix_(members, own)] = prediction.confidence
        return predictions

    def rows_from(self, arrays: Mapping[str, Any]) -> Any:
        """A caller's dict as `predict` takes it: one array if training was given a dict too, or else a table."""
        if next(iter(self.version.recipes.values())).raw and self.schema.inputs:
            return side_by_side(arrays, self.schema.inputs)
        try:
            return pd.DataFrame(
                {name: np.squeeze(each, 1) if np.ndim(each) == 2 else each for name, each in arrays.items()}
            )
        except ValueError as error:
            raise InputError(f"This model takes a table, so each entry of X must be a column of it: {error}.") from None

    def columns(self, predictions: Predictions) -> dict[str, pa.Array]:
        """The columns that `predict` adds to its input. A row without a model is blank."""
        blank, targets = ~predictions.known, self.schema.targets
        if self.classes:
            labels = list(self.classes.values())
            uniform = pa.array(labels if len(set(map(type, labels))) == 1 else list(self.classes))
            added = {"predicted": uniform.take(pa.array(predictions.values, mask=blank))}
            for name, each in zip(self.classes, predictions.probabilities.T, strict=True):
                added[f"proba_{name}"] = pa.array(each, from_pandas=True)
        else:
            names = [f"predicted_{target}" for target in targets] if len(targets) > 1 else ["predicted"]
            added = {}
            for place, name in enumerate(names):
                added[name] = pa.array(predictions.values[:, place], mask=blank)
                if predictions.bounds is not None:
                    for end, values in zip(("low", "high"), predictions.bounds[:, :, place].T, strict=True):
                        added[f"{name}_{end}"] = pa.array(values, from_pandas=True)
        return added | {"version": pa.array(np.full(len(blank), self.version.number))}

    def export(self, by: str | None) -> dict[str, bytes]:
        return self._stored(by).export()

    def _stored(self, by: str | None) -> StoredChain:
        return StoredChain(self.version, by, self._backend, self._trust_code, self._shared)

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
        if recipe.raw and recipe.schema.inputs and is_table:
            rows, is_table = inputs_in(rows, recipe.schema.inputs, first_row), False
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


def predict_in_order(
    session: Session, predictor: Predictor, pieces: Iterator[Any], blank_unknown: bool = False, rows: int | None = None
) -> Iterator[tuple[Any, Predictions]]:
    """Each piece of a table with its predictions, from the workers. Only a few pieces are held at once.

    A network may get a GPU only if the caller says about how many `rows` there are.
    """
    pieces = itertools.chain([next(pieces)], pieces)  # an unreadable table is reported before waiting for workers
    workers = session.workers
    tag: Tag = "TRAIN" if needs_keras(predictor.version.manifest) else "ESTIMATE"
    device = _place_network(session, predictor.version, rows) if tag == "TRAIN" and rows is not None else "CPU"
    shared, window = workers.share(predictor), 2 * workers.count(tag, device) + 1
    held: dict[int, Any] = {}  # by first row, as is `finished`
    finished: dict[int, Predictions] = {}

    def first_rows() -> Iterator[int]:
        first_row = 0
        for piece in pieces:
            held[first_row] = piece
            yield first_row
            first_row += piece.shape[0]

    def steps(batch: list[int], after_oom: bool) -> list[Step]:
        return [Step("predict", tag, device, Predictor.predict, (shared, held[batch[0]], batch[0], blank_unknown))]

    batches: Batches[int] = Batches(workers, session.notify)
    batches.add(Queue(first_rows(), steps, is_ready=lambda: len(held) < window))
    for _, ended, _ in batches.run():
        for first_row, result in ended:
            if isinstance(result, WorkerLost):
                raise RunError(f"Predicting the rows from {first_row + 1} on keeps ending its worker: {result.detail}.")
            finished[first_row] = result
        while held and (earliest := next(iter(held))) in finished:
            yield held.pop(earliest), finished.pop(earliest)


def _place_network(session: Session, version: Version, rows: int) -> Device:
    devices = session.workers.devices()
    if devices.gpus and session.placement.gpus == "auto":
        stages = version.artifact(next(iter(version.groups))).stages
        # A frozen network's weights are in its file.
        weights = sum(
            sum(each.size for each in stage.arrays.values()) or len(stage.architecture) // 4 for stage in stages
        )
        if not predicting(weights, rows, devices).favour_gpu:
            session.notify(small_work([version.manifest["model"]]))
            return "CPU"
    # Only loading the network would show that it needs no cuDNN.
    return session.workers.place(["TRAIN"], needs_cudnn=True)["TRAIN"]
