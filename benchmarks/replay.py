"""Replay a real panel period by period through `retrain`, and count the alarms. No night is followed by a `train`."""

import argparse
import tempfile
import warnings

import pandas as pd

import pipeline


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.replay", description=__doc__)
    parser.add_argument("table", help="a CSV file whose times sort in order")
    for name in ("target", "time"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--by")
    parser.add_argument("--model", default="ridge")
    parser.add_argument("--history", type=int, default=36, help="the periods before the first night")
    given = parser.parse_args()
    table = pd.read_csv(given.table)
    times = table[given.time]
    periods = sorted(set(times))[given.history :]
    alarms = []
    with tempfile.TemporaryDirectory() as store, pipeline.start_cluster(), warnings.catch_warnings(action="ignore"):
        pipeline.train(given.model, table[times < periods[0]], given.target, store=store, by=given.by, time=given.time)
        for period in periods:
            if alarm := pipeline.retrain(None, table[times <= period], store=store)["alarm"]:
                alarms.append(period)
                print(f"{period}: {alarm}", flush=True)
    print(f"{len(alarms)} of {len(periods)} nights raised the alarm: {len(alarms) / len(periods):.1%}")


if __name__ == "__main__":
    main()
