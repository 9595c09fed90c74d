import os
import re
import shutil
import subprocess
from dataclasses import replace
from functools import partial
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import average_precision_score, confusion_matrix, precision_score, recall_score

from pipeline.report import diagnostics
from pipeline.report.diagnostics import confusion_counts, precision_recall, sample
from pipeline.report.page import report_html
from pipeline.report.plots import HEIGHT, WIDTH, Axis, Plot
from pipeline.results import Curve, FitResult, Prediction
from pipeline.store import run_tables
from pipeline.store.run_folder import open_run
from tests.scoring.samples import (
    CLASSIFIERS,
    REGRESSORS,
    board_of,
    classification,
    dataset_of,
    fits,
    record,
    regression,
    shops,
)

MARKUP = '<b onclick="x">'
STAGE = {"stage": "mlp", "tag": "TRAIN", "worker": "a", "device": "cpu", "library": "jax", "seconds": 1.25}


class Page(HTMLParser):
    """A page's text, its elements' ids and its attributes' names."""

    def __init__(self, html):
        super().__init__()
        self.html, self.words, self.ids, self.attributes = html, [], set(), set()
        self.feed(html)
        self.text = " ".join(" ".join(self.words).split())

    def handle_starttag(self, tag, attributes):
        self.ids |= {value for name, value in attributes if name == "id"}
        self.attributes |= set(dict(attributes))

    def handle_data(self, data):
        self.words.append(data)


def report(folder, dataset, results, **extra):
    board = board_of(dataset, results)
    summary = board.summarise() | extra
    with open_run(folder, dataset, fresh=False, warn=pytest.fail) as run:
        for result in results:
            record(run, result)
        run.finish(summary, {"scores.csv": board.scores()}, partial(report_html, summary, board.scores(), None))
    return Page((folder / "report.html").read_text(encoding="utf-8")), summary


def trained(results, stage="mlp", loss=(9.0, 1.0, 0.1)):
    curves = {stage: Curve(np.array(loss), np.array(loss) + 1)}
    return [fit if fit.model == "baseline" else replace(fit, engine="compiled", curves=curves) for fit in results]


def guesses(dataset, models, splits):
    rng, classes = np.random.default_rng(0), len(dataset.schema.classes)
    for split in range(splits):
        for by, test in dataset.members.items():
            for model in models:
                prediction = Prediction(rng.normal(size=(len(test), 1)))
                if classes:
                    probabilities = rng.dirichlet(np.ones(classes), len(test))
                    prediction = Prediction(probabilities.argmax(axis=1), probabilities)
                yield FitResult(model, split, by, f"{model}/{by}/{split}", 4 * len(test), test, prediction)


def test_a_regression_report_has_every_part(tmp_path):
    dataset = regression(targets=("cost", "time"))
    gpus = [{"gpu": 0, "peak_memory": 2**30, "utilisation": 50.0}]
    extra = {"warnings": ["Mind the date."], "stages": [STAGE, STAGE | {"worker": "b"}], "gpus": gpus}
    page, summary = report(tmp_path, dataset, trained(fits(dataset, REGRESSORS)), **extra)
    assert page.ids == {"verdict", "warnings", "scores", "comparisons", "predictions", "losses", "time"}
    rmse = summary["models"]["ridge"]["metrics"]["rmse"]
    interval = f"ridge {rmse['mean']:.4g} {rmse['low']:.4g} to {rmse['high']:.4g}"
    for words in (summary["verdict"], interval, "actual time", "validation", "mlp TRAIN cpu jax 2 2.50", "1.0 GiB"):
        assert words in page.text
    assert not re.search(r"<script|src=|href=|url\(|@import", page.html)


def test_the_confusion_matrix_and_the_curve_equal_scikit_learns(tmp_path, monkeypatch):
    monkeypatch.setattr(run_tables, "_PIECE_CELLS", 2000)
    dataset = classification((0.8, 0.2))
    page, _ = report(tmp_path, dataset, fits(dataset, CLASSIFIERS))
    path = tmp_path / "predictions.parquet"
    own = pd.read_parquet(path).query("model == 'logistic'")
    counts = confusion_matrix(own.actual, own.predicted)
    np.testing.assert_array_equal(confusion_counts(path, "logistic", ["no", "yes"]), counts)
    assert f"yes {counts[1, 0] / counts[1].sum():.1%} {counts[1, 0]} " in page.text
    precision, recall = precision_recall(path, "logistic", "yes")
    expected = average_precision_score(own.actual == "yes", own.proba_yes)
    assert precision @ np.diff(recall, prepend=0) == pytest.approx(expected, abs=0.005)
    drawn = sample(path, "logistic", ["split", "row"], 200).to_pandas()
    assert (len(drawn.drop_duplicates()), drawn.split.nunique()) == (200, 10)


def test_the_worst_group_comes_first(tmp_path):
    dataset = shops()
    results = fits(dataset, REGRESSORS, 3)
    for fit in results:
        fit.prediction.values += 5 * ((fit.model, fit.by) == ("ridge", "b"))
    page, _ = report(tmp_path, dataset, results, skipped_groups={"tiny": "only 2 rows"})
    assert re.search(r"r2 Baseline's b -\d", page.text)
    assert "tiny only 2 rows" in page.text


def test_users_text_stays_text(tmp_path):
    plain = classification()
    by = np.where(np.arange(400) % 2, MARKUP, "a")
    dataset = dataset_of(plain.features.numbers, plain.y, classes=("no", MARKUP), positive=1, by=by)
    results = trained(fits(dataset, {MARKUP: CLASSIFIERS["logistic"]} | CLASSIFIERS, 3), MARKUP)
    results[0] = replace(results[0], prediction=None, error=MARKUP)
    extra = {"data": MARKUP, "columns": {MARKUP: MARKUP}, "skipped_groups": {MARKUP: MARKUP}}
    page, _ = report(tmp_path, dataset, results, stages=[STAGE | {"stage": MARKUP}], **extra)
    assert "onclick" not in page.attributes
    assert f"Precision and recall for {MARKUP}" in page.text


ODD_FITS = {
    "all failed": lambda fit: replace(fit, prediction=None, error="broke"),
    "model failed": lambda fit: fit if fit.model == "baseline" else replace(fit, prediction=None, error="broke"),
    "constant, no probabilities": lambda fit: replace(fit, prediction=Prediction(0 * fit.prediction.values)),
    "odd losses": lambda fit: trained([fit], loss=(np.inf, -1.0, np.nan))[0],
}


@pytest.mark.parametrize("change", ODD_FITS)
@pytest.mark.parametrize(("dataset", "models"), [(shops(), REGRESSORS), (classification(), CLASSIFIERS)])
@pytest.mark.filterwarnings("error")
def test_odd_runs_still_get_a_clean_page(tmp_path, dataset, models, change):
    page, summary = report(tmp_path, dataset, [ODD_FITS[change](fit) for fit in fits(dataset, models, 1)])
    assert summary["verdict"] in page.text
    assert not re.search(r"\b(nan|inf|None)\b", page.html)


def test_a_diverged_model_does_not_squeeze_the_others(tmp_path):
    dataset = regression()
    results = fits(dataset, {"wild": REGRESSORS["ridge"]} | REGRESSORS, 3)
    for fit in results[::3]:
        fit.prediction.values *= 1e30
    assert report(tmp_path, dataset, results)[0].text.count("off the scale") == 1


@pytest.mark.parametrize(
    ("dataset", "models", "splits"),
    [
        (regression(20_000), 1, 25),
        (regression(10), 200, 2),
        (shops([f"shop {number}" for number in range(1000)], 2), 1, 1),
        (classification([0.001] * 1000, [f"class {number}" for number in range(1000)]), 1, 1),
    ],
    ids=["a million predictions", "200 models", "1,000 groups", "1,000 classes"],
)
def test_the_page_stays_small(tmp_path, dataset, models, splits):
    names = [*map(str, range(models)), "baseline"]
    page, _ = report(tmp_path, dataset, list(guesses(dataset, names, splits)))
    assert "predictions" in page.ids
    assert len(page.html) < 150_000


def test_marks_land_where_the_axes_say():
    plot = Plot("", Axis("x", 0, 50_000), Axis("y", -2, 2, logarithmic=True))
    plot.line(np.array([0, 20_000]), np.array([100, 0.1]), "c0")
    assert plot.paths == [("line c0", f"M0.0 0.0L{0.4 * WIDTH} {0.75 * HEIGHT}h0")]
    assert (0.4, "20k") in plot.x.ticks
    assert (0.25, "0.1") in plot.y.ticks


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_report_loads_in_a_browser(tmp_path):
    dataset = classification()
    page, summary = report(tmp_path / "run", dataset, trained(fits(dataset, CLASSIFIERS, 3)), stages=[STAGE])
    flags = [
        "--headless",
        "--no-first-run",
        "--dump-dom",
        "--enable-logging=stderr",
        f"--user-data-dir={tmp_path}/user",
    ]
    flags += [f"--disable-{name}" for name in ("gpu", "quic", "background-networking", "component-update", "sync")]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    address = (tmp_path / "run" / "report.html").as_uri()
    browser = subprocess.run(["chromium", *flags, address], capture_output=True, check=True, timeout=120)
    loaded = Page(browser.stdout.decode())
    assert (loaded.ids, loaded.text) == (page.ids, page.text)
    assert summary["verdict"] in loaded.text
    assert b":CONSOLE" not in browser.stderr  # where malformed SVG and blocked requests are reported


def test_the_heading_names_the_target_and_the_positive_class(tmp_path):
    dataset = classification()
    page, _ = report(tmp_path, dataset, fits(dataset, CLASSIFIERS, 2), columns={"age": "number", "churn": "target"})
    assert "classification of <b>churn</b>" in page.html
    assert "positive class <b>yes</b>" in page.html


def test_reliability_and_the_threshold_plot_agree_with_scikit_learn(tmp_path):
    random = np.random.default_rng(0)
    claimed = random.random(5_000)
    actual = random.random(5_000) < claimed**2
    rows = {"model": "m", "actual": np.where(actual, "yes", "no"), "proba_yes": claimed}
    pd.DataFrame(rows).to_parquet(path := tmp_path / "predictions.parquet")
    shares, means = calibration_curve(actual, claimed, n_bins=10)
    np.testing.assert_allclose(diagnostics.reliability(path, "m", "yes"), [means, shares], atol=5e-3)
    plot = diagnostics.threshold_plot(path, "m", "yes")
    for (_, line), score in zip(plot.paths, (precision_score, recall_score), strict=True):
        down = float(line.split("L")[30].split()[1])  # at the threshold 0.3
        assert 1 - down / HEIGHT == pytest.approx(plot.y.place(score(actual, claimed >= 0.3)), abs=5e-3)
