"""How often the interval holds the true error, and how often two equal models are called different.

Each trial draws a new table with ten equally useful features. One model sees the first five and the other the
last five, so their true errors are equal and every difference that is declared is a false alarm.

    python benchmarks/coverage.py [--trials 1000] [--rows 200] [--seed 0]
"""

import argparse
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr, stdtrit

from pipeline.data.dataset import Dataset, Features, Schema
from pipeline.results import FitResult, Prediction
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.scoreboard import Scoreboard

SEEN = 5  # features that each model sees
MODELS = {"first": slice(0, SEEN), "last": slice(SEEN, 2 * SEEN)}
EFFECT = 0.3  # of each feature


class LeastSquares:
    schema, metric = Schema((), ("y",), "regression"), "mse"

    def draw(self, rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        x = random.normal(size=(rows, 2 * SEEN))
        return x, EFFECT * x.sum(axis=1, keepdims=True) + random.normal(size=(rows, 1))

    def predict(self, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
        centred = x - x.mean(axis=0)
        return y.mean() + (new - x.mean(axis=0)) @ np.linalg.solve(centred.T @ centred, centred.T @ y)

    def truth(self, n: int, random: np.random.Generator) -> float:
        """The expected MSE after `n` training rows, which is exact for Gaussian features."""
        noise = 1 + SEEN * EFFECT**2  # the unseen features count as noise
        return noise * (1 + 1 / n) * (n - 2) / (n - SEEN - 2)


class NearestMean:
    schema, metric = Schema((), ("y",), "classification", ("no", "yes"), 1), "accuracy"

    def draw(self, rows: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        y = random.integers(2, size=rows)
        return random.normal(size=(rows, 2 * SEEN)) + EFFECT * (2 * y[:, None] - 1), y

    def predict(self, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
        no, yes = x[y == 0].mean(axis=0), x[y == 1].mean(axis=0)
        return ((new - (no + yes) / 2) @ (yes - no) > 0).astype(int)

    def truth(self, n: int, random: np.random.Generator) -> float:
        """The exact accuracy of a pair of class means, averaged over those of 200,000 training sets."""
        positives = random.binomial(n, 0.5, (200_000, 1))
        yes = random.normal(EFFECT, positives**-0.5, (len(positives), SEEN))
        no = random.normal(-EFFECT, (n - positives) ** -0.5, (len(positives), SEEN))
        direction = (yes - no) / np.linalg.norm(yes - no, axis=1, keepdims=True)
        margins = [((EFFECT + sign * (yes + no) / 2) * direction).sum(axis=1) for sign in (-1, 1)]
        return float(ndtr(margins).mean())


Problem = LeastSquares | NearestMean
# Name -> shuffles, parts that a shuffle is cut into, and how many of those are tested on.
DESIGNS = {"100 random splits": (100, 5, 1), "10 folds": (1, 10, 10), "5 folds, 5 repeats": (5, 5, 5)}


def splits(design: str, rows: int, random: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    shuffles, parts, tested = DESIGNS[design]
    for _ in range(shuffles):
        part = random.permutation(rows) % parts
        for fold in range(tested):
            yield np.flatnonzero(part != fold), np.flatnonzero(part == fold)


def trial(problem: Problem, design: str, rows: int, truth: float, random: np.random.Generator) -> list[bool]:
    """Whether our interval and the naive one hold the truth, and whether our test and the naive one cry wolf."""
    x, y = problem.draw(rows, random)
    everything = np.arange(rows)
    dataset = Dataset(
        problem.schema, Features(x, np.empty((rows, 0))), y, everything, None, None, {None: everything}, {}
    )
    board = Scoreboard(dataset, list(MODELS), split_kind="random", metrics=MetricSet(dataset, problem.metric))
    for split, (train, test) in enumerate(splits(design, rows, random)):
        for model, seen in MODELS.items():
            prediction = Prediction(problem.predict(x[train, seen], y[train], x[test, seen]))
            board.add(FitResult(model, split, None, "", len(train), test, prediction))
    summary = board.summarise()
    ours = summary["models"]["first"]["metrics"][problem.metric]
    first, last = board.scores()[problem.metric].to_numpy().reshape(2, -1)
    return [
        ours["low"] <= truth <= ours["high"],
        naive_interval_holds(first, truth),
        summary["comparisons"][0]["p_adjusted"] < 0.05,
        not naive_interval_holds(first - last, 0),
    ]


def naive_interval_holds(values: np.ndarray, truth: float) -> bool:
    return abs(values.mean() - truth) <= stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / np.sqrt(len(values))


def measure(problem: Problem, design: str, rows: int, trials: int, seed: int) -> np.ndarray:
    random = np.random.default_rng(seed)
    truth = problem.truth(rows - rows // DESIGNS[design][1], random)
    return np.mean([trial(problem, design, rows, truth, random) for _ in range(trials)], axis=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in (("--trials", 1000), ("--rows", 200), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    print("| metric | splits | coverage | naive coverage | false alarms | naive false alarms |\n" + "|---" * 6 + "|")
    for problem in (LeastSquares(), NearestMean()):
        for design in DESIGNS:
            rates = measure(problem, design, options.rows, options.trials, options.seed)
            print(f"| {problem.metric} | {design} | {' | '.join(f'{rate:.1%}' for rate in rates)} |", flush=True)


if __name__ == "__main__":
    main()
