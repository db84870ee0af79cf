"""A store that fills itself from a remote."""

import operator
import os
from functools import partial
from typing import Any

from mstore._errors import ArgumentError
from mstore._native import PathLike, native
from mstore._place import Local
from mstore._remote import Remote, as_remote


def _whole(size: Any) -> int:
    """Sizes are often written as 50e9."""
    if isinstance(size, str):
        raise ArgumentError(f"'max_bytes' must be a number, such as 50 << 30, not {size!r}")
    return int(size) if isinstance(size, float) and size.is_integer() else operator.index(size)


class Cache(Local):
    """Mapped models from a remote, fetched once however many threads and processes ask.

    `path` is a new or empty folder on a local disk, or this remote's cache. The default is one for this remote under
    $MSTORE_CACHE, or else under mstore in $XDG_CACHE_HOME or ~/.cache. An ordinary store is refused, and so is another
    remote's cache; a mirror of the same remote shares it. `mstore --store PATH ls` and `du` work on it.

    `max_bytes` caps its chunks, dead ones included, and its checkouts. With or without a cap, it leaves 1 GiB of the
    disk free, or a twentieth of a small one. Before a fetch, it evicts the versions least recently opened or watched
    until the missing chunks fit. The name's previous version goes last, since it is the base of deltas. An evicted
    model keeps its disk space until its last reader lets go. A model larger than the cap raises `UnsupportedError`, and
    evicts nothing. Tables and padding are not counted, and freeing dead chunks may hold a sixteenth of the cap twice
    for a moment (4 MiB to 1 GiB). An update fetches only its delta if the cap has room for one version and the changed
    chunks.

    A cached version that is named by its number, id or seal needs no network. For any other ref, a remote that cannot
    be reached gives the last known version after a few seconds, with a warning. That is the latest cached version that
    the ref was seen to name, or, for a bare name never asked for, the newest that is cached. There is none once the
    remote has said that the ref is gone. `offline` never asks the remote.

    A hit takes no lock, and works in a read-only cache. It fills one model at a time. Files that are lost or cut short
    are fetched again; a changed value shows only with `verify=True`, which heals it. If the remote is deleted and made
    anew, the first request that sees this drops every version. Until then NAME:vN gives the old one, while a seal is
    never in doubt.
    """

    def __init__(
        self,
        remote: "Remote | PathLike",
        path: "PathLike | None" = None,
        *,
        max_bytes: float | None = None,
        offline: bool = False,
    ) -> None:
        self._remote = as_remote(remote)
        self._max_bytes = None if max_bytes is None else _whole(max_bytes)
        self._offline = bool(offline)
        self._handle = native.CacheHandle(self._remote._handle, "" if path is None else path, self._options())
        self._path = os.fsdecode(self._handle.path())

    @property
    def remote(self) -> Remote:
        """What it fills itself from."""
        return self._remote

    @property
    def path(self) -> str:
        """Absolute."""
        return self._path

    @property
    def max_bytes(self) -> int | None:
        """The cap, or None."""
        return self._max_bytes

    @property
    def offline(self) -> bool:
        """Whether it never asks the remote."""
        return self._offline

    def _options(self) -> dict[str, Any]:
        return {"max_bytes": self._max_bytes, "offline": self._offline}

    def _identity(self) -> object:
        return self._remote, self._path, self._max_bytes, self._offline

    def __repr__(self) -> str:
        cap = "" if self._max_bytes is None else f", max_bytes={self._max_bytes}"
        return f"mstore.Cache({self._remote.location!r}, {self._path!r}{cap}{', offline=True' * self._offline})"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Cache, **self._options()), (self._remote, self._path)
