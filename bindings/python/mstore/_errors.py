"""What mstore raises. A failed system call is a plain OSError, with its path."""

import os
import sys
import warnings


class Error(Exception):
    """The base of mstore's own errors."""


class NotFoundError(Error, KeyError):
    """No such store, name, tag, version or tensor."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)


class FormatError(Error):
    """A file is not in a format that mstore knows, or breaks the rules of its format."""


class CorruptError(Error):
    """Something that mstore wrote has been cut short, changed or lost."""


class UnsupportedError(Error):
    """Input that cannot be held: an unknown type, a later format version, or a size past a limit."""


class ConflictError(Error):
    """Another writer came first, the store is busy, or a name is ambiguous."""


class ArgumentError(Error, ValueError):
    """A malformed name or option, or a handle used after it was closed."""


class LossWarning(UserWarning):
    """An import skipped something, or an export could not hold it."""


def warn_of_loss(message: str) -> None:
    """Blames the first line outside the package."""
    level, frame = 1, sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("mstore."):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, LossWarning, stacklevel=level)


def from_native(kind: str, message: bytes, code: int, path: bytes) -> Exception:
    if kind == "OSError":
        return OSError(code, os.strerror(code), os.fsdecode(path))
    error: type[Exception] = MemoryError if kind == "MemoryError" else globals()[kind]
    return error(message.decode(errors="replace"))
