"""Rearranging and quantising tensors. Results lie in main memory, and are of the framework that was given."""

from typing import Any

from mstore._composite import Composite
from mstore._loader import Loader
from mstore._native import native


def compact(tree: Any) -> Any:
    """A copy whose tensors lie end to end in one storage for each dtype. Tied tensors stay tied."""
    return native.compact(tree).unpack(Loader(None))


def zeros_like(tree: Any) -> Any:
    """Zeros with the tree's storages, offsets, strides and ties, on pages that cost nothing until written."""
    return native.zeros_like(tree).unpack(Loader(None))


def quantize(tensor: Any) -> Composite:
    """BigDL's per-row int8: a "rowwise_int8" composite with the parts values, max, min and sum."""
    composite: Composite = native.quantize(tensor).unpack(Loader(None))
    return composite


def dequantize(composite: Composite) -> Any:
    """The float32 tensor that a "rowwise_int8" composite stands for."""
    return native.dequantize(composite).unpack(Loader(None))
