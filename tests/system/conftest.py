import os
import shutil
from pathlib import Path

import pytest

from tests.flows.support import regression_table


@pytest.fixture
def table(tmp_path):
    """A CSV file whose last column is the target: MANYFIT_TEST_TABLE, or else a generated one."""
    path = tmp_path / "driver" / "table.csv"
    path.parent.mkdir()
    if given := os.environ.get("MANYFIT_TEST_TABLE"):
        return Path(shutil.copy(given, path))
    regression_table(500).to_csv(path, index=False)
    return path
