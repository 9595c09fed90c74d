"""Keras in a process that is not ours, whose environment, threads and random state must stay as they are."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np


@contextmanager
def borrowed_keras(backend: str) -> Iterator[None]:
    """Run the block on the CPU, with the caller's Keras if there is one."""
    environment, states = dict(os.environ), (random.getstate(), np.random.get_state())
    try:
        if "keras" not in sys.modules:
            # Left to themselves, both backends would claim a GPU's memory without using it.
            quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
            os.environ.update(
                quiet | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment | {"KERAS_BACKEND": backend}
            )
        import keras

        with keras.device("cpu:0"):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(states[0])
        np.random.set_state(states[1])
