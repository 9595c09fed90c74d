"""One stored fit, loaded: to predict with, or to write as the files of an export."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from pipeline.base.installed import installed_version
from pipeline.base.messages import Warn
from pipeline.base.redaction import holds_secret, redacted, secrets_in, source_has_secret
from pipeline.data.input import Input
from pipeline.data.preprocessing import Statistics
from pipeline.data.target_transform import TargetTransform
from pipeline.data.traits import traits_of
from pipeline.errors import InputError, describe
from pipeline.results import Prediction, SavedStage
from pipeline.scoring.ensembles import stored_mean
from pipeline.scoring.intervals import Calibration
from pipeline.stages import kind_named
from pipeline.stages.base import FittedStage, LoadContext, StageKind
from pipeline.stages.isolation import isolated
from pipeline.store.arrays import as_npz
from pipeline.store.format1 import upgraded_stage
from pipeline.store.model_store import FORMAT
from pipeline.store.model_version import Version
from pipeline.store.recipe import Recipe

_SIMPLIFY = (
    "So the store is as it was. If it holds your own code, give the model as file.py:function; "
    "if it holds pandas objects, such as time stamps, use numbers or text in their place."
)


class Exported(NamedTuple):
    files: dict[str, bytes]  # by path
    private: set[str]  # those that hold a secret


class StoredChain:
    """`cache` is shared by the groups of a version. No `backend` means that Keras is already loaded."""

    def __init__(
        self, version: Version, by: str | None, backend: str | None, trusted: bool, cache: dict[Any, Any]
    ) -> None:
        self.recipe, self._is_draft = version.recipe(by), version.is_draft
        self._artifact, self._backend = version.artifact(by), backend
        self.statistics = Statistics(**self._artifact.statistics) if self._artifact.statistics else None
        self._calibration = Calibration.from_arrays(self._artifact.interval) if self._artifact.interval else None
        self._contexts = []  # of each member's stages in turn
        blend = self._artifact.blend
        self._members = [self.recipe.members[place] for place in blend["members"]] if blend else self.recipe.members
        links = itertools.product(self._members, enumerate(self.recipe.stages))
        for (params, (index, stage)), saved in zip(links, self._artifact.stages, strict=True):
            # `isolated` imports a stage's code, so the stage keeps only code that it needs and that is trusted.
            code = stage.code if saved.needs_code and trusted else None
            stage = replace(stage.with_params(params), code=code, sklearn=saved.about.get("sklearn", {}))
            last = index == len(self.recipe.stages) - 1
            context = LoadContext(stage, index, last, self.recipe.schema, trusted, cache, backend)
            self._contexts.append(replace(context, steps=saved.about.get("steps", {})))

    @property
    def size(self) -> int:
        """Roughly, in bytes."""
        stages = self._artifact.stages
        return sum(each.nbytes for stage in stages for each in stage.arrays.values()) + sum(
            len(each) for stage in stages for each in stage.files.values()
        )

    def load(self) -> None:
        """Now, and not with the first prediction."""
        _ = self._fitted

    def predict(self, source: Input, rows: np.ndarray, warn: Warn) -> Prediction:
        members = list(self._members_predictions(source.prepared(self.statistics, rows)))
        classes, blend = len(self.recipe.schema.classes), self._artifact.blend
        prediction = stored_mean(members, classes, blend, votes=self.recipe.votes)
        if not self._calibration:
            return prediction
        return self._calibration.around(prediction, partial(traits_of, source.x, rows), warn)

    def _members_predictions(self, x: Any) -> Iterator[Prediction]:
        target = self._artifact.target
        rows: Any = x
        for context, fitted in zip(self._contexts, self._fitted, strict=True):
            if not context.index:  # an estimator may change its input
                rows = x.copy() if len(self._members) > 1 else x
            with isolated(context.stage):
                rows = fitted.predict(rows) if context.last else fitted.transform(rows)
            if context.last:
                yield TargetTransform(**target).undo(rows) if target else rows

    def export(self) -> Exported:
        """The files of this model's folder."""
        files, private, stages = {}, set(), []
        for place, (context, saved) in enumerate(zip(self._contexts, self._artifact.stages, strict=True)):
            stage, secrets = self.recipe.stages[context.index], secrets_in(context.stage.params)
            with self._loading(context, saved) as (kind, upgraded):
                entry, content = kind.export(context, upgraded)
            if len(self._members) > 1:
                entry["file"] = f"member{place // len(self.recipe.stages)}/{entry['file']}"
            files[entry["file"]] = content
            if saved.has_secret or holds_secret(content, secrets):
                private.add(entry["file"])
            if secrets and "rebuild" in entry:
                if self._does_without_secrets(context, saved):
                    entry["rebuild"]["params"] = redacted(context.stage.params)
                else:
                    private.add("model.json")
            if "loader" in entry:
                files[f"load{context.index}.py"], entry["loader"] = entry["loader"].encode(), f"load{context.index}.py"
            if saved.needs_code and stage.code:
                folder = f"code{context.index}"
                files |= {f"{folder}/{name}": source.encode() for name, source in stage.code.files.items()}
                private |= {f"{folder}/{name}" for name, text in stage.code.files.items() if source_has_secret(text)}
                entry["code"] = {"file": f"{folder}/{stage.code.entry}", "module": stage.code.module}
            stages.append({"name": stage.name, "sklearn": context.stage.sklearn, **entry})
        files |= {"interval.npz": as_npz(self._artifact.interval)} if self._calibration else {}
        return Exported(files | {"model.json": self._described(stages)}, private)

    def _does_without_secrets(self, context: LoadContext, saved: SavedStage) -> bool:
        """Whether the user's function still builds the stored model, as its probe shows."""
        stage = replace(context.stage, params=redacted(context.stage.params))
        with suppress(InputError), self._loading(context, saved) as (kind, upgraded):
            kind.load(replace(context, stage=stage, cache={}), upgraded)
            return "probe" in saved.arrays
        return False

    def _described(self, stages: list[dict[str, Any]]) -> bytes:
        described = {"format": FORMAT, **self.recipe.schema.to_json(), "raw": self.recipe.raw, "stages": stages}
        described |= {"input_order": self.recipe.schema.input_order, "members": len(self._members)}
        described["votes"] = self.recipe.votes
        if self.recipe.interval:
            described["interval"] = {"level": self.recipe.interval, "file": "interval.npz"}
        statistics = self.statistics.arrays if self.statistics else {}
        parts = {"statistics": statistics, "target": self._artifact.target, "blend": self._artifact.blend}
        for part, arrays in parts.items():
            described[part] = {name: each.tolist() for name, each in arrays.items()}
        return json.dumps(described, indent=1).encode()

    @cached_property
    def _fitted(self) -> list[FittedStage]:
        fitted = []
        for context, saved in zip(self._contexts, self._artifact.stages, strict=True):
            with self._loading(context, saved) as (kind, upgraded):
                fitted.append(kind.load(context, upgraded))
        return fitted

    @contextmanager
    def _loading(self, context: LoadContext, saved: SavedStage) -> Iterator[tuple[StageKind, SavedStage]]:
        try:
            saved = upgraded_stage(saved, is_builtin=context.stage.source == "builtin")
            kind = kind_named(saved.kind)
            if self._backend:
                kind.start(context.stage, self._backend)
            with isolated(context.stage, self._backend):
                yield kind, saved
        except InputError:
            raise
        except Exception as error:
            cause = context.stage.without_secrets(describe(error))
            problem = f"The stored {context.stage.name} cannot be loaded here: {cause}."
            raise InputError(f"{problem} {_SIMPLIFY if self._is_draft else _reinstall(self.recipe)}") from None


def _reinstall(recipe: Recipe) -> str:
    libraries = {name: version for name, version in recipe.libraries.items() if name != "manyfit"}
    changed = {name: version for name, version in libraries.items() if installed_version(name) != version}
    pins = " ".join(f"{name}=={version}" for name, version in (changed or libraries).items())
    return f"Install what it was trained with (`pip install {pins}`), or replace it with `manyfit retrain`."
