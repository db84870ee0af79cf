"""Records how transformers turns a model's tensors into its checkpoint's, so that an export can do so without it.

schema/conventions.md has the format, and src/formats/io/checkpoint_names.cpp follows it.
"""

import copy
import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from mstore._errors import warn_of_loss
from mstore._torch.attach import view_of
from mstore._transformers.stored import RECIPE, Folder

_aten = torch.ops.aten


def recipe_for(model: Any, tensors: Mapping[str, Any], buffers: list[str]) -> dict[str, Any]:
    """`tensors` is the state dict, and `buffers` the other names that are stored."""
    omitted = [*buffers, *(name for name in sorted(model._keys_to_ignore_on_save or ()) if name in tensors)]
    written = {name: tensor for name, tensor in tensors.items() if name not in omitted}
    tied = _ties(model, written)
    recipe = {"omitted": omitted, "tied": tied, "renamed": {}, "shapes": {}, "built": {}}
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        usual = get_model_conversion_mapping(model, add_legacy=False)
        if used or usual:
            recipe["conversions"] = [_signature(conversion) for conversion in used]
    try:
        recipe |= _conversion(model, {name: tensor for name, tensor in written.items() if name not in tied})
    except (NotImplementedError, RuntimeError, ValueError) as error:
        warn_of_loss(
            f"mstore cannot follow how transformers lays out a {type(model).__name__} ({error}), so an export will "
            "have its in-memory names; for the checkpoint's, load it and call its own save_pretrained"
        )
    return recipe


def encode(recipe: dict[str, Any]) -> dict[str, bytes]:
    """As attached files: none, if the checkpoint is as the model."""
    needed = any(recipe.values()) or "conversions" in recipe
    return {RECIPE: json.dumps(recipe, separators=(",", ":")).encode()} if needed else {}


def conversions_of(model: Any) -> list[Any] | None:
    """Those that its load made, if it was loaded. torchao's is left out, since flattening has undone it."""
    if (used := getattr(model, "_weight_conversions", None)) is None:
        return None
    kept = [each for each in used if not any("TorchAo" in type(op).__name__ for op in getattr(each, "operations", ()))]
    # Early releases of transformers 5 change a conversion's patterns as they reverse it.
    return copy.deepcopy(kept)


def recall_conversions(model: Any, folder: Folder) -> None:
    """transformers undoes, as it saves, the conversions that it made as it loaded, and a saved version needs none."""
    recorded = folder.fields(RECIPE).get("conversions") if RECIPE in folder else None
    model._weight_conversions = None
    if recorded is not None and model.config.architectures == [type(model).__name__]:
        known = get_model_conversion_mapping(model)
        model._weight_conversions = [conversion for conversion in known if _signature(conversion) in recorded]


def _signature(conversion: Any) -> list[Any]:
    scope = getattr(conversion, "scope_prefix", None)
    return [scope, list(conversion.source_patterns), list(conversion.target_patterns)]


def _ties(model: Any, tensors: Mapping[str, Any]) -> dict[str, str]:
    """The names that transformers leaves out, each with one that stays."""
    groups = defaultdict(list)
    for name, tensor in tensors.items():
        if isinstance(tensor, torch.Tensor):
            groups[view_of(tensor)].append(name)
    tied: dict[str, str] = {}
    own = model.state_dict(keep_vars=True)
    for names in groups.values():
        if len(names) > 1:
            kept = dict.fromkeys(names, torch.empty(1, device="cpu"))
            # It refuses a tie that the class does not declare. An export has that under both names.
            with suppress(RuntimeError):
                remove_tied_weights_from_state_dict(kept, model)
            stays = next(iter(kept))
            # It also drops one that the configuration has turned off, and would load that name as random.
            tied |= {name: stays for name in names if name not in kept and own.get(name) is own.get(stays)}
    return tied


def _conversion(model: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    if getattr(model, "_weight_conversions", None) == []:
        return {}
    trace = _Trace()
    given = {name: trace.start(name, value) for name, value in tensors.items() if isinstance(value, torch.Tensor)}
    with trace:
        results = revert_weight_conversion(model, dict(given))
    renamed: dict[str, str] = {}
    built = {}
    for name, tensor in results.items():
        step = trace.step(tensor)
        if isinstance(step, str) and step not in renamed:
            renamed[step] = name
        else:
            built[name] = step
    sources = {name for step in built.values() for name in _sources(step)}
    return {
        "renamed": {stored: name for stored, name in renamed.items() if stored != name or stored in sources},
        "shapes": {
            name: list(tensor.shape) for name, tensor in given.items() if name in sources or name not in renamed
        },
        "built": built,
    }


def _sources(step: Any) -> list[str]:
    if isinstance(step, str):
        return [step]
    return [name for part in step.get("join") or [step["view"]] for name in _sources(part)]


class _Trace(TorchDispatchMode):  # type: ignore[misc]
    """Follows tensors with no values through views, copies and joins, which is all that a layout can be."""

    def __init__(self) -> None:
        super().__init__()
        #: For each storage, the contiguous tensor that fills it, and the step that gives its values.
        self._storages: dict[int, tuple[Any, Any]] = {}

    def start(self, step: Any, like: Any) -> Any:
        return self._new(step, like.shape, like.dtype)

    def _new(self, step: Any, shape: Any, dtype: Any) -> Any:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._storages[tensor.untyped_storage()._cdata] = tensor, step
        return tensor

    def step(self, tensor: Any) -> Any:
        whole, step = self._storages.get(tensor.untyped_storage()._cdata, (None, None))
        if whole is None or whole.dtype != tensor.dtype:
            raise NotImplementedError("it computes new values")
        if tensor.shape == whole.shape and tensor.is_contiguous():
            return step
        layout = {"shape": list(tensor.shape), "strides": list(tensor.stride()), "offset": tensor.storage_offset()}
        return {"view": step} | layout

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is _aten.clone.default:
            return self.start(self.step(args[0]), args[0])
        if operator in (_aten.cat.default, _aten.stack.default):
            parts, dim = args[0], args[1] if len(args) > 1 else 0
            if operator is _aten.stack.default:
                parts = [part.unsqueeze(dim) for part in parts]
            shape = list(parts[0].shape)
            shape[dim] = sum(part.shape[dim] for part in parts)
            if len({part.dtype for part in parts}) > 1:
                raise NotImplementedError("it joins tensors of different dtypes")
            return self._new({"join": list(map(self.step, parts)), "dim": dim % len(shape)}, shape, parts[0].dtype)
        if operator._schema.is_mutable:
            raise NotImplementedError("it changes values in place")
        # A view shares its tensor's storage. What anything else gives is unknown to `step`.
        return operator(*args, **kwargs or {})
