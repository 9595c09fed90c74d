"""Users' code: what counts as a change to it, and that it never meets another's modules."""

import ast
import importlib
import json
import os
import shutil
import sys
import types
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import pipeline
from pipeline.base.installed import is_installed
from pipeline.cluster.serialization import pack
from pipeline.models import user_code
from pipeline.models.sources import Code
from tests.flows.support import ESTIMATORS, command, predictions_of

CONSTANT = """
{imports}
from sklearn.dummy import DummyRegressor
def build(): return DummyRegressor(strategy="constant", constant={value})
"""
SHIFTING = """
from sklearn.base import BaseEstimator, RegressorMixin
import helpers
class Shifted(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        return self
    def predict(self, x):
        import helpers as again
        return 0 * x[:, 0] + (helpers.SHIFT + again.SHIFT) / 2
def build(): return Shifted()
"""
MODEL = ("table.csv", "--target", "y", "--model", "m=model/mine.py:build")


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("imports", "value", "changing", "template"),
    [
        ("from helpers.numbers import VALUE", "VALUE", "model/helpers/numbers.py", "VALUE = {}"),
        ("from helpers import chain", "chain.VALUE", "model/helpers/numbers.py", "VALUE = {}"),
        ("import numpy", "float(numpy.loadtxt(FOLDER + '/weights.txt'))", "weights.txt", "{}"),
        ("import numpy; LOADED = float(numpy.loadtxt(FOLDER + '/weights.txt'))", "LOADED", "weights.txt", "{}"),
        ("import sys; sys.path.insert(0, FOLDER + '/lib'); import far", "far.VALUE", "lib/far.py", "VALUE = {}"),
    ],
)
def test_cv_and_retrain_notice_the_same_changes(cli, table, tmp_path, imports, value, changing, template):
    write("model/helpers/chain.py", "from .numbers import VALUE")
    write("model/mine.py", f"FOLDER = {str(tmp_path)!r}" + CONSTANT.format(imports=imports, value=value))
    seen = []
    for number in ("30.0", "30.0", "25.25"):
        write(changing, template.format(number))
        reused = cli("cv", *MODEL, "--splits", 2, "--out", "run").summary["models"]["m"]["reused"]
        status = cli("retrain", *MODEL, "--store", "store").summary["status"]
        served = pipeline.load("store").predict(table).predicted[0]
        seen.append((reused, predictions_of("run", "m").predicted[0], status, served))
    assert seen == [(0, 30, "promoted", 30), (2, 30, "unchanged", 30), (0, 25.25, "promoted", 25.25)]


def test_a_library_upgrade_is_a_change(cli, table, tmp_path):
    write("site/fancy/__init__.py", "")
    write("site/fancy-1.dist-info/RECORD", "fancy/__init__.py,,")
    imports = f"import sys; sys.path.append({str(tmp_path / 'site')!r}); import fancy"
    write("model/mine.py", CONSTANT.format(imports=imports, value=25))
    statuses = []
    for version in (1, 1, 2):
        write("site/fancy-1.dist-info/METADATA", f"Name: fancy\nVersion: {version}\n")
        statuses.append(cli("retrain", *MODEL, "--store", "store").summary["status"])
    assert statuses == ["promoted", "unchanged", "promoted"]
    assert json.loads(Path("store/versions/000002/manifest.json").read_text())["libraries"]["fancy"] == "2"


def test_stored_code_and_the_callers_modules_each_stay_their_own(cli, table, monkeypatch):
    write("model/mine.py", SHIFTING)
    for shift in (1, 2):
        write("model/helpers.py", f"SHIFT = {shift}")
        cli("train", *MODEL, "--store", f"store{shift}")
    one, two = (pipeline.load(f"store{shift}", trust_code=True) for shift in (1, 2))
    hooks = sys.meta_path[:]
    assert one.predict(table).predicted[0] == 1
    assert ("helpers" in sys.modules, sys.meta_path) == (False, hooks)
    monkeypatch.setitem(sys.modules, "helpers", own := types.ModuleType("helpers"))
    own.SHIFT = 7
    assert [model.predict(table).predicted[0] for model in (two, one, two)] == [2, 1, 2]
    assert sys.modules["helpers"] is own


def test_what_a_file_draws_as_it_is_imported_is_the_same_on_every_worker(cli, table):
    write("model/mine.py", CONSTANT.format(imports="import numpy; DRAWN = numpy.random.rand()", value="DRAWN"))
    cli("cv", *MODEL, "--splits", 12, "--out", "run")
    assert set(predictions_of("run", "m").predicted) == {np.random.RandomState(0).rand()}


def test_a_plain_folder_beside_the_model_shadows_no_library(cli, table):
    write("model/sklearn/kernel_ridge.py", "raise SystemExit")
    write("model/mine.py", "from sklearn.kernel_ridge import KernelRidge\ndef build(): return KernelRidge()")
    assert cli("cv", *MODEL, "--splits", 1).summary["models"]["m"]["failed"] == 0


def test_a_package_that_only_a_computed_name_imports_is_stored(cli, table):
    write("model/parts/__init__.py", "")
    write("model/parts/own.py", "from sklearn.dummy import DummyRegressor\nclass Own(DummyRegressor): pass")
    write(
        "model/mine.py",
        "import importlib\ndef build(name='own'): return importlib.import_module(f'parts.{name}').Own()",
    )
    cli("train", *MODEL, "--store", "store")
    shutil.rmtree("model")
    assert pipeline.load("store", trust_code=True).predict(table).predicted[0] == pytest.approx(table.y.mean())


def test_a_package_installed_anywhere_travels_by_name(tmp_path, monkeypatch):
    write(tmp_path / "deps/anywhere/__init__.py", "import threading\nLOCK = threading.Lock()\ndef f(): return LOCK")
    write(tmp_path / "deps/anywhere-1.dist-info/RECORD", "anywhere/__init__.py,,")
    monkeypatch.syspath_prepend(tmp_path / "deps")
    assert b"LOCK" not in pack(__import__("anywhere").f)
    assert not is_installed(str(tmp_path / "deps/mine.py"))


@pytest.mark.slow
def test_the_backend_reaches_keras_through_an_installed_package(table, tmp_path):
    write(tmp_path / "deps/house/__init__.py", "from keras import Input, Sequential, layers")
    write(tmp_path / "deps/house-1.dist-info/RECORD", "house/__init__.py,,")
    write(tmp_path / "deps/house-1.dist-info/METADATA", "Name: house\nVersion: 1\n")
    body = "m = house.Sequential([house.Input((3,)), house.layers.Dense(1)]); m.compile('sgd', 'mse'); return m"
    write(
        tmp_path / "model/mine.py",
        f"import sys; sys.path.append({str(tmp_path / 'deps')!r})\nimport house\ndef build(): {body}",
    )
    flags = (
        "--backend",
        "jax",
        "--engine",
        "keras",
        "--splits",
        1,
        "--epochs",
        1,
        "--cpu-workers",
        1,
        "--gpus",
        "none",
        "--json",
    )
    summary = command("-m", "pipeline", "cv", *MODEL, *flags, cwd=tmp_path).summary
    assert "jax" in [stage["library"] for stage in summary["stages"]]


def test_a_failed_held_out_fit_is_counted_and_said(cli, table):
    write("model/mine.py", Path(ESTIMATORS).read_text().replace("999 in y", "len(y) < 120") + "build = troubled")
    done = cli("train", *MODEL, "--store", "store", code=1)
    assert (done.summary["models"]["m"]["failed"], done.summary["version"]) == (1, 1)
    assert "held-out fit failed" in done.summary["warnings"][0]
    assert len(done.summary["warnings"]) == 1


SLOW_TO_IMPORT = """
import os, sys, time
from sklearn.linear_model import Ridge
sys.path.append({folder!r})
time.sleep({seconds})
class Own(Ridge):
    def fit(self, x, y):
        import slow_library
        assert type(slow_library.__loader__).__name__ == "SourceFileLoader"
        {then}
        return super().fit(x, y)
def build(): return Own()
"""


@pytest.mark.processes
@pytest.mark.slow
def test_fit_timeout_leaves_out_imports_and_holds_right_after_them(cli, cluster, table, tmp_path):
    write("lib/slow_library.py", "import time; time.sleep(1.5)")
    in_a_fork = "assert os.waitpid(os.fork() or os._exit(not __import__('tabnanny')), 0)[1] == 0"
    source = partial(SLOW_TO_IMPORT.format, folder=str(tmp_path / "lib"))
    write("model/mine.py", source(seconds=1.5, then=in_a_fork if hasattr(os, "fork") else "pass"))
    assert cli("train", *MODEL, "--fit-timeout", 1, "--store", "store").summary["models"]["m"]["failed"] == 0
    write("model/mine.py", source(seconds=0, then="sum(range(10**15))"))  # which holds the GIL
    assert "took longer than --fit-timeout" in cli("cv", *MODEL, "--fit-timeout", 1, "--splits", 1, code=1).err


def test_code_loads_where_reading_it_imports_a_module(tmp_path, monkeypatch):
    """As `ast.unparse` does on its first call, from Python 3.14 on."""
    write(tmp_path / "lazily_needed.py", "")
    write(tmp_path / "library.py", "VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    unparse = ast.unparse
    monkeypatch.setattr(ast, "unparse", lambda node: importlib.import_module("lazily_needed") and unparse(node))
    code = Code("mine.py", {"mine.py": "import library\nVALUE = library.VALUE + int('1')"}, "stored")
    with user_code.running(code):
        assert user_code.load(code).VALUE == 8
