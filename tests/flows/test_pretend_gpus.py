"""On pretend GPUs a real LocalCUDACluster starts but nothing can run, which makes a true test of the fallback."""

import pytest

from tests.cluster.pretend_gpus import environment
from tests.flows.support import command

pytestmark = pytest.mark.processes

CV = ("-m", "pipeline.flows.cv", "table.csv", "--target", "y", "--splits", 2, "--cpu-workers", 1, "--json")


@pytest.fixture
def gpus(tmp_path):
    return environment(tmp_path / "driver", 2)


@pytest.mark.slow
def test_a_chain_finishes_on_the_cpu_and_says_why(table, tmp_path, gpus):
    done = command(*CV, "--model", "mlp+ridge", "--gpus", "all", cwd=tmp_path, env=gpus)
    assert done.summary["models"]["mlp+ridge"]["metrics"]["r2"]["mean"] > 0.9
    assert {(stage["worker"], stage["device"]) for stage in done.summary["stages"]} == {("cpu-0", "cpu")}
    assert done.stderr.count("on the CPU: ") == 1
    assert "gpu-0" in done.stderr


def test_small_work_starts_no_gpu_worker_and_says_so_once(table, tmp_path, gpus):
    done = command(*CV, "--model", "mlp+ridge", "--model", "boosting", cwd=tmp_path, env=gpus)
    (notice,) = done.summary["notices"]
    assert notice.startswith("Running mlp and ridge on the CPU: ")
    assert "--gpus all" in notice
    assert "gpu-0" not in done.stderr


@pytest.mark.slow
def test_a_gpu_that_was_asked_for_by_number_is_an_error(table, tmp_path, gpus):
    assert (
        "--gpus 0 cannot be used"
        in command(*CV, "--model", "ridge", "--gpus", 0, cwd=tmp_path, env=gpus, code=2).stderr
    )


@pytest.mark.slow
def test_doctor_lists_the_gpu_workers_as_not_usable(tmp_path, gpus):
    flags = ("--model", "mlp+ridge", "--cpu-workers", 1, "--json")
    summary = command("-m", "pipeline", "doctor", *flags, cwd=tmp_path, env=gpus).summary
    workers = [
        (each["name"], each["cuda_visible_devices"], each["usable"], bool(each["reason"]))
        for each in summary["workers"]
    ]
    assert workers[1:] == [("gpu-0", "0", False, True), ("gpu-1", "1", False, True)]
    assert workers[0][2:] == (True, False)
    assert [gpu["index"] for gpu in summary["gpus"]] == [0, 1]
