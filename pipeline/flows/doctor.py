"""What this machine offers, and whether the given models work on its GPUs: all that a bug report needs."""

import os
import platform
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from importlib import metadata
from typing import TYPE_CHECKING, Any

from pipeline.base.installed import installed_version
from pipeline.cluster.gpus.survey import driver_version, survey
from pipeline.execution.session import Observer, Session
from pipeline.flows.gpu_needs import gpu_needs
from pipeline.spec.settings import Doctor
from pipeline.training.core.library import describe_core

if TYPE_CHECKING:
    from pipeline.execution.device_checks import DeviceCheck

_LIBRARIES = (
    *("manyfit", "keras", "tensorflow", "jax", "scikit-learn", "numpy", "pandas", "dask", "distributed"),
    *("torch", "xgboost", "dask-cuda", "cuml", "cudf", "rmm"),
)
_OF_CUDA = ("nvidia-", "cuda-", "cupy-", "jax-cuda", "numba")  # how the names of its packages start
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "XLA_FLAGS", "TF_XLA_FLAGS", "NVIDIA_TF32_OVERRIDE")


def diagnose(settings: Doctor, observer: Observer) -> dict[str, Any]:
    """Start the workers that these settings would, try each model on them, and report what they say."""
    with Session(settings, observer) as session:
        places, checks = _tried(settings, session)
        gpus, no_gpu = survey()
        core, no_core = describe_core()
        return {
            "format": 1,
            "python": platform.python_version(),
            "platform": platform.platform(),
            "driver": driver_version(),
            "libraries": {name: installed_version(name) for name in _LIBRARIES},
            "cuda_packages": dict(sorted(_cuda_packages())),
            "variables": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
            "native": core,
            "no_native": no_core,
            "gpus": [asdict(gpu) for gpu in gpus],
            "no_gpu": no_gpu or None,
            "stages": places,
            "checks": [check._asdict() for check in checks],
            "workers": [asdict(worker) for worker in session.executor.describe()],
            **session.closing_keys(),
        }


def _tried(settings: Doctor, session: Session) -> tuple[dict[Any, Any], Sequence["DeviceCheck"]]:
    """Where each kind of stage runs, and the checks that decided it. Without a GPU, no model is built."""
    workers = session.executor
    if not workers.devices().gpus:
        needs = gpu_needs(settings.model)
        return workers.place(needs.tags, checks=needs.checks), []
    from pipeline.execution.device_checks import DeviceCheck
    from pipeline.flows.rehearsal import Rehearsal

    rehearsals = [Rehearsal(model, settings, session) for model in settings.model]
    needs = gpu_needs(
        [each.model for each in rehearsals if not each.stages], [s for each in rehearsals for s in each.stages]
    )
    started = time.perf_counter()
    places = workers.place(needs.tags, needs_cudnn=needs.cudnn, checks=needs.checks)
    seconds, reasons = round(time.perf_counter() - started, 3), [each.reason for each in workers.describe()]
    reason = "; ".join(dict.fromkeys(filter(None, reasons))) or "there is no worker for some stage"
    has_passed = "CPU" not in places.values()
    name = "the workers start and compute" + (", with cuDNN" if needs.cudnn else "")
    checks = [DeviceCheck("", "", name, has_passed, "" if has_passed else reason, seconds)] if places else []
    return places, checks + [check for each in rehearsals for check in each.checks()]


def _cuda_packages() -> Iterator[tuple[str, str]]:
    for each in metadata.distributions():
        if (name := (each.name or "").lower().replace("_", "-")).startswith(_OF_CUDA):
            yield name, each.version
