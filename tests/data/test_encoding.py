import hashlib
import struct

import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from pipeline.data.features import by_values, encode
from pipeline.data.row_hashes import row_digests
from pipeline.errors import InputError
from pipeline.spec.settings import Reading
from tests.data.tables import build, cycled, measurements

TEXT = measurements(
    n=cycled(["1,5", "1.040", ""]),
    day=cycled(["13/01/2024", "01/02/2024"]),
    zip=cycled(["02134", "10001"]),
    size=cycled(["1", "2", "NA"]),
    flag=cycled(["TRUE", "FALSE"]),
    shop=cycled(["7", "8"]),
)
TYPED = measurements(
    shop=cycled([7.0, 8.0]),
    flag=cycled([True, False]),
    size=cycled([1.0, 2.0, None]),
    zip=cycled([2134, 10001]),
    day=pd.to_datetime(cycled(["2024-01-13", "2024-02-01"])),
    n=cycled([1.5, 1040, None]),
)


@pytest.fixture(scope="module")
def trained():
    return build(TEXT, categorical="size", by="shop")[0]


@pytest.mark.parametrize("frame", [TEXT, TYPED, pa.table(TYPED)], ids=["text", "typed", "arrow"])
def test_prediction_reads_what_training_read_row_by_row(trained, frame):
    for start, stop in [(0, 60), (0, 1), (1, 2), (2, 3), (3, 3)]:
        features = encode(frame[start:stop], trained.schema)
        assert_array_equal(features.numbers, trained.features.numbers[start:stop])
        assert_array_equal(features.codes, trained.features.codes[start:stop])
    assert by_values(frame, trained.schema).tolist() == cycled(list(trained.members))


def test_problems_name_the_column_and_the_row_of_the_file(trained):
    with pytest.raises(InputError, match="no column 'zip'"):
        encode(TEXT.drop(columns="zip"), trained.schema)
    with pytest.raises(InputError, match="'n' has 'many' in data row 1002"):
        encode(TEXT.assign(n=cycled(["1", "many"])), trained.schema, first_row=1000)


def test_another_spelling_is_refused_until_it_is_named():
    schema = build(measurements(n=cycled(["1.5", "2"])))[0].schema
    later = measurements(1, n=["1,040"])
    with pytest.raises(InputError, match="--decimal"):
        encode(later, schema)
    assert [encode(later, schema, decimal=mark).numbers[0, 1] for mark in ".,"] == [1040, 1.04]
    schema = build(measurements(n=cycled(["1", "2"]), m=cycled(["1,5", "2"])))[0].schema
    with pytest.raises(InputError, match="--decimal"):
        encode(measurements(1, n=["1.040"], m=["2"]), schema)


def test_new_categories():
    schema = build(measurements(y=cycled(["true", "false"]), town=cycled(["Bár", "Ely", "Ely"])))[0].schema
    later, said = measurements(3, y=[True, None, False], town=["Ba\u0301r", "ELY", "Rye"]), []
    assert encode(later, schema, warn=said.append).codes.ravel().tolist() == [0, 1, -1]
    assert "'town'" in said[0]


def test_digests_ignore_spelling_and_order_but_not_values():
    digests = row_digests(TEXT, list(TEXT), Reading())
    assert_array_equal(row_digests(TYPED, list(TYPED), Reading()), digests)
    assert len(set(digests)) == len(TEXT.drop_duplicates())
    swapped = row_digests(pd.DataFrame({"a": [1, 2], "b": [2, 1]}), ["a", "b"], Reading())
    assert swapped[0] != swapped[1]


def test_digests_are_the_arithmetic_that_stores_rely_on():
    def mix(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    def text(value):
        return int.from_bytes(hashlib.blake2b(value.encode(), digest_size=8).digest(), "little")

    number = int.from_bytes(struct.pack("<d", 2.5), "little")
    expected = mix((mix(number ^ text("a")) + mix(text("cat") ^ text("b"))) % 2**64)
    assert row_digests(pd.DataFrame({"a": ["2.50"], "b": [" cat"]}), ["a", "b"], Reading()).tolist() == [expected]
