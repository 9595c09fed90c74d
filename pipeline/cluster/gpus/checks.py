"""Whether a worker's GPU works. Imports succeed without a GPU, so a check runs something."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from pipeline.base.role import JAX_SHARE_VARIABLE, ROLE_VARIABLE, Tag, current_role
from pipeline.cluster.worker_process import deadline, end_this_worker
from pipeline.errors import gist

HealthCheck = Callable[[], object]  # raises, with the reason, on a worker whose GPU does not work

CHECK_SECONDS = 180


def health_check_for(tag: Tag, backend: str, needs_cudnn: bool = False) -> HealthCheck:
    return functools.partial(_check_training, backend, needs_cudnn) if tag == "TRAIN" else _check_estimating


def check_failure(check: HealthCheck, can_restart: bool, failed: Collection[Tag | None]) -> str:
    """Why this worker cannot use its GPU, on one line; empty if it can. It has `failed` the checks of those stages."""
    if "ESTIMATE" in failed:
        _give_the_network_the_whole_budget()
    try:
        with deadline(CHECK_SECONDS if can_restart else None):
            check()
    except Exception as error:
        return gist(error) or type(error).__name__
    return ""


def check_cuda() -> None:
    """Write to the GPU through the driver alone, for work that may use any library."""
    memory, size = ctypes.c_uint64(), ctypes.c_size_t(256)
    _enter_context()
    _call("cuMemAlloc_v2", ctypes.byref(memory), size)
    _call("cuMemsetD8_v2", memory, 1, size)
    _call("cuCtxSynchronize")
    _call("cuMemFree_v2", memory)


def restart_if_gpu_is_broken(cause: str) -> None:
    """After an error such as an illegal address, CUDA fails every later call of the process."""
    try:
        _enter_context()
        _call("cuCtxSynchronize")
    except _CudaError:
        end_this_worker(f"broke its CUDA context: {cause}")
    except RuntimeError:  # no driver to ask
        return


class _CudaError(RuntimeError):
    pass


def _enter_context() -> None:
    context = ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    _call("cuCtxSetCurrent", context)


def _call(name: str, *args: Any) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"the CUDA driver cannot be loaded ({error}). Check the NVIDIA driver") from None
    if status := getattr(driver, name)(*args):
        raise _CudaError(f"{name} failed with CUDA error {status}. Check `nvidia-smi`")


def _give_the_network_the_whole_budget() -> None:
    role = current_role()
    if role.network_memory and role.estimator_memory and "keras" not in sys.modules:
        whole = role.network_memory + role.estimator_memory
        os.environ[JAX_SHARE_VARIABLE] = f"{float(os.environ[JAX_SHARE_VARIABLE]) * whole / role.network_memory:.6f}"
        os.environ[ROLE_VARIABLE] = replace(role, network_memory=whole, estimator_memory=None).to_json()


# The checks also set each library's memory cap, which must happen once in a process however many runs it serves.
@functools.cache
def _check_training(backend: str, needs_cudnn: bool) -> None:
    from pipeline.training.keras.setup import load_keras

    load_keras(backend)
    from pipeline.training.keras.gpu_check import check_gpu

    check_gpu(needs_cudnn)


@functools.cache
def _check_estimating() -> None:
    from pipeline.models import rapids

    current_role().require_capability("cuML", rapids.oldest_capability())
    try:
        rapids.check_gpu()
    except ImportError as error:
        raise RuntimeError(
            f"cuML cannot be imported ({error}). In a clone, run `pip install '.[rapids-cuda12]'`"
        ) from None
    except Exception as error:
        raise RuntimeError(f"cuML cannot use the GPU ({error}). Check the driver with `nvidia-smi`") from None
