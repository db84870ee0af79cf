"""Spark broadcasts that a worker can read again and again without keeping them.

`Broadcast.value` keeps what it unpickles for as long as the worker lives, which would cost each worker a copy
of the model. It keeps nothing if unpickling raises, so an envelope hands its contents over in an exception.
"""

import threading
from typing import Any

_reading = threading.local()


class _Opened(BaseException):
    """Its one argument is the contents."""


def _open(contents: Any) -> Any:
    if getattr(_reading, "active", False):
        raise _Opened(contents)
    # With spark.io.encryption.enabled, a worker unpickles every broadcast before its task starts.
    return contents


class _Envelope:
    def __init__(self, contents: Any) -> None:
        self._contents = contents

    def __reduce__(self) -> tuple[Any, ...]:
        return _open, (self._contents,)


def send(sc: Any, contents: Any) -> Any:
    return sc.broadcast(_Envelope(contents))


def read(broadcast: Any) -> Any:
    _reading.active = True
    try:
        return broadcast.value
    except _Opened as opened:
        return opened.args[0]
    finally:
        _reading.active = False
