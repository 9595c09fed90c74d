"""PyTorch and XGBoost on a card are held to the CPU. The card is the CPU under another name, with faults put in."""

from dataclasses import replace

import numpy as np
import pytest

import pipeline
from pipeline.cluster.inline import InlineExecutor, open_inline
from pipeline.cluster.jobs import Devices
from tests.flows.support import regression_table

torch, xgboost = map(pytest.importorskip, ("torch", "xgboost"))

pytestmark = pytest.mark.slow

CARD = "cpu:0"
TABLE = regression_table(200)
BRIEFLY = {"folds": 2, "epochs": 2, "scale": True}


@pytest.fixture(autouse=True)
def card(monkeypatch):
    """One GPU, whose workers pass their checks. Gives the stages that asked for it."""
    asked = []
    monkeypatch.setattr("pipeline.execution.session.open_cluster", lambda *_: open_inline())
    monkeypatch.setattr(InlineExecutor, "devices", lambda self: Devices(4, 1))
    monkeypatch.setattr(
        InlineExecutor, "place", lambda self, tags, **_: asked.extend(tags) or dict.fromkeys(tags, "GPU")
    )
    monkeypatch.setattr(
        "pipeline.stages.pytorch._device", lambda context: {"GPU": CARD, "CPU": "cpu"}[context.plan.device]
    )
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(xgboost, "build_info", lambda: {"USE_CUDA": True})
    return asked


def on_the_card(monkeypatch, fault):
    """Whatever is moved there gets this forward hook."""
    from pipeline.training.pytorch.build import Built

    def to(built, device, move=Built.to):
        if device == CARD:
            built.module.register_forward_hook(lambda module, inputs, output: fault(output))
        return move(built, device)

    monkeypatch.setattr(Built, "to", to)


def network(input_shape):
    layers = torch.nn.Linear(input_shape[0], 8), torch.nn.ReLU(), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
    module = torch.nn.Sequential(*layers)
    return module, torch.nn.MSELoss(), torch.optim.Adam(module.parameters(), 0.01)


def not_native(input_shape):
    module = torch.nn.Sequential(torch.nn.Linear(input_shape[0], 8), torch.nn.Tanhshrink(), torch.nn.Linear(8, 1))
    return module, torch.nn.MSELoss(), torch.optim.Adam(module.parameters(), 0.01)


def recurrent(input_shape):
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = torch.nn.LSTM(1, 4, batch_first=True), torch.nn.Linear(4, 1)

        def forward(self, x):
            return self.head(self.lstm(x[..., None])[0][:, -1])

    module = Recurrent()
    return module, torch.nn.MSELoss(), torch.optim.Adam(module.parameters())


def compared(model, **settings):
    """Where it ran, and why. Its predictions must be the CPU's."""
    on_gpu = pipeline.cross_validate(model, TABLE, "y", gpus="all", **settings)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(InlineExecutor, "place", lambda self, tags, **_: dict.fromkeys(tags, "CPU"))
        on_cpu = pipeline.cross_validate(model, TABLE, "y", **settings)
    np.testing.assert_allclose(on_gpu.predictions.predicted, on_cpu.predictions.predicted, rtol=1e-4)
    stages = [each for each in on_gpu.summary["stages"] if each["stage"] in ("network", "xgboost")]
    return {each["device"] for each in stages}, " ".join(on_gpu.summary["notices"])


def two_devices(output):
    raise RuntimeError("Expected all tensors to be on the same device")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda output: output, ""),
        (two_devices, "same device"),
        (lambda output: 1.1 * output, "before any training"),
        (lambda output: 2 * output.detach() - output, "after a few steps"),
    ],
    ids=["sound", "makes a tensor", "wrong answers", "wrong gradients"],
)
def test_a_module_stays_on_the_gpu_only_if_it_does_there_what_it_does_on_the_cpu(monkeypatch, fault, words):
    on_the_card(monkeypatch, fault)
    devices, said = compared(network, engine="keras", **BRIEFLY)
    assert (devices, words in said) == ({"cpu" if words else "gpu:0"}, True)


def test_a_network_whose_engine_fails_on_the_gpu_trains_on_the_cpu(monkeypatch):
    from pipeline.stages.pytorch import PyTorchKind

    def select(kind, context, data, plainly=PyTorchKind.select_engine):
        if context.plan.device == "GPU":
            raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
        return plainly(kind, context, data)

    monkeypatch.setattr(PyTorchKind, "select_engine", select)
    devices, said = compared(network, **BRIEFLY)
    assert (devices, "CUDNN_STATUS_NOT_SUPPORTED" in said) == ({"cpu"}, True)


@pytest.mark.parametrize(("model", "wanted"), [(not_native, ["TRAIN"]), (recurrent, []), (network, [])])
def test_work_that_repays_a_gpu_only_as_a_stack_goes_there_only_if_it_stacks(monkeypatch, card, model, wanted):
    from pipeline.execution import planner

    def as_if_large(*arguments, real=planner.Workload):
        work = real(*arguments)
        return replace(work, fits={824: 2000}, settings=work.settings.model_copy(update={"epochs": 300}))

    monkeypatch.setattr(planner, "Workload", as_if_large)
    pipeline.cross_validate(model, TABLE, "y", **BRIEFLY)
    assert card == wanted


@pytest.mark.parametrize("weighs", [True, False])
def test_xgboost_stays_on_the_gpu_only_if_it_solves_the_same_problem(monkeypatch, weighs):
    def fit(estimator, x, y, sample_weight=None, plainly=xgboost.XGBRegressor.fit):
        is_lost = estimator.device == "cuda" and not weighs
        return plainly(estimator.set_params(device="cpu"), x, y, sample_weight=None if is_lost else sample_weight)

    monkeypatch.setattr(xgboost.XGBRegressor, "fit", fit)
    devices, said = compared("xgboost", folds=2, weight=np.where(TABLE.a > 0, 1, 1e-4), set={"xgboost.n_estimators": 9})
    assert (devices, "differ from the CPU's" in said) == ({"gpu:0" if weighs else "cpu"}, not weighs)
