"""Batch prediction: read a piece, predict it on a worker, write it in its turn."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.cluster.launch import Workers
from pipeline.cluster.work import Job, Lost, Step
from pipeline.data.reading import read_pieces
from pipeline.errors import RunError
from pipeline.flows.predict.output import check_output, open_output
from pipeline.flows.session import SUMMARY_FORMAT, Session
from pipeline.runtime import Tag
from pipeline.spec.settings import Predict
from pipeline.stages.serving import Answer, Server
from pipeline.store.model_version import Version

_PIECE_ROWS = 50_000
_PIECE_CELLS = 4_000_000
_ATTEMPTS = 3


def run(settings: Predict, version: Version, session: Session) -> dict[str, Any]:
    check_output(settings)
    version.require_trust(settings.trust_code)
    spelling: dict[str, Any] = {"decimal": settings.decimal, "date_format": settings.date_format}
    server = Server(version, settings.backend, trust_code=settings.trust_code, missing=settings.missing, **spelling)
    width = max(recipe.schema.width for recipe in version.recipes.values()) + len(server.classes)
    piece_rows = max(1, min(_PIECE_ROWS, _PIECE_CELLS // max(width, 1)))
    pieces = read_pieces(settings, session.warn, piece_rows, version.precedent)
    rows = blank = 0
    with open_output(settings.out, session.warn) as write:
        for piece, answer in predict_in_order(session.start(), server, pieces, settings.unknown == "blank"):
            for warning in answer.warnings:
                session.warn(warning)
            write(piece, server.columns(answer))
            rows, blank = rows + len(piece), blank + int((~answer.known).sum())
            session.observer.progress("rows", rows, None)
    if blank:
        session.warn(f"{blank:,} of {rows:,} rows are left blank, because their group has no model.")
    done = {"format": SUMMARY_FORMAT, "out": str(settings.out), "version": version.number, "rows": rows, "blank": blank}
    return done | session.closing_words()


def predict_in_order(
    workers: Workers, server: Server, pieces: Iterator[pa.Table], blank_unknown: bool = False
) -> Iterator[tuple[pa.Table, Answer]]:
    """Only a few pieces are held at once: none is read while too many wait for an earlier one."""
    held = {0: next(pieces)}  # a table that cannot be read is reported before waiting for workers
    tag: Tag = "TRAIN" if "keras" in server.version.manifest["libraries"] else "ESTIMATE"
    device = workers.place([tag])[tag] if tag == "TRAIN" else "CPU"
    shared, window = workers.share(server), 2 * workers.count(tag, device) + 1
    answers: dict[int, Answer] = {}

    def job(first_row: int, attempt: int) -> Job:
        step = Step("predict", tag, device, Server.predict, (shared, held[first_row], first_row, blank_unknown))
        return Job([step], (first_row, attempt))

    waiting, read = [job(0, 1)], held[0].shape[0]

    def next_job() -> Job | None:
        nonlocal read
        if waiting:
            return waiting.pop()
        if len(held) >= window or (piece := next(pieces, None)) is None:
            return None
        held[read] = piece
        read += len(piece)
        return job(read - len(piece), 1)

    for ended, result in workers.run(next_job):
        first_row, attempt = ended.label
        if not isinstance(result, Lost):
            answers[first_row] = result
        elif attempt < _ATTEMPTS:
            waiting.append(job(first_row, attempt + 1))
        else:
            raise RunError(f"Predicting the rows from {first_row + 1} on keeps ending its worker: {result.detail}.")
        while held and (earliest := next(iter(held))) in answers:
            yield held.pop(earliest), answers.pop(earliest)
