"""An open model."""

import operator
import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from mstore._errors import ArgumentError, NotFoundError
from mstore._graph import Graph, wrap
from mstore._loader import Loader
from mstore._native import Framework, Strings, listed, native
from mstore._reports import (
    DiffReport,
    Sizes,
    TensorInfo,
    TensorStats,
    VerifyReport,
    diff_report,
    tensor_info,
    verify_report,
)
from mstore._version import Home, Version, version_from


class Model(Mapping[str, Any]):
    """A read-only mapping from flat names to tensors, from `open_file`, or the `open` of a store, remote or cache.

    It goes on showing the same bytes whatever happens to its path or store. Look-ups in one model give the same memory;
    separate opens never do. Tensors outlive it. It is thread-safe, and pickles as a reference.

    A remote's model fetches each tensor when it is first used, while `tree` and `prefetch` fetch many at once.

    If two paths give one flat name, only the look-up by that name fails. Unpickling a model whose file has been
    replaced raises `ConflictError`.
    """

    _state: tuple[Any, Loader] | None
    _framework: Framework
    #: Of the file, the store or the cache; or the remote's location.
    _path: str
    _home: Home
    _version: Version | None

    def __init__(self) -> None:
        raise TypeError("a Model comes from Store.open or mstore.open_file")

    def _adopt(self, handle: Any, framework: Framework, home: Home | None) -> None:
        self._state, self._framework = (handle, Loader(framework)), framework
        self._path = os.fsdecode(handle.path())
        self._home = self._path if home is None else home
        fields = handle.version()
        self._version = None if fields is None else version_from(fields, self._home)

    def _open_state(self) -> tuple[Any, Loader]:
        if (state := self._state) is None:
            raise ArgumentError(f"{self._name!r} has been closed")
        return state

    @property
    def _handle(self) -> Any:
        return self._open_state()[0]

    @property
    def _name(self) -> str:
        return self._path if self._version is None else self._version.ref

    @property
    def id(self) -> str:
        """Names the content. For a foreign file, the first use reads every byte."""
        return str(self._handle.id())

    @property
    def format(self) -> str:
        """The name of its format, such as "mstore" or "safetensors"."""
        return str(self._handle.format())

    @property
    def version(self) -> Version | None:
        """None for a file."""
        if self._version is not None and self._state is not None and "metadata" not in vars(self._version):
            vars(self._version)["metadata"] = self.metadata
        return self._version

    @property
    def metadata(self) -> dict[str, Any]:
        """What was saved as `metadata`, or the file's own."""
        return dict(self._handle.metadata())

    @property
    def files(self) -> Mapping[str, bytes]:
        """The attached files, each read when it is asked for."""
        return _Files(self._handle)

    @property
    def graph(self) -> Graph | None:
        """Decoded at each use. It needs no custom operator to be registered."""
        handle = native.graph_of(self._handle)
        return None if handle is None else wrap(handle)

    def __getitem__(self, name: str) -> Any:
        handle, loader = self._open_state()
        if not isinstance(name, str):
            raise NotFoundError(f"{self._name!r} has no tensor {name!r}; flat names are strings")
        return handle.get(name).unpack(loader)

    def get(self, key: str, default: Any = None) -> Any:
        """A remote's version that has been removed meanwhile is an error, and not a missing name."""
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self._handle.contains(name)

    def __iter__(self) -> Iterator[str]:
        names: list[str] = self._handle.names()
        return iter(names)

    def __len__(self) -> int:
        return int(self._handle.count())

    def rows(self, name: str, begin: int, end: int) -> Any:
        """The part of a tensor from `begin` up to `end` in its first dimension. A remote sends only those chunks."""
        # The model's own loader would keep every part alive.
        return self._handle.rows(name, operator.index(begin), operator.index(end)).unpack(Loader(self._framework))

    def tree(self, select: Strings | None = None, *, subtree: str | None = None) -> Any:
        """The tree as it was saved, or the part of it whose flat names match the globs. See `Store.load`."""
        handle, loader = self._open_state()
        return handle.tree(listed(select), subtree).unpack(loader)

    def info(self, name: str) -> TensorInfo:
        """A tensor's dtype, shape and sharing, without reading it."""
        return tensor_info(self._handle.info(name))

    def locate(self, name: str) -> tuple[str, int, int] | None:
        """(path, offset, length) of a contiguous tensor that lies in one run. It holds until the next gc."""
        found = self._handle.locate(name)
        return None if found is None else (os.fsdecode(found[0]), found[1], found[2])

    def stats(self, name: str) -> TensorStats:
        """Reads a tensor, and sums up its values."""
        return TensorStats(**self._handle.stats(name))

    def sizes(self) -> Sizes:
        """What the model takes, and what each kind of sharing saves."""
        return Sizes(**self._handle.sizes())

    def verify(self, select: Strings | None = None) -> VerifyReport:
        """Hashes the stored bytes, or those whose flat names match the globs; writes to tensors do not count."""
        return verify_report(self._handle.verify(listed(select)))

    def diff(self, other: "Model", *, sizes: bool = False) -> DiffReport:
        """As `Store.diff`, for two open models."""
        if not isinstance(other, Model):
            raise ArgumentError(f"a model can be compared only with another, not with a {type(other).__name__}")
        return diff_report(self._handle.diff(other._handle, bool(sizes)))

    def prefetch(self) -> None:
        """Brings the model into memory now."""
        self._handle.prefetch()

    def evict(self) -> None:
        """Gives back the pages that can be read again. Written pages stay, and it needs no right to the files.

        In "copy" mode it drops only the files' page cache. In "private" mode it is safe during writes on Linux 5.4 or
        later, if you own the files or may write them. Otherwise it looks for unwritten pages in /proc and then drops
        them, so a page's first write is lost if it falls in between: no other thread may write to the tensors
        meanwhile. There, it gives nothing back without /proc. After setuid, one write keeps its whole mapping, which
        can be most of a segment.
        """
        self._handle.evict()

    def close(self) -> None:
        """Releases the descriptors, as leaving `with` does. Tensors outlive it."""
        self._state = None

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # A Mapping would compare every tensor.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"<mstore.Model {self._name!r}, {'closed' if self._state is None else f'{len(self)} tensors'}>"

    def __getstate__(self) -> tuple[Any, ...]:
        state = self._handle.reference(), self._framework
        return state if isinstance(self._home, str) else (*state, self._home)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        home = state[2] if len(state) > 2 else None
        self._adopt((native if home is None else home._handle).reopen(state[0]), state[1], home)


def model_from(handle: Any, framework: Framework, home: Home | None = None) -> Model:
    model = Model.__new__(Model)
    model._adopt(handle, framework, home)
    return model


class _Files(Mapping[str, bytes]):
    def __init__(self, handle: Any) -> None:
        self._handle = handle

    @cached_property
    def _names(self) -> dict[str, None]:
        return dict.fromkeys(self._handle.file_names())

    def __getitem__(self, name: str) -> bytes:
        if not isinstance(name, str):
            raise NotFoundError(f"there is no attached file {name!r}; their names are strings")
        return bytes(self._handle.file(name))

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<attached files {list(self._names)}>"
