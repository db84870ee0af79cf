"""Hugging Face transformers: models, adapters and pipelines, with their configuration and tokenizer, in a store."""

import typing as _typing

from mstore._publishing import publish as _publish
from mstore._transformers import trainer_needs as _trainer_needs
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
_TRAINERS = ("Trainer", "TrainerMixin")
if not _trainer_needs.are_met():
    # So that `import *` still gives the rest.
    __all__ = [name for name in __all__ if name not in _TRAINERS]

_publish(globals())


def __getattr__(name: str) -> _typing.Any:
    """A server should neither wait for transformers' Trainer to be imported, nor fail if that has changed."""
    if name not in _TRAINERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _trainer_needs.require()
    from mstore._transformers import trainer

    globals().update(Trainer=trainer.Trainer, TrainerMixin=trainer.TrainerMixin)
    _publish(globals())
    return globals()[name]
