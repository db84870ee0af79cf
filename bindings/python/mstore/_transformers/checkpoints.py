"""What a Trainer's checkpoint holds: a model that can be served, and beside it all that resuming needs."""

import json
import re
from collections.abc import Callable
from typing import Any, Literal

import torch
import transformers

from mstore._errors import ArgumentError, warn_of_loss
from mstore._store import Store
from mstore._torch.attach import MismatchError, some
from mstore._training import shards
from mstore._transformers.saving import describe
from mstore._transformers.stored import RECIPE
from mstore._transformers.structure import plain_state
from mstore._version import Ref

#: The member of the tree that resuming reads. Every module has an attribute of this name, so no tensor has it.
TRAINING = "training"
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")
_NO_RECIPE = json.dumps({"omitted": [], "tied": {}, "renamed": {}, "shapes": {}, "built": {}})


def plain_model(model: Any, base: Ref | Literal[False] | None, plain: Callable[[Any], Any]) -> Any:
    """As `shards.plain_model`, but gathers what `describe` reads: an adapter, and a base to compare with `base`."""
    if not _has_adapter(model):
        return shards.plain_model(model, plain)
    return shards.plain_model(model, lambda each: shards.gathered(each) if base or each.requires_grad else plain(each))


def contents(
    model: Any, store: Store, tokenizer: Any, base: Ref | Literal[False] | None, training: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any], dict[str, bytes]]:
    """The tree, metadata and files. The weights are in the tree twice, on the same storages."""
    tree, metadata, files = _servable(model, store, tokenizer, base) or (dict(model.state_dict()), {}, {})
    # So that an export is the model alone.
    recipe = json.loads(files.get(RECIPE, _NO_RECIPE))
    recipe["omitted"].append(TRAINING)
    files[RECIPE] = json.dumps(recipe, separators=(",", ":")).encode()
    return tree | {TRAINING: training | {"model": _changing_state(model)}}, metadata, files


def _servable(
    model: Any, store: Store, tokenizer: Any, base: Ref | Literal[False] | None
) -> tuple[dict[str, Any], dict[str, Any], dict[str, bytes]] | None:
    if not isinstance(model, transformers.PreTrainedModel) and not _has_adapter(model):
        return None
    try:
        return describe(model, store, tokenizer, base)
    except ArgumentError as error:
        # To stop the run would lose more.
        warn_of_loss(f"checkpoints will resume, but from_pretrained cannot load them: {error}")
        return None


def _has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _changing_state(model: Any) -> dict[str, Any]:
    """All but an adapter's frozen base.

    PEFT's own files are not enough: they lack a prompt's encoder, and base weights that were unfrozen by hand.
    """
    state = model.state_dict(keep_vars=True)
    if _has_adapter(model):
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        frozen = {id(each) for each in plain_state(base, dict(base.named_parameters())).values()}
        frozen -= {id(each) for each in model.parameters() if each.requires_grad}
        held = {id(each) for each in (*model.parameters(), *model.buffers())}
        state = {name: value for name, value in state.items() if id(value) in held and id(value) not in frozen}
    return {
        _WRAPPERS.sub("", name): value.detach() if isinstance(value, torch.Tensor) else value
        for name, value in state.items()
    }


def restore_weights(model: Any, saved: dict[str, Any], label: str) -> None:
    """In place, so that the optimizer and any wrapper keep their parameters."""
    shards.reshard(model)
    live = model.state_dict(keep_vars=True)
    names = {_WRAPPERS.sub("", name): name for name in live}
    faults = {
        "it lacks": [name for name in _changing_state(model) if name not in saved],
        "the model has no": [name for name in saved if name not in names],
        "it has other shapes for": [
            name
            for name, value in saved.items()
            if isinstance(live.get(names.get(name)), torch.nn.Parameter) and live[names[name]].shape != value.shape
        ],
    }
    if problems := [f"{fault} {some(found, 3)}" for fault, found in faults.items() if found]:
        raise MismatchError(
            f"the checkpoint {label!r} does not fit this model: {'; '.join(problems)}. Build the model as it was built "
            "for that run, or begin a new run from mstore.transformers.from_pretrained"
        )
    plain = {}
    with torch.no_grad():
        for name, value in saved.items():
            if shards.is_sharded(target := live[names[name]]):
                target.copy_(shards.shard_like(value, target))
            else:
                plain[names[name]] = value
    model.load_state_dict(plain, strict=False)
