"""One stored fit, loaded: to predict with, or to write as the files of an export."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.data.preprocessing import Statistics
from pipeline.errors import InputError, describe
from pipeline.results import Prediction, SavedStage
from pipeline.stages import kind_named
from pipeline.stages.base import FittedStage, LoadContext, StageKind
from pipeline.stages.isolation import isolated
from pipeline.stages.target_transform import TargetTransform
from pipeline.store.model_store import FORMAT
from pipeline.store.model_version import Version

_REINSTALL = "Install the library versions that `manyfit models list --json` shows, or train it again."
_SIMPLIFY = (
    "So the store is as it was. If it holds your own code, give the model as file.py:function; "
    "if it holds pandas objects, such as time stamps, use numbers or text in their place."
)


class StoredChain:
    """`cache` is shared by the groups of a version. No `backend` means that Keras is already loaded."""

    def __init__(
        self, version: Version, by: str | None, backend: str | None, trusted: bool, cache: dict[Any, Any]
    ) -> None:
        self.recipe = version.recipes[version.groups[by].recipe]
        self._artifact, self._backend = version.artifact(by), backend
        self._remedy = _SIMPLIFY if version.is_draft else _REINSTALL
        self.statistics = Statistics(**self._artifact.statistics) if self._artifact.statistics else None
        self._contexts = []
        for index, (stage, saved) in enumerate(zip(self.recipe.stages, self._artifact.stages, strict=True)):
            # `isolated` imports a stage's code, so the stage keeps only code that it needs and that is trusted.
            code = stage.code if saved.needs_code and trusted else None
            stage = replace(stage, code=code, sklearn=saved.about.get("sklearn", {}))
            last = index == len(self.recipe.stages) - 1
            self._contexts.append(LoadContext(stage, index, last, self.recipe.schema, trusted, cache, backend))

    def predict(self, x: Any) -> Prediction:
        """`x` is already preprocessed with `statistics`."""
        for context, fitted in zip(self._contexts, self._fitted, strict=True):
            with isolated(context.stage):
                x = fitted.predict(x) if context.last else fitted.transform(x)
        return TargetTransform(**self._artifact.target).undo(x) if self._artifact.target else x

    def export(self) -> dict[str, bytes]:
        """The files of this model's folder, by path."""
        files, stages = {}, []
        for context, saved, stage in zip(self._contexts, self._artifact.stages, self.recipe.stages, strict=True):
            with self._loading(context, saved) as kind:
                entry, files[entry["file"]] = kind.export(context, saved)
            if "loader" in entry:
                files[f"load{context.index}.py"], entry["loader"] = entry["loader"].encode(), f"load{context.index}.py"
            if saved.needs_code and stage.code:
                folder = f"code{context.index}"
                files |= {f"{folder}/{name}": source.encode() for name, source in stage.code.files.items()}
                entry["code"] = {"file": f"{folder}/{stage.code.entry}", "module": stage.code.module}
            stages.append({"name": stage.name, "sklearn": context.stage.sklearn, **entry})
        described = {"format": FORMAT, **self.recipe.schema.to_json(), "raw": self.recipe.raw, "stages": stages}
        described["input_order"] = self.recipe.schema.input_order
        statistics = vars(self.statistics) if self.statistics else {}
        for part, arrays in (("statistics", statistics), ("target", self._artifact.target)):
            described[part] = {name: each.tolist() for name, each in arrays.items()}
        return files | {"model.json": json.dumps(described, indent=1).encode()}

    @cached_property
    def _fitted(self) -> list[FittedStage]:
        fitted = []
        for context, saved in zip(self._contexts, self._artifact.stages, strict=True):
            with self._loading(context, saved) as kind:
                fitted.append(kind.load(context, saved))
        return fitted

    @contextmanager
    def _loading(self, context: LoadContext, saved: SavedStage) -> Iterator[StageKind]:
        kind = kind_named(saved.kind)
        try:
            if self._backend:
                kind.start(context.stage, self._backend)
            with isolated(context.stage, self._backend):
                yield kind
        except InputError:
            raise
        except Exception as error:
            problem = f"The stored {context.stage.name} cannot be loaded here: {describe(error)}."
            raise InputError(f"{problem} {self._remedy}") from None
