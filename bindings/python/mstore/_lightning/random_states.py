"""The random states, which Lightning leaves out of its checkpoints."""

import warnings
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import CombinedLoader

from mstore._lightning import callers
from mstore._training import randomness, ranks

_KEY = "random_states"


class RandomStates(Callback):  # type: ignore[misc]
    """Adds every rank's random states to checkpoints, and restores them when `fit` resumes.

    Without it, a resumed run repeats its first epoch's dropout and shuffling. With it, training's random numbers no
    longer depend on validations, since Lightning may skip or repeat one as it resumes. It also refuses, before
    training begins, a strategy that would pass `CheckpointIO` by.
    """

    def __init__(self) -> None:
        #: The checkpoint's, until the first batch.
        self._saved: dict[str, Any] | None = None
        self._before_validation: dict[str, Any] | None = None
        #: Validation loaders that have a generator of ours, until the first batch.
        self._diverted: list[Any] = []

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        callers.check_strategy(trainer.strategy)
        self._saved = self._before_validation = None

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = ranks.gather(randomness.capture(trainer.strategy.root_device))
        checkpoint[_KEY] = {"ranks": states, "within_epoch": not trainer.is_last_batch}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._saved = checkpoint.get(_KEY)
            if self._saved is None:
                warnings.warn(
                    "the checkpoint has no random states, so this run will not equal an unbroken one", stacklevel=2
                )

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        """Next the loader is started, which draws its seeds as it would have at the start of an epoch."""
        self._restore(trainer)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        """Within an epoch, an unbroken run would not have drawn those."""
        if self._saved is not None and self._saved["within_epoch"]:
            self._restore(trainer)
        if self._saved is not None and trainer.val_dataloaders is not None:
            # To skip a validation that was due, Lightning starts its loaders, with no hook before or after.
            loaders = trainer.val_dataloaders
            loaders = (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened
            self._diverted = [each for each in loaders if getattr(each, "generator", True) is None]
            for loader in self._diverted:
                loader.generator = torch.Generator().manual_seed(torch.initial_seed())
        self._note_before_validation(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        """If the checkpoint's epoch had only its end left, the loader is started a second time."""
        self._restore(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._saved = None
        while self._diverted:
            self._diverted.pop().generator = None

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._note_before_validation(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._before_validation is not None:
            randomness.restore(self._before_validation, trainer.strategy.root_device)

    def _note_before_validation(self, trainer: Any) -> None:
        """Its own first hook is too late, since its loader has drawn a seed by then."""
        if trainer.enable_validation:
            self._before_validation = randomness.capture(trainer.strategy.root_device)

    def _restore(self, trainer: Any) -> None:
        if self._saved is not None:
            randomness.restore_own(self._saved["ranks"], trainer.strategy.root_device)
