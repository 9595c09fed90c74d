"""Measure manyfit beside its peers, and print each ratio with its target. Run nothing else meanwhile."""

import argparse
import compileall
import platform
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks import accuracy, gpu, host_work, intervals, large, nights, scale, search, soak, speed
from benchmarks.harness import ROOT, Bench, generated_table

ON_THE_CPU = {
    "A": speed.workload_a,
    "B": speed.workload_b,
    "C": speed.workload_c,
    "D": speed.workload_d,
    "E": search.workload_e,
    "F": speed.workload_f,
    "G": speed.workload_g,
    "S": speed.workload_s,
    "pools": speed.pools,
    "accuracy": accuracy.accuracy,
    "accuracy-tuned": accuracy.accuracy_tuned,
    "default": accuracy.default,
    "intervals": intervals.intervals,
    "tuned": search.tuned,
    "honesty": search.honesty,
    "kinds": speed.kinds,
    "rows": scale.rows,
    "memory": scale.memory,
    "table": scale.table,
    "driver": large.driver,
    "beyond-memory": large.beyond_memory,
    "year": nights.year,
    "year-of-classes": nights.year_of_classes,
    "stores": nights.large_stores,
    "soak": soak.soak,
}
ON_A_GPU = {"gpu-tests": gpu.tests, "gpu-thresholds": gpu.thresholds, "gpu-speed": gpu.speed}
PARTS = ON_THE_CPU | ON_A_GPU | {"host-work": host_work.host_work}
SETS = {"all": ON_THE_CPU, "gpu": ON_A_GPU}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    choices = f"{', '.join(PARTS)}; all, for those up to soak; gpu, for the next three. Default: A B"
    parser.add_argument("parts", nargs="*", metavar="PART", help=choices)
    parser.add_argument("--data", type=Path, help="a CSV of numbers. Default: 1,030 generated rows of 8 features")
    parser.add_argument("--target", help="default: the last column")
    parser.add_argument("--splits-file", type=Path, help="for D: the UCI benchmark's test rows of the concrete data")
    parser.add_argument("--backend", choices=["tensorflow", "jax"], default="tensorflow")
    given = parser.parse_args()
    parts = [part for name in given.parts or ["A", "B"] for part in SETS.get(name, [name])]
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}")
    if missing := [path for path in (given.data, given.splits_file) if path and not path.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    compileall.compile_dir(ROOT / "pipeline", quiet=1)  # as pip does when it installs a package
    with tempfile.TemporaryDirectory() as folder:
        data = given.data.resolve() if given.data else Path(folder, "generated.csv")
        if not given.data:
            generated_table(1030).to_csv(data, index=False)
        target = given.target or pd.read_csv(data, nrows=1).columns[-1]
        bench = Bench(data, target, Path(folder), given.backend, given.splits_file and given.splits_file.resolve())
        print(f"{data.name}, {speed.CORES} cores, {given.backend}, Python {platform.python_version()}")
        for part in parts:
            print(f"\n{PARTS[part].__doc__}", flush=True)
            PARTS[part](bench)
    print(f"\nMissed: {'; '.join(bench.missed)}" if bench.missed else "\nEvery target measured here is met.")
    return bool(bench.missed)


sys.exit(main())
