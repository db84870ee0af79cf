"""The private parts of a library that an integration leans on."""

import inspect
from collections.abc import Mapping
from typing import Any


def require(library: Any, owner: Any, hooks: Mapping[str, tuple[str, ...]], tested: str) -> None:
    """`hooks` are functions of `owner`, each with the parameters that it must start with.

    An override of a method that has gone is never called, and a run would resume without its state, in silence.
    """
    for name, wanted in hooks.items():
        function = getattr(owner, name, None)
        if not callable(function):
            fault = f"has no {owner.__name__}.{name}"
        elif (found := tuple(inspect.signature(function).parameters))[: len(wanted)] != wanted:
            fault = f"has changed {owner.__name__}.{name}({', '.join(wanted)}) to take ({', '.join(found)})"
        else:
            continue
        raise ImportError(
            f"{library.__name__} {library.__version__} {fault}, which mstore's checkpoints need; "
            f"install {library.__name__} {tested}, or upgrade mstore"
        )
