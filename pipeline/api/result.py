"""What `cross_validate` returns."""

import textwrap
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import pandas as pd

from pipeline.data.dataset import Dataset
from pipeline.results import FitResult
from pipeline.store.run_tables import predictions_frame


class CrossValidation:
    """`summary` is what `--json` prints. `scores` and `predictions` are data frames, with a run folder's columns.

    They hold only the models that were asked for, so that `scores["mse"].mean()` is never diluted by the baseline.
    """

    def __init__(
        self,
        summary: dict[str, Any],
        scores: pd.DataFrame,
        results: Sequence[FitResult],
        dataset: Dataset,
        models: Sequence[str],
    ) -> None:
        self.summary = summary
        self.scores = scores[scores["model"].isin(models)].reset_index(drop=True)
        self._results = [result for result in results if result.model in models]
        self._dataset, self._models = dataset, models

    @cached_property
    def predictions(self) -> pd.DataFrame:
        frame = predictions_frame(self._dataset, self._results, self._models)
        if self._dataset.labels is not None:
            labels = dict(zip(self._dataset.schema.classes, self._dataset.labels.tolist(), strict=True))
            frame = frame.assign(**{name: frame[name].astype(object).map(labels) for name in ("actual", "predicted")})
        return frame

    def __repr__(self) -> str:
        summary, metric = self.summary, self.summary["metric"]
        rows = {
            name: {**model["metrics"][metric], "fits": model["fits"], "failed": model["failed"]}
            | {"engine": model["engine"] or ""}
            for name, model in summary["models"].items()
        }
        table = pd.DataFrame.from_dict(rows, orient="index").rename(columns={"mean": metric})
        words = [textwrap.fill(text, 100) for text in (summary["verdict"], *summary["notices"])]
        return "\n".join([table.to_string(float_format="{:.4g}".format), "", *words])
