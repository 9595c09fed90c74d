"""One version of a store, opened. docs/reference/stores.md describes its files."""

import io
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pipeline.data.dataset import SplitBy
from pipeline.data.io.conventions import Conventions
from pipeline.errors import InputError
from pipeline.results import FitArtifact
from pipeline.spec.summaries import Manifest, StoredSearch
from pipeline.store import format1
from pipeline.store.checked_files import CheckedFiles
from pipeline.store.format1.groups import ZippedGroups
from pipeline.store.group_records import (
    GroupModel,
    Groups,
    HeldGroups,
    History,
    PackedModel,
    decode_history,
    decode_model,
)
from pipeline.store.model_store import FORMAT, Store
from pipeline.store.packs import RECIPES, Packs
from pipeline.store.recipe import Recipe, fraction_columns

TRIALS, SEARCHED = "trials.csv", "searched.npy"


@dataclass(frozen=True, eq=False)
class KeptSearch:
    record: StoredSearch
    trials: bytes  # as CSV
    rows: np.ndarray  # the digests of those that it saw, which must never judge its choice


@dataclass(frozen=True, eq=False)
class Version:
    """It no longer needs its folder. A group's model is read when it is asked for."""

    manifest: Manifest
    recipes: Mapping[str, Recipe]  # the newest first
    files: Mapping[str, bytes]
    groups: Groups
    is_draft: bool = False
    int96_unit: str = "us"

    @classmethod
    def read(cls, store: Store, number: int | None = None, *, whole: bool = False) -> Self:
        """With `whole`, every byte is checked now, and otherwise when it is read."""
        with store.reading(number) as number:
            manifest = store.manifest(number)
            try:
                return cls._at(store, CheckedFiles(store.folder(number), manifest["files"]), manifest, whole)
            except PermissionError as error:
                raise InputError(
                    f"This account may not read {error.filename or store.path}. A file that holds a secret is kept "
                    "for whoever trained the model, who can share it."
                ) from None
            except (OSError, KeyError, TypeError, AttributeError) as error:
                raise store.damaged(f"in version {number}, {error}") from None

    @classmethod
    def _at(cls, store: Store, own: CheckedFiles, manifest: Manifest, whole: bool) -> Self:
        files = {name: own.read(name) for name in own.checksums}
        groups: Groups
        int96_unit = "us"
        if manifest["format"] > 1:
            packs = [CheckedFiles(store.pack(pack["number"]), pack["files"]) for pack in manifest["packs"]]
            groups = Packs(packs, lambda what: store.damaged(f"in version {manifest['version']}, {what}"), whole=whole)
            files, saved = files | groups.shared_files(), groups.recipes()
        else:
            groups = ZippedGroups(files.pop("fits.zip"), files.pop("groups.json"))
            saved = json.loads(files[RECIPES])
            int96_unit = format1.INT96_UNIT
        recipes = {key: Recipe.from_json(format1.upgraded_recipe(each), files) for key, each in saved.items()}
        return cls(manifest, recipes, files, groups, int96_unit=int96_unit)

    @classmethod
    def unsaved(cls, recipe: Recipe, models: Mapping[str | None, PackedModel], name: str, backend: str) -> Self:
        """Fits that are never written. The manifest has only what predicting needs."""
        manifest: Any = {"version": 0, "model": name, "settings": {}, "backend": backend}
        manifest["kinds"] = sorted({kind for model in models.values() for kind in model.kinds.split()})
        files = {file: content for model in models.values() for file, content in model.networks}
        groups = {by: (GroupModel(by, "", 0, 0, True), model.record) for by, model in models.items()}
        return cls(manifest, {"": recipe}, files, HeldGroups(groups))

    def to_plain(self) -> dict[str, Any]:
        """In a store's own forms, and in none of our classes, so that a later release reads a pickle of it."""
        files, recipes = dict(self.files), {}
        for key, recipe in self.recipes.items():
            recipes[key] = recipe.to_json()
            for stage, saved in zip(recipe.stages, recipes[key]["stages"], strict=True):
                saved |= {"params": dict(stage.params), "payload": stage.payload, "in_process": stage.in_process}
                if stage.code:
                    files |= {
                        f"{saved['code']['folder']}/{name}": text.encode() for name, text in stage.code.files.items()
                    }
        groups = [(tuple(self.groups[by]), self.groups.record(by, "models")) for by in self.groups]
        about = {"format": FORMAT, "manifest": dict(self.manifest), "int96_unit": self.int96_unit}
        return about | {"recipes": recipes, "files": files, "groups": groups}

    @classmethod
    def from_plain(cls, saved: dict[str, Any]) -> Self:
        if saved["format"] > FORMAT:
            raise InputError("This estimator was pickled by a later manyfit. Upgrade manyfit.")
        recipes = {key: Recipe.from_json(each, saved["files"]) for key, each in saved["recipes"].items()}
        groups = HeldGroups({group[0]: (GroupModel(*group), record) for group, record in saved["groups"]})
        return cls(saved["manifest"], recipes, saved["files"], groups, int96_unit=saved["int96_unit"])

    def __reduce__(self) -> tuple[Any, ...]:
        groups = self.groups if isinstance(self.groups, HeldGroups) else self.groups.take(self.groups)
        return Version, (self.manifest, self.recipes, self.files, groups, self.is_draft, self.int96_unit)

    def with_groups(self, groups: Groups) -> Self:
        return replace(self, groups=groups)

    @property
    def number(self) -> int:
        return self.manifest["version"]

    @property
    def newest_recipe(self) -> Recipe:
        """Its targets, task and --by columns are those of every recipe."""
        return next(iter(self.recipes.values()))

    @property
    def conventions(self) -> Conventions:
        """How to read a table for this version."""
        recipes = self.recipes.values()
        plain = [name for recipe in recipes for name in fraction_columns(recipe.raw or {})]
        if "%" not in "".join(filter(None, self.groups)):
            plain += self.newest_recipe.schema.by
        return Conventions.of([recipe.schema for recipe in recipes], plain, self.int96_unit)

    @property
    def split_by(self) -> SplitBy:
        """Before format 3, only the user chose."""
        stated = {name: value for name in ("time", "group") if (value := self.manifest["settings"].get(name))}
        chosen = self.manifest.get("split_by", stated)
        split = SplitBy(**chosen, is_found=bool(chosen) and not stated)
        is_feature = split.column in self.newest_recipe.schema.encoded_features
        return split._replace(finer=tuple(split.finer), is_feature=is_feature)

    @property
    def columns(self) -> list[str]:
        """Those of its table. Before format 3, only the ones that were used or dropped are known."""
        used = [name for recipe in self.recipes.values() for name in recipe.identifying]
        return self.manifest.get("columns") or [*used, *self.manifest["settings"].get("drop", ())]

    @property
    def search(self) -> KeptSearch | None:
        if "search" not in self.manifest:
            return None
        return KeptSearch(self.manifest["search"], self.files[TRIALS], np.load(io.BytesIO(self.files[SEARCHED])))

    def require_trust(self, trusted: bool) -> None:
        if self.manifest["needs_code"] and not trusted:
            raise InputError(
                f"Version {self.number} needs its own Python code, which loading would run. "
                "If you trust whoever wrote this store, add --trust-code."
            )

    def recipe(self, by: str | None) -> Recipe:
        return self.recipes[self.groups[by].recipe]

    def artifact(self, by: str | None) -> FitArtifact:
        return decode_model(self.groups.record(by, "models"), self.files)

    def history(self, by: str | None) -> History:
        return decode_history(self.groups.record(by, "histories"))
