"""A stored fit, brought back to life."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from pipeline.data.preprocessing import Statistics
from pipeline.errors import InputError, describe
from pipeline.models import usercode
from pipeline.models.chain import Stage
from pipeline.results import Kept, Prediction
from pipeline.stages import estimating
from pipeline.stages.isolation import isolated
from pipeline.stages.keeping import foreign_types
from pipeline.stages.making import maker
from pipeline.stages.targets import TargetScale, network_prediction
from pipeline.store.model_version import Recipe
from pipeline.training.loading import load_keras


@dataclass(frozen=True, eq=False)
class FittedChain:
    statistics: Statistics | None
    steps: list[tuple[Stage, Callable[[Any], Any]]]

    def predict(self, x: Any) -> Prediction:
        """`x` is already preprocessed with `statistics`."""
        for stage, step in self.steps:
            with isolated(stage):
                x = step(x)
        return x


def arrays_under(kept: Kept, prefix: str) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): each for name, each in kept.arrays.items() if name.startswith(prefix)}


class Restorer:
    """Loads each architecture once, however many groups share it. No `backend` means that Keras is already loaded."""

    def __init__(self, backend: str | None, trust_code: bool) -> None:
        self._backend, self._trust_code = backend, trust_code
        self._networks: dict[tuple[Any, ...], Any] = {}

    def chain(self, recipe: Recipe, kept: Kept) -> FittedChain:
        target, statistics = arrays_under(kept, "target/"), arrays_under(kept, "statistics/")
        scale = TargetScale(bool(target["log"]), target["mean"], target["scale"]) if target else None
        steps = []
        for index, stage in enumerate(recipe.stages):
            restore = self._estimator_step if kept.stages[index]["kind"] == "estimator" else self._network_step
            try:
                stage = self.runnable(stage, kept.stages[index])
                with isolated(stage, self._backend):
                    steps.append((stage, restore(recipe, kept, index, scale)))
            except InputError:
                raise
            except Exception as error:
                raise InputError(
                    f"The stored {stage.name} cannot be loaded here: {describe(error)}. Install the library versions "
                    "that `manyfit models list --json` shows, or train it again."
                ) from None
        return FittedChain(Statistics.from_arrays(statistics) if statistics else None, steps)

    def runnable(self, stage: Stage, about: dict[str, Any]) -> Stage:
        """The stage for `isolated`, which imports its code: so only with code that it needs and that is trusted."""
        if self._backend and about["kind"] != "estimator":
            load_keras(self._backend)
        code = stage.code if about["needs_code"] and self._trust_code else None
        return replace(stage, code=code, sklearn=about.get("sklearn", {}))

    def estimator(self, stage: Stage, kept: Kept, index: int) -> Any:
        import skops.io

        data = kept.estimators[f"{index}.skops"]
        types = skops.io.get_untrusted_types(data=data)
        if foreign_types(types):  # by the file's content, not by what the manifest says of it
            self._users_names(stage)
        return skops.io.loads(data, trusted=types)

    def network(self, recipe: Recipe, kept: Kept, index: int) -> tuple[Any, Any, list[np.ndarray]]:
        """The shared Keras model, its compiled forward pass, and this fit's weights. Use inside `isolated`."""
        from pipeline.training import saving
        from pipeline.training.applying import Applier

        stage, about = recipe.stages[index], kept.stages[index]
        if (key := (about["network"], about["form"], stage.code and stage.code.digest)) not in self._networks:
            names = self._users_names(stage) if about["needs_code"] else {}
            if file := kept.networks.get(about["network"]):
                model = saving.from_bytes(file, names)
            else:
                schema, shape = recipe.schema, tuple(about["input_shape"])
                self._users_names(stage)
                build = maker(stage, shape, schema.task, len(schema.classes) or len(schema.targets))
                model = saving.rebuild(build, shape, about["seed"])
            self._networks[key] = model, Applier(model, about["form"]), model.get_weights()
        model, applier, weights = self._networks[key]
        if about["kind"] == "network":
            weights = [kept.arrays[f"{index}/weights/{place}"] for place in range(about["weights"])]
        if (expected := kept.arrays.get(f"{index}/probe")) is not None:
            probe = saving.probe_rows(tuple(about["input_shape"]), about["input_type"])
            if not saving.agree(applier.apply(weights, probe), expected):
                raise ValueError("it does not predict what it did when it was trained")
        return model, applier, weights

    def _users_names(self, stage: Stage) -> dict[str, Any]:
        if not self._trust_code:
            raise InputError(
                f"The stored {stage.name} needs code that is not Keras's or scikit-learn's. "
                "If you trust whoever wrote this store, add --trust-code."
            )
        return vars(usercode.load(stage.code)) if stage.code and stage.code.files else {}

    def _estimator_step(self, recipe: Recipe, kept: Kept, index: int, scale: TargetScale | None) -> Any:
        estimator = self.estimator(recipe.stages[index], kept, index)
        if index < len(recipe.stages) - 1:
            return partial(estimating.transform, estimator)
        codes = kept.arrays.get(f"{index}/classes")
        return partial(estimating.predict, estimator, scale=scale, codes=codes, n_classes=len(recipe.schema.classes))

    def _network_step(self, recipe: Recipe, kept: Kept, index: int, scale: TargetScale | None) -> Any:
        _, applier, weights = self.network(recipe, kept, index)
        from pipeline.stages.networks import flat, network_input

        last, form = index == len(recipe.stages) - 1, kept.stages[index]["form"]

        def step(x: Any) -> Any:
            output = applier.apply(weights, network_input(x))
            return network_prediction(output, form, scale) if last else flat(output)

        return step
