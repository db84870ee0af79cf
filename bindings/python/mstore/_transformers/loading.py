"""Loading models and pipelines."""

from typing import Any

import transformers

from mstore._errors import ArgumentError, NotFoundError
from mstore._native import Mode
from mstore._place import Place
from mstore._store import Readable, require_readable
from mstore._transformers.adapters import read_adapter, wrap
from mstore._transformers.config import read_config
from mstore._transformers.origin import remember
from mstore._transformers.processors import has_tokenizer, processor_in, tokenizer_in
from mstore._transformers.stored import ADAPTER_CONFIG, BASE, CONFIG, Folder, take_location
from mstore._transformers.weights import load_model, warn
from mstore._version import Ref

_FOR_THE_MODEL: tuple[str, ...] = ("config", "dtype", "torch_dtype", "device_map")
#: What a pipeline may be given, and the class that loads it.
_PIPELINE_PARTS = {
    "tokenizer": "AutoTokenizer",
    "image_processor": "AutoImageProcessor",
    "video_processor": "AutoVideoProcessor",
    "feature_extractor": "AutoFeatureExtractor",
    "processor": "AutoProcessor",
}


def from_pretrained(
    store: Readable, ref: Ref, cls: Any = None, *, mode: Mode = "private", verify: bool = False, **options: Any
) -> Any:
    """A model, in eval mode, whose weights are a fresh copy-on-write mapping of the stored ones.

    `store` may be a Cache, or a Remote, whose weights are fetched into memory. `mode` and `verify` are as for `open`.

    `cls` is a model class or an Auto class; the default is the one that the configuration names. `options` go to
    transformers, as `num_labels`, `config`, `subfolder` or `dtype` would; those for downloads have no effect.
    An adapter's version gives a PeftModel on its base, and takes `is_trainable`. Nothing that the model brings is
    ever run.
    """
    place, subfolder = require_readable(store), take_location(options)
    with place.open(ref, framework="torch", mode=mode, verify=verify) as stored:
        model, outcome, complaints = _load(place, Folder(stored, subfolder), cls, options)
    warn(complaints)
    return (model, outcome) if options.get("output_loading_info") else model


def _base_of(folder: Folder) -> Folder:
    if not folder.is_adapter:
        return folder
    if f"{BASE}/{CONFIG}" not in folder:
        named = folder.fields(ADAPTER_CONFIG).get("base_model_name_or_path")
        raise NotFoundError(
            f"{folder.label!r} is an adapter without its base{f', {named!r}' if named else ''}; "
            "load the base, and give both to mstore.transformers.load_adapter"
        )
    return folder.below(BASE)


def _load(place: Place, folder: Folder, cls: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any], list[str]]:
    base = _base_of(folder)
    if ADAPTER_CONFIG not in folder:
        model, outcome, complaints = load_model(base, cls, options)
        remember(model, place, folder)
        return model, outcome, complaints
    options = dict(options)
    name, is_trainable = options.pop("adapter_name", "default"), options.pop("is_trainable", False)
    config, tensors = read_adapter(folder)
    model, outcome, complaints = load_model(base, cls, options)
    remember(model, place, folder)
    return wrap(model, config, tensors, folder.label, name, is_trainable), outcome, complaints


def pipeline(
    task: str,
    store: Readable,
    ref: Ref,
    *,
    cls: Any = None,
    mode: Mode = "private",
    verify: bool = False,
    model_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """transformers' pipeline for a task, with the mapped model and the preprocessors of one version.

    `cls`, `mode`, `verify` and `model_kwargs` are for `from_pretrained`. `options` go to `transformers.pipeline`.
    """
    if not isinstance(task, str):
        raise ArgumentError(f"pipeline takes a task first, such as 'text-generation', not a {type(task).__name__}")
    from transformers import pipelines

    try:
        _, wanted, _ = pipelines.check_task(task)
    except KeyError as error:
        raise ArgumentError(error.args[0]) from None
    kind = options.get("pipeline_class") or wanted["impl"]
    if isinstance(kind, str):
        kind = getattr(pipelines, kind.rpartition(".")[2])
    place, subfolder = require_readable(store), take_location(options)
    loading = {key: options.pop(key) for key in _FOR_THE_MODEL if key in options}
    loading |= model_kwargs or {}
    subfolder = take_location(loading) or subfolder

    with place.open(ref, framework="torch", mode=mode, verify=verify) as stored:
        folder = Folder(stored, subfolder)
        # A tokenizer keeps its files open, and must not keep the weights' memory with them.
        files = Folder(place.open(stored.version or ref, mode=mode), subfolder)
        if cls is None:
            config, _ = read_config(_base_of(folder), None, {"config": loading.get("config")})
            cls = next((auto for auto in wanted["pt"] if type(config) in getattr(auto, "_model_mapping", ())), None)
        for part in _PIPELINE_PARTS:
            if options.get(part) is None and (needed := getattr(kind, f"_load_{part}", False)) is not False:
                options[part] = _pipeline_part(files, part, needed)
        model, _, complaints = _load(place, folder, cls, loading)
    warn(complaints)
    return transformers.pipeline(task, model=model, trust_remote_code=False, **options)


def _pipeline_part(folder: Folder, part: str, needed: bool | None) -> Any:
    loader = tokenizer_in if part == "tokenizer" else processor_in
    try:
        loaded = loader(folder, folder.label, getattr(transformers, _PIPELINE_PARTS[part]), {})
    except Exception:  # As in transformers, an optional part is left out whatever keeps it from loading.
        if needed or (part == "tokenizer" and has_tokenizer(folder)):
            raise
        return None
    # AutoProcessor falls back on the others.
    return loaded if needed or part != "processor" or isinstance(loaded, transformers.ProcessorMixin) else None
