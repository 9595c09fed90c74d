"""The seams that new capabilities build on."""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pipeline.execution.fit import Fit
from pipeline.execution.loading.opening import open_table
from pipeline.execution.runner import Assignment, Runner
from pipeline.execution.session import Observer, Session
from pipeline.execution.work import Work
from pipeline.models.chain import parse_chain
from pipeline.spec.arguments import Arguments
from pipeline.spec.settings import Cv

ROOT = Path(__file__).parents[2]
TRAIN, TEST = np.arange(40), np.arange(40, 60)
SCRIPT = """
import json, numpy as np, pipeline
from sklearn.model_selection import KFold
x, y = np.arange(40.0)[:, None], np.arange(40.0) ** 2
with pipeline.start_cluster(cpu_workers=1, gpus="none", dashboard="none", model="ridge"):
    scores = pipeline.cross_validate(lambda: "median", x, y, cv=KFold(2)).scores["mae"].tolist()
    pipeline.train(lambda: "median", x, y, store="store")
print(json.dumps([scores, pipeline.load("store").predict(x[:2])["predicted"].tolist()]))
"""


@pytest.mark.processes
def test_the_manuals_kind_of_stage_is_cross_validated_stored_and_loaded(tmp_path):
    stages = shutil.copytree(ROOT / "pipeline", tmp_path / "pipeline") / "stages"
    [source] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (stages / "median.py").write_text(source)
    registry = stages / "__init__.py"
    registry.write_text(registry.read_text().replace("KINDS = (\n", 'KINDS = (\n    "median",\n'))
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    scores, predicted = json.loads(done.stdout)
    y = np.arange(40.0) ** 2
    assert scores == pytest.approx(
        [np.abs(y[:20] - np.median(y[20:])).mean(), np.abs(y[20:] - np.median(y[:20])).mean()]
    )
    assert predicted == [np.median(y)] * 2


@dataclass(frozen=True)
class Alphas(Work):
    """A flow's two functions, for items that are a group with a penalty."""

    def plan(self, experiment, items):
        return [{"ridge": Fit(0, 0, None, 0, TRAIN, TEST, members=[{"ridge.alpha": item.alpha}])} for item in items]

    def reduce(self, experiment, items, results, warn):
        return [own["ridge"].prediction.values[:, 0] for own in results]


@pytest.mark.parametrize("fits_each", [1, 2], ids=["together", "spread"])
def test_a_new_flow_is_two_functions_and_a_fit_has_parameters_of_its_own(fits_each):
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(60, 3)), columns=list("abc"))
    y = x["a"].to_numpy() + random.normal(size=60)
    settings, items = Cv(gpus="none"), [SimpleNamespace(by=None, alpha=alpha) for alpha in (0.1, 30.0, 500.0)]
    with Session(settings, Observer(), inline=True) as session:
        experiment, table = open_table(settings, [parse_chain("ridge", Path())], Arguments(x, y), session)
        runner = Runner(session, experiment, table, Fit(0, 0, None, 0, TRAIN, TEST), 3)
        runner.planner.complete()
        batches = runner.run([Assignment(Alphas(), [0], lambda: items, 3, "ridge", fits_each)])
        found = {item.alpha: predicted for records in batches for item, predicted in records}

    assert sorted(found) == [0.1, 30.0, 500.0]
    for alpha, predicted in found.items():
        plain = make_pipeline(StandardScaler(), Ridge(alpha)).fit(x[:40], y[:40])
        assert predicted == pytest.approx(plain.predict(x[40:]))
