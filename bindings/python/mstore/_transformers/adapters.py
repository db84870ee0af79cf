"""PEFT adapters. peft itself is imported only for a model or a version that has one."""

import copy
import json
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from mstore._errors import ArgumentError, NotFoundError, UnsupportedError
from mstore._native import Mode
from mstore._releases import require_release
from mstore._store import Readable, require_readable
from mstore._torch.attach import MismatchError, is_wrapper, some
from mstore._transformers.scratch import ScratchFolder
from mstore._transformers.stored import ADAPTER_CONFIG, BASE, Folder
from mstore._transformers.structure import unwrapped
from mstore._version import Ref

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."
#: An attribute of a transformers model: the adapter whose load has written over some of its own weights.
_OVERWRITTEN_BY = "_mstore_overwritten_by"


@dataclass(frozen=True)
class Adapter:
    """The one that a model runs."""

    #: A PeftModel, or a transformers model with PEFT's layers in it.
    host: Any
    name: str

    @property
    def config(self) -> Any:
        return self.host.peft_config[self.name]

    def tensors(self, resized: bool | None) -> dict[str, Any]:
        """As PEFT writes them. Unless told whether the vocabulary was `resized`, PEFT looks for the base to see."""
        import peft

        config = self.config
        if resized is not None:
            self.host.peft_config[self.name] = copy.copy(config)
            self.config.base_model_name_or_path = None
        try:
            embeddings = True if resized else "auto"
            found = peft.get_peft_model_state_dict(self.host, adapter_name=self.name, save_embedding_layers=embeddings)
        finally:
            self.host.peft_config[self.name] = config
        prefix = "" if isinstance(self.host, peft.PeftModel) else _PREFIX
        return {(prefix + name).replace("._orig_mod.", "."): tensor.detach() for name, tensor in found.items()}

    def config_file(self, base: Any) -> bytes:
        config = copy.copy(self.config)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or base.name_or_path or None
        classes = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        with ScratchFolder() as scratch:
            config.save_pretrained(str(scratch), auto_mapping_dict=None if config.task_type else classes)
            fields = json.loads((scratch / ADAPTER_CONFIG).read_bytes())
        # PEFT writes sets in an order that differs between runs, and so would the model's id.
        fields |= {key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)}
        return json.dumps(fields, indent=2, sort_keys=True).encode()


def changes_base(config: Any) -> bool:
    """Such adapters take a part of the base's weights for their start, and do so again whenever they are loaded."""
    start = getattr(config, "init_lora_weights", None)
    return isinstance(start, str) and start.lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))


def split(model: Any) -> tuple[Any, Adapter | None]:
    """The transformers model, and the adapter that is active in or around it."""
    host = model = unwrapped(model)
    peft = sys.modules.get("peft")
    if peft is not None and isinstance(model, peft.PeftModel):
        model = unwrapped(model.get_base_model())
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(
            f"a {type(model).__name__} is not a transformers model; unwrap it, or save mstore.torch.state(model)"
        )
    if peft is None:
        return model, None
    layers = [module for module in model.modules() if isinstance(module, peft.tuners.tuners_utils.BaseTunerLayer)]
    if host is model and not layers:
        return model, None
    if any(layer.merged for layer in layers):
        raise ArgumentError("the adapter is merged into its base; save merge_and_unload(), or call unmerge_adapter()")
    if any(layer.disable_adapters for layer in layers):
        raise ArgumentError("the model's adapters are disabled; enable the one to save, or save unload()")
    active = {name for layer in layers for name in layer.active_adapters} if host is model else {*host.active_adapters}
    if len(active) != 1:
        raise ArgumentError(f"a version holds one adapter, and [{some(sorted(active))}] are active; call set_adapter")
    if not active <= set(getattr(host, "peft_config", ())):
        raise ArgumentError("only a part of the model has an adapter; merge it, or give the whole model to PEFT")
    adapter = Adapter(host, active.pop())
    if adapter.config.peft_type == "LORA" and any(_is_rescaled(layer, adapter.name) for layer in layers):
        raise ArgumentError("the adapter has been rescaled, which PEFT does not save; undo that, or save it merged")
    return model, adapter


def _is_rescaled(layer: Any, name: str) -> bool:
    if name not in getattr(layer, "scaling", ()):
        return False
    built = (layer.lora_alpha[name] / divisor for divisor in (layer.r[name], math.sqrt(layer.r[name])))
    return not any(math.isclose(layer.scaling[name], scale) for scale in built)


def load_adapter(
    model: Any,
    store: Readable,
    ref: Ref,
    adapter_name: str = "default",
    *,
    is_trainable: bool = False,
    mode: Mode = "private",
    verify: bool = False,
) -> Any:
    """Adds a version's adapter to a transformers model or a PeftModel, in place, and returns the model.

    Only the adapter is read, so any number share one mapped base, and `set_adapter` chooses among them. An adapter
    that learns a prompt cannot live inside a transformers model, so for it the result is a new PeftModel.
    """
    import peft

    if not isinstance(model, transformers.PreTrainedModel | peft.PeftModel):
        raise ArgumentError(f"load_adapter takes a transformers model or a PeftModel, not a {type(model).__name__}")
    present = getattr(model, "peft_config", {})
    if adapter_name in present:
        raise ArgumentError(f"the model has an adapter {adapter_name!r} already; pass another adapter_name")
    with require_readable(store).open(ref, framework="torch", mode=mode, verify=verify) as stored:
        folder = Folder(stored)
        config, tensors = read_adapter(folder)
    configs = [config, *present.values()] if present else []
    if any(changes_base(each) or getattr(each, "bias", "none") != "none" for each in configs):
        raise _cannot_share(folder.label, some(present))
    if (other := vars(_base_in(model)).get(_OVERWRITTEN_BY)) not in (None, folder.label):
        raise _cannot_share(folder.label, repr(other))
    if isinstance(model, peft.PeftModel) or config.is_prompt_learning:
        return wrap(model, config, tensors, folder.label, adapter_name, is_trainable)

    config.inference_mode = not is_trainable
    active = model.active_adapters() if model._hf_peft_config_loaded and present else None
    with _undone_on_failure(model, adapter_name) as before:
        try:
            peft.inject_adapter_in_model(config, model, adapter_name)
        finally:
            if active:
                model.set_adapter(active)
        peft.tuners.tuners_utils.cast_adapter_dtype(model, adapter_name, _runs_in_float32(tensors, is_trainable))
        _fill(model, tensors, folder.label, adapter_name, before)
    model._hf_peft_config_loaded = True
    return model if is_trainable else model.eval()


def _base_in(model: Any) -> Any:
    return model if isinstance(model, transformers.PreTrainedModel) else model.get_base_model()


def _cannot_share(label: str, others: str) -> ArgumentError:
    return ArgumentError(
        f"{label!r} cannot share a base with {others}, since one of them changes the base's weights, as PiSSA or "
        "trained biases and embeddings do; load the base again for it"
    )


@contextmanager
def _undone_on_failure(model: Any, name: str) -> Iterator[set[int]]:
    """A server goes on with the model that it had. Gives the ids of its parameters."""
    children = [(module, dict(module._modules)) for module in model.modules()]
    trained = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    had_adapters = bool(getattr(model, "peft_config", None))
    try:
        yield {id(parameter) for parameter, _ in trained}
    except BaseException:
        for module, before in children:
            module._modules.clear()
            module._modules.update(before)
        for parameter, was_trained in trained:
            parameter.requires_grad = was_trained
        getattr(model, "peft_config", {}).pop(name, None)
        if not had_adapters:
            vars(model).pop("peft_config", None)
        raise


def read_adapter(folder: Folder) -> tuple[Any, dict[str, Any]]:
    import peft

    require_release(peft, "0.19", "loading an adapter")
    if ADAPTER_CONFIG not in folder:
        raise NotFoundError(f"{folder.label!r} has no {ADAPTER_CONFIG}; a whole model is loaded by from_pretrained")
    fields = folder.fields(ADAPTER_CONFIG)
    if fields.get("peft_type") not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
        raise UnsupportedError(f"peft {peft.__version__} has no adapters of the type {fields.get('peft_type')!r}")
    if fields.get("megatron_config") or fields["peft_type"] == "XLORA":
        raise UnsupportedError(
            f"the {ADAPTER_CONFIG} of {folder.label!r} names code or models to load, which mstore never does; "
            "export it, and load it with PEFT"
        )
    if folder.is_adapter:
        # From a remote, the base is then not fetched.
        tensors = folder.tensors(["base_model.*", "[!b]*"] if f"{BASE}/config.json" in folder else None)
    elif ADAPTER_WEIGHTS in folder:
        import safetensors.torch

        tensors = safetensors.torch.load(folder[ADAPTER_WEIGHTS])
    else:
        raise NotFoundError(
            f"{folder.label!r} has an {ADAPTER_CONFIG}, but only its base's weights; "
            "import the folder again with select='adapter_*', and give that to load_adapter"
        )
    return peft.PeftConfig.from_peft_type(**fields), tensors


def wrap(model: Any, config: Any, tensors: dict[str, Any], label: str, name: str, is_trainable: bool) -> Any:
    """A PeftModel with this adapter too."""
    import peft

    config.inference_mode = not is_trainable
    upcast = _runs_in_float32(tensors, is_trainable)
    with _undone_on_failure(model, name) as before:
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config, autocast_adapter_dtype=upcast)
        else:
            kind = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type, peft.PeftModel)
            model = kind(model, config, name, autocast_adapter_dtype=upcast)
        _fill(model, tensors, label, name, before)
    return model if is_trainable else model.eval()


def _runs_in_float32(tensors: dict[str, Any], is_trainable: bool) -> bool:
    """PEFT runs an adapter so on any base, unless told not to, and the saved one shows which it was."""
    return is_trainable or any(tensor.dtype == torch.float32 for tensor in tensors.values())


@contextmanager
def _sparing_base(model: Any, label: str, name: str, before: set[int]) -> Iterator[None]:
    """PEFT saves some weights of the base too. Written back, equal ones would cease to be shared."""

    def sift(_: Any, given: dict[str, Any], *__: Any) -> None:
        for key, held in model.named_parameters(remove_duplicate=False):
            if key not in given or id(held) not in before or given[key].shape != held.shape or is_wrapper(held):
                continue
            if held.is_meta or torch.equal(given[key].to(held), held):
                del given[key]
            elif others := [other for other in model.peft_config if other != name]:
                raise _cannot_share(label, some(others))
            else:
                vars(_base_in(model))[_OVERWRITTEN_BY] = label

    with model.register_load_state_dict_pre_hook(sift):
        yield


def _fill(model: Any, tensors: dict[str, Any], label: str, name: str, before: set[int]) -> None:
    import peft

    config = model.peft_config[name]
    if not isinstance(model, peft.PeftModel):
        tensors = {key.removeprefix(_PREFIX): tensor for key, tensor in tensors.items()}
    try:
        with _sparing_base(model, label, name, before):
            outcome = peft.set_peft_model_state_dict(model, tensors, adapter_name=name)
    except (RuntimeError, KeyError) as error:
        problem = " ".join(str(error).split())[:300]
    else:
        prefix = peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(config.peft_type, "")
        trained = {key for key, _ in model.named_parameters()}
        missing = [key for key in outcome.missing_keys if prefix in key and name in key.split(".") and key in trained]
        unexpected = [] if config.is_prompt_learning else outcome.unexpected_keys
        if not missing and not unexpected:
            return
        problem = f"the model has no {some(unexpected, 3)}" if unexpected else f"it lacks {some(missing, 3)}"
    raise MismatchError(
        f"the adapter {label!r} does not fit this model: {problem}; load it on the model and class that it was "
        f"made for, {config.base_model_name_or_path!r}"
    )
