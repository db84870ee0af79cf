"""Hugging Face diffusers: pipelines and models from a store."""

from mstore._composed.diffusion import from_pretrained
from mstore._publishing import publish as _publish

__all__ = ["from_pretrained"]

_publish(globals())
