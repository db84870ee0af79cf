"""A version as a folder without its weights, for libraries that take nothing but a path.

The library's own code builds the model. Only the call that would read a file of weights is redirected, for the length
of the load and for this folder alone. Were that call ever missed, the library would find no weights, and say so.
"""

import os
import threading
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from mstore._errors import ArgumentError, FormatError, UnsupportedError
from mstore._model import Model
from mstore._native import Mode
from mstore._store import Readable, require_readable
from mstore._torch.attach import is_wrapper, some
from mstore._transformers.scratch import ScratchFolder
from mstore._transformers.stored import Folder, LoadWarning, take_location
from mstore._transformers.weights import load_model
from mstore._version import Ref

Tensors = dict[str, Any]

_LEFT_OUT = (".py", ".pkl", ".pt", ".pth", ".bin", ".onnx", ".index.json")
_redirecting = threading.RLock()
os.register_at_fork(after_in_child=_redirecting._at_fork_reinit)  # type: ignore[attr-defined]


@contextmanager
def redirected(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """`replacement` must pass on the calls that are not for its folder, since other threads may make some."""
    original = vars(owner)[name]
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _by_folder(tree: Any, folder: str = "") -> Iterator[tuple[str, Tensors]]:
    if not isinstance(tree, Mapping):
        return
    if tensors := {name: value for name, value in tree.items() if isinstance(value, torch.Tensor)}:
        yield folder, tensors
    for name, value in tree.items():
        # A key becomes part of a path.
        if isinstance(name, str) and name not in ("", ".", "..") and "/" not in name:
            yield from _by_folder(value, f"{folder}/{name}" if folder else name)


class StandIn:
    def __init__(self, stored: Model) -> None:
        self.stored = stored
        self.label = stored._name
        self.metadata = stored.metadata
        self.files = {name: stored.files[name] for name in stored.files if not name.endswith(_LEFT_OUT)}
        #: By folder, where "" is the top. One that holds an ONNX graph is another export of the model.
        self.weights = {
            folder: tensors
            for folder, tensors in _by_folder(stored.tree())
            if not folder or f"{folder}/model.onnx" not in stored.files
        }
        self.root = ""

    @classmethod
    def of(cls, store: Readable, ref: Ref, mode: Mode, verify: bool, options: dict[str, Any]) -> "StandIn":
        if options.pop("trust_remote_code", False) or options.get("custom_pipeline"):
            raise ArgumentError("mstore never runs a model's code; to run it, give the library store.checkout(ref)")
        return cls(require_readable(store).open(ref, framework="torch", mode=mode, verify=verify))

    def settings(self, folder: str, name: str = "config.json") -> dict[str, Any]:
        """Empty if there is no such file."""
        files = Folder(self.stored, folder)
        return files.fields(name) if name in files else {}

    @contextmanager
    def laid_out(self) -> Iterator[None]:
        """Writes the files under `root`, and has transformers take its weights from the store."""
        for folder, _, name in (path.rpartition("/") for path in self.files):
            if name == "adapter_config.json":
                raise UnsupportedError(f"{self.label!r} has an adapter; merge it, or load store.checkout(ref)")
            if name.endswith("config.json"):
                self.settings(folder, name)
        self._scratch = ScratchFolder()
        self.root = str(self._scratch.path)
        try:
            for name, content in self.files.items():
                self.path_for(name).write_bytes(content)
            with _redirecting, redirected(transformers.PreTrainedModel, "from_pretrained", self._transformers_loader()):
                yield
        except BaseException:
            self._scratch.remove()
            raise

    def path_for(self, *parts: str) -> Path:
        path = Path(self.root, *parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def folder_at(self, path: Any) -> str | None:
        """None for a path that is elsewhere."""
        if not Path(path).is_relative_to(self.root):
            return None
        return "/".join(Path(path).relative_to(self.root).parts)

    def require_weights_in(self, folder: str) -> None:
        if folder not in self.weights:
            where = f"in {folder!r}" if folder else "at its top level"
            raise FormatError(f"{self.label!r} has no weights {where}; import the model's whole folder")

    def tensors_in(self, folder: str) -> Tensors:
        self.require_weights_in(folder)
        return dict(self.weights[folder])

    def _transformers_loader(self) -> Any:
        original = vars(transformers.PreTrainedModel)["from_pretrained"].__func__

        def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **options: Any) -> Any:
            path = Path(pretrained_model_name_or_path or "", options.get("subfolder") or "")
            if (folder := self.folder_at(path)) is None:
                return original(cls, pretrained_model_name_or_path, *arguments, **options)
            self.require_weights_in(folder)
            # An import has taken one variant already.
            options = {key: value for key, value in options.items() if key not in ("variant", "revision")}
            take_location(options)
            model, outcome, _ = load_model(Folder(self.stored, folder), cls, options)
            return (model, outcome) if options.get("output_loading_info") else model

        return classmethod(from_pretrained)

    def finish(self, modules: Mapping[str, Any], tokenizers: Iterable[Any]) -> None:
        """Undoes the copies that changed nothing, and warns of the others."""
        parameters = {
            name: parameter
            for prefix, module in modules.items()
            for name, parameter in module.named_parameters(prefix)
            if parameter.is_cpu and parameter.numel() > 0 and not is_wrapper(parameter)
        }
        stored = [tensor for tensors in self.weights.values() for tensor in tensors.values()]
        if copies := _map_equal_ones(parameters, stored):
            size = sum(parameters[name].nbytes for name in copies)
            message = f"{size:,} bytes of {self.label!r} were converted or newly initialised, so they are not shared"
            warnings.warn(f"{message}: {some(copies)}", LoadWarning, stacklevel=3)
        self.files, self.weights = {}, {}
        self.stored.close()
        # Some tokenizers read their vocabulary file again when they are saved.
        readers = [one for one in tokenizers if not getattr(one, "is_fast", False)]
        for reader in readers:
            weakref.finalize(reader, id, self._scratch)
        if not readers:
            self._scratch.remove()


def _map_equal_ones(parameters: Mapping[str, Any], stored: list[Any]) -> list[str]:
    """Returns the names of those that stay in memory of their own."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in stored}
    copies = {name: one for name, one in parameters.items() if one.untyped_storage().data_ptr() not in storages}
    # Each is given out once, since equal parameters must not become tied.
    taken = {parameter.data_ptr() for parameter in parameters.values()}
    spare = defaultdict(list)
    for tensor in stored if copies else ():
        spare[tensor.dtype, tensor.shape].append(tensor)
    for name, parameter in list(copies.items()):
        for tensor in spare[parameter.dtype, parameter.shape] if type(parameter) is torch.nn.Parameter else ():
            if tensor.data_ptr() not in taken and torch.equal(tensor, parameter):
                parameter.data = tensor
                taken.add(tensor.data_ptr())
                del copies[name]
                break
    return list(copies)
