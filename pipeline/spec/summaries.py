"""The shapes of the JSON that is printed and stored."""

import json
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict

SUMMARY_FORMAT = 1  # of what the commands print with --json
Status = Literal["promoted", "added", "kept", "unchanged", "rolled back", "pruned"]
Test = Literal["table", "recipe", "new rows", "same split", "recorded lead", "loading", "fit", "none"]


def jsonable(value: Any) -> Any:
    """`value` as strict JSON holds it: what JSON lacks becomes text."""
    if isinstance(value, Mapping):
        return {_json_key(key): jsonable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    kind = getattr(getattr(value, "dtype", None), "kind", None)
    is_numpy_number = kind in ("b", "i", "u", "f") and getattr(value, "shape", None) == ()
    return json.loads(json.dumps(value.item() if is_numpy_number else value, default=str), parse_constant=str)


def _json_key(key: Any) -> str:
    plain = jsonable(key)
    return plain if isinstance(plain, str) else json.dumps(plain)


class Figures(TypedDict):
    mean: float | None
    std: float | None
    low: float | None
    high: float | None


class Searched(TypedDict):
    """What one search chose."""

    split: int
    score: float | None  # the best trial's on the inner folds, which is optimistic
    members: list[dict[str, Any]]  # their parameters, the best first. Empty if every trial failed


class ModelSummary(TypedDict):
    engine: str | None
    engines: dict[str, int]
    fits: int  # the reused and the failed ones included
    reused: int
    failed: int
    metrics: dict[str, Figures]
    errors: list[dict[str, Any]]  # `message` and `count`, the commonest first
    parameters: NotRequired[dict[str, Any]]  # by STAGE.PARAM, without those that a search chooses
    generalisation_gap: NotRequired[float]
    blend: NotRequired[dict[str, float]]  # of `auto`: the mean share of each learner
    searches: NotRequired[list[Searched]]
    importance: NotRequired[dict[str, dict[str, float | None]]]  # by column: `mean`, `low` and `high`


class Scores(TypedDict):
    """What the scoreboard makes of a run's fits."""

    task: str
    rows: int
    splits: int
    split_by: dict[str, Any]  # beside a year, `finer` lists the columns of its month and day
    interval: str  # corrected-t, or corrected-t-unvalidated
    metric: str
    higher_is_better: bool
    weighted: bool
    best: str | None
    models: dict[str, ModelSummary]
    comparisons: list[dict[str, Any]]
    warnings: list[str]
    pooled: NotRequired[dict[str, Any]]  # of tiny test sets: the pooled `metrics`, and a classifier's by `chance`
    positive: NotRequired[str]
    latest_value: NotRequired[float | None]  # in time order: the headline of repeating the latest target
    groups: NotRequired[dict[str, dict[str, dict[str, float | None]]]]  # by group, model and metric
    verdict: str


class Timings(TypedDict):
    stages: list[dict[str, Any]]
    gpus: list[dict[str, Any]]


class Closing(TypedDict):
    warnings: list[str]
    notices: list[str]
    seconds: float


class Setup(TypedDict):
    """What it would take to run it again."""

    settings: dict[str, Any]
    libraries: dict[str, str]


class CvSummary(Scores, Setup, Timings, Closing):
    format: int
    run: str | None
    data: str | None
    interval_level: NotRequired[float]  # of the prediction intervals
    segments: NotRequired[dict[str, list[dict[str, Any]]]]  # by column: the best model's worst slices
    columns: dict[str, str]
    skipped_groups: dict[str, str]


class HeldOut(TypedDict, total=False):
    """How a stored model did on rows that it had not trained on. Empty if it had too few."""

    metric: str
    rows: int
    score: float | None
    baseline: float | None
    lead: dict[str, Any] | None  # a SkillScore
    ahead: bool


class Usual(TypedDict):
    """The same under the loss by which tables are watched, whatever the headline is."""

    loss: float
    lead: dict[str, Any] | None


class Live(TypedDict):
    """The headline of the serving model and of its baseline on a night's new rows, before anything was trained."""

    rows: int
    score: float | None
    baseline: float | None


NOT_LIVE: Live = {"rows": 0, "score": None, "baseline": None}


class Decision(TypedDict):
    """What became of a candidate: for one group or, with `groups`, for all."""

    status: Status
    reason: str
    test: NotRequired[Test]  # that decided
    alarm: NotRequired[str | None]  # why someone should look
    live: NotRequired[Live]
    held_out: NotRequired[HeldOut]
    current_score: NotRequired[float | None]
    p_worse: NotRequired[float | None]
    groups: NotRequired[dict[str | None, "Decision"]]


class TrainSummary(Decision, Setup, Timings, Closing):
    format: int
    store: str
    task: str
    rows: int
    version: int | None
    split_by: dict[str, Any]
    metric: str
    models: dict[str, ModelSummary]
    columns: dict[str, str]
    skipped_groups: dict[str, str]
    failed_groups: dict[str, str]
    dry_run: NotRequired[bool]


class StoredSearch(Searched):
    key: str  # a digest of the space, the code and the settings
    version: int  # that ran it
    points: list[dict[str, Any]]  # of the members


class Provenance(TypedDict):
    """How a version's models were made."""

    model: str
    fingerprint: str | None  # a digest of the data, the settings and the code together
    data: dict[str, Any]  # the table's name, rows and fingerprint
    settings: dict[str, Any]
    parameters: NotRequired[dict[str, Any]]  # since format 2
    backend: str
    split_by: NotRequired[dict[str, Any]]  # since format 3
    given: NotRequired[dict[str, Any]]  # the settings that the user gave, or None for an object or a secret
    columns: NotRequired[list[str]]  # that the table had, and that `retrain` reads
    nights: NotRequired[list[float]]  # the serving model's typical loss on the latest ones, over its usual loss
    metric: str
    scores: dict[str, dict[str, float | None]]
    previous: NotRequired[int | None]  # the version that it replaced
    search: NotRequired[StoredSearch]
    trained: NotRequired[int]  # groups, by this version itself. `scores` are theirs
    warnings: NotRequired[list[str]]  # about its table and settings
    warning_keys: NotRequired[list[str]]  # by which a later run knows each of those


class PackEntry(TypedDict):
    number: int  # of the version that wrote it
    files: dict[str, str]


class Manifest(Provenance):
    format: int
    version: int
    created: str
    groups: int
    needs_code: bool  # loading runs stored code
    libraries: dict[str, str]
    kinds: list[str]  # of its stages
    files: dict[str, str]  # the SHA-256 of each, by path
    packs: NotRequired[list[PackEntry]]  # the newest first; since format 2
