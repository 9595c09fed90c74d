import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from pipeline.data.preprocessing import learn_statistics, preprocess
from tests.data.tables import build, cycled, measurements

TRAIN = np.arange(41)


def encoded(frame, scale=True):
    dataset, _ = build(frame)
    statistics = learn_statistics(dataset.features, dataset.schema, TRAIN, scale=scale)
    return preprocess(dataset.features, dataset.schema, statistics)


@pytest.mark.parametrize("scale", [True, False])
def test_it_equals_scikit_learn(scale):
    frame = measurements(gappy=cycled([1.5, np.nan, 4, 9, 2]), flat=[0.1] * 50 + [0.3] * 10, kind=cycled("bca"))
    numbers = make_pipeline(
        SimpleImputer(strategy="median", add_indicator=True), StandardScaler(with_mean=scale, with_std=scale)
    )
    oracle = make_column_transformer((numbers, ["x", "gappy", "flat"]), (OneHotEncoder(), ["kind"]))
    assert_allclose(encoded(frame, scale), oracle.fit(frame.iloc[TRAIN]).transform(frame), atol=1e-12)


def test_a_test_row_changes_no_other_row():
    frame = measurements()
    before = encoded(frame)
    frame.loc[59, "x"] = 1e9
    assert_array_equal(encoded(frame)[:59], before[:59])


def test_what_training_rows_never_showed_is_zero():
    frame = measurements(late=[np.nan] * 58 + [1.5, 7], gap=[*cycled([1.5, 2], 59), np.nan], kind=["a"] * 59 + ["b"])
    columns = dict(zip(build(frame)[0].schema.encoded_names, encoded(frame).T, strict=True))
    assert not any(columns[name].any() for name in ("late", "gap:missing", "kind=b"))
    assert columns["kind=a"].tolist() == [1] * 59 + [0]


def test_workers_need_only_numpy():
    code = "import sys, pipeline.data.preprocessing, pipeline.data.splits; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"pandas", "pyarrow", "sklearn", "scipy"} & set(loaded)
