"""Networks that would train without an error, on something other than what their author meant."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pipeline.errors import InputError
from pipeline.training.layers import layers_of

_WRITE_FILES = {"ModelCheckpoint", "CSVLogger", "TensorBoard"}


def input_warnings(model: Any, x: np.ndarray) -> Iterator[str]:
    """Keras cuts fractions off without a word, so standardised codes would reach an Embedding as other codes."""
    columns = x.reshape(len(x), -1)
    whole = (columns == columns.round()).all(axis=0)
    first = (getattr(model, "inputs", None) or [None])[0]
    embeddings = [layer for layer in layers_of(model) if "Embedding" in _kinds([layer])]
    direct = [layer for layer in embeddings if first is not None and getattr(layer, "input", None) is first]
    remedy = "--no-scale keeps integer columns as they are."
    if (direct or "int" in getattr(first, "dtype", "")) and not whole.all():
        raise InputError(f"The network takes integers, but its features have fractions. {remedy}")
    for layer in direct:  # XLA, and TensorFlow on a GPU, answer for a code that is out of range
        if x.min() < 0 or x.max() >= layer.input_dim:
            raise InputError(
                f"The Embedding has the codes 0 to {layer.input_dim - 1}, but the features run from {x.min():.0f} to "
                f"{x.max():.0f}. Number them from 0, or raise its `input_dim`."
            )
    # Not an error: the Embedding may look up something else, such as positions.
    if embeddings and not direct and not (whole & (columns > 1).any(axis=0)).any():
        yield f"has an Embedding, but no feature holds integer codes. {remedy}"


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
