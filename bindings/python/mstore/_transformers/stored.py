"""A version, seen as the folder that transformers would read."""

import glob
import hashlib
import json
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from mstore._errors import ArgumentError, FormatError, UnsupportedError
from mstore._model import Model

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
ADAPTER_CONFIG = "adapter_config.json"
RECIPE = "mstore.checkpoint.json"
#: The subfolder of an adapter's version that holds its base.
BASE = "base"
FOLDERS_KEY = "mstore.folders"
#: Metadata: the digest of the configuration that the saved non-persistent buffers belong to.
BUFFERS_KEY = "mstore.buffers"
LOCAL = {"local_files_only": True, "trust_remote_code": False}
#: These say how to download, and a version is already here.
_DOWNLOADING = ("cache_dir", "force_download", "local_files_only", "proxies", "token", "use_safetensors")


class LoadWarning(UserWarning):
    """A model was loaded with weights that are copied instead of mapped, or random because they are missing."""


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def is_torchao(quantizer: Any) -> bool:
    return quantizer is not None and quantizer.quantization_config.quant_method == "torchao"


def extra_weight_files(config: Any) -> tuple[str, ...]:
    """Some architectures publish a head in a file of its own, which an import attaches."""
    return tuple(getattr(type(config), "extra_files", ()))


def take_location(options: dict[str, Any]) -> str:
    """Removes the options with which transformers finds files, and gives the subfolder."""
    if options.pop("trust_remote_code", False):
        raise ArgumentError("mstore never runs a model's code; import its class yourself, and pass it as cls")
    if options.pop("revision", None) not in (None, "main"):
        raise ArgumentError("the ref chooses the version, as NAME:TAG or NAME:v3 does; leave out revision")
    for name in "variant", "gguf_file":
        if options.pop(name, None) is not None:
            raise ArgumentError(f"a version has one set of weights; leave out {name}, and import with select instead")
    for name in _DOWNLOADING:
        options.pop(name, None)
    return str(options.pop("subfolder", None) or "")


class Folder(Mapping[str, bytes]):
    """The files of a version's top or of a subfolder, with its weights and their metadata."""

    def __init__(self, stored: Model, path: str = "") -> None:
        self.stored = stored
        self.prefix = f"{path.strip('/')}/" if path.strip("/") else ""
        self.label = stored._name
        self._files = stored.files

    def below(self, path: str) -> "Folder":
        return Folder(self.stored, self.prefix + path)

    def __getitem__(self, name: str) -> bytes:
        return self._files[self.prefix + name]

    def __contains__(self, name: object) -> bool:
        return f"{self.prefix}{name}" in self._files

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self.prefix) for name in self._files if name.startswith(self.prefix))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def fields(self, name: str) -> dict[str, Any]:
        """Of a JSON file."""
        what = f"the {self.prefix}{name} of {self.label!r}"

        def refuse_kernels(fields: dict[str, Any]) -> dict[str, Any]:
            # transformers takes "owner/repository" here as a kernel to download and import.
            for key, value in fields.items():
                if key.endswith(("_implementation", "_implementation_internal")) and "/" in str(value):
                    raise UnsupportedError(
                        f"{what} names code to fetch, {value!r}, which mstore never runs; "
                        f"derive a version without {key!r}"
                    )
            return fields

        try:
            fields = json.loads(self[name], object_hook=None if name == RECIPE else refuse_kernels)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{what} is not JSON: {error}") from error
        if not isinstance(fields, dict):
            raise FormatError(f"{what} is not a JSON object")
        return fields

    @cached_property
    def weight_files(self) -> dict[str, dict[str, Any]]:
        """The paths that the weights in and below it have in an export, each with its metadata."""
        listed = self.stored.metadata.get(FOLDERS_KEY, {})
        return {path.removeprefix(self.prefix): own for path, own in listed.items() if path.startswith(self.prefix)}

    @cached_property
    def metadata(self) -> dict[str, Any]:
        if not self.prefix:
            return self.stored.metadata
        return next((own for path, own in self.weight_files.items() if "/" not in path), {})

    def tensors(self, select: list[str] | None = None) -> dict[str, Any]:
        """Its own, without those of its subfolders."""
        if self.prefix:
            if not any(name.startswith(self.prefix) for name in self.stored):
                return {}
            select = [glob.escape(self.prefix) + pattern for pattern in select or "*"]
        tree = self.stored.tree(select)
        for part in self.prefix.split("/")[:-1]:
            tree = tree.get(part, {})
        if not isinstance(tree, Mapping):
            return {}
        return {name: value for name, value in tree.items() if isinstance(value, torch.Tensor)}

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self and (
            CONFIG not in self or any(name.startswith(f"{self.prefix}base_model.") for name in self.stored)
        )
