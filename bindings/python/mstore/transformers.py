"""Hugging Face transformers: models, adapters and pipelines, with their configuration and tokenizer, in a store."""

from mstore._publishing import publish as _publish
from mstore._transformers.adapters import load_adapter
from mstore._transformers.loading import from_pretrained, pipeline
from mstore._transformers.processors import load_processor, load_tokenizer
from mstore._transformers.saving import save_pretrained
from mstore._transformers.stored import LoadWarning

__all__ = [
    "LoadWarning",
    "from_pretrained",
    "load_adapter",
    "load_processor",
    "load_tokenizer",
    "pipeline",
    "save_pretrained",
]

_publish(globals())
