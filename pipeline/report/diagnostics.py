"""Pictures of what the leading models predicted, and of how they trained."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from pipeline.report.plots import Axis, Plot
from pipeline.report.reading import class_labels, confusion_counts, precision_recall, sample

_DOTS = 1_500  # in one plot
_CURVES = 20
_POINTS = 100  # on one line
_CLASSES = 12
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
    """A line for each model if there is one label, or else for each label under the first model."""
    if len(labels) == 1:
        title, lines = f"Precision and recall for {labels[0]}", {model: (model, labels[0]) for model in models}
    else:
        title, lines = f"Precision and recall of {models[0]}", {label: (models[0], label) for label in labels}
    plot = Plot(title, Axis("recall", -0.02, 1.02), Axis("precision", -0.02, 1.02), "All splits together")
    for colour, name in enumerate(list(lines)[:_LINES]):
        if curve := precision_recall(path, *lines[name]):
            # Each precision holds from the recall before it, as in the average precision.
            precision, recall = curve
            reached = np.linspace(0, 1, 2 * _POINTS)
            plot.line(reached, precision[recall.searchsorted(reached)], f"c{colour}")
            plot.legend[name] = f"c{colour}"
    return plot if plot.paths else None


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
