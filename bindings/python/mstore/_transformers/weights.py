"""Building a transformers model on a version's mapped weights."""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

import safetensors.torch
import torch

from mstore._errors import FormatError
from mstore._torch.attach import MismatchError, attach, is_wrapper, some, transient_buffers, view_of
from mstore._torch.upload import in_batches, is_reachable, to_device
from mstore._transformers.config import generation_config, model_class, read_config
from mstore._transformers.recipe import recall_conversions
from mstore._transformers.stored import BUFFERS_KEY, CONFIG, Folder, LoadWarning, digest, extra_weight_files, is_torchao

#: Changes to the configuration that no buffer depends on.
_LEAVE_BUFFERS = (
    *("attn_implementation", "experts_implementation", "num_labels", "id2label", "label2id"),
    *("use_cache", "output_attentions", "output_hidden_states", "eos_token_id"),
)


def load_model(folder: Folder, cls: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any], list[str]]:
    """The model, transformers' account of the load, and what to warn of."""
    options = dict(options)
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    as_saved = CONFIG in folder and folder.metadata.get(BUFFERS_KEY) == digest(folder[CONFIG])
    if dtype == "auto" and as_saved:
        dtype = None
    config, rest = read_config(folder, cls, options)
    cls, config = model_class(cls, config, folder.label)
    if cls.can_generate() and rest.get("generation_config") is None:
        rest["generation_config"] = generation_config(folder, options)
    weights = _Weights(folder, config, rest.get("key_mapping"))
    if not weights:
        raise FormatError(f"{folder.label!r} has no weights at its top level; pass the subfolder that holds them")

    model, outcome = _watched(cls).from_pretrained(
        None,
        config=config,
        state_dict=weights,
        dtype=dtype or (not getattr(config, "quantization_config", None) and main_dtype(weights)) or "auto",
        **rest | {"output_loading_info": True},
    )
    model.name_or_path = model.config.name_or_path = folder.label
    quantizer = getattr(model, "hf_quantizer", None)
    if weights.as_run and dtype is None and quantizer is None:
        _restore_dtypes(model, weights)
    copied = _map_again(model, weights.tensors)
    if weights.as_run and (quantizer is None or is_torchao(quantizer)):
        recall_conversions(model, folder)
    changed = {key for key, value in options.items() if value is not None} - {*rest, *_LEAVE_BUFFERS}
    if dtype is None and not changed and as_saved:
        _restore_buffers(model, weights.buffers)
    missing = {*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])}
    return model, outcome, _complaints(copied, missing, folder.label)


def warn(complaints: list[str]) -> None:
    """For the caller of the public function that calls this."""
    for message in complaints:
        warnings.warn(message, LoadWarning, stacklevel=3)


class _Weights(dict[str, Any]):
    """The state dict that transformers is given. It is fitted to the model once that has been built."""

    def __init__(self, folder: Folder, config: Any, key_mapping: Any) -> None:
        self.tensors = folder.tensors()
        for name in extra_weight_files(config):
            self.tensors |= safetensors.torch.load(folder[name]) if name in folder else {}
        super().__init__(self.tensors)
        self.metadata = folder.metadata
        #: Whether it was saved from a model in memory, and not imported from a checkpoint.
        self.as_run = BUFFERS_KEY in self.metadata and CONFIG in folder
        self.key_mapping = key_mapping
        self.buffers: dict[str, Any] = {}
        #: The model and its settings, from `fit` until the weights are asked for.
        self._bound_for: tuple[Any, Any] | None = None

    def items(self) -> Any:
        """transformers asks once it has reserved the devices' memory, and finds these tensors there already."""
        if self._bound_for is None:
            return super().items()
        (model, settings), self._bound_for = self._bound_for, None
        return (dict(self) | _on_devices(dict(self), model, settings)).items()

    def fit(self, model: Any, settings: Any) -> None:
        # transformers would report non-persistent buffers as unexpected.
        for name in transient_buffers(model):
            if (stored := _stored_name(name, self, model)) is not None:
                self.buffers[name] = self.pop(stored)
        # Given both names of a tie, it would read the whole tensor to compare them.
        for alias, source in model.all_tied_weights_keys.items():
            if alias in self and source in self and view_of(self[alias]) == view_of(self[source]):
                del self[alias]
        if settings is None:
            return
        if getattr(settings, "device_map", None) and getattr(settings, "device_mesh", None) is None:
            self._bound_for = model, settings
        quantizer = settings.hf_quantizer
        if quantizer is not None and quantizer.pre_quantized:
            if is_torchao(quantizer):
                # torchao describes its tensors in the metadata, which transformers reads only from files.
                quantizer.metadata = {key: value for key, value in self.metadata.items() if isinstance(value, str)}
        elif self.as_run and settings.weight_mapping and not self.key_mapping:
            settings.weight_mapping[:] = self._needed(settings.weight_mapping, model)

    def _needed(self, conversions: list[Any], model: Any) -> list[Any]:
        """One that keeps its tensor's name, such as a transposition, must not be made a second time."""
        own = model.state_dict(keep_vars=True)
        fitting = {name for name in self if _stored_name(name, own, model) is not None}
        if len(fitting) == len(self):
            return []
        # The class is another than was saved, such as the language model of one that also sees.
        return [each for each in conversions if all(each.rename_source_key(name)[1] is None for name in fitting)]


def _on_devices(tensors: Mapping[str, Any], model: Any, settings: Any) -> dict[str, Any]:
    """Those that become the model's own. What transformers would merge, split or quantise, it moves one by one."""
    quantizer = settings.hf_quantizer
    if quantizer is not None and not quantizer.pre_quantized:
        return {}
    own = model.state_dict(keep_vars=True)
    # Otherwise it may choose a dtype that keeps more than the model's own does.
    # Early releases of transformers 5 keep that plan on the model.
    may_convert = quantizer is None and not (settings if hasattr(settings, "dtype_plan") else model).dtype_plan
    bound: dict[Any, list[tuple[str, Any]]] = defaultdict(list)
    # Some remember the names that they have seen.
    conversions = copy.deepcopy(settings.weight_mapping or [])
    for name, tensor in tensors.items():
        renamed = _renamed(name, conversions)
        if renamed is None or (held := _stored_name(renamed, own, model)) is None or is_wrapper(own[held]):
            continue
        device, dtype = _device_for(held, settings.device_map), own[held].dtype
        if device in ("disk", "meta") or not is_reachable(device):
            continue
        if dtype == tensor.dtype or (may_convert and renamed == name):
            bound[device].append((name, dtype))
    arrived: dict[str, Any] = {}
    for device, names in bound.items():
        # Only what must be converted is held twice.
        for batch in in_batches(names, lambda pair: (pair[1] != tensors[pair[0]].dtype) * tensors[pair[0]].nbytes):
            moved = to_device([tensors[name].detach() for name, _ in batch], device)
            arrived |= {name: tensor.to(dtype) for (name, dtype), tensor in zip(batch, moved, strict=True)}
            del moved
    return arrived


def _renamed(name: str, conversions: Any) -> str | None:
    """None if more than its name will change."""
    for each in sorted(conversions, key=lambda each: hasattr(each, "operations")):
        renamed, pattern = each.rename_source_key(name)
        if pattern is not None and hasattr(each, "operations"):
            return None
        name = renamed
    return name


def _device_for(name: str, device_map: Mapping[str, Any]) -> Any:
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return device_map.get(name, "cpu")


@cache
def _watched(cls: Any) -> Any:
    """Loads as `cls` does, and lets `_Weights` see the model first. Building one to look at would double the time."""

    def load(*arguments: Any, **options: Any) -> Any:
        given = [*arguments, *options.values()]
        settings = next((value for value in given if hasattr(value, "weight_mapping")), None)
        next(value for value in given if isinstance(value, _Weights)).fit(given[0], settings)
        return cls._load_pretrained_model(*arguments, **options)

    members = {
        "__module__": cls.__module__,
        "__new__": lambda _, *arguments, **options: cls(*arguments, **options),
        "_load_pretrained_model": staticmethod(load),
        "config_class": cls.config_class,
    }
    return type(cls)(cls.__name__, (cls,), members)


def main_dtype(tensors: Mapping[str, Any]) -> Any:
    """That of most of the weights, or None: any other would have them copied."""
    sizes: Counter[Any] = Counter()
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0] if sizes else None


def _stored_name(name: str, tensors: Mapping[str, Any], model: Any) -> str | None:
    """A base model's names lack the prefix that they have under a head."""
    if name in tensors:
        return name
    prefix = f"{model.base_model_prefix}."
    return next((known for known in (prefix + name, name.removeprefix(prefix)) if known in tensors), None)


def _restore_dtypes(model: Any, tensors: Mapping[str, Any]) -> None:
    """transformers gives all weights one dtype, or those that it prefers, and the saved model may have had others."""
    for name, held in (*model.named_parameters(), *model.named_buffers()):
        saved = tensors.get(_stored_name(name, tensors, model) or "")
        if saved is not None and saved.dtype != held.dtype and saved.shape == held.shape and not held.is_meta:
            held.data = saved.to(held.device)


def _map_again(model: Any, tensors: Mapping[str, Any]) -> dict[str, int]:
    """Undoes copies that changed nothing, such as a bias padded by no elements, and makes ties one Parameter.

    Gives the sizes of the parameters that remain copies.
    """
    mapped = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    holders: dict[int, Any] = {}
    same: dict[str, Any] = {}
    copied = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if is_wrapper(parameter) or not parameter.is_cpu:
            continue
        is_mapped = parameter.untyped_storage().data_ptr() in mapped
        first_name, first = holders.setdefault(parameter.data_ptr(), (name, parameter))
        if is_mapped:
            if first is not parameter and view_of(first) == view_of(parameter):
                same |= {first_name: first.data, name: first.data}
        elif (stored := _stored_name(name, tensors, model)) is not None and _equal(tensors[stored], parameter):
            same[name] = tensors[stored]
        elif first_name == name:
            copied[name] = parameter.nbytes
    if same:
        # transformers leaves tensors on the meta device on purpose, as when it offloads them.
        with suppress(MismatchError):
            attach(model, same, strict=False)
    return copied


def _equal(one: Any, other: Any) -> bool:
    return one.dtype == other.dtype and bool(torch.equal(one, other))


def _restore_buffers(model: Any, buffers: Mapping[str, Any]) -> None:
    """transformers computes them afresh, which undoes `model.to(dtype)`, and leaves a custom class's unset."""
    for name, saved in buffers.items():
        path, dot, attribute = name.rpartition(".")
        # Dynamic rotary embeddings overwrite theirs on long inputs, and a new model must start from the original.
        if (original := buffers.get(f"{path}{dot}original_{attribute}")) is not None:
            saved = original.clone()
        owner = model.get_submodule(path)
        computed = getattr(owner, attribute, None)
        if computed is not None and saved.shape == computed.shape and not computed.is_meta:
            setattr(owner, attribute, saved.to(computed.device))


def _complaints(copied: dict[str, int], missing: set[str], label: str) -> list[str]:
    messages = []
    if missing:
        messages.append(f"{label!r} has no weights for {some(sorted(missing))}, so they are newly initialised")
    copied = {name: size for name, size in copied.items() if name not in missing}
    if size := sum(copied.values()):
        messages.append(
            f"transformers copied {size:,} bytes of {label!r} to change their dtype or layout: {some(copied)}; "
            "a version saved from this model by mstore.transformers.save_pretrained loads without the copy"
        )
    return messages
