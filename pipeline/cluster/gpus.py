"""The machine's GPUs, as NVML reports them. Nothing here creates a CUDA context."""

import os
import sys
from dataclasses import dataclass
from typing import Any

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


def sample(selector: str) -> tuple[int, int]:
    """The bytes in use on a GPU, by anyone, and its utilisation in percent."""
    pynvml.nvmlInit()
    try:
        find = pynvml.nvmlDeviceGetHandleByIndex if selector.isdecimal() else pynvml.nvmlDeviceGetHandleByUUID
        handle = find(int(selector) if selector.isdecimal() else selector)
        return pynvml.nvmlDeviceGetMemoryInfo(handle).used, pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
    finally:
        pynvml.nvmlShutdown()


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
        uuid, name = pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return Gpu(index, mig, "unknown", 0, 0, False, f"GPU {index} does not answer ({error}). Check `nvidia-smi`")
    # A CUDA context and cuBLAS take about 1 GiB before any model does.
    if memory.free < min(2 * GIB, memory.total / 4):
        reason = (
            f"other processes have filled GPU {index} ({gigabytes(memory.free)} of {gigabytes(memory.total)} is free). "
            "`nvidia-smi` lists them"
        )
        return Gpu(index, uuid, name, memory.total, memory.free, False, reason)
    return Gpu(index, uuid, name, memory.total, memory.free)
