"""One stored fit as the files of an export."""

import json
from typing import Any

from pipeline.stages.isolation import isolated
from pipeline.stages.restoring import Restorer, arrays_under
from pipeline.store.model_store import FORMAT
from pipeline.store.model_version import Version


class Exporter:
    def __init__(self, version: Version, backend: str, trust_code: bool) -> None:
        self._version, self._restorer = version, Restorer(backend, trust_code)

    def files(self, by: str | None) -> dict[str, bytes]:
        kept, recipe = self._version.kept(by), self._version.recipes[self._version.groups[by].recipe]
        files: dict[str, bytes] = {}
        stages = []
        for index, (stage, about) in enumerate(zip(recipe.stages, kept.stages, strict=True)):
            entry: dict[str, Any] = {"name": stage.name, "sklearn": about.get("sklearn", {})}
            if about["kind"] == "estimator":
                entry["file"], data = f"{index}.skops", kept.estimators[f"{index}.skops"]
                if (codes := kept.arrays.get(f"{index}/classes")) is not None:
                    entry["classes"] = codes.tolist()
            else:
                entry |= {"file": f"{index}.keras", "output": about["form"]}
                with isolated(self._restorer.runnable(stage, about)):
                    from pipeline.training.saving import standalone

                    model, _, weights = self._restorer.network(recipe, kept, index)
                    model.set_weights(weights)
                    data = standalone(model, about["form"])
            files[entry["file"]] = data
            if about["needs_code"] and stage.code:
                files |= {f"code{index}/{name}": source.encode() for name, source in stage.code.files.items()}
                entry["code"] = {"file": f"code{index}/{stage.code.entry}", "module": stage.code.module}
            stages.append(entry)
        learned = {
            part: {name: each.tolist() for name, each in arrays_under(kept, f"{part}/").items()}
            for part in ("statistics", "target")
        }
        described = {"format": FORMAT, **recipe.schema.to_json(), "raw": recipe.raw, **learned, "stages": stages}
        return files | {"model.json": json.dumps(described, indent=1).encode()}
