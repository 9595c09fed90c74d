"""The settings by which one fit of a network trains."""

from dataclasses import dataclass

_EPOCHS_PER_PATIENCE = 20  # before early stopping ends a fit


@dataclass(frozen=True)
class TrainingSettings:
    epochs: int
    batch_size: int
    patience: int | None = None

    @property
    def likely_epochs(self) -> int:
        return min(self.epochs, _EPOCHS_PER_PATIENCE * self.patience) if self.patience else self.epochs
