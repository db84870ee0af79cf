"""Files that transformers can open, with no folder: nothing needs to be writable, and nothing can be left behind."""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from transformers.utils import hub

#: It exists, has no file of a model's, and means the same in a forked child.
_FOLDER = "/proc/self/fd"


class MemoryFile(str):
    """The path of a file in memory, which lasts as long as this string.

    A tokenizer that reads its vocabulary again when it is saved thereby keeps it.
    """

    name: str

    def __new__(cls, name: str, data: bytes) -> "MemoryFile":
        descriptor = os.memfd_create("mstore")
        path = super().__new__(cls, f"{_FOLDER}/{descriptor}")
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
        return str, (f"{_FOLDER}/{self.name}",)


class _Served:
    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.opened: dict[str, MemoryFile] = {}

    def find(self, name: str) -> MemoryFile | None:
        # Lacking tokenizer.json, transformers lists a folder for this one, whatever the class calls its own.
        if name not in self.files and name.endswith(".model") and "tokenizer.json" not in self.files:
            name = "tokenizer.model"
        if name in self.files and name not in self.opened:
            self.opened[name] = MemoryFile(name, self.files[name])
        return self.opened.get(name)


_served: ContextVar[_Served | None] = ContextVar("served", default=None)


@cache
def _answer_for_folder() -> None:
    """transformers finds every file through this one function. Other paths pass through as they are."""
    original = hub.cached_files

    def cached_files(path_or_repo_id: Any, filenames: list[str], *arguments: Any, **options: Any) -> Any:
        if (served := _served.get()) is None or path_or_repo_id != _FOLDER:
            return original(path_or_repo_id, filenames, *arguments, **options)
        names = [os.path.join(options.get("subfolder") or "", name) for name in filenames]
        found = [path for name in names if (path := served.find(name)) is not None]
        return found or original(path_or_repo_id, filenames, *arguments, **options)

    hub.cached_files = cached_files


@contextmanager
def served(files: Mapping[str, bytes]) -> Iterator[str]:
    """A folder in which this thread's calls of transformers find these files."""
    _answer_for_folder()
    token = _served.set(_Served(files))
    try:
        yield _FOLDER
    finally:
        _served.reset(token)
