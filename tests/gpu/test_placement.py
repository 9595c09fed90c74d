"""Which work goes to a GPU."""

from collections import Counter

import pytest

from pipeline.cluster.jobs import Devices
from pipeline.execution.placement import Workload
from pipeline.models.estimators import ESTIMATORS
from pipeline.spec.settings import Fitting
from pipeline.stages.base import EstimatorCost, StagePlan
from pipeline.training.spec import Footprint

SMALL = Footprint(4_672, stacks=True, pads=True)
BATCHNORM = Footprint(4_672, stacks=True)
WITH_CALLBACKS = Footprint(4_672)
LARGE_WITH_CALLBACKS = Footprint(5_000_000)
SHOPS = Counter(dict.fromkeys(range(50, 400), 30))


def repays(cost, fits, cores=4, trains=True, **settings):
    work = Workload(fits, Fitting(**settings), Devices(cores, gpus=1))
    return work.repays_gpu(StagePlan("TRAIN", wants_gpu=True, trains=trains, cost=cost))


@pytest.mark.parametrize(
    ("network", "fits", "settings", "expected"),
    [
        (SMALL, {824: 100}, {"epochs": 100}, False),
        (SMALL, {824: 1000}, {"epochs": 1000}, True),
        (SMALL, {824: 1000}, {"epochs": 1000, "cores": 128}, False),
        (SMALL, {824: 1000}, {"epochs": 1000, "engine": "compiled"}, False),
        (SMALL, {824: 1000}, {"epochs": 1000, "trains": False}, False),
        (SMALL, {824: 1000}, {"epochs": 100_000, "patience": 2}, False),
        (SMALL, {824: 100_000}, {"epochs": 10}, False),  # a built-in's native fits are quicker than its Keras builds
        (SMALL, {1_000_000: 2}, {"epochs": 100}, False),  # a long fit, but of steps that are too small
        (WITH_CALLBACKS, {824: 1000}, {"epochs": 1000}, False),
        (LARGE_WITH_CALLBACKS, {10_000: 5}, {"epochs": 100}, True),
        (SMALL, SHOPS, {"epochs": 300}, True),
        (BATCHNORM, SHOPS, {"epochs": 300}, False),  # each size of last batch is a program, and a narrow stack
    ],
)
def test_networks(network, fits, settings, expected):
    assert repays(network, fits, **settings) == expected


@pytest.mark.parametrize("name", sorted(ESTIMATORS.keys() - {"baseline"}))
def test_no_built_in_leaves_the_cpu_for_a_small_table(name):
    assert not repays(EstimatorCost(name, 10), {350: 100})


@pytest.mark.parametrize(("name", "expected"), [("forest", True), ("svm", True), ("ridge", False)])
def test_on_a_large_table_slow_estimators_do(name, expected):
    assert repays(EstimatorCost(name, 50), {200_000: 10}) == expected


def test_a_users_cuml_estimator_always_gets_the_gpu():
    assert repays(None, {10: 1})
