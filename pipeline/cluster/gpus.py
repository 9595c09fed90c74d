"""The machine's GPUs, as NVML reports them. Nothing here creates a CUDA context."""

import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import psutil
import pynvml

from pipeline.messages import gigabytes

GIB = 2**30


@dataclass(frozen=True)
class Gpu:
    index: int  # as nvidia-smi numbers it; a MIG slice has its place in CUDA_VISIBLE_DEVICES
    uuid: str
    name: str
    total_memory: int
    free_memory: int
    usable: bool = True
    reason: str = ""

    @property
    def selector(self) -> str:
        """The value of CUDA_VISIBLE_DEVICES that shows this GPU alone, given CUDA_DEVICE_ORDER=PCI_BUS_ID."""
        return self.uuid if self.uuid.startswith("MIG-") else str(self.index)


def survey() -> tuple[list[Gpu], str]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows. When there are none: why, and how to get one."""
    if sys.platform == "win32":
        return [], "TensorFlow and RAPIDS have no GPU support on native Windows. Run under WSL2 to use a GPU"
    try:
        pynvml.nvmlInit()
        gpus = [_inspect(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError_LibraryNotFound:
        return [], "no NVIDIA driver was found. A GPU needs one, and in a container, `docker run --gpus all`"
    except pynvml.NVMLError as error:
        return [], f"the NVIDIA driver does not answer ({error}). Check `nvidia-smi`; a reboot often mends it"
    if not gpus:
        return [], "the NVIDIA driver lists no GPU. Check `nvidia-smi`"
    allowed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if allowed is not None and not (gpus := _select(gpus, allowed)):
        return [], f"CUDA_VISIBLE_DEVICES={allowed!r} hides every GPU. Unset it, or name a GPU in it"
    return gpus, ""


def sample(selector: str) -> tuple[int, int | None]:
    """The bytes in use on a GPU, by anyone, and its utilisation in percent, which MIG and some WSL2 drivers hide."""
    _start_nvml()
    find = pynvml.nvmlDeviceGetHandleByIndex if selector.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID
    handle, utilisation = find(int(selector) if selector.isdecimal() else selector), None
    with suppress(pynvml.NVMLError):
        utilisation = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    total, free = _memory(handle)
    return total - free, utilisation


@cache
def _start_nvml() -> None:
    pynvml.nvmlInit()


def _memory(handle: Any) -> tuple[int, int]:
    """A card's total and free bytes."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError_NotSupported:  # it shares the host's, as a GB10 does
        host = psutil.virtual_memory()
        return host.total, host.available
    return memory.total, memory.free


def _name(handle: Any) -> str:
    try:
        return pynvml.nvmlDeviceGetName(handle)
    except (pynvml.NVMLError, UnicodeError):  # some WSL2 drivers give garbage
        return "unknown"


def _select(gpus: list[Gpu], allowed: str) -> list[Gpu]:
    """Read the list as CUDA does: numbers or UUID prefixes, up to the first entry that names nothing."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, allowed.split(",")):
        if entry.startswith("MIG-"):
            found = [_inspect(len(chosen), mig=entry)]
        elif entry.startswith("GPU-"):
            found = [gpu for gpu in gpus if gpu.uuid.startswith(entry)]
        else:
            found = [gpu for gpu in gpus if str(gpu.index) == entry]
        if len(found) != 1 or found[0] in chosen:
            break
        chosen += found
    return chosen


def _inspect(index: int, mig: str = "") -> Gpu:
    try:
        handle: Any = pynvml.nvmlDeviceGetHandleByUUID(mig) if mig else pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid, (total, free) = pynvml.nvmlDeviceGetUUID(handle), _memory(handle)
    except pynvml.NVMLError as error:
        return Gpu(index, mig, "unknown", 0, 0, False, f"GPU {index} does not answer ({error}). Check `nvidia-smi`")
    # A CUDA context and cuBLAS take about 1 GiB before any model does.
    if free < min(2 * GIB, total / 4):
        share = f"{gigabytes(free)} of {gigabytes(total)} is free"
        reason = f"other processes have filled GPU {index} ({share}). `nvidia-smi` lists them"
        return Gpu(index, uuid, _name(handle), total, free, False, reason)
    return Gpu(index, uuid, _name(handle), total, free)
