"""What the console, a printed result and the report say of intervals' coverage and width."""

from collections.abc import Mapping

from pipeline.base.messages import figure
from pipeline.spec.summaries import ModelSummary

HEADER = ("intervals of", "rows", "coverage", "width")
ROWS = {"": "all", "_easiest": "easiest fifth", "_hardest": "hardest fifth"}
OF_INTERVALS = [name + suffix for suffix in ROWS for name in HEADER[2:]]  # the metrics that it shows


def rows_of(models: Mapping[str, ModelSummary]) -> list[list[str]]:
    """Empty without intervals."""
    rows = []
    for name, model in models.items():
        for suffix, label in ROWS.items() if "coverage" in model["metrics"] else ():
            covered, width = (model["metrics"][metric + suffix]["mean"] for metric in HEADER[2:])
            cells = ["-", "-"] if covered is None or width is None else [f"{covered:.1%}", figure(width)]
            rows.append(["" if suffix else name, label, *cells])
    return rows
