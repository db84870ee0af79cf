"""Small files that stand where a library expects a checkpoint, and name the version that holds it."""

import json
import os
import uuid
from dataclasses import dataclass
from pathlib import Path

from mstore._errors import FormatError
from mstore._version import Version

_START = b'{"mstore": '
_MOST_BYTES = 1 << 16
_TEMPORARY = ".mstore-"


@dataclass(frozen=True)
class Pointer:
    ref: str
    #: False while the checkpoint is being written. `ref` is then the one before it.
    finished: bool = True

    def encode(self) -> bytes:
        return json.dumps({"mstore": self.ref} | ({} if self.finished else {"finished": False})).encode() + b"\n"


def pinned(version: Version) -> str:
    """By id alone, since another store or a remote may number it otherwise."""
    return f"{version.name}@{version.id}"


def read(path: Path) -> Pointer | None:
    """None if there is no such file, or it is of another kind."""
    if not os.path.isfile(path):
        return None
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES)
    if not data.startswith(_START):
        return None
    try:
        fields = json.loads(data)
        if not isinstance(fields["mstore"], str):
            raise ValueError("it has no ref")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"'{path}' should name a version, and is damaged ({error}); give the ref instead") from None
    return Pointer(fields["mstore"], fields.get("finished", True))


def temporary_beside(path: Path) -> Path:
    """No library takes it for a checkpoint."""
    return path.with_name(_TEMPORARY + uuid.uuid4().hex)


def temporaries_in(folder: Path) -> list[Path]:
    return list(folder.glob(_TEMPORARY + "[0-9a-f]" * 32))


def write_file(path: Path, data: bytes) -> None:
    """Whole or not at all, and durably, since the version that the old file named may be removed next."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_beside(path)
    try:
        with temporary.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
