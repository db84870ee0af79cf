"""Where a job keeps its checkpoints."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mstore._checkpointer import Checkpointer
from mstore._errors import NotFoundError, RemoteError
from mstore._loader import Types
from mstore._native import PathLike
from mstore._remote import Remote, as_remote
from mstore._store import Store, require_store
from mstore._training import ranks
from mstore._version import Ref, Version


@dataclass(frozen=True)
class Destination:
    store: Store
    name: str
    remote: Remote | None
    background: bool

    @staticmethod
    def checked(store: Store, name: str, remote: "Remote | PathLike | None", background: bool) -> "Destination":
        """A mistake shows now, and not at the first checkpoint, hours later."""
        made = Destination(require_store(store), name, None if remote is None else as_remote(remote), bool(background))
        made.versions()
        # Only the first rank pushes.
        if made.remote is not None and ranks.rank() == 0:
            Checkpointer(made.store, name, remote=made.remote).close()
        return made

    def versions(self) -> list[Version]:
        """The store's, newest first."""
        try:
            return self.store.log(self.name)
        except NotFoundError:
            return []

    def latest(self) -> Version | None:
        """Pulled, if the remote's is newer."""
        if self.remote is None:
            return next(iter(self.versions()), None)
        saver = Checkpointer(self.store, self.name, remote=self.remote, patience=0)
        try:
            return saver.latest()
        finally:
            # In an outage, the run's own saves go on trying.
            with suppress(RemoteError):
                saver.close()

    def load(self, ref: Ref, *, subtree: str | None = None, types: Types = ()) -> Any:
        """From the remote if the store lacks it, as on another host."""
        try:
            return self.store.load(ref, subtree=subtree, types=types)
        except NotFoundError:
            if self.remote is None:
                raise
        return self.remote.load(ref, subtree=subtree, types=types)

    def resolve(self, ref: Ref) -> Version:
        try:
            return self.store.resolve(ref)
        except NotFoundError:
            if self.remote is None:
                raise
        return self.remote.resolve(ref)
