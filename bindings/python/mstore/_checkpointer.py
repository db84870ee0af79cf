"""Saving in the background."""

import os
import sys
import threading
import traceback
import weakref
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from mstore._errors import warn_of_loss
from mstore._files import attached
from mstore._graph import Graph, packed
from mstore._native import Duration, PathLike, Strings, listed, native, seconds
from mstore._remote import Remote, as_remote
from mstore._store import Store, require_store
from mstore._version import Version, version_from


class _Outcome(Future[Version]):
    """Notes a failure that its holder has seen, which then need not fail the process."""

    def __init__(self, seen: set[str]) -> None:
        super().__init__()
        self._seen = seen
        self.set_running_or_notify_cancel()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if (error := super().exception(timeout)) is not None:
            self._seen.add(repr(error))
        return error

    def result(self, timeout: float | None = None) -> Version:
        self.exception(timeout)
        return super().result()


class _Settler(threading.Thread):
    """Sleeps without the GIL until a save ends. Then it settles the future, after those before it."""

    def __init__(self, save: Any, store: str, future: _Outcome, earlier: "_Settler | None") -> None:
        super().__init__(name="mstore checkpoint", daemon=True)
        self._save, self._store, self._future, self._earlier = save, store, future, earlier

    def run(self) -> None:
        outcome: Version | Exception
        try:
            outcome = version_from(self._save.result(False), self._store, with_metadata=True)
        except Exception as error:
            outcome = error
        _join(self._earlier if threading.current_thread() is self else None)
        self._earlier = None
        if isinstance(outcome, Version):
            self._future.set_result(outcome)
        else:
            self._future.set_exception(outcome)


def _join(settler: _Settler | None) -> None:
    if settler is not None and settler.is_alive():
        settler.join()


class _Saves:
    """What must outlive a checkpointer that is dropped."""

    def __init__(self, handle: Any, store: str) -> None:
        self.handle = handle
        self._store = store
        self._last: _Settler | None = None
        self._seen: set[str] = set()

    def follow(self, save: Any) -> "Future[Version]":
        future = _Outcome(self._seen)
        settler = _Settler(save, self._store, future, self._last)
        try:
            settler.start()
            self._last = settler
        except RuntimeError:
            # Python starts no thread for an exit handler.
            settler.run()
        return future

    def settle(self) -> None:
        # A future's callback would wait for itself.
        if not isinstance(threading.current_thread(), _Settler):
            _join(self._last)

    def close(self) -> None:
        try:
            self.handle.close()
        finally:
            self.settle()

    def close_unattended(self) -> None:
        """Nobody can catch a failure here, so it is printed, and the process will not exit with 0."""
        try:
            self.close()
        except Exception as error:
            if repr(error) in self._seen:
                return
            print("mstore: a checkpoint failed:", *traceback.format_exception_only(error), end="", file=sys.stderr)
            native.fail_at_exit()
            _at_worker_exit(_exit_failing, priority=-1000)


def _at_worker_exit(action: Any, priority: int) -> None:
    """A process that `multiprocessing` forked runs no other exit handlers."""
    process = sys.modules.get("multiprocessing.process")
    if process is not None and process.parent_process() is not None:
        from multiprocessing.util import Finalize

        Finalize(None, action, exitpriority=priority)


def _exit_failing() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)


class Checkpointer:
    """Saves a job's checkpoints under one name, in the background.

    `save` copies the tree into a buffer that is kept for the next time, so memory grows by one checkpoint. Hashing,
    writing, pushing, pruning and gc follow on threads that never take the GIL. What fails there is raised once, by the
    next call, which then does nothing else. If it is dropped, or Python exits, it is closed; a failure that nobody has
    seen is then printed, and makes the exit status 1.

    `keep` prunes the store to that many versions and the tagged ones. `remote` gets every version, with its tags,
    before that can be pruned, and is never pruned itself. An outage gives a warning, and only delays the push.
    The constructor asks the remote once, so that a wrong bucket or key raises at the start.

    `direct` keeps checkpoints out of the page cache, as for `Store.save`, and takes less CPU time. But what has not
    changed, such as a frozen base, is then read from the disk at every save, and so is what a push sends.

    The name is this job's alone. A save fails with `ConflictError` while another process's checkpointer is saving
    under it, or if it has gained a version since the constructor or `latest`. A push does if the remote's newest
    version is one that this job neither has nor got past by `latest`. Any thread may use it, but no forked child.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        *,
        keep: int | None = None,
        remote: "Remote | PathLike | None" = None,
        patience: Duration = 30.0,
        direct: bool = False,
    ) -> None:
        self._store, self._name = require_store(store), name
        target = None if remote is None else as_remote(remote)._handle
        options = {"keep": keep, "patience": seconds(patience, "patience"), "direct": bool(direct)}
        self._saves = _Saves(native.CheckpointerHandle(store._handle, name, target, options), store.path)
        _at_worker_exit(weakref.finalize(self, self._saves.close_unattended), priority=0)

    def save(
        self,
        tree: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        graph: Graph | None = None,
        tags: Strings = (),
    ) -> "Future[Version]":
        """Waits for the previous commit, and returns once the tree may change again.

        The future is done when the version is durable in the store, with the id that `Store.save` would give.
        """
        options = {"files": attached(files), "graph": packed(graph), "tags": listed(tags)}
        return self._saves.follow(self._saves.handle.begin_save(tree, metadata, options))

    def wait(self) -> bool:
        """Waits until all is committed, pushed, pruned and collected.

        It does not wait for an outage to end: it tries once more, and is False if a version is left unpushed.
        """
        try:
            is_pushed: bool = self._saves.handle.wait_for_all()
        except Exception:
            self._saves.settle()
            raise
        self._saves.settle()
        return is_pushed

    def latest(self) -> Version | None:
        """The version to resume from, in the store.

        The remote's is pulled if it is newer, under the next number if its own is taken; otherwise whatever the remote
        lacks is pushed, in the background. In an outage it gives the store's with a warning, or raises if that has
        none.
        """
        fields = self._saves.handle.latest()
        return None if fields is None else self._store._kept(fields)

    def close(self) -> None:
        """As `wait`, but raises `RemoteError` if an outage outlasts `patience`. Frees the buffer and the name.

        Ctrl-C gives up what is under way.
        """
        self._saves.close()

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        try:
            self.close()
        except Exception as error:
            # What ended the block matters more, unless that is a plain exit.
            if kind is None or kind is SystemExit:
                raise
            warn_of_loss(f"a checkpoint failed too: {error}")

    def __repr__(self) -> str:
        return f"<mstore.Checkpointer of {self._name!r} in {self._store.path!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a Checkpointer cannot be pickled; make it in the process that saves")
