"""How long a network trains: as the settings say or, for a built-in that is not told, as suits its rows."""

import math

from pipeline.models.chain import BAGGED, Stage
from pipeline.spec.settings import Modelling
from pipeline.spec.training import TrainingSettings

TABULAR_BATCH = 128
_TABULAR_STEPS = (700, 40_000)  # on a thousand rows, and on any number
_MOST_TABULAR_EPOCHS = 256
_MLP_STEPS, _MLP_PATIENCE_STEPS = 100_000, 3_000
_MLP_EPOCHS = (10, 1_000)
VALIDATION_SHARE = 0.1
_VALIDATION_ROWS, _LARGEST_VALIDATION_SHARE = 80, 0.3


def own_settings(stage: Stage, settings: Modelling) -> list[str]:
    """Those that it chooses by itself, in place of their defaults."""
    if stage.is_builtin(*BAGGED):
        return [name for name in ("epochs", "batch_size") if not settings.given(name)]
    return ["epochs"] if stage.is_builtin("mlp") and not settings.given("epochs", "patience") else []


def training_for(stage: Stage, settings: Modelling, rows: int, *, validates: bool = True) -> TrainingSettings:
    """Fits of about the same size get the same, so that they can share a program."""
    own, rounded = own_settings(stage, settings), rounded_rows(rows)
    size = TABULAR_BATCH if "batch_size" in own else settings.batch_size
    steps = math.ceil(rounded / size)
    if stage.is_builtin(*BAGGED):
        wanted = min(_TABULAR_STEPS[0] * math.sqrt(rounded / 1_000), _TABULAR_STEPS[1])
        epochs = _within(wanted / steps, 1, _MOST_TABULAR_EPOCHS) if "epochs" in own else settings.epochs
        return TrainingSettings(epochs, size, (settings.patience or epochs) if validates else None)
    if own and validates:
        patience = _within(_MLP_PATIENCE_STEPS / steps, 2, max(10, rounded // 16))  # few rows improve by luck
        return TrainingSettings(_within(_MLP_STEPS / steps, *_MLP_EPOCHS), size, patience)
    return TrainingSettings(settings.epochs, size, settings.patience)


def validation_share(stage: Stage, settings: Modelling, rows: int) -> float:
    """One that chooses its own length holds out more of a small table, whose tenth would show it little."""
    if settings.validation_size or "epochs" not in own_settings(stage, settings):
        return settings.validation_size or VALIDATION_SHARE
    return min(max(_VALIDATION_ROWS / rows, VALIDATION_SHARE), _LARGEST_VALIDATION_SHARE)


def rounded_rows(rows: int) -> int:
    """To a power of two."""
    return 1 << round(math.log2(max(1, rows)))


def _within(count: float, least: int, most: int) -> int:
    return min(max(round(count), least), most)
