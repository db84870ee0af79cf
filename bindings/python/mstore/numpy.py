"""NumPy: safetensors' functions over every format that mstore reads. It does not import torch."""

from mstore._numpy import load, load_file, safe_open, save, save_file
from mstore._publishing import publish as _publish

__all__ = ["load", "load_file", "safe_open", "save", "save_file"]

_publish(globals())
