"""What stores, remotes and caches have in common."""

import operator
import os
from typing import Any, Literal, TypeAlias

from mstore._loader import WINDOW_BYTES, Loader, Types
from mstore._model import Model, model_from
from mstore._native import Duration, Framework, Mode, PathLike, Strings, decoded, dtype_name, listed, native, seconds
from mstore._reports import DiffReport, VerifyReport, diff_report, verify_report
from mstore._version import Home, Ref, Version, identity, ref_text, version_from
from mstore._watch import Watch, watch_from

Expect: TypeAlias = Version | Literal[False] | None


def expecting(expect: Expect) -> dict[str, Any]:
    return {"expect": identity(expect) if isinstance(expect, Version) else expect}


class Place:
    """A store, a remote or a cache."""

    _handle: Any

    @property
    def _home(self) -> Home:
        return self

    def _identity(self) -> object:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and other._identity() == self._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _version(self, fields: dict[str, Any]) -> Version:
        return version_from(fields, self._home)

    def resolve(self, ref: Ref) -> Version:
        """The version that a ref names now."""
        return self._version(self._handle.resolve(ref_text(ref)))

    def load(
        self,
        ref: Ref,
        *,
        framework: Framework = None,
        mode: Mode = "private",
        select: Strings | None = None,
        verify: bool = False,
        device: Any = None,
        subtree: str | None = None,
        dtype: Any = None,
        types: Types = (),
    ) -> Any:
        """The saved tree, with tensors that view a store's or a cache's files. A remote fetches them into memory.

        `framework` is "numpy" ("np"), "torch" ("pt"), "jax", or None for what was saved. An array with a negative
        stride is copied for torch. `mode` is "private" for a copy-on-write mapping, "readonly", which torch cannot use,
        or "copy" to map nothing. `verify` hashes what is selected first. `device` gives torch tensors there, with
        their ties and views. Only the selected bytes move, straight from the files, and all have arrived on return.

        `select` is a glob on flat names or a list of them, in which "*" also matches "/". It prunes the tree, and
        unselected list items become None so that names do not shift. Matching nothing is an error.

        `subtree` gives only what has that flat name, such as "state_dict", and `select` then goes by the names within
        it. If nothing has that name, it gives the keys that go on from it with "/" or ".", less that prefix.

        `dtype` converts the floats of 16 bits or more that have another, keeping ties. Those are then copies; the other
        tensors, and the parts of sparse and quantised ones, stay as they are.

        With `framework="jax"`, `device` is JAX's, or a sharding. On the CPU, only strided views and those not aligned
        to 64 bytes are copied. Without jax_enable_x64, 64-bit tensors are narrowed: rounding warns, and an integer that
        does not fit raises.

        A dataclass, an Enum or a pickle's object loads as a `Record`, unless its class is in `types`. For a class that
        has moved or was renamed, pass a dict: `{"__main__.Config": Config}`. A dataclass's `__init__` is not run.
        """
        loader = Loader(framework, device, types)
        options = {"mode": mode, "select": listed(select), "verify": bool(verify), "subtree": subtree}
        options["dtype"] = dtype_name(dtype)
        if loader.uploads:
            return loader.upload(native.load_unread(self._handle, ref_text(ref), options, WINDOW_BYTES))
        return self._handle.load(ref_text(ref), options).unpack(loader)

    def open(self, ref: Ref, *, framework: Framework = None, mode: Mode = "private", verify: bool = False) -> Model:
        """A `Model`, with the options of `load`.

        A cache fetches the whole model first, if it must. A remote fetches each tensor when it is first used, in chunks
        of 2 MiB, which stay in memory while the model is open.
        """
        handle = self._handle.open(ref_text(ref), {"mode": mode, "verify": bool(verify)})
        return model_from(handle, framework, self._home)

    def watch(self, ref: Ref, *, interval: Duration = 2.0) -> Watch:
        """Iterates over the version that `ref` names now, and then each change. A cache has fetched it first."""
        handle = self._handle.watch(ref_text(ref), {"interval": seconds(interval, "interval")})
        return watch_from(handle, str(ref), self._home)


class Local(Place):
    """A store or a cache."""

    def checkout(self, ref: Ref, *, format: str | None = None, cache_dir: "PathLike | None" = None) -> str:
        """The path of a read-only export, for tools that want one. It costs a copy, made once for each id and format.

        The default is a folder, unless the model came from one GGUF or ONNX file. It appears whole or not at all,
        however many processes ask, and `gc` or a cache's eviction removes it with its version. `cache_dir` keeps it in
        a folder of yours instead, where `gc` and `usage` do not look.

        It is made again if one of its files has gone. To delete checkouts/ yourself, run `chmod -R u+w` on it first.
        """
        folder = "" if cache_dir is None else os.fspath(cache_dir) or "."
        return os.fsdecode(self._handle.checkout(ref_text(ref), folder, {"format": format}))


class History(Place):
    """A store or a remote."""

    def _kept(self, fields: dict[str, Any]) -> Version:
        """For a version that may be asked for its metadata after it has gone."""
        return self._version(fields)

    def export_model(
        self, ref: Ref, destination: PathLike, *, format: str | None = None, subtree: str | None = None
    ) -> list[str]:
        """Returns every path written. What the format cannot hold is an error or a `LossWarning`.

        `subtree` writes only that part, as for `load`, under its own names.

        A remote's export goes through a hidden store beside `destination`, and needs the disk for both.
        """
        return decoded(self._handle.export_model(ref_text(ref), destination, {"format": format, "subtree": subtree}))

    def names(self) -> list[str]:
        """Every name that has a version, sorted."""
        return list(self._handle.names())

    def log(self, name: str) -> list[Version]:
        """A name's versions, newest first."""
        return [self._version(fields) for fields in self._handle.log(name)]

    def seal(self, ref: Ref) -> str:
        """A SHA-256 of the model and all its bytes, as "sha256:HEX". NAME@sha256:HEX names no other content."""
        return str(self._handle.seal(ref_text(ref)))

    def tag(self, ref: Ref, tag: str, *, expect: Expect = None) -> Version:
        """A tag names one version; tagging again moves it. `expect` must hold it now, or be False if none may."""
        return self._version(self._handle.tag(ref_text(ref), tag, expecting(expect)))

    def untag(self, name: str, tag: str) -> None:
        """Removes a tag, and no version."""
        self._handle.untag(name, tag)

    def promote(self, ref: Ref, tag: str, *, keep: int = 3, expect: Expect = None) -> Version:
        """As `tag`, and in the same commit gives its `keep` former holders the tags TAG~1, TAG~2 and so on."""
        options = expecting(expect) | {"keep": operator.index(keep)}
        return self._version(self._handle.promote(ref_text(ref), tag, options))

    def rollback(self, name: str, tag: str) -> Version:
        """Undoes the last `promote`, and returns the version that holds the tag again."""
        return self._version(self._handle.rollback(name, tag))

    def remove(self, ref: Ref, *, all: bool = False) -> list[Version]:
        """Returns what it removed. A bare name needs `all`. Only `gc` frees bytes."""
        return [self._kept(fields) for fields in self._handle.remove(ref_text(ref), bool(all))]

    def prune(
        self, name: str, *, keep: int, older_than: Duration | None = None, dry_run: bool = False
    ) -> list[Version]:
        """Keeps the `keep` newest versions and every tagged one, and returns the others.

        `older_than`, a timedelta or seconds, spares younger versions too. `dry_run` removes nothing.
        """
        options = {
            "keep": operator.index(keep),
            "older_than": seconds(older_than, "older_than"),
            "dry_run": bool(dry_run),
        }
        return [self._kept(fields) for fields in self._handle.prune(name, options)]

    def verify(self, ref: Ref | None = None) -> VerifyReport:
        """Hashes one version, or all, and reports damage without raising. A remote must fetch them."""
        return verify_report(self._handle.verify(None if ref is None else ref_text(ref)))

    def diff(self, a: Ref, b: Ref, *, sizes: bool = False) -> DiffReport:
        """What was added, removed and changed. `sizes` reads the changed tensors, to say how far each has moved.

        Otherwise it reads a tensor only where the hashes cannot decide: a changed chunk that also holds other tensors,
        a changed layout, or a foreign file.
        """
        return diff_report(self._handle.diff(ref_text(a), ref_text(b), bool(sizes)))
