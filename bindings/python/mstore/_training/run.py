"""A job's saves and removals, in order."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Literal

from mstore._checkpointer import Checkpointer
from mstore._errors import ConflictError, NotFoundError, RemoteError
from mstore._native import native
from mstore._training.destination import Destination
from mstore._version import Version


@dataclass(frozen=True)
class Checkpoint:
    tree: dict[str, Any]
    metadata: Mapping[str, Any]
    files: Mapping[str, bytes]
    tags: list[str]
    #: Called once it is durable, before any later work of the run.
    committed: Callable[[Version], None]


class _Queue:
    """Work for one thread. After a failure the rest is dropped, since it may remove what the failed save replaces."""

    def __init__(self) -> None:
        self._worker = ThreadPoolExecutor(1, "mstore checkpoints")
        #: The last one that was added, until its outcome has been taken.
        self._last: list[Future[None]] = []
        weakref.finalize(self, _report, self._last)

    def add(self, work: Callable[[], None]) -> None:
        before = list(self._last)

        def in_turn() -> None:
            while before:
                before.pop().result()
            work()

        try:
            self._last[:] = [self._worker.submit(in_turn)]
        except RuntimeError:
            # Python is exiting, and takes no more work for threads.
            in_turn()

    def wait(self) -> None:
        if self._last:
            self._last[0].exception()
            self._last.pop().result()

    def raise_if_failed(self) -> None:
        if self._last and self._last[0].done():
            self.wait()


def _report(last: list[Future[None]]) -> None:
    """Nobody is left to catch it."""
    if last and last[0].done() and (error := last[0].exception()) is not None:
        print(f"mstore: a checkpoint failed: {error!r}", file=sys.stderr)
        native.fail_at_exit()


class Run:
    """One rank of a job has it. A second job under the same name gets a `ConflictError`."""

    def __init__(self, destination: Destination) -> None:
        self._to = destination
        self.newest = self._find_newest()
        self._saver: Checkpointer | None = None
        #: What follows each commit, if that is in the background.
        self._commits = _Queue()
        #: Removals that wait for the remote.
        self._removals = _Queue()
        #: What an outage has held back. Only the thread of `_removals` touches it, until that has finished.
        self._doomed: list[Version] = []

    def _find_newest(self) -> Version | Literal[False]:
        return next(iter(self._to.versions()), False)

    def save(self, checkpoint: Checkpoint) -> None:
        """Returns once the tree may change again."""
        self.wait()
        to = self._to
        parts: dict[str, Any] = {"metadata": checkpoint.metadata, "files": checkpoint.files, "tags": checkpoint.tags}

        def save_in_place() -> None:
            version = to.store.save(to.name, checkpoint.tree, expect=self.newest, **parts)
            self.follow(lambda: version, checkpoint.committed)

        if to.remote is None and not to.background:
            save_in_place()
            return
        if self._saver is None:
            try:
                self._saver = Checkpointer(to.store, to.name, remote=to.remote)
            except RemoteError:
                # Its keys may have expired since the start. That ends the run, but need not lose its work.
                save_in_place()
                self.wait()
                raise
        self.follow(self._saver.save(checkpoint.tree, **parts).result, checkpoint.committed)

    def follow(self, outcome: Callable[[], Version], committed: Callable[[Version], None]) -> None:
        """`outcome` waits for a commit that has begun."""

        def work() -> None:
            self.newest = version = outcome()
            committed(version)

        self.then(work)

    def then(self, work: Callable[[], None]) -> None:
        """After all that was asked for so far, and only if that succeeds."""
        if self._to.background:
            self._commits.add(work)
        else:
            work()

    def discard(self, versions: list[Version]) -> None:
        """From the store, once the remote has them. An outage holds that back, and never the training."""
        if self._to.remote is None or (saver := self._saver) is None:
            self._remove(versions)
            return

        def once_pushed() -> None:
            self._doomed += versions
            if saver.wait():
                self._remove_doomed()

        if versions:
            self._removals.add(once_pushed)

    def _remove_doomed(self) -> None:
        doomed, self._doomed = self._doomed, []
        self._remove(doomed)

    def _remove(self, versions: Iterable[Version]) -> None:
        removed = []
        for version in versions:
            with suppress(NotFoundError):
                removed += self._to.store.remove(version)
        if self.newest in removed:
            self.newest = self._find_newest()
        if removed:
            # If another writer is at work, the next removal frees these bytes too.
            with suppress(ConflictError):
                self._to.store.gc(wait=0)

    def wait(self) -> None:
        """For the commits and what follows them, but not for the remote. Raises what has failed."""
        self._commits.wait()
        self._removals.raise_if_failed()

    def close(self) -> None:
        """Waits for the remote too."""
        with self._saver or nullcontext():
            self._commits.wait()
            self._removals.wait()
        self._remove_doomed()
