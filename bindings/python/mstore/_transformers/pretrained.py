"""Saving and loading transformers models and their tokenizers."""

import copy
import hashlib
import json
import shutil
import tempfile
import warnings
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from mstore._errors import ArgumentError, FormatError, NotFoundError, UnsupportedError
from mstore._model import Model
from mstore._native import Strings
from mstore._store import Expect, Readable, Store, require_readable, require_store
from mstore._torch.attach import MismatchError, attach, some, state, transient_buffers, view_of
from mstore._version import Ref, Version

_CONFIG = "config.json"
_GENERATION_CONFIG = "generation_config.json"
#: Metadata: the digest of the configuration that the saved non-persistent buffers belong to.
_BUFFERS_KEY = "mstore.buffers"
#: Changes to the configuration that no buffer depends on.
_LEAVE_BUFFERS = ("attn_implementation", "num_labels", "id2label", "label2id")
_LOCAL = {"local_files_only": True, "trust_remote_code": False}
_CODE_AND_PICKLES = (".py", ".pkl", ".pt", ".pth", ".bin")


class LoadWarning(UserWarning):
    """A model was loaded with weights that are copied instead of mapped, or random because they are missing."""


def save_pretrained(
    model: Any,
    store: Store,
    name: str,
    tokenizer: Any = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    tags: Strings = (),
    expect: Expect = None,
) -> Version:
    """Commits the weights, laid out as the model runs them, with its configuration and tokenizer files."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise ArgumentError(
            f"a {type(model).__name__} is not a transformers model; unwrap it, or save mstore.torch.state(model)"
        )
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    with tempfile.TemporaryDirectory() as scratch:
        config.save_pretrained(scratch)
        if model.can_generate():
            model.generation_config.save_pretrained(scratch)
        if tokenizer is not None:
            tokenizer.save_pretrained(scratch)
        paths = sorted(path for path in Path(scratch).rglob("*") if path.is_file())
        files = {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}
    marks = {"format": "pt", _BUFFERS_KEY: _digest(files[_CONFIG]), **(metadata or {})}
    return require_store(store).save(name, dict(state(model)), metadata=marks, files=files, tags=tags, expect=expect)


def from_pretrained(store: Readable, ref: Ref, cls: Any = None, **options: Any) -> Any:
    """A model, in eval mode, whose weights are a fresh copy-on-write mapping of the stored ones.

    `store` may be a Cache, or a Remote, whose weights are fetched into memory.

    `cls` is a model class or an Auto class; the default is the one that the configuration names. `options` go to
    transformers, as `num_labels` or `dtype` would. Nothing that the model brings is ever run.
    """
    if options.pop("trust_remote_code", False):
        raise ArgumentError("mstore never runs a model's code; import its class yourself, and pass it as cls")
    with require_readable(store).open(ref, framework="torch") as stored, tempfile.TemporaryDirectory() as scratch:
        label = stored._name
        _check_config(stored, cls)
        _extract(stored, (name for name in (_CONFIG, _GENERATION_CONFIG) if name in stored.files), scratch)
        reader = getattr(cls, "config_class", None) or transformers.AutoConfig
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
        config, rest = reader.from_pretrained(scratch, return_unused_kwargs=True, **_LOCAL, **options)
        rest = {key: value for key, value in rest.items() if key in options}
        skeleton = _skeleton(cls or _named_class(config, label), config)
        if skeleton.can_generate() and "generation_config" not in rest:
            rest["generation_config"] = _generation_config(stored, scratch)
        # Weights in subfolders are other exports of the model.
        tensors = {name: value for name, value in stored.tree().items() if isinstance(value, torch.Tensor)}
        overridden = dtype is not None or not set(options) <= {*rest, *_LEAVE_BUFFERS}
        as_saved = not overridden and stored.metadata.get(_BUFFERS_KEY) == _digest(stored.files[_CONFIG])
    if not tensors:
        raise FormatError(f"{label!r} has no weights at its top level; import the folder that holds them")

    buffers = _take_buffers(tensors, skeleton)
    model, outcome = type(skeleton).from_pretrained(
        None,
        config=skeleton.config,
        state_dict=_without_aliases(tensors, skeleton),
        dtype=dtype or _main_dtype(tensors, config),
        **rest | {"output_loading_info": True},
    )
    model.name_or_path = model.config.name_or_path = label
    _map_again(model, tensors)
    if as_saved:
        _restore_buffers(model, buffers)
    _warn(model, tensors, {*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])}, label)
    return (model, outcome) if options.get("output_loading_info") else model


def load_tokenizer(store: Readable, ref: Ref, **options: Any) -> Any:
    """The tokenizer that was saved or imported with a model. `options` go to `AutoTokenizer`."""
    if options.pop("trust_remote_code", False):
        raise ArgumentError("mstore never runs a model's code; export the model, and load the tokenizer from there")
    with require_readable(store).open(ref) as stored:
        names = [
            name
            for name in stored.files
            if "/" not in name.removeprefix("additional_chat_templates/") and not name.endswith(_CODE_AND_PICKLES)
        ]
        # Given only config.json, transformers makes a tokenizer with no vocabulary.
        if not any(name.startswith(("tokenizer", "vocab", "tekken")) or name.endswith(".model") for name in names):
            raise NotFoundError(f"{stored._name!r} has no tokenizer files; give save_pretrained the tokenizer")
        folder = tempfile.mkdtemp(prefix="mstore-tokenizer-")
        try:
            _extract(stored, names, folder)
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, **options | _LOCAL)
        except BaseException:
            shutil.rmtree(folder)
            raise
    # Some tokenizers read their vocabulary file again when they are saved.
    weakref.finalize(tokenizer, shutil.rmtree, folder, ignore_errors=True)
    return tokenizer


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _extract(stored: Model, names: Iterable[str], folder: str) -> None:
    files = stored.files
    for name in names:
        path = Path(folder, name)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(files[name])


def _check_config(stored: Model, cls: Any) -> None:
    label = stored._name
    if _CONFIG not in stored.files:
        raise NotFoundError(f"{label!r} has no {_CONFIG}; import the model's whole folder, or use save_pretrained")

    def refuse_kernels(fields: dict[str, Any]) -> dict[str, Any]:
        # transformers takes "owner/repository" here as a kernel to download and import.
        for key, value in fields.items():
            if key.endswith(("_implementation", "_implementation_internal")) and "/" in str(value):
                raise UnsupportedError(
                    f"the {_CONFIG} of {label!r} names code to fetch, {value!r}, which mstore never runs; "
                    f"derive a version without {key!r}"
                )
        return fields

    try:
        fields = json.loads(stored.files[_CONFIG], object_hook=refuse_kernels)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"the {_CONFIG} of {label!r} is not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise FormatError(f"the {_CONFIG} of {label!r} is not a JSON object")
    kind = str(fields.get("model_type"))
    if getattr(cls, "config_class", None) is None and kind not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"transformers {transformers.__version__} has no model type {kind!r}, and mstore never runs the code of "
            f"{label!r}; upgrade transformers, or import the class yourself and pass it as cls"
        )


def _named_class(config: Any, label: str) -> Any:
    if not config.architectures:
        return transformers.AutoModel
    found = getattr(transformers, str(config.architectures[0]), None)
    if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
        raise UnsupportedError(
            f"{label!r} is a {config.architectures[0]!r}, which transformers lacks; pass a model or Auto class as cls"
        )
    return found


def _skeleton(cls: Any, config: Any) -> Any:
    """A model with no values, which tells the concrete class, its ties and its buffers."""
    with torch.device("meta"):
        if issubclass(cls, transformers.PreTrainedModel):
            return cls(config)
        return cls.from_config(config, trust_remote_code=False)


def _generation_config(stored: Model, folder: str) -> Any:
    if _GENERATION_CONFIG in stored.files:
        return transformers.GenerationConfig.from_pretrained(folder)
    # Older models keep these settings among the others.
    return transformers.GenerationConfig.from_model_config(json.loads(stored.files[_CONFIG]))


def _main_dtype(tensors: Mapping[str, Any], config: Any) -> Any:
    """That of most of the weights: any other would make transformers copy them."""
    sizes: Counter[Any] = Counter()
    for tensor in tensors.values():
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0] if sizes and not getattr(config, "quantization_config", None) else "auto"


def _stored_name(name: str, tensors: Mapping[str, Any], model: Any) -> str | None:
    """A base model's names lack the prefix that they have under a head."""
    prefix = f"{model.base_model_prefix}."
    return next((known for known in (name, prefix + name, name.removeprefix(prefix)) if known in tensors), None)


def _take_buffers(tensors: dict[str, Any], skeleton: Any) -> dict[str, Any]:
    """Removes the non-persistent buffers, which transformers would report as unexpected."""
    return {
        name: tensors.pop(stored)
        for name in transient_buffers(skeleton)
        if (stored := _stored_name(name, tensors, skeleton)) is not None
    }


def _without_aliases(tensors: dict[str, Any], skeleton: Any) -> dict[str, Any]:
    """Given both names of a tie, transformers would read the whole tensor to compare them."""
    aliases = {
        alias
        for alias, source in skeleton.all_tied_weights_keys.items()
        if alias in tensors and source in tensors and view_of(tensors[alias]) == view_of(tensors[source])
    }
    return {name: tensor for name, tensor in tensors.items() if name not in aliases}


def _map_again(model: Any, tensors: Mapping[str, Any]) -> None:
    """Undoes copies that changed nothing, such as a bias padded by no elements, and makes ties one Parameter."""
    same = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if (stored := _stored_name(name, tensors, model)) is not None:
            tensor = tensors[stored]
            alike = (tensor.dtype, tensor.device) == (parameter.dtype, parameter.device)
            if alike and (view_of(tensor) == view_of(parameter) or torch.equal(tensor, parameter)):
                same[name] = tensor
    # transformers leaves tensors on the meta device on purpose, as when it offloads them.
    with suppress(MismatchError):
        attach(model, same, strict=False)


def _restore_buffers(model: Any, buffers: Mapping[str, Any]) -> None:
    """transformers computes them afresh, which undoes `model.to(dtype)`, and leaves a custom class's unset."""
    for name, computed in transient_buffers(model).items():
        owner, dot, attribute = name.rpartition(".")
        # Dynamic rotary embeddings overwrite theirs on long inputs, and a new model must start from the original.
        saved = buffers.get(f"{owner}{dot}original_{attribute}", buffers.get(name))
        if saved is not None and saved.shape == computed.shape and not computed.is_meta:
            setattr(model.get_submodule(owner), attribute, saved.to(computed.device))


def _warn(model: Any, tensors: Mapping[str, Any], missing: set[str], label: str) -> None:
    if missing:
        message = f"{label!r} has no weights for {some(sorted(missing))}, so they are newly initialised"
        warnings.warn(message, LoadWarning, stacklevel=3)
    mapped = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    copied = {
        name: parameter.nbytes
        for name, parameter in model.named_parameters()
        if parameter.is_cpu and name not in missing and parameter.untyped_storage().data_ptr() not in mapped
    }
    if size := sum(copied.values()):
        message = (
            f"transformers copied {size:,} bytes of {label!r} to change their dtype or layout: {some(copied)}; "
            "a version saved from this model by mstore.transformers.save_pretrained loads without the copy"
        )
        warnings.warn(message, LoadWarning, stacklevel=3)
