"""Our calls against the real cuML and RMM, as far as they go without a GPU. Skipped where RAPIDS is absent."""

import inspect

import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pipeline.errors import InputError, is_out_of_memory
from pipeline.models import rapids
from pipeline.models.estimators import ESTIMATORS, cpu_equivalent, make_estimator

cuml, rmm = (pytest.importorskip(name) for name in ("cuml", "rmm"))

ON_GPU = [
    (name, task)
    for name, entry in ESTIMATORS.items()
    for task in ("regression", "classification")
    if entry.shared and getattr(entry, task)
]


@pytest.mark.parametrize(("name", "task"), ON_GPU)
def test_both_libraries_are_posed_the_same_problem(name, task):
    ours, theirs = (make_estimator(name, {}, task, 1, seed=3, gpu=gpu) for gpu in (False, True))
    expected = ours.get_params()
    if name == "logistic" and "alpha" in expected:
        expected["C"] = 1 / expected["alpha"]
    shared = [key for key in ESTIMATORS[name].shared if key in expected]
    assert shared
    assert {key: theirs.get_params()[key] for key in shared} == {key: expected[key] for key in shared}
    assert (rapids.is_cuml(theirs), rapids.is_cuml(ours)) == (True, False)
    assert theirs.get_params()["output_type"] == "numpy"
    assert list(inspect.signature(theirs.fit).parameters)[:2] == ["X", "y"]
    assert not inspect.signature(theirs.as_sklearn).parameters
    assert hasattr(theirs, "predict_proba") == hasattr(ours, "predict_proba")
    assert ("class_weight" in theirs.get_params()) == ("class_weight" in ours.get_params())
    assert theirs.__sklearn_tags__().estimator_type == ours.__sklearn_tags__().estimator_type
    assert type(cpu_equivalent(theirs)) is type(ours)


def test_a_users_cuml_estimator_falls_back_only_when_it_means_the_same():
    assert cpu_equivalent(cuml.Ridge(alpha=3)).alpha == 3
    with pytest.raises(InputError, match="no known equivalent"):
        cpu_equivalent(cuml.ensemble.RandomForestRegressor(n_bins=4))


def test_rmms_limit_is_recognised_as_out_of_memory():
    limited = rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), 1024)
    assert limited.get_allocation_limit() == 1024
    with pytest.raises(MemoryError) as caught:
        limited.allocate(2048)
    assert is_out_of_memory(caught.value)
    assert callable(rmm.mr.set_current_device_resource)


def test_linear_takes_the_solver_that_stands_collinear_columns():
    assert make_estimator("linear", {}, "regression", 1, seed=0, gpu=True).get_params()["algorithm"] == "svd"


def test_a_forest_learns_on_the_numbers_that_scikit_learns_trees_compare():
    x = np.array([[0.1], [0.7]])
    for task in ("regression", "classification"):
        forest = make_estimator("forest", {}, task, 1, seed=0, gpu=True)
        assert rapids.rows_for(forest, x).tolist() == x.astype(np.float32).tolist() != x.tolist()
    assert rapids.rows_for(cuml.Ridge(), x).tolist() == x.tolist()


def test_cuml_is_found_inside_a_pipeline():
    assert rapids.cuml_part(make_pipeline(StandardScaler(), cuml.Ridge())) == "Ridge"
    assert rapids.cuml_part(make_pipeline(StandardScaler())) == rapids.cuml_part(cuml.Ridge()) == ""
