"""The types of core/network.h, which says what their fields mean."""

from ctypes import Structure, c_double, c_float, c_int32, c_int64, c_uint32, c_void_p
from typing import Any

import numpy as np


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Variable(Structure):
    _fields_ = (
        *_fields(c_void_p, "value gradient momentum velocity extra l1 squares"),
        ("size", c_int64),
        ("l2", c_float),
        ("group", c_int32),
    )


class Layer(Structure):
    _fields_ = (
        *_fields(c_void_p, "output gradient kept scales masks weight bias mean variance mixes sources"),
        *_fields(c_int64, "input_stride unit_stride units start codes waves"),
        *_fields(c_int32, "kind activation n_sources frozen right_at_zero has_gradient"),
        *_fields(c_uint32, "seed draws"),
        *_fields(c_double, "parameter epsilon"),
    )


class Head(Structure):
    _fields_ = (
        ("target", c_void_p),
        ("column", c_int64),
        *_fields(c_int32, "layer loss summed"),
        *_fields(c_float, "parameter weight"),
    )


class Optimizer(Structure):
    _fields_ = (
        *_fields(c_int32, "kind variant"),
        *_fields(c_double, "learning_rate momentum rho epsilon gradient_decay"),
        *_fields(c_double, "weight_decay clipvalue clipnorm global_clipnorm"),
    )


class Network(Structure):
    _fields_ = (
        *_fields(c_void_p, "layers heads variables optimizers schedule row_weights is_row spare transposed"),
        *_fields(c_int64, "batch_size pitch iterations"),
        *_fields(c_int32, "n_layers n_heads n_variables n_optimizers library"),
    )


class Table(Structure):
    _fields_ = (*_fields(c_void_p, "x y classes weights outputs"), ("y_columns", c_int64), ("normalises", c_int32))


def view(structure: Structure, field: str, dtype: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    """An array that reads and writes a field, and those after it."""
    return np.ndarray(shape, dtype, structure, getattr(type(structure), field).offset)  # type: ignore[arg-type]
