"""Building a module from a version."""

import os
from typing import Any

import lightning
from lightning.pytorch.core import saving
from lightning.pytorch.utilities.migration import migrate_checkpoint

from mstore._errors import ArgumentError
from mstore._lightning import hyperparameters
from mstore._lightning.callers import TESTED
from mstore._lightning.plugin import ref_at
from mstore._loader import Types
from mstore._native import PathLike
from mstore._store import Readable, require_readable
from mstore._training.hooks import require
from mstore._version import Ref, Version

require(lightning, saving, {"_load_state": ("cls", "checkpoint", "strict")}, TESTED)


def load_from_checkpoint(
    store: Readable,
    ref: "Ref | PathLike",
    cls: Any,
    /,
    *,
    strict: bool | None = None,
    types: Types = (),
    **changes: Any,
) -> Any:
    """As `cls.load_from_checkpoint`, which cannot read a store, for a LightningModule or a LightningDataModule.

    `ref` may be a file that `CheckpointIO` wrote, such as `best_model_path`. `changes` replace hyperparameters.
    `types` are the classes among those, and the classes of their dataclasses and Enums. The module is on the CPU.
    """
    if not {lightning.LightningModule, lightning.LightningDataModule} & set(getattr(cls, "__mro__", ())):
        raise ArgumentError(f"'cls' must be a subclass of LightningModule or LightningDataModule, not {cls!r}")
    if not isinstance(ref, Version):
        ref = ref_at(os.fsdecode(ref)) or os.fsdecode(ref)
    checkpoint = require_readable(store).load(ref, types=hyperparameters.with_own(types))
    if not isinstance(checkpoint, dict) or "pytorch-lightning_version" not in checkpoint:
        raise ArgumentError(f"'{ref}' is not a checkpoint of Lightning's Trainer; load it with mstore.torch.attach")
    checkpoint, _ = migrate_checkpoint(checkpoint)
    saved = checkpoint.setdefault(cls.CHECKPOINT_HYPER_PARAMS_KEY, {})
    if checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_NAME) not in changes:
        saved.update(changes)
        if inert := list(hyperparameters.records_in(saved, "")):
            raise ArgumentError(
                f"mstore does not make these hyperparameters of '{ref}': {'; '.join(inert)}. Pass each as an argument, "
                "or else its class in types"
            )
    return saving._load_state(cls, checkpoint, strict=strict, **changes)
