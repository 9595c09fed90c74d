"""A Numba CUDA kernel, compiled once in each GPU worker rather than once for each item.

    python flows/numba_kernel.py

Needs numba-cuda, which the `gpu` extra brings. Without a GPU, NUMBA_ENABLE_CUDASIM=1 runs it in Numba's simulator.
"""

import math
import os

import numpy as np
from numba import cuda

import manyfit

POINTS, THREADS = 1024, 128


def compile_kernel():
    """Runs once in each worker. What it returns is handed to every call there."""

    @cuda.jit("void(float32[:], float32, float32[:])")
    def wave(x, frequency, out):
        i = cuda.grid(1)
        if i < x.size:
            out[i] = math.sin(frequency * x[i]) ** 2

    return wave, cuda.to_device(np.linspace(0, math.pi, POINTS, endpoint=False, dtype=np.float32))


def mean_power(frequency, compiled):
    wave, x = compiled
    out = cuda.device_array(POINTS, np.float32)
    wave[POINTS // THREADS, THREADS](x, np.float32(frequency), out)
    return float(out.copy_to_host().mean())


if __name__ == "__main__":
    device = "cpu" if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1" else "gpu"
    for frequency, power in enumerate(manyfit.map(mean_power, range(8), device=device, setup=compile_kernel)):
        print(f"frequency {frequency}: mean power {power:.3f}")
