"""Models in a bucket or a folder."""

import os
from datetime import timedelta
from typing import Any

from mstore._errors import ArgumentError
from mstore._native import Duration, PathLike, native, seconds
from mstore._place import History
from mstore._reports import GcReport, RemoteUsageReport, usage_report


class Remote(History):
    """Models in a bucket or a folder, which stores push to and pull from. The first push creates it.

    `location` is s3://BUCKET/PREFIX, a folder, or, to read only, an http(s):// address that serves either. Settings
    come from the usual AWS_* variables and files. Any number of threads, processes and hosts may use one remote. It
    pickles as its location, which holds no secret: not even a URL's password or query.

    Settings are read at its first use. While it lives it remembers how far the remote has come, and refuses one that
    has gone back to an earlier state. A version that has been removed has no `metadata`.
    """

    def __init__(self, location: "PathLike | Remote") -> None:
        if not isinstance(location, Remote | str | bytes | os.PathLike):
            raise ArgumentError(
                f"a remote is a mstore.Remote, a URL or a folder's path, not a {type(location).__name__}"
            )
        self._handle = location._handle if isinstance(location, Remote) else native.RemoteHandle(location)
        self._location = os.fsdecode(self._handle.path())

    @property
    def location(self) -> str:
        """A folder's is absolute."""
        return self._location

    def _identity(self) -> object:
        return Remote, self._location

    def __repr__(self) -> str:
        return f"mstore.Remote({self._location!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._location,)

    def gc(self, *, dry_run: bool = False, grace: Duration = timedelta(hours=24), repack: bool = True) -> GcReport:
        """Deletes what no version has needed for the length of `grace`, a timedelta or seconds.

        It takes no lock. The grace only spares slow pushes and pulls a retry, so 0 is safe. Packs count as segments.
        Without `repack` it moves no chunk, and frees only packs that are wholly dead.
        """
        options = {"dry_run": bool(dry_run), "grace": seconds(grace, "grace"), "repack": bool(repack)}
        return GcReport(**self._handle.gc(options))

    def usage(self) -> RemoteUsageReport:
        """How many bytes the remote and each name take. It fetches no weights."""
        return usage_report(self._handle.usage(), RemoteUsageReport)


def as_remote(remote: "Remote | PathLike") -> Remote:
    return remote if isinstance(remote, Remote) else Remote(remote)
