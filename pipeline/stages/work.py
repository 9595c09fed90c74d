"""One fit on its way through a chain."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pipeline.data.preprocessing import Statistics, preprocess
from pipeline.errors import describe
from pipeline.models.chain import Chain, Stage
from pipeline.models.estimators import ESTIMATORS
from pipeline.runtime import current_role, is_out_of_memory
from pipeline.stages.records import Fit, Outcome, Study
from pipeline.stages.targets import TargetScale


def take(x: Any, rows: np.ndarray | slice) -> Any:
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]


@dataclass(eq=False)
class Work:
    fit: Fit
    statistics: Statistics | None = None  # None for a chain that takes X as it is
    handed: tuple[Any, Any] | None = None  # training and test rows, as the previous stage left them
    outcome: Outcome = field(default_factory=Outcome)

    def inputs(self, study: Study) -> tuple[Any, Any]:
        """Training and test rows for the next stage. The first stage's are made here, so that they never travel."""
        if self.handed:
            return self.handed
        if self.statistics is None:
            return take(study.raw, self.fit.train), take(study.raw, self.fit.test)
        table = study.dataset.features, study.dataset.schema, self.statistics
        return preprocess(*table, self.fit.train), preprocess(*table, self.fit.test)

    def targets(self, study: Study, chain: Chain, stage: Stage) -> tuple[np.ndarray, TargetScale | None]:
        """The training rows' target as `stage` is to see it, and for regression the way back."""
        y, settings = study.dataset.y[self.fit.train], study.settings
        if study.dataset.schema.task == "classification":
            return y, None
        asked = not chain.is_baseline
        scale = TargetScale.learn(
            y, log=asked and settings.log_target, standardise=(asked and settings.scale_target) or scales_target(stage)
        )
        return scale.apply(y), scale

    def keep_scale(self, scale: TargetScale | None) -> None:
        if scale and self.outcome.kept:
            self.outcome.kept.arrays |= {
                "target/log": np.array(scale.log),
                "target/mean": scale.mean,
                "target/scale": scale.scale,
            }

    def fail(self, stage: str, error: BaseException, *, on_gpu: bool = False) -> None:
        self.handed = None
        self.outcome = Outcome(error=f"{stage}: {describe(error)}")
        if on_gpu and is_out_of_memory(error):
            self.outcome = Outcome(error=current_role().out_of_memory(stage), out_of_gpu_memory=True)


def scales_target(stage: Stage) -> bool:
    """Whether this is a built-in that standardises its target without being asked."""
    return stage.source == "builtin" and (stage.name not in ESTIMATORS or ESTIMATORS[stage.name].scales_target)
