"""What is released must stay. A line of public_names.txt may be added, or gain a keyword, but never be lost."""

import dataclasses
import importlib
import inspect
import pickle
import pkgutil
from pathlib import Path

import pytest

import mstore

SUBMODULES = [module.name for module in pkgutil.iter_modules(mstore.__path__) if not module.name.startswith("_")]


def signature(function):
    whole = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in whole.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def class_lines(name, kind):
    # What a private base class gives counts as the class's own.
    owners = [kind, *(base for base in kind.__mro__ if base.__module__.startswith("mstore._"))]
    members = {member: value for owner in reversed(owners) for member, value in vars(owner).items()}
    bases = [base.__name__ for base in kind.__bases__ if base not in (object, *owners)]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    yield f"class {name}({', '.join(bases)})"
    if fields and not kind.__dataclass_params__.init:
        yield from (f"{name}.{field}" for field in fields)
    for member, value in sorted(members.items()):
        value = getattr(value, "__func__", value)
        if member == "__init__" and value.__name__ == member:
            if signature(value) != "()":
                yield f"{name}{signature(value)}"
        elif member not in fields and (member[0] != "_" or member in ("__enter__", "__getitem__")):
            yield f"{name}.{member}{signature(value) if inspect.isfunction(value) else ''}"


def module_lines(module):
    members = {member: getattr(module, member) for member in module.__all__}
    offered = {name for name in vars(module) if not name.startswith("_")}
    assert offered - set(SUBMODULES if module is mstore else ()) == set(module.__all__)
    for member in sorted(module.__all__):
        name, value = f"{module.__name__}.{member}", members[member]
        assert name.startswith(value.__module__) and pickle.loads(pickle.dumps(value)) is value
        yield from class_lines(name, value) if inspect.isclass(value) else [name + signature(value)]


def public_lines():
    modules = [mstore, *(importlib.import_module(f"mstore.{name}") for name in SUBMODULES)]
    return [line for module in modules for line in module_lines(module)]


def test_the_names_and_signatures_are_the_released_ones():
    assert public_lines() == Path(__file__).with_name("public_names.txt").read_text().splitlines()


def test_handles_have_no_public_constructor_or_attribute_of_their_own(store, tmp_path):
    with store.writer("m") as writer:
        pass
    for handle in writer, store.open("m"), writer.version, store.watch("m"):
        with pytest.raises(TypeError, match="comes from"):
            type(handle)()
    cache = mstore.Cache(tmp_path / "remote", tmp_path / "cache")
    for handle in writer, store.open("m"), store, store.watch("m"), cache, cache.remote, mstore.spark.ModelBroadcast():
        assert [name for name in vars(handle) if not name.startswith("_")] == []


def test_pickles_name_no_private_module(store):
    graph = mstore.Graph([mstore.GraphNode("null", "x")], [(0, 0)])
    version = store.save("m", {}, graph=graph)
    values = [store, version, graph, store.usage(), store.diff("m", "m"), store.verify()]
    pickled = pickle.dumps([store.open("m"), *values])
    assert b"mstore._" not in pickled
    assert pickle.loads(pickled)[1:] == values
