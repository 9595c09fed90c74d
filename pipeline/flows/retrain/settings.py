"""A night's settings: those that are given, over those that the store's current version was given."""

import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.base.messages import flag, plain_list
from pipeline.data.parse.names import folded
from pipeline.errors import InputError
from pipeline.models.chain import Chain, configure, parse_chain
from pipeline.models.estimators import ESTIMATORS
from pipeline.registry.given import as_flags, given_in, runs_files, vouched_folder
from pipeline.spec.arguments import NO_ARGUMENTS, Arguments
from pipeline.spec.settings import WAYS_TO_SPLIT, Modelling, Reading, Retrain, Searching, Versions
from pipeline.spec.sources import validate
from pipeline.spec.spaces import AUTO, TRAINING_SETTINGS
from pipeline.spec.values import listed, names_code
from pipeline.store.model_store import Store, backend_for
from pipeline.store.model_version import Version

Values = dict[str, Any]

_ADDED_TO = ("set", "drop")  # so that a second column does not bring back the first
_OF_ONE_KIND_OF_FILE = Reading.model_fields.keys() - {"missing"}
_OF_FEATURES = ("feature", "categorical", "raw")


class Night(NamedTuple):
    settings: Retrain
    chain: Chain
    notice: str  # of what was kept


def night_of(
    values: Mapping[str, Any], chain: Chain | None = None, folder: Path = Path(), arguments: Arguments = NO_ARGUMENTS
) -> Night:
    """`values` are flags or keywords, of which an empty one resets. A model among them is found from `folder`."""
    given, reset = _parted(values)
    if not chain and "model" in given:
        chain = parse_chain(validate(Modelling, {"model": given["model"]}).model[0], folder)
    kept, notice = Values(), ""
    if current := _current(given, has_target="target" in given or arguments.y is not None):
        kept = _kept(current, given, reset, chain, arguments)
        home = _home(current, kept, given)
        if "model" in kept:
            chain = replace(parse_chain(kept["model"], home), name=current.manifest["model"])
        if names_code(kept.get("metric")):
            kept["metric"] = str(home / kept["metric"])
        notice = f"As for version {current.number}: {shlex.join(as_flags(kept))}" if kept else ""
        kept["backend"] = backend_for(current.manifest)
    if "feature" in reset:
        kept["feature"] = ()  # see `takes_any_columns`
    both = {name: [*listed(kept[name]), *listed(given[name])] for name in _ADDED_TO if name in kept and name in given}
    settings = validate(Retrain, kept | given | both)
    [chain] = configure([chain or parse_chain(settings.model[0], folder)], settings.set, {})
    return Night(settings, chain, notice)


def _parted(values: Mapping[str, Any]) -> tuple[Values, set[str]]:
    """The settings that have a value, and the names of those that are reset. `--drop= --drop a` is both."""
    given, reset = {}, set()
    for name, value in values.items():
        items = list(value) if isinstance(value, list | tuple) else [value]
        filled = [each for each in items if not (each is None or (isinstance(each, str | dict) and not each))]
        if len(filled) < max(1, len(items)):
            reset.add(name)
        if filled:
            given[name] = filled if isinstance(value, list | tuple) else value
    return given, reset


def _current(given: Values, *, has_target: bool) -> Version | None:
    if "store" not in given:
        return None  # which the settings will refuse
    path = validate(Versions, {"store": given["store"]}).store
    if (store := Store.if_made(path)) and store.serving() is not None:
        return Version.read(store)
    if not has_target:
        raise InputError(f"{path} has no model to take the settings from. Check --store, or give --target for a first.")
    return None


def _kept(current: Version, given: Values, reset: Collection[str], chain: Chain | None, arguments: Arguments) -> Values:
    stored = given_in(current)
    gone = {*reset, *_displaced(current, given, arguments), *_idle_for(chain)}
    if lost := [name for name, value in stored.items() if value is None and name not in gone | given.keys()]:
        without = "" if lost == ["model"] else ", or an empty value to do without"
        raise InputError(
            f"Version {current.number} was trained with {plain_list(list(map(flag, lost)))}, which a store cannot keep "
            f"if it is a Python object or holds a secret. Give it again{without}."
        )
    kept = _without_clashes({name: stored[name] for name in stored if name not in gone}, given, chain)
    if "tune" not in kept | given:
        kept.pop("trials", None)
        if "interval" not in kept | given:
            kept.pop("inner_folds", None)
    return kept


def _displaced(current: Version, given: Values, arguments: Arguments) -> set[str]:
    """The stored settings for which tonight has something else."""
    names = given.keys() - _ADDED_TO
    if any(given.get(name) for name in WAYS_TO_SPLIT):
        names |= set(WAYS_TO_SPLIT)
    if Path(str(given.get("data", ""))).suffix.lower() != Path(current.manifest["data"]["name"] or "").suffix.lower():
        names |= _OF_ONE_KIND_OF_FILE
    objects = {"target": arguments.y, "weight": arguments.weights, "metric": arguments.metrics or None}
    return names | {name for name, value in objects.items() if value is not None}


def _idle_for(chain: Chain | None) -> set[str]:
    """The settings that would do nothing for a model that is given."""
    if not chain:
        return set()
    if _may_train_a_network(chain):
        return {"model"}
    stopping = {"patience", "validation_size"} if chain.stages[-1].is_builtin("xgboost") else set()
    return {"model", "engine", *Modelling.affecting("networks")} - stopping


def _without_clashes(stored: Values, given: Values, chain: Chain | None) -> Values:
    """A parameter is either set or tuned, and a column either used or dropped. Tonight's word counts."""
    tuned = validate(Searching, {"tune": given.get("tune")}).tune
    parameters = {*validate(Modelling, {"set": given.get("set", {})}).set, *tuned, *given}
    dropped = {folded(str(name)) for name in listed(given.get("drop"))}
    used = {folded(str(name)) for role in (*_OF_FEATURES, "by", "group", "time") for name in listed(given.get(role))}
    kept = {name: value for name, value in stored.items() if value is not None and name not in tuned}
    for name in kept.keys() & {"set", "tune"}:
        kept[name] = {key: each for key, each in kept[name].items() if key not in parameters and _is_for(key, chain)}
    for name in kept.keys() & _OF_FEATURES:
        kept[name] = [each for each in kept[name] if folded(each) not in dropped]
    if "drop" in kept:
        kept["drop"] = [each for each in kept["drop"] if folded(each) not in used | dropped]
    return {name: value for name, value in kept.items() if value not in ([], {})}


def _is_for(key: str, chain: Chain | None) -> bool:
    """Whether a key of --set or --tune means something to tonight's model, if that is given."""
    if not chain:
        return True
    if key == AUTO:
        return any(stage.source == "builtin" for stage in chain.stages)
    if key in TRAINING_SETTINGS:
        return _may_train_a_network(chain)
    return any(key.startswith(f"{stage.name}.") for stage in chain.stages)


def _may_train_a_network(chain: Chain) -> bool:
    return not all(stage.is_builtin(*ESTIMATORS) or stage.source == "column" for stage in chain.stages)


def _home(current: Version, kept: Values, given: Values) -> Path:
    """The folder from which the files of the `kept` settings are found."""
    if not runs_files(kept):
        return Path()
    if folder := vouched_folder(Path(given["store"]).expanduser(), given_in(current)):
        return Path() if folder == Path.cwd() else folder
    if given.get("trust_code"):
        return Path()
    named = {name: value for name, value in kept.items() if runs_files({name: value})}
    raise InputError(
        f"Version {current.number} names code that this account has not run for this store. Give "
        f"`{shlex.join(as_flags(named))}` yourself or, if you trust whoever wrote the store, add --trust-code."
    )
