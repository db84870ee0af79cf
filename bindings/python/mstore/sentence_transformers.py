"""sentence-transformers: embedding and reranking models from a store."""

from mstore._composed.sentences import load
from mstore._publishing import publish as _publish

__all__ = ["load"]

_publish(globals())
