"""PyTorch stages through the commands. `tests/training/test_pytorch.py` holds them to the plain loop."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import pipeline
from tests.flows import user_modules
from tests.flows.support import MODULES, classification_table, command, grouped_table, predictions_of, scores_of

CV = ("cv", "table.csv", "--target", "y", "--scale-target", "--epochs", 30)


def test_a_module_trains_natively_and_feeds_an_estimator(cli, table):
    models = ("--model", f"alone={MODULES}:tiny", "--model", f"chain={MODULES}:tiny+ridge")
    summary = cli(*CV, *models, "--folds", 3, "--patience", 5, "--out", "run").summary
    for name in ("alone", "chain"):
        assert summary["models"][name]["engine"] == "native"
        assert scores_of("run", name).r2.min() > 0.8
    assert "Loss" in Path("run/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["classifier", "clamped_classifier"])
def test_classes_by_group_are_stored_retrained_and_exported(cli, name):
    frame = classification_table().assign(shop=["p", "q"] * 75)
    frame.to_csv("table.csv", index=False)
    flags = ("table.csv", "--target", "kind", "--by", "shop", "--model", f"{MODULES}:{name}", "--store", "store")
    assert [cli("retrain", *flags, "--epochs", 20).summary["status"] for _ in "12"] == ["promoted", "unchanged"]
    is_dense = name == "classifier"
    if not is_dense:
        with pytest.raises(pipeline.InputError, match="trust_code"):
            pipeline.load("store")
    served = pipeline.load("store", trust_code=not is_dense).predict(frame)
    assert (served.predicted == frame.kind).mean() > 0.8
    cli("models", "export", "--store", "store", "--out", "exported", "--trust-code")
    exported = runpy.run_path("exported/predict.py")["predict"](frame)
    np.testing.assert_allclose(exported.filter(like="proba_"), served.filter(like="proba_"), atol=1e-6)
    state = np.load(next(Path("exported").rglob("*.npz")))
    module = getattr(user_modules, name)(state["0.weight"].shape[1], 3)[0]
    module.load_state_dict({key: torch.tensor(value) for key, value in state.items()})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("reusing", "reuses a layer"),
        ("alone", "(module, loss, optimizer)"),
        ("wrong_optimizer", "none of the module's parameters"),
        ("too_narrow", "take `n_features`"),
        ("softmax_twice", "applies again"),
    ],
)
def test_a_module_that_would_train_on_the_wrong_thing_is_refused(cli, table, name, words):
    if name == "softmax_twice":
        table.assign(y=np.resize(["ant", "bee"], len(table))).to_csv("table.csv", index=False)
    assert words in cli(*CV[:4], "--model", f"{MODULES}:{name}", code=2).err


@pytest.mark.slow
def test_one_worker_and_two_agree_to_the_bit_where_keras_cannot_be_imported(tmp_path):
    grouped_table({f"shop{number}": 20 + number for number in range(25)}).to_csv(tmp_path / "table.csv", index=False)
    for name in ("keras", "tensorflow"):
        Path(tmp_path, f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')\nraise ImportError\n")
    for workers in (1, 2):
        flags = ("--model", f"net={MODULES}:tiny", "--by", "shop", "--folds", 3, "--cpu-workers", workers)
        command("-m", "pipeline", *CV, *flags, "--out", f"run{workers}", cwd=tmp_path)
    one, two = (predictions_of(tmp_path / run, "net") for run in ("run1", "run2"))
    pd.testing.assert_frame_equal(one, two, check_exact=True)
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_a_softmax_is_never_applied_twice(cli):
    classification_table().to_csv("table.csv", index=False)
    grid = "--grid", 'ending.how=["never","always","once trained"]', "--metric", "log_loss", "--epochs", 5
    models = cli("cv", "table.csv", "--target", "kind", "--model", f"{MODULES}:ending", *grid, "--folds", 2).summary
    plain, *others = (each["metrics"]["log_loss"]["mean"] for each in list(models["models"].values())[:3])
    assert others == pytest.approx([plain, plain], rel=1e-4)


@pytest.mark.slow
def test_an_embedding_gets_its_codes_unscaled(cli, table):
    codes = np.arange(len(table)) % 6
    pd.DataFrame({"k": codes, "a": table.a, "y": codes * 7 % 5 + 0.1 * table.a}).to_csv("table.csv", index=False)
    ran = cli("cv", "table.csv", "--target", "y", "--model", f"lookup={MODULES}:lookup", "--folds", 2)
    assert "'k' unscaled" in ran.err
    assert ran.summary["models"]["lookup"]["metrics"]["r2"]["mean"] > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loss", "labels", "flags", "code", "words"),
    [
        ("poisson", np.arange(40) + 0.5, (), 2, "logarithm"),
        ("pos_weight", ["churn", "stay", "stay"], (), 0, "'stay', and not 'churn'"),
        ("fifth", list("abcde"), ("--weight", "b"), 2, "cannot be weighed"),
    ],
)
def test_a_loss_that_means_something_else_is_named(cli, table, loss, labels, flags, code, words):
    table.assign(y=np.resize(labels, len(table))).to_csv("table.csv", index=False)
    model = "--model", f"{MODULES}:with_loss", "--set", f"with_loss.loss={loss}", "--epochs", 1
    assert words in cli("cv", "table.csv", "--target", "y", *model, "--folds", 2, *flags, code=code).err
