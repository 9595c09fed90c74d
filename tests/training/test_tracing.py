"""What a network does with each column, however deep the layer that gets it."""

import keras
import numpy as np
import pytest
import torch
from keras import layers, ops
from torch import nn

from pipeline.errors import InputError, gist
from pipeline.training.keras.inference import ForwardPass
from pipeline.training.keras.listening import check_codes, needs_of
from pipeline.training.pytorch import listening
from pipeline.training.tracing import Needs
from tests.training.helpers import BACKEND

RANDOM = np.random.default_rng(0)
RAW = np.c_[RANDOM.integers(0, 10, 200), RANDOM.normal(3000, 800, 200), RANDOM.uniform(1, 255, 200)]
ONE_HOT_BINS = layers.Discretization([0.0, 1.0], output_mode="one_hot")(keras.Input((1,)))
ON_TENSORFLOW = pytest.mark.skipif(BACKEND != "tensorflow", reason="it needs TensorFlow's own operations")


def model_of(front, dtype=None):
    rows = keras.Input((3,), dtype=dtype)
    return keras.Model(rows, layers.Dense(1)(layers.Flatten()(front(rows))))


def adapted(rows):
    layer = layers.Normalization()
    layer.adapt(rows)
    return layer


def beside(layer, column):
    def front(x):
        others = [x[:, place : place + 1] for place in range(3) if place != column]
        return layers.Concatenate()([layers.Flatten()(layer()(x[:, column : column + 1])), *others])

    return front


class Tower(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = {"codes": layers.Embedding(10, 2)}

    def call(self, x):
        return self.parts["codes"](ops.cast(x, "int32"))


class OwnTable(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((10, 2))

    def call(self, x):
        return ops.take(self.table, ops.cast(x, "int32"), axis=0)


class OwnDense(layers.Layer):
    def build(self, shape):
        self.kernel = self.add_weight((shape[-1], 4))

    def call(self, x):
        return ops.tanh(x @ self.kernel)


class Positions(layers.Layer):
    def __init__(self):
        super().__init__()
        self.places = layers.Embedding(3, 1)

    def call(self, x):
        return x + self.places(ops.arange(3))[:, 0]


class Standardise(layers.Layer):
    def build(self, shape):
        self.mean = self.add_weight((3,), keras.initializers.Constant(RAW.mean(axis=0)), trainable=False)

    def call(self, x):
        return x - self.mean


class ScalesAndLearns(OwnDense):
    def call(self, x):
        return super().call(x / 800)


class Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(0)

    def call(self, x):
        return x + keras.random.normal(ops.shape(x), seed=self.seeds)


def attending(x):
    sequence = layers.Reshape((3, 1))(x)
    return layers.MultiHeadAttention(1, 2)(sequence, sequence)


def raw(layer, *columns):
    return Needs(raw={layer: list(columns)})


def unknown(*columns):
    return Needs(unknown=list(columns))


@pytest.mark.parametrize(
    ("front", "expected"),
    [
        (lambda x: adapted(RAW)(x), raw("Normalization", 0, 1, 2)),
        (lambda x: keras.Sequential([keras.Sequential([adapted(RAW)])])(x), raw("Normalization", 0, 1, 2)),
        (beside(lambda: adapted(RAW[:, 1:2]), 1), raw("Normalization", 1)),
        (beside(lambda: layers.Rescaling(1 / 255), 2), raw("Rescaling", 2)),
        (beside(lambda: layers.Discretization([2000.0, 3000.0]), 1), raw("Discretization", 1)),
        pytest.param(
            beside(lambda: layers.Discretization([2000.0, 3000.0], output_mode="one_hot"), 1),
            raw("Discretization", 1),
            marks=pytest.mark.skipif(ONE_HOT_BINS.shape[-1] != 3, reason="an older Keras gets this shape wrong"),
        ),
        (beside(lambda: layers.Embedding(10, 2), 0), raw("Embedding", 0)),
        (beside(lambda: layers.CategoryEncoding(10, "multi_hot"), 0), raw("CategoryEncoding", 0)),
        (beside(Tower, 0), raw("Embedding", 0)),
        pytest.param(
            beside(lambda: layers.IntegerLookup(vocabulary=[*range(10)], num_oov_indices=0, output_mode="one_hot"), 0),
            raw("IntegerLookup", 0),
            marks=ON_TENSORFLOW,
        ),
        (beside(OwnTable, 0), unknown(0)),
        (beside(lambda: layers.Lambda(lambda x: (x - 3000) / 800), 1), unknown(1)),
        (beside(lambda: ops.log, 2), unknown(2)),
        (beside(lambda: ops.relu, 2), unknown(2)),
        (beside(lambda: lambda x: ops.clip(x, -1000, 1000), 1), unknown(1)),
        (beside(lambda: lambda x: ops.one_hot(ops.cast(x, "int32"), 10), 0), unknown(0)),
        (lambda x: layers.Concatenate()([x, ops.cast(ops.equal(x[:, :1], 0), "float32")]), unknown(0)),
        (lambda x: ops.exp(layers.Dense(1)(x)) * x[:, 2:], unknown(2)),
        (lambda x: layers.Concatenate()([x[:, 2:], x[:, :1] * x[:, 1:2]]), unknown(0, 1)),
        (lambda x: ops.where(ops.equal(x[:, :1], 4), layers.Dense(1)(x), layers.Dense(1)(x)), unknown(0)),
        (beside(lambda: layers.Lambda(lambda x: ops.where(ops.abs(x - 3000) < 500, 0.0, x)), 1), unknown(1)),
        (lambda x: layers.Dense(3, trainable=False)(x), unknown(0, 1, 2)),
        (lambda x: Standardise()(x), unknown(0, 1, 2)),
        (lambda x: ScalesAndLearns()(x), unknown(0, 1, 2)),
        (lambda x: Positions()(x), unknown(0, 1, 2)),
        (lambda x: x[:, 1:], Needs(unused=[0])),
        (lambda x: x, Needs()),
        (lambda x: layers.Normalization()(x), Needs()),
        (lambda x: layers.GaussianNoise(0.1)(layers.Dropout(0.5)(x, training=True)), Needs()),
        (lambda x: ops.log(layers.BatchNormalization(center=False, scale=False)(x)), Needs()),
        (lambda x: layers.Concatenate()([x, Sampling()(layers.Dense(2)(x[:, ::-1]))]), Needs()),
        (lambda x: layers.Rescaling(800.0, 3000.0)(layers.Dense(3)(x)), Needs()),
        (lambda x: layers.LSTM(2)(layers.Reshape((3, 1))(x)), Needs()),
        (lambda x: layers.Dense(2, dtype="mixed_float16")(x), Needs()),
        (attending, Needs()),
        (lambda x: OwnDense()(x), Needs()),
    ],
)
def test_what_keras_does_with_each_column(front, expected):
    assert needs_of(model_of(front), RAW, [0, 1, 2]) == expected


class Module(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.linear, self.norm, self.table = nn.Linear(3, 3), nn.BatchNorm1d(3, affine=False), nn.Embedding(10, 1)
        self.recurrent, self.matrix = nn.GRU(1, 2), nn.Parameter(torch.ones(3, 3))
        self.frozen, self.factor = nn.Linear(3, 3).requires_grad_(False), nn.Parameter(torch.ones(1))
        self.lazy, self.cell = nn.LazyLinear(2), nn.GRUCell(3, 2)
        self._forward = forward

    def forward(self, x):
        return self._forward(self, x)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda m, x: m.linear(nn.functional.dropout(x.flip(1), 0.5)), Needs()),
        (lambda m, x: m.linear(m.norm(x).log()), Needs()),
        (lambda m, x: x @ m.matrix.T, Needs()),
        (lambda m, x: (x[:, :, None] * m.matrix[None]).sum(1), Needs()),
        (lambda m, x: m.recurrent(x.T[:, :, None])[0][-1], Needs()),
        (lambda m, x: m.linear(m.linear(x) + torch.randn(len(x), 3)), Needs()),
        (lambda m, x: m.linear(torch.cat([m.table(x[:, 0].long() - 1990), x[:, 1:]], 1)), raw("Embedding", 0)),
        (lambda m, x: m.linear((x - 3000) / 800), unknown(0, 1, 2)),
        (lambda m, x: m.linear(x).exp() * x[:, 2:], unknown(2)),
        (lambda m, x: m.linear(x) + m.factor * x[:, 2:], unknown(2)),
        (lambda m, x: m.linear(x.masked_fill(x[:, 1:2] == -999, 0)), unknown(1)),
        (lambda m, x: m.matrix[0, torch.zeros(len(x), dtype=int)] * x[:, 1] + m.linear(x)[:, 0], unknown(1)),
        (lambda m, x: m.lazy(x) + m.cell(x), Needs()),
        (lambda m, x: m.linear(m.frozen(x)), unknown(0, 1, 2)),
        (lambda m, x: m.linear(x) + m.matrix[x[:, 1].long()], unknown(1)),
    ],
)
def test_what_pytorch_does_with_each_column(forward, expected):
    assert listening.needs_of(Module(forward), RAW, [0, 1, 2]) == expected


def test_one_column_of_many_is_found():
    module = Module(lambda m, x: wide(x) * x[:, 77:78])
    wide = nn.Linear(100, 1)
    assert listening.needs_of(module, RANDOM.normal(size=(30, 100)), range(100)) == unknown(77)


def test_a_code_past_a_nested_embedding_is_refused():
    model = model_of(beside(Tower, 0))
    assert not list(check_codes(model, lambda: RAW))
    with pytest.raises(InputError, match="codes 0 to 9, but is given values from 1 to 10"):
        list(check_codes(model, lambda: RAW + 1))


def test_large_integers_do_not_wrap():
    rows = np.array([[1_700_000_000_000, 2**31, -(2**40)]])
    model = keras.Sequential([keras.Input((3,)), layers.Rescaling(1e-9)])
    np.testing.assert_allclose(ForwardPass(model, "values").apply([], rows), rows * 1e-9, rtol=1e-6)
    with pytest.raises(InputError, match="32-bit"):
        ForwardPass(model_of(lambda x: x, "int32"), "values").apply([], rows)


@ON_TENSORFLOW
def test_an_int64_input_gets_every_digit():
    codes = [2**40 + 1, 2**40 + 2]
    model = keras.Sequential([keras.Input((1,), dtype="int64"), layers.IntegerLookup(vocabulary=codes)])
    assert ForwardPass(model, "output").apply([], np.array(codes, float)[:, None]).ravel().tolist() == [1, 2]


@ON_TENSORFLOW
def test_a_graph_error_keeps_its_cause():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(2, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=False)
    with pytest.raises(Exception, match="Graph execution error") as raised:
        model.fit(np.ones((2, 1)), np.array([0, 7]), verbose=0)
    assert gist(raised.value).startswith("Received a label value of 7")
