"""A fit's state as a list of arrays: trainable variables, then the others (seeds too), then the optimiser's."""

from collections.abc import Sequence

import keras
import numpy as np

State = list[np.ndarray]


def variables_of(model: keras.Model) -> list[keras.Variable]:
    optimizer = getattr(model, "optimizer", None)
    return [*model.trainable_variables, *model.non_trainable_variables, *(optimizer.variables if optimizer else ())]


def read_state(variables: Sequence[keras.Variable]) -> State:
    return [np.asarray(variable.numpy()) for variable in variables]


def write_state(variables: Sequence[keras.Variable], state: State) -> None:
    for variable, value in zip(variables, state, strict=True):
        variable.assign(value)


def weight_positions(model: keras.Model) -> list[int]:
    """Where in the state each array of `model.get_weights()` lies."""
    places = {id(variable): place for place, variable in enumerate(variables_of(model))}
    return [places[id(weight)] for weight in model.weights]


def build_optimizer(model: keras.Model) -> None:
    if not model.optimizer.built:
        model.optimizer.build(model.trainable_variables)
