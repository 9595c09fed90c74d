"""Print constraints that hold each library to the oldest release that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path(__file__).parents[1].joinpath("pyproject.toml").read_text(encoding="utf-8"))["project"]
extras = [each for name in ("jax", "torch", "xgboost", "s3") for each in project["optional-dependencies"][name]]
requirements = map(Requirement, extras + project["dependencies"])
floors = {each.name: bound.version for each in requirements for bound in each.specifier if bound.operator == ">="}
floors["xgboost-cpu"] = floors["xgboost"]
for name, version in floors.items():
    print(f"{name}=={version if '.' in version else f'{version}.0'}.*")
