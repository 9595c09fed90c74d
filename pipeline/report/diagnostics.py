"""Plots of what the leading models predicted and how they trained, from a run's Parquet files, read in pieces."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.report.plots import Axis, Plot

_DOTS = 1_500  # in one plot
_CURVES = 20
_POINTS = 100  # on one line
_CLASSES = 12
_FEWEST_IN_A_TENTH = 5  # rows
_LINES = 5  # as many as there are colours


def predicted_against_actual(path: Path, models: Sequence[str], targets: Sequence[str]) -> Iterator[Plot]:
    """One plot for each model and target."""
    for model in models:
        rows = sample(path, model, ["target", "actual", "predicted"], _DOTS * max(len(targets), 1))
        if rows is None:
            continue
        for target in targets or rows["target"][:1].to_pylist():
            own = rows.filter(pc.equal(rows["target"], target))
            actual, predicted = own["actual"].to_numpy(), own["predicted"].to_numpy()
            both = np.concatenate([actual, predicted])
            x, y = Axis.around(f"actual {target}", both), Axis.around("predicted", both)
            plot = Plot(model, x, y, f"{len(own):,} held-out predictions, drawn at random")
            plot.dots(actual, predicted, "c0")
            diagonal = np.array([x.low, x.high])
            plot.line(diagonal, diagonal, "guide")
            yield plot


def confusion(path: Path, model: str, positive: str | None) -> dict[str, Any]:
    """The confusion matrix. Among many classes it shows the commonest, and lumps the others together."""
    labels = class_labels(path)
    counts = confusion_counts(path, model, labels)
    sizes = counts.sum(axis=1)
    shown = sorted(sorted(range(len(labels)), key=lambda code: (labels[code] != positive, -sizes[code]))[:_CLASSES])
    cells = counts[np.ix_(shown, shown)]
    if len(labels) > _CLASSES:
        cells = np.column_stack([cells, sizes[shown] - cells.sum(axis=1)])
    return {
        "model": model,
        "labels": [labels[code] for code in shown],
        "others": len(labels) - len(shown),
        "rows": [[(count, count / max(sum(row), 1)) for count in row] for row in cells.tolist()],
    }


def precision_recall_plot(path: Path, models: Sequence[str], labels: Sequence[str]) -> Plot | None:
    about, lines = _lines(models, labels)
    axes = _axes_of_shares("recall", "precision")
    plot = Plot(f"Precision and recall {about}", *axes, "All splits together")
    for colour, name in enumerate(lines):
        if curve := precision_recall(path, *lines[name]):
            # Each precision holds from the recall before it, as in the average precision.
            precision, recall = curve
            reached = np.linspace(0, 1, 2 * _POINTS)
            plot.line(reached, precision[recall.searchsorted(reached)], f"c{colour}")
            plot.legend[name] = f"c{colour}"
    return plot if plot.paths else None


def reliability_plot(path: Path, models: Sequence[str], labels: Sequence[str]) -> Plot | None:
    about, lines = _lines(models, labels)
    axes = _axes_of_shares("predicted probability", "share that it was")
    plot = Plot(f"Reliability {about}", *axes, "Probabilities can be acted on where they follow the diagonal")
    for colour, name in enumerate(lines):
        if points := reliability(path, *lines[name]):
            plot.line(*points, f"c{colour}")
            plot.dots(*points, f"c{colour}")
            plot.legend[name] = f"c{colour}"
    plot.line(np.array([0, 1]), np.array([0, 1]), "guide")
    return plot if plot.legend else None


def threshold_plot(path: Path, model: str, label: str) -> Plot | None:
    claimed, caught, _ = _by_probability(path, model, label)
    if not caught.any():
        return None
    axes = _axes_of_shares(f"threshold for {label}", "share")
    plot = Plot(f"{model} against the threshold", *axes, "All splits together")
    thresholds = np.linspace(0, 1, _POINTS + 1)
    above = (len(_THRESHOLDS) - _THRESHOLDS.searchsorted(thresholds)).clip(0)
    claimed, caught = claimed.cumsum()[above], caught.cumsum()[above]
    shares = {"precision": caught / np.where(claimed, claimed, np.nan), "recall": caught / caught[0]}
    for colour, (name, each) in enumerate(shares.items()):
        plot.line(thresholds, each, f"c{colour}")
        plot.legend[name] = f"c{colour}"
    return plot


def _axes_of_shares(across: str, up: str) -> tuple[Axis, Axis]:
    return Axis(across, -0.02, 1.02), Axis(up, -0.02, 1.02)


def _lines(models: Sequence[str], labels: Sequence[str]) -> tuple[str, dict[str, tuple[str, str]]]:
    """Words for the title, and a line for each model if there is one label, or else for each under the first model."""
    if len(labels) == 1:
        return f"for {labels[0]}", {model: (model, labels[0]) for model in models[:_LINES]}
    return f"of {models[0]}", {label: (models[0], label) for label in labels[:_LINES]}


def loss_curves(path: Path, models: Sequence[str]) -> Iterator[Plot]:
    """One plot for each network of each model, with a line for each of a few fits."""
    for model in models:
        rows = sample(path, model, ["stage", "loss", "validation_loss"], _CURVES)
        fits = [] if rows is None else rows.to_pylist()
        stages = sorted({fit["stage"] for fit in fits})
        for stage in stages:
            own = [fit for fit in fits if fit["stage"] == stage and fit["loss"]]
            if own:
                yield _losses(model if len(stages) == 1 else f"{model}: {stage}", own)


def _losses(title: str, fits: Sequence[dict[str, Any]]) -> Plot:
    kinds = {"training": ("loss", "c0"), "validation": ("validation_loss", "c1")}
    lines = [(name, style, np.array(fit[key])) for name, (key, style) in kinds.items() for fit in fits if fit[key]]
    x = Axis.around("epoch", np.array([0, max(6, *(len(losses) for _, _, losses in lines))]))
    y = Axis.around("loss", np.concatenate([losses for _, _, losses in lines]), allow_logarithmic=True)
    plot = Plot(title, x, y, f"{len(fits)} fits, drawn at random" if len(fits) > 1 else "")
    for name, style, losses in lines:
        epochs = np.linspace(0, len(losses) - 1, min(len(losses), _POINTS)).round().astype(int)
        plot.line(epochs + 1, losses[epochs], f"{style} faint" if len(fits) > 3 else style)
        plot.legend[name] = style
    return plot


_PROBABILITY = "proba_"
# Evenly spaced in log-odds, which keeps a confident model's probabilities apart.
_THRESHOLDS = 1 / (1 + np.exp(-np.linspace(-20, 20, 4001)))


def _pieces(path: Path, model: str, columns: Sequence[str]) -> Iterator[pa.Table]:
    """One model's rows."""
    with pq.ParquetFile(path) as file:
        for index in range(file.num_row_groups):
            names = file.metadata.row_group(index).column(0).statistics
            is_known = names is not None and names.has_min_max
            if is_known and names.min == names.max == model:
                yield file.read_row_group(index, list(columns))
            elif not is_known or names.min <= model <= names.max:
                piece = file.read_row_group(index, ["model", *columns])
                yield piece.filter(pc.equal(piece["model"], model)).drop_columns("model")


def sample(path: Path, model: str, columns: Sequence[str], size: int) -> pa.Table | None:
    """Up to `size` of a model's rows, each as likely as any other. None if it has none."""
    random = np.random.default_rng(0)
    kept, tickets = None, np.empty(0)
    for piece in _pieces(path, model, columns):
        tickets = np.concatenate([tickets, random.random(len(piece))])
        drawn = np.argpartition(tickets, min(size, len(tickets) - 1))[:size] if len(tickets) else np.empty(0, int)
        kept, tickets = (piece if kept is None else pa.concat_tables([kept, piece])).take(drawn), tickets[drawn]
    return kept if len(tickets) else None


def class_labels(path: Path) -> list[str]:
    return [name.removeprefix(_PROBABILITY) for name in pq.read_schema(path).names if name.startswith(_PROBABILITY)]


def confusion_counts(path: Path, model: str, labels: Sequence[str]) -> np.ndarray:
    """A model's predictions over all splits, counted by (actual, predicted) class."""
    counts = np.zeros((len(labels), len(labels)), np.int64)
    for piece in _pieces(path, model, ["actual", "predicted"]):
        actual, predicted = (pc.index_in(column, pa.array(labels)).to_numpy() for column in piece.columns)
        np.add.at(counts, (actual, predicted), 1)
    return counts


def precision_recall(path: Path, model: str, label: str) -> tuple[np.ndarray, np.ndarray] | None:
    """One class's precision and recall as the threshold falls, over all splits. None without probabilities."""
    claimed, caught, _ = _by_probability(path, model, label)
    if not caught.any():
        return None
    steps = caught > 0
    return caught.cumsum()[steps] / claimed.cumsum()[steps], caught.cumsum()[steps] / caught.sum()


def reliability(path: Path, model: str, label: str) -> tuple[np.ndarray, np.ndarray] | None:
    """For each tenth of the probabilities that has enough rows: their mean, and the class's share of those rows."""
    claimed, caught, total = _by_probability(path, model, label)
    tenths = (10 * total / claimed.clip(1)).astype(int).clip(max=9)
    rows, members, sums = (np.bincount(tenths, each, 10) for each in (claimed, caught, total))
    shown = rows >= _FEWEST_IN_A_TENTH
    return (sums[shown] / rows[shown], members[shown] / rows[shown]) if shown.any() else None


def _by_probability(path: Path, model: str, label: str) -> np.ndarray:
    """Between each two thresholds, the highest first: the rows, those of the class, and their summed probability."""
    counts = np.zeros((3, len(_THRESHOLDS) + 1))
    for piece in _pieces(path, model, ["actual", _PROBABILITY + label]):
        piece = piece.drop_null()
        probabilities, is_member = piece.column(1).to_numpy(), pc.equal(piece["actual"], label).to_numpy()
        bins = len(_THRESHOLDS) - _THRESHOLDS.searchsorted(probabilities)
        counts += [np.bincount(bins, each, counts.shape[1]) for each in (None, is_member, probabilities)]
    return counts
