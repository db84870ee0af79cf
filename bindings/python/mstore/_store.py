"""A store of named, versioned models."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from mstore._cache import Cache
from mstore._errors import ArgumentError, Error
from mstore._files import attached
from mstore._graph import Graph, packed
from mstore._model import Model
from mstore._native import Duration, PathLike, Strings, listed, native, seconds
from mstore._place import Expect as Expect
from mstore._place import History, Local, Place, expecting
from mstore._remote import Remote, as_remote
from mstore._reports import GcReport, TransferReport, UsageReport, transfer_report, usage_report
from mstore._version import Home, Ref, Version, ref_text, ref_texts, version_from
from mstore._watch import OnPull, Watch, watch_from


def _commit_options(tags: Strings, expect: Expect, direct: bool) -> dict[str, Any]:
    return {"tags": listed(tags), "direct": bool(direct)} | expecting(expect)


def _pull_options(all: bool, name: str | None, verify: bool) -> dict[str, Any]:
    return {"all": bool(all), "name": name, "verify": bool(verify)}


def _save_options(
    files: Mapping[str, bytes] | None, graph: Graph | None, tags: Strings, expect: Expect, direct: bool
) -> dict[str, Any]:
    return {"files": attached(files), "graph": packed(graph)} | _commit_options(tags, expect, direct)


class Writer:
    """Saves a model one tensor at a time. Leaving its `with` block commits, unless by an exception."""

    _handle: Any
    _store: str
    _version: Version | None = None
    _aborted = False

    def __init__(self) -> None:
        raise TypeError("a Writer comes from Store.writer")

    @property
    def version(self) -> Version:
        """What it committed."""
        if self._version is None:
            raise ArgumentError("the writer has not committed")
        return self._version

    def add(self, name: str, tensor: Any) -> None:
        """Consumes the bytes before it returns. Separate calls never tie."""
        self._handle.add(name, tensor)

    def commit(self) -> Version:
        """Commits what was added, as leaving the `with` block does."""
        self._version = version_from(self._handle.commit(), self._store, with_metadata=True)
        return self._version

    def abort(self) -> None:
        """Gives up, and leaves the store as it was."""
        self._handle.abort()
        self._aborted = True

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None:
            self.abort()
        elif self._version is None and not self._aborted:
            self.commit()


class Store(History, Local):
    """A directory of named, versioned models that share their bytes. The first save creates it.

    Any number of threads and processes may use one store. A ref is NAME, NAME:TAG, NAME:vN, NAME@ID-PREFIX,
    NAME@sha256:SEAL or a `Version`. A commit's `expect` is the version that must still be the newest, or False if the
    name must not exist.

    The default `path` is $MSTORE_DIR, else $XDG_DATA_HOME/mstore, else ~/.local/share/mstore. In any path, a leading
    "~/" is the home directory, and a URL is refused, also as "s3:/bucket", which pathlib makes of one. A folder that
    really has such a name is the string "./s3:/bucket". Every length of time is seconds or a timedelta.

    A child that is forked during a save holds none of its locks, and its copy of an open writer raises `ConflictError`.
    A child that is forked inside a progress or signal handler must not return to the call, or it ends with status 1.
    Python may exit while a daemon thread is inside a call. A `__del__` that runs afterwards gets a `ConflictError`
    where it would wait for that call's lock.
    """

    def __init__(self, path: "PathLike | None" = None) -> None:
        self._handle = native.StoreHandle() if path is None else native.StoreHandle(path)
        self._path = os.fsdecode(self._handle.path())

    @property
    def path(self) -> str:
        """Absolute."""
        return self._path

    def __repr__(self) -> str:
        return f"mstore.Store({self._path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._path,)

    @property
    def _home(self) -> Home:
        return self._path

    def _identity(self) -> object:
        return self._path

    def _kept(self, fields: dict[str, Any]) -> Version:
        return version_from(fields, self._path, with_metadata=True)

    def save(
        self,
        name: str,
        tree: Any,
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        graph: Graph | None = None,
        tags: Strings = (),
        expect: Expect = None,
        direct: bool = False,
    ) -> Version:
        """Commits a tree, durably, writing only the chunks that the store lacks.

        `metadata` is a tree of plain values, with string keys at the top. `files` maps relative names to bytes, which
        are shared as tensors are. `expect` is the version that must still be the newest, or False if the name must not
        exist. Do not write to a tensor until the call returns.

        `direct` keeps the chunks out of the page cache, so that they push no other data out of memory. Their first
        load is then cold, and so is the comparison when they are saved again.

        A leaf is a NumPy, torch or JAX tensor, a `Composite`, None, a bool, an int of any size, a float, a str, bytes,
        a NumPy scalar, a dtype, or an object that can be a `Record`. Dicts keep their order. These do not load as they
        were:

        - Other mappings, mutable sequences, and subclasses of tuple or str load as a plain dict, list, tuple or str. A
          named tuple loses its field names. An OrderedDict stays one, with a state dict's `_metadata`.
        - An open `Model` is saved as its whole tree.
        - A memmap, a matrix, or an array subclass with no attributes loads as a plain array.
        - Only a torch Parameter keeps its `requires_grad`, and `.grad` is never saved.

        A masked array, an array with a unit or other attributes, a meta tensor, a tensor subclass, a module, a function
        or any other object raises `UnsupportedError`, which names its path.
        """
        return self._kept(self._handle.save(name, tree, metadata, _save_options(files, graph, tags, expect, direct)))

    def writer(
        self,
        name: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        graph: Graph | None = None,
        tags: Strings = (),
        expect: Expect = None,
        direct: bool = False,
    ) -> Writer:
        """As `save`, one tensor at a time."""
        writer = Writer.__new__(Writer)
        writer._handle = self._handle.writer(name, metadata, _save_options(files, graph, tags, expect, direct))
        writer._store = self._path
        return writer

    def derive(
        self,
        base: Ref,
        name: str | None = None,
        *,
        tensors: Mapping[str, Any] | None = None,
        delete: Strings = (),
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        graph: Graph | None = None,
        tags: Strings = (),
        expect: Expect = None,
        direct: bool = False,
    ) -> Version:
        """Commits `base` with some flat names replaced, added or deleted, leaving the rest unread.

        `metadata` and `files` are merged, and `graph` replaces the base's. Names tied to a replaced one follow it,
        unless given too.

        `name` is by default the base's. From a bare name onto itself, it expects that no other commit comes between. A
        new flat name joins the deepest dict on its path. Replacing or deleting one tensor of a compacted group reads
        the rest of that group, since the old bytes must not stay in it.
        """
        options = _save_options(files, graph, tags, expect, direct) | {"name": name, "delete": listed(delete)}
        if isinstance(tensors, Model):
            tensors._handle.will_read_all()
            tensors = dict(tensors)
        return self._kept(self._handle.derive(ref_text(base), tensors, metadata, options))

    def import_model(
        self,
        source: PathLike,
        name: str,
        *,
        select: Strings | None = None,
        tags: Strings = (),
        expect: Expect = None,
        exclude: Strings | None = None,
        subtree: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        direct: bool = False,
    ) -> Version:
        """Commits a file, a shard index, a folder or hf://ORG/MODEL[@REVISION].

        `select` picks their files, and `exclude` leaves files or subfolders out. `subtree` takes only that part, as for
        `load`; a subfolder's keeps that folder's files. `metadata` is set on top of the source's own.
        `direct` is as for `save`; the source is read through the page cache all the same.
        """
        taking = {"select": listed(select), "exclude": listed(exclude), "subtree": subtree, "metadata": metadata}
        options = _commit_options(tags, expect, direct) | taking
        return self._kept(self._handle.import_model(source, name, options))

    def gc(self, *, dry_run: bool = False, wait: Duration = 30.0, repack: bool = True) -> GcReport:
        """Frees what no version uses, and heals what it can. It waits `wait` seconds for other writers.

        It raises `ConflictError` after that wait, or at once if this process has a writer open. It merges chunks that
        were stored twice, repacks segments that are half dead, and joins those under 16 MiB once there are 32. Without
        `repack` it copies no chunk, so it is quick and needs no room, but frees only wholly dead segments. `dry_run`
        only estimates, and takes no lock.
        """
        options = {"dry_run": bool(dry_run), "wait": seconds(wait, "wait"), "repack": bool(repack)}
        return GcReport(**self._handle.gc(options))

    def usage(self) -> UsageReport:
        """How many bytes the store and each name take. It reads no tensors."""
        return usage_report(self._handle.usage(), UsageReport)

    def copy(self, refs: Ref | Iterable[Ref], destination: "Store | PathLike") -> TransferReport:
        """Copies versions with their ids, names and tags, sending only missing chunks.

        Repeating it adds no version, but checks each chunk once and sends the damaged ones again. It holds off `gc` in
        the destination until it returns.

        An older version never becomes the newest. One is older than another if it stands before it in the source's
        history, or was created before it and is not the source's newest. The destination's newest counts as held by
        both stores if it was created where the source's numbers have a gap, as pruning leaves one. With nothing in
        common, what is copied counts as newer.
        """
        if isinstance(destination, Remote | Cache):
            raise ArgumentError(f"copy needs a store, not {destination!r}; use push to send versions to a remote")
        target = destination if isinstance(destination, Store) else Store(os.fspath(destination))
        return transfer_report(self._handle.copy(ref_texts(refs), target._handle), target._path)

    def push(
        self,
        remote: "Remote | PathLike",
        refs: Ref | Iterable[Ref],
        *,
        all: bool = False,
        base: Ref | Literal[False] | None = None,
        compress: bool = True,
        expect: Expect = None,
    ) -> TransferReport:
        """Sends versions, and only the chunks that the remote lacks. After an interruption, it goes on from there.

        It moves only a tag that a ref names; `all` sends every version and tag of each name. `base` is the model in the
        remote to code deltas against, which is fetched if this store lacks it: None finds one, and False takes none.
        Without `compress`, chunks go raw. `expect`, for one ref, must hold its tag in the remote, or be the newest
        there if it names no tag; False means none.

        Each connection, of up to 10 or $MSTORE_CONNECTIONS, holds up to 32 MiB.
        """
        target = as_remote(remote)
        options = expecting(expect) | {
            "all": bool(all),
            "base": ref_text(base) if isinstance(base, Version) else base,
            "compress": bool(compress),
        }
        return transfer_report(self._handle.push(target._handle, ref_texts(refs), options), target)

    def pull(
        self,
        remote: "Remote | PathLike",
        refs: Ref | Iterable[Ref],
        *,
        all: bool = False,
        name: str | None = None,
        verify: bool = False,
    ) -> TransferReport:
        """As `push`, the other way. Versions keep the remote's numbers, and appear whole or not at all.

        If another model holds a number here, it raises `ConflictError`; `name` pulls under another name. `verify`
        hashes the chunks that the store has already, and fetches those that are damaged.

        The store keeps its chunks' SHA-256s in hashes/, and its notes on each remote in remotes/. Either may be deleted
        at any time. With those hashes, a pull does not read the chunks that it shares with earlier versions unless
        their file has been written to, so only `verify` finds rot in them.
        """
        fields = self._handle.pull(as_remote(remote)._handle, ref_texts(refs), _pull_options(all, name, verify))
        return transfer_report(fields, self._path)

    def follow(
        self,
        remote: "Remote | PathLike",
        ref: Ref,
        *,
        all: bool = False,
        name: str | None = None,
        verify: bool = False,
        interval: Duration = 2.0,
        on_pull: OnPull | None = None,
    ) -> Watch:
        """Watches a remote's ref, and pulls each version before it gives it. `on_pull` gets each pull's report."""
        if on_pull is not None and not callable(on_pull):
            raise ArgumentError(f"'on_pull' must be a function, not a {type(on_pull).__name__}")
        options = _pull_options(all, name, verify) | {"interval": seconds(interval, "interval")}
        handle = self._handle.follow(as_remote(remote)._handle, ref_text(ref), options)
        return watch_from(handle, str(ref), self._path, on_pull)


#: A path is a remote's location.
Readable: TypeAlias = "Store | Remote | Cache | PathLike"


def require_store(store: Store) -> Store:
    if not isinstance(store, Store):
        advice = "; save into a store, and push from there" if isinstance(store, Place) else ""
        raise ArgumentError(f"'store' must be a mstore.Store(path), not a {type(store).__name__}{advice}")
    return store


def require_readable(store: Readable) -> Place:
    if isinstance(store, Place):
        return store
    if isinstance(store, str) and "://" in store:
        return Remote(store)
    # A path may as well be a slip, for a store or for a model's name.
    with suppress(Error, OSError):
        if (remote := Remote(store)).names():
            return remote
    is_path = isinstance(store, str | os.PathLike)
    found = f"but there is no remote at {str(store)!r}" if is_path else f"not a {type(store).__name__}"
    raise ArgumentError(f"'store' must be a mstore.Store(path), a Cache, a Remote or a remote's location, {found}")
