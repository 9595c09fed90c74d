"""What is shown, stored and exported holds no secret, no file and no training row that it can do without."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import manyfit
from pipeline.base.redaction import redacted, secrets_in, source_has_secret
from pipeline.models.sources import gather
from pipeline.stages.probe_rows import made_up_rows
from pipeline.stages.probes import check_probe
from pipeline.store.model_store import Store
from pipeline.store.model_version import Version
from tests.flows.support import command, run_export
from tests.flows.test_user_code import write

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")
TABLE = "table.csv", "--target", "y", "--model", "m.py:build"
SECRETS = "--set", "build.api_token=S3CRET-ü1", "--set", "build.db=postgresql://me:S3CRET-2@db/x"
OWN_RIDGE = "from sklearn.linear_model import Ridge\nclass Own(Ridge): pass\n"
MODULE = """
import torch
def build(n_features, api_token, db):
    {}
    module = torch.nn.Sequential(torch.nn.Linear(n_features, 1), torch.nn.Hardshrink(0))  # which needs its code
    return module, torch.nn.MSELoss(), torch.optim.SGD(module.parameters(), 0.01)
"""


def holders(text, *folders):
    """The name and the permissions of each file that holds the text."""
    found = {}
    for file in (file for folder in folders for file in Path(folder).rglob("*") if file.is_file()):
        data = file.read_bytes()
        if file.suffix == ".bin":
            data = pa.decompress(data[8:], int.from_bytes(data[:8], "little"), "zstd", asbytes=True)
        if text.encode() in data:
            found[f"{file.parts[0]}/{file.name}"] = file.stat().st_mode & 0o777
    return found


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("m.db", "postgresql://me:p@ss/w@db:5432/x", "postgresql://me:<hidden>@db:5432/x"),
        ("m.db", "redis://:hunter2@cache", "redis://:<hidden>@cache"),
        ("m.repo", "https://ghp_abc123@example.org/a.git", "https://<hidden>@example.org/a.git"),
        (
            "m.url",
            "https://example.org/w.h5?v=2&sig=abc%2F&key=k1",
            "https://example.org/w.h5?v=2&sig=<hidden>&key=<hidden>",
        ),
        ("m.dsn", "Server=db;Uid=me;Pwd=hunter2;", "Server=db;Uid=me;Pwd=<hidden>;"),
        ("m.dsn", "Uid=me;Pwd={a;b};", "Uid=me;Pwd={<hidden>};"),
        ("m.db", "mysql://me:12/34@db", "mysql://me:<hidden>@db"),
        ("m.headers", {"X-Api-Key": "abcd", "n": 3}, {"X-Api-Key": "<hidden>", "n": 3}),
        ("m.options", ["Bearer abcdefgh1"], ["Bearer <hidden>"]),
        ("Pipeline.step__password", 123456, "<hidden>"),
        ("m.openai_key", "sk-1", "<hidden>"),
        ("m.secret_id", "abc", "<hidden>"),
    ],
)
def test_a_secret_is_hidden_by_its_name_or_its_form(name, value, shown):
    assert redacted(value, name) == redacted(shown, name) == shown
    assert secrets_in({name: value})
    assert not secrets_in({name: shown})


SPELLED_OUT = [
    "OPENAI_KEY = 'sk-abcdefghij0123456789'",
    "H = {'X-Api-Key': 'abcd'}",
    "D = 'host=db user=me password=abcd'",
    "D = 'Uid=me; Pwd=abcd;'",
    "PASSWORD   = 'abcd'",
    "os.environ.get('DB_PASSWORD', 'abcd')",
]


def test_ordinary_values_and_code_are_no_secrets():
    plain = {
        "tokenizer": "words",
        "max_token": 5,
        "url": "abfs://box@account/a:b",
        "at": "http://db:80/a/b@c",
        "passes": 3,
        "sort_key": "Date",
    }
    assert redacted(plain) == plain
    assert not secrets_in(
        plain | {"sort_key": "customer_id", "api_token": "", "pad_token": "[PAD]", "group_key": "Shop2"}
    )
    reads = (
        "import os\nPASSWORD = os.environ['DB_PASSWORD']\nURL = f'db://me:{PASSWORD}@x'\ndef f(token=''): g(key='name')"
    )
    reads += """
COLOURS = {"pass": "green", "insulin_secretion": "float"}; COLUMNS = ["token", "password", "other"]
PAD_TOKEN, TOKEN_VAR = "[PAD]", 1; unk_token = "UNKNOWN"; SECRET_NAME = "prod/db"; g(a=1, token=os.getenv("T"))
"""
    assert not source_has_secret(reads)
    for line in (
        "DB_PASSWORD = 'abcd'",
        "C = {'api_key': 'abcd'}",
        "U = 'db://me:abcd@x'",
        "token: str = 'abcd'",
        *SPELLED_OUT,
    ):
        assert source_has_secret(f"{reads}\n{line}")


def test_no_secret_reaches_a_run_a_store_a_listing_or_an_export(cli, table):
    fails = "    if alpha > 5: raise ValueError(f'{api_token} is refused by {db}')\n"
    write("m.py", f"{OWN_RIDGE}def build(api_token, db, alpha=1, passwd=''):\n{fails}    return Own(alpha)")
    search = "--tune", "build.passwd=[S3CRET-3,S3CRET-4]", "--tune", "build.alpha=[1,9]", "--inner-folds", 2
    said = [
        cli("cv", *TABLE, *SECRETS, "--grid", "build.passwd=[S3CRET-3,S3CRET-4]", "--folds", 2, "--out", "grid"),
        cli("cv", *TABLE, *SECRETS, *search, "--folds", 2, "--out", "run"),
        cli("cv", *TABLE, *SECRETS, "--set", "build.alpha=9", "--set", "build.api_token=S3CRET-5", code=2),
        cli("train", *TABLE, *SECRETS, *search, "--store", "store"),
        cli("retrain", *TABLE, *SECRETS, *search, "--store", "store"),
        cli("models", "export", "--store", "store", "--out", "exported", "--trust-code"),
        *(cli("models", verb, "--store", "store") for verb in ("list", "history")),
    ]
    assert "<hidden> is refused by postgresql://me:<hidden>@db/x" in said[2].err
    assert (len(said[0].summary["models"]), said[4].summary["status"]) == (3, "unchanged")
    assert not [done for done in said if "S3CRET" in done.out + done.err or "needs a secret" in done.err]
    assert not holders("S3CRET", "grid", "run", "store", "exported")


def test_the_listing_of_an_older_store_hides_its_secrets(cli):
    shutil.copytree(Path(__file__).with_name("format2") / "xgboost", "store")
    manifest = json.loads((path := Path("store/versions/000001/manifest.json")).read_text())
    manifest["settings"]["set"] |= {"m.token": "S3CRET"}
    path.write_text(json.dumps(manifest))
    [listed] = cli("models", "list", "--store", "store").summary["versions"]
    assert listed["settings"]["set"] == {"xgboost.n_estimators": 3, "m.token": "<hidden>"}


@posix_only
@pytest.mark.parametrize(
    ("source", "stored", "exported"),
    [
        (MODULE.format("pass"), "recipes.json", None),
        (MODULE.format("assert api_token[-1] == '1'"), "recipes.json", "model.json"),
        (OWN_RIDGE + "def build(api_token, db):\n m = Own(); m.kept = api_token; return m", "models.bin", "0.skops"),
        (OWN_RIDGE + "import config\ndef build(api_token, db): return Own()", "config.py", "config.py"),
    ],
    ids=["given to a builder", "needed by a builder", "kept by an estimator", "written in an imported file"],
)
def test_a_secret_that_must_be_kept_is_the_owners_alone_and_that_is_said(cli, table, source, stored, exported):
    write("m.py", source)
    write("config.py", "DB_PASSWORD = 'S3CRET-6'")
    trained = cli("train", *TABLE, *SECRETS, "--store", "store", *["--epochs", 1] * ("torch" in source))
    done = cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    assert holders("S3CRET", "store") == {f"store/{stored}": 0o600}
    assert holders("S3CRET", "exported") == ({f"exported/{exported}": 0o600} if exported else {})
    assert any("needs a secret" in each and stored in each for each in trained.summary["warnings"])
    assert f"{exported}' there" in done.err if exported else "secret" not in done.err
    if not exported:
        run_export("table.csv", "plain.csv")
        served = manyfit.load("store", trust_code=True).predict(table).predicted
        np.testing.assert_allclose(pd.read_csv("plain.csv").predicted, served, rtol=1e-5)


SCRIPT = """
from importlib import import_module
from sklearn.base import BaseEstimator, RegressorMixin
from project.util import SHIFT
from project.parts import *
class Own(RegressorMixin, BaseEstimator):
    def fit(self, x, y):
        return self
    def predict(self, x):
        return 0 * x[:, 0] + SHIFT + starred.SHIFT + import_module("project.pl" + "ugin").SHIFT + lazily()
def lazily():
    import lazy
    return lazy.SHIFT
def build(): return Own()
def main():
    import database
if __name__ == "__main__":
    import deployment
    main()
"""


@pytest.mark.processes
def test_only_what_a_model_imports_travels_and_is_kept(cli, table):
    files = {"project/util.py": "SHIFT = 1", "project/parts/starred.py": "SHIFT = 20", "lazy.py": "SHIFT = 300"}
    files |= {"project/__init__.py": "", "project/parts/__init__.py": "__all__ = ['starred']", "m.py": SCRIPT}
    computed = {"project/plugin.py": "from far import SHIFT", "far.py": "SHIFT = 4000"}
    unused = dict.fromkeys(("project/local_settings.py", "database.py", "deployment.py"), "UNUSED = 1")
    for name, text in (files | computed | unused).items():
        write(name, text)
    assert gather(Path("m.py"), "build").files == files
    cli("train", *TABLE, "--store", "store")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    assert not holders("UNUSED", "store", "exported")
    pd.concat([table, table.assign(a=table.a + 1)]).to_csv("table.csv", index=False)
    assert cli("retrain", *TABLE, "--store", "store").summary["current_score"]  # its code ran, as the user's own
    for name in files | computed:
        Path(name).unlink()
    command("exported/predict.py", "table.csv", "plain.csv", cwd=".")
    served = manyfit.load("store", trust_code=True).predict(table)
    assert {*served.predicted, *pd.read_csv("plain.csv").predicted} == {4321}


def patients(rows=300):
    random = np.random.default_rng(0)
    numbers = random.choice(10**9, rows, replace=False)
    return pd.DataFrame(
        {
            "name": [f"Patient Name{number}" for number in range(rows)],
            "ssn": numbers,
            "doctor": random.choice(["Dr Who", "Dr No"], rows),
            "mail": pd.Categorical([f"{number}@mail.example" for number in numbers]),
            "born": pd.Timestamp("1950-01-01") + pd.to_timedelta(numbers, "s"),
            "ward": random.choice([10, 20, 50], rows),
            "blood": random.choice(["A", "B"], rows),
            "note": [
                f"feels {word} said p{'x' * row}" for row, word in enumerate(random.choice(["ill", "ill", "ok"], rows))
            ],
            "dose": random.normal(size=rows),
        }
    )


@pytest.mark.filterwarnings("error")
def test_a_probe_holds_no_training_row_and_still_notices_a_change(tmp_path, monkeypatch):
    frame = patients()
    y = frame.dose + (frame.blood == "A") + frame.ward / 10 + frame.note.str.contains("ill")
    steps = (OneHotEncoder(), ["ward", "blood"]), (TfidfVectorizer(min_df=5), "note"), ("passthrough", ["dose"])
    manyfit.train(make_pipeline(make_column_transformer(*steps), Ridge()), frame, y, store=tmp_path)
    [saved] = Version.read(Store(tmp_path)).artifact(None).stages
    asked = []
    check_probe(saved, lambda rows: asked.append(rows) or saved.arrays["probe"])
    [probe] = asked
    real = [name for name in frame if set(probe[name]) & set(frame[name])]
    assert (real, set(probe.note)) == (["ward", "blood"], {"feels ill said x"})
    assert not any("mail.example" in name for name in probe.mail.cat.categories)
    transform = TfidfVectorizer.transform
    monkeypatch.setattr(TfidfVectorizer, "transform", lambda self, x: 0 * transform(self, x))
    with pytest.raises(manyfit.InputError, match="does not predict what it did"):
        manyfit.load(tmp_path, trust_code=True).predict(frame)


def test_a_wide_table_of_text_costs_a_probe_few_predictions():
    frame, asked = pd.DataFrame(np.random.default_rng(0).choice(["a", "b"], (40, 100))), []
    frame[50] = [f"Name{row % 10}" for row in range(40)]
    rows = made_up_rows(frame, lambda rows: asked.append(1) or np.zeros(8))
    assert (len(asked), set(rows[50]) & set(frame[50])) == (13, set())


def test_made_up_rows_keep_the_form_that_an_estimator_insists_on():
    from scipy.sparse import random as sparse

    for x in (np.random.default_rng(0).random((50, 3, 2), np.float32), sparse(50, 6, 0.5, "csr", random_state=0)):
        rows = made_up_rows(x, lambda rows: np.zeros(8))
        assert (type(rows), rows.shape[1:], rows.dtype) == (type(x), x.shape[1:], x.dtype)
        values, real = (each.data if hasattr(each, "toarray") else each for each in (rows, x))
        assert not np.isin(values, real).any()
    dates = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200).strftime("%Y-%m-%d")})
    assert (
        pd.to_datetime(made_up_rows(dates, lambda rows: pd.to_datetime(rows.day).dt.day.to_numpy()).day).notna().all()
    )
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=200).date})
    assert made_up_rows(days, lambda rows: np.array([day.month for day in rows.day])).day.nunique() == 8
    codes = np.random.default_rng(0).choice([1.5, 7.0], (50, 2))
    assert set(made_up_rows(codes, OneHotEncoder(sparse_output=False).fit(codes).transform).flat) == {1.5, 7.0}
