"""Each command's summary as a person reads it, on standard output."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pipeline.base.messages import counted, figure, interval
from pipeline.cli.progress import describe_worker
from pipeline.report import coverage
from pipeline.report.decisions import decision_lines, live_line
from pipeline.scoring.choices import blend_lines, choices
from pipeline.spec.summaries import CvSummary, TrainSummary

_ERRORS = 3
_SLICES = 5  # of each column
_COLUMNS = 5  # of each model, whose importance is shown


def _figure(value: float | None) -> str:
    return "-" if value is None else figure(value)  # in ASCII, for any console


def _table(out: Console, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, safe_box=True, pad_edge=False)
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else Text(str(cell)) for cell in row))
    out.print(table)


def _failures(out: Console, summary: CvSummary | TrainSummary) -> None:
    for name, model in summary["models"].items():
        for error in model.get("errors", ())[:_ERRORS]:
            out.print(f"{name}: {error['count']:,} of {model['fits']:,} fits failed. {error['message']}", style="red")


def _choices(out: Console, summary: CvSummary | TrainSummary) -> None:
    rows = [
        [name, parameter, " ".join(filter(None, choice))]
        for name, model in summary["models"].items()
        for parameter, choice in choices(model.get("searches", ())).items()
    ]
    if rows:
        _table(out, ["model", "parameter", "the search chose"], rows)
    for line in blend_lines(summary["models"]):
        out.print(line)


def _intervals(out: Console, summary: CvSummary | TrainSummary) -> None:
    if rows := coverage.rows_of(summary["models"]):
        _table(out, coverage.HEADER, rows)


def _importance(out: Console, summary: CvSummary) -> None:
    rows = [
        [name, column, _figure(figures["mean"]), interval(figures) or "-"]
        for name, model in summary["models"].items()
        for column, figures in list(model.get("importance", {}).items())[:_COLUMNS]
    ]
    if rows:
        _table(out, ["model", "column shuffled", f"{summary['metric']} worse by", "95% interval"], rows)


def _segments(out: Console, summary: CvSummary) -> None:
    rows = [
        [column, each["value"], f"{each['rows']:,}", _figure(each["score"]), _figure(each["baseline"])]
        for column, slices in summary.get("segments", {}).items()
        for each in slices[:_SLICES]
    ]
    if rows:
        _table(out, ["column", "worst slices", "rows", f"{summary['metric']} of {summary['best']}", "baseline"], rows)


def show_cv(out: Console, summary: CvSummary) -> None:
    rows = []
    brief = len(summary["models"]) > 3
    for name, model in summary["models"].items():
        label = name + (f"\nengine: {model['engine']}" if model["engine"] else "")
        shown = [summary["metric"]] if brief else [key for key in model["metrics"] if key not in coverage.OF_INTERVALS]
        metrics = {key: model["metrics"][key] for key in shown}
        cells = [
            [key, _figure(each["mean"]), interval(each) or "-", _figure(each["std"])] for key, each in metrics.items()
        ]
        styles = ["bold" if key == summary["metric"] else "" for key in metrics]
        columns = zip(*cells, strict=True)
        rows.append([label, *(Text("\n").join(map(Text, column, styles)) for column in columns)])
    _table(out, ["model", "metric", "mean", "95% interval", "std"], rows)
    _intervals(out, summary)
    _choices(out, summary)
    _importance(out, summary)
    _segments(out, summary)
    _failures(out, summary)
    if "positive" in summary:
        out.print(f"Precision and recall are about {summary['positive']!r}; --positive chooses the class.")
    out.print(summary["verdict"])
    where = f" Scores, predictions and report.html are in {summary['run']}" if summary["run"] else ""
    out.print(f"Done in {summary['seconds']:.1f} s.{where}")


def show_training(out: Console, summary: TrainSummary) -> None:
    scored = {name: model["metrics"] for name, model in summary["models"].items() if model["metrics"]}
    if scored:
        names = [key for key in next(iter(scored.values())) if key not in coverage.OF_INTERVALS]
        rows = [[key, *(_figure(each[key]["mean"]) for each in scored.values())] for key in names]
        whose = "refused, on held-out rows" if summary["status"] == "kept" else "on held-out rows"
        _table(out, [whose, *scored], rows)
    _intervals(out, summary)
    _choices(out, summary)
    _failures(out, summary)
    if summary.get("current_score") is not None:
        out.print(f"The model that was serving has {summary['metric']} {_figure(summary['current_score'])} there.")
    for line in filter(None, [live_line(summary), *decision_lines(summary)]):
        out.print(line)


def show_prediction(out: Console, summary: Mapping[str, Any]) -> None:
    out.print(f"Wrote {summary['rows']:,} rows to {summary['out']} with version {summary['version']}.")


def show_versions(out: Console, summary: Mapping[str, Any]) -> None:
    def row(version: Mapping[str, Any]) -> list[Any]:
        label = f"{version['version']}{' (current)' * version['current']}"
        if "error" in version:
            return [label, version["error"], *[""] * 5]
        score = _figure(version["scores"][version["model"]].get(version["metric"]))
        sizes = [f"{version['data']['rows']:,}", f"{version['groups']:,}"]
        sizes.append(f"{version['trained']:,}" if "trained" in version else "-")
        return [label, version["created"], version["model"], *sizes, f"{version['metric']} {score}"]

    header = ["version", "created", "model", "rows", "models", "new models", "new models, on held-out rows"]
    _table(out, header, map(row, summary["versions"]))


def show_history(out: Console, summary: Mapping[str, Any]) -> None:
    def row(decision: Mapping[str, Any]) -> list[Any]:
        alarm, reason = decision.get("alarm"), decision["reason"]
        reason += f". Alarm: {alarm}" if alarm and alarm not in reason else ""
        status, live = decision["status"] + " (alarm)" * bool(alarm), decision.get("live") or {"rows": 0}
        scores = ["", "", ""]
        if live["rows"]:
            scores = [f"{live['rows']:,}", f"{decision['metric']} {_figure(live['score'])}", _figure(live["baseline"])]
        return [decision["time"], status, decision["version"], *scores, reason]

    header = ["time", "status", "serving", "new rows", "live", "baseline", "reason"]
    _table(out, header, map(row, summary["decisions"]))


def show_pruning(out: Console, summary: Mapping[str, Any]) -> None:
    removed, left = counted(len(summary["removed"]), "version"), len(summary["versions"])
    out.print(f"Removed {removed} and {summary['freed'] / 1e6:,.1f} MB. {summary['store']} keeps {left:,}.")
    for number in summary["in_use"]:
        out.print(f"Version {number} stays, because it is being read.")


def show_rollback(out: Console, summary: Mapping[str, Any]) -> None:
    out.print(f"{summary['store']} now serves version {summary['version']}.")


def show_export(out: Console, summary: Mapping[str, Any]) -> None:
    out.print(f"Exported version {summary['version']} to {summary['out']}. Its predict.py shows how to use the files.")


def show_doctor(out: Console, summary: Mapping[str, Any]) -> None:
    def verdict(each: Mapping[str, Any]) -> str:
        return ("usable" if each["usable"] else "not usable") + (f": {each['reason']}" if each["reason"] else "")

    versions = [f"{name} {version or '(not installed)'}" for name, version in summary["libraries"].items()]
    out.print(f"Python {summary['python']}; {', '.join(versions)}")
    if summary["native"]:
        out.print(f"The native engine runs its {summary['native']} build.")
    else:
        out.print(f"No native engine, so dense networks train more slowly: {summary['no_native']}.")
    if summary["gpus"]:
        sizes = ["free_memory", "total_memory"]
        gpus = [
            [g["index"], g["name"], *(f"{g[k] / 2**30:.1f} GiB" for k in sizes), verdict(g)] for g in summary["gpus"]
        ]
        _table(out, ["GPU", "name", "free", "total", "state"], gpus)
    else:
        out.print(f"No GPU: {summary['no_gpu']}.")
    workers = [
        [w["name"], w["pid"], w["cuda_visible_devices"] or "none", describe_worker(w | {"usable": True}), verdict(w)]
        for w in summary["workers"]
    ]
    _table(out, ["worker", "pid", "GPUs seen", "resources", "state"], workers)
    checks = [
        [
            each["model"],
            each["stage"],
            each["check"],
            f"{each['seconds']:.1f} s",
            "passed" if each["passed"] else f"failed: {each['reason']}",
        ]
        for each in summary["checks"]
    ]
    if checks:
        _table(out, ["model", "stage", "check on the GPU", "time", "result"], checks)
