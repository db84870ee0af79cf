"""Checks that includes run one way, and that the public headers show no dependency."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODEL = {"base", "tensor", "tree", "model"}
MAY_USE = {
    "base": set(),
    "os": {"base"},
    "tensor": {"base"},
    "tree": {"base", "tensor"},
    "model": MODEL,
    "transform": MODEL | {"os"},
    "graph": MODEL,
    "device": MODEL | {"os"},
    "arena": MODEL | {"os"},
    "store": MODEL | {"os", "arena"},
    "coding": {"base"},
    "net": {"base", "os"},
    "remote": MODEL | {"os", "arena", "store", "coding", "net"},
    "transfer": MODEL | {"os", "arena", "store", "coding", "net", "remote"},
    "sharded": MODEL | {"os", "arena", "store", "coding", "net", "remote", "transfer"},
    "checkpoint": MODEL | {"os", "device", "arena", "store", "net", "remote", "transfer"},
    "hub": MODEL | {"os", "net", "formats"},
    "formats": MODEL | {"os", "graph", "transform"},
    "api": MODEL
    | {"os", "graph", "transform", "arena", "store", "net", "remote", "transfer", "checkpoint", "formats", "hub"},
}


def faults(root: Path) -> list[str]:
    found = []
    for source in sorted((root / "src").rglob("*.?pp")):
        layer = source.relative_to(root / "src").parts[0]
        for used in re.findall(r'#include "(\w+)/', source.read_text()):
            if used not in MAY_USE.get(layer, set()) | {layer, "mstore"}:
                found.append(f"{source.relative_to(root)}: {layer} must not include {used}")
    for header in sorted((root / "include").rglob("*.hpp")):
        for used in re.findall(r'#include ["<](\S*[./]\S*)[">]', header.read_text()):
            if not used.startswith("mstore/"):
                found.append(f"{header.relative_to(root)}: a public header must not include {used}")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(faults(ROOT)) or None)
