"""Each host's cache of broadcast models: an ordinary store, with one name for each model id."""

import fcntl
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mstore._errors import ArgumentError, CorruptError, Error, FormatError, NotFoundError
from mstore._model import Model
from mstore._native import Framework, native
from mstore._store import Store

PREFIX = "broadcast/"
#: Every fill looks at every name, so their number has a cap as well.
MOST_MODELS = 32
_ATTEMPTS = 3

#: Gives a manifest, and a function from a parcel's name to its bytes.
Supply = Callable[[], tuple[bytes, Callable[[str], bytes]]]

#: For each cache, the state of its segments, and the ids that this process has verified in that state.
_verified: dict[Path, tuple[object, set[str]]] = {}


def deliver(store: Store, name: str, supply: Supply) -> None:
    """Commits a model, fetching only the parcels with chunks that the store lacks or holds damaged."""
    manifest, fetch = supply()
    delivery = native.DeliveryHandle(store.path, name, manifest)
    try:
        while parcel := delivery.advance():
            delivery.offer(fetch(parcel))
    finally:
        delivery.close()


class HostCache:
    def __init__(self, directory: str | None, most_bytes: int) -> None:
        default = Path(tempfile.gettempdir(), f"mstore-broadcast-{os.geteuid()}")
        chosen = directory or os.environ.get("MSTORE_BROADCAST_CACHE") or default
        self._path = Path(chosen).expanduser().absolute()
        self._store = Store(self._path)
        self._most_bytes = most_bytes

    def open(self, model_id: str, framework: Framework, supply: Supply) -> Model:
        """The model on a private mapping. It is fetched first if it is missing or damaged."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._make_private()
                if (model := self._find(model_id, framework)) is None:
                    model = self._fill(model_id, framework, supply)
                self._mark_used(model_id)
            except (FileNotFoundError, NotFoundError, FormatError):
                # Something is wiping the directory.
                if not attempts_left:
                    raise
                time.sleep(0.2)
            else:
                break
        assert model is not None
        return model

    def _make_private(self) -> None:
        self._path.mkdir(0o700, parents=True, exist_ok=True)
        status = self._path.stat()
        if status.st_uid != os.geteuid() or self._path.lstat().st_uid not in (0, os.geteuid()):
            raise ArgumentError(f"the cache {str(self._path)!r} belongs to another user; choose another cache_dir")
        if not status.st_mode & 0o077:
            return
        if not any(self._path.iterdir()):
            self._path.chmod(0o700)
        elif self._path.stat().st_mode & 0o077:
            raise ArgumentError(
                f"the cache {str(self._path)!r} is open to other users; chmod it to 700, or choose a new directory"
            )

    def _find(self, model_id: str, framework: Framework) -> Model | None:
        try:
            state = self._segment_state()
            known_state, ids = _verified.get(self._path, (None, set()))
            ids = ids if known_state == state else set()
            model = self._store.open(f"{PREFIX}{model_id}@{model_id}", framework=framework, verify=model_id not in ids)
        except (FileNotFoundError, NotFoundError, CorruptError, FormatError):
            return None
        _verified[self._path] = state, ids | {model_id}
        return model

    def _segment_state(self) -> object:
        statuses = map(Path.stat, (self._path / "arena").iterdir())
        return frozenset((status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        # The kernel releases it if the worker is killed.
        descriptor = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)

    def _fill(self, model_id: str, framework: Framework, supply: Supply) -> Model:
        with self._locked():
            if (model := self._find(model_id, framework)) is not None:
                return model
            # Before eviction, so that the chunks of older models can be reused.
            deliver(self._store, PREFIX + model_id, supply)
            self._mark_used(model_id)
            try:
                self._evict(model_id)
            except (Error, OSError) as error:
                warnings.warn(f"the cache {str(self._path)!r} could not be trimmed: {error}", stacklevel=1)
            _verified[self._path] = self._segment_state(), {model_id}
            return self._store.open(PREFIX + model_id, framework=framework)

    def _stamp(self, model_id: str) -> Path:
        return self._path / "used" / model_id

    def _mark_used(self, model_id: str) -> None:
        stamp, now = self._stamp(model_id), time.time_ns()
        stamp.parent.mkdir(exist_ok=True)
        stamp.touch()
        os.utime(stamp, ns=(now, now))

    def _last_use(self, model_id: str) -> int:
        with suppress(FileNotFoundError):
            return self._stamp(model_id).stat().st_mtime_ns
        return 0

    def _evict(self, keep: str) -> None:
        """Running tasks are safe, since their mappings outlive `remove` and `gc`."""
        cached = {name.removeprefix(PREFIX) for name in self._store.names() if name.startswith(PREFIX)}
        others = sorted((name for name in cached - {keep} if name.isalnum()), key=self._last_use, reverse=True)
        # A worker that was killed while filling leaves its part here.
        if any((self._path / "tmp").iterdir()):
            self._store.gc()
        while others and (len(others) >= MOST_MODELS or self._store.usage().stored_bytes > self._most_bytes):
            oldest = others.pop()
            self._store.remove(PREFIX + oldest, all=True)
            self._stamp(oldest).unlink(missing_ok=True)
            self._store.gc()
