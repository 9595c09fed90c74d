"""Networks that Keras would train without complaint, on something other than what their author meant."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pipeline
from tests.flows.support import NETWORKS, predictions_of, regression_table

MODELS = """
import keras
from keras import layers

def looks_up(n_features, codes=10, ahead=()):
    model = keras.Sequential([keras.Input((n_features,)), *ahead, layers.Embedding(codes, 1), layers.Flatten()])
    model.compile(keras.optimizers.Adam(0.1), "mse")
    return model

def backs_up(n_features):
    return looks_up(n_features), [keras.callbacks.BackupAndRestore("backup")]

def logs(n_features, path):
    return looks_up(n_features, ahead=[layers.ReLU()]), [keras.callbacks.CSVLogger(path)]

def takes_text():
    return keras.Sequential([keras.Input((1,), dtype="string"), layers.StringLookup(vocabulary=["up"])])

def quantiles():
    model = keras.Sequential([keras.Input((1,)), layers.Dense(3)])
    model.compile("sgd", "mae")
    return model

def normalising():
    scaler = layers.Normalization(mean=[4.5], variance=[8.25])
    head = layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((1,)), keras.Sequential([scaler]), head])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model

def one_hot():
    lookup = layers.IntegerLookup(output_mode="one_hot")
    lookup.adapt(list(range(10)))
    model = keras.Sequential([keras.Input((1,)), lookup, layers.Flatten(), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.5), "mse")
    return model

def watching(name=None):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[keras.metrics.MeanMetricWrapper(keras.losses.huber, name=name)])
    return model, [keras.callbacks.EarlyStopping("val_mean_metric_wrapper", mode="min", min_delta=9, patience=2)]

def named():
    return watching("other")

def heads(n_features, keyed):
    rows = keras.Input((n_features,))
    w, y = layers.Dense(1, name="w")(rows), layers.Dense(1, name="y")(rows)
    model = keras.Model(rows, {"y": y, "w": w} if keyed else [w, y])
    model.compile("sgd", {"y": "mse", "w": "mae"})
    return model
"""
THIRD = """
import keras
{at_import}
def third(n_features):
    {at_build}
    start = keras.initializers.Constant(1 / 3)
    return keras.Sequential([keras.Input((n_features,)), keras.layers.Dense(1, None, False, start, trainable=False)])
"""
CV = ("cv", "codes.csv", "--feature", "code", "--target", "y", "--splits", 2, "--epochs", 10)


@pytest.fixture(autouse=True)
def files(tmp_path):
    code = np.arange(200) % 10
    pd.DataFrame({"code": code, "y": np.cos(2.0 * code), "w": code / 9}).to_csv(tmp_path / "codes.csv", index=False)
    (tmp_path / "nets.py").write_text(MODELS)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model nets.py:takes_text", "Remove its StringLookup"),
        ("--model nets.py:quantiles", "name them with --quantiles"),
        ("--model nets.py:quantiles --categorical code", "'code' became 10"),
        ("--model nets.py:looks_up --no-scale --set looks_up.codes=9", "codes 0 to 8"),
        ("--model nets.py:backs_up --no-scale", "another's weights"),
        ("--model nets.py:heads --set heads.keyed=true --target w", "--target w --target y"),
        ("--model nets.py:heads --set heads.keyed=false --target w", "--target w --target y"),
    ],
)
def test_it_is_refused_with_the_remedy(cli, flags, words):
    assert words in cli(*CV, *flags.split(), code=2).err


@pytest.mark.parametrize("flags", [(), ("--no-scale",), ("--raw", "code")])
def test_codes_reach_an_embedding_unscaled(cli, flags):
    done = cli(*CV, "--model", "looks_up=nets.py:looks_up", *flags)
    assert done.summary["models"]["looks_up"]["metrics"]["r2"]["mean"] > 0.95
    assert ("'code' unscaled, because Embedding expects raw values" in done.err) == (not flags)


def test_a_networks_own_normalization_gets_raw_values_in_a_store_too(cli):
    cli("train", *CV[1:6], "--model", "nets.py:normalising", "--epochs", 1, "--store", "store")
    found = pipeline.load("store").predict(pd.DataFrame({"code": [0, 9]})).predicted
    np.testing.assert_allclose(found, np.array([-4.5, 4.5]) / 8.25**0.5, rtol=1e-6)


def test_a_lookup_trains_on_a_fast_engine_and_is_stored(cli):
    summary = cli("train", *CV[1:6], "--model", "m=nets.py:one_hot", "--epochs", 30, "--store", "store").summary
    assert summary["models"]["m"]["engine"] == "compiled"
    found = pipeline.load("store").predict(pd.DataFrame({"code": range(10)})).predicted
    np.testing.assert_allclose(found, np.cos(2.0 * np.arange(10)), atol=0.01)


def test_a_callback_finds_an_unnamed_metric_whatever_ran_before(cli):
    cli(*CV, "--model", "named=nets.py:named", "--model", "unnamed=nets.py:watching", "--out", "run")
    curves = pd.read_parquet("run/curves.parquet")
    assert curves.groupby("model").loss.agg(lambda losses: set(map(len, losses))).to_dict() == {
        "named": {10},
        "unnamed": {3},
    }


@pytest.mark.slow
def test_a_shared_file_is_pointed_out(cli):
    err = cli(*CV, "--model", "nets.py:logs", "--set", f"logs.path='{Path('log.csv').resolve()}'").err
    assert "has a CSVLogger" in " ".join(err.split())


def test_mixed_precision_stays_with_the_model_that_asked_for_it(cli, tmp_path):
    mixed = "keras.mixed_precision.set_global_policy('mixed_bfloat16')"
    sources = {"early": (mixed, ""), "late": ("", mixed), "full": ("", "")}
    for name, (at_import, at_build) in sources.items():
        (tmp_path / f"{name}.py").write_text(THIRD.format(at_import=at_import, at_build=at_build))
    cli(*CV, *(f"--model={name}={name}.py:third" for name in sources), "--no-scale", "--out", "run")
    for name in sources:
        found = predictions_of(tmp_path / "run", name)
        error = np.abs(found.predicted - found.row % 10 / 3).max()
        assert error < 1e-6 if name == "full" else 1e-4 < error < 0.02


def test_the_autoencoder_ignores_the_target_even_with_as_many_features_as_targets(cli, table):
    curves = []
    for y in (table.y, table.c):
        table[["a"]].assign(y=y).to_csv("table.csv", index=False)
        run = cli("cv", "table.csv", "--target", "y", "--model", "autoencoder+ridge", "--splits", 1, "--epochs", 3)
        curves.append(pd.read_parquet(f"{run.summary['run']}/curves.parquet").loss[0].tolist())
    assert curves[0] == curves[1]


TRANSFER = """
import os
import keras
from keras import layers

SCALE = 2.0

def transfer(n_features, path):
    path = f"{path}/{os.getpid()}.keras"
    keras.Sequential([keras.Input((n_features,)), layers.Dense(4, name="dense")]).save(path)
    model = keras.saving.load_model(path)
    model.add(layers.Dense(1))
    model.compile("adam", "mse")
    return model

def build(n_features, units=3):
    squashed = layers.Lambda(lambda x: keras.ops.tanh(x) * SCALE)
    model = keras.Sequential([keras.Input((n_features,)), layers.Dense(units), squashed, layers.Dense(1)])
    model.compile("adam", "mse")
    return model
"""


def test_a_function_may_load_a_base_and_add_a_head(cli, table, tmp_path):
    Path("transfer.py").write_text(TRANSFER)
    flags = "--model", "m=transfer.py:transfer", "--set", f"transfer.path='{tmp_path}'", "--epochs", 2, "--splits", 2
    model = cli("cv", "table.csv", "--target", "y", *flags).summary["models"]["m"]
    assert (model["fits"], model["failed"]) == (2, 0)


@pytest.mark.slow
def test_an_export_rebuilds_a_network_whose_lambda_uses_globals(cli, table):
    Path("transfer.py").write_text(TRANSFER)
    flags = "--model", "transfer.py:build", "--set", "build.units=5", "--epochs", 2
    cli("train", "table.csv", "--target", "y", "--store", "store", *flags)
    cli("predict", "table.csv", "--store", "store", "--out", "out.csv", "--trust-code")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    subprocess.run([sys.executable, "exported/predict.py", "table.csv", "plain.csv"], check=True)
    np.testing.assert_allclose(pd.read_csv("plain.csv").predicted, pd.read_csv("out.csv").predicted, atol=1e-5)


def test_a_replay_that_turns_out_wrong_ends_the_run(monkeypatch):
    from pipeline.training.keras.engines import replay

    foretells, checks = replay._Replay.foretells, iter([True, True, False])
    monkeypatch.setattr(replay, "REPLAYS_BETWEEN_CHECKS", 2)
    monkeypatch.setattr(replay._Replay, "foretells", lambda *given: foretells(*given) and next(checks))
    with pytest.raises(pipeline.InputError, match="built another network"):
        pipeline.cross_validate(f"{NETWORKS}:tiny", regression_table(), "y", splits=8, epochs=1, scale_target=True)
