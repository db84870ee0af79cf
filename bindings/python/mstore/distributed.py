"""A writer and a reader for torch.distributed.checkpoint: many ranks, and one version of whole tensors."""

from mstore._distributed.reader import StorageReader
from mstore._distributed.writer import StorageWriter
from mstore._publishing import publish as _publish

__all__ = ["StorageReader", "StorageWriter"]

_publish(globals())
