"""The kinds of stage, one in each file. `base` has the protocol that they follow."""

from importlib import import_module

from pipeline.errors import InputError
from pipeline.stages.base import StageKind

# Each is a module here with a `KIND`, and a name in stores. The first to recognise a stage gets it.
KINDS = (
    "baseline",
    "column",
    "xgboost",
    "blend",
    "tabular",
    "dense",
    "frozen",
    "pytorch",
    "network",
    "estimator",
    "portable",
)


def kind_named(name: str) -> StageKind:
    if name not in KINDS:
        raise InputError(f"This manyfit has no stage of the kind {name!r}. Upgrade manyfit.")
    return import_module(f"{__name__}.{name}").KIND
