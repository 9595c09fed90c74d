"""Networks for the tests on the pretend card."""

import os

import keras
from keras import layers


def _regressor(shape, *body):
    model = keras.Sequential([keras.Input(shape), *body, layers.Dense(1)])
    model.compile("adam", "mse")
    return model


def small(n_features, log=None):
    if log:
        with open(log, "a") as builds:
            print(os.environ["CUDA_VISIBLE_DEVICES"] or "cpu", file=builds)
    return _regressor((n_features,), layers.Dense(64, "relu"), layers.Dense(64, "relu"))


def batchnorm(n_features):
    return _regressor((n_features,), layers.Dense(16, "relu"), layers.BatchNormalization())


def medium(n_features):
    return _regressor((n_features,), layers.Dense(512, "relu"), layers.Dense(512, "relu"))


def wide(n_features):
    return _regressor((n_features,), layers.Dense(1024, "relu"), layers.Dense(1024, "relu"))


def lstm(n_features):
    recurrent = layers.LSTM(8, recurrent_initializer="glorot_uniform")  # the default needs cuSOLVER
    return _regressor((n_features,), layers.Reshape((-1, 1)), recurrent)


def convolutional(n_features):
    return _regressor((n_features,), layers.Reshape((-1, 1)), layers.Conv1D(4, 2), layers.Flatten())


def attention(n_features):
    """Each feature is a token. Its scores, one for each pair of tokens, are no layer's output."""
    rows = keras.Input((n_features,))
    tokens = layers.Dense(8)(layers.Reshape((-1, 1))(rows))
    pooled = layers.GlobalAveragePooling1D()(layers.MultiHeadAttention(2, 4)(tokens, tokens))
    model = keras.Model(rows, layers.Dense(1)(pooled))
    model.compile("adam", "mse")
    return model


def breaks_the_gpu_once(n_features, flag):
    """For `--engine keras`: the first fit to finish an epoch leaves CUDA as an illegal address would."""

    def end_epoch(*_):
        if not os.path.exists(flag):
            from tests.gpu.pretend_cuda import break_context

            open(flag, "w").close()
            break_context()
            raise RuntimeError("an illegal memory access was encountered")

    return _regressor((n_features,)), [keras.callbacks.LambdaCallback(on_epoch_end=end_epoch)]
