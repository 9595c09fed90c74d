"""The core as a library: its builds, its memory and its manners. `test_native.py` has its arithmetic."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from pipeline.spec.training import TrainingSettings
from pipeline.training.core import builds, library
from pipeline.training.dense import builtin, trainer
from pipeline.training.spec import Replica, Rows
from tests.dense.random_networks import random_fit
from tests.flows.support import command


def mlp_trainer(hidden, rows):
    blueprint = builtin.mlp((8,), 1, "regression", hidden)
    x = np.random.default_rng(0).normal(size=(rows, 8))
    model = blueprint.dense_model("tensorflow", encodes=False)
    return trainer.Trainer(model, blueprint.draw_start().weights, Replica(0, Rows(x, x[:, :1])), "regression", 32)


def test_the_widest_build_that_the_processor_runs_comes_first():
    features = np._core._multiarray_umath.__cpu_features__
    expected = ["avx512"] * features["AVX512_SKX"] + ["avx2"] * features["AVX2"] + ["portable"]
    assert [core.name for core in library.cores().usable] == expected


def test_all_builds_agree_on_random_networks(monkeypatch):
    losses = []
    for core in library.cores().usable:
        monkeypatch.setattr(trainer, "cores", lambda core=core: library.Cores((core,)))
        losses.append([random_fit(seed) for seed in range(300)])
    assert np.isfinite(losses).mean() > 0.98
    for found in losses:
        np.testing.assert_allclose(found, losses[-1], rtol=2e-3, atol=1e-5)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs GCC's sanitisers")
@pytest.mark.parametrize("names", [["portable"], pytest.param(["avx2", "avx512"], marks=pytest.mark.slow)])
@pytest.mark.processes
def test_random_networks_under_the_sanitisers(tmp_path, names):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("GCC has no libasan here")
    checks = "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Werror", "-Wno-psabi"
    for name in names:
        is_runnable = name in [core.name for core in library.cores().usable]
        build = builds.BUILDS[name] if is_runnable else builds.BUILDS[name]._replace(instructions=())  # GCC emulates it
        flags = *build.flags, *checks
        subprocess.run(["gcc", *flags, builds.FOLDER / "core.c", "-o", tmp_path / f"{name}.so"], check=True)
    variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    done = command("-m", "tests.dense.random_networks", tmp_path, 300, cwd=tmp_path, env=variables)
    for losses in json.loads(done.stdout).values():
        np.testing.assert_allclose(losses, [random_fit(seed) for seed in range(300)], rtol=2e-3, atol=1e-5)


def test_the_callers_denormal_numbers_survive():
    mlp_trainer(4, 10).epoch()
    assert np.float32(1e-38) / np.float32(10) > 0


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_another_thread_runs_and_ctrl_c_lands_within_an_epoch():
    fit = mlp_trainer([512, 512], 200_000)

    def interrupt():
        while not fit.state.iterations:
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGUSR1)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        fit.fit(TrainingSettings(1, 32))
    signal.signal(signal.SIGUSR1, before)
    assert 0 < fit.state.iterations < 200_000 / 32


@pytest.mark.parametrize(("content", "words"), [(None, "was not built"), (b"junk", "cannot be loaded")])
def test_a_core_that_is_missing_or_damaged_is_explained(tmp_path, monkeypatch, content, words):
    if content:
        (tmp_path / "core.so").write_bytes(content)
    monkeypatch.setattr(library, "file_of", lambda name: tmp_path / "core.so")
    found = library.cores.__wrapped__()
    assert not found.usable
    assert words in found.problem
