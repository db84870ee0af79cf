"""A memory-mapped, zero-copy model store."""

from importlib import import_module as _import_module
from types import ModuleType as _Module

from mstore._cache import Cache
from mstore._checkpointer import Checkpointer
from mstore._composite import Composite
from mstore._errors import (
    ArgumentError,
    ConflictError,
    CorruptError,
    Error,
    FormatError,
    LossWarning,
    NotFoundError,
    RemoteError,
    UnsupportedError,
)
from mstore._files import convert, convert_quantized, load_file, open_file, save_file
from mstore._graph import Graph, GraphNode, GraphSummary
from mstore._model import Model
from mstore._native import native as _library
from mstore._progress import Progress, progress
from mstore._publishing import publish as _publish
from mstore._record import Record
from mstore._remote import Remote
from mstore._reports import (
    ChangeSize,
    Damage,
    DiffReport,
    GcReport,
    NameChanges,
    NameUsage,
    QuantizedMatrix,
    QuantizeReport,
    RemoteUsageReport,
    Sizes,
    TensorInfo,
    TensorStats,
    TransferReport,
    UsageReport,
    VerifyReport,
)
from mstore._store import Store, Writer
from mstore._transforms import compact, dequantize, quantize, zeros_like
from mstore._version import Version
from mstore._watch import Watch

__version__: str = _library.library_version()

_SUBMODULES = (
    "diffusers",
    "distributed",
    "lightning",
    "mxnet",
    "numpy",
    "onnx",
    "ops",
    "sentence_transformers",
    "spark",
    "torch",
    "transformers",
)


def __getattr__(name: str) -> _Module:
    """Imports a submodule at first use, since most of them import a framework."""
    if name not in _SUBMODULES:
        raise AttributeError(f"module 'mstore' has no attribute {name!r}")
    return _import_module(f"mstore.{name}")


__all__ = [
    "ArgumentError",
    "Cache",
    "ChangeSize",
    "Checkpointer",
    "Composite",
    "ConflictError",
    "CorruptError",
    "Damage",
    "DiffReport",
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
    "QuantizeReport",
    "QuantizedMatrix",
    "Record",
    "Remote",
    "RemoteError",
    "RemoteUsageReport",
    "Sizes",
    "Store",
    "TensorInfo",
    "TensorStats",
    "TransferReport",
    "UnsupportedError",
    "UsageReport",
    "VerifyReport",
    "Version",
    "Watch",
    "Writer",
    "compact",
    "convert",
    "convert_quantized",
    "dequantize",
    "load_file",
    "open_file",
    "progress",
    "quantize",
    "save_file",
    "zeros_like",
]

_publish(globals())
