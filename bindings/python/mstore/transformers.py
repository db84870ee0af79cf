"""Hugging Face transformers: models, adapters and pipelines, with their configuration and tokenizer, in a store."""

import typing as _typing

from mstore._publishing import publish as _publish
from mstore._transformers.adapters import load_adapter
from mstore._transformers.loading import from_pretrained, pipeline
from mstore._transformers.processors import load_processor, load_tokenizer
from mstore._transformers.saving import save_pretrained
from mstore._transformers.stored import LoadWarning

if _typing.TYPE_CHECKING:
    from mstore._transformers.trainer import Trainer, TrainerMixin

__all__ = [
    "LoadWarning",
    "Trainer",
    "TrainerMixin",
    "from_pretrained",
    "load_adapter",
    "load_processor",
    "load_tokenizer",
    "pipeline",
    "save_pretrained",
]

_publish(globals())


def __getattr__(name: str) -> _typing.Any:
    """A server should neither wait for transformers' Trainer to be imported, nor fail if that has changed."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from mstore._transformers import trainer

    globals().update(Trainer=trainer.Trainer, TrainerMixin=trainer.TrainerMixin)
    _publish(globals())
    return globals()[name]
