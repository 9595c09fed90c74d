"""Fitting a booster with validation rows, at the end of any pipeline and inside any search."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.models.boosters import Validation, library_of, stopping_arguments, stops_by_itself
from pipeline.models.estimator_checks import parts_of
from pipeline.models.estimators import steps_of
from pipeline.models.fit_arguments import is_search


def stops_early(name: str, estimator: Any, patience: int | None) -> bool:
    """Whether its fits need validation rows."""
    booster = _booster_of(estimator)
    if buried := [part for part in parts_of(estimator) if part is not booster and stops_by_itself(part)]:
        raise InputError(
            f"{name} holds a {type(buried[0]).__name__} with early stopping, where no validation rows can reach it. "
            "They reach the last step of a Pipeline, and a booster that a search holds directly. Put any search inside "
            "the Pipeline, or use --tune, or remove the early stopping and set the number of trees."
        )
    return booster is not None and (bool(patience) or stops_by_itself(booster))


def fit_with_validation(
    estimator: Any, x: Any, y: np.ndarray, arguments: Mapping[str, Any], patience: int | None, validation: Validation
) -> None:
    """As `estimator.fit(x, y, **arguments)`. A Pipeline would not pass the validation rows through its steps."""

    def own(prefix: str) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in arguments.items() if name.startswith(prefix)}

    *steps, (last, final) = steps_of(estimator)
    for prefix, step in steps:
        if hasattr(step, "fit_resample"):
            x, y = step.fit_resample(x, y)
        elif step not in (None, "passthrough"):
            x = step.fit_transform(x, y, **own(prefix))
            validation = validation._replace(x=step.transform(validation.x))
    unprefixed = {name: value for name, value in arguments.items() if "__" not in name}
    final.fit(x, y, **(unprefixed | own(last)), **stopping_arguments(_booster_of(estimator), patience, validation))


def _booster_of(estimator: Any) -> Any:
    final = steps_of(estimator)[-1][1]
    final = final.estimator if is_search(final) else final
    return final if library_of(final) else None
