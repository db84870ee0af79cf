"""Loading the models of sentence-transformers."""

from typing import Any

import safetensors.torch
import transformers

from mstore._composed.stand_in import StandIn
from mstore._errors import ArgumentError, NotFoundError
from mstore._native import Mode
from mstore._store import Readable
from mstore._version import Ref

_KINDS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder", "MultiVectorEncoder")


def load(
    store: Readable, ref: Ref, cls: Any = None, *, mode: Mode = "private", verify: bool = False, **options: Any
) -> Any:
    """The model in an imported folder, with weights that are mapped from a store or a cache.

    `cls` is `SentenceTransformer`, `CrossEncoder` or the like; the default is the one that saved the model, or else the
    first. `options` go to it, as `device`, `prompts` or `truncate_dim` would. Nothing that the model brings is ever
    run.

    The settings pass through a temporary folder, or through /dev/shm where none can be written. For the length of the
    call, the library reads weights from the store.
    """
    if options.get("backend", "torch") != "torch":
        raise ArgumentError("only the backend 'torch' is mapped; for another, give the class store.checkout(ref)")
    stand_in = StandIn.of(store, ref, mode, verify, options)
    if not {"modules.json", "config.json"} & set(stand_in.files):
        raise NotFoundError(f"{stand_in.label!r} has no modules.json or config.json; import the model's whole folder")
    if cls is None:
        import sentence_transformers

        kind = stand_in.settings("", "config_sentence_transformers.json").get("model_type")
        cls = getattr(sentence_transformers, kind if kind in _KINDS else _KINDS[0])

    with stand_in.laid_out():
        # The library's own modules are small, and copy what they read. `finish` maps them afterwards.
        own = [folder for folder in stand_in.weights if not _is_of_transformers(stand_in.settings(folder))]
        paths = [stand_in.path_for(folder, "model.safetensors") for folder in own]
        for folder, path in zip(own, paths, strict=True):
            safetensors.torch.save_file(stand_in.tensors_in(folder), path)
        model = cls(stand_in.root, **options | {"local_files_only": True})
        for path in paths:
            path.unlink()

    tokenizers = (getattr(module, "tokenizer", None) for module in model.modules())
    stand_in.finish({"": model}, [one for one in tokenizers if isinstance(one, transformers.PreTrainedTokenizerBase)])
    return model


def _is_of_transformers(settings: dict[str, Any]) -> bool:
    return str(settings.get("model_type")) in transformers.CONFIG_MAPPING
