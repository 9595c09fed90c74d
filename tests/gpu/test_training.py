"""The real TensorFlow and JAX, in a real LocalCUDACluster, on a pretend card. Numbers mean nothing here."""

import os
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

import pipeline
from tests.flows.support import regression_table
from tests.gpu import pretend_cuda

pytestmark = pytest.mark.pretend_cuda

NETWORKS = Path(__file__).with_name("networks.py")
TABLE = regression_table(200)
MIB = 2**20
BUDGET = 800 * MIB


class Card:
    def __init__(self, cluster, backend):
        self.cluster, self.backend = cluster, backend

    def cv(self, name, **settings):
        settings = {"splits": 2, "epochs": 2, "gpus": "all", "scale_target": True} | settings
        model = name if name == "mlp" else f"net={NETWORKS}:{name}"
        return pipeline.cross_validate(model, TABLE, "y", client=self.cluster, **settings).summary

    def run(self, function, *arguments):
        """One of `on_card`'s, which this process cannot import."""

        def call(_):
            return getattr(import_module("tests.gpu.on_card"), function)(*arguments)

        return self.call(call)

    def call(self, function):
        return pipeline.map(function, [None], device="gpu", client=self.cluster)[0]


@pytest.fixture(scope="module", params=[("tensorflow", pretend_cuda.T4), ("jax", pretend_cuda.H100)], ids=str)
def card(request, driver):
    backend, capability = request.param
    with pretend_cuda.installed(driver, [capability]):
        cluster = pipeline.start_cluster(model="mlp", backend=backend, cpu_workers=2, gpu_memory=BUDGET)
    yield Card(cluster, backend)
    cluster.close()


def places(summary):
    found = {(each["stage"], each["worker"].partition("-")[0], each["device"]) for each in summary["stages"]}
    return {each for each in found if each[0] not in ("preprocess", "baseline")}


def test_the_cpu_pool_builds_and_predicts_and_the_gpu_only_trains(card, tmp_path):
    summary = card.cv("small", splits=40, set={"small.log": str(tmp_path / "builds")})
    model = summary["models"]["net"]
    assert (model["engine"], model["fits"], model["failed"]) == ("stacked", 40, 0)
    assert places(summary) == {("build small", "cpu", "cpu"), ("small", "gpu", "gpu:0"), ("apply small", "cpu", "cpu")}
    assert {each["worker"] for each in summary["stages"] if each["stage"] == "build small"} == {"cpu-0", "cpu-1"}
    builds = Counter((tmp_path / "builds").read_text().split())
    assert builds["0"] <= 6 < 40 <= builds["cpu"]  # the GPU's are for the check
    assert summary["notices"] == []


def test_small_work_leaves_a_working_gpu_alone(card):
    before = card.run("tally")["launches"]
    summary = card.cv("mlp", gpus="auto")
    assert places(summary) == {("mlp", "cpu", "cpu")}
    assert card.run("tally")["launches"] == before
    assert ["--gpus all" in notice for notice in summary["notices"]] == [True]


@pytest.mark.parametrize(
    ("name", "engine", "rows", "epochs", "conditions"),
    [
        ("small", "stacked", 824, 10, "1" * 10),
        pytest.param("small", "compiled", 824, 10, "1" * 10, marks=pytest.mark.slow),
        pytest.param("batchnorm", "stacked", 824, 10, "1" * 10, marks=pytest.mark.slow),
        pytest.param("small", "stacked", 128, 50, "1" * 10, marks=pytest.mark.slow),  # five epochs to a turn
        pytest.param("small", "stacked", 5120, 2, ("1" + "111110") * 2, marks=pytest.mark.slow),  # five turns to one
    ],
)
def test_the_gpu_waits_for_the_host_at_most_once_in_16_steps(card, name, engine, rows, epochs, conditions):
    calls, steps = card.run("calls_in_training", name, engine, rows, epochs, conditions), epochs * -(-rows // 32)
    assert steps <= calls["launches"] <= 4 * steps
    assert 0 < calls["waits"] <= steps / 16
    assert calls["copies"] <= 2 * calls["waits"]


def test_a_stack_is_as_wide_as_the_budget_allows_and_halves_when_it_does_not_fit(card):
    state = 3 * 4 * 1024 * 1024  # a replica's weights and Adam's two moments
    chosen = card.run("choice_for", "wide").width
    errors, widths, held = card.run("train_too_wide", 32, 2)
    fitting, failed = widths[-1], [width for width in widths if width > widths[-1]]
    assert errors == []
    assert [*failed, fitting] in ([32, 16], [32, 16, 8], [32, 16, 8, 4])  # the second time, it remembers
    assert fitting // 4 <= chosen <= fitting
    assert held < (fitting + 4) * state  # its own stack on TensorFlow, and a few models
    assert card.run("tally")["most_bytes"] <= BUDGET + 2 * MIB


@pytest.mark.slow
def test_a_stack_that_runs_out_of_memory_while_xla_has_its_variables_does_not_end_the_worker(driver):
    settings = {"splits": 2, "epochs": 1, "gpus": "all", "gpu_memory": 64 * MIB, "cpu_workers": 1, "scale_target": True}
    with pretend_cuda.installed(driver):
        summary = pipeline.cross_validate(f"net={NETWORKS}:medium", TABLE, "y", **settings).summary
    assert (summary["models"]["net"]["failed"], summary["notices"]) == (0, [])


def test_an_lstm_keeps_its_fast_engine(card):
    choice = card.run("choice_for", "lstm")
    assert (choice.engine, choice.mode.counted) == ("stacked" if card.backend == "jax" else "compiled", True)


def test_each_kind_of_card_has_its_own_compile_cache(card):
    card.cv("mlp")
    capability = "9.0" if card.backend == "jax" else "7.5"
    (folder,) = Path(os.environ["MANYFIT_CACHE"]).glob(f"{card.backend}-*-{capability}")
    assert any(folder.iterdir())


@pytest.mark.slow
def test_a_worker_whose_context_breaks_is_restarted_and_no_fit_fails(card, tmp_path):
    before = card.call(lambda _: os.getpid())
    summary = card.cv("breaks_the_gpu_once", engine="keras", set={"breaks_the_gpu_once.flag": str(tmp_path / "flag")})
    assert card.call(lambda _: os.getpid()) != before
    assert summary["models"]["net"]["failed"] == 0
    assert any("broke its CUDA context: RuntimeError: an illegal" in notice for notice in summary["notices"])


@pytest.mark.slow
def test_convolutions_go_to_the_cpu_if_cudnn_does_not_work(card):
    summary = card.cv("convolutional")
    assert places(summary) == {("convolutional", "cpu", "cpu")}
    assert any("cannot use cuDNN on the GPU" in notice for notice in summary["notices"])
