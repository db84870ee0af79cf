"""A model's computation graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

from mstore._errors import ArgumentError, FormatError
from mstore._native import PathLike, Strings, listed, native

#: (node, output, version); where one is given, the version may be left out.
Entry: TypeAlias = tuple[int, ...]
Attribute: TypeAlias = int | str | Sequence[int] | Sequence[str]


@dataclass(frozen=True)
class GraphNode:
    """One operator or variable. Each input is (node, output), perhaps with a version.

    - `op`: "null" is a variable: an input or a parameter.
    - `outputs`: hidden ones included. 0 has the graph work it out, and stays only on a Custom node.
    """

    op: str
    name: str
    attrs: Mapping[str, str] = field(default_factory=dict)
    inputs: Sequence[Entry] = field(default_factory=list)
    control_deps: Sequence[int] = field(default_factory=list)
    subgraphs: Sequence["Graph"] = field(default_factory=list)
    outputs: int = 0


@dataclass(frozen=True, kw_only=True)
class GraphSummary:
    """Counts include subgraphs.

    - `inputs`: variables that no parameter feeds.
    - `custom_operators`: the op_types that a runtime must have registered.
    """

    nodes: int
    inputs: list[str]
    outputs: list[str]
    operators: dict[str, int]
    casts: int
    custom_operators: list[str]


def _tagged(value: Attribute) -> tuple[str, Attribute]:
    if isinstance(value, list | tuple):
        return "list_str" if value and isinstance(value[0], str) else "list_int", list(value)
    return "str" if isinstance(value, str) else "int", value


def _packed_node(node: GraphNode) -> dict[str, Any]:
    """A subclass may have further fields, which are no part of the graph."""
    known = {name: value for name, value in vars(node).items() if name in GraphNode.__dataclass_fields__}
    return known | {"subgraphs": [packed(inner) for inner in node.subgraphs]}


class Graph:
    """An immutable graph. Nodes are numbered depth first from the heads, so equal graphs compare equal.

    Nodes that no head needs are dropped. A cycle or a bad index is an error that names the node.
    """

    def __init__(
        self, nodes: Iterable[GraphNode], heads: Iterable[Entry], attrs: Mapping[str, Attribute] | None = None
    ) -> None:
        self._handle = native.graph_from_packed(
            {
                "nodes": [_packed_node(node) for node in nodes],
                "heads": list(heads),
                "attrs": {name: _tagged(value) for name, value in (attrs or {}).items()},
            }
        )

    @staticmethod
    def from_json(text: str | bytes) -> "Graph":
        """Reads MXNet's symbol JSON of any version, and upgrades an old one."""
        try:
            return wrap(native.graph_from_json(text.decode() if isinstance(text, bytes) else text))
        except UnicodeDecodeError as error:
            raise FormatError(f"the symbol is not UTF-8: {error}") from None

    @staticmethod
    def load(path: PathLike) -> "Graph":
        """As `from_json`, from a file."""
        return wrap(native.graph_from_file(path))

    def to_json(self, remove_amp_cast: bool = True) -> str:
        """MXNet's symbol JSON, in MXNet's own layout, as an export writes it. See `without_amp_cast`."""
        return str(self._handle.to_json({"remove_amp_cast": bool(remove_amp_cast)}))

    def save(self, path: PathLike, remove_amp_cast: bool = True) -> None:
        """Writes what `to_json` returns, whole or not at all."""
        self._handle.save(path, {"remove_amp_cast": bool(remove_amp_cast)})

    def to_dot(self) -> str:
        """For Graphviz."""
        return str(self._handle.to_dot())

    @cached_property
    def nodes(self) -> Sequence[GraphNode]:
        """A copy, in which an input always comes before its users."""
        return tuple(
            GraphNode(**node | {"subgraphs": [wrap(self._handle.subgraph(i, k)) for k in range(node["subgraphs"])]})
            for i, node in enumerate(self._handle.nodes())
        )

    @property
    def heads(self) -> list[Entry]:
        """The outputs, each as (node, output, version)."""
        return list(self._handle.heads())

    @property
    def attrs(self) -> dict[str, Attribute]:
        """The graph's own attributes, such as mxnet_version."""
        return dict(self._handle.attrs())

    def summary(self, parameters: Strings = ()) -> GraphSummary:
        """`parameters` are tensor names, such as an open model's; those variables are not inputs."""
        return GraphSummary(**self._handle.summary(listed(parameters)))

    def without_amp_cast(self) -> "Graph":
        """The graph that `to_json` writes by default.

        Each input points past any chain of amp_cast and amp_multicast nodes. A cast stays if it is a head or a control
        dependency, or lies in a subgraph, and Cast always stays. A variable that only fed an unused output of an
        amp_multicast disappears.
        """
        return wrap(self._handle.without_amp_cast())

    def instantiate(self) -> dict[int, Any]:
        """A new instance from `mstore.ops` for each Custom node, by node index. A subgraph gives its own.

        An operator that is not registered raises `NotFoundError`, which names it and its node.
        """
        return dict(self._handle.instantiate())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and bool(self._handle.equals(other._handle))

    def __hash__(self) -> int:
        return hash(tuple(self.heads))

    def __repr__(self) -> str:
        return f"<mstore.Graph, {self.summary().nodes} nodes>"

    def __getstate__(self) -> Any:
        return packed(self)

    def __setstate__(self, state: Any) -> None:
        self._handle = native.graph_from_packed(state)


def wrap(handle: Any) -> Graph:
    graph = Graph.__new__(Graph)
    graph._handle = handle
    return graph


def packed(graph: Graph | None) -> Any:
    """What the native `graph` option takes."""
    if graph is None:
        return None
    if not isinstance(graph, Graph):
        raise ArgumentError(f"a graph must be a mstore.Graph, not {type(graph).__name__}; see Graph.from_json")
    return graph._handle.packed()
