"""Write the manual's pages of flags and of the Python API. Run `python -m tools.reference` after changing either."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import manyfit
from pipeline.api.cluster import WarmCluster
from pipeline.api.fit import CrossValidation
from pipeline.api.signatures import SETTINGS_HEADING, keyword_default, keyword_help
from pipeline.api.stored_model import StoredModel
from pipeline.base.messages import flag
from pipeline.cli.app import VERBS, VERBS_OF_MODELS
from pipeline.cli.flags import flag_help, metavar
from pipeline.spec.settings import Cv, Joining, Retrain

FOLDER = Path(__file__).parents[1] / "docs/reference"
NOTE = "<!-- Written by `python -m tools.reference`. Edit the settings and the docstrings instead. -->"
COMMANDS = VERBS | {f"models {verb}": each for verb, each in VERBS_OF_MODELS.items()}
FUNCTIONS = ["cross_validate", "train", "retrain", "load", "map", "start_cluster"]
RESULTS = {"cross_validate": CrossValidation, "load": StoredModel, "start_cluster": WarmCluster}
METHODS = ["fit", "predict", "predict_proba", "decision_function", "as_estimator", "close"]
COMMANDS_OPENING = """# Commands and flags

`manyfit VERB --help` lists the same. `python -m manyfit VERB` and `python -m pipeline VERB` do as `manyfit VERB` does,
and so does `python -m pipeline.flows.VERB` for the first four. DATA is a [table](tables.md) or a
[flow file](flow-files.md).

Every switch below has a negation, such as `--no-header`. Each command also takes `--json`, with which standard output
holds the summary and nothing else. Progress and warnings go to standard error. A flag that takes one value and is given
two uses the last, with a warning."""
PYTHON_OPENING = """# Python API

`help()` shows the same, and editors complete and check the keywords. These names, the flags and the
[stored formats](stores.md) stay compatible in later releases. `import pipeline` gives the same names; the modules
inside it may change.

A call leaves your environment, logging and random state as it found them, and a script needs no main guard. Warnings
are Python's. Notices are in the summary and the printed result, and go to the logger `manyfit` at level INFO."""


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def with_code(text):
    """Flags and keywords in backticks, so that no renderer makes dashes or links of them."""
    return re.sub(r"--[a-z-]+|\b[a-z_]+=(?:True|False)?(?![\w\[])|\{.*\}|\S*\[V1,V2]|'0 3 \* \* \*'", r"`\g<0>`", text)


def flags_table(kind, names):
    rows = []
    for name in names:
        field = kind.model_fields[name]
        typed = f"{flag(name)} {metavar(field)}"
        if field.annotation is bool:
            typed = flag(name) + f"`, `{flag('no_' + name)}" * field.default
        rows.append([f"`{typed}`", with_code(flag_help(field)) + " Required." * field.is_required()])
    return table(["flag", "meaning"], rows)


def groups_of(kind):
    groups = defaultdict(list)
    for name in kind.model_fields:
        if name != "data":
            groups[kind.group_of(name)].append(name)
    return groups


def commands_page():
    """A large group of flags that several commands take is listed once."""
    takers = defaultdict(list)
    for kind, _ in COMMANDS.values():
        for group, names in groups_of(kind).items():
            takers[group] += [names] * (len(names) > 2)
    shared = {group: each[0] for group, each in takers.items() if len(each) > 1}
    parts = [COMMANDS_OPENING, NOTE]
    for verb, (kind, command) in COMMANDS.items():
        groups = groups_of(kind)
        own = [name for group, names in groups.items() if group not in shared for name in names]
        parts += [f"## `manyfit {verb}{' DATA' * ('data' in kind.model_fields)}`", with_code(command.__doc__)]
        parts.append(flags_table(kind, own))
        if titles := [group.__doc__.lower() for group in groups if group in shared]:
            links = ", ".join(f"[{title}](#{title.replace(' ', '-')})" for title in titles)
            parts.append(f"It also takes the flags for {links}.")
    for group, names in shared.items():
        parts += [f"## {group.__doc__}", flags_table(group, names)]
    return "\n\n".join(parts) + "\n"


def described(thing):
    """A docstring, with its `name: meaning` lines as a list."""
    text = inspect.getdoc(thing).partition(SETTINGS_HEADING)[0]
    return re.sub(r"^([A-Za-z_]+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE).replace("\n    ", "\n  ")


def settings_of(thing):
    return re.findall(r"^(\w+): ", inspect.getdoc(thing).partition(SETTINGS_HEADING)[2], re.MULTILINE)


def call_of(name, thing):
    settings, shown = settings_of(thing), []
    for parameter in inspect.signature(thing).parameters.values():
        if parameter.name not in ("self", "parameters", *settings):
            shown.append(parameter.replace(annotation=parameter.empty))
    arguments = str(inspect.Signature(shown))[1:-1].replace("'", '"')  # as ruff formats a page's code
    return f"{name}({', '.join(filter(None, [arguments, '**settings' * bool(settings)]))})"


def entry(name, thing):
    parts = [f"## `{name}`", f"```python\n{call_of(f'manyfit.{name}', thing)}\n```", described(thing)]
    if settings := settings_of(thing):
        shared = settings_of(manyfit.train)
        is_wider = name != "train" and set(shared) < set(settings)
        listed = [f"`{each}`" for each in settings if not (is_wider and each in shared)]
        parts.append(f"Its [settings](#settings): {'those of `train`, and ' * is_wider}{', '.join(listed)}.")
    return parts


def methods_of(kind):
    methods = {name: getattr(kind, name) for name in METHODS if hasattr(kind, name)}
    return [f"**`{call_of(name, each)}`**: {described(each)}" for name, each in methods.items()]


def python_page():
    parts = [PYTHON_OPENING, NOTE]
    for name in FUNCTIONS:
        parts += entry(name, getattr(manyfit, name))
        if result := RESULTS.get(name):
            parts += [f"### `{result.__name__}`", described(result), *methods_of(result)]
    for estimator in (manyfit.Regressor, manyfit.Classifier):
        parts += entry(estimator.__name__, estimator) + methods_of(estimator)
    for error in (manyfit.InputError, manyfit.RunError):
        parts += [f"## `{error.__name__}`", described(error)]
    fields = Cv.model_fields | Retrain.model_fields | Joining.model_fields
    used = {each for name in FUNCTIONS for each in settings_of(getattr(manyfit, name))}
    rows = [
        [f"`{name}`", f"`{keyword_default(name, field)!r}`", with_code(keyword_help(name, field))]
        for name, field in fields.items()
        if name in used
    ]
    return "\n\n".join([*parts, "## Settings", table(["keyword", "default", "meaning"], rows)]) + "\n"


PAGES = {FOLDER / "commands.md": commands_page, FOLDER / "python.md": python_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        path.write_text(page(), encoding="utf-8", newline="\n")
