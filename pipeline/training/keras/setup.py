"""Starting Keras, in a worker or in the caller's own process. Threads, memory caps and caches must be set first."""

import gc
import logging
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.base.role import current_role
from pipeline.base.threads import importing
from pipeline.errors import InputError, gist
from pipeline.training.keras import compile_cache

_REMEDIES = {
    "tensorflow": "Run `pip install tensorflow`, or `pip install jax` and use --backend jax. Where neither has a "
    "wheel, as on Intel Macs, the built-ins and scikit-learn's estimators still work.",
    "jax": "Run `pip install jax`, or change --backend.",
}

_loaded: set[str] = set()


@dataclass
class _Visit:
    exits: ExitStack
    has_keras: bool = False


_visit: ContextVar[_Visit | None] = ContextVar("visit", default=None)


def load_keras(backend: str) -> None:
    """Import Keras on `backend`, within this worker's share of the machine. Later calls only trim the cache."""
    if backend in _loaded:
        compile_cache.trim(backend)
        return
    if "keras" in sys.modules and (running := sys.modules["keras"].backend.backend()) != backend:
        raise InputError(
            f"This process already runs Keras on {running}, and Keras cannot switch to {backend}. "
            f"Use --backend {running}, or start new workers."
        )
    if backend not in _REMEDIES:
        raise InputError(f"There is no backend {backend!r}. Choose from {' and '.join(_REMEDIES)}.")
    if find_spec(backend) is None:
        raise InputError(f"This network needs {backend}, which is not installed. {_REMEDIES[backend]}")
    if visit := _visit.get():
        if not visit.has_keras:
            visit.exits.enter_context(borrowed_keras(backend))
            visit.has_keras = True
        return
    os.environ["KERAS_BACKEND"] = backend
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if current_role().gpu is not None:
        _set_gpu_flags()
    with importing():
        _start_tensorflow() if backend == "tensorflow" else _start_jax()
        _import("keras")
        gc.freeze()  # a million objects that live for ever, which the collector would scan again and again
    _loaded.add(backend)
    compile_cache.trim(backend)


def limit_tensorflow_memory() -> None:
    """Hold TensorFlow to this worker's GPU memory cap. It must not have used the GPU yet."""
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # set_memory_growth does not combine with a limit
    if (cap := current_role().network_memory) is None:
        return
    import tensorflow as tf

    limit = [tf.config.LogicalDeviceConfiguration(memory_limit=cap >> 20)]
    for gpu in tf.config.list_physical_devices("GPU"):
        if tf.config.get_logical_device_configuration(gpu) != limit:
            tf.config.set_logical_device_configuration(gpu, limit)


def _import(library: str) -> Any:
    try:
        return import_module(library)
    except Exception as error:
        raise InputError(
            f"{library} is installed, but importing it fails: {gist(error).rstrip('.')}. Reinstall or upgrade it until "
            f'`python -c "import {library}"` works. Often NumPy is too new for it; yours is {np.__version__}.'
        ) from error


def _set_gpu_flags() -> None:
    # Autotuning triples the time to compile, and picks kernels by timing them, so that results would vary.
    wanted = {"xla_gpu_autotune_level": "0"}
    # TensorFlow prefers the system's ptxas to the one that came with it, and a newer one refuses older cards.
    folders = [Path(entry, "nvidia", "cuda_nvcc") for entry in sys.path]
    if os.environ["KERAS_BACKEND"] == "tensorflow" and (folder := next(filter(Path.is_dir, folders), None)):
        wanted["xla_gpu_cuda_data_dir"] = f'"{folder}"'
    given = os.environ.get("XLA_FLAGS", "")
    if not given.strip() or given.lstrip().startswith("--"):  # otherwise it names a file of flags
        ours = [f"--{name}={value}" for name, value in wanted.items() if name not in given]
        os.environ["XLA_FLAGS"] = " ".join([*ours, given])


def release_programs() -> None:
    """Drop every compiled program, and the device memory that it holds."""
    if program := sys.modules.get("pipeline.training.keras.engines.program"):
        program.forget_programs()
    if inference := sys.modules.get("pipeline.training.keras.inference"):
        inference.forget_forward_passes()
    gc.collect()


def _start_tensorflow() -> None:
    flags = os.environ.get("TF_XLA_FLAGS", "")
    cache = None if "tf_xla_persistent_cache_directory" in flags else compile_cache.folder_for("tensorflow")
    # On Windows, TensorFlow garbles any other letter in this variable, and then cannot compile at all.
    if cache and (sys.platform != "win32" or str(cache).isascii()):
        os.environ["TF_XLA_FLAGS"] = f'{flags} --tf_xla_persistent_cache_directory="{cache.as_posix()}"'
    started = "tensorflow" in sys.modules
    tf = _import("tensorflow")
    tf.get_logger().setLevel(logging.ERROR)
    tf.config.experimental.enable_tensor_float_32_execution(False)
    limit_tensorflow_memory()
    if (threads := current_role().threads) is not None:
        try:
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(threads)
        except RuntimeError:
            if not started:  # otherwise a user's own code has run TensorFlow here, and its pools are fixed
                raise


def _start_jax() -> None:
    if (threads := current_role().threads) is not None:
        os.environ["PJRT_NPROC"] = str(threads)
    jax = _import("jax")
    jax.config.update("jax_default_matmul_precision", "highest")
    if jax.config.values["jax_compilation_cache_dir"] is None and (cache := compile_cache.folder_for("jax")):
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        # It compiles afresh when it meets an entry that another process has half written.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")


@contextmanager
def visiting() -> Iterator[None]:
    """For a fit in the caller's process: within the block, `load_keras` borrows Keras and configures nothing."""
    with ExitStack() as exits:
        exits.callback(_visit.reset, _visit.set(_Visit(exits) if current_role().name == "external" else None))
        yield


def is_visiting() -> bool:
    return _visit.get() is not None


@contextmanager
def borrowed_keras(backend: str) -> Iterator[None]:
    """Run the block on the CPU, with the caller's Keras if there is one."""
    environment, states = dict(os.environ), (random.getstate(), np.random.get_state())
    try:
        if "keras" not in sys.modules:
            # Left to themselves, both backends would claim a GPU's memory without using it.
            quiet = {"TF_CPP_MIN_LOG_LEVEL": "3", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
            os.environ.update(
                quiet | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} | environment | {"KERAS_BACKEND": backend}
            )
        with _import("keras").device("cpu:0"):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        random.setstate(states[0])
        np.random.set_state(states[1])
