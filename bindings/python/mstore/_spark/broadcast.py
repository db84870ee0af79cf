"""Carrying a shipment in Spark's broadcasts."""

import operator
import os
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from mstore._cache import Cache
from mstore._errors import ArgumentError, NotFoundError
from mstore._loader import Loader
from mstore._model import Model, model_from
from mstore._native import Framework, PathLike, native
from mstore._remote import Remote
from mstore._spark.envelope import read, send
from mstore._store import Store
from mstore._transforms import zeros_like
from mstore._version import Ref, Version


@dataclass
class _Sent:
    """What tasks get of one broadcast."""

    id: str
    as_model: bool
    framework: Framework
    #: Where the model is in `source`, or else in the shared store, if there is one.
    ref: str | None = None
    source: Remote | Cache | None = None
    #: Broadcasts, or None where there is nothing to send. Unsplit, `structure` carries the parcels too.
    skeleton: Any = None
    structure: Any = None
    parcels: dict[str, Any] = field(default_factory=dict)

    def broadcasts(self) -> set[Any]:
        return {self.skeleton, self.structure, *self.parcels.values()} - {None}

    def renew(self, sc: Any) -> None:
        """Replaces each broadcast by an equal one.

        An executor that has dropped a Python broadcast goes on handing out the path of its deleted file.
        """
        fresh = {old: send(sc, read(old)) for old in self.broadcasts()}
        self.skeleton, self.structure = fresh.get(self.skeleton), fresh.get(self.structure)
        self.parcels = {name: fresh[old] for name, old in self.parcels.items()}

    def supply(self) -> Callable[[str], bytes]:
        """From the name of a part to its bytes. Nothing is read until it is asked for."""
        enclosed = cache(lambda: read(self.structure))
        return lambda part: read(self.parcels[part]) if part in self.parcels else enclosed()[part]


def _seal_of(source: Remote | Cache, version: Version) -> str:
    if isinstance(source, Remote):
        return source.seal(version)
    # A cache that holds the version may be offline, or riding out an outage.
    try:
        return Store(source.path).seal(version)
    except NotFoundError:
        return source.remote.seal(version)


class ModelBroadcast:
    """Ships a model to every host once, and gives each task its own copy-on-write view of it.

    `cache_dir` is the cache on each host: by default $MSTORE_BROADCAST_CACHE there, else mstore-broadcast-UID in the
    temporary folder. A relative path gives each executor its own. It is a store of mode 700, with models named
    broadcast/ID. A folder that belongs to another user, or has contents and is open to others, is refused. Past
    `cache_bytes` or 32 models, the least recently used go, though the newest stays even if it alone passes the cap.
    Each chunk is checked as it arrives, and a worker hashes a cached model once, and again whenever a segment has
    changed.

    `split=False` sends a small model as one broadcast, whole each time, with the same results.

    `shared_store` is a store at a path that every host sees; then only the model's id is sent, and a module's pickle. A
    model that was opened from that store is not copied. Anything else is saved there under broadcast/shared/, one
    version for each broadcast, until `destroy` removes them; `gc` then frees their bytes.
    """

    def __init__(
        self,
        cache_dir: "PathLike | None" = None,
        split: bool = True,
        *,
        cache_bytes: int = 16 << 30,
        shared_store: "Store | PathLike | None" = None,
    ) -> None:
        self._cache_bytes = operator.index(cache_bytes)
        if self._cache_bytes < 0:
            raise ArgumentError("'cache_bytes' must not be negative")
        self._cache_dir = "" if cache_dir is None else os.fsdecode(cache_dir)
        self._split = split
        self._shared = shared_store if isinstance(shared_store, Store | None) else Store(shared_store)
        self._shared_name = f"broadcast/shared/{uuid.uuid4().hex}"
        self._sent: _Sent | None = None
        self._bytes_sent = 0
        # These stay on the driver.
        self._context: Any = None
        self._shipment: Any = None
        self._unpersisted = False

    def __getstate__(self) -> dict[str, Any]:
        if self._unpersisted and self._sent is not None:
            self._sent.renew(self._context)
            self._unpersisted = False
        return vars(self) | {"_context": None, "_shipment": None}

    @property
    def id(self) -> str:
        """Names the tensors that were broadcast."""
        return self._current().id

    @property
    def bytes_sent(self) -> int:
        """What the last `broadcast` gave Spark to carry, before Spark's compression."""
        return self._bytes_sent

    def broadcast(
        self, sc: Any, model: Any, ref: Ref | None = None, *, framework: Framework = None
    ) -> "ModelBroadcast":
        """Sends a tree, an open model or a torch module, and leaves it as it was. Do not write to it meanwhile.

        A module travels as its tensors and a pickle of the rest, which never enters a store. An open model travels as
        it was saved, with its metadata, files and graph; to send your writes to it, pass `model.tree()`.

        A further call sends only the chunks that have changed, and serves the jobs that start afterwards. Chunks travel
        in Spark broadcasts of about 24 MiB. One is reused while a third of it is still needed, so a new executor
        fetches at most three times the model. Spark's cleaner removes the others.

        With `ref`, `model` is a Remote, a Cache or a remote's location. Then only the seal of that version is sent,
        each host fetches it, and `value` gives an open model whose tensors are of `framework`. A model that was opened
        from a remote goes the same way. Each remote gets a `Cache` in .remotes/ under `cache_dir`, with a cap of
        `cache_bytes` to itself. If you pass a Cache, every host uses its path and cap instead.
        """
        sc = getattr(sc, "sparkContext", sc)
        if not callable(getattr(sc, "broadcast", None)):
            raise ArgumentError(f"broadcast needs a SparkContext first, not a {type(sc).__name__}")
        if isinstance(model, Model) and isinstance(model._home, Remote) and ref is None and self._shared is None:
            model, ref, framework = model._home, model.version, framework or model._framework
        if ref is not None:
            return self._point_at(sc, model if isinstance(model, Cache) else Remote(model), ref, framework)
        if isinstance(model, Remote | Cache) or framework is not None:
            raise ArgumentError("a remote, a cache and 'framework' need a ref, as in broadcast(sc, remote, 'NAME:TAG')")
        skeleton = None
        if (torch := sys.modules.get("torch")) is not None and isinstance(model, torch.nn.Module):
            from mstore._spark.module import take_apart

            skeleton, model = take_apart(model)
        earlier = self._sent if sc is self._context and not self._unpersisted else None
        previous = self._shipment if earlier is not None and earlier.parcels else None
        opened = model if isinstance(model, Model) else None
        if opened is not None:
            opened._handle.will_read_all()
        shipment = native.ShipmentHandle(
            None if opened is None else opened._handle, model if opened is None else None, previous
        )
        sent = _Sent(shipment.id(), opened is not None, None if opened is None else opened._framework)
        try:
            if self._shared is not None:
                sent.ref = self._share(self._shared, shipment, opened)
            size = self._send(sc, sent, shipment, skeleton, {} if earlier is None else earlier.parcels)
        except BaseException:
            for orphan in sent.broadcasts() - (set() if earlier is None else earlier.broadcasts()):
                orphan.destroy()
            raise
        finally:
            shipment.release()
        # An RDD that has run may need the earlier broadcasts again, so they are left to Spark's cleaner.
        self._sent, self._context, self._shipment, self._unpersisted = sent, sc, shipment, False
        self._bytes_sent = size
        return self

    def _point_at(self, sc: Any, source: Remote | Cache, ref: Ref, framework: Framework) -> "ModelBroadcast":
        if self._shared is not None:
            raise ArgumentError("a model in a remote goes through each host's cache; leave out 'shared_store'")
        # So that a framework that does not exist fails here, and not in every task.
        Loader(framework)
        version = source.resolve(ref)
        self._sent = _Sent(version.id, True, framework, f"{version.name}@{_seal_of(source, version)}", source)
        self._context, self._shipment, self._unpersisted, self._bytes_sent = sc, None, False, 0
        return self

    def _share(self, store: Store, shipment: Any, opened: Model | None) -> str:
        if opened is not None and opened.version is not None and opened._path == store.path:
            return f"{opened.version.name}@{shipment.id()}"
        shipment.deliver(store.path, self._shared_name)
        return f"{self._shared_name}@{shipment.id()}"

    def _send(self, sc: Any, sent: _Sent, shipment: Any, skeleton: bytes | None, kept: dict[str, Any]) -> int:
        """Fills in the broadcasts of `sent`, and returns their size."""
        size = 0
        enclosed: dict[str, bytes] = {}
        if self._shared is None:
            enclosed["manifest"] = shipment.pack("manifest")
            for name in shipment.parcels():
                if not self._split:
                    enclosed[name] = shipment.pack(name)
                elif name in kept:
                    sent.parcels[name] = kept[name]
                else:
                    parcel = shipment.pack(name)
                    sent.parcels[name] = send(sc, parcel)
                    size += len(parcel)
        if skeleton is not None and self._split:
            sent.skeleton = send(sc, {"skeleton": skeleton})
            size += len(skeleton)
        elif skeleton is not None:
            enclosed["skeleton"] = skeleton
        if enclosed:
            sent.structure = send(sc, enclosed)
        if "skeleton" in enclosed:
            sent.skeleton = sent.structure
        return size + sum(map(len, enclosed.values()))

    def _current(self) -> _Sent:
        if self._sent is None:
            raise ArgumentError("this ModelBroadcast holds no model: it is new or destroyed; call broadcast first")
        return self._sent

    def _cache_of(self, source: Remote | Cache) -> Cache:
        if isinstance(source, Cache):
            return source
        return Cache(source, native.cache_folder_for(self._cache_dir, source.location), max_bytes=self._cache_bytes)

    def _open(self) -> Model:
        sent = self._current()
        if sent.source is not None and sent.ref is not None:
            return self._cache_of(sent.source).open(sent.ref, framework=sent.framework)
        if self._shared is None or sent.ref is None:
            handle = native.open_cached(self._cache_dir, self._cache_bytes, sent.id, sent.supply())
            return model_from(handle, sent.framework)
        try:
            return self._shared.open(sent.ref, framework=sent.framework)
        except NotFoundError as error:
            raise NotFoundError(f"{error}; shared_store must be the same store at this path on every host") from error

    def value(self, init_gradient: bool = False) -> Any:
        """A new tree, open model or module, whichever was sent. Writes to its tensors reach no other caller.

        `init_gradient` gives each torch parameter that requires one a zeroed `.grad`, in the weights' layout.

        In the BigDL class of the same name, replicas do see each other's writes.
        """
        sent = self._current()
        if sent.as_model and init_gradient:
            raise ArgumentError("an open model has nowhere to keep gradients; call gradients()")
        if sent.as_model:
            return self._open()
        with self._open() as model:
            result = tree = model.tree()
        if sent.skeleton is not None:
            from mstore._spark.module import assemble

            result, tree = assemble(read(sent.skeleton)["skeleton"], tree)
        if init_gradient and sys.modules.get("torch") is not None:
            from mstore._spark.module import add_gradients

            add_gradients(tree)
        return result

    def gradients(self) -> Any:
        """New zeros in the layout of the tree; for a module, a dict by the names of its tensors."""
        with self._open() as model:
            return zeros_like(model.tree())

    def _on_driver(self) -> set[Any]:
        broadcasts = self._current().broadcasts()
        if self._context is None:
            raise ArgumentError("only the driver can unpersist or destroy a ModelBroadcast")
        return broadcasts

    def unpersist(self, blocking: bool = False) -> None:
        """Drops the executors' copies of the broadcasts. An RDD that is made afterwards has them sent again."""
        for broadcast in self._on_driver():
            broadcast.unpersist(blocking)
        self._unpersisted = True

    def destroy(self, blocking: bool = False) -> None:
        """Drops the broadcasts for good, and the versions saved in a shared store. Host caches stay."""
        for broadcast in self._on_driver():
            broadcast.destroy(blocking)
        self._sent = self._context = self._shipment = None
        if self._shared is not None:
            with suppress(NotFoundError):
                self._shared.remove(self._shared_name, all=True)
