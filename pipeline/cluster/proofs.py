"""Proofs that a worker's GPU works. Imports succeed without a GPU, so only running something counts."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from pipeline.cluster.worker import deadline
from pipeline.runtime import Tag

Proof = Callable[[], object]  # raises, with the reason, on a worker whose GPU does not work

PROOF_SECONDS = 180


def proof_for(tag: Tag, backend: str) -> Proof:
    return functools.partial(_prove_training, backend) if tag == "TRAIN" else _prove_estimating


def objection(proof: Proof, can_restart: bool) -> str:
    """Why this worker cannot use its GPU, on one line; empty if it can."""
    try:
        with deadline(PROOF_SECONDS if can_restart else None):
            proof()
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__
    return ""


def prove_cuda() -> None:
    """Write to the GPU through the driver alone, for work that may use any library."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"the CUDA driver cannot be loaded ({error}). Check the NVIDIA driver") from None

    def call(name: str, *args: Any) -> None:
        if status := getattr(driver, name)(*args):
            raise RuntimeError(f"{name} failed with CUDA error {status}. Check `nvidia-smi`")

    context, memory, size = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_size_t(256)
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(memory), size)
    call("cuMemsetD8_v2", memory, 1, size)
    call("cuCtxSynchronize")
    call("cuMemFree_v2", memory)


# Proofs also set each library's memory cap, which must happen once in a process however many runs it serves.
@functools.cache
def _prove_training(backend: Any) -> None:
    from pipeline.training.loading import prove_gpu

    prove_gpu(backend)


@functools.cache
def _prove_estimating() -> None:
    from pipeline.models.rapids import prove_gpu

    try:
        prove_gpu()
    except ImportError as error:
        raise RuntimeError(f"cuML cannot be imported ({error}). In a clone, run `pip install '.[gpu]'`") from None
    except Exception as error:
        raise RuntimeError(f"cuML cannot use the GPU ({error}). Check the driver with `nvidia-smi`") from None
