"""Saving a model, or an adapter with its base."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from mstore._errors import ArgumentError
from mstore._native import Strings
from mstore._store import Expect, Store, require_store
from mstore._torch.attach import is_wrapper, some, transient_buffers
from mstore._transformers import recipe
from mstore._transformers.adapters import ADAPTER_WEIGHTS, Adapter, changes_base, split
from mstore._transformers.origin import Inheritance, inherit, origin_of, was_loaded
from mstore._transformers.quantized import describe_in_place, is_of_torchao
from mstore._transformers.scratch import ScratchFolder
from mstore._transformers.stored import (
    ADAPTER_CONFIG,
    BASE,
    BUFFERS_KEY,
    CONFIG,
    FOLDERS_KEY,
    RECIPE,
    Folder,
    digest,
    is_torchao,
)
from mstore._transformers.structure import check_plain_tensors, check_structure, plain_state, skeleton_of
from mstore._transformers.weights import load_model
from mstore._version import Ref, Version

_WEIGHTS = "model.safetensors"


@dataclass
class _Contents:
    """Of one folder."""

    tree: dict[str, Any]
    metadata: dict[str, Any]
    files: dict[str, bytes]
    #: Whether the checkpoint's tensors are cut or joined to make the model's.
    rebuilt: bool = False


def save_pretrained(
    model: Any,
    store: Store,
    name: str,
    tokenizer: Any = None,
    *,
    base: Ref | Literal[False] | None = None,
    files: Mapping[str, bytes | None] | None = None,
    metadata: Mapping[str, Any] | None = None,
    tags: Strings = (),
    expect: Expect = None,
) -> Version:
    """Commits the weights, laid out as the model runs them, with its configuration and tokenizer files.

    `tokenizer` may be any processor. The model may be compiled, in whole or in part. One that its class and
    configuration would not build again is refused.

    The version keeps the other files of `base`, but for those that hold old weights. That is by default the version
    that the model was loaded from, and False keeps none. `files` adds more, and None for a name leaves it out.

    Of a PEFT model it saves the active adapter, with the base's weights under "base/", where they share their bytes.
    Those are the model's own, or those of `base`, which must be equal. With `base=False` the adapter is alone.
    """
    store = require_store(store)
    tree, marks, attached = describe(model, store, tokenizer, base, files, metadata)
    return store.save(name, tree, metadata=marks, files=attached, tags=tags, expect=expect)


def describe(
    model: Any,
    store: Store,
    tokenizer: Any,
    base: Ref | Literal[False] | None,
    files: Mapping[str, bytes | None] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], dict[str, Any], dict[str, bytes]]:
    """The tree, metadata and files that `save_pretrained` commits."""
    model, adapter = split(model)
    named = None if base is None or base is False else Folder(store.open(base, framework="torch"))
    fresh = {} if tokenizer is None else _written_by(tokenizer)
    kept = Inheritance() if base is False else inherit(model, store, named, fresh)
    others = kept.files | fresh

    folders: dict[str, dict[str, Any]]
    if adapter is None:
        contents, folders = _whole_model(model), {_WEIGHTS: {}}
    else:
        source = origin_of(model, store, afresh=True) if named is None else named
        if source is not None and source.is_adapter:
            source = source.below(BASE) if f"{BASE}/{CONFIG}" in source else None
        contents, folders = _adapter(model, adapter, source), {ADAPTER_WEIGHTS: {}}
        if base is not False:
            below = _base(model, adapter, source, named is not None)
            contents.tree[BASE], folders[f"{BASE}/{_WEIGHTS}"] = below.tree, below.metadata
            contents.files |= {f"{BASE}/{path}": data for path, data in (others | below.files).items()}
    for path, (tensors, own) in kept.weights.items():
        branch = contents.tree
        for part in path.split("/")[:-1]:
            branch = branch.setdefault(part, {})
        branch |= tensors
        folders[path] = own

    marks = contents.metadata | ({} if list(folders) == [_WEIGHTS] else {FOLDERS_KEY: folders}) | dict(metadata or {})
    attached = {path: data for path, data in (others | contents.files | dict(files or {})).items() if data is not None}
    return contents.tree, marks, dict(sorted(attached.items()))


def _written_by(*savers: Any) -> dict[str, bytes]:
    with ScratchFolder() as scratch:
        for saver in savers:
            if not hasattr(saver, "save_pretrained"):
                raise ArgumentError(f"'tokenizer' must be a tokenizer or a processor, not a {type(saver).__name__}")
            saver.save_pretrained(str(scratch))
        paths = (path for path in scratch.rglob("*") if path.is_file())
        return {path.relative_to(scratch).as_posix(): path.read_bytes() for path in paths}


def _settings(model: Any, config: Any) -> dict[str, bytes]:
    config = copy.deepcopy(config)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    return _written_by(config, *([model.generation_config] if model.can_generate() else []))


def _whole_model(model: Any) -> _Contents:
    """Without any adapter that is in it."""
    tensors, marks = plain_state(model, model.state_dict()), {"format": "pt"}
    quantizer = getattr(model, "hf_quantizer", None)
    config = copy.deepcopy(model.config)
    in_place = quantizer is None and any(map(is_of_torchao, tensors.values()))
    if quantizer is None:
        check_plain_tensors({name: tensor for name, tensor in tensors.items() if not is_of_torchao(tensor)})
    if in_place:
        describe_in_place(model, tensors, config)
    # Most quantisers replace modules as the model is loaded.
    skeleton = skeleton_of(model, config) if quantizer is None or is_torchao(quantizer) else None
    if skeleton is not None:
        check_structure(model, skeleton, tensors)
        skeleton._weight_conversions = recipe.conversions_of(model)
    if in_place or quantizer is not None:
        tensors, described = _flattened(tensors) if in_place else _quantized(model, quantizer, tensors)
        marks |= described
    buffers = {name: buffer.detach() for name, buffer in plain_state(model, transient_buffers(model)).items()}
    steps = recipe.recipe_for(model if skeleton is None else skeleton, tensors, list(buffers))
    files = _settings(model, config) | recipe.encode(steps)
    return _Contents(tensors | buffers, marks | {BUFFERS_KEY: digest(files[CONFIG])}, files, bool(steps["built"]))


def _quantized(model: Any, quantizer: Any, tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Plain tensors, and the metadata that says how they make quantised ones."""
    if not quantizer.is_serializable():
        raise ArgumentError(
            f"transformers cannot load back what {type(quantizer).__name__} makes; "
            "save the model before it is quantised, and pass quantization_config to from_pretrained"
        )
    if is_torchao(quantizer):
        return _flattened(tensors)
    own, described = quantizer.get_state_dict_and_metadata(model)
    return tensors if own is None else plain_state(model, own), described


def _flattened(tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    try:
        flat, described = flatten_tensor_state_dict(tensors)
    except (ValueError, TypeError) as error:
        raise ArgumentError(
            f"torchao cannot save this model ({error}); "
            "save it before it is quantised, and pass quantization_config to from_pretrained"
        ) from error
    return flat, described


def _adapter(model: Any, adapter: Adapter, source: Folder | None) -> _Contents:
    resized = False if was_loaded(model) else None
    if source is not None and CONFIG in source:
        before = source.fields(CONFIG).get("vocab_size")
        resized = before is not None and before != getattr(model.config, "vocab_size", before)
    tensors = adapter.tensors(resized)
    if quantized := [name for name, tensor in tensors.items() if is_of_torchao(tensor)]:
        raise ArgumentError(
            f"PEFT cannot load an adapter that is itself quantised, as {some(quantized, 1)} is; "
            "quantise the base before the adapter is added, or merge the adapter first"
        )
    return _Contents(tensors, {"format": "pt"}, {ADAPTER_CONFIG: adapter.config_file(model)})


def _base(model: Any, adapter: Adapter, source: Folder | None, is_named: bool) -> _Contents:
    """The model's own weights, unless those of `source` must stand for them, or are the same and cost nothing."""
    if source is None and (is_named or changes_base(adapter.config)):
        why = "'base' is an adapter alone" if is_named else "this kind of adapter has changed its base's weights"
        raise ArgumentError(f"{why}; pass the version of the original base as base, or base=False")
    if source is None:
        return _whole_model(model)
    own = None
    if not (is_named or changes_base(adapter.config)):
        own = _whole_model(model)
        if not own.rebuilt or BUFFERS_KEY in source.metadata or hasattr(model, "hf_quantizer"):
            return own

    config = copy.deepcopy(model.config)
    if "quantization_config" not in source.fields(CONFIG):
        vars(config).pop("quantization_config", None)
    loaded, outcome, _ = load_model(source, type(model), {"config": config, "ignore_mismatched_sizes": True})
    ours, theirs = plain_state(model, model.state_dict()), loaded.state_dict()
    # Such as a new head, or the embeddings of a larger vocabulary.
    added = {*outcome["missing_keys"], *(entry[0] for entry in outcome["mismatched_keys"])}
    unequal = [name for name in theirs if name not in added and not _stands_for(theirs[name], ours.get(name))]
    if own is not None and (unequal or outcome["mismatched_keys"] or loaded.dtype != model.dtype):
        return own
    if (unequal and not changes_base(adapter.config)) or outcome["mismatched_keys"]:
        raise ArgumentError(
            f"{source.label!r} is not this adapter's base: {some(unequal or sorted(added), 3)} differ; "
            "leave out base, to keep the model's own weights"
        )
    marks = {key: value for key, value in source.metadata.items() if key != FOLDERS_KEY}
    files = _settings(model, config) | ({RECIPE: source[RECIPE]} if RECIPE in source else {})
    return _Contents(source.tensors() | {name: ours[name] for name in sorted(added) if name in ours}, marks, files)


def _stands_for(stored: Any, live: Any) -> bool:
    """A base may run in a lower precision than it is stored in. Quantised weights cannot be compared."""
    if live is None:
        return False
    if is_wrapper(stored) or is_wrapper(live) or live.element_size() == 1:
        return True
    return bool(torch.equal(stored.to(live.device, live.dtype), live))
