"""JAX arrays over loaded memory."""

import warnings
from typing import Any

import jax
import numpy as np

from mstore._errors import ArgumentError, LossWarning, UnsupportedError

_ADVICE = "call jax.config.update('jax_enable_x64', True) first"


def device_named(device: Any) -> Any:
    """For "cpu", "gpu:1" and so on. None is JAX's default device, and a device or a sharding stands for itself."""
    if not isinstance(device, str):
        if device is None or isinstance(device, jax.Device | jax.sharding.Sharding):
            return device
        raise ArgumentError(f"with JAX, 'device' is a jax.Device, a sharding or a name such as 'cpu', not {device!r}")
    platform, _, index = device.partition(":")
    try:
        return jax.local_devices(backend=platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        raise ArgumentError(f"JAX has no device {device!r}; it has {jax.local_devices()}") from error


def to_jax(array: np.ndarray[Any, Any], device: Any) -> Any:
    """On the CPU, JAX takes over an array that is contiguous and aligned to 64 bytes, and copies any other."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if narrow != array.dtype:
        array = _narrowed(array, narrow)
    # Within a traced function the weights are constants.
    with jax.ensure_compile_time_eval():
        return jax.device_put(array, device, may_alias=True)


def _narrowed(array: np.ndarray[Any, Any], dtype: Any) -> np.ndarray[Any, Any]:
    """JAX would wrap and round in silence."""
    with np.errstate(over="ignore"):
        narrow = array.astype(dtype)
    if np.array_equal(narrow, array, equal_nan=True):
        return narrow
    what = f"the {array.dtype} values of a tensor of shape {list(array.shape)}"
    if array.dtype.kind in "iu":
        raise UnsupportedError(f"{what} do not fit JAX's {dtype}; {_ADVICE}")
    warnings.warn(f"{what} are rounded to JAX's {dtype}; to keep them, {_ADVICE}", LossWarning, stacklevel=2)
    return narrow


def from_jax(array: Any) -> np.ndarray[Any, Any]:
    """See `mstore._leaves.lower`."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError("it is a random key; save jax.random.key_data() of it")
    if isinstance(array, jax.core.Tracer) or array.is_deleted():
        raise TypeError("it is being traced, or has been deleted or donated, and has no values")
    if not (array.is_fully_addressable or array.is_fully_replicated):
        raise TypeError("other processes hold parts of it; gather it first")
    return np.asarray(array)
