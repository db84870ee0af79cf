"""The version that a model was loaded from, and the files that it hands on to the next."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import transformers

from mstore._errors import Error, warn_of_loss
from mstore._model import Model
from mstore._place import Place
from mstore._remote import Remote
from mstore._transformers.processors import brought_up_to_date, is_tokenizer_file, tokenizer_in
from mstore._transformers.stored import (
    ADAPTER_CONFIG,
    BASE,
    CONFIG,
    GENERATION_CONFIG,
    RECIPE,
    Folder,
    extra_weight_files,
)
from mstore._version import ref_text

_ATTRIBUTE = "_mstore_origin"
_WRITTEN_ANEW = (CONFIG, GENERATION_CONFIG, ADAPTER_CONFIG, RECIPE)
#: These hold the old weights in another form, or say where they are.
_OLD_WEIGHTS = re.compile(
    r"(onnx|openvino|coreml|original)/.*|.*\.(onnx|onnx_data|onnx\.data|gguf|tflite|index\.json)"
    r"|(model|consolidated|adapter_model)([.-][^/]*)?\.safetensors|[^/]*\.(h5|msgpack|ot)"
    r"|(pytorch_model|adapter_model|openvino_model)[^/]*\.(bin|xml)"
)


@dataclass(frozen=True)
class _Origin:
    ref: str
    prefix: str
    has_other_files: bool
    place: Place | None = None
    #: Open, so that its files outlast the version. Apart from the load's own, which would keep the weights in memory.
    held: Model | None = None

    def __deepcopy__(self, memo: object) -> "_Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled model must load where there is no mstore.
        return tuple, ((self.ref, self.prefix, self.has_other_files),)


@dataclass
class Inheritance:
    files: dict[str, bytes] = field(default_factory=dict)
    #: Subfolders' weights, such as a sentence encoder's dense layer, by their paths in an export.
    weights: dict[str, tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=dict)


def remember(model: Any, place: Place, folder: Folder) -> None:
    version = folder.stored.version
    assert version is not None
    has_other_files = any(name not in _WRITTEN_ANEW for name in folder)
    held = None
    if has_other_files and not isinstance(place, Remote):
        with suppress(Error):
            held = place.open(version, framework="torch", mode="copy")
    vars(model)[_ATTRIBUTE] = _Origin(ref_text(version), folder.prefix, has_other_files, place, held)


def _origin(model: Any) -> _Origin | None:
    origin = vars(model).get(_ATTRIBUTE)
    return _Origin(*origin) if isinstance(origin, tuple) else origin


def was_loaded(model: Any) -> bool:
    return _origin(model) is not None


def origin_of(model: Any, store: Place, *, afresh: bool = False) -> Folder | None:
    """None if it has none, or that can no longer be read. `afresh` opens it again, to map its weights."""
    if (origin := _origin(model)) is None:
        return None
    if origin.held is not None and not afresh:
        return Folder(origin.held, origin.prefix)
    for place in filter(None, (store, origin.place)):
        try:
            return Folder(place.open(origin.ref, framework="torch"), origin.prefix)
        except Error:
            continue
    return None


def inherit(model: Any, store: Place, named: Folder | None, fresh: Mapping[str, bytes]) -> Inheritance:
    """What a new version keeps of `named`, or else of the model's origin. `fresh` are its tokenizer's files."""
    folder = origin_of(model, store) if named is None else named
    if folder is None:
        if (origin := _origin(model)) is not None and origin.has_other_files:
            warn_of_loss(
                f"{model.name_or_path!r}, which the model was loaded from, cannot be read, so its other files are not "
                "kept; name a version that has them as base, or give them as files"
            )
        return Inheritance()

    kept = Inheritance()
    left = [f"{BASE}/"] if folder.is_adapter else []
    for path, metadata in folder.weight_files.items():
        if (inner := path.rpartition("/")[0]) and not path.startswith(tuple(left)):
            if _OLD_WEIGHTS.fullmatch(path) or f"{inner}/model.onnx" in folder or f"{inner}/{ADAPTER_CONFIG}" in folder:
                left.append(f"{inner}/")
            else:
                kept.weights[path] = folder.below(inner).tensors(), metadata
    anew = (*_WRITTEN_ANEW, *extra_weight_files(model.config))
    names = [
        name
        for name in folder
        if name not in anew and not name.startswith(tuple(left)) and not _OLD_WEIGHTS.fullmatch(name)
    ]
    # Beside another tokenizer's files, these would be taken for parts of it.
    stale = {name for name in names if is_tokenizer_file(name) and name not in fresh}
    if stale and "tokenizer_config.json" in fresh and not _same_tokenizer(folder, fresh):
        names = [name for name in names if name not in stale]
    kept.files = {name: folder[name] for name in names}
    kept.files |= brought_up_to_date(kept.files, fresh)
    return kept


def _same_tokenizer(folder: Folder, fresh: Mapping[str, bytes]) -> bool:
    def traits(files: Mapping[str, bytes]) -> tuple[Any, ...]:
        tokenizer = tokenizer_in(files, folder.label, transformers.AutoTokenizer, {})
        return type(tokenizer), tokenizer.get_vocab(), tokenizer.special_tokens_map, tokenizer.chat_template

    try:
        return traits(folder) == traits(fresh)
    except Exception:  # A tokenizer that needs code or a library that is not here.
        return False
