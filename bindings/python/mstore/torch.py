"""PyTorch: safetensors' functions over every format that mstore reads, and modules on mapped weights."""

from mstore._publishing import publish as _publish
from mstore._torch.attach import AttachReport, MismatchError, attach, state
from mstore._torch.files import load, load_file, load_model, safe_open, save, save_file, save_model

__all__ = [
    "AttachReport",
    "MismatchError",
    "attach",
    "load",
    "load_file",
    "load_model",
    "safe_open",
    "save",
    "save_file",
    "save_model",
    "state",
]

_publish(globals())
