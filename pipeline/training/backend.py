"""The module with the specifics of whichever backend Keras runs on."""

from importlib import import_module

import keras

NAME = keras.backend.backend()
native = import_module(f"pipeline.training.on_{NAME}")
