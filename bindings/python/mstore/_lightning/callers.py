"""Who calls the plugin. Lightning tells it neither its strategy, nor that it has been wrapped."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import lightning
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy, Strategy

from mstore._errors import UnsupportedError
from mstore._training.hooks import require

TESTED = "2.6"
require(lightning, AsyncCheckpointIO, {"_ensure_setup": ("self",)}, TESTED)

#: They write or read their own files, past any plugin.
_BYPASSING = (DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy)
#: Room for a subclass of the plugin and one of the caller.
_DEPTH = 7


def _caller(kinds: Any) -> Any:
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(found := frame.f_locals.get("self"), kinds):
            return found
        frame = frame.f_back
    return None


def bypassing(strategy: Any = None) -> str | None:
    """What is wrong with that strategy, or else with the one that is calling."""
    if not isinstance(strategy := strategy or _caller(_BYPASSING), _BYPASSING):
        return None
    return (
        f"{type(strategy).__name__} writes and reads its own files, past any CheckpointIO, so mstore cannot keep its "
        "checkpoints; use DDP, or leave the plugin out and import the checkpoints afterwards"
    )


def check_strategy(strategy: Any = None) -> None:
    if (fault := bypassing(strategy)) is not None:
        raise UnsupportedError(fault)


def after_queued_saves(work: Callable[[], None], *, wait: bool = False) -> None:
    """AsyncCheckpointIO queues its saves and makes its other calls at once, so those would overtake them."""
    wrapper = _caller(AsyncCheckpointIO)
    if wrapper is None or wrapper._executor is None:
        work()
        return

    def in_turn() -> None:
        # What a failed save was to replace must stay.
        if wrapper._error is None:
            try:
                work()
            except BaseException as error:
                wrapper._error = error

    future = wrapper._executor.submit(in_turn)
    if wait:
        future.result()
        if wrapper._error is not None:
            raise wrapper._error


def has_stopped() -> bool:
    """Whether the caller is a Trainer that has torn its plugins down already."""
    module = getattr(_caller(Strategy), "lightning_module", None)
    return module is not None and bool(module.trainer.state.stopped)
