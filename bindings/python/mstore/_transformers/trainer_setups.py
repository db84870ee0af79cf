"""The releases of transformers, and the set-ups of its Trainer, whose checkpoints mstore can keep."""

from typing import Any

import transformers
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from mstore._errors import UnsupportedError, warn_of_loss
from mstore._training.hooks import require

_OVERRIDDEN = {
    "train": ("self", "resume_from_checkpoint", "trial"),
    "_save_checkpoint": ("self", "model", "trial"),
    "_load_from_checkpoint": ("self", "resume_from_checkpoint", "model"),
    "_load_optimizer_and_scheduler": ("self", "checkpoint"),
    "_load_scaler": ("self", "checkpoint"),
    "_load_rng_state": ("self", "checkpoint"),
    "_load_best_model": ("self",),
    "_finalize_training": ("self",),
}
_CALLED = {"_get_output_dir": ("self", "trial"), "store_flos": ("self",)}
#: transformers calls these for each checkpoint, and mstore does not.
_PASSED_OVER = ("_save", "_save_optimizer_and_scheduler", "_save_scaler", "_save_rng_state")


def check_library() -> None:
    require(transformers, transformers.Trainer, _OVERRIDDEN | _CALLED, tested="5.27")


def check_order(cls: type, mixin: type) -> None:
    order = cls.__mro__
    if transformers.Trainer in order[: order.index(mixin)]:
        raise TypeError(f"TrainerMixin must come first among the bases of {cls.__name__}, or it is never used")


def check_arguments(args: Any) -> None:
    """Before the Trainer is made, since that already contacts the hub."""
    if args.deepspeed:
        _refuse("DeepSpeed", "use FSDP2, or transformers.Trainer")
    if args.save_on_each_node:
        _refuse("save_on_each_node", "give a store that the nodes share, or a remote, from which they all resume")
    if args.push_to_hub and args.hub_strategy != "end":
        _refuse("a hub_strategy that uploads checkpoints", "pass hub_strategy='end', and a remote for the checkpoints")


def check_trainer(trainer: Any, mixin: type) -> None:
    """What `accelerate launch` sets shows only now."""
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled:
        _refuse("DeepSpeed", "use FSDP2, or transformers.Trainer")
    if trainer.is_fsdp_enabled and state.fsdp_plugin.fsdp_version != 2:
        _refuse("FSDP1", "set the version in fsdp_config to 2")
    if state.distributed_type == "MEGATRON_LM" or is_sagemaker_mp_enabled() or is_torch_xla_available():
        _refuse("Megatron-LM, SageMaker's model parallelism or XLA", "use transformers.Trainer")
    if getattr(trainer.model, "is_distributed_loading_by_transformers", False):
        _refuse("a model that from_pretrained has sharded", "load it whole and pass fsdp=True")

    order = type(trainer).__mro__
    behind = order[order.index(mixin) + 1 : order.index(transformers.Trainer)]
    skipped = [f"{cls.__name__}._save_checkpoint" for cls in behind if "_save_checkpoint" in vars(cls)]
    for cls in order[: order.index(transformers.Trainer)]:
        skipped += [f"{cls.__name__}.{name}" for name in _PASSED_OVER if name in vars(cls)]
    if skipped:
        warn_of_loss(
            f"mstore's checkpoints are made without {', '.join(skipped)}, and lack what that would add; "
            "keep such state in the model, or in a callback that has ExportableState"
        )


def _refuse(setup: str, advice: str) -> None:
    raise UnsupportedError(f"mstore's Trainer cannot keep checkpoints with {setup}; {advice}")
