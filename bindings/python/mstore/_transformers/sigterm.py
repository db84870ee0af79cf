"""The checkpoint that `enable_jit_checkpoint` asks for on SIGTERM."""

from typing import Any

import transformers

from mstore._training import ranks


class SaveAtStepEnd(transformers.TrainerCallback):  # type: ignore[misc]
    """Takes the place of transformers' callback, and keeps its signal handler.

    That one saves wherever each rank first notices the signal. Ranks would then wait for each other in different
    places, and within a step the random states have moved on while the weights have not.
    """

    def __init__(self, replaced: Any) -> None:
        self._replaced = replaced

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        manager = self._replaced.jit_manager
        if any(ranks.gather(manager.is_checkpoint_requested)):
            manager.is_checkpoint_requested = False
            control.should_save = control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        self._replaced.on_train_end(args, state, control, **others)


def take_over(callbacks: list[Any]) -> None:
    """It goes last, so that no other callback takes the save back."""
    for callback in [each for each in callbacks if getattr(each, "jit_manager", None) is not None]:
        callbacks.remove(callback)
        callbacks.append(SaveAtStepEnd(callback))
