"""Models as single files and folders."""

from collections.abc import Mapping
from typing import Any

from mstore._errors import ArgumentError
from mstore._graph import Graph, packed
from mstore._loader import Loader, Types
from mstore._model import Model, model_from
from mstore._native import Framework, Mode, PathLike, Strings, decoded, dtype_name, listed, native
from mstore._reports import QuantizeReport, quantize_report


def attached(files: Mapping[str, bytes] | None) -> dict[str, Any] | None:
    if files is None:
        return None
    if not isinstance(files, Mapping):
        raise ArgumentError(f"'files' must be a dict of names to bytes, not a {type(files).__name__}")
    return {name: bytes(data) if isinstance(data, bytearray | memoryview) else data for name, data in files.items()}


def save_file(
    tree: Any,
    path: PathLike,
    metadata: Mapping[str, Any] | None = None,
    *,
    files: Mapping[str, bytes] | None = None,
    graph: Graph | None = None,
    durable: bool = True,
) -> str:
    """Writes a .mstore file, whole or not at all, and returns its id. `durable` makes it survive a power cut.

    The same input always gives the same bytes. The next save to a path removes a killed one's temporary file. A
    replaced file keeps its mode, and its owner and group as far as you may set them. See `Store.save` for the rest.
    """
    options = {"files": attached(files), "graph": packed(graph), "durable": bool(durable)}
    return str(native.save_file(tree, path, metadata, options))


def load_file(
    path: PathLike,
    *,
    framework: Framework = None,
    mode: Mode = "private",
    select: Strings | None = None,
    verify: bool = False,
    device: Any = None,
    subtree: str | None = None,
    dtype: Any = None,
    types: Types = (),
) -> Any:
    """The tree in a file, a shard index or a folder of any supported format. See `Store.load`.

    By default a PyTorch file gives torch tensors, and other foreign files NumPy arrays.
    """
    loader = Loader(framework, device, types)
    options = {"mode": mode, "select": listed(select), "verify": bool(verify), "subtree": subtree}
    options["dtype"] = dtype_name(dtype)
    if loader.uploads:
        return loader.upload(native.load_file_unread(path, options))
    return native.load_file(path, options).unpack(loader)


def open_file(path: PathLike, *, framework: Framework = None, mode: Mode = "private", verify: bool = False) -> Model:
    """Opens a file, a shard index or a folder of any supported format."""
    return model_from(native.open_file(path, {"mode": mode, "verify": bool(verify)}), framework)


def convert(
    source: PathLike,
    destination: PathLike,
    *,
    format: str | None = None,
    select: Strings | None = None,
    exclude: Strings | None = None,
    subtree: str | None = None,
) -> list[str]:
    """Writes a model in another format, and returns every path written. See `Store.import_model`."""
    options = {"format": format, "select": listed(select), "exclude": listed(exclude), "subtree": subtree}
    return decoded(native.convert(source, destination, options))


def convert_quantized(
    source: PathLike,
    destination: PathLike,
    *,
    format: str | None = None,
    select: Strings | None = None,
    exclude: Strings | None = None,
    subtree: str | None = None,
) -> QuantizeReport:
    """As `convert`, with every matrix of 16-bit or wider floats as per-row int8. See `quantize`.

    A matrix is a tensor of two or more dimensions that is not empty, and no part of a composite. Ties, metadata, files
    and the graph are kept. NaN or an infinity stops it before anything is written. The int8 values of the whole model
    are held in memory. safetensors holds the parts as NAME/values and so on, without their kind.
    """
    options = {"format": format, "select": listed(select), "exclude": listed(exclude), "subtree": subtree}
    return quantize_report(native.convert_quantized(source, destination, options))
