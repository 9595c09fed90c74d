"""Networks that would train without an error, on something other than what their author meant."""

from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.errors import InputError

_WRITE_FILES = {"ModelCheckpoint", "CSVLogger", "TensorBoard"}


def callback_warnings(built: Any) -> Iterator[str]:
    """`built` is what the user's function returned."""
    callbacks = built[1] if isinstance(built, tuple | list) else []
    kinds = _kinds(callbacks if isinstance(callbacks, tuple | list) else [callbacks])
    if "BackupAndRestore" in kinds:
        raise InputError("BackupAndRestore would start one fit from another's weights. Remove it; runs resume by fit.")
    for kind in sorted(kinds & _WRITE_FILES):
        yield (
            f"has a {kind}. Fits that share its path overwrite one another, and its files do not affect the scores. "
            "--patience keeps each fit's best weights, and the run folder has its loss curve."
        )


def check_output_order(model: Any, targets: Sequence[str]) -> None:
    """Outputs take the target columns in order, whatever they are called."""
    outputs = getattr(model, "output", None)
    names = sorted(outputs) if isinstance(outputs, dict) else list(getattr(model, "output_names", None) or ())
    if set(names) == set(targets) and names != list(targets):
        flags = " ".join(f"--target {name}" for name in names)
        raise InputError(f"The network's outputs take the targets in the order {', '.join(names)}. Give {flags}.")


def _kinds(things: Sequence[Any]) -> set[str]:
    return {kind.__name__ for thing in things for kind in type(thing).__mro__}
