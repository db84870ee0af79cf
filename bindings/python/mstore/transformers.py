"""Hugging Face transformers: models, with their configuration and tokenizer, in a store."""

from mstore._publishing import publish as _publish
from mstore._transformers.pretrained import LoadWarning, from_pretrained, load_tokenizer, save_pretrained

__all__ = ["LoadWarning", "from_pretrained", "load_tokenizer", "save_pretrained"]

_publish(globals())
