"""What mstore raises. A failed system call is a plain OSError, with its path."""

import os


class Error(Exception):
    """The base of mstore's own errors."""

    __module__ = "mstore"


class NotFoundError(Error, KeyError):
    """No such store, name, tag, version or tensor."""

    __module__ = "mstore"

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return Exception.__str__(self)


class FormatError(Error):
    """A file is not in a format that mstore knows, or breaks the rules of its format."""

    __module__ = "mstore"


class CorruptError(Error):
    """Something that mstore wrote has been cut short, changed or lost."""

    __module__ = "mstore"


class UnsupportedError(Error):
    """Input that cannot be held: an unknown type, a later format version, or a size past a limit."""

    __module__ = "mstore"


class ConflictError(Error):
    """Another writer came first, the store is busy, or a name is ambiguous."""

    __module__ = "mstore"


class ArgumentError(Error, ValueError):
    """A malformed name or option, or a handle used after it was closed."""

    __module__ = "mstore"


class LossWarning(UserWarning):
    """An import skipped something, or an export could not hold it."""

    __module__ = "mstore"


def from_native(kind: str, message: bytes, code: int, path: bytes) -> Exception:
    if kind == "OSError":
        return OSError(code, os.strerror(code), os.fsdecode(path))
    error: type[Exception] = MemoryError if kind == "MemoryError" else globals()[kind]
    return error(message.decode(errors="replace"))
