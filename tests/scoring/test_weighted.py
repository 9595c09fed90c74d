"""Row weights and scorers, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics as sk
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from pipeline.errors import InputError
from pipeline.results import Prediction
from pipeline.scoring.metric_set import MetricSet
from pipeline.scoring.metrics import higher_is_better
from tests.libraries import is_older
from tests.scoring.samples import classification, dataset_of

SCORERS = {
    "mse": "neg_mean_squared_error",
    "rmse": "neg_root_mean_squared_error",
    "mae": "neg_mean_absolute_error",
    "r2": "r2",
    "mape": "neg_mean_absolute_percentage_error",
    "poisson_deviance": "neg_mean_poisson_deviance",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced_accuracy",
    "log_loss": "neg_log_loss",
    "brier": "neg_brier_score",
}
OF_TWO = {name: name for name in ("roc_auc", "precision", "recall", "f1", "average_precision")}
OF_THREE = {"roc_auc": "roc_auc_ovr", **{name: f"{name}_macro" for name in ("precision", "recall", "f1")}}
REGRESSION, CLASSES = list(SCORERS)[:6], list(SCORERS)[6:]


class Case:
    def __init__(self, classes, weighted=True):
        random = np.random.default_rng(1)
        if classes:
            dataset = classification([1 / classes] * classes, tuple("abc"[:classes]))
        else:
            x = random.normal(size=(400, 3))
            dataset = dataset_of(x, 1.0 + random.poisson(np.exp(x[:, 0])))
        self.weights = random.choice([0, 0.3, 1, 7.5], 400) if weighted else None
        self.dataset, self.rows = replace(dataset, weights=self.weights), np.arange(400)
        self.x, self.y = dataset.features.numbers.round(), dataset.y.ravel()  # rounded, for ties
        self.model = (LogisticRegression() if classes else PoissonRegressor()).fit(self.x, self.y)
        predicted = self.model.predict(self.x)
        self.prediction = (
            Prediction(predicted, self.model.predict_proba(self.x)) if classes else Prediction(predicted[:, None])
        )

    def ours(self, metrics):
        return metrics.score(self.rows, self.prediction)[metrics.headline]

    def theirs(self, scorer):
        return sk.get_scorer(scorer)(self.model, self.x, self.y, sample_weight=self.weights)


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("classes", "names"), [(0, REGRESSION), (2, [*CLASSES, *OF_TWO]), (3, [*CLASSES, *OF_THREE])])
def test_every_metric_equals_scikit_learns_and_its_row_losses_average_to_it(classes, names, weighted):
    case = Case(classes, weighted)
    for name in names:
        if name == "brier" and classes > 2 and is_older("scikit-learn", "1.7"):  # whose own takes two classes
            continue
        metrics, scorer = MetricSet(case.dataset, name), (SCORERS | (OF_TWO if classes == 2 else OF_THREE))[name]
        expected = case.theirs(scorer) * (1 if higher_is_better(name) else -1)
        assert case.ours(metrics) == pytest.approx(expected), name
        shortfall = 1 - expected if higher_is_better(name) else expected ** (2 if name == "rmse" else 1)
        assert metrics.losses(case.rows, case.prediction).mean() == pytest.approx(shortfall), name


@pytest.mark.parametrize(
    ("classes", "name"), [(0, "neg_median_absolute_error"), (2, "matthews_corrcoef"), (3, "roc_auc_ovr_weighted")]
)
def test_a_scorers_name_is_the_headline_with_scikit_learns_sign(classes, name):
    case = Case(classes)
    metrics = MetricSet(case.dataset, name)
    assert (metrics.headline, metrics.higher_is_better) == (name, True)
    assert case.ours(metrics) == pytest.approx(case.theirs(name))


def test_a_loss_stays_a_loss_and_a_plain_function_ranks_nothing():
    case = Case(0)
    pinball = sk.make_scorer(sk.mean_pinball_loss, greater_is_better=False, alpha=0.9)
    metrics = MetricSet(case.dataset, own={"plain": sk.mean_absolute_error, "pinball": pinball})
    assert (metrics.headline, metrics.higher_is_better, metrics.columns) == ("pinball", False, ["plain"])
    scores = metrics.score(case.rows, case.prediction)
    assert (scores["pinball"], scores["plain"]) == pytest.approx((-case.theirs(pinball), scores["mae"]))
    assert metrics.losses(case.rows, case.prediction).mean() == pytest.approx(scores["pinball"])


def test_a_scorer_gets_the_probabilities_of_the_class_that_it_names():
    case = Case(2)
    scorer = sk.make_scorer(sk.average_precision_score, response_method="predict_proba", pos_label="a")
    expected = sk.average_precision_score(case.y == 0, case.prediction.probabilities[:, 0], sample_weight=case.weights)
    assert case.ours(MetricSet(case.dataset, own={"own": scorer})) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["poisson_deviance", "neg_mean_poisson_deviance"])
def test_a_negative_rate_gets_the_worst_score_and_not_none(name):
    case = Case(0, weighted=False)
    case.prediction.values[3] = -0.1
    metrics = MetricSet(case.dataset, name)
    assert case.ours(metrics) == (-np.inf if metrics.higher_is_better else np.inf)


@pytest.mark.parametrize(
    ("requested", "own", "words"),
    [
        ("roc_auc_ovr", {}, "must suit regression"),
        ("brier", {}, "no metric 'brier' for regression"),
        (None, {"blind": lambda actual, predicted: 0.0}, "sample_weight="),
    ],
)
def test_a_metric_that_cannot_work_is_refused_before_any_fit(requested, own, words):
    with pytest.raises(InputError, match=words):
        MetricSet(Case(0).dataset, requested, own)
