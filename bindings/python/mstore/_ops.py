"""Python's factories in the registry of custom operators."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from mstore._errors import ArgumentError
from mstore._native import native


class Operator(Protocol):
    """What one Custom node takes and gives, as in MXNet's property classes."""

    def list_arguments(self) -> Sequence[str]: ...
    def list_outputs(self) -> Sequence[str]: ...
    def list_auxiliary_states(self) -> Sequence[str]: ...


def register(name: str, factory: Callable[[dict[str, str]], Operator], replace: bool = False) -> None:
    """`factory` gets a node's attributes, without op_type. A name that is taken needs `replace`."""
    if not callable(factory):
        raise ArgumentError(f"the factory of {name!r} must be callable, not {type(factory).__name__}")

    def create(attributes: dict[str, str]) -> Operator:
        instance = factory(attributes)
        for method in ("list_arguments", "list_outputs", "list_auxiliary_states"):
            if not callable(getattr(instance, method, None)):
                raise ArgumentError(f"the factory of {name!r} gave a {type(instance).__name__}, with no {method}()")
        # The instance keeps its factory alive, as it does in C++. One with __slots__ may not be able to.
        if type(instance) is not factory:
            with contextlib.suppress(TypeError):
                weakref.finalize(instance, id, factory).atexit = False
        return instance

    native.register_operator(name, create, bool(replace))


def unregister(name: str) -> None:
    """Instances that exist are unaffected."""
    native.unregister_operator(name)


def names() -> list[str]:
    """Sorted."""
    return list(native.operator_names())
