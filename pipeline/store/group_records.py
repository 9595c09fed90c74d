"""What a store keeps of a group, as two compressed records: its model, and the history that `retrain` judges by."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.results import FitArtifact, Prediction, SavedStage
from pipeline.spec.summaries import HeldOut, Usual
from pipeline.store.arrays import decode_arrays, encode_arrays

RecordKind = Literal["models", "histories"]
RECORD_KINDS: tuple[RecordKind, ...] = ("models", "histories")
_SIZE_BYTES = 8
_SHARED = ("statistics", "target", "interval", "blend")  # by a model's stages
_IN_HEADER = ("held_out", "spread", "usual", "latest")  # of a history


class GroupModel(NamedTuple):
    """One fitted model of a version: the only one, or that of a --by value."""

    by: str | None
    recipe: str
    rows: int
    trained: int  # the version that fitted it; later ones may share it
    needs_code: bool


@dataclass(frozen=True, eq=False)
class History:
    seen: np.ndarray  # a digest of each row that the model was trained on, sorted
    held_out: HeldOut = field(default_factory=HeldOut)  # how it did before it was refitted on all rows
    was_held: np.ndarray | None = None  # which of `seen` were held out then, if that is known
    prediction: Prediction | None = None  # for those in order, or for the first of very many
    spread: list[float] = field(default_factory=list)  # of each target: its mean distance from its median
    order: np.ndarray | None = None  # with code of the user's: the place of each of `seen` among the group's rows
    # Since format 3:
    usual: Usual | None = None
    constant: Prediction | None = None  # the baseline's one row
    latest: float | None = None  # of the rows' times
    keys: np.ndarray | None = None  # of each of `seen`, which outlast rounding: see `row_keys`
    grid: np.ndarray | None = None  # of those keys
    was_searched: np.ndarray | None = None  # which of `seen` a search saw, perhaps under other digests

    @property
    def knows_its_rows(self) -> bool:
        """Zeros stand for digests that are unknown."""
        return bool(self.seen.any())


class PackedModel(NamedTuple):
    """A model's record, and what a pack keeps beside it."""

    record: bytes
    needs_code: bool
    kinds: str  # of its stages
    networks: tuple[tuple[str, bytes], ...]  # the file of each architecture, with its name
    late_files: tuple[tuple[int, str, str], ...]  # the place of the stage among all members', a name and a source
    is_rebuilt: bool  # loading calls the user's function, with its parameters
    has_secret: bool

    @classmethod
    def of(cls, artifact: FitArtifact, record: bytes = b"") -> "PackedModel":
        stages = artifact.stages
        kinds = " ".join(sorted({stage.kind for stage in stages}))
        networks = {network_file(stage.about): stage.architecture for stage in stages if stage.architecture}
        needs_code = any(stage.needs_code for stage in stages)
        late = tuple((place, *file) for place, stage in enumerate(stages) for file in sorted(stage.late_files.items()))
        is_rebuilt = any(stage.needs_code and not stage.architecture and stage.kind != "estimator" for stage in stages)
        has_secret = any(stage.has_secret for stage in stages)
        record = record or encode_model(artifact)
        return cls(record, needs_code, kinds, tuple(networks.items()), late, is_rebuilt, has_secret)


class Groups(Mapping[str | None, GroupModel]):
    """A version's groups, whose records are read one at a time."""

    size = 0  # of all the models, in bytes

    def record(self, by: str | None, part: RecordKind) -> bytes:
        raise NotImplementedError

    def contents(self) -> Iterable[tuple[str | None, str, int]]:
        """Each group's name, its recipe, and the sum of the `content_terms` of its rows."""
        raise NotImplementedError

    def take(self, names: Iterable[str | None]) -> "HeldGroups":
        """Those that it has."""
        return HeldGroups({by: (self[by], self.record(by, "models")) for by in names if by in self})


class HeldGroups(Groups):
    """Models in memory, which can travel to workers that have no store."""

    def __init__(self, models: dict[str | None, tuple[GroupModel, bytes]]) -> None:
        self._models, self.size = models, sum(len(record) for _, record in models.values())

    def __getitem__(self, by: str | None) -> GroupModel:
        return self._models[by][0]

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._models)

    def __len__(self) -> int:
        return len(self._models)

    def record(self, by: str | None, part: RecordKind) -> bytes:
        assert part == "models"
        return self._models[by][1]


def network_file(about: Mapping[str, Any]) -> str:
    return f"networks/{about.get('network')}.keras"


def encode_model(artifact: FitArtifact) -> bytes:
    parts = {name: getattr(artifact, name) for name in _SHARED}
    for index, stage in enumerate(artifact.stages):
        parts[str(index)] = stage.arrays
        parts[f"{index} files"] = {suffix: np.frombuffer(data, np.uint8) for suffix, data in stage.files.items()}
    stages = [{"kind": stage.kind, "needs_code": stage.needs_code, **stage.about} for stage in artifact.stages]
    return _encode({"stages": stages}, parts)


def decode_model(record: bytes, files: Mapping[str, bytes]) -> FitArtifact:
    """`files` has the networks' architectures."""
    header, parts = _decode(record)
    stages = []
    for index, about in enumerate(header["stages"]):
        kind, needs_code = about.pop("kind"), about.pop("needs_code")
        own = {suffix: data.tobytes() for suffix, data in parts.get(f"{index} files", {}).items()}
        architecture = files.get(network_file(about), b"")
        stages.append(SavedStage(about, parts.get(str(index), {}), own, needs_code, architecture, kind))
    return FitArtifact(tuple(stages), *(parts.get(name, {}) for name in _SHARED))


def encode_history(history: History) -> bytes:
    marks = {"held": history.was_held, "searched": history.was_searched}
    order = None if history.order is None else history.order.astype(np.min_scalar_type(len(history.order)))
    rows = {"seen": history.seen, "order": order, "keys": history.keys, "grid": history.grid}
    rows |= {name: np.packbits(each) for name, each in marks.items() if each is not None}
    parts = {"rows": {name: each for name, each in rows.items() if each is not None}}
    parts["predicted"] = history.prediction.outputs if history.prediction else {}
    parts["constant"] = history.constant.outputs if history.constant else {}
    return _encode({name: getattr(history, name) for name in _IN_HEADER}, parts)


def decode_history(record: bytes) -> History:
    header, parts = _decode(record)
    rows = parts["rows"]

    def marks(name: str) -> np.ndarray | None:
        return np.unpackbits(rows[name], count=len(rows["seen"])).astype(bool) if name in rows else None

    return History(
        rows["seen"],
        was_held=marks("held"),
        was_searched=marks("searched"),
        prediction=Prediction(**parts["predicted"]) if "predicted" in parts else None,
        constant=Prediction(**parts["constant"]) if "constant" in parts else None,
        order=rows.get("order"),
        keys=rows.get("keys"),
        grid=rows.get("grid"),
        **{name: header[name] for name in _IN_HEADER if name in header},
    )


def _encode(header: dict[str, Any], parts: Mapping[str, Mapping[str, Any]]) -> bytes:
    """The size, and then the arrays, compressed."""
    plain = encode_arrays(header, parts)
    return len(plain).to_bytes(_SIZE_BYTES, "little") + pa.compress(plain, "zstd", asbytes=True)


def _decode(record: bytes) -> tuple[dict[str, Any], dict[str, dict[str, np.ndarray]]]:
    size = int.from_bytes(record[:_SIZE_BYTES], "little")
    return decode_arrays(pa.decompress(memoryview(record)[_SIZE_BYTES:], size, "zstd", asbytes=True))
