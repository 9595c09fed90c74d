"""Networks that Keras would train without complaint, on something other than what their author meant."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.flows.support import predictions_of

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
        ("--model nets.py:looks_up", "--no-scale"),
        ("--model nets.py:looks_up --no-scale --set looks_up.codes=9", "codes 0 to 8"),
        ("--model nets.py:backs_up --no-scale", "another's weights"),
        ("--model nets.py:heads --set heads.keyed=true --target w", "--target w --target y"),
        ("--model nets.py:heads --set heads.keyed=false --target w", "--target w --target y"),
    ],
)
def test_it_is_refused_with_the_remedy(cli, flags, words):
    assert words in cli(*CV, *flags.split(), code=2).err


def test_unscaled_codes_reach_an_embedding(cli):
    done = cli(*CV, "--model", "looks_up=nets.py:looks_up", "--no-scale")
    assert done.summary["models"]["looks_up"]["metrics"]["r2"]["mean"] > 0.95
    assert "Embedding" not in done.err


def test_scaled_codes_and_a_shared_file_are_pointed_out(cli):
    err = cli(*CV, "--model", "nets.py:logs", "--set", f"logs.path='{Path('log.csv').resolve()}'").err
    assert "no feature holds integer codes" in " ".join(err.split())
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
