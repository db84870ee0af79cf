"""The public modules hold nothing but the names that they offer."""

from typing import Any


def publish(namespace: dict[str, Any]) -> None:
    """Makes each name belong to the public module, so that pickles and messages never name a private one."""
    for name in namespace.keys() & namespace["__all__"]:
        namespace[name].__module__ = namespace["__name__"]
