"""Loading tokenizers and other preprocessors."""

import importlib.util
import json
import re
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers

from mstore._errors import ArgumentError, NotFoundError
from mstore._store import Readable, require_readable
from mstore._transformers.memory_files import MemoryFile, MemoryFolder
from mstore._transformers.scratch import ScratchFolder
from mstore._transformers.stored import BASE, CONFIG, LOCAL, Folder, take_location
from mstore._version import Ref

_TEMPLATES = "additional_chat_templates/"
_CODE_AND_PICKLES = (".py", ".pkl", ".pt", ".pth", ".bin")
_TOKENIZER_FILE = re.compile(
    r"(tokenizer|vocab|tekken|merges|special_tokens_map|added_tokens|chat_template)[^/]*|[^/]*\.(model|spm)"
    rf"|{_TEMPLATES}.*"
)
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
#: The parts that a processor's file may hold, each with the file that holds it alone.
_PARTS = {
    "image_processor": "preprocessor_config.json",
    "feature_extractor": "preprocessor_config.json",
    "video_processor": "video_preprocessor_config.json",
}


def load_tokenizer(store: Readable, ref: Ref, **options: Any) -> Any:
    """The tokenizer that was saved or imported with a model. `mode` and `verify` are as for `open`.

    Other `options` go to `AutoTokenizer`.
    """
    return _load(store, ref, tokenizer_in, transformers.AutoTokenizer, options)


def load_processor(store: Readable, ref: Ref, cls: Any = None, **options: Any) -> Any:
    """What prepares a model's input: its processor, or else its image processor, feature extractor or tokenizer.

    `cls` is the class to load, such as `AutoImageProcessor`; the default is `AutoProcessor`. `options` go to it.
    """
    return _load(store, ref, processor_in, cls or transformers.AutoProcessor, options)


def _load(store: Readable, ref: Ref, loader: Any, cls: Any, options: dict[str, Any]) -> Any:
    if options.pop("trust_remote_code", False):
        raise ArgumentError("mstore never runs a model's code; export the model, and load the tokenizer from there")
    subfolder = take_location(options)
    opening = {key: options.pop(key) for key in ("mode", "verify") if key in options}
    with require_readable(store).open(ref, **opening) as stored:
        return loader(Folder(stored, subfolder), stored._name, cls, options)


def is_tokenizer_file(name: str) -> bool:
    return _TOKENIZER_FILE.fullmatch(name) is not None


def has_tokenizer(files: Mapping[str, bytes]) -> bool:
    """Given only config.json, transformers makes a tokenizer with no vocabulary."""
    top = (name for name in files if "/" not in name)
    return any(name.startswith(("tokenizer", "vocab", "tekken")) or name.endswith(".model") for name in top)


def brought_up_to_date(kept: Mapping[str, bytes], fresh: Mapping[str, bytes]) -> dict[str, bytes]:
    """Those of `kept` that have older settings of a part than `fresh`. Readers differ in which file they prefer."""

    def fields(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
        try:
            found = json.loads(files.get(name, b"{}"))
        except (ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}

    whole = _PROCESSOR_FILES[0]
    old = {name: fields(kept, name) for name in _PROCESSOR_FILES if name in kept and name not in fresh}
    new = dict(old)
    for part, name in _PARTS.items():
        if name in new and part in fields(fresh, whole):
            new[name] = new[name] | fields(fresh, whole)[part]
        elif part in new.get(whole, ()) and f"{part}_type" in fields(fresh, name):
            new[whole] = new[whole] | {part: fields(fresh, name)}
    return {name: json.dumps(new[name], indent=2, sort_keys=True).encode() for name in new if new[name] != old[name]}


def tokenizer_in(files: Mapping[str, bytes], label: str, cls: Any, options: dict[str, Any]) -> Any:
    if not has_tokenizer(files):
        raise NotFoundError(f"{label!r} has no tokenizer files; give save_pretrained the tokenizer")
    return _preprocessor(files, cls, options)


def processor_in(files: Mapping[str, bytes], label: str, cls: Any, options: dict[str, Any]) -> Any:
    if not has_tokenizer(files) and not any(name in files for name in _PROCESSOR_FILES):
        raise NotFoundError(f"{label!r} has no processor or tokenizer files; give save_pretrained the processor")
    try:
        return _preprocessor(files, cls, options)
    except (OSError, TypeError):
        # A sound classifier has no tokenizer, though its architecture's processor asks for one.
        if cls is not transformers.AutoProcessor or has_tokenizer(files):
            raise
        return _preprocessor(files, transformers.AutoFeatureExtractor, options)


class _Safe(Mapping[str, bytes]):
    """The files without any that transformers might run. An adapter is given its base's configuration."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.names = {name: name for name in files if not name.endswith(_CODE_AND_PICKLES)}
        if f"{BASE}/{CONFIG}" in files:
            self.names.setdefault(CONFIG, f"{BASE}/{CONFIG}")

    def __getitem__(self, name: str) -> bytes:
        return self.files[self.names[name]]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _preprocessor(files: Mapping[str, bytes], cls: Any, options: dict[str, Any]) -> Any:
    files = _Safe(files)
    if _needs_real_names(files):
        return _from_disk(files, cls, options)
    folder = MemoryFolder(files)
    loaded = cls.from_pretrained(folder, **options | LOCAL)
    # transformers finds these by listing the folder.
    templates = {Path(name).stem: files[name].decode() for name in files if name.startswith(_TEMPLATES)}
    parts: list[Any] = [loaded, getattr(loaded, "tokenizer", None)]
    for part in parts:
        if templates and hasattr(part, "chat_template") and "chat_template" not in options:
            part.chat_template = templates | ({"default": part.chat_template} if part.chat_template else {})
        if isinstance(part, transformers.PreTrainedTokenizerBase):
            # Programs load it again from there.
            part.name_or_path = part.init_kwargs["name_or_path"] = folder
            # It is megabytes, and is never read again.
            if isinstance(part.init_kwargs.get("tokenizer_file"), MemoryFile):
                del part.init_kwargs["tokenizer_file"]
    return loaded


def _needs_real_names(files: Mapping[str, bytes]) -> bool:
    """transformers knows these vocabularies only by the last part of their paths."""
    if "tekken.json" in files and importlib.util.find_spec("mistral_common") is not None:
        return True
    odd = any(re.fullmatch(r"tekken\.json|tiktoken\.model|tokenizer\.model\..+", name) for name in files)
    return odd and "tokenizer.json" not in files


def _from_disk(files: Mapping[str, bytes], cls: Any, options: dict[str, Any]) -> Any:
    scratch = ScratchFolder()
    folder = str(scratch.path)
    try:
        for name in files:
            if "/" not in name.removeprefix(_TEMPLATES):
                Path(folder, name).parent.mkdir(exist_ok=True)
                Path(folder, name).write_bytes(files[name])
        loaded = cls.from_pretrained(folder, **options | LOCAL)
    except BaseException:
        scratch.remove()
        raise
    # It may read its vocabulary again when it is saved.
    weakref.finalize(getattr(loaded, "tokenizer", loaded), scratch.remove)
    return loaded
