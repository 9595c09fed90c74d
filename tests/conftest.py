import gc
import os
import shutil
import tempfile

import pytest
from threadpoolctl import threadpool_limits

from pipeline.cluster.dask import kept


def pytest_configure(config: pytest.Config):
    """A compile cache of the tests' own, so that they neither fill the user's nor depend on it."""
    if "MANYFIT_CACHE" not in os.environ:
        os.environ["MANYFIT_CACHE"] = folder = tempfile.mkdtemp(prefix="compiled-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_finish():
    """Every library is imported by now. Its objects need no collecting, and its threads would only spin for a core."""
    gc.freeze()
    threadpool_limits(1)


@pytest.fixture(autouse=True)
def no_workers_are_left():
    yield
    kept.release()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Most tests wait for a process to start, so two at a time nearly halves the time. A GPU cannot be shared."""
    return 0 if shutil.which("nvidia-smi") else 2
