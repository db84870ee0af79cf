"""What calls report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from mstore._native import decoded
from mstore._version import Home, Version, version_from


@dataclass(frozen=True, kw_only=True)
class TensorInfo:
    """A tensor's description.

    - `dtype`: NumPy's spelling of the real type, even where the tensor loads as raw bits.
    - `strides`: in elements.
    - `storage`: tensors with one storage number lie in one buffer, this one `offset` bytes into it.
    - `tied_to`: the first name of this tensor, if this is a later one.
    """

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    storage: int
    offset: int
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
    """What a model's tensors and files would take apart, what they take, and what makes the difference."""

    logical_bytes: int
    stored_bytes: int
    saved_by_ties: int
    saved_by_views: int
    saved_by_equal_chunks: int
    saved_by_zeros: int


@dataclass(frozen=True, kw_only=True)
class Damage:
    """One thing that `verify` found.

    - `tensor`: the tensor or attached file; empty when the fault is in the store's own records.
    - `versions`: every version that it touches, as NAME:vN.
    """

    tensor: str
    versions: list[str]
    cause: str


@dataclass(frozen=True, kw_only=True)
class VerifyReport:
    """What `verify` found. It is true if nothing is damaged."""

    ok: bool
    damaged: list[Damage]
    checked_bytes: int

    def __bool__(self) -> bool:
        return self.ok


@dataclass(frozen=True, kw_only=True)
class NameChanges:
    """The names that differ between two models."""

    added: list[str]
    removed: list[str]
    changed: list[str]


@dataclass(frozen=True, kw_only=True)
class ChangeSize:
    """How far one tensor has moved.

    - `relative`: the L2 norm of the difference over that of the first tensor.
    """

    name: str
    changed_elements: int
    elements: int
    max_abs: float
    relative: float


@dataclass(frozen=True, kw_only=True)
class DiffReport:
    """`added`, `removed` and `changed` are tensors; `values` has the tree's other leaves.

    - `graph_changed`: the graphs differ, or only one model has one.
    - `same`: nothing above was added, removed or changed.
    - `identical`: the ids are equal. Models can also differ in order, ties or layout alone.
    """

    added: list[str]
    removed: list[str]
    changed: list[str]
    values: NameChanges
    metadata: NameChanges
    files: NameChanges
    graph_changed: bool
    sizes: list[ChangeSize]
    same: bool
    identical: bool


@dataclass(frozen=True, kw_only=True)
class NameUsage:
    """What one name's versions take.

    - `exclusive_bytes`: chunks that no other name uses.
    - `freeable_bytes`: what removing the name would add to the bytes that the next gc frees.
    """

    name: str
    versions: int
    logical_bytes: int
    exclusive_bytes: int
    freeable_bytes: int


@dataclass(frozen=True, kw_only=True)
class UsageReport:
    """What a store takes.

    - `logical_bytes`: what every version would take as a file of its own, with nothing shared.
    - `stored_bytes`: chunks in the arena, dead ones included.
    - `disk_bytes`: every file of the store.
    - `checkout_bytes`: the part of `disk_bytes` that checkouts take.
    """

    logical_bytes: int
    stored_bytes: int
    dead_bytes: int
    disk_bytes: int
    names: list[NameUsage]
    checkout_bytes: int = 0


@dataclass(frozen=True, kw_only=True)
class RemoteUsageReport(UsageReport):
    """`stored_bytes` and `dead_bytes` count chunks as they are coded, and `disk_bytes` every object.

    - `raw_bytes`: the distinct chunks of every version, as a store would hold them.
    - `coded_bytes`: what those take in the remote, with the bases that they need.
    """

    raw_bytes: int
    coded_bytes: int


_Usage = TypeVar("_Usage", bound=UsageReport)


@dataclass(frozen=True, kw_only=True)
class GcReport:
    """What `gc` did, or would do.

    - `dead_bytes`: left behind, in segments that are mostly alive.
    """

    freed_bytes: int
    dead_bytes: int
    removed_segments: int
    repacked_segments: int
    healed_chunks: int


@dataclass(frozen=True, kw_only=True)
class QuantizedMatrix:
    """What quantising did to one matrix.

    - `relative_error`: the L2 norm of the error over that of the tensor.
    """

    name: str
    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    max_error: float
    relative_error: float


@dataclass(frozen=True, kw_only=True)
class QuantizeReport:
    """What `convert_quantized` did.

    - `quantized`: a tie is listed once, under its first name.
    - `bytes_before`: of all the model's tensors, counting a tie once.
    - `paths`: every path written.
    """

    quantized: list[QuantizedMatrix]
    bytes_before: int
    bytes_after: int
    max_error: float
    paths: list[str]


class TransferReport(list[Version]):
    """What one call that moves versions did. It is also the list of those, as the destination numbers them.

    - `moved_bytes`: the bytes of tensors and files that this call sent, as coded; and the part of those that went with
      each version.
    - `logical_bytes`: what the versions would take as files of their own.
    - `moved_tags`: the tags that this call set or moved in the destination, as NAME:TAG.
    - `requests`: made of a remote, retries included.
    - `raw_bytes`: what `moved_bytes` would have been with no coding.
    - `bases`: for each version of a push, the ref of the model that it was coded against, or "".
    """

    moved_bytes: int = 0
    moved_bytes_each: Sequence[int] = ()
    logical_bytes: int = 0
    moved_tags: Sequence[str] = ()
    requests: int = 0
    raw_bytes: int = 0
    bases: Sequence[str] = ()

    @property
    def versions(self) -> list[Version]:
        """As a plain list."""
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
