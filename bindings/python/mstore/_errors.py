"""What mstore raises. A failed system call is a plain OSError, with its path."""

import os
import sys
import warnings
from types import FrameType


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


class RemoteError(Error):
    """The network or a remote's service failed."""

    def __init__(self, message: str, status: int = 0, code: str = "") -> None:
        super().__init__(message)
        #: HTTP's; 0 if no answer came.
        self.status = status
        #: The service's own, such as "AccessDenied"; empty if it gave none.
        self.code = code


class LossWarning(UserWarning):
    """An import skipped something, an export could not hold it, or a cache or a watch has lost its remote."""


def _first_frame_outside() -> tuple[int, FrameType]:
    """Warnings blame it. Its level counts from the caller."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("mstore."):
        level, frame = level + 1, frame.f_back
    return level, frame


def warn_of_loss(message: str) -> None:
    warnings.warn(message, LossWarning, stacklevel=_first_frame_outside()[0])


def warn_each_time(message: str) -> None:
    """`warnings.warn` would show only the first of the outages that one loop meets."""
    frame = _first_frame_outside()[1]
    module = frame.f_globals.get("__name__", "<string>")
    warnings.warn_explicit(message, LossWarning, frame.f_code.co_filename, frame.f_lineno, module)


def from_native(kind: str, message: bytes, number: int, detail: bytes) -> Exception:
    if kind == "OSError":
        return OSError(number, os.strerror(number), os.fsdecode(detail))
    if kind == "RemoteError":
        return RemoteError(message.decode(errors="replace"), number, detail.decode(errors="replace"))
    error: type[Exception] = MemoryError if kind == "MemoryError" else globals()[kind]
    return error(message.decode(errors="replace"))
