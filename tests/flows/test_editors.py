"""What a person meets in an editor and at a prompt: the name, the version, the keywords."""

import inspect
import pydoc
import re

import jedi
import pytest

import manyfit
import pipeline
from pipeline.spec.settings import Cv
from tests.flows.support import command
from tools import keywords, reference


def test_both_names_give_the_same_objects():
    assert dir(manyfit) == dir(pipeline)
    assert all(getattr(manyfit, name) is getattr(pipeline, name) for name in pipeline.__all__)


@pytest.mark.processes
def test_the_version_is_the_installed_one(tmp_path):
    from importlib.metadata import version

    assert command("-m", "manyfit", "--version", cwd=tmp_path).stdout == f"manyfit {version('manyfit')}\n"


def test_the_typed_keywords_follow_the_settings():
    assert keywords.TARGET.read_text(encoding="utf-8") == keywords.source(), "Run `python -m tools.keywords`."


@pytest.mark.parametrize("path", reference.PAGES, ids=lambda path: path.name)
def test_the_reference_follows_the_settings_and_the_docstrings(path):
    assert path.read_text(encoding="utf-8") == reference.PAGES[path](), "Run `python -m tools.reference`."


@pytest.mark.parametrize("estimator", [manyfit.Regressor, manyfit.Classifier])
def test_help_shows_an_estimators_settings_and_that_it_takes_more(estimator):
    shown = pydoc.render_doc(estimator, renderer=pydoc.plaintext)
    assert re.search(
        rf"{estimator.__name__}\(\s*\|?\s*model='auto',.* patience=None,.* \*\*parameters", shown, re.DOTALL
    )
    assert "scale_target: Standardise the target" in shown


def test_a_default_that_help_shows_is_the_same_as_leaving_it_out(table):
    parameters = inspect.signature(manyfit.cross_validate).parameters
    shown = {name: parameters[name].default for name in ("splits", "epochs", "batch_size", "scale")}
    scores = [manyfit.cross_validate("auto", table, "y", **settings).scores for settings in ({}, shown)]
    assert len(scores[0]) == 5
    assert scores[0].equals(scores[1])


def test_help_shows_every_setting_with_its_default():
    parameters = inspect.signature(manyfit.cross_validate).parameters
    assert Cv.model_fields.keys() - parameters.keys() == {"data"}
    assert (parameters["trials"].default, parameters["epochs"].default) == (40, None)
    assert "epochs: Passes over the training rows." in manyfit.cross_validate.__doc__
    assert "--" not in manyfit.cross_validate.__doc__.partition("Settings:")[2]


@pytest.mark.parametrize(
    ("typed", "completed"),
    [("cross_validate(a, b, epo", "epochs="), ("retrain(a, b, dry", "dry_run="), ("start_cluster(cpu", "cpu_workers=")],
)
def test_a_notebook_completes_keywords(typed, completed):
    found = jedi.Interpreter(f"manyfit.{typed}", [{"manyfit": manyfit}]).complete()
    assert completed in [each.name for each in found]


@pytest.mark.processes
def test_redirected_output_survives_letters_that_its_encoding_lacks(cli, table, tmp_path):
    cli("train", "table.csv", "--target", "y", "--model", "ridge", "--store", "store")
    flags = "table.csv", "--store", "store", "--out", "Łódz.csv"
    done = command("-m", "manyfit", "predict", *flags, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert "\\u0141\\xf3dz.csv" in done.stdout
