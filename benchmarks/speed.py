"""Whole-command wall time on the CPU, start-up included, beside the peers."""

import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import dask.system
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import NETWORKS, generated_table

CORES = dask.system.CPU_COUNT
CPU = ("--gpus", "none")


def _against(bench, name, peer, fits, ours, **target):
    accuracy = f", RMSE {peer.summary['rmse']:.2f}" if np.isfinite(peer.summary.get("rmse", np.nan)) else ""
    scaled = f", scaled up from {fits}" if fits else ""
    bench.report(name, f"{peer.seconds:,.0f} s{scaled}{accuracy}", peer.seconds / ours.seconds, **target)


def _median_of_three(run):
    return sorted((run() for _ in range(3)), key=lambda each: each.seconds)[1]


def _ours(bench, what, run):
    ours = _median_of_three(run)
    bench.report(f"{what}, engine {ours.model['engine']}", f"{ours.seconds:.1f} s, median of 3, RMSE {ours.rmse:.2f}")
    return ours


def workload_a(bench):
    """A: a small dense network, 100 splits, 100 epochs"""
    ours = _ours(bench, "manyfit", lambda: bench.cv("small", *CPU))
    loop = bench.peer(fits=3, of=100, network="small", epochs=100)
    _against(bench, "plain loop of model.fit", loop, 3, ours, at_least=90)
    again = bench.run("benchmarks.calls", "again", bench.data, bench.target, bench.backend).summary["seconds"]
    bench.report("a second call in one process", f"{again:.1f} s, median of 3", loop.seconds / again, at_least=220)
    mlp = _ours(bench, "manyfit's built-in mlp", lambda: bench.cv("mlp", "--epochs", 100, *CPU))
    _against(bench, "mlp against the plain loop", loop, 3, mlp, at_least=180)


def pools(bench):
    """A against pools of processes"""
    ours = _ours(bench, "manyfit", lambda: bench.cv("small", *CPU))
    small, pooled = {"network": "small", "epochs": 100, "of": 100}, {"processes": CORES}
    _against(bench, "joblib pool of model.fit", bench.peer(fits=2 * CORES, **small, **pooled), 2 * CORES, ours)
    backends = [name for name in ("tensorflow", "jax") if find_spec(name)]
    tuned = {name: bench.peer(fits=4 * CORES, tuned=True, backend=name, **small, **pooled) for name in backends}
    for name, peer in tuned.items():
        target = {"at_least": 6} if peer.seconds == min(each.seconds for each in tuned.values()) else {}
        _against(bench, f"joblib pool, steps_per_execution tuned, {name}", peer, 4 * CORES, ours, **target)
    sklearn = bench.peer(fits=10 * CORES, **small | {"network": "MLPRegressor"}, **pooled)
    _against(bench, "joblib pool of scikit-learn's MLPRegressor", sklearn, 10 * CORES, ours, at_least=5)


def workload_b(bench):
    """B: A with 1,000 epochs"""
    ours = _ours(bench, "manyfit", lambda: bench.cv("small", "--epochs", 1000, *CPU))
    rate = _matrix_product_rate()
    loop = bench.peer(fits=1, of=100, network="small", epochs=1000)
    _against(bench, "plain loop of model.fit", loop, 1, ours, at_least=250)
    if find_spec("jax"):
        by_hand = bench.peer(fits=100, of=100, network="by_hand", epochs=1000, processes=CORES)
        _against(bench, "a hand-written JAX loop, compiled once, in a pool", by_hand, None, ours, at_least=1.2)
    rows, columns = pd.read_csv(bench.data).shape
    # Three products for each weight and row: the forward pass, and the gradients of the input and of the weights.
    work = 6 * ((columns - 1) * 64 + 64 * 64 + 64) * int(0.8 * rows) * 1000 * 100
    share = 100 * work / ours.training_seconds / rate
    about = f"{work / 1e12:.1f} TFLOP; a core does {rate / 1e9:.0f} GFLOP/s"
    bench.report("training's share of the matrix-product rate", about, share, at_least=75, unit="%")


def _matrix_product_rate():
    """What each core keeps up on large float32 matrices while all are busy, as they are in training."""

    def rate(_):
        matrix, started = np.ones((1024, 1024), np.float32), time.perf_counter()
        for _ in range(200):
            matrix @ matrix
        return 200 * 2 * 1024**3 / (time.perf_counter() - started)

    with threadpool_limits(1), ThreadPoolExecutor(CORES) as cores:
        return np.mean(list(cores.map(rate, range(CORES))))


def write_groups(bench, groups):
    """Groups of 50 to 400 rows to train on, and 100 rows of each to predict."""
    sizes = np.random.default_rng(0).integers(50, 401, groups)
    train, new = bench.folder / f"groups-{groups}.csv", bench.folder / f"new-{groups}.csv"
    generated_table(sizes.sum()).assign(shop=np.repeat(np.arange(groups), sizes)).to_csv(train, index=False)
    rows = generated_table(100 * groups, seed=1).drop(columns="strength")
    rows.assign(shop=np.tile(np.arange(groups), 100)).to_csv(new, index=False)
    return train, new


def train_groups(bench, table):
    model = ("--model", f"{NETWORKS}:small", "--scale-target", *CPU)
    return bench.manyfit("train", table, "--target", "strength", "--by", "shop", *model, "--store", table.stem)


def workload_c(bench):
    """C: a network for each of 1,000 groups; train and store, then predict 100 rows each"""
    table, new = write_groups(bench, 1000)
    ours, saved = train_groups(bench, table), str(bench.folder)
    bench.report("manyfit train", f"{ours.seconds:.1f} s, held-out RMSE {ours.rmse:.2f}")
    request = {"data": str(table), "target": "strength", "by": "shop", "network": "small", "epochs": 100}
    loop = bench.peer(fits=8, of=1000, save_to=saved, **request)
    _against(bench, "plain loop of model.fit and save", loop, 8, ours, at_least=170)
    served = bench.manyfit("predict", new, "--store", table.stem, "--out", "predicted.csv", *CPU)
    bench.report("manyfit predict", f"{served.seconds:.1f} s")
    loop = bench.peer(fits=8, of=1000, data=str(new), by="shop", folder=saved)
    _against(bench, "loop of load_model and predict", loop, 8, served, at_least=80)
    tenth = train_groups(bench, write_groups(bench, 100)[0])
    about = f"{tenth.seconds:.1f} s, then {ours.seconds:.1f} s"
    bench.report("time for ten times the groups", about, ours.seconds / tenth.seconds, at_most=12)


def workload_d(bench):
    """D: the UCI benchmark's network with dropout, 20 splits, batch 128, 4,000 epochs"""
    splits = ("--splits-file", bench.splits_file) if bench.splits_file else ("--splits", 20, "--test-size", 0.1)
    flags = (*splits, "--batch-size", 128, "--epochs", 4000, *CPU)
    ours, without = bench.cv("one_layer", *flags), bench.cv("one_layer", *flags, "--set", "one_layer.dropout=0")
    error = ours.model["metrics"]["rmse"]["std"] / np.sqrt(ours.model["fits"])
    found = f"RMSE {ours.rmse:.2f} ± {error:.2f}"
    if bench.splits_file:
        bench.report("against the published 4.82 ± 0.16", found, abs(ours.rmse - 4.82) / 0.16, at_most=2, unit=" SE")
    else:
        bench.report("accuracy (--splits-file compares it with the published)", found)
    about = f"{ours.seconds:.1f} s, and {without.seconds:.1f} s without"
    bench.report("time with dropout", about, ours.seconds / without.seconds, at_most=1.3)


def workload_f(bench):
    """F: A with the same network as a PyTorch module"""
    table = bench.data, "--target", bench.target
    model = "--model", f"{NETWORKS.with_name('modules.py')}:small_module", "--scale-target"
    ours = _ours(bench, "manyfit", lambda: bench.manyfit("cv", *table, *model, *CPU))
    loop = bench.peer(fits=10, of=100, network="small_module", epochs=100)
    _against(bench, "plain PyTorch loop", loop, 10, ours, at_least=30)


def workload_g(bench):
    """G: embeddings, residual blocks, a schedule and early stopping, on 5,000 rows; 20 splits, at most 30 epochs"""
    random, table = np.random.default_rng(0), bench.folder / "orders.csv"
    rows = pd.DataFrame(random.normal(size=(5000, 12))).add_prefix("x_")
    rows = rows.assign(region=random.integers(20, size=5000), product=random.integers(200, size=5000))
    effects = random.normal(0, 0.5, 20)[rows.region] + random.normal(0, 0.5, 200)[rows["product"]]
    signal = effects + rows.x_0 + np.tanh(2 * rows.x_1) + 0.5 * rows.x_2 * rows.x_3
    rows.assign(y=signal + random.normal(0, 0.4, 5000)).to_csv(table, index=False)
    flags = table, "--target", "y", "--model", f"{NETWORKS}:modern", "--scale-target", "--epochs", 30, "--splits", 20
    ours = _ours(bench, "manyfit", lambda: bench.manyfit("cv", *flags, *CPU))
    loop = bench.peer(fits=2, of=20, data=str(table), network="modern", epochs=30)
    _against(bench, "plain loop of model.fit", loop, 2, ours, at_least=45)
    mine, theirs = (
        each.training_seconds / 20 for each in (ours, bench.manyfit("cv", *flags, "--engine", "compiled", *CPU))
    )
    bench.report("each fit, against compiled", f"{mine:.2f} s, against {theirs:.2f} s", theirs / mine, at_least=2)


def workload_s(bench):
    """S: ridge, 5 folds, against scikit-learn; and one row from a loaded model"""
    script = "benchmarks.script", bench.data, bench.target
    pairs = [(bench.cv("ridge", "--folds", 5).seconds, bench.run(*script).seconds) for _ in range(3)]
    ours, theirs = np.median(pairs, axis=0)
    bench.report("as a command, against a script", f"{ours:.2f} s, against {theirs:.2f} s", ours / theirs, at_most=1.3)
    found = bench.run("benchmarks.calls", "small", bench.data, bench.target, bench.backend).summary
    for what, at_most in {"from Python": 5, "one row, LightGBM": 1.5, "one row, a dense network": 0.2}.items():
        if what not in found:
            bench.report(what, "not measured: its library is not installed")
            continue
        ours, theirs = 1000 * np.array(found[what])
        bench.report(what, f"{ours:.1f} ms, against {theirs:.1f} ms", ours / theirs, at_most=at_most)


def kinds(bench):
    """Kinds of network: seconds for each warm fit on one worker, --engine auto against the others"""
    for network, epochs in {
        "small": 30,
        "dropout": 30,
        "medium": 10,
        "wide": 5,
        "lstm": 20,
        "convolutional": 10,
    }.items():
        flags = ("--epochs", epochs, "--splits", 4, "--cpu-workers", 1, *CPU)
        ours = bench.cv(network, *flags)
        mine, engine = ours.training_seconds / 4, ours.model["engine"]
        others = {"model.fit": bench.peer(fits=2, of=2, network=network, epochs=epochs).summary["per_fit"]}
        if engine == "native":
            others["compiled"] = bench.cv(network, *flags, "--engine", "compiled").training_seconds / 4
        for name, theirs in others.items():
            about = f"{mine:.2f} s on {engine}, against {theirs:.2f} s"
            bench.report(f"{network}, {epochs} epochs, against {name}", about, theirs / mine, at_least=1)
