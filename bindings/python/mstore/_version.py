"""One commit of a model."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, Protocol, TypeAlias

from mstore._errors import ArgumentError, Error
from mstore._native import native


class _Holder(Protocol):
    _handle: Any


#: Where a version or a model came from: a Remote, a Cache, or a store's path, as release 1's pickles have it.
Home: TypeAlias = str | _Holder


@dataclass(frozen=True, init=False)
class Version:
    """One commit of a model under a name, as it stood when it was looked up. It serves wherever a ref does.

    - `ref`: always NAME:vN.
    - `bytes_added`: bytes of tensors and files that the store did not hold before this commit.
    """

    ref: str
    name: str = field(repr=False)
    number: int = field(repr=False)
    id: str
    tags: tuple[str, ...] = field(compare=False)
    created: datetime = field(repr=False)
    bytes_added: int = field(compare=False)

    def __init__(self) -> None:
        raise TypeError("a Version comes from a Store; see Store.resolve")

    def __str__(self) -> str:
        return self.ref

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Read from its store, remote or cache when first asked for."""
        home = vars(self)["_store"]
        handle = native.StoreHandle(home) if isinstance(home, str) else home._handle
        metadata: dict[str, Any] = handle.metadata(identity(self))
        return metadata


Ref: TypeAlias = str | Version


def identity(version: Version) -> dict[str, Any]:
    return {"name": version.name, "number": version.number, "id": version.id}


def ref_text(ref: Ref) -> str:
    return f"{ref.ref}@{ref.id}" if isinstance(ref, Version) else ref


def ref_texts(refs: Ref | Iterable[Ref]) -> list[str]:
    if isinstance(refs, str | Version):
        return [ref_text(refs)]
    if isinstance(refs, bytes) or not isinstance(refs, Iterable):
        raise ArgumentError(f"'refs' must be a ref or a list of them, not {type(refs).__name__}")
    return [ref_text(ref) for ref in refs]


def version_from(fields: dict[str, Any], home: Home, *, with_metadata: bool = False) -> Version:
    """`with_metadata` reads it now, for a version that may outlive its manifest."""
    created = datetime.fromtimestamp(fields["created"], timezone.utc)
    version = Version.__new__(Version)
    vars(version).update(fields, tags=tuple(fields["tags"]), created=created, _store=home)
    if with_metadata:
        with suppress(Error, OSError):
            _ = version.metadata
    return version
