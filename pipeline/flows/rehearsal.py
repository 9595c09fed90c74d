"""For `doctor`: one model on a made-up table, as far as the checks that a run makes before its first fit."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from pipeline.data.dataset import SHUFFLED
from pipeline.errors import InputError
from pipeline.execution.device_checks import DeviceCheck
from pipeline.execution.loading.held import read_held
from pipeline.execution.planner import Planner
from pipeline.execution.runner import Runner
from pipeline.execution.session import Session
from pipeline.models.chain import configure, parse_chain
from pipeline.registry.hold_out import final_fit
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Doctor, Placement, Train
from pipeline.stages.base import StagePlan

_ROWS = 600


class Rehearsal:
    """It is inspected at once, on the first of several tables that suits it."""

    def __init__(self, model: str, settings: Doctor, session: Session) -> None:
        self.model = model
        self._chain = configure([parse_chain(model, Path())], {}, {})[0]
        self._planner: Planner | None = None
        self._problem = ""
        placement = settings.model_dump(include=set(Placement.model_fields))
        placement["gpus"] = "all" if settings.gpus == "auto" else settings.gpus  # however small the work
        own = Train.model_validate(placement | {"store": "nowhere", "target": "y"})
        for arguments in _made_up_tables():
            try:
                experiment, table = read_held(own, [self._chain], arguments, session, SHUFFLED)
                self._planner = Runner(session, experiment, table, final_fit(experiment, None), 1).planner
                break
            except InputError as error:
                self._problem = self._problem or str(error)

    @property
    def stages(self) -> Sequence[StagePlan]:
        """Empty if no table suited it."""
        return self._planner.plans[0].stages if self._planner else ()

    def checks(self) -> list[DeviceCheck]:
        """Use once the GPU's workers have started."""
        if not self._planner:
            reason = f"a run makes its checks on your own table. {self._problem}"
            return [DeviceCheck(self._chain.name, "", "it can be built for made-up rows", False, reason, 0.0)]
        try:
            self._planner.complete()
        except InputError as error:
            return [*self._planner.checks.done, DeviceCheck(self._chain.name, "", "it can run", False, str(error), 0.0)]
        return self._planner.checks.done


def _made_up_tables() -> Iterator[Arguments]:
    """With what libraries differ over: a category's collinear columns, and weights that matter and are far from 1."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(_ROWS, 6))).add_prefix("x")
    frame["kind"] = random.choice(list("abcd"), _ROWS)
    y = frame["x0"] + np.tanh(2 * frame["x1"]) + (frame["kind"] == "a") + random.normal(0, 0.5, _ROWS)
    for weights in (np.where(y > frame["x0"], 200.0, 1.0), None):
        for target in (y, np.where(y > 0, "high", "low")):
            yield Arguments(frame.assign(y=target), weights=weights)
