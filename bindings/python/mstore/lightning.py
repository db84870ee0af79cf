"""Lightning: a Trainer's or Fabric's checkpoints in a store."""

from mstore._lightning.modules import load_from_checkpoint
from mstore._lightning.plugin import CheckpointIO
from mstore._lightning.random_states import RandomStates
from mstore._publishing import publish as _publish

__all__ = ["CheckpointIO", "RandomStates", "load_from_checkpoint"]

_publish(globals())
