"""Exporting MXNet's files, and moving parameters in and out of Gluon blocks."""

import importlib
import operator
import os
from typing import Any, Literal, NamedTuple

import numpy as np

from mstore._composite import Composite
from mstore._errors import ArgumentError
from mstore._files import open_file, save_file
from mstore._loader import Loader
from mstore._model import Model
from mstore._native import PathLike, native

_MXNET_BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


class ExportedPaths(NamedTuple):
    """What `export` wrote.

    - `symbol_path`: None if the model has no graph.
    """

    symbol_path: str | None
    params_path: str


def export(
    model: Model,
    prefix: PathLike,
    epoch: int = 0,
    *,
    symbol_path: "PathLike | None" = None,
    params_path: "PathLike | None" = None,
    remove_amp_cast: bool = True,
    deduplicate: bool = False,
) -> ExportedPaths:
    """Writes PREFIX-symbol.json and PREFIX-EPOCH.params, or the paths given, each whole or not at all.

    Both are synced before either is renamed into place, the symbol first. No folder is made. The epoch has at least
    four digits. With a graph, each name gets "arg:" or "aux:"; without one, names are unchanged.

    `deduplicate` writes a tied tensor once, in its first name's place and under its last name, as Gluon does. Tied
    names that are separate variables of the graph are all written, because MXNet could not run it otherwise.

    Records are V2, or V3 if there is a scalar, is_np_shape in the graph, or the metadata "mxnet.np_shape". MXNet loads
    V3 only in NumPy mode. The zip form is never written. A dtype that MXNet lacks is an error, and so is a sparse array
    among V3 records. Metadata, attached files and other values are left out with a warning. So is None, on which
    MXNet's loader fails, except where it holds a place in an unnamed list.

    `convert` and `export_model` take a prefix too, with the format "mxnet", or the .params file's own name.
    """
    if not isinstance(model, Model):
        raise ArgumentError(f"export takes a model from Store.open or open_file, not {type(model).__name__}")
    options = {
        "epoch": operator.index(epoch),
        "symbol_path": None if symbol_path is None else os.fsencode(symbol_path),
        "params_path": None if params_path is None else os.fsencode(params_path),
        "remove_amp_cast": bool(remove_amp_cast),
        "deduplicate": bool(deduplicate),
    }
    symbol, params = native.mxnet_export(model._handle, prefix, options)
    return ExportedPaths(None if symbol is None else os.fsdecode(symbol), os.fsdecode(params))


def parameters(block: Any) -> dict[str, Any]:
    """A copy of a block's parameters by dotted path, for `Store.save`. The paths of a shared one are tied."""
    by_path = block._collect_params_with_prefix()
    copies = {id(parameter): _from_mxnet(parameter._reduce()) for parameter, _ in _grouped(by_path)}
    return {path: copies[id(parameter)] for path, parameter in by_path.items()}


def save_parameters(block: Any, path: PathLike) -> str:
    """Writes a .mstore file that holds each parameter once, under all of its names, and returns its id."""
    return save_file(parameters(block), path)


def load_parameters(
    block: Any,
    path: "PathLike | Model",
    ctx: Any = None,
    allow_missing: bool = False,
    ignore_extra: bool = False,
    cast_dtype: bool = False,
    dtype_source: Literal["current", "saved"] = "current",
) -> None:
    """Fills a tied or an untied block from a file of any format, or from an open model.

    The options are Gluon's. Names, shapes and dtypes are all checked before any parameter changes.

    It matches dotted paths or flat parameter names, whichever fit more of the file, and one name of a shared parameter
    is enough. If the file has different values for one, the last wins, with a warning. A file that Gluon deduplicated
    has lost its aliases, so it fills an untied block only in part, with `allow_missing`.
    """
    if dtype_source not in ("current", "saved"):
        raise ArgumentError(f"there is no dtype_source {dtype_source!r}; choose 'current' or 'saved'")
    model = path if isinstance(path, Model) else open_file(path, mode="readonly")
    groups = _grouped(block._collect_params_with_prefix())
    prefix = getattr(block, "prefix", "")
    wanted = [(paths, [parameter.name, parameter.name.removeprefix(prefix)]) for parameter, paths in groups]
    options = {"allow_missing": bool(allow_missing), "ignore_extra": bool(ignore_extra)}
    values = native.mxnet_match(model._handle, wanted, options).unpack(Loader("numpy"))
    found = [(*group, value) for group, value in zip(groups, values, strict=True) if value is not None]
    for parameter, paths, value in found:
        _check_fit(paths[0], parameter, value, cast_dtype)
    for parameter, _, value in found:
        parameter._load_init(_to_mxnet(value), ctx, cast_dtype=cast_dtype, dtype_source=dtype_source)


def _grouped(by_path: dict[str, Any]) -> list[tuple[Any, list[str]]]:
    """Each parameter object with its paths. Sharing is identity, never equal content."""
    groups: dict[int, tuple[Any, list[str]]] = {}
    for path, parameter in by_path.items():
        groups.setdefault(id(parameter), (parameter, []))[1].append(path)
    return list(groups.values())


def _check_fit(path: str, parameter: Any, value: Any, cast_dtype: bool) -> None:
    sparse = isinstance(value, Composite)
    shape = tuple(value.attrs["shape"]) if sparse else value.shape
    known = parameter.shape
    if known and (len(known) != len(shape) or any(0 < a != b for a, b in zip(known, shape, strict=True))):
        raise ArgumentError(f"the parameter {path!r} has the shape {known}, and the model's tensor has {shape}")
    saved = (value.parts["data"] if sparse else value).dtype.name
    current = "bfloat16" if parameter.dtype == _MXNET_BFLOAT16 else np.dtype(parameter.dtype or saved).name
    if saved != current and not cast_dtype:
        raise ArgumentError(f"the parameter {path!r} is {current}, and the model's tensor is {saved}; use cast_dtype")


def _from_mxnet(array: Any) -> Any:
    kind = getattr(array, "stype", "default")
    if kind != "default":
        names = ("data", "indices", "indptr") if kind == "csr" else ("data", "indices")
        parts = {name: _from_mxnet(getattr(array, name)) for name in names}
        return Composite(f"mxnet.{kind}", parts, {"shape": list(array.shape)})
    values = array.asnumpy()
    if values.dtype != _MXNET_BFLOAT16:
        return values
    import ml_dtypes

    return values.view(np.uint16).view(ml_dtypes.bfloat16)


def _to_mxnet(value: Any) -> Any:
    mx = importlib.import_module("mxnet")
    if isinstance(value, Composite):
        parts, shape = value.parts, tuple(value.attrs["shape"])
        dtype = parts["data"].dtype
        if parts["data"].size == 0:
            return mx.nd.sparse.zeros(value.kind.removeprefix("mxnet."), shape, dtype=dtype)
        if value.kind == "mxnet.csr":
            return mx.nd.sparse.csr_matrix((parts["data"], parts["indices"], parts["indptr"]), shape, dtype=dtype)
        return mx.nd.sparse.row_sparse_array((parts["data"], parts["indices"]), shape, dtype=dtype)
    if value.dtype.name == "bfloat16":
        value = value.view(np.uint16).view(_MXNET_BFLOAT16)
    numpy_mode = hasattr(mx.util, "is_np_array") and mx.util.is_np_array()
    return (mx.np if numpy_mode else mx.nd).array(value, dtype=value.dtype)
