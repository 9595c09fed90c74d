"""What people run today, each as a command of its own: `python -m benchmarks.peers JSON`. Imports no manyfit.

A peer is too slow to run in full, so it reports how long its fits take once it is warm, to be scaled up.
"""

import json
import math
import os
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

VALIDATION_SHARE = 0.1  # as manyfit's


def one_fit(x, y, seed, *, network, epochs, tuned=False, save_to=None):
    """The body of the usual loop: split, scale, build, fit, score. With `save_to`, fit on all rows and save."""
    x_train, x_test, y_train, y_test = (
        (x, x, y, y) if save_to else train_test_split(x, y, test_size=0.2, random_state=seed)
    )
    scaler, mean, scale = StandardScaler().fit(x_train), y_train.mean(), y_train.std()
    x_train, x_test, y_train = scaler.transform(x_train), scaler.transform(x_test), (y_train - mean) / scale
    if network == "MLPRegressor":
        from sklearn.neural_network import MLPRegressor

        model = MLPRegressor(
            hidden_layer_sizes=(64, 64),
            alpha=0,
            batch_size=32,
            max_iter=epochs,
            n_iter_no_change=epochs,
            random_state=seed,
        )
        predicted = model.fit(x_train, y_train).predict(x_test)
    elif network == "small_module":
        from benchmarks import modules

        predicted = modules.fit_and_predict(x_train, y_train, x_test, epochs, seed)
    elif network == "by_hand":
        from benchmarks import jax_loop

        predicted = jax_loop.fit_and_predict(x_train, y_train, x_test, epochs, seed)
    else:
        import keras

        from benchmarks import networks

        keras.utils.set_random_seed(seed)
        model = getattr(networks, network)(x.shape[1])
        if tuned:
            model.compile("adam", "mse", steps_per_execution=math.ceil(len(x_train) / 32))
        model.fit(x_train, y_train, epochs=epochs, batch_size=32, verbose=0)
        if save_to:
            model.save(Path(save_to, f"{seed}.keras"))
            return math.nan
        predicted = model.predict(x_test, verbose=0).ravel()
    return float(np.sqrt(np.mean((predicted * scale + mean - y_test) ** 2)))


def modern_fit(frame, seed, epochs):
    """The same for a network with named inputs, whose codes are learned inside the split, and early stopping."""
    import keras

    from benchmarks.networks import modern

    train, test = train_test_split(frame, test_size=0.2, random_state=seed)
    codes = {name: pd.Index(train[name].unique()) for name in ("region", "product")}
    scaler, mean, scale = StandardScaler().fit(train.filter(like="x_")), train.y.mean(), train.y.std()

    def inputs(rows):
        coded = [known.get_indexer(rows[name]) + 1 for name, known in codes.items()]
        return [*coded, scaler.transform(rows.filter(like="x_"))]

    keras.utils.set_random_seed(seed)
    steps = epochs * math.ceil((1 - VALIDATION_SHARE) * len(train) / 32)
    model, callbacks = modern(scaler.n_features_in_, {name: len(known) + 1 for name, known in codes.items()}, steps)
    y = ((train.y - mean) / scale).to_numpy()
    model.fit(inputs(train), y, 32, epochs, verbose=0, callbacks=callbacks, validation_split=VALIDATION_SHARE)
    return float(np.sqrt(np.mean((model.predict(inputs(test), verbose=0).ravel() * scale + mean - test.y) ** 2)))


def fit_modern(data, fits, epochs, network):
    frame = pd.read_csv(data)
    modern_fit(frame, 0, 1)
    started = time.perf_counter()
    errors = [modern_fit(frame, seed, epochs) for seed in range(fits)]
    return {"seconds": time.perf_counter() - started, "rmse": float(np.mean(errors))}


def fit_many(data, target, fits, processes=1, by=None, **how):
    frame = pd.read_csv(data)
    parts = [part.drop(columns=by) for _, part in frame.groupby(by)][:fits] if by else [frame] * fits
    tables = [(part.drop(columns=target).to_numpy(float), part[target].to_numpy(float)) for part in parts]
    if how["network"] == "by_hand":
        os.environ["PJRT_NPROC"] = "1"  # a thread for each process, which is fastest
    with joblib.Parallel(processes, batch_size=1) as pool:
        pool(joblib.delayed(one_fit)(*tables[0], 0, **how | {"epochs": 1, "save_to": None}) for _ in range(processes))
        started = time.perf_counter()
        errors = pool(joblib.delayed(one_fit)(*table, seed, **how) for seed, table in enumerate(tables))
        return {"seconds": time.perf_counter() - started, "rmse": float(np.mean(errors))}


def search(data, target, fits, hidden, epochs):
    """Optuna's own loop. A trial here is a single inner fit, so that few fits sample the whole space."""
    import keras
    import optuna

    frame = pd.read_csv(data).sample(frac=0.8, random_state=0)  # an outer fold's training rows
    x, y = frame.drop(columns=target).to_numpy(float), frame[target].to_numpy(float)

    def objective(trial, epochs=epochs):
        x_train, x_test, y_train, y_test = train_test_split(x, y, test_size=0.2, random_state=trial.number)
        scaler, mean, scale = StandardScaler().fit(x_train), y_train.mean(), y_train.std()
        model, dropout = keras.Sequential([keras.Input(x.shape[1:])]), trial.suggest_float("dropout", 0, 0.3)
        for units in hidden[trial.suggest_categorical("hidden", range(len(hidden)))]:
            model.add(keras.layers.Dense(units, activation="relu"))
            model.add(keras.layers.Dropout(dropout))
        model.add(keras.layers.Dense(1))
        model.compile(keras.optimizers.Adam(trial.suggest_float("learning_rate", 3e-4, 1e-2, log=True)), "mse")
        model.fit(scaler.transform(x_train), (y_train - mean) / scale, epochs=epochs, batch_size=32, verbose=0)
        predicted = model.predict(scaler.transform(x_test), verbose=0).ravel() * scale + mean
        return float(np.sqrt(np.mean((predicted - y_test) ** 2)))

    optuna.create_study().optimize(lambda trial: objective(trial, 1), n_trials=1)
    started = time.perf_counter()
    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(objective, n_trials=fits)
    return {"seconds": time.perf_counter() - started}


def predict_many(data, by, folder, fits):
    import keras

    parts = [part.drop(columns=by).to_numpy(float) for _, part in pd.read_csv(data).groupby(by)][:fits]
    keras.saving.load_model(Path(folder, "0.keras")).predict(parts[0], verbose=0)
    started = time.perf_counter()
    for number, x in enumerate(parts):
        keras.saving.load_model(Path(folder, f"{number}.keras")).predict(x, verbose=0)
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    from benchmarks import peers  # by name, so that the pool's processes can import the loop's body

    request = json.loads(sys.argv[1])
    fit = peers.fit_modern if request.get("network") == "modern" else peers.fit_many
    work = peers.predict_many if "folder" in request else peers.search if "hidden" in request else fit
    print(json.dumps(work(**request)))
