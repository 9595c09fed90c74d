"""Our calls against the real cuML, cuDF and RMM, as far as they go without a GPU. Skipped where RAPIDS is absent."""

import inspect
from importlib import import_module

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pipeline.data.frames import _library_of
from pipeline.errors import InputError, is_out_of_memory
from pipeline.models import rapids
from pipeline.models.equivalents import _COUNTERPARTS, cpu_equivalent, cpu_obstacle
from pipeline.models.estimator_checks import unfitted
from pipeline.models.estimators import ESTIMATORS, make_estimator

cuml, cudf, dask_cudf, rmm = map(pytest.importorskip, ("cuml", "cudf", "dask_cudf", "rmm"))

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
    assert ("sample_weight" in inspect.signature(theirs.fit).parameters) == (name != "knn")
    assert type(cpu_equivalent(theirs)).__name__ == type(theirs).__name__


def test_a_users_cuml_estimator_falls_back_only_when_it_means_the_same():
    assert cpu_equivalent(cuml.Ridge(alpha=3)).alpha == 3
    with pytest.raises(InputError, match="its n_bins has no known equivalent"):
        cpu_equivalent(cuml.ensemble.RandomForestRegressor(n_bins=4))


def test_rmms_limit_is_recognised_as_out_of_memory():
    limited = rmm.mr.LimitingResourceAdaptor(rmm.mr.CudaMemoryResource(), 1024)
    assert limited.get_allocation_limit() == 1024
    with pytest.raises(MemoryError) as caught:
        limited.allocate(2048)
    assert is_out_of_memory(caught.value)
    assert callable(rmm.mr.set_current_device_resource)


def test_linear_takes_the_solver_that_stands_collinear_columns():
    assert (
        make_estimator("linear", {}, "regression", 1, seed=0, gpu=True).get_params().items()
        >= {"alpha": 0, "solver": "svd"}.items()
    )


def test_a_forest_learns_on_the_numbers_that_scikit_learns_trees_compare():
    x = np.array([[0.1], [0.7]])
    for task in ("regression", "classification"):
        forest = make_estimator("forest", {}, task, 1, seed=0, gpu=True)
        assert rapids.rows_for(make_pipeline(StandardScaler(), forest), x).dtype == np.float32
        assert rapids.rows_for(forest, x).tolist() == x.astype(np.float32).tolist() != x.tolist()
    assert rapids.rows_for(cuml.Ridge(), x).tolist() == x.tolist()


def test_a_pipeline_with_cumls_steps_has_an_equivalent():
    mixed = make_pipeline(StandardScaler(), cuml.PCA(n_components=2), cuml.Ridge(alpha=3))
    assert [rapids.uses_cuml(each) for each in (mixed, mixed[:1])] == [True, False]
    plain = cpu_equivalent(mixed)
    assert (rapids.uses_cuml(plain), plain[1].n_components, plain[2].alpha) == (False, 2, 3)


def test_a_parameter_that_get_params_omits_is_carried_over():
    own = make_pipeline(cuml.preprocessing.SimpleImputer(missing_values=0), cuml.Ridge())
    assert cpu_equivalent(unfitted(own))[0].missing_values == 0


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_search_falls_back_only_if_all_that_it_tries_means_the_same():
    search = cpu_equivalent(GridSearchCV(cuml.LogisticRegression(C=0.5), {"C": [1e-9, 1]}, cv=2))
    assert search.fit(np.arange(12.0)[:, None], [0] * 6 + [1] * 6).best_estimator_.C in (1e-9, 1)
    choices = GridSearchCV(make_pipeline(Ridge()), {"ridge": [cuml.Ridge(), cuml.Lasso()]})
    for own in (GridSearchCV(cuml.ensemble.RandomForestRegressor(), {"n_bins": [4, 8]}), choices):
        assert "needs a GPU" in cpu_obstacle(own)


@pytest.mark.parametrize("name", _COUNTERPARTS)
def test_each_known_class_has_the_parameters_that_are_carried_over(name):
    module, shared = _COUNTERPARTS[name]
    kind = getattr(import_module(f"cuml.{module.replace('impute', 'preprocessing')}"), name)
    theirs, ours = vars(kind()) | kind().get_params(), cpu_equivalent(kind()).get_params()
    carried = (set(shared) & theirs.keys()) - {"C", "epsilon"}
    assert {key: repr(ours[key]) for key in carried} == {key: repr(theirs[key]) for key in carried}
    assert set(shared) - theirs.keys() <= {"class_weight", "epsilon"}


def test_parameters_whose_meaning_depends_on_the_data_are_ones_that_cuml_takes():
    from cuml.ensemble.randomforest_common import compute_max_features

    y, weights = np.array([0, 0, 0, 1]), np.full(4, 100.0)
    logistic = make_estimator("logistic", {"class_weight": {0: 1, 1: 5}}, "classification", 2, seed=0, gpu=True)
    assert rapids.pose_to_cuml("logistic", logistic, y, weights, 22).tolist() == [100, 100, 100, 500]
    assert (logistic.C, logistic.class_weight) == (200, None)
    for count in range(1, 23):
        forest = make_estimator("forest", {"max_features": count}, "regression", 1, seed=0, gpu=True)
        rapids.pose_to_cuml("forest", forest, y, None, 22)
        assert int(np.float32(compute_max_features(forest.max_features, 22)) * np.float32(22)) == count


def test_cudfs_frames_are_known_by_their_modules_and_have_the_methods_that_we_call():
    for library in (cudf, dask_cudf):
        assert {_library_of(object.__new__(kind)) for kind in (library.DataFrame, library.Series)} == {library.__name__}
    assert all(hasattr(kind, "to_pandas") for kind in (cudf.DataFrame, cudf.Series, cudf.Index))
    assert "backend" in inspect.signature(dask_cudf.DataFrame.to_backend).parameters
    assert hasattr(dask_cudf.Series, "to_backend")
    assert next(iter(inspect.signature(cudf.from_pandas).parameters)) == "obj"
