"""Resolve every install line for GPUs in the manual with uv, and check that each has one major version of CUDA."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHONS = ("3.11", "3.12", "3.13")


def cuda_versions(pins: str) -> set[str]:
    """A package for CUDA 12 says so in its name. Of those for 13, NVIDIA's own say so only in their versions."""
    named = re.findall(r"^\S*(?:-cu|-cuda)(1\d)\S*==", pins, re.MULTILINE)
    return {*named, *re.findall(r"^(?:cuda-bindings|cuda-toolkit|nvidia-cublas)==(1\d)\.", pins, re.MULTILINE)}


def resolved(extras: str, python: str) -> subprocess.CompletedProcess[str]:
    command = ["uv", "pip", "compile", "-q", "--no-annotate", "pyproject.toml", "--python-version", python]
    command += ["--python-platform", "x86_64-manylinux_2_39", *(f"--extra={name}" for name in extras.split(","))]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def main() -> bool:
    lines = dict.fromkeys(re.findall(r"`\.\[([\w,-]+)\]`", (ROOT / "docs/how-to/gpus.md").read_text(encoding="utf-8")))
    failed = not lines
    for extras in lines:
        for python in PYTHONS:
            done = resolved(extras, python)
            versions = sorted(cuda_versions(done.stdout))
            print(f".[{extras}] on Python {python}: {done.stderr.strip() or 'CUDA ' + ' and '.join(versions)}")
            failed |= len(versions) != 1
    return failed


if __name__ == "__main__":
    sys.exit(main())
