"""A network gets what its own loop gave it: its columns, its targets, its inputs and its steps.

Each starts from fixed weights and trains on all its rows at once, so that neither seeds nor the order of rows matter.
"""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pipeline
from pipeline.training.keras.setup import load_keras

load_keras("tensorflow")
import keras  # noqa: E402
from keras import layers, ops  # noqa: E402

from tests.flows import user_modules, user_networks  # noqa: E402

TRAIN, TEST = np.arange(60), np.arange(60, 80)
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(80, 2))
CODES = RANDOM.integers(0, 4, 80)
POLICIES = pd.DataFrame({"risk": X[:, 0], "exposure": RANDOM.uniform(0.1, 2, 80)})
CLAIMS = POLICIES.exposure.to_numpy() * np.exp(1 + 0.4 * X[:, 0])
HOW = {"epochs": 10, "batch_size": 64}


def predictions(model, x, y, **settings):
    return pipeline.cross_validate(model, x, y, cv=[(TRAIN, TEST)], **(HOW | settings)).predictions


def with_adam(make, loss):
    def build():
        torch.manual_seed(0)
        module = make()
        return module, loss, torch.optim.Adam(module.parameters(), 0.1)

    return build


def torch_loop(built, inputs, y):
    module, loss, optimizer, *schedulers = built
    inputs = [torch.tensor(each).float() if each.dtype.kind == "f" else torch.tensor(each) for each in inputs]
    for _ in range(HOW["epochs"]):
        optimizer.zero_grad()
        loss(module(*(each[TRAIN] for each in inputs)), torch.tensor(y[TRAIN]).float().reshape(60, -1)).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
    return module(*(each[TEST] for each in inputs)).detach().numpy().squeeze()


def dense(units=1, activation=None):
    return layers.Dense(units, activation, kernel_initializer=keras.initializers.GlorotUniform(0))


def compiled(front, loss="mse", rate=0.1):
    rows = keras.Input((2,))
    model = keras.Model(rows, front(rows))
    model.compile(keras.optimizers.Adam(rate), loss)
    return model


def keras_loop(model, x, y):
    model.fit(keras.tree.map_structure(lambda each: each[TRAIN], x), y[TRAIN], verbose=0, **HOW)
    return np.asarray(model(keras.tree.map_structure(lambda each: each[TEST], x))).squeeze()


class Rate(nn.Linear):
    def forward(self, x):
        return super().forward(x[:, :1]).exp() * x[:, 1:]


def keras_rate():
    return compiled(lambda x: ops.exp(dense()(x[:, :1])) * x[:, 1:])


@pytest.mark.parametrize("library", ["torch", "keras"])
def test_a_column_that_meets_arithmetic_is_asked_about_and_then_arrives_as_told(library):
    build = with_adam(lambda: Rate(1, 1), nn.MSELoss()) if library == "torch" else keras_rate
    with pytest.raises(pipeline.InputError, match=r"use of 'exposure' does.*scale=False.*scale=True.*raw="):
        predictions(build, POLICIES, CLAIMS)
    x = POLICIES.assign(
        risk=(POLICIES.risk - POLICIES.risk[TRAIN].mean()) / POLICIES.risk[TRAIN].std(ddof=0)
    ).to_numpy()
    expected = torch_loop(build(), [x], CLAIMS) if library == "torch" else keras_loop(build(), x, CLAIMS)
    np.testing.assert_allclose(predictions(build, POLICIES, CLAIMS, raw="exposure").predicted, expected, rtol=1e-4)


class Standardising(nn.Linear):
    def forward(self, x):
        return super().forward((x - 1) / 0.5)


def test_a_module_that_standardises_is_not_standardised_twice():
    build = with_adam(lambda: Standardising(2, 1), nn.MSELoss())
    with pytest.raises(pipeline.InputError, match="'risk', 'exposure'"):
        predictions(build, POLICIES, CLAIMS)
    expected = torch_loop(build(), [POLICIES.to_numpy()], CLAIMS)
    np.testing.assert_allclose(predictions(build, POLICIES, CLAIMS, scale=False).predicted, expected, rtol=1e-4)


@pytest.mark.parametrize("loss", [lambda output, y: (1 - output * y).relu().mean(), nn.SoftMarginLoss(), "keras"])
def test_a_margin_gets_its_classes_as_signs(loss):
    y = np.where(X[:, 0] > X[:, 1] + 0.5, 1, -1)
    if loss == "keras":

        def build():
            return compiled(dense(), lambda y, output: ops.mean(ops.relu(1 - y * output), axis=-1))

        expected = keras_loop(build(), X, y.astype(float))
    else:
        build = with_adam(lambda: nn.Linear(2, 1), loss)
        expected = torch_loop(build(), [X], y)
    fitted = pipeline.Classifier(build, **HOW).fit(X[TRAIN], y[TRAIN])
    np.testing.assert_allclose(2 * fitted.decision_function(X[TEST]), expected, rtol=1e-3)
    assert list(fitted.predict(X[TEST])) == list(np.sign(expected))


def dice(chances, y):
    return 1 - 2 * (chances * y).sum() / (chances + y).sum()


@pytest.mark.parametrize("library", ["torch", "keras"])
def test_a_loss_that_is_flat_without_positive_rows_keeps_zero_and_one(library):
    y = (X[:, 0] > 0.5).astype(int)
    if library == "torch":
        build = with_adam(lambda: nn.Linear(2, 1), lambda output, y: dice(output.sigmoid(), y))
        expected = 1 / (1 + np.exp(-torch_loop(build(), [X], y)))
    else:

        def build():
            return compiled(dense(1, "sigmoid"), lambda y, p: 1 - 2 * ops.sum(p * y) / ops.sum(p + y))

        expected = keras_loop(build(), X, y.astype(float))
    fitted = pipeline.Classifier(build, **HOW).fit(X[TRAIN], y[TRAIN])
    np.testing.assert_allclose(fitted.predict_proba(X[TEST])[:, 1], expected, rtol=1e-3)


@pytest.mark.parametrize("library", ["torch", "keras", "keras's own code"])
def test_the_logits_of_several_labels_are_scored_and_served_as_probabilities(cli, library):
    y = (X > 0).astype(int)
    if library == "torch":
        build = with_adam(lambda: nn.Linear(2, 2), nn.BCEWithLogitsLoss())
        logits = torch_loop(build(), [X], y)
    else:

        def own(y, output):
            return keras.losses.binary_crossentropy(y, output, from_logits=True)

        def build():
            return compiled(dense(2), keras.losses.BinaryCrossentropy(from_logits=True) if library == "keras" else own)

        logits = keras_loop(build(), X, y)
    with pytest.raises(pipeline.InputError, match=r"task='regression'.*probabilities"):
        predictions(build, X, y)
    found = predictions(build, X, y, task="regression").predicted.to_numpy().reshape(-1, 2)
    np.testing.assert_allclose(found, 1 / (1 + np.exp(-logits)), rtol=1e-4)
    if library == "keras":
        pipeline.train(build, X[TRAIN], y[TRAIN], task="regression", store="store", **HOW)
        cli("models", "export", "--store", "store", "--out", "exported")
        for predict in pipeline.load("store").predict, runpy.run_path("exported/predict.py")["predict"]:
            np.testing.assert_allclose(predict(X[TEST]).filter(like="predicted"), found, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        with_adam(lambda: nn.Sequential(nn.Linear(2, 1), nn.Softplus()), nn.MSELoss()),
        with_adam(lambda: nn.Linear(2, 1), nn.BCEWithLogitsLoss()),
        lambda: compiled(dense(1, "relu")),
        lambda: compiled(lambda x: 100 * ops.sigmoid(dense()(x))),
        lambda: compiled(dense(), "mape"),
    ],
)
def test_a_scaled_target_is_refused_where_the_output_cannot_reach_it(build):
    with pytest.raises(pipeline.InputError, match="Leave out scale_target"):
        predictions(build, X, CLAIMS, scale_target=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: compiled(dense(), lambda y, output: ops.exp(output) - y * output),
        with_adam(lambda: nn.Linear(2, 1), lambda output, y: nn.functional.mse_loss(output, y.log1p())),
    ],
)
def test_a_loss_that_reads_a_logarithm_is_refused(build):
    with pytest.raises(pipeline.InputError, match="logarithm"):
        predictions(build, X, CLAIMS)


def test_a_schedule_that_counts_batches_is_not_stepped_by_epoch_unasked():
    def build(total_steps):
        module, loss, optimizer = with_adam(lambda: nn.Linear(2, 1), nn.MSELoss())()
        return module, loss, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, total_steps)

    with pytest.raises(pipeline.InputError, match="'interval': 'step'"):
        predictions(build, X, CLAIMS, batch_size=8)


def one_cycle(total_steps):
    torch.manual_seed(0)
    module = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(module.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps)
    return module, torch.nn.MSELoss(), optimizer, scheduler


def test_a_scheduler_is_stepped_stored_and_never_left_behind(cli):
    expected = torch_loop(one_cycle(10), [X], CLAIMS)
    np.testing.assert_allclose(predictions(one_cycle, X, CLAIMS).predicted, expected, rtol=1e-4)
    pipeline.train(one_cycle, X[TRAIN], CLAIMS[TRAIN], store="store", **HOW)
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    for predict in pipeline.load("store", trust_code=True).predict, runpy.run_path("exported/predict.py")["predict"]:
        np.testing.assert_allclose(predict(X[TEST]).predicted, expected, rtol=1e-4)
    with pytest.raises(pipeline.InputError, match="does not return it"):
        predictions(lambda: one_cycle(10)[:3], X, CLAIMS)

    def with_a_warm_up_left_behind():
        module, loss, optimizer = with_adam(lambda: nn.Linear(2, 1), nn.MSELoss())()
        torch.optim.lr_scheduler.LinearLR(optimizer, 0.001)
        return module, loss, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 5)

    with pytest.raises(pipeline.InputError, match="SequentialLR"):
        predictions(with_a_warm_up_left_behind, X, CLAIMS)


@pytest.mark.parametrize(
    "engine", ["auto", *(pytest.param(each, marks=pytest.mark.slow) for each in ("stacked", "keras"))]
)
def test_each_fit_is_built_with_its_own_steps(engine):
    def build(steps_per_epoch, total_steps):
        return compiled(dense(), rate=keras.optimizers.schedules.CosineDecay(0.1 / steps_per_epoch, total_steps))

    splits = [(np.arange(rows), TEST) for rows in (8, 20)]
    x, y = np.ones((80, 2)), np.r_[np.full(60, 3.0), CLAIMS[TEST]]  # every batch is alike
    result = pipeline.cross_validate(build, x, y, cv=splits, epochs=3, batch_size=8, engine=engine)
    for (train, _), steps, (_, found) in zip(splits, (1, 3), result.predictions.groupby("split"), strict=True):
        model = build(steps, 3 * steps)
        model.fit(x[train], y[train], epochs=3, batch_size=8, verbose=0)
        np.testing.assert_allclose(found.predicted, float(model(x[:1])[0, 0]), rtol=1e-4)


def test_steps_count_the_rows_that_train_and_leave_a_default_alone():
    def build(total_steps, steps_per_epoch=7):
        assert steps_per_epoch == 7
        module = nn.Linear(2, 1)
        nn.init.zeros_(module.weight)
        nn.init.constant_(module.bias, total_steps)
        return module, nn.MSELoss(), torch.optim.SGD(module.parameters(), 0)

    found = predictions(build, X, CLAIMS, epochs=2, batch_size=10, validation_size=0.5)
    assert set(found.predicted) == {2 * 3}


def shops():
    class Shops(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = torch.nn.Embedding(4, 1), torch.nn.Linear(2, 1)

        def forward(self, shop, numbers):
            return self.table(shop) + self.linear(numbers)

    torch.manual_seed(0)
    module = Shops()
    return module, torch.nn.MSELoss(), torch.optim.Adam(module.parameters(), 0.1)


def unnamed():
    inputs = [keras.Input((1,)), keras.Input((2,))]
    table = keras.layers.Embedding(4, 1, keras.initializers.GlorotUniform(0))
    linear = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Model(inputs[::-1], keras.layers.Flatten()(table(inputs[0])) + linear(inputs[1]))
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model


@pytest.mark.parametrize(
    ("build", "x"), [(shops, [CODES, X]), (shops, {"numbers": X, "shop": CODES}), (unnamed, [X, CODES])]
)
def test_several_inputs_come_by_name_or_by_position(cli, build, x):
    y = CODES + X[:, 0]
    expected = torch_loop(shops(), [CODES, X], y) if build is shops else keras_loop(unnamed(), x, y)
    result = pipeline.cross_validate(build, x, y, cv=[(TRAIN, TEST)], **HOW)
    np.testing.assert_allclose(result.predictions.predicted, expected, rtol=1e-3)
    assert build is unnamed or result.summary["models"]["shops"]["engine"] == "native", result.summary["warnings"]
    train, test = (keras.tree.map_structure(lambda each, rows=rows: each[rows], x) for rows in (TRAIN, TEST))
    pipeline.train(build, train, y[TRAIN], store="store", **HOW)
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    for predict in pipeline.load("store", trust_code=True).predict, runpy.run_path("exported/predict.py")["predict"]:
        np.testing.assert_allclose(predict(test).predicted, expected, rtol=1e-3)
    fitted = pickle.loads(pickle.dumps(pipeline.Regressor(build, **HOW).fit(train, y[TRAIN])))
    np.testing.assert_allclose(fitted.predict(test), expected, rtol=1e-3)


@pytest.mark.parametrize("build", [user_modules.tiny, user_networks.tiny], ids=["pytorch", "keras"])
def test_an_array_that_has_left_its_scaler_behind_gets_a_warning(build, recwarn):
    for x, settings, is_warned in [(X, {}, False), (X + 1000, {"scale": True}, False), (X + 1000, {}, True)]:
        predictions(build, x, X[:, 0], epochs=1, **settings)
        assert any("values around 1000" in str(each.message) for each in recwarn) == is_warned
