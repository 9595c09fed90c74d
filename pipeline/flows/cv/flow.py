"""Cross-validation: read, split, fit every model on every split, score, report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from pipeline.data.columns import build_dataset
from pipeline.data.reading import read_table
from pipeline.data.splits import Splits, plan_splits, skipped_groups
from pipeline.errors import InputError, RunError
from pipeline.flows.cv import demonstration
from pipeline.flows.cv.ledger import Ledger
from pipeline.flows.fitting import Fitter
from pipeline.flows.session import Session
from pipeline.limits import MAX_FITS
from pipeline.models.chain import Chain, with_baseline
from pipeline.report.page import write_report
from pipeline.scoring.metrics import headline_metric
from pipeline.scoring.summary import Metric, Scoreboard
from pipeline.seeds import derive_seed
from pipeline.spec.settings import Cv
from pipeline.stages.records import Fit, Study
from pipeline.store.run_folder import FORMAT, RunFolder, open_run


def run(settings: Cv, chains: Sequence[Chain], session: Session) -> dict[str, Any]:
    frame = read_table(settings, session.warn) if settings.data else demonstration.load()
    dataset = build_dataset(frame, settings, session.warn, shuffled=not (settings.time or settings.splits_file))
    del frame  # as text, it is many times the size of the dataset
    splits = plan_splits(dataset, settings, session.warn)
    study = Study(dataset, with_baseline(chains), settings)
    with open_run(settings.out, dataset, fresh=settings.fresh, warn=session.warn) as folder:
        try:
            return cross_validate(session, study, splits, Ledger(folder))[0]
        except (KeyboardInterrupt, RunError):
            if saved := len(folder.saved_keys()):
                session.notify(f"{saved:,} fits are saved. To resume, run this again with --out {folder.path}")
            raise


def cross_validate(
    session: Session, study: Study, splits: Splits, ledger: Ledger, metrics: Mapping[str, Metric] = {}
) -> tuple[dict[str, Any], pd.DataFrame]:
    """The summary and the scores, which also go to the ledger's run folder if it has one."""
    dataset, each = study.dataset, splits.count * len(splits.groups)
    if each * len(study.chains) > MAX_FITS:
        raise InputError(
            f"That is {each * len(study.chains):,} fits, over the limit of {MAX_FITS:,}. Use fewer splits."
        )
    if splits.skipped:
        session.warn(skipped_groups(splits.skipped))
    board = _scoreboard(study, splits, metrics, ledger)
    session.observer.columns(len(dataset), dataset.schema.task, dataset.roles)
    largest = max(splits.groups, key=lambda by: len(dataset.members[by]))
    fitter = Fitter(session, study, _fit(study, splits, largest, splits.indices[0]))
    ledger.run(fitter, lambda: _fits(study, splits), each, board)

    summary, scores = board.summarise(), board.scores()
    for warning in summary["warnings"]:
        session.warn(warning)
    summary = {
        "format": FORMAT,
        "run": ledger.folder and str(ledger.folder.path),
        "data": study.settings.data and study.settings.data.name,
        **summary,
        "columns": dataset.roles,
        "skipped_groups": splits.skipped,
        **fitter.observed(),
        **session.closing_words(),
    }
    if ledger.folder:
        _write(ledger.folder, summary, scores)
    return summary, scores


def _scoreboard(study: Study, splits: Splits, metrics: Mapping[str, Metric], ledger: Ledger) -> Scoreboard:
    families = {chain.family for chain in study.chains if chain.family}
    return Scoreboard(
        study.dataset,
        [chain.name for chain in study.chains],
        split_kind=splits.kind,
        metric=headline_metric(study.dataset, study.settings.metric),
        grids={family: [chain.name for chain in study.chains if chain.family == family] for family in families},
        custom=metrics,
        groups=len(splits.groups),
        reread=ledger.successes,
    )


def _fits(study: Study, splits: Splits) -> Iterator[Fit]:
    """Split by split, so that a split's groups finish together and can be pooled."""
    return (_fit(study, splits, by, index) for index in splits.indices for by in splits.groups)


def _fit(study: Study, splits: Splits, by: str | None, index: int) -> Fit:
    split = splits.get(by, index)
    return Fit(split.index, by, derive_seed(study.settings.seed, "fit", split.index, by), split.train, split.test)


def _write(folder: RunFolder, summary: dict[str, Any], scores: pd.DataFrame) -> None:
    folder.finish(summary, scores)
    write_report(folder.path, summary, scores)
