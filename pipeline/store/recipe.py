"""What the fits of one training run share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pipeline.data.dataset import Schema
from pipeline.data.drift import Profile
from pipeline.models.chain import Stage
from pipeline.models.user_code import Code
from pipeline.records import jsonable


@dataclass(frozen=True, eq=False)
class Recipe:
    """Retraining group by group leaves a version with several."""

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
    sources: str = ""  # a digest of the user's modules that its code imported from other folders
    profile: Profile = field(default_factory=dict)  # what training saw of each column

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


def fraction_columns(raw: dict[str, Any]) -> list[str]:
    """Of the columns that a chain took as they were, those in which a sheet's 27% is 0.27."""
    names = [str(name) for name, _ in raw.get("columns", ())]
    described = zip(names, raw.get("values") or [{}] * len(names), strict=True)
    return [name for name, about in described if about.get("fractions", "%" not in str(about.get("labels")))]
