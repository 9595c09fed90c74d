"""Memory and time as the work grows. Memory is the peak resident size of a command and all its processes."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.harness import generated_table
from benchmarks.speed import CPU


def _write(bench, rows, copies=1):
    path, table = bench.folder / f"rows-{rows * copies}.csv", pa.table(generated_table(rows))
    with pyarrow.csv.CSVWriter(path, table.schema) as writer:
        for _ in range(copies):
            writer.write_table(table)
    return path


def _growth(bench, what, small, large, at_most):
    about = f"{small.peak_memory / 2**20:,.0f} MiB, then {large.peak_memory / 2**20:,.0f} MiB"
    bench.report(what, about, 100 * (large.peak_memory / small.peak_memory - 1), at_most=at_most, unit="%")


def memory(bench):
    """Peak memory"""
    runs = [bench.cv("small", "--splits", splits, *CPU, watch_memory=True) for splits in (100, 1000)]
    _growth(bench, "A, from 100 splits to 1,000", *runs, 15)
    million = _write(bench, 1_000_000)
    runs = [bench.cv("ridge", "--splits", splits, *CPU, data=million, watch_memory=True) for splits in (10, 100)]
    _growth(bench, "ridge on a million rows, from 10 splits to 100", *runs, 15)
    bench.manyfit("train", _write(bench, 1000), "--target", "strength", "--model", "mlp", "--store", "store", *CPU)
    tables, flags = (million, _write(bench, 1_000_000, 10)), ("--store", "store", "--out", "predicted.csv", *CPU)
    runs = [bench.manyfit("predict", table, *flags, watch_memory=True) for table in tables]
    _growth(bench, "predicting, from one million rows to ten", *runs, 25)


def table(bench):
    """Peak memory for a table of 389 MiB, with two workers"""
    numbers = pd.DataFrame(np.random.default_rng(0).normal(size=(1_000_000, 51)).round(4)).add_prefix("x")
    size, flags = numbers.size * 8, ("--target", "x50", "--model", "ridge", "--cpu-workers", 2, *CPU)
    for rows, name in ((numbers[:100], "idle"), (numbers, "large")):
        rows.to_parquet(bench.folder / f"{name}.parquet")
        pyarrow.csv.write_csv(pa.table(rows), bench.folder / f"{name}.csv")
    for verb, own in (("cv", ("--splits", 6)), ("train", ("--store", "large-store"))):
        idle = bench.manyfit(verb, "idle.csv", *flags, *own, watch_memory=True).peak_memory
        for file in ("large.parquet", "large.csv"):
            peak = bench.manyfit(verb, file, *flags, *own, watch_memory=True).peak_memory
            about = f"{peak / 2**20:,.0f} MiB, of which {idle / 2**20:,.0f} idle"
            bench.report(f"{verb} of {file}, in tables", about, (peak - idle) / size, at_most=6)


def rows(bench):
    """Time for ten times the rows"""
    tables = [_write(bench, count) for count in (100_000, 1_000_000)]
    for model, flags in {"ridge": ("--splits", 10), "small": ("--splits", 4, "--epochs", 5)}.items():
        few, many = (bench.cv(model, *flags, *CPU, data=table).seconds for table in tables)
        bench.report(
            f"{model}, from 100,000 rows to a million", f"{few:.1f} s, then {many:.1f} s", many / few, at_most=12
        )
