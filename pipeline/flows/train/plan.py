"""The work of training: for each group, a fit without some rows to score it on, and a fit on all rows to keep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipeline.base.messages import Warn
from pipeline.execution.ensemble import Fits, Results
from pipeline.execution.experiment import Experiment
from pipeline.execution.work import Work
from pipeline.registry.held_rows import HeldOutRows, held_out_rows
from pipeline.registry.histories import Historian
from pipeline.registry.hold_out import Group, HoldOuts, beside_baseline, final_fit
from pipeline.store.group_records import PackedModel, encode_history

_FINAL, _HELD = "final", "held"


class Trained(NamedTuple):
    model: PackedModel | None
    error: str  # of the final fit
    held: HeldOutRows | None
    history: bytes
    shares: Mapping[str, float] = {}  # of a blend's learners


@dataclass(frozen=True, eq=False)
class Training(Work):
    """Without `hold_outs`, it has been tried already."""

    hold_outs: HoldOuts | None
    keeps: bool = True

    @property
    def needs_identity(self) -> bool:  # type: ignore[override]
        return bool(self.hold_outs)

    def plan(self, experiment: Experiment, items: Sequence[Group]) -> list[Fits]:
        splitter = self.hold_outs.splitter(experiment) if self.hold_outs else None
        planned: list[Fits] = []
        for group in items:
            final: Fits = {_FINAL: final_fit(experiment, group.by, group.members)} if self.keeps else {}
            held = splitter.hold_out(group.by) if splitter else None
            planned.append({**final, **beside_baseline(experiment, {_HELD: held}, group.members)})
        return planned

    def reduce(
        self, experiment: Experiment, items: Sequence[Group], results: Sequence[Results], warn: Warn
    ) -> list[Trained]:
        tried = self.hold_outs.scored(experiment, results, _HELD, warn) if self.hold_outs else [None] * len(items)
        historian = Historian(experiment, self.hold_outs) if self.hold_outs else None
        records = []
        for group, own, hold_out, rows in zip(items, results, tried, held_out_rows(experiment, tried), strict=True):
            final = own.get(_FINAL)
            if not final or not final.artifact:
                records.append(Trained(None, final.error if final else "", rows, b""))
                continue
            history = encode_history(historian.history(group.by, hold_out)) if historian else b""
            records.append(Trained(PackedModel.of(final.artifact), "", rows, history, final.shares))
        return records
