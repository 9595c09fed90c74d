"""The machine's GPUs."""

import ctypes
import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

GIB = 2**30
SURVEY_SECONDS = 30


@dataclass(frozen=True)
class Gpu:
    index: int  # as nvidia-smi numbers it; a MIG slice has its place in CUDA_VISIBLE_DEVICES
    uuid: str
    name: str
    total_memory: int
    free_memory: int
    usable: bool = True
    reason: str = ""
    capability: str = ""  # such as "7.5", if the driver says

    @property
    def selector(self) -> str:
        """The value of CUDA_VISIBLE_DEVICES that shows this GPU alone, given CUDA_DEVICE_ORDER=PCI_BUS_ID."""
        return self.uuid if self.uuid.startswith("MIG-") else str(self.index)


def has_driver() -> bool:
    try:
        ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def survey() -> tuple[list[Gpu], str]:
    """The GPUs that CUDA_VISIBLE_DEVICES allows. When there are none: why, and how to get one."""
    if sys.platform == "win32":
        return [], "TensorFlow and RAPIDS have no GPU support on native Windows. Run under WSL2 to use a GPU"
    if not has_driver():
        return [], "no NVIDIA driver was found. A GPU needs one, and in a container, `docker run --gpus all`"
    try:
        gpus, why_none = json.loads(_ask_nvml().splitlines()[-1])
    except (subprocess.SubprocessError, OSError) as error:
        what = f"within {SURVEY_SECONDS} s" if isinstance(error, subprocess.TimeoutExpired) else "without crashing"
        return [], f"the NVIDIA driver does not answer {what}. Check `nvidia-smi`; a reboot often mends it"
    return [Gpu(**fields) for fields in gpus], why_none


def driver_version() -> str | None:
    """From the kernel module, which answers even where the driver's library hangs."""
    with suppress(OSError):
        return Path("/sys/module/nvidia/version").read_text().strip()
    return None


def _ask_nvml() -> bytes:
    """In a process of its own, which a broken driver may hang or crash."""
    path = os.pathsep.join([str(Path(__file__).parents[3]), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-P", "-m", "pipeline.cluster.gpus.nvml"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PYTHONPATH": path})
    try:
        answer, _ = process.communicate(timeout=SURVEY_SECONDS)
    finally:
        process.kill()  # without waiting, since a process that is stuck in the driver may never end
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return answer
