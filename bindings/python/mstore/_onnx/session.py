"""Pointing ONNX Runtime at stored weights."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from google.protobuf.message import DecodeError

from mstore._errors import FormatError, NotFoundError, UnsupportedError
from mstore._model import Model
from mstore._store import Readable, require_readable
from mstore._version import Ref

_GRAPH_FILE = "model.onnx"
#: Shape inference reads small constants, and only from the graph itself.
_LARGEST_INLINE = 1024
_PROTOBUF_LIMIT = 2**31 - 1
#: Types whose elements share bytes. They are stored as those bytes.
_PACKED = ("int2", "uint2", "int4", "uint4", "float4_", "float6_")
#: The types that NumPy lacks, by number. Before 1.19 onnx calls them float32 or int8, or does not know them.
_BEYOND_NUMPY = {
    16: "bfloat16",
    17: "float8_e4m3fn",
    18: "float8_e4m3fnuz",
    19: "float8_e5m2",
    20: "float8_e5m2fnuz",
    21: "uint4",
    22: "int4",
    23: "float4_e2m1fn",
    24: "float8_e8m0fnu",
}


def session(
    store: Readable, ref: Ref, prepack: bool = False, *, providers: Sequence[Any] | None = None, options: Any = None
) -> Any:
    """An `onnxruntime.InferenceSession` for an imported ONNX model. It outlives `remove` and `gc`.

    `store` may be a Cache, or a Remote, whose weights are fetched into memory. `options` is a `SessionOptions` for this
    session alone.

    `prepack` lets the runtime copy weights into the layout that its kernels prefer, which is usually faster, and
    private to the process. With the same setting, outputs equal those from the original file; between the two, the last
    bits can differ.

    Some weights are copied anyway: those that the runtime's optimisations rewrite, those that go to a GPU (untested),
    and up to 2 GiB of 4-bit, subgraph or attribute tensors that the store holds in several pieces.
    """
    options = onnxruntime.SessionOptions() if options is None else options
    options.add_session_config_entry("session.disable_prepacking", "0" if prepack else "1")
    with require_readable(store).open(ref, framework="numpy", mode="readonly") as model:
        weights = _Weights(model, use_files=True)
        try:
            return weights.start(options, providers)
        except Exception:
            # gc may have moved the bytes since they were located. The open model still has them.
            if all(map(os.path.exists, weights.paths)):
                raise
        return _Weights(model, use_files=False, lent=weights.lent).start(options, providers)


class _Weights:
    """The model's graph, with each weight pointing to a segment, lent from our mapping, or else written into it."""

    def __init__(self, model: Model, *, use_files: bool, lent: dict[str, Any] | None = None) -> None:
        self.model, self.use_files = model, use_files
        self.paths: set[str] = set()
        #: By initializer name. A name can be given to one `SessionOptions` only once.
        self.lent = dict(lent or {})
        self.known = set(self.lent)
        self.inlined = 0
        file = _graph_file(model)
        self.prefix = file.removesuffix(_GRAPH_FILE)
        try:
            self.proto = onnx.load_model_from_string(model.files[file])
        except DecodeError as error:
            raise FormatError(f"{file!r} of {model._name!r} is not an ONNX model; import it again") from error
        model._handle.will_read_all()
        # The runtime drops an initializer that no node uses, and then refuses to be lent it.
        used = {name for node in _all_in(self.proto.graph, onnx.NodeProto) for name in node.input}
        used.update(output.name for output in self.proto.graph.output)
        for tensor in self.proto.graph.initializer:
            self._place(tensor, can_lend=tensor.name in used)
        outer = {id(tensor): tensor for tensor in self.proto.graph.initializer}
        for tensor in _all_in(self.proto, onnx.TensorProto):
            if id(tensor) not in outer:
                self._place(tensor, can_lend=False)

    def _place(self, tensor: Any, *, can_lend: bool) -> None:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return
        name = self.prefix + {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
        info = self.model.info(name)
        dtype = _dtype_name(tensor)
        packed = dtype.startswith(_PACKED)
        if not packed and (info.dtype, info.shape) != (dtype, tuple(tensor.dims)):
            raise FormatError(
                f"{name!r} of {self.model._name!r} is {info.dtype} {list(info.shape)}, but its graph needs "
                f"{dtype} {list(tensor.dims)}; derive a version in which they agree"
            )
        place = self.model.locate(name) if self.use_files else None
        if info.nbytes > _LARGEST_INLINE and place is not None:
            self.paths.add(place[0])
            _refer(tensor, location=os.path.basename(place[0]), offset=place[1], length=place[2])
            return
        array = np.require(self.model[name], requirements="C")
        if info.nbytes > _LARGEST_INLINE and can_lend and not packed and array.dtype.kind != "c":
            _refer(tensor, location="lent")
            if tensor.name not in self.lent:
                raw = array.view(f"u{array.itemsize}")
                self.lent[tensor.name] = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(raw, tensor.data_type)
            return
        self.inlined += info.nbytes
        if self.inlined > _PROTOBUF_LIMIT:
            raise UnsupportedError(
                f"{self.model._name!r} has over 2 GiB of packed or nested weights that lie in pieces, such as "
                f"{name!r}; export it, and open that file with ONNX Runtime"
            )
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
        tensor.raw_data = array.tobytes()

    def start(self, options: Any, providers: Sequence[Any] | None) -> Any:
        if self.paths:
            folder = os.path.realpath(os.path.dirname(min(self.paths)))
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        if names := [name for name in self.lent if name not in self.known]:
            # The first call stands in for the file, and the second makes the runtime drop its copy for our memory.
            options.add_external_initializers(names, [self.lent[name] for name in names])
            for name in names:
                options.add_initializer(name, self.lent[name])
        made = onnxruntime.InferenceSession(self.proto.SerializeToString(), options, providers=providers)
        made._mstore_weights = self.lent
        return made


def _graph_file(model: Model) -> str:
    found = [name for name in model.files if name.rpartition("/")[2] == _GRAPH_FILE]
    if _GRAPH_FILE in found:
        return _GRAPH_FILE
    if not found:
        raise NotFoundError(f"{model._name!r} has no ONNX graph; import an .onnx file")
    if len(found) > 1:
        raise UnsupportedError(f"{model._name!r} has several ONNX graphs, {found}; import each under its own name")
    return found[0]


def _all_in(message: Any, kind: type) -> Iterator[Any]:
    """Every message of a kind: in subgraphs, attributes, sparse tensors and functions too."""
    if isinstance(message, kind):
        yield message
    if isinstance(message, onnx.TensorProto):
        return
    for field, value in message.ListFields():
        if field.message_type is not None and field.message_type.name != "ValueInfoProto":
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _all_in(child, kind)


def _dtype_name(tensor: Any) -> str:
    if tensor.data_type in _BEYOND_NUMPY:
        return _BEYOND_NUMPY[tensor.data_type]
    try:
        return str(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).name)
    except KeyError:
        raise UnsupportedError(f"onnx {onnx.__version__} lacks the type of {tensor.name!r}; upgrade it") from None


def _refer(tensor: Any, **entries: object) -> None:
    tensor.ClearField("external_data")
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
