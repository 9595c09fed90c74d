"""The core's boosting, against scikit-learn's."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from pipeline.models.portable.trees import BoostingClassifier, BoostingRegressor
from pipeline.training.boosting import grower
from pipeline.training.boosting.grower import TreeSettings
from pipeline.training.boosting.losses import loss_for
from pipeline.training.boosting.rounds import boost, suited_to
from pipeline.training.core import library
from pipeline.training.spec import Replica, Rows

SETTINGS = TreeSettings(0.2, 7, max_features=1.0, min_child_weight=1e-3, l2_regularization=2.0)


def table(count=400, seed=0, classes=0):
    """With few enough values that each has a bin, and a rare category."""
    random = np.random.default_rng(seed)
    x = np.column_stack([random.normal(size=(count, 3)).round(1), random.random(count) < 0.1])
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + 2 * x[:, 3] + random.normal(0, 0.5, count)
    return Rows(x, np.digitize(y, [0, 1][: classes - 1]) if classes else y[:, None])


def answers(boosted, x, classes=0):
    about = {"features": x.shape[1], "loss": ""}
    if classes:
        return BoostingClassifier(about, boosted.arrays).predict_proba(x)
    return BoostingRegressor(about, boosted.arrays).predict(x)


def boosted(rows, rounds, classes=0, held=None, settings=SETTINGS):
    return boost(loss_for(classes), settings, rounds, Replica(0, rows, held), lambda: None)


@pytest.mark.parametrize("core", library.cores().usable, ids=lambda core: core.name)
@pytest.mark.parametrize("classes", [0, 2, 3])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_it_grows_the_trees_that_scikit_learn_does(monkeypatch, core, classes, is_weighted):
    monkeypatch.setattr(grower, "cores", lambda: library.Cores((core,)))
    rows, weights = table(classes=classes), np.random.default_rng(1).uniform(0.5, 1.5, 400)
    rows = Rows(rows.x, rows.y, weights / weights.mean() if is_weighted else None)
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    oracle = kind(learning_rate=0.2, max_iter=12, max_leaf_nodes=7, min_samples_leaf=1, l2_regularization=2.0)
    oracle.fit(rows.x, rows.y.ravel(), sample_weight=rows.weights)
    expected = oracle.predict_proba(rows.x) if classes else oracle.predict(rows.x)
    np.testing.assert_allclose(answers(boosted(rows, 12, classes), rows.x, classes), expected, atol=1e-5)


def test_it_keeps_the_round_that_is_best_on_the_validation_rows():
    rows, held = table(100), table(60, seed=1)
    found = boosted(rows, 200, held=held)
    errors = [np.mean((answers(boosted(rows, count), held.x) - held.y[:, 0]) ** 2) for count in range(1, 90)]
    assert 1 < found.rounds == np.argmin(errors) + 1 < 80
    np.testing.assert_array_equal(answers(found, held.x), answers(boosted(rows, found.rounds), held.x))


def test_each_target_has_trees_of_its_own():
    one, other = table(), table(seed=1)
    both = answers(boosted(Rows(one.x, np.hstack([one.y, other.y])), 5), one.x)
    np.testing.assert_allclose(both[:, 1], answers(boosted(Rows(one.x, other.y), 5), one.x))


def test_a_rare_value_beside_a_common_one_keeps_its_bins():
    x = np.append(np.zeros(5_000), np.arange(1.0, 601))[:, None]
    settings = TreeSettings(1.0, 200, 1.0, 1e-3, 1e-9)
    assert np.abs(answers(boosted(Rows(x, x), 1, settings=settings), x) - x[:, 0]).max() < 4


def test_a_million_rows_get_fewer_and_longer_rounds():
    settings, rounds = suited_to((1_000_000, 20), 1)
    assert (rounds, settings.learning_rate) == (200, pytest.approx(0.15))
    assert suited_to((5_000, 20), 1) == (TreeSettings(), 1_000)
