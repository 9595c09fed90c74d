"""One version of a store, read or written. docs/formats.md describes its files."""

import hashlib
import io
import json
import zipfile
from collections import ChainMap, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from pipeline.data.dataset import Schema
from pipeline.data.io.precedent import Precedent
from pipeline.errors import InputError
from pipeline.files import atomically, write_json
from pipeline.hashing import digest
from pipeline.models.chain import Stage
from pipeline.models.user_code import Code
from pipeline.records import HeldOut, Manifest, Provenance, StoredSearch
from pipeline.results import FitArtifact, SavedStage
from pipeline.store.model_store import FORMAT, MANIFEST, Store, now

_FITS, _GROUPS, _RECIPES = "fits.zip", "groups.json", "recipes.json"
_TRIALS, _SEARCHED = "trials.csv", "searched.npy"
_HEADER_BYTES = 10_000_000  # NumPy's default refuses the header of a network with a few hundred weight arrays


def jsonable(value: Any) -> Any:
    """`value` as strict JSON holds it: what JSON lacks becomes text."""
    return json.loads(json.dumps(value, default=str), parse_constant=str)


@dataclass(frozen=True, eq=False)
class Recipe:
    """What the fits of one training run share. Retraining group by group leaves a version with several."""

    schema: Schema
    stages: tuple[Stage, ...]
    digest: str  # of the model, the settings and the columns: under an equal one, equal rows give an equal fit
    labels: list[Any]  # the classes, in the type that they were given in
    identifying: list[str]  # the columns whose values tell one row from another
    raw: dict[str, Any] | None = None  # for a chain that takes X as it is: its columns' types, or its shape
    libraries: dict[str, str] = field(default_factory=dict)  # the versions that fitted it
    builds: list[str] = field(default_factory=list)  # a digest of what each stage of the user's own was built as
    members: list[Mapping[str, Any]] = field(default_factory=lambda: [{}])  # the parameters that a search gave each
    interval: float | None = None  # the level of its prediction intervals

    def to_json(self) -> dict[str, Any]:
        stages = [
            {
                "name": stage.name,
                "source": "file" if stage.code else stage.source,
                "params": jsonable(stage.params),
                "code": stage.code and {"folder": f"code/{stage.code.digest}", "entry": stage.code.entry},
            }
            for stage in self.stages
        ]
        return {**vars(self), "schema": self.schema.to_json(), "stages": stages, "members": jsonable(self.members)}

    @classmethod
    def from_json(cls, saved: dict[str, Any], files: Mapping[str, bytes]) -> Self:
        def code(folder: str, entry: str) -> Code:
            own = {name.removeprefix(f"{folder}/"): data for name, data in files.items() if name.startswith(folder)}
            return Code(entry, {name: data.decode() for name, data in own.items()}, folder)

        stages = tuple(Stage(**{**stage, "code": stage["code"] and code(**stage["code"])}) for stage in saved["stages"])
        return cls(**{**saved, "schema": Schema.from_json(saved["schema"]), "stages": stages})


@dataclass(frozen=True)
class GroupModel:
    """One fitted model of a version: the only one, or that of a --by value."""

    by: str | None
    recipe: str
    rows: int
    trained: int  # the version that fitted it; later ones may carry it over
    needs_code: bool
    held_out: HeldOut = field(default_factory=HeldOut)  # how it did before it was refitted on all rows
    weighting: str = ""  # a digest of its rows' weights, if they had any


@dataclass(frozen=True, eq=False)
class KeptSearch:
    record: StoredSearch
    trials: bytes  # as CSV
    rows: np.ndarray  # the digests of those that it saw, which must never judge its choice


class Version:
    """A whole version in memory, checked against its manifest. It can travel to workers that have no store."""

    def __init__(self, manifest: Manifest, files: dict[str, bytes], is_draft: bool = False) -> None:
        self.manifest, self.files, self.number = manifest, files, manifest["version"]
        self.is_draft = is_draft
        self.recipes = {key: Recipe.from_json(saved, files) for key, saved in json.loads(files[_RECIPES]).items()}
        self.groups = {saved["by"]: GroupModel(**saved) for saved in json.loads(files[_GROUPS])}
        self._places = {by: place for place, by in enumerate(self.groups)}

    @classmethod
    def read(cls, store: Store, number: int | None = None) -> Self:
        number = store.resolve(number)
        try:
            return cls.at(store.folder(number), store.manifest(number))
        except (OSError, KeyError, TypeError, AttributeError) as error:
            raise store.damaged(f"in version {number}, {error}") from None

    @classmethod
    def at(cls, folder: Path, manifest: Manifest, *, is_draft: bool = False) -> Self:
        files = {}
        for name, checksum in manifest["files"].items():
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise OSError(f"the manifest names {name}, which is outside it")
            files[name] = (folder / name).read_bytes()
            if hashlib.sha256(files[name]).hexdigest() != checksum:
                raise OSError(f"{name} has changed since it was written")
        return cls(manifest, files, is_draft)

    @property
    def precedent(self) -> Precedent:
        """How to read a table for this version."""
        recipes = self.recipes.values()
        plain = [name for recipe in recipes for name in fraction_columns(recipe.raw or {})]
        if "%" not in "".join(filter(None, self.groups)):
            plain += next(iter(recipes)).schema.by
        int96_unit = "ns" if self.manifest["format"] == 1 else "us"
        return Precedent.of([recipe.schema for recipe in recipes], plain, int96_unit)

    @property
    def search(self) -> KeptSearch | None:
        if "search" not in self.manifest:
            return None
        return KeptSearch(self.manifest["search"], self.files[_TRIALS], np.load(io.BytesIO(self.files[_SEARCHED])))

    def require_trust(self, trusted: bool) -> None:
        if self.manifest["needs_code"] and not trusted:
            raise InputError(
                f"Version {self.number} needs its own Python code, which loading would run. "
                "If you trust whoever wrote this store, add --trust-code."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.manifest, self.files, self.is_draft)

    @cached_property
    def _fits(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(io.BytesIO(self.files[_FITS]))

    @cached_property
    def _stage_files(self) -> dict[str, list[str]]:
        """The suffixes of the files of each stage, by its `N/S`."""
        found = defaultdict(list)
        for stem, _, suffix in (name.partition(".") for name in self._fits.namelist()):
            if stem[-1].isdecimal():
                found[stem].append(suffix)
        return found

    def artifact(self, by: str | None) -> FitArtifact:
        place = self._places[by]
        record = np.load(io.BytesIO(self._fits.read(f"{place}/arrays.npy")), max_header_size=_HEADER_BYTES)

        def arrays_under(prefix: str) -> dict[str, np.ndarray]:
            return {
                name.removeprefix(prefix): record[name] for name in record.dtype.names or () if name.startswith(prefix)
            }

        stages = []
        for index, about in enumerate(json.loads(self._fits.read(f"{place}/stages.json"))):
            stem, kind, needs_code = f"{place}/{index}", about.pop("kind"), about.pop("needs_code")
            files = {suffix: self._fits.read(f"{stem}.{suffix}") for suffix in self._stage_files.get(stem, ())}
            architecture = self.files.get(f"networks/{about.get('network')}.keras", b"")
            stages.append(SavedStage(about, arrays_under(f"{index}/"), files, needs_code, architecture, kind))
        return FitArtifact(tuple(stages), *map(arrays_under, ("statistics/", "target/", "interval/")))

    def seen(self, by: str | None) -> np.ndarray:
        """A digest of each row that the group's model was trained on, sorted."""
        return np.load(io.BytesIO(self._fits.read(f"{self._places[by]}/seen.npy")))


class UnsavedVersion(Version):
    """Fits that were never written. Its manifest has only what predicting needs."""

    def __init__(self, recipe: Recipe, artifacts: Mapping[str | None, FitArtifact], backend: str) -> None:
        kinds = {stage.kind for artifact in artifacts.values() for stage in artifact.stages}
        manifest: Any = {"settings": {}, "backend": backend, "libraries": {"keras": ""}, "kinds": sorted(kinds)}
        self.manifest, self.files, self.number, self.is_draft = manifest, {}, 0, False
        self.recipes = {"": recipe}
        self.groups = {by: GroupModel(by, "", rows=0, trained=0, needs_code=True) for by in artifacts}
        self._artifacts = artifacts

    def __reduce__(self) -> tuple[Any, ...]:
        return UnsavedVersion, (self.recipes[""], self._artifacts, self.manifest["backend"])

    def artifact(self, by: str | None) -> FitArtifact:
        return self._artifacts[by]


def fraction_columns(raw: dict[str, Any]) -> list[str]:
    """Of the columns that a chain took as they were, those in which a sheet's 27% is 0.27."""
    names = [str(name) for name, _ in raw.get("columns", ())]
    described = zip(names, raw.get("values") or [{}] * len(names), strict=True)
    return [name for name, about in described if about.get("fractions", "%" not in str(about.get("labels")))]


class Draft:
    """A version being written. Fits go to disk as they are added."""

    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.number = folder, number
        self.groups: dict[str | None, GroupModel] = {}
        self._recipes: dict[Recipe, tuple[str, dict[str, Any]]] = {}
        self._kinds: set[str] = set()
        self._fits = zipfile.ZipFile(folder / _FITS, "w", zipfile.ZIP_DEFLATED, compresslevel=1)

    def add(
        self,
        by: str | None,
        recipe: Recipe,
        artifact: FitArtifact,
        seen: np.ndarray,
        weighting: str = "",
        trained: int | None = None,
    ) -> None:
        for name, data in (_entries(artifact) | {"seen.npy": _npy(np.sort(seen))}).items():
            # Weights and digests are as good as random, so compressing them would only cost time.
            self._fits.writestr(
                f"{len(self.groups)}/{name}", data, zipfile.ZIP_STORED if name.endswith(".npy") else None
            )
        for stage in artifact.stages:
            self._kinds.add(stage.kind)
            if stage.architecture:
                self._put(f"networks/{stage.about['network']}.keras", stage.architecture)
        needs_code = any(stage.needs_code for stage in artifact.stages)
        for code in (stage.code for stage in recipe.stages if stage.code and needs_code):
            for name, source in code.files.items():
                self._put(f"code/{code.digest}/{name}", source.encode())
        self.groups[by] = GroupModel(
            by, self._key(recipe), len(seen), trained or self.number, needs_code, weighting=weighting
        )

    def carry_over(self, version: Version, by: str | None) -> None:
        group = version.groups[by]
        self.add(
            by, version.recipes[group.recipe], version.artifact(by), version.seen(by), group.weighting, group.trained
        )

    def keep(self, search: KeptSearch) -> None:
        self._put(_TRIALS, search.trials)
        self._put(_SEARCHED, _npy(search.rows))

    def finish(self, held_out: Mapping[str | None, HeldOut], provenance: Provenance) -> Version:
        """Write the manifest, and read it all back."""
        self.close()
        with atomically(self.folder / _FITS) as durable:
            (self.folder / _FITS).rename(durable)
        groups = [{**asdict(group), "held_out": held_out.get(by, {})} for by, group in self.groups.items()]
        write_json(self.folder / _GROUPS, groups)
        recipes = dict(self._recipes.values())
        write_json(self.folder / _RECIPES, recipes)
        # Groups that were carried over may need a library that the new ones, which come first, do not.
        libraries = dict(ChainMap(*(recipe["libraries"] for recipe in recipes.values())))
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        manifest: Manifest = {
            "format": FORMAT,
            "version": self.number,
            "created": now(),
            **provenance,
            "groups": len(groups),
            "needs_code": any(group.needs_code for group in self.groups.values()),
            "libraries": libraries,
            "kinds": sorted(self._kinds),
            "files": {path.relative_to(self.folder).as_posix(): _checksum(path) for path in paths},
        }
        write_json(self.folder / MANIFEST, manifest)
        return Version.at(self.folder, manifest, is_draft=True)

    def close(self) -> None:
        self._fits.close()

    def _key(self, recipe: Recipe) -> str:
        if recipe not in self._recipes:
            saved = recipe.to_json()
            self._recipes[recipe] = digest(saved)[:12], saved
        return self._recipes[recipe][0]

    def _put(self, name: str, data: bytes) -> None:
        path = self.folder / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomically(path) as draft:
                draft.write_bytes(data)


def _entries(artifact: FitArtifact) -> dict[str, bytes]:
    """A fit's entries in fits.zip, by name."""
    parts = {"statistics": artifact.statistics, "target": artifact.target, "interval": artifact.interval}
    parts |= {str(index): stage.arrays for index, stage in enumerate(artifact.stages)}
    arrays = {f"{part}/{name}": np.asarray(array) for part, own in parts.items() for name, array in own.items()}
    # One record, not one file for each array: that is ten times quicker over thousands of groups.
    record = np.array(tuple(arrays.values()), [(name, each.dtype, each.shape) for name, each in arrays.items()])
    stages = [{"kind": stage.kind, "needs_code": stage.needs_code, **stage.about} for stage in artifact.stages]
    entries = {"stages.json": json.dumps(stages).encode(), "arrays.npy": _npy(record)}
    for index, stage in enumerate(artifact.stages):
        entries |= {f"{index}.{suffix}": data for suffix, data in stage.files.items()}
    return entries


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
