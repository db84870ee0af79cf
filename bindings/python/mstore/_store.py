"""A store of named, versioned models."""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

from mstore._errors import ArgumentError
from mstore._files import attached
from mstore._graph import Graph, packed
from mstore._loader import Loader
from mstore._model import Model, model_from
from mstore._native import Framework, Mode, PathLike, Strings, decoded, listed, native
from mstore._reports import (
    DiffReport,
    GcReport,
    TransferReport,
    UsageReport,
    VerifyReport,
    diff_report,
    transfer_report,
    usage_report,
    verify_report,
)
from mstore._version import Ref, Version, identity, ref_text, version_from

Expect: TypeAlias = Version | Literal[False] | None


def _commit_options(tags: Strings, expect: Expect) -> dict[str, Any]:
    return {"tags": listed(tags), "expect": identity(expect) if isinstance(expect, Version) else expect}


def _save_options(
    files: Mapping[str, bytes] | None, graph: Graph | None, tags: Strings, expect: Expect
) -> dict[str, Any]:
    return {"files": attached(files), "graph": packed(graph)} | _commit_options(tags, expect)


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
        if self._version is None:
            raise ArgumentError("the writer has not committed")
        return self._version

    def add(self, name: str, tensor: Any) -> None:
        """Consumes the bytes before it returns. Separate calls never tie."""
        self._handle.add(name, tensor)

    def commit(self) -> Version:
        self._version = version_from(self._handle.commit(), self._store, with_metadata=True)
        return self._version

    def abort(self) -> None:
        self._handle.abort()
        self._aborted = True

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        if kind is not None:
            self.abort()
        elif self._version is None and not self._aborted:
            self.commit()


class Store:
    """A directory of named, versioned models that share their bytes. The first save creates it.

    Any number of threads and processes may use one store. A ref is NAME, NAME:TAG, NAME:vN,
    NAME@ID-PREFIX or a `Version`. `expect` is the version that must still be the newest, or False
    if the name must not exist.
    """

    def __init__(self, path: "PathLike | None" = None) -> None:
        self._handle = native.StoreHandle() if path is None else native.StoreHandle(path)
        self._path = os.fsdecode(self._handle.path())

    @property
    def path(self) -> str:
        return self._path

    def __repr__(self) -> str:
        return f"mstore.Store({self._path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._path,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other._path == self._path

    def __hash__(self) -> int:
        return hash(self._path)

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
    ) -> Version:
        """Commits a tree, durably, writing only the chunks that the store lacks."""
        return self._kept(self._handle.save(name, tree, metadata, _save_options(files, graph, tags, expect)))

    def writer(
        self,
        name: str,
        *,
        metadata: Mapping[str, Any] | None = None,
        files: Mapping[str, bytes] | None = None,
        graph: Graph | None = None,
        tags: Strings = (),
        expect: Expect = None,
    ) -> Writer:
        """As `save`, one tensor at a time."""
        writer = Writer.__new__(Writer)
        writer._handle = self._handle.writer(name, metadata, _save_options(files, graph, tags, expect))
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
    ) -> Version:
        """Commits `base` with some flat names replaced, added or deleted, leaving the rest unread.

        `metadata` and `files` are merged, and `graph` replaces the base's. Names tied to a replaced one
        follow it, unless given too.
        """
        options = _save_options(files, graph, tags, expect) | {"name": name, "delete": listed(delete)}
        flat = dict(tensors) if isinstance(tensors, Model) else tensors
        return self._kept(self._handle.derive(ref_text(base), flat, metadata, options))

    def load(
        self,
        ref: Ref,
        *,
        framework: Framework = None,
        mode: Mode = "private",
        select: Strings | None = None,
        verify: bool = False,
        device: Any = None,
    ) -> Any:
        """The saved tree, with tensors that view the store's files.

        `select` prunes it by globs on flat names. `verify` hashes what is selected first. `device` moves
        each torch storage once, keeping ties.
        """
        loader = Loader(framework, device)
        options = {"mode": mode, "select": listed(select), "verify": bool(verify)}
        return self._handle.load(ref_text(ref), options).unpack(loader)

    def open(self, ref: Ref, *, framework: Framework = None, mode: Mode = "private", verify: bool = False) -> Model:
        return model_from(self._handle.open(ref_text(ref), {"mode": mode, "verify": bool(verify)}), framework)

    def import_model(
        self, source: PathLike, name: str, *, select: Strings | None = None, tags: Strings = (), expect: Expect = None
    ) -> Version:
        """Commits a file, a shard index or a folder. `select` picks files of a folder."""
        options = _commit_options(tags, expect) | {"select": listed(select)}
        return self._kept(self._handle.import_model(source, name, options))

    def export_model(self, ref: Ref, destination: PathLike, *, format: str | None = None) -> list[str]:
        """Returns every path written. What the format cannot hold is an error or a `LossWarning`."""
        return decoded(self._handle.export_model(ref_text(ref), destination, {"format": format}))

    def names(self) -> list[str]:
        return list(self._handle.names())

    def resolve(self, ref: Ref) -> Version:
        return version_from(self._handle.resolve(ref_text(ref)), self._path)

    def log(self, name: str) -> list[Version]:
        """Newest first."""
        return [version_from(fields, self._path) for fields in self._handle.log(name)]

    def tag(self, ref: Ref, tag: str) -> Version:
        """A tag names one version; tagging again moves it."""
        return version_from(self._handle.tag(ref_text(ref), tag), self._path)

    def untag(self, name: str, tag: str) -> None:
        self._handle.untag(name, tag)

    def remove(self, ref: Ref, *, all: bool = False) -> list[Version]:
        """Returns what it removed. A bare name needs `all`. Only `gc` frees bytes."""
        return [self._kept(fields) for fields in self._handle.remove(ref_text(ref), bool(all))]

    def prune(self, name: str, *, keep: int) -> list[Version]:
        """Keeps the `keep` newest versions and every tagged one, and returns the others."""
        return [self._kept(fields) for fields in self._handle.prune(name, operator.index(keep))]

    def gc(self, *, dry_run: bool = False, wait: float = 30.0) -> GcReport:
        """Frees what no version uses, and heals what it can. It waits `wait` seconds for other writers."""
        return GcReport(**self._handle.gc({"dry_run": bool(dry_run), "wait": wait}))

    def verify(self, ref: Ref | None = None) -> VerifyReport:
        """Hashes one version, or the whole store."""
        return verify_report(self._handle.verify(None if ref is None else ref_text(ref)))

    def diff(self, a: Ref, b: Ref, *, sizes: bool = False) -> DiffReport:
        """`sizes` reads the changed tensors, to say how far each has moved."""
        return diff_report(self._handle.diff(ref_text(a), ref_text(b), bool(sizes)))

    def usage(self) -> UsageReport:
        return usage_report(self._handle.usage())

    def copy(self, refs: Ref | Iterable[Ref], destination: "Store | PathLike") -> TransferReport:
        """Copies versions with their ids, names and tags, sending only missing chunks.

        Repeating it changes nothing, and an older version never becomes the newest.
        """
        target = destination if isinstance(destination, Store) else Store(os.fspath(destination))
        texts = [ref_text(ref) for ref in ([refs] if isinstance(refs, str | Version) else refs)]
        return transfer_report(self._handle.copy(texts, target._handle), target._path)


def require_store(store: Store) -> Store:
    if not isinstance(store, Store):
        raise ArgumentError(f"'store' must be a mstore.Store(path), not a {type(store).__name__}")
    return store
