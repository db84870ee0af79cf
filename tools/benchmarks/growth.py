"""Ten times as many of each thing that can be many should cost at most about twelve times as much.

A scene fills a folder with `count` of its thing, and returns the calls to time, by name.
"""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count as counter
from pathlib import Path
from typing import Any

import numpy as np
from measuring import RUNS, SCALE, interleave, row, timed

import mstore

Calls = dict[str, Callable[[], Any]]
UNIQUE = counter()
#: What is many, the smaller count, and the scene.
SCENES: list[tuple[str, int, Callable[[Path, int], Calls]]] = []


def scene(things: str, count: int) -> Callable[[Callable[[Path, int], Calls]], None]:
    return lambda prepare: SCENES.append((things, count, prepare))


def fresh(size: int = 4) -> Any:
    return np.full(size, next(UNIQUE))


def fresh_path(folder: Path, suffix: str = "") -> Path:
    return folder / f"new{next(UNIQUE)}{suffix}"


def command(store: mstore.Store, *words: str) -> Callable[[], Any]:
    return partial(subprocess.run, ["mstore", "--store", store.path, *words], stdout=subprocess.DEVNULL, check=True)


def verify_without(store: mstore.Store, segment: str) -> None:
    os.rename(segment, aside := f"{store.path}.lost")
    assert not store.verify().ok
    os.rename(aside, segment)


def upkeep(store: mstore.Store) -> Calls:
    return {"verify": store.verify, "usage": store.usage, "gc": store.gc}


@scene("tensor names", 1000)
def tensor_names(folder: Path, count: int) -> Calls:
    store = mstore.Store(folder / "store")
    tree = {f"layers.{i // 8}.experts.{i % 8}.w": fresh() for i in range(count)}
    store.save("flat", tree)
    store.save("nested", {name: [{"w": tensor}] for name, tensor in tree.items()})
    model, some, globs = store.open("flat"), list(tree)[::8], [f"*.{i}.experts.*" for i in range(0, count // 8, 2)]
    derive = partial(store.derive, name="derived")
    return {
        "select by name": lambda: store.load("flat", select=some),
        "select by glob": lambda: store.load("flat", select=globs),
        "verify by name": lambda: model.verify(some),
        "derive, replacing": lambda: derive("flat", tensors={name: fresh() for name in some}),
        "derive, deleting": lambda: derive("flat", delete=some),
        "derive, adding": lambda: derive("flat", tensors={f"new/{name}": fresh() for name in some}),
        "derive, adding in nested dicts": lambda: derive("nested", tensors={f"{name}/0/b": fresh() for name in some}),
        "diff": lambda: store.diff("flat", "nested"),
        "export": lambda: store.export_model("flat", fresh_path(folder, ".safetensors")),
        "inspect": command(store, "inspect", "flat"),
        "inspect with filters": command(store, "inspect", "flat", "--all", *(f"--filter={name}" for name in some)),
    }


@scene("attached files", 200)
def attached_files(folder: Path, count: int) -> Calls:
    store, files = mstore.Store(folder / "store"), {f"notes/{i}.txt": fresh().tobytes() for i in range(count)}
    store.save("m", {"w": fresh()}, files=files)
    model, exported = store.open("m"), folder / "exported"
    (exported / "notes").mkdir(parents=True)
    store.export_model(store.save("bare", {"w": fresh()}), exported / "model.safetensors")
    for name, data in files.items():
        (exported / name).write_bytes(data)
    return {
        "save": lambda: store.save("again", {"w": fresh()}, files=files),
        "derive": lambda: store.derive("m", "derived", files={f"more/{name}": data for name, data in files.items()}),
        "read each": lambda: [model.files[name] for name in files],
        "import by name": lambda: store.import_model(exported, "imported", select=["*.safetensors", *files]),
    }


@scene("metadata keys", 2000)
def metadata_keys(folder: Path, count: int) -> Calls:
    store, metadata = mstore.Store(folder / "store"), {f"key{i}": str(i) for i in range(count)}
    store.save("m", {"w": fresh()}, metadata=metadata)
    return {
        "derive": lambda: store.derive("m", "derived", metadata=metadata | {"new": next(UNIQUE)}),
        "diff": lambda: store.diff("m", "m"),
        "export": lambda: store.export_model("m", fresh_path(folder, ".safetensors")),
    }


@scene("model names", 60)
def model_names(folder: Path, count: int) -> Calls:
    store = mstore.Store(folder / "store")
    store.save("base", {f"layers.{i}": fresh(64) for i in range(100)})
    for i in range(count):
        store.derive("base", f"user/{i}", metadata={"user": i})
    shared = store.open("base").locate("layers.0")[0]
    return upkeep(store) | {
        "verify with shared damage": lambda: verify_without(store, shared),
        "names": store.names,
        "ls": command(store, "ls"),
        "inspect": command(store, "inspect", "base"),
    }


@scene("tagged versions", 25)
def versions(folder: Path, count: int) -> Calls:
    store, fixed = mstore.Store(folder / "store"), fresh(1024)
    saved = [
        store.save("m", {"fixed": fixed, "w": fresh()}, tags=[f"t{i}.{k}" for k in range(20)]) for i in range(count)
    ]
    store.copy(saved, mirror := folder / "mirror")
    return upkeep(store) | {
        "log": lambda: store.log("m"),
        "open by id": lambda: store.open(f"m@{saved[0].id}"),
        "inspect": command(store, "inspect", "m"),
        "copy all": lambda: store.copy(saved, fresh_path(folder)),
        "copy all again": lambda: store.copy(saved, mirror),
        "prune, keeping all": lambda: store.prune("m", keep=1),
    }


@scene("tags", 1000)
def tags(folder: Path, count: int) -> Calls:
    store, names = mstore.Store(folder / "store"), [f"tag{i}" for i in range(count)]
    store.save("m", [fresh()], tags=names)
    return {
        "save, moving all": lambda: store.save("m", [fresh()], tags=names),
        "add one": lambda: store.tag("m", f"new{next(UNIQUE)}"),
        "resolve": lambda: store.resolve("m:tag0"),
        "log": lambda: store.log("m"),
        "copy": lambda: store.copy("m", fresh_path(folder)),
    }


@scene("segments", 9)
def segments(folder: Path, count: int) -> Calls:
    store, tree = mstore.Store(folder / "store"), {f"w{i}": fresh(16 << 10) for i in range(count)}
    for name, tensor in tree.items():
        store.save("parts", {name: tensor})
    store.save("m", tree)
    return {
        "open": lambda: store.open("m"),
        "load": lambda: store.load("m"),
        "derive": lambda: store.derive("m", "derived", metadata={"new": next(UNIQUE)}),
        "copy": lambda: store.copy("m", fresh_path(folder)),
    } | upkeep(store)


def rows(scratch: Path) -> Iterator[dict[str, Any]]:
    for things, count, prepare in SCENES:
        folder, few = scratch / "growth", max(int(count * SCALE), 1)
        sizes = {"one": prepare(folder / "one", few), "ten": prepare(folder / "ten", 10 * few)}
        for name in sizes["one"]:
            cases = {size: lambda call=calls[name]: timed(call)[0] for size, calls in sizes.items()}
            times = interleave(cases, min(RUNS, 3))
            yield row(f"{10 * count:,} {things}, {name}", times["ten"], f"{count:,}", times["one"], 1 / 12)
        del sizes
        shutil.rmtree(folder)
