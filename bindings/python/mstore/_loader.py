"""What a load makes of tensors."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

from mstore._errors import ArgumentError
from mstore._native import Framework

_IS_TORCH = {None: None, "numpy": False, "np": False, "torch": True, "pt": True, "jax": False}
#: How much of a remote's model is fetched at a time, on its way to a device. Two such windows are held.
WINDOW_BYTES = 256 << 20
#: Classes, or classes by the names that they were saved under.
Types: TypeAlias = type | Iterable[type] | Mapping[str, type]


def type_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _by_name(types: Types) -> dict[str, type]:
    given = types.values() if isinstance(types, Mapping) else types
    classes = [given] if isinstance(given, type | str) or not isinstance(given, Iterable) else list(given)
    for kind in classes:
        if not isinstance(kind, type):
            raise ArgumentError(f"'types' takes classes, not {kind!r}; mstore imports nothing by name")
    return dict(types) if isinstance(types, Mapping) else {type_name(kind): kind for kind in classes}


class Loader:
    """The native module reads `torch`, `device`, `types` and `cache`, and calls `place`, `on_device` and `to_jax`."""

    def __init__(self, framework: Framework, device: Any = None, types: Types = ()) -> None:
        if framework not in _IS_TORCH:
            raise ArgumentError(f"there is no framework {framework!r}; choose 'numpy', 'torch' or 'jax'")
        self.torch = _IS_TORCH[framework]
        self.to_jax: Any = None
        if framework == "jax":
            from mstore._jax.arrays import device_named, to_jax

            self.to_jax, device = partial(to_jax, device=device_named(device)), None
        self.device = None if device is None or str(device).partition(":")[0] == "cpu" else device
        if self.device is not None and self.torch is False:
            raise ArgumentError(f"NumPy has no device {device!r}; use framework='torch'")
        #: Whether tensors go to the device by `upload`. Otherwise `place` moves them, if there is one.
        self.uploads = False
        self.on_device: Any = None
        if self.device is not None:
            from mstore._torch.upload import is_reachable

            self.torch, self.uploads = True, is_reachable(device)
        self.types = _by_name(types) if types != () else {}
        #: Shared storages and tied tensors, so that each is made once.
        self.cache: dict[Any, Any] = {}

    def upload(self, tree: Any) -> Any:
        """Unpacks a native tree that need not have been read. A loader does this once."""
        from mstore._torch.upload import unpack_on_device

        return unpack_on_device(tree, self)

    def place(self, tensor: Any, storage: Any, offset: int) -> Any:
        """Moves a torch tensor to the device, and onto the one torch storage for the array `storage`."""
        import torch

        if storage is None:
            return tensor.to(self.device)
        key = ("torch", id(storage))
        if self.device is None and tensor.nbytes == storage.nbytes and tensor.is_contiguous():
            # As a tied tensor is. The calls below each let go of the GIL, which a busy thread then keeps for 5 ms.
            own = tensor.untyped_storage()
            if self.cache.setdefault(key, own) is own:
                return tensor
        if key not in self.cache:
            self.cache.setdefault(key, torch.from_numpy(storage).to(self.device).untyped_storage())
        shared = self.cache[key]
        view = torch.empty(0, dtype=tensor.dtype, device=shared.device)
        return view.set_(shared, offset // tensor.element_size(), tensor.shape, tensor.stride())
