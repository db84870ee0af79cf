"""Objects to records and back, for the native module, which imports this on first need.

A load makes only what is listed here, and the classes that its caller passed. It never looks a name up.
"""

import argparse
import array
import dataclasses
import sys
import warnings
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, MutableSequence
from datetime import date, datetime, time, timedelta, timezone
from enum import Enum
from functools import cache
from importlib.util import find_spec
from pathlib import PosixPath, PurePath, PurePosixPath, PureWindowsPath
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from mstore._errors import ArgumentError, LossWarning, UnsupportedError
from mstore._loader import type_name
from mstore._record import DistinctKey, Form, ModuleRecord, Record
from mstore._torch import records as torch_records

#: These are kept as values, and as a pickled defaultdict's factory.
_CLASSES = {
    type_name(kind): kind
    for kind in (
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        bytearray,
        list,
        tuple,
        dict,
        set,
        frozenset,
        OrderedDict,
        Counter,
    )
}
_CLOCK = ("hour", "minute", "second", "microsecond", "tzinfo")
#: The attributes that give these back, as the arguments of their class.
_ARGUMENTS: dict[type, tuple[str, ...]] = {
    complex: ("real", "imag"),
    range: ("start", "stop", "step"),
    slice: ("start", "stop", "step"),
    date: ("year", "month", "day"),
    time: _CLOCK,
    datetime: ("year", "month", "day", *_CLOCK),
    timedelta: ("days", "seconds", "microseconds"),
}
_PATHS = (PosixPath, PurePosixPath, PureWindowsPath)
#: As in `RecordView::Members`.
_ITEMS, _PAIRS, _STATE = range(3)
_MALFORMED = (TypeError, ValueError, LookupError, ArithmeticError, RuntimeError, OSError)


def _call(kind: type, *args: Any, state: Any = None, contents: Any = None) -> Record:
    # Python 3.13 moved the paths to a private module.
    name = type_name(kind).replace("pathlib._local.", "pathlib.")
    return Record(name, args, state, contents=contents, form="call")


def _is_listed_class(value: Any) -> bool:
    return isinstance(value, type) and _CLASSES.get(type_name(value)) is value


def _order(item: Any) -> tuple[str, Any]:
    """The order of a set changes from run to run, and its id must not."""
    if isinstance(item, frozenset):
        return "frozenset", sorted(map(_order, item))
    if isinstance(item, tuple):
        return "tuple", [_order(part) for part in item]
    if dataclasses.is_dataclass(item) and not isinstance(item, type | Record):
        return f"dataclass {type_name(type(item))}", [_order(part) for part in _fields(item).values()]
    return type_name(type(item)), item if type(item) in (int, str, bytes) else repr(item)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if hasattr(value, field.name)}


def _dataclass_state(value: Any, is_held: Callable[[Any], bool]) -> dict[str, Any]:
    """Its fields, and what `__post_init__` or others have added, since a load does not call that."""
    state = _fields(value)
    added = {name: member for name, member in getattr(value, "__dict__", {}).items() if name not in state}
    if lost := [name for name, member in added.items() if not is_held(member)]:
        message = (
            f"a {type_name(type(value))} is saved without {', '.join(lost)}: no field, and not a value mstore holds"
        )
        warnings.warn(message, LossWarning, stacklevel=2)
    return state | {name: member for name, member in added.items() if name not in lost}


def container_record(value: Any) -> Record | None:
    """For a subclass of dict or tuple. None if it is saved as its base."""
    kind = type(value)
    if kind is Counter:
        return _call(kind, contents=dict(value))
    return _call(kind, contents=list(value)) if type_name(kind) == "torch.Size" else None


def plainer(value: Any, is_held: Callable[[Any], bool]) -> Record | list[Any] | None:
    """What an object is saved as. None if it cannot be."""
    kind = type(value)
    if isinstance(value, Enum):
        return _call(kind, value.value)
    if kind in _ARGUMENTS:
        state = {"fold": 1} if getattr(value, "fold", 0) else None
        return _call(kind, *(getattr(value, name) for name in _ARGUMENTS[kind]), state=state)
    if kind in (set, frozenset):
        return _call(kind, contents=sorted(value, key=_order))
    if kind is deque:
        return _call(kind, *(() if value.maxlen is None else ((), value.maxlen)), contents=list(value))
    if kind in _PATHS:
        return _call(kind, str(value))
    if kind is bytearray:
        return _call(kind, bytes(value))
    if kind is timezone:
        return _call(kind, *value.__getinitargs__())
    if kind is ZoneInfo and value.key is not None:
        return _call(kind, value.key)
    if kind is SimpleNamespace:
        return _call(kind, state=dict(vars(value)))
    if _is_listed_class(value):
        return Record(type_name(value), form="name")
    if dataclasses.is_dataclass(kind) and not hasattr(value, "_parameters"):
        return Record(type_name(kind), state=_dataclass_state(value, is_held))
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return Record(type_name(kind), state=dict(vars(value)))
    # As any mapping is saved as a dict. OmegaConf's lists are such.
    if isinstance(value, MutableSequence) and not isinstance(value, array.array | bytearray | deque):
        return list(value)
    return None


def _distinct(keys: Iterable[Any]) -> list[Any]:
    """Objects that differed only by identity are equal as records, and none may be lost."""
    seen: dict[Any, None] = {}
    for key in keys:
        try:
            usable = key not in seen
        except _MALFORMED:
            usable = False
        seen[key if usable else DistinctKey("mstore.key", (key,))] = None
    return list(seen)


def _only(record: Record, *, args: bool = False, state: bool = False, contents: type | None = None) -> Any:
    """Returns the contents, and refuses a record with a part that would be dropped."""
    if (record.args and not args) or (record.state is not None and not state):
        raise ValueError
    if record.contents is None:
        return contents and contents()
    if contents is None or not isinstance(record.contents, contents):
        raise ValueError
    return record.contents


def _from_arguments(kind: Callable[..., Any]) -> Callable[[Record], Any]:
    def make(record: Record) -> Any:
        _only(record, args=True, state=kind in (time, datetime))
        made = kind(*record.args)
        return made if record.state is None else made.replace(fold=record.state["fold"])

    return make


def _with_attributes(made: Any, record: Record) -> Any:
    vars(made).update(record.state or {})
    return made


def _namespace(kind: type) -> Callable[[Record], Any]:
    def make(record: Record) -> Any:
        _only(record, state=True)
        return _with_attributes(kind(), record)

    return make


def _deque(record: Record) -> deque[Any]:
    first, maxlen = record.args or ((), None)
    if not isinstance(first, list | tuple):
        raise TypeError
    return deque([*first, *_only(record, args=True, contents=list)], maxlen)


def _defaultdict(record: Record) -> defaultdict[Any, Any]:
    (factory,) = record.args or (None,)
    return defaultdict(factory, _only(record, args=True, contents=dict))


def _bytearray(data: Any) -> bytearray:
    # A number would be a size to allocate.
    if not isinstance(data, bytes):
        raise TypeError
    return bytearray(data)


_zones = cache(available_timezones)


def _zone(key: str) -> ZoneInfo:
    # For any other key, ZoneInfo would try to import a package that is named after it.
    if key not in _zones():
        raise KeyError(key)
    return ZoneInfo(key)


def _path(kind: type[PurePath]) -> dict[str, Callable[[Record], Any]]:
    return {f"{module}.{kind.__name__}": _from_arguments(kind) for module in ("pathlib", "pathlib._local")}


_MAKERS: dict[str, Callable[[Record], Any]] = {
    **{type_name(kind): _from_arguments(kind) for kind in (*_ARGUMENTS, timezone)},
    **{name: make for kind in _PATHS for name, make in _path(kind).items()},
    **{f"{module}.WindowsPath": _from_arguments(PureWindowsPath) for module in ("pathlib", "pathlib._local")},
    "argparse.Namespace": _namespace(argparse.Namespace),
    "types.SimpleNamespace": _namespace(SimpleNamespace),
    "builtins.bytearray": _from_arguments(_bytearray),
    "zoneinfo.ZoneInfo": _from_arguments(_zone),
    "builtins.str": _from_arguments(lambda data: str(data, "utf-8", "surrogatepass")),
    "builtins.set": lambda record: set(_distinct(_only(record, contents=list))),
    "builtins.frozenset": lambda record: frozenset(_distinct(_only(record, contents=list))),
    "builtins.dict": lambda record: _only(record, contents=dict),
    "collections.Counter": lambda record: Counter(_only(record, contents=dict)),
    "collections.OrderedDict": lambda record: _with_attributes(
        OrderedDict(_only(record, state=True, contents=dict)), record
    ),
    "collections.defaultdict": _defaultdict,
    "collections.deque": _deque,
}
#: What a load that wants no torch makes of them.
_WITHOUT_TORCH: dict[str, Callable[[Record], Any]] = {
    "torch.Size": lambda record: tuple(_only(record, contents=list)),
    "torch.device": _from_arguments(lambda kind, *index: ":".join([kind, *map(str, index)])),
}


def _has_torch() -> bool:
    return sys.modules["torch"] is not None if "torch" in sys.modules else find_spec("torch") is not None


def _listed(record: Record, for_torch: bool) -> Any:
    if for_torch and torch_records.is_listed(record) and _has_torch():
        return torch_records.restore(record)
    if record.form == "name":
        return _CLASSES.get(record.type, record)
    make = _MAKERS.get(record.type) or _WITHOUT_TORCH.get(record.type)
    return record if make is None else make(record)


def _set_state(made: Any, state: Any) -> None:
    if hasattr(type(made), "__setstate__") and not (dataclasses.is_dataclass(made) and isinstance(state, dict)):
        made.__setstate__(state)
        return
    # A pickle gives the attributes and the slots apart.
    for attributes in state if isinstance(state, tuple) else [state]:
        for name, member in (attributes or {}).items():
            if hasattr(made, "__dict__") and not hasattr(getattr(type(made), name, None), "__set__"):
                vars(made)[name] = member
            else:
                object.__setattr__(made, name, member)


def _fill_new_fields(made: Any) -> None:
    """The class may have gained fields since the save."""
    for field in dataclasses.fields(made):
        if hasattr(made, field.name):
            continue
        if field.default_factory is not dataclasses.MISSING:
            object.__setattr__(made, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(made, field.name, field.default)
        elif field.init:
            raise ValueError(f"it lacks the field {field.name!r}, which has no default")


def _instance(kind: Any, record: Record, made: Any) -> Any:
    """`made` is None, unless something inside the record refers to it."""
    if record.form == "name":
        return kind
    if issubclass(kind, Enum):
        return kind(*record.args)
    if made is None:
        made = kind(*record.args) if record.form == "call" else kind.__new__(kind, *record.args)
    elif record.form == "call":
        made.__init__(*record.args)
    if isinstance(record.contents, dict):
        for key, member in record.contents.items():
            made[key] = member
    elif record.contents:
        made.extend(record.contents)
    if record.state is not None:
        _set_state(made, record.state)
    if dataclasses.is_dataclass(kind):
        _fill_new_fields(made)
    return made


class Restorer:
    """Makes the objects of one load. The native module calls `enter` before a record's parts, and `leave` after."""

    def __init__(self, types: dict[str, type] | None, for_torch: bool) -> None:
        self._types, self._for_torch = types or {}, for_torch
        #: The type of each record that has been entered, and its object if that was needed early.
        self._open: list[list[Any]] = []

    def enter(self, name: str) -> None:
        self._open.append([name, None])

    def leave(self, form: Form, args: list[Any], state: Any, kind: int, keys: list[Any], values: list[Any]) -> Any:
        """`kind` says which part the keys and values are."""
        name, early = self._open.pop()
        contents = values if kind == _ITEMS else dict(zip(_distinct(keys), values, strict=True))
        record = (ModuleRecord if form == "module" else Record)(name, tuple(args), state, form=form)
        if kind == _STATE:
            record.state = contents
        elif contents:
            record.contents = contents
        if name in self._types:
            return self._given(record, early)
        try:
            if name == "mstore.cycle":
                return self._enclosing(record)
            # Some versions of Python pickle an Enum's member so.
            if name == "builtins.getattr" and isinstance(args[0], type) and issubclass(args[0], Enum):
                return args[0][args[1]]
            return _listed(record, self._for_torch)
        except (*_MALFORMED, AttributeError):
            return record

    def _given(self, record: Record, early: Any) -> Any:
        if record.form == "module":
            raise UnsupportedError(
                f"{record.type!r} is a torch module, which 'types' does not make; "
                "build it, and give the record to its load_state_dict"
            )
        try:
            return _instance(self._types[record.type], record, early)
        except Exception as error:
            raise ArgumentError(
                f"the saved {record.type!r} does not fit the class in 'types': {error}; "
                "leave the class out to get a Record"
            ) from error

    def _enclosing(self, cycle: Record) -> Any:
        name, skipped = cycle.args
        kind: Any = self._types[name]
        target = [entry for entry in reversed(self._open) if entry[0] == name][skipped]
        if target[1] is None:
            target[1] = kind.__new__(kind)
        return target[1]
