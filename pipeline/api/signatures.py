"""Showing each setting as a keyword of its own, to `help` and to a notebook's completion."""

import inspect
import textwrap
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic.fields import FieldInfo

from pipeline.api.wording import in_python_terms
from pipeline.spec.settings import SUITED_TO_THE_MODEL, Settings

F = TypeVar("F", bound=Callable[..., Any])
SETTINGS_HEADING = "\n\nSettings:\n"
_UNLIKE_THE_FLAG = {
    "set": "The models' parameters, such as {'ridge.alpha': 0.5}.",
    "grid": "Try each value as a model of its own, such as {'ridge.alpha': [0.1, 1]}.",
    "tune": "Search inside the training rows: 'auto', or spaces such as {'ridge.alpha': '0.01..100:log'}.",
    "quantiles": "Predict these quantiles of the target, such as [0.1, 0.5, 0.9]. The middle one is the prediction.",
    "out": "Write a run folder here. Finished fits in it are reused.",
    "scale": "Standardise the features. By default a table is, where that is harmless and unless it goes to an "
    "estimator object, and an array only for a built-in. True also does so for those.",
    "model": "Of start_cluster: start the workers that this model would get.",
    "strict": "Raise RunError on an alarm or a failed fit.",
}


def listing_keywords(kind: type[Settings], keywords: type) -> Callable[[F], F]:
    """Spell out `**settings`, which are the `keywords` of `kind`, in the signature and the docstring.

    Types are left to `keywords`, which editors read: sixty of them would bury the names. A class is an estimator,
    which goes on to take its model's parameters.
    """
    fields = {name: field for name, field in kind.model_fields.items() if name in keywords.__annotations__}

    def decorate(function: F) -> F:
        *own, rest = inspect.signature(function).parameters.values()
        parameters = [each.replace(annotation=each.empty) for each in own]
        groups = defaultdict(list)
        for name, field in fields.items():
            default = keyword_default(name, field)
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
            line = textwrap.fill(f"{name}: {keyword_help(name, field)}", 116, subsequent_indent="    ")
            groups[kind.group_of(name).__doc__].append(line)
        if inspect.isclass(function):
            parameters.append(inspect.Parameter("parameters", rest.kind))
        function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        listing = "\n".join("\n".join([f"\n{title}", *lines]) for title, lines in groups.items())
        function.__doc__ = (inspect.getdoc(function) or "") + SETTINGS_HEADING + listing
        return function

    return decorate


def keyword_default(name: str, field: FieldInfo) -> Any:
    return None if name in SUITED_TO_THE_MODEL else field.default


def keyword_help(name: str, field: FieldInfo) -> str:
    """A flag's help, as it reads in Python."""
    return _UNLIKE_THE_FLAG.get(name) or in_python_terms(field.description or "").replace("Repeat for", "A list for")
