"""A store that fills itself from a remote."""

import operator
import os
from functools import partial
from typing import Any

from mstore._native import PathLike, native
from mstore._place import Local
from mstore._remote import Remote, as_remote


def _whole(size: Any) -> int:
    """Sizes are often written as 50e9."""
    return int(size) if isinstance(size, float) and size.is_integer() else operator.index(size)


class Cache(Local):
    """Mapped models from a remote, fetched once however many threads and processes ask.

    `path` is its folder; the default is one for this remote under $MSTORE_CACHE, or else $XDG_CACHE_HOME/mstore.
    Past `max_bytes`, it evicts the versions that have gone unused the longest, without harming their readers.
    A cached version that is named by its number, id or seal needs no network. For any other ref, a remote that
    cannot be reached gives the last known version, with a warning. `offline` never asks the remote.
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
        return self._remote

    @property
    def path(self) -> str:
        return self._path

    @property
    def max_bytes(self) -> int | None:
        return self._max_bytes

    @property
    def offline(self) -> bool:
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
