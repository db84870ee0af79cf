"""A memory-mapped, zero-copy model store."""

import importlib
from types import ModuleType

from mstore._composite import Composite
from mstore._errors import (
    ArgumentError,
    ConflictError,
    CorruptError,
    Error,
    FormatError,
    LossWarning,
    NotFoundError,
    UnsupportedError,
)
from mstore._files import convert, load_file, open_file, save_file
from mstore._graph import Graph, GraphNode, GraphSummary
from mstore._model import Model
from mstore._native import native as _library
from mstore._progress import Progress, progress
from mstore._reports import (
    ChangeSize,
    Damage,
    Diff,
    GcReport,
    NameChanges,
    NameUsage,
    Sizes,
    TensorInfo,
    TensorStats,
    Usage,
    VerifyReport,
)
from mstore._store import Store, Writer
from mstore._transforms import *  # noqa: F403
from mstore._version import Version

__version__: str = _library.library_version()

_SUBMODULES = ("mxnet", "onnx", "ops", "spark", "torch", "transformers")


def __getattr__(name: str) -> ModuleType:
    """Imports a submodule at first use, since most of them import a framework."""
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'mstore' has no attribute {name!r}")
    return importlib.import_module(f"mstore.{name}")


__all__ = [
    "ArgumentError",
    "ChangeSize",
    "Composite",
    "ConflictError",
    "CorruptError",
    "Damage",
    "Diff",
    "Error",
    "FormatError",
    "GcReport",
    "Graph",
    "GraphNode",
    "GraphSummary",
    "LossWarning",
    "Model",
    "NameChanges",
    "NameUsage",
    "NotFoundError",
    "Progress",
    "Sizes",
    "Store",
    "TensorInfo",
    "TensorStats",
    "UnsupportedError",
    "Usage",
    "VerifyReport",
    "Version",
    "Writer",
    "convert",
    "load_file",
    "open_file",
    "progress",
    "save_file",
]
