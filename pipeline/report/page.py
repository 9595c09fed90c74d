"""The report: HTML that needs no script and no network, and shows a bounded amount of any run."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, FileSystemLoader, Template

from pipeline.base.messages import figure, interval
from pipeline.models.chain import POOLED
from pipeline.report import coverage, diagnostics, searches
from pipeline.report.plots import HEIGHT, WIDTH, Axis
from pipeline.scoring.choices import blend_lines, choices
from pipeline.scoring.groups import leads_over
from pipeline.scoring.metrics import BASELINE
from pipeline.scoring.overfitting import has_overfitted
from pipeline.scoring.verdict import ranking, winner
from pipeline.spec.summaries import CvSummary

_MODELS = 15  # in the tables, beside the baseline
_LEADERS = 3  # models whose predictions are drawn
_PLOTS = 6  # of each kind
_DOTS = 100  # scores drawn for one model
_GROUPS = 15
_PARAMETERS = 12  # that are plotted
_COLUMNS = 20  # whose importance is shown


def report_html(
    summary: CvSummary, scores: pd.DataFrame, trials: pd.DataFrame | None, predictions: Path, curves: Path
) -> str:
    """A run's report.html."""
    ranked, shown = _ranked(summary)
    networks = [name for name in ranked if summary["models"][name]["engine"]]
    tuned = [name for name in shown if "searches" in summary["models"][name]]
    parameters = () if trials is None else searches.score_plots(summary, trials, tuned)
    return _template("report.html").render(
        run=summary,
        shown=shown,
        overfitted=[name for name in shown if has_overfitted(summary["models"][name].get("generalisation_gap"))],
        spread=_spread(summary, scores, shown),
        comparisons=_comparisons(summary, ranked),
        losses=list(islice(diagnostics.loss_curves(curves, networks), _PLOTS)),
        choices={name: choices(summary["models"][name]["searches"]) for name in tuned},
        blends=blend_lines({name: summary["models"][name] for name in shown}),
        parameters=list(islice(parameters, _PARAMETERS)),
        importance=_importance(summary, shown),
        worst_groups=_worst_groups(summary),
        pooling=_pooling(summary, ranked),
        stages=_stages(summary.get("stages", ())),
        **_predictions(predictions, summary, ranked),
    )


def scores_html(summary: CvSummary, scores: pd.DataFrame) -> str:
    """The report's verdict and scores, for a notebook's cell."""
    shown = _ranked(summary)[1]
    return _template("notebook.html").render(run=summary, shown=shown, spread=_spread(summary, scores, shown))


def _template(name: str) -> Template:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"figure": figure, "whole": "{:,}".format, "percent": "{:.2%}".format, "spelled": _spelled}
    environment.globals |= {
        "WIDTH": WIDTH,
        "HEIGHT": HEIGHT,
        "BASELINE": BASELINE,
        "FIFTHS": coverage.ROWS,
        "winner": winner,
        "interval": interval,
    }
    return environment.get_template(name)


def _spelled(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: textwrap.shorten(json.dumps(value, ensure_ascii=False), 300) for name, value in values.items()}


def _ranked(summary: CvSummary) -> tuple[list[str], list[str]]:
    """All the models, the best first, and those of them that the tables show."""
    ranked = ranking(summary["models"], summary["metric"], summary["higher_is_better"])
    ranked += [name for name in summary["models"] if name not in ranked]
    return ranked, [name for place, name in enumerate(ranked) if place < _MODELS or name == BASELINE]


def _spread(summary: CvSummary, scores: pd.DataFrame, shown: Sequence[str]) -> dict[str, Any]:
    """Each model's headline scores, by split or else by group, and an axis to draw them on."""
    metric, dots, extents = summary["metric"], {}, {}
    for name in shown:
        own = scores[scores["model"] == name]
        values = (own.groupby("by")[metric].mean() if "by" in own else own[metric]).to_numpy(float)
        values = values[np.isfinite(values)]
        dots[name] = np.quantile(values, np.linspace(0, 1, _DOTS), method="nearest") if len(values) > _DOTS else values
        figures = summary["models"][name]["metrics"][metric]
        extents[name] = np.append(dots[name], np.array([figures[key] for key in ("mean", "low", "high")], float))
    # A model that diverged is left off the axis, where it would squeeze all the others into one point.
    core = Axis.around(metric, np.concatenate([extents[name] for name in shown if name in (shown[0], BASELINE)]))
    near = [values[np.abs(core.place(values) - 0.5) < 4] for values in extents.values()]
    return {"axis": Axis.around(metric, np.concatenate(near)), "dots": dots}


def _comparisons(summary: CvSummary, ranked: Sequence[str]) -> list[dict[str, Any]]:
    """The tests that involve the better models come first."""
    place = {name: index for index, name in enumerate(ranked)}
    return sorted(summary["comparisons"], key=lambda test: sorted([place[test["a"]], place[test["b"]]]))


def _predictions(path: Path, summary: CvSummary, ranked: Sequence[str]) -> dict[str, Any]:
    fitted = [name for name in ranked if summary["models"][name]["failed"] < summary["models"][name]["fits"]]
    leaders = [name for name in fitted if name != BASELINE][:_LEADERS] or fitted
    if not leaders:
        return {"plots": []}
    if summary["task"] == "regression":
        metrics = summary["models"][leaders[0]]["metrics"]
        targets = [name.removeprefix("mse:") for name in metrics if name.startswith("mse:")]
        return {"plots": list(islice(diagnostics.predicted_against_actual(path, leaders, targets), _PLOTS))}
    positive = summary.get("positive")
    matrix = diagnostics.confusion(path, leaders[0], positive)
    models = leaders + [name for name in fitted if name == BASELINE and name not in leaders]
    labels = matrix["labels"] if positive is None else [positive]
    plots = [
        diagnostics.precision_recall_plot(path, models, labels),
        diagnostics.reliability_plot(path, leaders, labels),
    ]
    plots += [diagnostics.threshold_plot(path, leaders[0], label) for label in labels[:_LEADERS]]
    return {"confusion": matrix, "plots": list(filter(None, plots))}


def _importance(summary: CvSummary, shown: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For the leading models: their most important columns, and an axis for those."""
    found = {}
    for name in [name for name in shown if "importance" in summary["models"][name]][:_LEADERS]:
        columns = dict(islice(summary["models"][name]["importance"].items(), _COLUMNS))
        ends = np.array([0, *(value for figures in columns.values() for value in figures.values())], float)
        found[name] = {"columns": columns, "axis": Axis.around(summary["metric"], ends)}
    return found


def _worst_groups(summary: CvSummary) -> dict[str, Any]:
    """The groups in which the best model leads its baseline least. Those without a figure come first."""
    if "groups" not in summary:
        return {}
    model = summary["best"] or next(iter(summary["models"]))
    leads = leads_over(summary, model)
    worst = sorted(summary["groups"], key=lambda group: leads.get(group, -np.inf))[:_GROUPS]
    return {"model": model, "leads": {group: leads.get(group) for group in worst}}


def _pooling(summary: CvSummary, ranked: Sequence[str]) -> list[dict[str, Any]]:
    """Each model beside its pooled twin."""
    winners = {frozenset([test["a"], test["b"]]): winner(test) for test in summary["comparisons"]}
    found = []
    for name in [name for name in ranked if POOLED + name in summary["models"]][:_MODELS]:
        own, pooled = (summary["models"][each]["metrics"][summary["metric"]]["mean"] for each in (name, POOLED + name))
        leads = leads_over(summary, POOLED + name, name).values()
        counts = {"ahead": sum(lead > 0 for lead in leads), "groups": len(leads)}
        better = winners.get(frozenset([name, POOLED + name]))
        found.append({"name": name, "own": own, "pooled": pooled, "winner": better, **counts})
    return found


def _stages(stages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Seconds by stage and device, added up over workers, longest first."""
    totals: dict[tuple[str, ...], dict[str, Any]] = {}
    for stage in stages:
        key = tuple(stage[name] for name in ("stage", "tag", "device", "library"))
        total = totals.setdefault(key, stage | {"seconds": 0.0, "workers": set()})
        total["seconds"] += stage["seconds"]
        total["workers"].add(stage["worker"])
    return sorted(totals.values(), key=lambda total: -total["seconds"])
