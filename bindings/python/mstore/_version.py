"""One commit of a model."""

from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, TypeAlias

from mstore._errors import Error
from mstore._native import native


@dataclass(frozen=True, init=False)
class Version:
    """One commit of a model under a name, as it stood when it was looked up. It serves wherever a ref does."""

    #: Always NAME:vN.
    ref: str
    name: str = field(repr=False)
    number: int = field(repr=False)
    id: str
    tags: tuple[str, ...] = field(compare=False)
    created: datetime = field(repr=False)
    #: Bytes of tensors and files that the store did not hold before this commit.
    bytes_added: int = field(compare=False)

    def __init__(self) -> None:
        raise TypeError("a Version comes from a Store; see Store.resolve")

    def __str__(self) -> str:
        return self.ref

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """Read from the store when first asked for."""
        metadata: dict[str, Any] = native.StoreHandle(vars(self)["_store"]).metadata(identity(self))
        return metadata


Ref: TypeAlias = str | Version


def identity(version: Version) -> dict[str, Any]:
    return {"name": version.name, "number": version.number, "id": version.id}


def ref_text(ref: Ref) -> str:
    return f"{ref.ref}@{ref.id}" if isinstance(ref, Version) else ref


def version_from(fields: dict[str, Any], store: str, *, with_metadata: bool = False) -> Version:
    """`with_metadata` reads it now, for a version that may outlive its manifest."""
    created = datetime.fromtimestamp(fields["created"], timezone.utc)
    version = Version.__new__(Version)
    vars(version).update(fields, tags=tuple(fields["tags"]), created=created, _store=store)
    if with_metadata:
        with suppress(Error, OSError):
            _ = version.metadata
    return version
