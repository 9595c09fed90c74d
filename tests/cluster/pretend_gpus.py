"""Pretend GPUs: NVML lists them and dask-cuda starts workers on them, but nothing can run there."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CARD_MEMORY = 16 * 2**30


def environment(
    folder, count, *, used_mib=None, capabilities=(), dead_driver=False, quirk="", visible=None, needs_dask_cuda=True
):
    """The variables that show a new process `count` GPUs, to add to `os.environ`. Skips the test where that cannot be.

    `used_mib` maps a GPU's number to the memory that others have taken. `visible` is the caller's CUDA_VISIBLE_DEVICES.
    """
    if sys.platform != "linux" or not shutil.which("gcc"):
        pytest.skip("pretend GPUs need Linux and gcc")
    if needs_dask_cuda and not importlib.util.find_spec("dask_cuda"):
        pytest.skip("dask-cuda is not installed")
    library = Path(folder) / "libnvidia-ml.so.1"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        source = Path(__file__).with_name("pretend_nvml.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    variables = {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])),
        "PRETEND_GPU_USED_MIB": " ".join(str((used_mib or {}).get(gpu, 0)) for gpu in range(count)),
        "PRETEND_CAPABILITIES": " ".join(map(str, capabilities or [90] * count)),
        "PRETEND_QUIRK": quirk,
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count))) if visible is None else visible,
    }
    return variables | ({"PRETEND_DRIVER_DEAD": "1"} if dead_driver else {})


def uuid(gpu):
    return f"GPU-{0xABC0 + gpu:08x}-feed-face-cafe-0123456789ab"
