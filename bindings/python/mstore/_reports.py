"""What calls report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mstore._native import decoded
from mstore._version import Home, Version, version_from


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    name: str
    #: NumPy's spelling of the real type, even where the tensor loads as raw bits.
    dtype: str
    shape: tuple[int, ...]
    #: In elements.
    strides: tuple[int, ...]
    nbytes: int
    #: Tensors with one storage number lie in one buffer, this one `offset` bytes into it.
    storage: int
    offset: int
    #: The first name of this tensor, if this is a later one.
    tied_to: str | None
    compacted: bool
    framework: str
    parameter: bool
    requires_grad: bool


@dataclass(frozen=True, kw_only=True)
class TensorStats:
    """Of the finite values; of magnitudes, for complex ones."""

    min: float
    max: float
    mean: float
    nans: int
    infinities: int
    histogram: list[int]


@dataclass(frozen=True, kw_only=True)
class Sizes:
    logical_bytes: int
    stored_bytes: int
    saved_by_ties: int
    saved_by_views: int
    saved_by_equal_chunks: int
    saved_by_zeros: int


@dataclass(frozen=True, kw_only=True)
class Damage:
    #: The tensor or attached file; empty when the fault is in the store's own records.
    tensor: str
    #: Every version that it touches, as NAME:vN.
    versions: list[str]
    cause: str


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    ok: bool
    damaged: list[Damage]
    checked_bytes: int

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, kw_only=True)
class NameChanges:
    added: list[str]
    removed: list[str]
    changed: list[str]


@dataclass(frozen=True, kw_only=True)
class ChangeSize:
    name: str
    changed_elements: int
    elements: int
    max_abs: float
    #: The L2 norm of the difference over that of the first tensor.
    relative: float


@dataclass(frozen=True, kw_only=True)
class DiffReport:
    """`added`, `removed` and `changed` are tensors; `values` has the tree's other leaves."""

    added: list[str]
    removed: list[str]
    changed: list[str]
    values: NameChanges
    metadata: NameChanges
    files: NameChanges
    #: The graphs differ, or only one model has one.
    graph_changed: bool
    sizes: list[ChangeSize]
    #: Nothing above was added, removed or changed.
    same: bool
    #: The ids are equal. Models can also differ in order, ties or layout alone.
    identical: bool


@dataclass(frozen=True, kw_only=True)
class NameUsage:
    name: str
    versions: int
    logical_bytes: int
    #: Chunks that no other name uses.
    exclusive_bytes: int
    #: What removing the name would add to the bytes that the next gc frees.
    freeable_bytes: int


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    #: What every version would take as a file of its own, with nothing shared.
    logical_bytes: int
    #: Chunks in the arena, dead ones included.
    stored_bytes: int
    dead_bytes: int
    #: Every file of the store.
    disk_bytes: int
    names: list[NameUsage]
    #: The part of `disk_bytes` that checkouts take.
    checkout_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class RemoteUsageReport(UsageReport):
    """`stored_bytes` and `dead_bytes` count chunks as they are coded, and `disk_bytes` every object."""

    #: The distinct chunks of every version, as a store would hold them.
    raw_bytes: int
    #: What those take in the remote, with the bases that they need.
    coded_bytes: int


_Usage = TypeVar("_Usage", bound=UsageReport)


@dataclass(frozen=True, kw_only=True)
class GcReport:
    freed_bytes: int
    #: Left behind, in segments that are mostly alive.
    dead_bytes: int
    removed_segments: int
    repacked_segments: int
    healed_chunks: int


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    max_error: float
    #: The L2 norm of the error over that of the tensor.
    relative_error: float


@dataclass(frozen=True, kw_only=True)
class QuantizeReport:
    #: A tie is listed once, under its first name.
    quantized: list[QuantizedMatrix]
    #: Of all the model's tensors, counting a tie once.
    bytes_before: int
    bytes_after: int
    max_error: float
    #: Every path written.
    paths: list[str]


class TransferReport(list[Version]):
    """What one call that moves versions did. It is also the list of those, as the destination numbers them."""

    #: The bytes of tensors and files that this call sent, as coded; and the part of those that went with each version.
    moved_bytes: int = 0
    moved_bytes_each: Sequence[int] = ()
    #: What the versions would take as files of their own.
    logical_bytes: int = 0
    #: The tags that this call set or moved in the destination, as NAME:TAG.
    moved_tags: Sequence[str] = ()
    #: Made of a remote, retries included.
    requests: int = 0
    #: What `moved_bytes` would have been with no coding.
    raw_bytes: int = 0
    #: For each version of a push, the ref of the model that it was coded against, or "".
    bases: Sequence[str] = ()

    @property
    def versions(self) -> list[Version]:
        return list(self)


def transfer_report(fields: dict[str, Any], destination: Home) -> TransferReport:
    report = TransferReport(version_from(version, destination) for version in fields.pop("versions"))
    vars(report).update(fields)
    return report


def tensor_info(fields: dict[str, Any]) -> TensorInfo:
    parts: dict[str, Any] = {"shape": tuple(fields["shape"]), "strides": tuple(fields["strides"])}
    return TensorInfo(**fields | parts)


def verify_report(fields: dict[str, Any]) -> VerifyReport:
    parts: dict[str, Any] = {"damaged": [Damage(**damage) for damage in fields["damaged"]]}
    return VerifyReport(**fields | parts)


def diff_report(fields: dict[str, Any]) -> DiffReport:
    parts: dict[str, Any] = {name: NameChanges(**fields[name]) for name in ("values", "metadata", "files")}
    parts |= {"sizes": [ChangeSize(**size) for size in fields["sizes"]]}
    return DiffReport(**fields | parts)


def usage_report(fields: dict[str, Any], kind: type[_Usage]) -> _Usage:
    parts: dict[str, Any] = {"names": [NameUsage(**name) for name in fields["names"]]}
    return kind(**fields | parts)


def quantize_report(fields: dict[str, Any]) -> QuantizeReport:
    matrices = [QuantizedMatrix(**matrix | {"shape": tuple(matrix["shape"])}) for matrix in fields["quantized"]]
    parts: dict[str, Any] = {"quantized": matrices, "paths": decoded(fields["paths"])}
    return QuantizeReport(**fields | parts)
