"""Loads, verifies, saves into and collects a store, and prints what it saw. It must run under release 1."""

import hashlib
import json
import sys

import numpy as np

import mstore


def fingerprint(tree):
    def described(value):
        if type(value).__name__ == "Tensor":
            value = value.numpy()
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()
        if isinstance(value, mstore.Composite):
            return value.kind, described(value.parts), described(value.attrs)
        if isinstance(value, dict):
            return {key: described(member) for key, member in value.items()}
        return type(value)(map(described, value)) if isinstance(value, list | tuple) else value

    return hashlib.sha256(repr(described(tree)).encode()).hexdigest()


def contents(store):
    """All that each version holds, by its ref."""
    found = {}
    for version in (version for name in store.names() for version in store.log(name)):
        with store.open(version, framework="numpy") as model:
            attached = [model.metadata, dict(model.files), model.graph and model.graph.to_json()]
            found[version.ref] = [version.id, sorted(version.tags), fingerprint([model.tree(), attached])]
    return found


def visit(store):
    before = contents(store)
    assert store.verify().ok
    store.usage()
    for name in store.names():
        store.save(name, [store.load(name, framework="numpy", mode="copy", verify=True), np.arange(len(name))])
        store.derive(f"{name}:v{store.log(name)[1].number}", name, metadata={"visited": True})
    store.save("visitor", {"w": np.arange(9999)}, tags="visited")
    freed_bytes = store.gc().freed_bytes
    assert store.verify().ok
    return {"package": mstore.__file__, "before": before, "after": contents(store), "freed_bytes": freed_bytes}


if __name__ == "__main__":
    print(json.dumps(visit(mstore.Store(sys.argv[1]))))
