from pathlib import Path

import pytest

from tests.flows.support import ESTIMATORS, NETWORKS

TRAINS_AT_IMPORT = """
import keras, numpy
def build():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model
def main():
    build().fit(numpy.ones((4, 3)), numpy.ones(4), epochs=10**9)
main()
"""


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("tabel.csv --target y", "'table.csv'"),
        ("table.csv --target yy", "Did you mean 'y'"),
        ("table.csv", "--target"),
        ("typo.toml", "unknown key 'epocs'. Did you mean 'epochs'"),
        ("short.csv --target y", "too few rows"),
        ("{cv} --model rigde", "Did you mean 'ridge'"),
        ("{cv} --model logistic", "cannot do regression"),
        ("{cv} --model ridge+mlp", "can only end a chain"),
        ("{cv} --model ridge --model ridge", "Two models are called"),
        ("{cv} --model ridge --set ridge.alfa=1", "Did you mean 'alpha'"),
        ("{cv} --model ridge --set ridge.alpha=-1", "'alpha' parameter"),
        ("{cv} --model ridge --set mlp.hidden=[3]", "which no model has"),
        ("{cv} --model ridge --patience 3", "--patience is for networks"),
        ("{cv} --model mlp --set mlp.epochs=3", "Use --epochs"),
        ("{cv} --set mlp.hidden=[3]", "Add --model mlp"),
        ("{cv} --set auto.hidden=[3]", "tabular.PARAM"),
        ("{cv} --set auto.learner=forest", "no learner"),
        ("{cv} --set auto.boosting.max_leaf_nodes=1", "from 2"),
        ("{cv} --set auto.tabular.activation=cos", "mish"),
        ("{cv} --model tabular+ridge", "only end a chain"),
        ("{cv} --splits 0 --test-size 0", "--test-size should be greater than 0"),
        ("{cv} --test-size 2", "with --time a whole number of periods"),
        ("{cv} --time a --test-size 2.5", "with --time a whole number of periods"),
        ("{cv} --time a --shuffle", "different ways to split"),
        ("{cv} --pooled", "--pooled needs --by"),
        ("{cv} --segment d", "--segment"),
        ("{cv} --splits 3 --folds 3", "Choose one"),
        ("{cv} --metric accuracy", "no metric 'accuracy'"),
        ("{cv} --out .", "not a manyfit run"),
        ("{cv} --model modle.py:build", "Did you mean 'model.py'"),
        ("{cv} --model model.py", "model.py:build"),
        ("{cv} --model model.py:build", "under `if __name__ == '__main__':`"),
        ("{cv} --model broken.py:build", "line 1, is not valid Python"),
        ("{cv} --model empty.keras+ridge", "Keras cannot load"),
        ("{cv} --model {estimators}:rising", "Did you mean 'raising'"),
        ("{cv} --model {estimators}:raising", "KeyError: 'no such layer' (user_estimators.py, line"),
        ("{cv} --model {estimators}:forgetful", "returned nothing"),
        ("{cv} --model {estimators}:needy", "--set needy.width=VALUE"),
        ("{cv} --model {networks}:reusing", "Create the layers"),
        ("{cv} --model {networks}:uncompiled", "model.compile"),
    ],
)
def test_bad_input_exits_2_with_the_remedy_and_leaves_nothing(cli, table, flags, words):
    table[:4].to_csv("short.csv", index=False)
    files = {"typo.toml": "epocs = 3", "model.py": TRAINS_AT_IMPORT, "broken.py": "def build(:", "empty.keras": ""}
    for name, text in files.items():
        Path(name).write_text(text)
    parts = flags.replace("{cv}", "table.csv --target y").split()
    done = cli("cv", *(part.format(estimators=ESTIMATORS, networks=NETWORKS) for part in parts), code=2)
    assert words in done.err
    assert (done.out, done.err.count("Error: ", 0, done.err.index("Error: ") + 7)) == ("", 1)
    assert not list(Path().glob("runs/*"))
