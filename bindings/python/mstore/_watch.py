"""Following a ref."""

from collections.abc import Callable, Iterator
from typing import Any

from mstore._reports import TransferReport, transfer_report
from mstore._version import Home, Version, version_from

OnPull = Callable[[TransferReport], object]


class Watch(Iterator[Version]):
    """An endless iterator: the version that a ref names now, and then each that it comes to name.

    It waits for a ref that does not exist yet, and rides out a remote's outages with a warning. Other threads run
    meanwhile. Ctrl-C, or a `progress` callback that raises, ends a wait, and the watch can be used again. It is for one
    thread at a time.

    - An outage is a remote that is unreachable, refuses or has vanished, or a full disk. A cache's watch that begins in
      one starts with the last known version.
    - A version that arrives damaged, as from a mirror in the middle of a sync, gives a warning. It is tried less and
      less often, down to once in 5 minutes.
    - A version that is removed before it is fetched is passed over.
    - What waiting cannot mend is raised: a malformed ref, a number that another model holds, a model past a cache's
      cap, or a store that cannot be written.
    """

    _handle: Any
    _ref: str
    _home: Home
    _on_pull: OnPull | None

    def __init__(self) -> None:
        raise TypeError("a Watch comes from watch or Store.follow")

    def __next__(self) -> Version:
        version = self._advance(waiting=True)
        assert version is not None
        return version

    def poll(self) -> Version | None:
        """Looks once, and does not wait. None if nothing has changed."""
        return self._advance(waiting=False)

    def _advance(self, *, waiting: bool) -> Version | None:
        fields, pulls = self._handle.advance(waiting)
        if self._on_pull is not None:
            for pull in pulls:
                self._on_pull(transfer_report(pull, self._home))
        return None if fields is None else version_from(fields, self._home)

    def __repr__(self) -> str:
        return f"<mstore.Watch of {self._ref!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Watch cannot be pickled; pickle its store, remote or cache, and watch that")


def watch_from(handle: Any, ref: str, home: Home, on_pull: OnPull | None = None) -> Watch:
    watch = Watch.__new__(Watch)
    watch._handle, watch._ref, watch._home, watch._on_pull = handle, ref, home, on_pull
    return watch
