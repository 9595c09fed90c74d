"""One table as CSV, Excel, Parquet and a frame: the same scores and predictions, from an export too."""

import json
import runpy

import numpy as np
import openpyxl
import pandas as pd
import polars
import pyarrow as pa
import pytest
from lightgbm import LGBMRegressor
from sklearn import compose, impute, linear_model, preprocessing
from sklearn.pipeline import make_pipeline
from xgboost import XGBRegressor

import pipeline
from tests.flows.support import classification_table, run_export

ROWS = 90
COLUMNS = {
    "number": lambda random: random.normal(50, 400, ROWS).round(3),
    "whole": lambda random: random.integers(-5, 2000, ROWS),
    "large": lambda random: random.integers(1, 50, ROWS) * 10**11,
    "gaps": lambda random: np.where(random.random(ROWS) < 0.2, np.nan, random.normal(size=ROWS).round(4)),
    "coded": lambda random: np.where(random.random(ROWS) < 0.2, -200, random.normal(size=ROWS).round(2)),
    "share": lambda random: [f"{each}%" for each in random.integers(1, 999, ROWS) / 10],
    "flag": lambda random: random.random(ROWS) < 0.4,
    "town": lambda random: random.choice(["Bár", "None", "a,b", 'x "y"', None], ROWS),
    "country": lambda random: random.choice(["NA", "EU", "AS"], ROWS),
    "postcode": lambda random: random.choice(["02134", "10001", "00501"], ROWS),
    "size": lambda random: pd.Categorical(random.choice([30, 10, 20], ROWS)),
    "day": lambda random: pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 700, ROWS), "D"),
    "moment": lambda random: pd.Timestamp("2023-01-01") + pd.to_timedelta(random.integers(0, 10**7, ROWS), "s"),
}


def table_of(seed):
    """Every kind of column, in an order and with values that depend on the seed."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({name: COLUMNS[name](random) for name in random.permutation(list(COLUMNS))})
    signal = frame.number / 400 + frame.flag + (frame["size"] == 20) + frame.share.str[:-1].astype(float) / 30
    return frame.assign(y=(signal + random.normal(0, 0.3, ROWS)).round(5))


def save(frame, folder):
    """The table in each kind of file, as its own program would save it."""
    frame.to_csv(folder / "table.csv", index=False)
    frame.to_parquet(folder / "table.parquet")
    book = openpyxl.Workbook()
    book.active.append(list(frame))
    for row in frame.astype(object).where(frame.notna(), None).itertuples(index=False):
        book.active.append(list(row))
    for column in book.active.iter_cols():
        for cell in column[1:] if column[0].value == "share" else ():
            cell.value, cell.number_format = round(float(cell.value[:-1]) / 100, 6), "0.0%"
    book.save(folder / "table.xlsx")
    return [folder / f"table.{suffix}" for suffix in ("csv", "parquet", "xlsx")]


def assert_predicts_alike(cli, store, frame, files, expected, *flags):
    cli("models", "export", "--store", store, "--out", f"{store}-exported", *flags)
    found = {"frame": pipeline.load(store, trust_code=True).predict(frame).predicted}
    found["polars"] = pipeline.load(store, trust_code=True).predict(polars.from_pandas(frame)).predicted
    exported = runpy.run_path(f"{store}-exported/predict.py")["predict"]
    found["export of a frame"] = exported(frame).predicted
    found["export of dicts"] = exported(frame.to_dict("records")).predicted
    for file in files:
        cli("predict", file, "--store", store, "--out", "out.csv", *flags)
        found[file.name] = pd.read_csv("out.csv").predicted
        found[f"export of {file.name}"] = run_export(file, "plain.csv", f"{store}-exported").predicted
    for source, predicted in found.items():
        np.testing.assert_allclose(predicted, expected, rtol=1e-6, atol=1e-6, err_msg=source)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_every_container_gives_the_same_scores_and_predictions(cli, tmp_path, seed):
    frame = table_of(seed)
    files = save(frame, tmp_path)
    expected = None
    for number, source in enumerate([frame, *files, pa.table(frame)]):
        # Text files and sheets have no categorical type.
        settings = {"categorical": "size"} if getattr(source, "suffix", "") in (".csv", ".xlsx") else {}
        settings |= {"missing": -200}
        scores = pipeline.cross_validate("ridge", source, "y", folds=3, **settings).scores.rmse
        pipeline.train("ridge", source, "y", store=f"store{number}", **settings)
        predicted = pipeline.load(f"store{number}").predict(frame).predicted
        expected = expected or (scores, predicted)
        np.testing.assert_allclose(scores, expected[0], rtol=1e-9, err_msg=str(number))
        np.testing.assert_allclose(predicted, expected[1], rtol=1e-9, err_msg=str(number))
    assert np.corrcoef(expected[1], frame.y)[0, 1] > 0.9
    assert_predicts_alike(cli, f"store{3 - seed % 4}", frame, files, expected[1])


def one_hot_pipeline(frame):
    numbers = frame.select_dtypes("number").columns
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), numbers),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), frame.columns.difference(numbers)),
    )
    return make_pipeline(columns, linear_model.Ridge())


@pytest.mark.parametrize(
    ("make", "texts"),
    [
        (one_hot_pipeline, "object"),
        pytest.param(lambda _: LGBMRegressor(min_child_samples=3, verbose=-1), "category", marks=pytest.mark.slow),
        (lambda _: XGBRegressor(n_estimators=9, enable_categorical=True), "category"),
    ],
)
@pytest.mark.filterwarnings("error:.*without a probe")
def test_an_estimator_gets_its_own_types_from_every_container(cli, tmp_path, make, texts):
    frame = table_of(1)
    x = frame.drop(columns=["y", "share", "day", "moment"]).astype(
        dict.fromkeys(["town", "country", "postcode"], texts)
    )
    pipeline.train(make(x), x, frame.y, store="store")
    later = x[x["size"] != 10].reset_index(drop=True)  # whose categories would be numbered otherwise
    expected = make(x).fit(x, frame.y).predict(later)
    assert_predicts_alike(cli, "store", later, save(later, tmp_path), expected, "--trust-code")


@pytest.mark.slow
def test_a_model_and_its_export_keep_the_files_own_spellings(cli, tmp_path):
    random = np.random.default_rng(0)
    mass, y = random.uniform(1, 3000, 40).round(3), random.choice(["=1+1", "-1", "+"], 40)
    written = [f"{each:_.3f} €".replace(".", ",").replace("_", ".") for each in mass]
    days = pd.date_range("2024-01-01", periods=40, freq="9D")
    frame = pd.DataFrame({"a": ["p/q", "r"] * 20, "b": 7, "mass": written, "day": days.strftime("%d.%m.%Y"), "y": y})
    frame.loc[::7, "mass"] = ["#DIV/0!", "..", "-", "nil", "..", "n.a."]
    frame.to_csv("table.csv", sep=";", index=False)
    cli(
        "train",
        "table.csv",
        "--target",
        "y",
        "--by",
        "a",
        "--by",
        "b",
        "--missing",
        "..",
        "--model",
        "logistic",
        "--store",
        "s",
    )
    frame.drop(columns="y").to_csv("later.csv", sep=";", index=False)
    frame.assign(mass=np.where(frame.index % 7, mass, np.nan), day=days).drop(columns="y").to_excel(
        "later.xlsx", index=False
    )
    cli("models", "export", "--store", "s", "--out", "exported")
    answers = []
    for source in ("later.csv", "later.xlsx"):
        cli("predict", source, "--store", "s", "--out", "out.csv")
        answers += [pd.read_csv("out.csv").iloc[:, 4:8], run_export(source, "plain.csv").iloc[:, 4:8]]
    for answer in answers[1:]:
        pd.testing.assert_frame_equal(answer, answers[0])
    assert set(answers[0].predicted) == {"'=1+1", "-1", "+"}
    cli("predict", "later.csv", "--store", "s", "--out", "out.parquet")
    assert set(pd.read_parquet("out.parquet").predicted) == {"=1+1", "-1", "+"}
    assert cli("models", "export", "--store", "s", "--out", "one", "--by", r"p\/q/7").summary["groups"] == 1


def test_a_sheets_percentages_stay_fractions_for_a_model_that_learnt_fractions(cli, tmp_path):
    frame = table_of(0)[["share", "y"]]
    sheet = save(frame, tmp_path)[2]
    pipeline.train("ridge", fractions := pd.read_excel(sheet), "y", store="store")
    cli("predict", sheet, "--store", "store", "--out", "out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").predicted, pipeline.load("store").predict(fractions).predicted)
    pipeline.train("ridge", sheet, "y", store="store")
    with pytest.warns(UserWarning, match="look like 0.27"):
        pipeline.load("store").predict(fractions)


def test_a_polars_frame_of_numbers_keeps_its_names_and_guards():
    frame = table_of(0)[["number", "y"]]
    x = polars.from_pandas(frame.assign(id=range(ROWS), leak=2 * frame.y))
    with pytest.warns(UserWarning, match="'leak' nearly copies") as caught:
        result = pipeline.cross_validate("ridge", x, "y", folds=2)
    assert (len(caught), result.summary["columns"]["id"]) == (1, "left out: row counter")
    with pytest.raises(pipeline.InputError, match="still holds the target"):
        pipeline.cross_validate("ridge", x, x["y"])


@pytest.mark.parametrize("form", ["frame", "array", "masked"])
def test_missing_codes_reach_an_estimator_as_nan(form):
    frame = table_of(2)
    x, model = frame[["coded", "number"]], make_pipeline(impute.SimpleImputer(), linear_model.Ridge())
    given = {"frame": x, "array": x.to_numpy(), "masked": np.ma.masked_equal(x.to_numpy(), -200)}[form]
    splits, codes = [(np.arange(60), np.arange(60, ROWS))], () if form == "masked" else -200
    result = pipeline.cross_validate(model, given, frame.y, cv=splits, missing=codes)
    clean = x.replace(-200, np.nan)
    np.testing.assert_allclose(result.predictions.predicted, model.fit(clean[:60], frame.y[:60]).predict(clean[60:]))


def sheet_of(frame, path, **formats):
    with pd.ExcelWriter(path) as book:
        frame[::-1].to_excel(book, sheet_name="old", index=False)
        frame.to_excel(book, sheet_name="now", index=False)
        book.book["old"].sheet_state = "hidden"
        book.book.active = 1
        for header, *cells in book.book["now"].iter_cols():
            for cell in cells:
                cell.number_format = formats.get(header.value, cell.number_format)
    return path


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_fractions_stay_fractions_when_a_retrained_sheet_passes_200_percent(cli, tmp_path):
    frame = pd.DataFrame({"share": np.random.default_rng(0).permutation(ROWS) / 30}).eval("y = 5 * share + 0.01")
    pipeline.train("ridge", frame[frame.share < 1.5], "y", store="store")
    for rows in (70, ROWS):
        sheet = sheet_of(frame[:rows], tmp_path / "table.xlsx", share="0%")
        assert (
            cli("retrain", sheet, "--target", "y", "--model", "ridge", "--store", "store").summary["status"]
            == "promoted"
        )
        np.testing.assert_allclose(pipeline.load("store").predict(frame).predicted, frame.y, atol=0.2)


def test_a_sheets_percentages_are_not_fractions_for_a_model_that_learnt_points(cli, tmp_path):
    frame = pd.DataFrame({"share": np.random.default_rng(0).permutation(ROWS) + 0.5}).eval("y = 5 * share")
    pipeline.train(linear_model.Ridge(), frame, "y", store="store")
    sheet = sheet_of(frame / 100, tmp_path / "table.xlsx", share="0%")
    assert "one unit" in cli("predict", sheet, "--store", "store", "--out", "out.csv", code=2).err
    cli("models", "export", "--store", "store", "--out", "exported")
    with pytest.raises(SystemExit, match="one unit"):
        run_export(sheet, "plain.csv")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_sheets_numbers_keep_their_spelling_as_labels(cli, tmp_path):
    kind = np.arange(ROWS) % 3
    frame = pd.DataFrame(
        {"dose": np.array([1.125, 2.375])[np.arange(ROWS) % 2], "rate": np.array([0.05, 0.1, 0.2])[kind]}
    )
    frame = frame.assign(postcode=np.where(np.arange(ROWS) < 48, 2134, 501), y=frame.dose + kind**2)
    sheet = sheet_of(frame, tmp_path / "table.xlsx", rate="0%", postcode="00000")
    settings = {"by": ["dose", "postcode"], "categorical": "rate", "task": "regression", "set": {"ridge.alpha": 1e-9}}
    pipeline.train("ridge", sheet, "y", store="store", **settings)
    cli("models", "export", "--store", "store", "--by", "2.375/02134", "--out", "one")
    cli("models", "export", "--store", "store", "--out", "all")
    cli("predict", sheet, "--store", "store", "--out", "out.csv")
    for predicted in (pd.read_csv("out.csv").predicted, run_export(sheet, "plain.csv", "all").predicted):
        np.testing.assert_allclose(predicted, frame.y, atol=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("labels", "dtype", "missing"),
    [
        ([2**60, 2**60 + 1, 2**60 + 2], "int64", ()),
        ([2**60, 2**60 + 1, None], "category", ()),
        ([1, 2, "3+"], "category", ()),
        ([1, 2, "3+"], "object", ()),
        (["1.1", "1.10", "UNK"], "str", "UNK"),
    ],
)
def test_labels_that_look_like_numbers_stay_apart(cli, tmp_path, labels, dtype, missing):
    kind = np.arange(ROWS) % 3
    frame = pd.DataFrame({"label": pd.Series([labels[each] for each in kind], dtype=object).astype(dtype)})
    is_mixed = "3+" in labels
    model = make_pipeline(preprocessing.OneHotEncoder(), linear_model.LinearRegression())
    if is_mixed or dtype == "category":
        model = make_pipeline(preprocessing.FunctionTransformer(pd.get_dummies, kw_args={"dummy_na": True}), model[-1])
    pipeline.train(model, frame, kind**2 + 0.5, store="store", task="regression", missing=missing)
    frame.astype(object).assign(row=1).to_csv("table.csv", index=False)
    cli("predict", "table.csv", "--store", "store", "--out", "out.csv", "--trust-code")
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    loaded = pipeline.load("store", trust_code=True)
    for found in (
        pd.read_csv("out.csv"),
        run_export("table.csv", "plain.csv"),
        loaded.predict(frame.convert_dtypes()),
    ):
        np.testing.assert_allclose(found.predicted, kind**2 + 0.5, atol=1e-6)


def test_intervals_are_not_taken_from_their_text(cli):
    frame = pd.DataFrame({"band": pd.cut(np.arange(ROWS), 3)})
    model = make_pipeline(preprocessing.FunctionTransformer(pd.get_dummies), linear_model.Ridge())
    pipeline.train(model, frame, np.arange(ROWS) / 7, store="store")
    frame.to_csv("table.csv", index=False)
    assert (
        "intervals" in cli("predict", "table.csv", "--store", "store", "--out", "out.csv", "--trust-code", code=2).err
    )


def test_a_lazy_polars_frame_keeps_its_large_integers():
    kind = np.arange(ROWS) % 3
    frame = polars.LazyFrame({"label": [[2**60, 2**60 + 1, None][each] for each in kind], "y": kind**2 + 0.5})
    settings = {"categorical": "label", "task": "regression", "folds": 2}
    assert pipeline.cross_validate("ridge", frame, "y", **settings).scores.r2.min() > 0.98


def test_an_export_reads_a_file_as_it_was_really_saved(cli, table, tmp_path, capsys):
    cli("train", "table.csv", "--target", "y", "--model", "ridge", "--store", "store")
    cli("models", "export", "--store", "store", "--out", "exported")
    expected = pipeline.load("store").predict(table).predicted
    body = table.rename(columns=str.upper).to_csv(index=False, sep=";")
    (tmp_path / "saved.csv").write_text(f"Readings of March\n\n{body}\n\n", encoding="utf-8-sig")
    np.testing.assert_allclose(run_export("saved.csv", "plain.csv").predicted, expected)
    assert "Warning: Skipped the text above the header" in capsys.readouterr().err

    others = {"day": pd.Timestamp("2020-01-01"), "is_open": True, "tags": [["a"]] * len(table)}
    table.assign(**others).to_parquet("saved.parquet")
    written = run_export("saved.parquet", "plain.csv.gz")
    np.testing.assert_allclose(written.predicted, expected)
    assert written.day[0] == "2020-01-01"

    table.to_csv("commas.csv", sep=";", decimal=",", index=False)
    with pytest.raises(SystemExit, match=r"--decimal.*This script has no flags"):
        run_export("commas.csv", "plain.csv")


@pytest.mark.parametrize("how", ["savetxt", "numbered", "named", "parquet"])
def test_an_export_of_an_arrays_model_predicts_every_row_however_it_was_saved(cli, table, how):
    x = table[["a", "b", "c"]].to_numpy()
    pipeline.train(linear_model.Ridge(), x, table.y.to_numpy(), store="store")
    cli("models", "export", "--store", "store", "--out", "exported")
    name = "rows.parquet" if how == "parquet" else "rows.csv"
    {
        "savetxt": lambda: np.savetxt(name, x, delimiter=","),
        "numbered": lambda: pd.DataFrame(x).to_csv(name, index=False),
        "named": lambda: table[["a", "b", "c"]].to_csv(name, index=False),
        "parquet": lambda: table[["a", "b", "c"]].set_axis(np.arange(len(x)) ** 2).to_parquet(name),
    }[how]()
    np.testing.assert_allclose(run_export(name, "plain.csv").predicted, linear_model.Ridge().fit(x, table.y).predict(x))


def test_rows_may_come_as_a_web_service_has_them(tmp_path):
    frame = classification_table()
    pipeline.train("logistic", frame, "kind", store=tmp_path)
    model, rows = pipeline.load(tmp_path), frame.drop(columns="kind")[:3]
    wanted = model.predict(rows).proba_bee.tolist()
    records = json.loads(rows.to_json(orient="records", double_precision=15))
    assert records[0]["a"] is None
    assert model.predict(records).proba_bee.tolist() == pytest.approx(wanted)
    assert [model.predict(each).proba_bee.item() for each in records] == pytest.approx(wanted)
    assert model.predict(rows.iloc[2]).proba_bee.to_dict() == pytest.approx({2: wanted[2]})
    with pytest.raises(pipeline.InputError, match="no column 'site'"):
        model.predict({"a": 1, "b": 2})


def test_a_loaded_model_refuses_a_path_with_the_remedy(table, tmp_path):
    pipeline.train("ridge", table, "y", store=tmp_path / "store")
    with pytest.raises(pipeline.InputError, match="Read the file with pandas"):
        pipeline.load(tmp_path / "store").predict("table.csv")
