"""The examples in the manual of 0.2.0 still run as they were printed, on that release's own files."""

import shlex
import subprocess
import tarfile

import pytest

from tests.flows.support import ROOT, command
from tests.flows.test_docs import blocks

pytestmark = pytest.mark.system
RELEASE = "fea0d76"
# Those of clusters need several machines, and have not changed.
PAGES = ["README", "docs/engines", "docs/flow-files", "docs/from-a-loop", "docs/gpus", "docs/models", "docs/pytorch"]
PAGES += ["docs/retraining", "docs/run-folders", "docs/scikit-learn", "docs/search", "docs/statistics", "docs/tables"]


@pytest.mark.parametrize("name", PAGES)
def test_a_page_of_the_released_manual_runs(tmp_path, name):
    archive = tmp_path / "release.tar"
    subprocess.run(["git", "archive", "--output", archive, RELEASE, "README.md", "docs", "flows"], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    page = tmp_path / f"{name}.md"
    lines = [shlex.split(line) for block in blocks(page, "sh") for line in block.splitlines()]
    examples = [["-m", *words[words.index("manyfit") :]] for words in lines if "manyfit" in words]
    for number, source in enumerate(blocks(page, "python")):
        (tmp_path / f"example{number}.py").write_text(source, encoding="utf-8")
        examples.append([f"example{number}.py"])
    assert examples
    for arguments in examples:
        assert command(*arguments, cwd=tmp_path).stdout.strip()
