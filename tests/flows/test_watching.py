"""The gate's first question: spoiled tables are kept out, and seasons, holidays and corrections are not."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, roc_auc_score

import pipeline
from pipeline.cluster.inline import open_inline
from tests.flows.support import ROOT, regression_table

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def days(count=260):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"day": range(count), "temp": random.uniform(0, 30, count), "x": random.normal(size=count)})
    return frame.assign(y=100 + frame.temp + 5 * frame.x + random.normal(0, 3, count))


def kinds(frame):
    return frame.assign(y=np.select([frame.y > 125, frame.y > 112], ["high", "mid"], "low"))


def newest(frame, count, **changes):
    is_new = frame.day > frame.day.max() - count
    return frame.assign(**{name: frame[name].mask(is_new, value) for name, value in changes.items()})


def reverse(frame):
    return frame.y.replace({"high": "low", "low": "high"})


TABLE, KINDS = days(), kinds(days())
SPOILED = {
    "fahrenheit": (TABLE.assign(temp=1.8 * TABLE.temp + 32), "values of 'temp' lie outside"),
    "fahrenheit lately": (newest(TABLE, 60, temp=1.8 * TABLE.temp + 32), "on 60 new rows"),
    "swapped": (TABLE.rename(columns={"temp": "x", "x": "temp"}), "'x', 'temp' lie outside"),
    "emptied": (TABLE.assign(x=np.nan), "'x', which the current model uses, is empty"),
    "emptied lately": (newest(TABLE, 60, x=np.nan), "'x' is empty or zero in the new rows"),
    "zeroed lately": (newest(TABLE, 60, temp=0), "'temp' is empty or zero"),
    "constant": (TABLE.assign(temp=15.0), "'temp' has become a constant"),
    "shrunk": (TABLE.assign(temp=TABLE.temp / 1000), "'temp' are tiny"),
    "gone": (TABLE.drop(columns="x"), "no column 'x'"),
    "text": (TABLE.assign(x=np.where(TABLE.x > 0, "up", "down")), "cannot read it"),
    "zeros": (newest(TABLE, 60, y=0), "'y' = 0"),
    "a few zeros": (newest(TABLE, 4, y=0), "'y' = 0"),
    "old zeros": (TABLE.assign(y=TABLE.y.mask(TABLE.day.between(50, 54), 0)), "'y' = 0"),
    "misjoined lately": (newest(TABLE, 60, y=TABLE.y.shift(7)), "60 new rows"),
    "reversed": (KINDS.assign(y=reverse(KINDS)), "old rows with their old label"),
    "reversed lately": (newest(KINDS, 60, y=reverse(KINDS)), "60 new rows"),
    "one class lately": (newest(KINDS, 60, y="mid"), "0 of 60 new rows have the class"),
    "class gone": (KINDS[KINDS.y != "high"], "no row has the class 'high'"),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """By whether their target is a number. Tests leave them as they are."""
    folder = tmp_path_factory.mktemp("stores")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.execution.session.open_cluster", lambda *_: open_inline())
        pipeline.train("ridge", TABLE[:200], "y", time="day", metric="mae", store=folder / "numbers")
        pipeline.train("logistic", KINDS[:200], "y", time="day", store=folder / "kinds")
    return {True: folder / "numbers", False: folder / "kinds"}


def tried(stores, frame):
    return pipeline.retrain(None, frame, store=stores[frame.y.dtype.kind == "f"], dry_run=True)


@pytest.mark.parametrize("name", SPOILED)
def test_a_spoiled_table_is_kept_out_before_any_fit(stores, name):
    frame, words = SPOILED[name]
    summary = tried(stores, frame)
    assert (summary["status"], summary["test"]) == ("kept", "table")
    assert words in summary["alarm"]
    assert [each["fits"] for each in summary["models"].values()] == [0]


@pytest.mark.parametrize(
    "frame",
    [
        TABLE,
        KINDS,
        TABLE[40:],
        newest(TABLE, 60, y=TABLE.y + 5),
        TABLE.assign(y=1.005 * TABLE.y),
        KINDS.assign(y=KINDS.y.mask(KINDS.day % 40 == 0, "high")),
    ],
    ids=["numbers", "kinds", "window", "a new level", "revised", "corrected"],
)
def test_a_sound_table_gets_in(stores, frame):
    summary = tried(stores, frame)
    assert (summary["status"], summary["alarm"], summary["live"]["rows"]) == ("promoted", None, 60)


def test_live_is_the_serving_models_score_on_the_new_rows_beside_its_baseline(stores, cli):
    shutil.copytree(stores[True], "store")
    new = TABLE[200:]
    score = mean_absolute_error(new.y, pipeline.load("store").predict(new).predicted)
    baseline = (new.y - TABLE.y[:200].median()).abs().mean()
    summary = pipeline.retrain(None, TABLE[150:], store="store")
    assert summary["live"] == pytest.approx({"rows": 60, "score": score, "baseline": baseline})
    assert f"On 60 new rows, the model that was serving had mae {score:#.4g}, and the baseline" in repr(summary)
    assert len(repr(summary).splitlines()) < 7
    assert cli("models", "history", "--store", "store").summary["decisions"][-1]["live"] == summary["live"]
    assert f"{baseline:#.4g}" in cli("models", "history", "--store", "store", as_json=False).out


def test_the_alarm_gives_the_command_that_accepts_the_table(cli):
    TABLE[:200].to_csv("t.csv", index=False)
    cli("train", "t.csv", "--target", "y", "--model", "ridge", "--set", "ridge.alpha=2", "--store", "s")
    TABLE.assign(y=100 * TABLE.y, invoice=TABLE.y).to_csv("t.csv", index=False)
    [alarm] = cli("retrain", "t.csv", "--store", "s", "--strict", code=3).summary["warnings"]
    trained = cli(*shlex.split(alarm.split("`")[1])[1:]).summary
    assert (trained["version"], trained["settings"]["set"]) == (2, {"ridge.alpha": 2})
    assert trained["columns"]["invoice"].startswith("left out")
    assert cli("retrain", "t.csv", "--store", "s", "--strict").summary["status"] == "unchanged"


@pytest.mark.parametrize("is_first", [True, False])
def test_a_table_that_is_spelled_otherwise_is_the_same_table(cli, is_first):
    def write(rows, is_continental):
        options = {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y"} if is_continental else {}
        rows.rename(columns=str.upper if is_continental else str).to_csv("t.csv", index=False, **options)

    frame = TABLE.round(2).assign(day=pd.Timestamp("2024-01-01") + pd.to_timedelta(TABLE.day, "D"))
    write(frame[:200], is_first)
    cli("train", "t.csv", "--target", "y", "--model", "ridge", "--shuffle", "--store", "s")
    found = []
    for is_continental in (True, False):
        write(frame, is_continental)
        found.append(cli("retrain", "t.csv", "--store", "s", "--dry-run", "--strict").summary["live"])
    assert found[0] == pytest.approx(found[1])
    assert found[0]["rows"] == 60


def test_shuffled_labels_of_a_rare_class_are_seen_whatever_the_headline(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(6000, 3)), columns=list("abc"))
    frame["y"] = np.where(random.random(6000) < 1 / (1 + np.exp(3.6 - 0.8 * frame.a)), "yes", "no")
    pipeline.train("logistic", frame, "y", metric="accuracy", store=tmp_path)
    assert pipeline.retrain(None, frame.assign(y=random.permutation(frame.y)), store=tmp_path)["alarm"]
    assert roc_auc_score(frame.y == "yes", pipeline.load(tmp_path).predict(frame).proba_yes) > 0.7
    found_late = frame.y.mask(frame.index.isin(frame.a.nlargest(600).index[::15]), "yes")
    assert pipeline.retrain(None, frame.assign(y=found_late), store=tmp_path)["status"] == "promoted"


def test_a_history_that_is_shifted_or_partly_shuffled_is_kept_out(tmp_path):
    frame = regression_table(1000)
    pipeline.train("ridge", frame, "y", store=tmp_path)
    labels = [frame.y + 0.8, frame.y.mask(frame.index % 5 == 0, frame.y.shift(-1)), frame.y + 0.05]
    found = [pipeline.retrain(None, frame.assign(y=y), store=tmp_path, dry_run=True)["status"] for y in labels]
    assert found == ["kept", "kept", "promoted"]


def test_a_category_that_the_serving_pipeline_rejects_is_learnt(tmp_path):
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    model = make_pipeline(OneHotEncoder(), Ridge())
    frame = pd.DataFrame({"site": list("pq" * 60 + "pqr" * 20)}).assign(y=lambda rows: rows.site.map(ord) + TABLE.x / 9)
    pipeline.train(model, frame[:120], "y", shuffle=True, store=tmp_path)
    summary = pipeline.retrain(model, frame, store=tmp_path)
    assert (summary["status"], "unknown categories" in summary["warnings"][0]) == ("promoted", True)
    assert pipeline.load(tmp_path).predict(frame[-1:]).predicted.item() == pytest.approx(ord("r"), abs=0.2)


@pytest.mark.parametrize(
    ("spoiled", "words"),
    [
        (TABLE, None),
        (newest(TABLE, 60, y=230 - TABLE.y), "on 40 new rows"),
        (TABLE.assign(temp=TABLE.temp.mask((TABLE.day >= 200) & (TABLE.day % 3 == 0), TABLE.temp + 32)), "'temp'"),
    ],
    ids=["sound", "in the rows that it reads", "in the others"],
)
def test_a_rejected_category_hides_no_spoiled_rows(tmp_path, spoiled, words):
    from sklearn.compose import make_column_transformer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder

    model = make_pipeline(make_column_transformer((OneHotEncoder(), ["site"]), remainder="passthrough"), Ridge())
    frame = spoiled.assign(site=np.select([(TABLE.day >= 200) & (TABLE.day % 3 == 0), TABLE.x > 0], ["r", "p"], "q"))
    pipeline.train(model, frame[:200], "y", drop="day", shuffle=True, store=tmp_path)
    summary = pipeline.retrain(model, frame, store=tmp_path)
    assert summary["status"] == ("kept" if words else "promoted")
    assert (words or "") in (summary["alarm"] or "")


def test_a_column_that_is_given_up_hides_no_other_unit(stores):
    def night(frame):
        return pipeline.retrain(None, frame.drop(columns="x"), drop="x", store=stores[True], dry_run=True)

    assert night(TABLE)["test"] != "table"
    assert "'temp' lie outside" in night(newest(TABLE, 60, temp=1.8 * TABLE.temp + 32))["alarm"]


@pytest.mark.parametrize("model", ["auto", "tabular"])
def test_another_unit_is_kept_out_though_the_model_does_not_extrapolate(tmp_path, model):
    sales = pd.read_csv(ROOT / "flows/sales.csv")
    pipeline.train(model, sales[sales.day < "2026-04-24"], "sales", time="day", store=tmp_path)

    def alarm(since):
        temperature = sales.temperature.mask(sales.day >= since, 1.8 * sales.temperature + 32)
        return pipeline.retrain(None, sales.assign(temperature=temperature), store=tmp_path, dry_run=True)["alarm"]

    assert "a row has 'temperature' = " in alarm("2026-04-24")
    assert "a row has 'temperature' = " in alarm("2026-04-28")
    assert alarm("2027") is None


def test_a_feature_that_grows_out_of_range_is_no_other_unit_but_one_that_jumps_there_is(tmp_path):
    frame = days(160).eval("size = day + x").eval("y = y + 0.15 * size")
    pipeline.train("forest", frame[:80], "y", time="day", store=tmp_path)
    grown, jumped = (
        pipeline.retrain(None, rows, store=tmp_path, dry_run=True) for rows in (frame, frame.drop(range(80, 125)))
    )
    assert (grown["status"], grown["alarm"]) == ("promoted", None)
    assert "'size' = " in jumped["alarm"]


@pytest.mark.parametrize("place", range(4))
def test_one_odd_row_is_no_other_unit_wherever_it_stands_in_its_day(stores, place):
    day = TABLE[200:204].assign(day=200)
    is_odd = np.arange(4) == place
    day = day.assign(temp=day.temp.mask(is_odd, 70), y=(100 + 70 + 5 * day.x + 15).where(is_odd, day.y))
    assert tried(stores, pd.concat([TABLE[:200], day]))["status"] == "promoted"


def test_a_holiday_passes_and_a_day_of_zeros_does_not(tmp_path):
    random = np.random.default_rng(0)
    frame = pd.MultiIndex.from_product([range(71), list("pqrstu")], names=["day", "shop"]).to_frame(index=False)
    frame["weekend"] = (frame.day % 7 > 4).astype(float)
    frame["y"] = 100 - 60 * frame.weekend + random.normal(0, 1, len(frame))
    pipeline.train("ridge", frame[frame.day < 70], "y", by="shop", time="day", store=tmp_path)
    monday = [newest(frame, 1, y=frame.y - 58), newest(frame, 1, y=0)]
    summaries = [pipeline.retrain(None, each, store=tmp_path, dry_run=True) for each in monday]
    assert [each["status"] for each in summaries] == ["promoted", "kept"]
    assert summaries[0]["live"]["score"] > 50
    assert ["times its usual one, so check them" in each["reason"] for each in summaries] == [True, False]
    assert "check them" not in pipeline.retrain(None, frame, store=tmp_path, dry_run=True)["reason"]
    one = pipeline.retrain(None, frame.assign(y=frame.y.mask(frame.index == len(frame) - 1, 0)), store=tmp_path)
    assert [by for by, each in one["groups"].items() if each["status"] == "kept"] == ["u"]


@pytest.mark.parametrize(
    "rewrite",
    [lambda rows: rows.round(2)[::-1], lambda rows: rows.round(1), lambda rows: rows.astype("float32")],
    ids=["rounded and reordered", "rounded hard", "recast"],
)
@pytest.mark.parametrize("as_array", [False, True])
def test_rounded_rows_are_still_old(tmp_path, rewrite, as_array):
    from sklearn.neighbors import KNeighborsRegressor

    def night(rows):
        x = rows[list("abc")].to_numpy() if as_array else rows[list("abc")]
        return pipeline.retrain(KNeighborsRegressor(1), x, rows.y.to_numpy(), store=tmp_path)

    frame = regression_table(350) + np.random.default_rng(0).uniform(0, 1e-4, (350, 4))
    night(frame[:300])
    summary = night(rewrite(frame))
    assert (summary["status"], summary["live"]["rows"], summary["held_out"]["rows"]) == ("promoted", 50, 25)
    assert summary["current_score"] > 0.5  # on its own training rows it makes no error at all


@pytest.mark.parametrize("form", ["sparse", "categories"])
def test_new_rows_are_not_taken_for_old_ones_that_have_gone_for_sharing_a_label(tmp_path, form):
    from scipy import sparse
    from sklearn.linear_model import LogisticRegression

    codes = np.random.default_rng(0).integers(0, 30, (300, 4))
    y, is_sparse = np.where(codes[:, 0] < 15, "low", "high"), form == "sparse"
    x = (
        sparse.csr_matrix(codes - 15.0)
        if is_sparse
        else pd.DataFrame(codes.astype(str), columns=list("abcd")).radd("k")
    )
    model = LogisticRegression() if is_sparse else "logistic"
    pipeline.train(model, x[:200], y[:200], store=tmp_path)
    assert pipeline.retrain(model, x[100:], y[100:], store=tmp_path)["live"]["rows"] == 100


def test_a_model_that_memorised_rewritten_rows_is_not_its_rivals_judge(tmp_path):
    frame, settings = regression_table(300), {"set": {"knn.n_neighbors": 1}, "store": tmp_path}
    pipeline.train("knn", frame, "y", **settings)
    summary = pipeline.retrain(None, frame.assign(c=frame.c + 0.15), store=tmp_path)
    assert (summary["status"], summary["test"]) == ("promoted", "recorded lead")


def test_rounded_rows_that_a_search_saw_never_judge(tmp_path):
    from pipeline.store.model_store import Store
    from pipeline.store.model_version import Version

    frame = regression_table(330)
    pipeline.train("ridge", frame[:300], "y", tune={"ridge.alpha": [1, 2]}, inner_folds=2, store=tmp_path)
    searched = len(Version.read(Store(tmp_path)).search.rows)
    for rows in (frame[:305].round(3), frame.round(2)):
        assert pipeline.retrain(None, rows, store=tmp_path)["status"] == "promoted"
        history = Version.read(Store(tmp_path)).history(None)
        assert history.was_searched.sum() == searched == 240
        assert not (history.was_searched & history.was_held).any()
