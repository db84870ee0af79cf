"""A leaf made of several tensors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Composite:
    """One logical tensor held as several, such as a sparse or a quantised one."""

    kind: str
    #: Tensors, by name.
    parts: dict[str, Any]
    #: Plain values.
    attrs: dict[str, Any] = field(default_factory=dict)
