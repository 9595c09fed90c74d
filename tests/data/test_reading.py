import bz2
import csv
import gzip
import io
import lzma
import zipfile
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.data.io import csv as csv_reader
from pipeline.data.io.read import read_pieces
from pipeline.errors import InputError
from pipeline.spec.settings import Reading
from tests.data.tables import read, saved

CLEAN = "zip,kind,price\n02134,None,1.50\n10001,NA,\n"
EXPECTED = {"zip": ["02134", "10001"], "kind": ["None", "NA"], "price": ["1.50", ""]}


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in ";\t|"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 1),
        CLEAN.rstrip("\n"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("zip,kind", " zip , kind"),
        CLEAN.replace(",None", ', "None"'),
    ],
)
def test_text_is_read_verbatim(tmp_path, content):
    frame, said = read(saved(tmp_path, content))
    assert (frame.to_dict("list"), said) == (EXPECTED, "")


@pytest.mark.parametrize("title", ["Prices\n\n", "Prices,,\n,,\n", "# Prices; May\n# Source: us\n"])
def test_a_title_is_skipped_and_reported(tmp_path, title):
    frame, said = read(saved(tmp_path, title + CLEAN))
    assert frame.to_dict("list") == EXPECTED
    assert "Prices" in said


def test_skip_rows_overrules_the_search(tmp_path):
    assert read(saved(tmp_path, "a,b,c\n" + CLEAN), skip_rows=1)[0].to_dict("list") == EXPECTED


def test_decimal_commas_do_not_hide_a_semicolon(tmp_path):
    frame, _ = read(saved(tmp_path, "a;b\n" + "1,5;2,5\n" * 30))
    assert frame.iloc[0].to_dict() == {"a": "1,5", "b": "2,5"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n\n3,4,5\n6,7\n", "Line 4 has 3 fields"),
        ("a;b;c\n1,5;2;3\n4;5\n6,5;7;8\n", "Line 3 has 2 fields"),
        ("a,b\n1,2\n" + "3,4,5\n" * 50, "Line 3 has 3 fields"),
        ("a,b\n1,2\n" + "3,4,5,6,7\n" * 50, "look like data"),
        ('a,b\n1,"two\n3,4\n5,6\n', "Line 2 has a quote"),
        ('a,b\n1,"two\n3,"four\n5,6\n', "Line 2 has a quote"),
        ('a,b\n1,2\n3,"four\n', "Line 3 has a quote"),
        ("", "empty"),
        ("a,b\né,1\n".encode("cp1252"), "--encoding"),
        ("a,b\n1,2\n".encode("utf-16-le"), "--encoding"),
    ],
)
def test_a_broken_file_is_never_read_in_part(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding(tmp_path, encoding):
    frame, _ = read(saved(tmp_path, "café,b\né,1\n".encode(encoding)), encoding=encoding)
    assert frame.to_dict("list") == {"café": ["é"], "b": ["1"]}


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("table.csv", content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("gz", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", zipped),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_files_and_truncated_ones(tmp_path, suffix, compress):
    content = compress(CLEAN.encode())
    assert read(saved(tmp_path, content, f"t.csv.{suffix}"))[0].to_dict("list") == EXPECTED
    with pytest.raises(InputError, match="Cannot read"):
        read(saved(tmp_path, content[:-12], f"t.csv.{suffix}"))


def test_paths_are_literal_and_a_typo_gets_the_nearest(tmp_path):
    saved(tmp_path, "other\n1\n", "sales1.csv")
    assert list(read(saved(tmp_path, CLEAN, "sales[1].csv"))[0]) == list(EXPECTED)
    with pytest.raises(InputError, match=r"Did you mean '.*sales1\.csv'"):
        read(tmp_path / "sale1.csv")


def test_empty_and_repeated_headers_are_renamed(tmp_path):
    frame, said = read(saved(tmp_path, ",a,a,a_3\n0,1,2,3\n"))
    assert list(frame) == ["Unnamed: 0", "a", "a_3_", "a_3"]
    assert "'a_3_'" in said


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.lists(st.text('a1,"\n\ré', max_size=4), min_size=2, max_size=2), max_size=12),
    st.integers(1, 30),
    st.integers(1, 5),
)
def test_any_cells_survive_any_blocks_and_pieces(tmp_path_factory, rows, block, piece):
    rows = [["k", *row] for row in rows]
    text = io.StringIO()
    csv.writer(text).writerows([["a", "b", "c"], *rows])
    path = saved(tmp_path_factory.getbasetemp(), text.getvalue())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv_reader, "_BLOCK_CHARACTERS", block)
        patch.setattr(csv_reader, "HEAD_ROWS", 2)
        pieces = list(read_pieces(Reading(data=path), pytest.fail, piece))
    assert [list(row.values()) for row in pa.concat_tables(pieces).to_pylist()] == rows
    assert all(len(each) == piece for each in pieces[:-1])


def test_parquet_keeps_types_and_partition_text(tmp_path):
    for number, zip_code in [(10, "02134"), (2, "02134"), (0, "a%2Fb")]:
        (folder := tmp_path / f"zip={zip_code}").mkdir(exist_ok=True)
        frame = pd.DataFrame({"n": [number], "kind": pd.Categorical([f"k{number}"])})
        frame.to_parquet(folder / f"part.{number}.parquet")
    (tmp_path / "_SUCCESS").touch()
    expected = {"n": [2, 10, 0], "kind": ["k2", "k10", "k0"], "zip": ["02134", "02134", "a/b"]}
    assert read(tmp_path)[0].to_dict("list") == expected
    assert pa.concat_tables(read_pieces(Reading(data=tmp_path), pytest.fail, 2)).to_pydict() == expected
    with pytest.raises(InputError, match="--separator would do nothing"):
        read(tmp_path, separator=";")
    pd.DataFrame({"other": [1]}).to_parquet(tmp_path / "stray.parquet")
    with pytest.raises(InputError, match="differ in"):
        read(tmp_path)


def test_excel(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["Report"], [], ["zip", "day", "price"], [2134, datetime(2024, 2, 1), 1.5], [], [10001, None, 2]]:
        workbook.active.append(row)
    workbook.active["A4"].number_format = "00000"
    workbook.create_sheet("Notes").append(["note"])
    workbook.save(path := tmp_path / "book.xlsx")
    frame, said = read(path)
    assert frame.to_dict("list") == {"zip": ["02134", "10001"], "day": ["2024-02-01", ""], "price": ["1.5", "2"]}
    assert "'Notes', give --sheet" in said
    assert list(read(path, sheet="Notes")[0]) == ["note"]
    with pytest.raises(InputError, match="Did you mean 'Notes'"):
        read(path, sheet="note")


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.xls"])
def test_a_file_that_is_not_what_its_name_says(tmp_path, name):
    with pytest.raises(InputError, match=name):
        read(saved(tmp_path, CLEAN, name))
