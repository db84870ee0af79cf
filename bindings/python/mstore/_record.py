"""An object as inert data."""

from collections.abc import Hashable, Iterator, KeysView, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, TypeAlias

Form: TypeAlias = Literal["object", "call", "name", "module"]


@dataclass(eq=False, repr=False)
class Record:
    """An object whose class a load was not given in `types`. Nothing was imported or called to make it.

    It can be saved again, and be a key. `record[key]` looks in its contents, or else in its state.
    Records are equal if their parts are, and tensors count as equal only if they are one object.
    """

    #: The module and the name of its class or function, as in "argparse.Namespace".
    type: str
    #: What the class or function would be given. For an Enum, the member's value.
    args: tuple[Any, ...] = ()
    #: Most often a dict of attributes. For a dataclass, its fields.
    state: Any = None
    _: KW_ONLY
    #: What it holds, if it is like a list or a dict.
    contents: list[Any] | dict[Any, Any] | None = None
    #: "object" is made without calling its class, "call" by calling `type`, and "name" is the class or function
    #: itself. "module" is a torch module: `state` is its state dict, and `args[0]` its other attributes.
    form: Form = "object"

    def _members(self) -> Any:
        return self.contents or (self.state if isinstance(self.state, dict) else {})

    def keys(self) -> KeysView[Any]:
        """With these, `dict(record)` and `**record` work."""
        return dict.fromkeys(self._members()).keys()

    def __getitem__(self, key: Any) -> Any:
        return self._members()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._members()

    def __iter__(self) -> Iterator[Any]:
        yield from self._members()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and _frozen(self) == _frozen(other)

    def __hash__(self) -> int:
        return hash(_frozen(self))

    def __repr__(self) -> str:
        parts = {"args": self.args or None, "state": self.state, "contents": self.contents}
        shown = "".join(f", {name}={part!r}" for name, part in parts.items() if part is not None)
        return f"mstore.Record({self.type!r}{shown}{'' if self.form == 'object' else f', form={self.form!r}'})"


class ModuleRecord(Record, Mapping[str, Any]):
    """Serves as its state dict, so `load_state_dict` takes a file of either."""

    def __len__(self) -> int:
        return len(self._members())


class DistinctKey(Record):
    """Stands for `args[0]` as a key, where that has no hash or equals another key. A save puts it back."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


def _frozen(value: Any) -> object:
    if isinstance(value, Record):
        parts = tuple(value.args), value.state, value.contents or None
        return Record, value.type, value.form == "name", _frozen(parts)
    if isinstance(value, dict):
        return dict, frozenset((_frozen(key), _frozen(member)) for key, member in value.items())
    if isinstance(value, list | tuple):
        return isinstance(value, list), *map(_frozen, value)
    if isinstance(value, set | frozenset):
        return frozenset(map(_frozen, value))
    if hasattr(value, "__dlpack__"):
        return id, id(value)
    return value if isinstance(value, Hashable) else (type(value), repr(value))
