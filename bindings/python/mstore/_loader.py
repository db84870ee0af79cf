"""What a load makes of tensors."""

from typing import Any

from mstore._errors import ArgumentError
from mstore._native import Framework

_IS_TORCH = {None: None, "numpy": False, "np": False, "torch": True, "pt": True}


class Loader:
    """The native module reads `torch`, `device` and `cache`, and calls `place`."""

    def __init__(self, framework: Framework, device: Any = None) -> None:
        if framework not in _IS_TORCH:
            raise ArgumentError(f"there is no framework {framework!r}; choose 'numpy' or 'torch'")
        self.torch = _IS_TORCH[framework]
        self.device = None if device is None or str(device).partition(":")[0] == "cpu" else device
        if self.device is not None and self.torch is False:
            raise ArgumentError(f"NumPy has no device {device!r}; use framework='torch'")
        if self.device is not None:
            self.torch = True
        #: Shared storages and tied tensors, so that each is made once.
        self.cache: dict[Any, Any] = {}

    def place(self, tensor: Any, storage: Any, offset: int) -> Any:
        """Moves a torch tensor to the device, and onto the one torch storage for the array `storage`."""
        import torch

        if storage is None:
            return tensor.to(self.device)
        key = ("torch", id(storage))
        if key not in self.cache:
            self.cache.setdefault(key, torch.from_numpy(storage).to(self.device).untyped_storage())
        shared = self.cache[key]
        view = torch.empty(0, dtype=tensor.dtype, device=shared.device)
        return view.set_(shared, offset // tensor.element_size(), tensor.shape, tensor.stride())
