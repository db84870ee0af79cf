"""Loading diffusers' pipelines and models."""

from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models import modeling_utils

from mstore._composed.stand_in import StandIn, redirected
from mstore._errors import ArgumentError, NotFoundError, UnsupportedError
from mstore._native import Mode
from mstore._store import Readable
from mstore._transformers.weights import main_dtype
from mstore._version import Ref

_INDEX = "model_index.json"
_WEIGHTS = "diffusion_pytorch_model.safetensors"


def from_pretrained(
    store: Readable, ref: Ref, cls: Any = None, *, mode: Mode = "private", verify: bool = False, **options: Any
) -> Any:
    """The pipeline or the model in an imported folder, with weights that are mapped from a store or a cache.

    Pipelines that have a component in common share its memory, in one process or in several. `cls` is a pipeline, Auto
    pipeline or model class; the default is the one that the version names. `options` go to diffusers: `subfolder` gives
    one component, and `vae=...` replaces one. Each component keeps its stored dtype, since any other `dtype` costs a
    copy. Nothing that the model brings is ever run.

    The settings pass through a temporary folder, or through /dev/shm where none can be written. For the length of the
    call, the library reads weights from the store.
    """
    stand_in = StandIn.of(store, ref, mode, verify, options)
    _check_variant(stand_in, options.pop("variant", None))
    folder = str(options.pop("subfolder", None) or "").strip("/")
    index = stand_in.settings(folder, _INDEX)
    cls = cls or _named_class(stand_in, index or stand_in.settings(folder))
    dtype, former_spelling = options.pop("dtype", None), options.pop("torch_dtype", None)
    dtype = dtype or former_spelling
    if index:
        _check_components(stand_in, index, options)
        dtype = _dtypes_by_component(stand_in, folder, dtype)
    elif isinstance(cls, type) and issubclass(cls, torch.nn.Module):
        dtype = _as_dtype(dtype) or main_dtype(stand_in.tensors_in(folder))
    # It may name further pipelines, which diffusers would download.
    stand_in.files.pop("README.md", None)
    options.pop("use_safetensors", None)

    with stand_in.laid_out():
        for name in stand_in.weights:
            stand_in.path_for(name, _WEIGHTS).touch()
        with redirected(modeling_utils, "load_state_dict", _reader(stand_in)):
            loaded = cls.from_pretrained(str(Path(stand_in.root, folder)), **options, dtype=dtype)

    whole = loaded[0] if isinstance(loaded, tuple) else loaded
    parts = {name: getattr(whole, name, None) for name in _components(index) if name not in options}
    parts = parts if index else {folder: whole}
    for part in whole, *parts.values():
        if isinstance(part, diffusers.ModelMixin | diffusers.DiffusionPipeline):
            part.register_to_config(_name_or_path=stand_in.label)
    modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
    tokenizers = [getattr(part, "tokenizer", part) for part in parts.values()]
    stand_in.finish(modules, [one for one in tokenizers if hasattr(one, "save_vocabulary")])
    return loaded


def _reader(stand_in: StandIn) -> Any:
    original = modeling_utils.load_state_dict

    def load_state_dict(checkpoint_file: Any, *arguments: Any, **options: Any) -> Any:
        folder = None if isinstance(checkpoint_file, dict) else stand_in.folder_at(Path(checkpoint_file).parent)
        return original(checkpoint_file, *arguments, **options) if folder is None else stand_in.tensors_in(folder)

    return load_state_dict


def _named_class(stand_in: StandIn, settings: dict[str, Any]) -> Any:
    if (name := settings.get("_class_name")) is None:
        raise NotFoundError(
            f"{stand_in.label!r} has no {_INDEX} or config.json of diffusers there; import the folder that "
            "save_pretrained writes, or for a model of transformers use mstore.transformers"
        )
    found = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not (isinstance(found, type) and hasattr(found, "from_pretrained")):
        raise UnsupportedError(
            f"diffusers {diffusers.__version__} has no {name!r}, and mstore never runs the code of "
            f"{stand_in.label!r}; upgrade diffusers, or import the class yourself and pass it as cls"
        )
    return found


def _components(index: dict[str, Any]) -> dict[str, str]:
    """With the module that each comes from."""
    lists = {name: entry for name, entry in index.items() if not name.startswith("_") and isinstance(entry, list)}
    return {name: entry[0] for name, entry in lists.items() if len(entry) == 2 and isinstance(entry[0], str)}


def _check_components(stand_in: StandIn, index: dict[str, Any], options: dict[str, Any]) -> None:
    """diffusers imports whatever module the index names, even for a component that it is given."""
    for name, library in _components(index).items():
        if options.get(name, library) is None:
            continue
        if library not in ("diffusers", "transformers") and not hasattr(diffusers.pipelines, library):
            raise UnsupportedError(
                f"the {name!r} of {stand_in.label!r} comes from the module {library!r}, and mstore imports nothing "
                f"because a model names it; pass {name}=None, or give diffusers store.checkout(ref)"
            )


def _check_variant(stand_in: StandIn, variant: str | None) -> None:
    """An import takes one variant of each component, so there is no choice left to make."""
    files = stand_in.metadata.get("mstore.folders", ())
    if variant is not None and not any(f".{variant}." in str(file) for file in files):
        raise ArgumentError(
            f"{stand_in.label!r} has no variant {variant!r}; leave it out, or import those files by `select`"
        )


def _as_dtype(dtype: Any) -> Any:
    """diffusers would take a name for float32."""
    if dtype is None or dtype == "auto":
        return None
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ArgumentError(f"{dtype!r} is not a dtype of torch; write it as torch.bfloat16")
    return found


def _dtypes_by_component(stand_in: StandIn, folder: str, asked: Any) -> dict[str, Any]:
    given = {name: _as_dtype(one) for name, one in (asked if isinstance(asked, dict) else {"default": asked}).items()}
    stored = {
        name.removeprefix(f"{folder}/"): main_dtype(tensors)
        for name, tensors in stand_in.weights.items()
        if given.get("default") is None
    }
    return stored | {name: one for name, one in given.items() if one is not None}
