"""`cross_validate` and `train`."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np

from pipeline.api.calling import as_a_guest, session_for, with_cluster_defaults
from pipeline.api.inputs import make_study, with_inputs
from pipeline.api.models import chains_from, name_of, task_of
from pipeline.api.result import CrossValidation
from pipeline.data.frames import as_pandas
from pipeline.data.splits import Kind, Splits, given_splits, plan_splits
from pipeline.errors import InputError, RunError
from pipeline.flows import jobs
from pipeline.flows.cv import flow as cv_flow
from pipeline.flows.cv.ledger import Ledger
from pipeline.flows.train import flow as train_flow
from pipeline.flows.train.candidate import Candidate
from pipeline.models.chain import configure
from pipeline.spec.settings import Cv, Splitting, Train, flag
from pipeline.spec.sources import validate
from pipeline.stages.records import Study
from pipeline.stages.work import take
from pipeline.store.model_store import Store
from pipeline.store.run_folder import open_run

if TYPE_CHECKING:
    from pipeline.results import FitResult

Metric = Callable[[Any, Any], float]

_KINDS: dict[str, Kind] = {"TimeSeriesSplit": "time"}
_KINDS |= dict.fromkeys(("KFold", "StratifiedKFold", "RepeatedKFold", "RepeatedStratifiedKFold"), "kfold")
_KINDS |= dict.fromkeys(("ShuffleSplit", "StratifiedShuffleSplit"), "random")


def cross_validate(
    model: Any,
    X: Any,
    y: Any = None,
    *,
    cv: Any = None,
    groups: Any = None,
    metric: str | Metric | Mapping[str, Metric] | None = None,
    client: Any = None,
    **settings: Any,
) -> CrossValidation:
    """Fit `model` on every split of X and y, and score it beside a constant baseline.

    model: a built-in's name, "file.py:function", a function that builds a compiled Keras model or an estimator, or an
        estimator. A tuple is a chain; a list or a dict is several models, compared on identical splits.
    X: an array of any rank, a data frame or a table's path.
    y: the target's values, or its column's name.
    cv: a scikit-learn splitter, a number of folds, or (train, test) pairs. By default, 100 random splits.
    groups: values, or their column's name. Rows with the same value stay on one side of each split.
    metric: the headline metric's name, a function of (y_true, y_pred), or several functions by name.
    client: a Dask client, or the result of `start_cluster`.
    settings: any other flag of the `cv` command, such as `epochs=50`. With `out=`, a run folder is written.
    """
    settings, client = with_cluster_defaults(settings, client)
    custom = _custom_metrics(metric)
    X, y, groups = map(as_pandas, (X, y, groups))
    with as_a_guest():
        implied = {"task": task_of(model), "metric": None if custom else metric}
        given = validate(Cv, implied | with_inputs(settings, X, y, groups))
        groups = None if given.group else groups
        if cv is not None and (other := given.given(*Splitting.model_fields, "time")):
            raise InputError(f"cv= fixes the splits, so {flag(other[0])} would do nothing. Remove one.")
        chains = configure(chains_from(model), given.set, given.grid)
    with as_a_guest(), session_for(given, client) as session, ExitStack() as stack:
        session.start_for(chains, jobs.most_workers(given, chains) if cv is None else None)
        study, rows = make_study(chains, X, y, groups, given, session.warn, shuffled=cv is None and not given.time)
        splits = plan_splits(study.dataset, given, session.warn) if cv is None else _splits(cv, study, rows, groups)
        opening = given.out and open_run(given.out, study.dataset, fresh=given.fresh, warn=session.warn)
        results: list[FitResult] = []
        ledger = Ledger(stack.enter_context(opening) if opening else None, results)
        summary, scores = cv_flow.cross_validate(session, study, splits, ledger, custom)
        models = {chain.name: summary["models"][chain.name] for chain in chains}
        if all(each["failed"] == each["fits"] for each in models.values()):
            raise RunError(f"Every fit failed. {next(iter(models.values()))['errors'][0]['message']}")
        return CrossValidation(summary, scores, results, study.dataset, list(models))


def train(
    model: Any, X: Any, y: Any = None, *, store: str | os.PathLike[str], client: Any = None, **settings: Any
) -> dict[str, Any]:
    """Fit `model` on all rows, or one for each value of `by=`, into a new current version of `store`.

    The arguments are those of `cross_validate`. Returns the summary that the `train` command prints.
    """
    settings, client = with_cluster_defaults(settings, client)
    X, y = map(as_pandas, (X, y))
    with as_a_guest():
        given = validate(Train, {"task": task_of(model), "store": store} | with_inputs(settings, X, y))
        chains = configure(chains_from(model, for_store=True), given.set, {})
        if len(chains) > 1:
            raise InputError("A store serves one model. Compare several with cross_validate, and train the best.")
    with as_a_guest(), Store.writing(given.store) as opened, session_for(given, client) as session:
        session.start_for(chains, None if given.by else 2)
        study, rows = make_study(chains, X, y, None, given, session.warn, shuffled=not given.time)
        return train_flow.train(Candidate(session, study, rows), opened)


def _custom_metrics(metric: Any) -> dict[str, Metric]:
    custom = dict(metric) if isinstance(metric, Mapping) else {name_of(metric): metric} if callable(metric) else {}
    for name, function in custom.items():
        # Given labels in place of probabilities, these would return a wrong number without complaint.
        if inspect.isfunction(function := getattr(function, "func", function)) and (
            {"y_score", "y_prob", "y_proba"} & set(inspect.signature(function).parameters)
        ):
            raise InputError(
                f"The metric {name!r} needs probabilities, and a metric of your own is given labels. The scores have "
                "roc_auc, average_precision and log_loss; compute others from the proba_ columns of .predictions."
            )
    return custom


def _splits(cv: Any, study: Study, rows: Any, groups: Any) -> Splits:
    """Ask the splitter as scikit-learn would, about the rows that have a target."""
    from sklearn import model_selection
    from sklearn.model_selection import GroupKFold, PredefinedSplit, check_cv

    dataset = study.dataset
    y = dataset.y[:, 0] if dataset.y.ndim == 2 and dataset.y.shape[1] == 1 else dataset.y
    try:
        if not hasattr(cv, "split") and not isinstance(cv, int | np.integer):
            return given_splits(dataset, cv)
        grouped = dataset.groups is not None
        # scikit-learn would ignore the groups here, and flatter the score.
        splitter = GroupKFold(cv) if grouped and not hasattr(cv, "split") else cv
        splitter = check_cv(splitter, y, classifier=bool(dataset.schema.classes))
        # Only scikit-learn's own classes are known to split as their names say. All are checked for leaked groups.
        kinds = {getattr(model_selection, name): kind for name, kind in _KINDS.items()}
        kind: Kind = "grouped" if grouped else kinds.get(type(splitter), "custom")
        if len(dataset) < rows.shape[0] and isinstance(splitter, PredefinedSplit):
            return given_splits(dataset, splitter.split())
        labels = dataset.groups if groups is None else np.asarray(groups)[dataset.rows]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")  # the check says if that matters
            pairs = splitter.split(take(rows, dataset.rows), y, labels)
            return given_splits(dataset, ((dataset.rows[train], dataset.rows[test]) for train, test in pairs), kind)
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"cv={cv!r} cannot split these rows: {error}") from error
