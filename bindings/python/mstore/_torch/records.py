"""The records that load as torch's own values. This imports torch only to make one."""

import re
from typing import Any

from mstore._record import Record

_META_TENSOR = "torch._utils._rebuild_meta_tensor_no_storage"
_PARAMETER = "torch.nn.parameter.Parameter"
_CLASS = re.compile(r"torch\.(Size|device|nn\.parameter\.Parameter|(cuda\.)?(sparse\.)?\w*Tensor)")


def _classes() -> dict[str, type]:
    """Those that are kept as values."""
    import torch

    kinds = (*torch._tensor_classes, torch.Tensor, torch.nn.Parameter, torch.Size, torch.device)
    return {f"{kind.__module__}.{kind.__name__}": kind for kind in kinds}


def record_of(value: Any) -> Record | None:
    import torch

    if isinstance(value, torch.device):
        return Record("torch.device", (value.type,) if value.index is None else (value.type, value.index), form="call")
    return (
        next((Record(name, form="name") for name, kind in _classes().items() if kind is value), None)
        if isinstance(value, type)
        else None
    )


def is_listed(record: Record) -> bool:
    if record.form == "name":
        return _CLASS.fullmatch(record.type) is not None
    return record.state is None and record.type in ("torch.Size", "torch.device", _META_TENSOR, _PARAMETER)


def restore(record: Record) -> Any:
    import torch

    if record.form == "name":
        return _classes()[record.type]
    if record.type == "torch.Size" and not record.args:
        return torch.Size(record.contents or ())
    if record.type == "torch.device" and isinstance(record.args[0], str):
        return torch.device(*record.args)
    if record.type == _PARAMETER and isinstance(record.args[0], torch.Tensor):
        return torch.nn.Parameter(*record.args)
    if record.type != _META_TENSOR:
        return record
    dtype, shape, strides, requires_grad = record.args
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta", requires_grad=requires_grad)
