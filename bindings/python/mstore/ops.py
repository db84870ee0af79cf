"""The process's custom operators. Only `register` and `unregister` change them; all three calls are thread-safe."""

from mstore._ops import Operator, names, register, unregister
from mstore._publishing import publish as _publish

__all__ = ["Operator", "names", "register", "unregister"]

_publish(globals())
