import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.errors import InputError
from pipeline.models.chain import configure, parse_chain
from pipeline.spec.settings import Cv
from pipeline.spec.sources import from_command_line, validate

names = st.text(st.characters(codec="ascii", min_codepoint=32, max_codepoint=126), min_size=1, max_size=8)
valid = st.fixed_dictionaries(
    {},
    optional={
        "target": st.lists(names, min_size=1, max_size=3),
        "splits": st.integers(1, 500),
        "test_size": st.floats(0.01, 0.99),
        "batch_size": st.integers(1, 4096),
        "scale_target": st.booleans(),
        "engine": st.sampled_from(["auto", "KERAS"]),
        "gpu_memory": st.sampled_from(["4GB", "512MiB"]),
    },
)
anything = st.recursive(
    st.booleans() | st.integers(-3, 10**12) | st.floats(allow_nan=False, allow_infinity=False) | names, st.lists
)


def read(folder, written, flags=None):
    path = folder.mktemp("flow") / "flow.toml"
    path.write_text("\n".join(f"{key} = {json.dumps(value)}" for key, value in ({"data": "/t"} | written).items()))
    return validate(Cv, from_command_line(Cv, {"data": str(path), **(flags or {})}, pytest.fail)[0])


def as_typed(values):
    return {key: value if isinstance(value, bool | list) else str(value) for key, value in values.items()}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(valid, valid, st.sampled_from([str, str.upper, lambda key: key.replace("_", "-")]))
def test_a_flow_file_means_what_its_flags_would_and_flags_override_it(tmp_path_factory, written, flags, spelled):
    found = read(tmp_path_factory, {spelled(key): value for key, value in written.items()}, as_typed(flags))
    assert found == validate(Cv, as_typed(written | flags) | {"data": found.data})


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.sampled_from(sorted(Cv.model_fields)), anything)
def test_any_value_is_taken_or_refused_by_its_name(tmp_path_factory, key, value):
    try:
        outcome = " ".join(read(tmp_path_factory, {key: value}).model_fields_set)
    except InputError as error:
        outcome = str(error).replace("-", "_")
    assert key in outcome


def test_parameters_are_toml_values_with_or_without_the_quotes_that_a_shell_eats():
    typed = ["m.a=[1, 2.5]", "m.b=relu", 'm.c="7"', "m.d=[tanh,3]", "m.e=True", "m.f=None"]
    expected = {"m.a": [1, 2.5], "m.b": "relu", "m.c": "7", "m.d": ["tanh", 3], "m.e": True, "m.f": None}
    assert validate(Cv, {"set": typed}).set == expected


def test_a_plus_or_an_equals_sign_in_a_folders_name_belongs_to_the_path(tmp_path):
    (folder := tmp_path / "c++=fun").mkdir()
    (folder / "m.py").write_text("def f(): ...")
    chain = parse_chain(f"{folder}/m.py:f+Ridge", Path())
    assert [(stage.name, stage.source) for stage in chain.stages] == [("f", "file"), ("ridge", "builtin")]


def test_a_grid_past_the_limit_is_refused_before_it_is_made():
    with pytest.raises(InputError, match="limit of 1,000 models"):
        configure([parse_chain("svm", Path())], {}, {f"svm.p{n}": list(range(100)) for n in range(9)})


def test_grids_and_columns_may_be_written_as_python_users_write_them():
    found = validate(Cv, {"grid": ["m.a=[.5,2.]", {"m.b": np.arange(2), "m.c": range(2)}], "drop": 0, "by": 2024})
    assert {key: list(values) for key, values in found.grid.items()} == {"m.a": [0.5, 2], "m.b": [0, 1], "m.c": [0, 1]}
    assert (found.drop, found.by) == (("0",), ("2024",))


def test_a_flow_file_without_a_table_is_not_the_demonstration(tmp_path):
    (tmp_path / "flow.toml").write_text('model = "ridge"')
    with pytest.raises(InputError, match="names no table"):
        from_command_line(Cv, {"data": str(tmp_path / "flow.toml")}, pytest.fail)
