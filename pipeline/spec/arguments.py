"""What a caller in Python gives beside the settings."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False)
class Arguments:
    """Without any, the settings name a table."""

    x: Any = None
    y: Any = None
    groups: Any = None
    weights: Any = None
    cv: Any = None  # a splitter, a number of folds, or (train, test) pairs
    metrics: Mapping[str, Any] = field(default_factory=dict)
    returns_models: bool = False
    demonstration: bool = False  # use the table that comes with scikit-learn


NO_ARGUMENTS = Arguments()
