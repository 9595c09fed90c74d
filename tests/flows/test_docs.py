"""The manual's commands and the files in flows/ run as they are."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

import pipeline
from pipeline.spec.settings import Cluster, Cv, Export, Predict, Prune, Retrain
from tests.flows.support import ROOT, command, predictions_of

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands_on_examples(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("manyfit ")]
    # This process stands in for the cluster that a page starts. The doctor has tests of its own.
    return [
        each[: each.index("--scheduler")] if "--scheduler" in each else each
        for each in commands
        if each[0] not in ("cluster", "doctor")
    ]


@pytest.fixture(autouse=True)
def examples(tmp_path):
    shutil.copytree(ROOT / "flows", tmp_path / "flows", ignore=shutil.ignore_patterns("store"))


@pytest.mark.parametrize("page", list(filter(commands_on_examples, PAGES)), ids=name_of)
def test_a_pages_commands_run(cli, page):
    for arguments in commands_on_examples(page):
        assert cli(*arguments, as_json=False).out.strip()


def run_python(page, capsys):
    Path("example.py").write_text("\n".join(blocks(ROOT / page, "python")), encoding="utf-8")
    runpy.run_path("example.py", run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("README.md", r"build +1\d\.\d.* beats the baseline"),
        ("docs/how-to/scikit-learn.md", r"} 0\.[45]"),
        ("docs/how-to/pytorch.md", r"regressor +1\d\.\d.* native.* beats the baseline"),
    ],
)
def test_a_pages_python_runs(capsys, monkeypatch, tmp_path, page, expected):
    monkeypatch.chdir(tmp_path)
    assert re.search(expected, run_python(page, capsys), re.DOTALL)


def test_the_tutorial_prints_what_it_shows_but_for_rounding(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="The table looks spoiled"):
        printed = " ".join(run_python("docs/tutorial.md", capsys).split())
    number = r"\d+\.\d+"
    for block in blocks(ROOT / "docs/tutorial.md", "text")[1:]:
        shown = " ".join(block.split())
        found = re.search(f"({number})".join(map(re.escape, re.split(number, shown))), printed)
        assert found, shown
        assert list(map(float, found.groups())) == pytest.approx(list(map(float, re.findall(number, shown))), rel=0.15)
        printed = printed[found.end() :]


def test_the_example_finds_the_rows_that_a_model_gets_most_wrong(cli, capsys):
    page = ROOT / "docs/how-to/compare.md"
    cli(*commands_on_examples(page)[0])
    exec(*blocks(page, "python"), {})
    found = predictions_of("runs/sales", "ridge")
    assert int(capsys.readouterr().out.split()[1]) == found.row[(found.predicted - found.actual).abs().idxmax()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "table", "column"), [("claims", "claims", "vehicle"), ("pytorch", "sales", "shop")]
)
def test_an_example_learns_and_predicts_an_unseen_category_in_a_new_process(cli, tmp_path, example, table, column):
    summary = cli("cv", f"flows/{example}.toml").summary
    assert summary["best"] == next(iter(summary["models"]))
    model = {"claims": "claims.py:frequency", "pytorch": "torch_models.py:regressor"}[example]
    assert "beats" in summary["verdict"]
    cli("train", f"flows/{example}.toml", "--model", f"flows/{model}", "--store", "store")
    rows = pd.read_csv(f"flows/{table}.csv").head(20)
    pd.concat([rows, rows.assign(**{column: "unheard of"})]).to_csv("new.csv", index=False)
    command(
        "-m", "pipeline", "predict", "new.csv", "--store", "store", "--out", "out.csv", "--trust-code", cwd=tmp_path
    )
    known, unseen = pd.read_csv("out.csv").predicted.to_numpy().reshape(2, -1)
    assert known == pytest.approx(pipeline.load("store", trust_code=True).predict(rows).predicted, rel=1e-5)
    assert (unseen > 0).all()
    assert (unseen != known).all()


def test_the_demonstration_compares_three_built_ins(cli):
    summary = cli("cv").summary
    assert (summary["rows"], list(summary["models"])) == (442, ["auto", "mlp", "ridge", "baseline"])


def test_the_example_flows_models_and_schedules_run(cli):
    assert cli("cv", "flows/shops.toml").summary["models"]["mlp"]["metrics"]["r2"]["mean"] > 0.9
    classify = ("--target", "shop", "--drop", "day", "--model", "m=flows/models.py:classifier", "--epochs", 20)
    summary = cli("cv", "flows/sales.csv", *classify, "--splits", 2).summary
    assert summary["models"]["m"]["metrics"]["accuracy"]["mean"] > 0.8
    statuses = []
    for name in ("crontab", "manyfit-retrain.service", "cronjob.yaml", "task-scheduler.xml"):
        text = re.sub(r'[",]', "", Path("flows/schedules", name).read_text()).replace("/opt/manyfit/", "")
        ran = cli(*re.search(r"manyfit (retrain .*) --json", text)[1].split())
        statuses.append(ran.summary["status"])
        assert not ran.err
    assert statuses == ["promoted", "unchanged", "unchanged", "unchanged"]


@pytest.mark.processes
def test_the_numba_example_runs_in_the_simulator(tmp_path):
    pytest.importorskip("numba")
    lines = command("flows/numba_kernel.py", cwd=tmp_path, env={"NUMBA_ENABLE_CUDASIM": "1"}).stdout.splitlines()
    assert [line.split()[-1] for line in lines] == ["0.000"] + ["0.500"] * 7


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_flags_exist(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    known = {name for kind in (Cv, Retrain, Predict, Export, Cluster, Prune) for name in kind.model_fields} | {
        "json",
        "help",
        "version",
    }
    assert {name.replace("-", "_") for name in re.findall(r"`--(?:no-)?([a-z][a-z-]*)", text)} <= known
