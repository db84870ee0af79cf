"""Real folders, for the library calls that can do with nothing else."""

import fcntl
import glob
import os
import shutil
import tempfile
import weakref
import zlib
from contextlib import suppress
from pathlib import Path

from mstore._errors import UnsupportedError

#: A container whose root is read-only can still write here.
_SHARED_MEMORY = "/dev/shm"


class ScratchFolder:
    """It goes with this object. It is locked until then, so one that a killed process left goes with the next."""

    def __init__(self) -> None:
        try:
            self.path, lock = _make_in(tempfile.gettempdir())
        except OSError as error:
            try:
                self.path, lock = _make_in(_SHARED_MEMORY)
            except OSError:
                raise UnsupportedError(
                    f"the library needs a folder for this model's settings, and neither a temporary one ({error}) nor "
                    f"{_SHARED_MEMORY} can be written; set TMPDIR to one that can"
                ) from error
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())

    def __enter__(self) -> Path:
        return self.path

    def __exit__(self, *_: object) -> None:
        self.remove()


def _make_in(parent: str) -> tuple[Path, int]:
    # Hosts that share a folder may not see each other's locks.
    prefix = f"mstore-scratch-{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    for path in glob.glob(os.path.join(glob.escape(parent), f"{prefix}*")):
        with suppress(OSError):
            _remove_if_abandoned(path)
    while True:
        path = tempfile.mkdtemp(prefix=prefix, dir=parent)
        # Until it is locked, another process may take it for abandoned.
        with suppress(FileNotFoundError):
            lock = os.open(path, os.O_DIRECTORY)
            with suppress(OSError):  # Where nothing can be locked, nothing is taken for abandoned.
                fcntl.flock(lock, fcntl.LOCK_SH)
            if os.path.isdir(path):
                return Path(path), lock
            os.close(lock)


def _remove_if_abandoned(path: str) -> None:
    lock = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        if os.fstat(lock).st_uid == os.geteuid():
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
    finally:
        os.close(lock)


def _remove(path: Path, lock: int, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)
