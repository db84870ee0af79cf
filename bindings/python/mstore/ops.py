"""The process's custom operators. Only `register` and `unregister` change them; all three calls are thread-safe.

No lock is held while a factory runs, and its exception reaches the caller. An instance keeps its factory alive, so
replacing or removing a name affects only later look-ups.

Opening or importing a file never asks the registry, so a file always gives the same id. An old graph whose upgrade
needs a Custom node's inputs keeps its old version until it is written. `Graph.from_json`, `load`, `to_json`, `save` and
an export do ask, and add the missing inputs and output counts of registered operators. An export raises `NotFoundError`
if a parameter that feeds an unregistered operator has no "arg:" or "aux:" in its name.
"""

from mstore._ops import Operator, names, register, unregister
from mstore._publishing import publish as _publish

__all__ = ["Operator", "names", "register", "unregister"]

_publish(globals())
