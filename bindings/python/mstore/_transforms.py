"""Rearranging and quantising tensors. Results lie in main memory, and are of the framework that was given."""

from typing import Any

from mstore._composite import Composite
from mstore._loader import Loader
from mstore._native import native


def compact(tree: Any) -> Any:
    """A copy whose tensors lie end to end in one storage for each dtype. Tied tensors stay tied.

    Tensors are in C order. Views that only overlap become independent, and a composite's parts are compacted like any
    other tensor. One that is alone in its dtype is not marked as compacted. For a torch module, call
    `module.load_state_dict(compact(module.state_dict(keep_vars=True)), assign=True)`.
    """
    return native.compact(tree).unpack(Loader(None))


def zeros_like(tree: Any) -> Any:
    """Zeros with the tree's storages, offsets, strides and ties, on pages that cost nothing until written.

    The layout is the one that a save would give the tree, so separate storages never overlap. Plain values are kept, a
    Parameter gives a plain tensor, and a sparse composite keeps its indices.
    """
    return native.zeros_like(tree).unpack(Loader(None))


def quantize(tensor: Any) -> Composite:
    """BigDL's per-row int8: a "rowwise_int8" composite with the parts values, max, min and sum.

    A row is one index of the first dimension, and a vector is one row. With m as the row's largest magnitude, `values`
    is floor(x / m * 127 + 0.5), or zeros for a row of zeros. `max`, `min` and `sum`, added in order, are float32, one
    for each row. Other floats are first converted to float32. NaN, infinities, scalars and other dtypes raise
    `ArgumentError`.
    """
    composite: Composite = native.quantize(tensor).unpack(Loader(None))
    return composite


def dequantize(composite: Composite) -> Any:
    """The float32 tensor that a "rowwise_int8" composite stands for: values / 127 * m. See `quantize`."""
    return native.dequantize(composite).unpack(Loader(None))
