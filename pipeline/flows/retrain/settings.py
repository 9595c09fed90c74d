"""A night's settings: those that are given, over those that the store's current version was given."""

import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.base.messages import flag, plain_list
from pipeline.data.parse.names import folded
from pipeline.errors import InputError
from pipeline.models.chain import Chain, configure, parse_chain
from pipeline.models.estimators import ESTIMATORS
from pipeline.registry.given import Given, as_flags, given_in, runs_files, vouched_folder
from pipeline.spec.arguments import NO_ARGUMENTS, Arguments
from pipeline.spec.settings import Modelling, Reading, Retrain, Searching, Versions
from pipeline.spec.sources import validate
from pipeline.spec.spaces import AUTO, TRAINING_SETTINGS
from pipeline.spec.values import names_code
from pipeline.store.model_store import Store, backend_for
from pipeline.store.model_version import Version

_WAYS_TO_SPLIT = ("time", "group", "shuffle")
_OF_ONE_KIND_OF_FILE = Reading.model_fields.keys() - {"missing"}
_TAKE_A_COLUMN = ("target", "feature", "categorical", "raw", "by", "group", "time")


class Night(NamedTuple):
    settings: Retrain
    chain: Chain
    notice: str  # of what was kept


def night_of(
    values: Mapping[str, Any], chain: Chain | None = None, folder: Path = Path(), arguments: Arguments = NO_ARGUMENTS
) -> Night:
    """`values` are flags or keywords, of which an empty one resets. A model among them is found from `folder`."""
    reset = {name for name, value in values.items() if _resets(value)}
    given = {name: own for name, value in values.items() if (own := _without_reset(value)) is not None}
    if not chain and "model" in given:
        chain = parse_chain(validate(Modelling, {"model": given["model"]}).model[0], folder)
    kept = Given()
    if current := _current(given):
        stored = given_in(current)
        kept = {
            name: value for name, value in stored.items() if name not in reset | _displaced(given, arguments, current)
        }
        kept = _fitting(kept, given, chain)
        _require_values(kept, current)
        is_own = runs_files(kept) and not given.get("trust_code")
        home = _home(Path(given["store"]).expanduser(), stored, kept, current, is_vouched=is_own)
        if "model" in kept:
            chain = replace(parse_chain(kept["model"], home), name=current.manifest["model"])
        if names_code(kept.get("metric")):
            kept["metric"] = str(home / kept["metric"])
        given = {"backend": backend_for(current.manifest)} | given
    cleared = {"feature": ()} if "feature" in reset else {}
    settings = validate(Retrain, cleared | kept | given | _added(kept, given))
    chain = chain or parse_chain(settings.model[0], folder)
    notice = f"As for version {current.number}: {shlex.join(as_flags(kept))}" if current and kept else ""
    return Night(settings, configure([chain], settings.set, {})[0], notice)


def _resets(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return not value or any(isinstance(each, str) and not each for each in value)
    return value is None or (isinstance(value, str) and not value)


def _without_reset(value: Any) -> Any:
    if not _resets(value):
        return value
    return [each for each in value or () if each != ""] or None


def _current(given: Mapping[str, Any]) -> Version | None:
    store = Store.if_made(validate(Versions, {name: given[name] for name in given.keys() & {"store"}}).store)
    return Version.read(store) if store and store.serving() is not None else None


def _displaced(given: Mapping[str, Any], arguments: Arguments, current: Version) -> set[str]:
    """The stored settings for which tonight has something else."""
    names = given.keys() - {"set", "drop"}
    if any(given.get(name) for name in _WAYS_TO_SPLIT):
        names |= set(_WAYS_TO_SPLIT)
    if Path(str(given.get("data", ""))).suffix.lower() != Path(current.manifest["data"]["name"] or "").suffix.lower():
        names |= _OF_ONE_KIND_OF_FILE
    objects = {"target": arguments.y, "weight": arguments.weights, "metric": arguments.metrics or None}
    return names | {name for name, value in objects.items() if value is not None}


def _fitting(kept: Given, given: Mapping[str, Any], chain: Chain | None) -> Given:
    """Without what would clash with tonight's settings, or do nothing for tonight's model."""
    ours = validate(Modelling, {"set": given.get("set", {})}).set
    tuned = validate(Searching, {"tune": given.get("tune", {})}).tune
    taken = {folded(str(name)) for role in _TAKE_A_COLUMN for name in _listed(given.get(role))}
    dropped = {folded(str(name)) for name in _listed(given.get("drop"))}
    kept = {name: value for name, value in kept.items() if name not in tuned}
    for name, value in kept.items():
        if name in ("set", "tune") and value:
            others = {*ours, *tuned, *given}
            kept[name] = {key: each for key, each in value.items() if key not in others and _is_for(key, chain)}
        elif name in ("drop", "feature", "categorical", "raw") and value:
            kept[name] = [each for each in value if folded(each) not in (taken if name == "drop" else dropped)]
    idle = {"model"} if chain else set()
    if chain and not _may_train_a_network(chain):
        idle |= {"engine", *Modelling.affecting("networks")} - (
            {"patience", "validation_size"} if _boosts(chain) else set()
        )
    if not (tuned or kept.get("tune", {}) != {}):
        idle |= {"trials"} if "interval" in {*kept, *given} else {"trials", "inner_folds"}
    if kept.get("set", {}) is None and "set" in given:  # it is given again, since it could not be kept
        idle.add("set")
    return {name: value for name, value in kept.items() if name not in idle and value not in ([], {})}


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


def _boosts(chain: Chain) -> bool:
    return chain.stages[-1].is_builtin("xgboost")


def _added(kept: Given, given: Mapping[str, Any]) -> dict[str, Any]:
    """--set and --drop add to the stored ones, so that a second column does not bring back the first."""
    both = kept.keys() & given.keys()
    added = {name: [*_listed(kept[name]), *_listed(given[name])] for name in both}
    return added | ({"drop": list(dict.fromkeys(added["drop"]))} if "drop" in both else {})


def _listed(value: Any) -> list[Any]:
    return [] if value is None else [value] if isinstance(value, str | int | Mapping) else list(value)


def _require_values(kept: Given, current: Version) -> None:
    if lost := [flag(name) for name, value in kept.items() if value is None]:
        raise InputError(
            f"Version {current.number} was trained with {plain_list(lost)}, which a store cannot keep if it is a "
            "Python object or holds a secret. Give it again or, to do without, give it an empty value."
        )


def _home(store: Path, stored: Given, kept: Given, current: Version, *, is_vouched: bool) -> Path:
    """The folder from which the stored model's files are found."""
    folder = vouched_folder(store, stored) if runs_files(stored) else None
    if is_vouched and not folder:
        named = {name: kept[name] for name in ("model", "metric") if runs_files({name: kept.get(name)})}
        raise InputError(
            f"Version {current.number} names code that this account has not run for this store. Give "
            f"`{shlex.join(as_flags(named))}` yourself or, if you trust whoever wrote the store, add --trust-code."
        )
    return Path() if not folder or folder == Path.cwd() else folder
