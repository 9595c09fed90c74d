"""What the console, a printed result and the report say of intervals' coverage and width."""

from collections.abc import Iterator, Mapping

from pipeline.base.messages import Caution, figure
from pipeline.scoring.metrics import BASELINE
from pipeline.spec.summaries import ModelSummary

_SHORTFALL = 0.1
HEADER = ("intervals of", "rows", "coverage", "width")
ROWS = {"": "all", "_easiest": "easiest fifth", "_hardest": "hardest fifth"}
OF_INTERVALS = [name + suffix for suffix in ROWS for name in HEADER[2:]]  # the metrics that it shows


def shortfalls(models: Mapping[str, ModelSummary], level: float) -> Iterator[Caution]:
    for name, model in models.items():
        covered = model["metrics"]["coverage"]
        if name != BASELINE and covered["mean"] is not None and covered["mean"] < level - _SHORTFALL:
            text = (
                f"The intervals of {name} held only {covered['mean']:.0%} of the test rows. Those differ from the "
                "training rows, or lie too far ahead of them."
            )
            yield Caution("low-coverage", text, name)


def rows_of(models: Mapping[str, ModelSummary]) -> list[list[str]]:
    """Empty without intervals."""
    rows = []
    for name, model in models.items():
        for suffix, label in ROWS.items() if "coverage" in model["metrics"] else ():
            covered, width = (model["metrics"][metric + suffix]["mean"] for metric in HEADER[2:])
            cells = ["-", "-"] if covered is None or width is None else [f"{covered:.1%}", figure(width)]
            rows.append(["" if suffix else name, label, *cells])
    return rows
