"""Files that transformers can open, with no folder: nothing needs to be writable, and nothing can be left behind."""

import ctypes
import os
import weakref
from collections.abc import Mapping
from functools import cache
from typing import Any

from transformers.utils import hub

#: It means the same in a forked child.
_DESCRIPTORS = "/proc/self/fd"
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)


def _memory_descriptor() -> int:
    """A Python that was built for an old C library, as conda's is, has no `os.memfd_create`."""
    descriptor: int = _libc.memfd_create(b"mstore", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


class MemoryFile(str):
    """The path of a file in memory, which lasts as long as this string.

    A tokenizer that reads its vocabulary again when it is saved thereby keeps it.
    """

    name: str

    def __new__(cls, name: str, data: bytes) -> "MemoryFile":
        descriptor = _memory_descriptor()
        path = super().__new__(cls, f"{_DESCRIPTORS}/{descriptor}")
        weakref.finalize(path, os.close, descriptor).atexit = False
        path.name = name
        with open(descriptor, "wb", closefd=False) as file:
            file.write(data)
        return path

    def endswith(self, suffix: Any, *span: Any) -> bool:
        """transformers tells a vocabulary's format by this."""
        return self.name.endswith(suffix, *span)

    def __deepcopy__(self, memo: object) -> "MemoryFile":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # The descriptor means something else in another process.
        return str, (f"{_DESCRIPTORS}/{self.name}",)


class MemoryFolder(str):
    """A path at which transformers finds these files, for as long as this string lasts."""

    files: Mapping[str, bytes]

    def __new__(cls, files: Mapping[str, bytes]) -> "MemoryFolder":
        _answer_for_folders()
        # transformers wants a real folder, and this one has no file of a model's.
        descriptor = os.open(os.path.dirname(__file__), os.O_PATH | os.O_DIRECTORY)
        path = super().__new__(cls, f"{_DESCRIPTORS}/{descriptor}")
        weakref.finalize(path, os.close, descriptor).atexit = False
        path.files = files
        _folders[str(path)] = path
        return path

    def file(self, name: str) -> MemoryFile | None:
        # Lacking tokenizer.json, transformers lists a folder for this one, whatever the class calls its own.
        if name not in self.files and name.endswith(".model") and "tokenizer.json" not in self.files:
            name = "tokenizer.model"
        return MemoryFile(name, self.files[name]) if name in self.files else None

    def __deepcopy__(self, memo: object) -> "MemoryFolder":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("",)


_folders: "weakref.WeakValueDictionary[str, MemoryFolder]" = weakref.WeakValueDictionary()


@cache
def _answer_for_folders() -> None:
    """transformers finds every file through this one function. Other paths pass through as they are."""
    original = hub.cached_files

    def cached_files(path_or_repo_id: Any, filenames: list[str], *arguments: Any, **options: Any) -> Any:
        found = []
        if (folder := _folders.get(str(path_or_repo_id))) is not None:
            names = [os.path.join(options.get("subfolder") or "", name) for name in filenames]
            found = [path for name in names if (path := folder.file(name)) is not None]
        return found or original(path_or_repo_id, filenames, *arguments, **options)

    hub.cached_files = cached_files
