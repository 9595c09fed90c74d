"""From `--model`, `--set` and `--grid` to chains of stages. Runs in the driver, so it builds nothing."""

import itertools
import math
import os
import re
import sys
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pipeline.base import limits
from pipeline.base.hashing import digest
from pipeline.base.messages import nearest
from pipeline.base.redaction import HIDDEN, redacted, secrets_in
from pipeline.errors import InputError, no_such_file
from pipeline.models.estimators import ESTIMATORS
from pipeline.models.sources import Code, gather

NETWORKS = ("tabular", "mlp", "autoencoder")
BLEND = "auto"
BAGGED = (BLEND, "tabular")  # fitted once for each inner fold
BUILT_INS = (BLEND, *NETWORKS, *ESTIMATORS)
POOLED = "pooled:"  # before the name of a model that is fitted once on all groups
_NETWORK_LIBRARIES = {"keras", "tensorflow", "torch"}


@dataclass(frozen=True)
class Stage:
    """One link of a chain, in a form that travels without any machine-learning library."""

    name: str
    source: Literal["builtin", "file", "saved", "column", "function", "object"]
    params: Mapping[str, Any] = field(default_factory=dict)
    code: Code | None = None  # file; function: a copy of its source, when bound for a store
    payload: bytes = field(default=b"", repr=False)  # saved: the .keras file; function, object: its pickle
    sklearn: Mapping[str, Any] = field(default_factory=dict)  # what the caller changed with sklearn.set_config
    in_process: bool = False  # its fits are for the caller alone, so `payload` does for their code

    @property
    def fingerprint(self) -> str:
        parts = self.name, self.source, self.params, self.code and self.code.digest, self.payload
        return digest(*parts, self.sklearn) if self.sklearn else digest(*parts)

    @property
    def has_code(self) -> bool:
        """Whether a saved fit can call the user's function again."""
        return bool(self.code or (self.in_process and self.payload))

    @property
    def takes_params(self) -> bool:
        return self.source not in ("saved", "column")

    @property
    def uses_keras(self) -> bool:
        """A guess, good enough to start importing Keras early."""
        if self.source == "builtin":
            return self.name in NETWORKS
        return self.source == "saved" or bool(self.imports & {"keras", "tensorflow"})

    @property
    def is_network_alone(self) -> bool:
        """Whether it certainly does without scikit-learn, and without Keras's wrappers for it."""
        if not (self.code and self.source == "file"):
            return self.source in ("saved", "column") or self.is_builtin(*NETWORKS)
        others = self.imports - _NETWORK_LIBRARIES - {"numpy"} - sys.stdlib_module_names
        wraps = any("SKLearn" in text for text in self.code.files.values())
        return bool(self.imports & _NETWORK_LIBRARIES) and not others and not wraps

    @property
    def imports(self) -> set[str]:
        if self.code and self.source == "file":
            return self.code.imports
        return {
            name for name in (*_NETWORK_LIBRARIES, "cuml") if name.encode() in self.payload and self.source != "saved"
        }

    @property
    def scales_target(self) -> bool:
        """Whether this is a built-in that standardises its target without being asked."""
        return self.source == "builtin" and (self.name not in ESTIMATORS or ESTIMATORS[self.name].scales_target)

    def without_secrets(self, text: str) -> str:
        """A message from its code, which may quote its parameters."""
        return redacted(text, known=secrets_in(self.params))

    def own(self, params: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the STAGE.PARAM values that are for this stage, by PARAM."""
        prefix = f"{self.name}."
        return {key.removeprefix(prefix): value for key, value in params.items() if key.startswith(prefix)}

    def with_params(self, params: Mapping[str, Any]) -> "Stage":
        """With those of the STAGE.PARAM values that are its own, in place of any that it had."""
        return replace(self, params={**self.params, **self.own(params)})

    def is_builtin(self, *names: str) -> bool:
        return self.source == "builtin" and self.name in names


@dataclass(frozen=True)
class Chain:
    name: str
    stages: tuple[Stage, ...]
    raw: bool = False  # takes the caller's X as it is, without our preprocessing
    family: str | None = None  # the model whose grid point this is
    spelling: str = ""  # as `--model` would take it here, without a name; a placeholder for a Python object

    @property
    def fingerprint(self) -> str:
        return digest([stage.fingerprint for stage in self.stages], self.raw)

    @property
    def has_users_code(self) -> bool:
        """If so, its fingerprint does not say all that its fits depend on."""
        is_own = any(stage.source in ("file", "function", "object") for stage in self.stages)
        return is_own or any(callable(value) for stage in self.stages for value in stage.params.values())

    @property
    def learns(self) -> bool:
        """Whether a search or another seed could change it."""
        return not self.is_baseline and self.stages[0].source != "column"

    @property
    def in_process(self) -> "Chain":
        """For fits that the caller will hold, and no store."""
        return replace(self, stages=tuple(replace(stage, in_process=True) for stage in self.stages))

    @property
    def is_bagged(self) -> bool:
        return self.stages[-1].is_builtin(*BAGGED)

    @property
    def is_blend(self) -> bool:
        return self.stages[-1].is_builtin(BLEND)

    @property
    def is_baseline(self) -> bool:
        return len(self.stages) == 1 and self.stages[0].is_builtin("baseline")


BASELINE = Chain("baseline", (Stage("baseline", "builtin"),))


def with_baseline(chains: Sequence[Chain]) -> tuple[Chain, ...]:
    return (*chains, BASELINE) if all(chain.name != BASELINE.name for chain in chains) else tuple(chains)


def parse_chain(text: str, folder: Path) -> Chain:
    """`[NAME=]STAGE[+STAGE...]`, with files found from `folder`. A `+` or `=` in a folder's name is the path's."""
    if column := re.fullmatch(r"(?:([^=:]+)=)?\s*column:(.+)", text, re.IGNORECASE):
        stage = Stage(column[2].strip(), "column")
        return Chain((column[1] or text).strip(), (stage,), spelling=f"column:{stage.name}")
    named = re.fullmatch(r"([^=/\\]+)=(.+)", text)
    parts: list[str] = []
    for piece in (named[2] if named else text).split("+"):
        if parts and re.search(r"[/\\]", parts[-1]) and not re.search(r"(\.keras|\.py:\w+)\s*$", parts[-1]):
            parts[-1] += "+" + piece
        else:
            parts.append(piece)
    parts = [part.strip() for part in parts]
    stages = tuple(_parse_stage(part, folder) for part in parts)
    spelling = "+".join(
        part if stage.source == "builtin" else (folder / os.path.expanduser(part)).as_posix()
        for part, stage in zip(parts, stages, strict=True)
    )
    return Chain(named[1].strip() if named else text, stages, spelling=spelling)


def _parse_stage(text: str, folder: Path) -> Stage:
    if text.lower() in BUILT_INS:
        return Stage(text.lower(), "builtin")
    if text.lower().startswith("column:"):
        raise InputError(
            f"A column is a whole model, and needs its name: --model column:NAME, not {text!r} in a chain."
        )
    if text.endswith(".keras"):
        return Stage(Path(text).stem, "saved", payload=_existing(folder, text).read_bytes())
    if match := re.fullmatch(r"(.+\.py):(\w+)", text):
        return Stage(match[2], "file", code=gather(_existing(folder, match[1]), match[2]))
    if text.rstrip(":").endswith(".py"):
        raise InputError(f"Name the function that builds the model, as in {text.rstrip(':')}:build.")
    raise InputError(
        f"There is no built-in model {text!r}. {nearest(text, BUILT_INS)} Your own is written file.py:function."
    )


def _existing(folder: Path, text: str) -> Path:
    path = folder / os.path.expanduser(text)
    if not os.path.isfile(path):
        raise no_such_file(path)
    return path


def configure(chains: Sequence[Chain], overrides: Mapping[str, Any], grid: Mapping[str, Sequence[Any]]) -> list[Chain]:
    """Apply the parameters, and make each point of the grid a chain of its own."""
    require_stages(chains, [*overrides, *grid])
    for key in grid:
        if key in overrides:
            raise InputError(f"{key} is given by both --set and --grid. Remove one.")
    axes = [{key: grid[key] for key in _own(chain, grid)} for chain in chains]
    if sum(math.prod(map(len, own.values())) for own in axes) > limits.MAX_MODELS:
        raise InputError(f"That is more than the limit of {limits.MAX_MODELS:,} models. Use a smaller --grid.")
    run = uuid.uuid4().hex
    chains = [replace(chain, stages=tuple(_in_run(stage, run) for stage in chain.stages)) for chain in chains]
    configured = [
        _at_point(chain, overrides, dict(zip(own, values, strict=True)), number)
        for chain, own in zip(chains, axes, strict=True)
        for number, values in enumerate(itertools.product(*own.values()), 1)
    ]
    _check(configured)
    return configured


def require_stages(chains: Sequence[Chain], keys: Iterable[str]) -> None:
    """Each STAGE.PARAM must be for a stage of some chain."""
    stages = {stage.name for chain in chains for stage in chain.stages if stage.takes_params}
    for key in keys:
        if (stage := key.partition(".")[0]) not in stages:
            remedy = f"Add --model {stage}." if stage in BUILT_INS else nearest(stage, sorted(stages))
            raise InputError(f"{key} is for the stage {stage!r}, which no model has. {remedy}")


def _in_run(stage: Stage, run: str) -> Stage:
    return replace(stage, code=replace(stage.code, run=run)) if stage.code else stage


def _own(chain: Chain, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if any(key.partition(".")[0] == stage.name for stage in chain.stages)]


def _at_point(chain: Chain, overrides: Mapping[str, Any], point: Mapping[str, Any], number: int) -> Chain:
    stages = tuple(replace(stage, params=stage.own({**overrides, **point})) for stage in chain.stages)
    if not point:
        return replace(chain, stages=stages)
    shown = {key: value if HIDDEN not in str(safe := redacted(value, key)) else safe for key, value in point.items()}
    label = ", ".join(f"{key.partition('.')[2]}={value}" for key, value in shown.items())
    label += f", point {number}" * (HIDDEN in label)  # which may be all that tells them apart
    return replace(chain, stages=stages, name=f"{chain.name}[{label}]", family=chain.name)


def _check(chains: Sequence[Chain]) -> None:
    if not chains:
        raise InputError("There is no model to fit. Give one with --model.")
    seen = set()
    for chain in chains:
        if chain.name in seen:
            raise InputError(f"Two models are called {chain.name!r}. Remove one, or name them: --model NAME=MODEL.")
        seen.add(chain.name)
        if chain.name == BASELINE.name and chain.fingerprint != BASELINE.fingerprint:
            raise InputError("The name 'baseline' is kept for the constant model, as it is. Choose another name.")
        if chain.stages[-1].is_builtin("autoencoder"):
            raise InputError("An autoencoder predicts nothing by itself. Add an estimator, as in autoencoder+ridge.")
        if any(stage.source == "column" for stage in chain.stages[1:]):
            raise InputError(f"A column is a whole model, so {chain.name!r} cannot run. Give it a --model of its own.")
        for stage in chain.stages[:-1]:
            if stage.is_builtin(*BAGGED, *ESTIMATORS) or stage.source == "column":
                raise InputError(
                    f"{stage.name} can only end a chain, so {chain.name!r} cannot run. "
                    "To compare models, give each its own --model."
                )
