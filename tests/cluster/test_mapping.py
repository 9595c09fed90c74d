import importlib
import os
import pickle
import subprocess
import sys
import threading
import uuid

import pytest

from pipeline.cluster.map import MapError, map_items
from pipeline.cluster.serialization import pack
from pipeline.errors import InputError, RunError


def mapped(workers, fn, items, device="cpu", notify=print, **options):
    return map_items(workers, fn, items, device=device, notify=notify, **options)


@pytest.mark.parametrize("count", [0, 1, 20_000])
def test_results_come_in_order(workers, count):
    assert mapped(workers, lambda n: n * n, iter(range(count))) == [n * n for n in range(count)]


def test_setup_runs_once_in_each_worker(workers):
    states = mapped(workers, lambda _, state: (os.getpid(), state), range(200), setup=uuid.uuid4)
    assert len(set(states)) == len(dict(states)) == 2


def test_a_setup_that_returns_nothing_adds_no_argument(workers):
    assert mapped(workers, abs, [-1, -2], setup=lambda: None) == [1, 2]


def test_the_function_is_unpickled_once_in_each_worker(workers):
    calls = []
    counts = mapped(workers, lambda _: calls.append(None) or (os.getpid(), len(calls)), range(200))
    assert sum(dict(sorted(counts)).values()) == 200


def test_an_item_that_raises_is_named_and_the_finished_ones_are_kept(workers):
    with pytest.raises(MapError, match=r"(?s)Item 2, 0, raised.*ZeroDivisionError") as caught:
        mapped(workers, lambda n: 12 // n, [3, 4, 0])
    assert (caught.value.index, caught.value.results) == (2, {0: 4, 1: 3})


def test_a_setup_that_raises_is_reported(workers):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        mapped(workers, abs, [1], setup=lambda: 1 / 0)


def test_an_item_may_kill_its_worker_once_but_not_twice(workers, tmp_path):
    def fragile(item, state):
        if item == "always" or (item == "once" and not (tmp_path / "died").exists()):
            (tmp_path / "died").touch()
            os._exit(1)
        return item + state

    notices = []
    assert mapped(workers, fragile, ["a", "once", "b"], setup=lambda: "!", notify=notices.append) == [
        "a!",
        "once!",
        "b!",
    ]
    assert "A worker was lost during map" in notices[0]
    with pytest.raises(MapError, match="Item 1, 'always', ended its worker twice") as caught:
        mapped(workers, fragile, ["a", "always"], setup=lambda: "!")
    assert caught.value.results == {0: "a!"}


@pytest.mark.parametrize(
    ("fn", "items", "device", "message"),
    [
        (abs, [1], "tpu", "device must be"),
        (abs, [1], "gpu", "contradicts"),
        (3, [1], "cpu", "must be functions"),
        (abs, [threading.Lock()], "cpu", "An item cannot be sent"),
    ],
)
def test_bad_arguments_are_refused(workers, fn, items, device, message):
    with pytest.raises(InputError, match=message):
        mapped(workers, fn, items, device)


def test_a_users_module_travels_by_value_and_installed_ones_by_name(tmp_path, monkeypatch):
    (tmp_path / "my_helpers.py").write_text("FACTOR = 3\ndef scale(n): return FACTOR * n\n")
    (tmp_path / "my_model.py").write_text("import my_helpers\ndef predict(n): return my_helpers.scale(n) + 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    packed = pack(importlib.import_module("my_model").predict)
    elsewhere = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(4))"
    assert subprocess.check_output([sys.executable, "-c", elsewhere], input=packed).strip() == b"13"
    assert pickle.loads(pack([pytest.approx, subprocess.run, pack])) == [pytest.approx, subprocess.run, pack]
