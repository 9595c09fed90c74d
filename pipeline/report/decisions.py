"""What `train` or `retrain` did, in a few lines: for the console, and for a result that is printed in Python."""

from collections.abc import Mapping
from typing import Any

from pipeline.base.messages import counted, figure


def live_line(summary: Mapping[str, Any]) -> str:
    """Empty if there were no new rows, or the headline is undefined on them."""
    if not (live := summary.get("live")) or live["score"] is None:
        return ""
    scores = f"{summary['metric']} {figure(live['score'])}" + _beside(live["baseline"])
    return f"On {counted(live['rows'], 'new row')}, the model that was serving had {scores}."


def held_out_line(summary: Mapping[str, Any]) -> str:
    metric = summary["metric"]
    scores = {name: each["metrics"].get(metric, {}).get("mean") for name, each in summary["models"].items()}
    name, score = next(iter(scores.items()))
    if score is None:
        return ""
    return f"On held-out rows, {name} has {metric} {figure(score)}{_beside(scores.get('baseline'))}."


def decision_lines(summary: Mapping[str, Any]) -> list[str]:
    is_dry = summary.get("dry_run", False)
    serves = "Nothing was written." if is_dry else f"{summary['store']} serves version {summary['version']}."
    decided = f"{'would be ' if is_dry else ''}{summary['status']}: {summary['reason']}."
    return [decided, f"{serves} Done in {summary['seconds']:.1f} s."]


def _beside(baseline: float | None) -> str:
    return "" if baseline is None else f", and the baseline {figure(baseline)}"
