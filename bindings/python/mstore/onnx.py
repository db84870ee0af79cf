"""ONNX Runtime sessions whose weights stay in the store's files."""

from mstore._onnx.session import session
from mstore._publishing import publish as _publish

__all__ = ["session"]

_publish(globals())
