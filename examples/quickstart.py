"""Imports a model, saves a fine-tune of it, shows what several readers cost, and moves both through a remote.

Usage: python quickstart.py SCRATCH_FOLDER [MODEL]
"""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import mstore

MIB = 1 << 20
READERS = 4


def generate_model(folder: Path) -> Path:
    """A small transformer's weights, as a safetensors file."""
    random = np.random.default_rng(0)
    shapes = {"embedding.weight": (16000, 512)}
    for layer in range(8):
        for part, shape in {"attention": (512, 1536), "up": (512, 2048), "down": (2048, 512)}.items():
            shapes |= {f"layers.{layer}.{part}.weight": shape, f"layers.{layer}.{part}.bias": shape[1:]}
    tensors = {name: random.standard_normal(shape, np.float32) / 50 for name, shape in shapes.items()}
    mstore.save_file(tensors, folder / "generated.mstore")
    return Path(mstore.convert(folder / "generated.mstore", folder / "model.safetensors")[0])


def fine_tune(store: mstore.Store) -> None:
    """Changes the last few float tensors in place. The store's copy, and other readers, are untouched."""
    with store.open("base", framework="numpy") as base:
        tree = base.tree()
        for name in [name for name in base if "float" in base.info(name).dtype][-4:]:
            np.multiply(base[name], 1.01, out=base[name], casting="unsafe")
        version = store.save("tuned", tree, metadata=base.metadata, files=base.files)
    print(f"{version.ref} added {version.bytes_added / MIB:.1f} MiB")


def memory(pid: int) -> dict[str, int]:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]
    return {line.split(":")[0]: int(line.split()[1]) * 1024 for line in lines}


def serve(path: str, ref: str) -> None:
    """A reader process: on a line of input it reads every byte, and then stays until its input ends."""
    print(flush=True)
    input()
    with mstore.Store(path).open(ref, framework="numpy") as model:
        tensors = list(model.values())
    for tensor in tensors:
        np.max(tensor.view(f"u{min(tensor.itemsize, 8)}"), initial=0)
    print(flush=True)
    sys.stdin.read()


def measure_readers(store: mstore.Store) -> None:
    refs = ["base", "tuned"] * (READERS // 2)
    commands = [[sys.executable, __file__, "--serve", store.path, ref] for ref in refs]
    readers: list[Any] = [
        subprocess.Popen(c, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) for c in commands
    ]
    for reader in readers:
        reader.stdout.readline()
    before = [memory(reader.pid) for reader in readers]
    for reader in readers:
        reader.stdin.write(b"\n")
        reader.stdout.readline()
    total = 0
    for ref, reader, start in zip(refs, readers, before, strict=True):
        share, private = (memory(reader.pid)[field] - start[field] for field in ("Pss", "Anonymous"))
        total += share
        print(
            f"process {reader.pid} read {ref:5}: its share is {share / MIB:6.1f} MiB, {private / MIB:.1f} MiB private"
        )
    for reader in readers:
        reader.communicate()
    size = store.open("base").sizes().logical_bytes
    print(f"together {total / MIB:.1f} MiB (PSS), where a copy each would take {READERS * size / MIB:.1f} MiB")


def run(*command: str | Path) -> None:
    print("\n$", *command, flush=True)
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit(1)


def move(store: mstore.Store, folder: Path) -> None:
    """A folder stands in for a bucket, and a second store for another host."""
    run("mstore", "--store", store.path, "push", folder / "remote", "base", "tuned")
    run("mstore", "--remote", folder / "remote", "ls")
    for name in ("base", "tuned"):
        run("mstore", "--store", folder / "second", "pull", folder / "remote", name)


def main(folder: str, source: str | None = None) -> None:
    store = mstore.Store(Path(folder) / "store")
    run("mstore", "--store", store.path, "import", source or generate_model(Path(folder)), "base")
    fine_tune(store)
    run("mstore", "--store", store.path, "inspect", "tuned")
    run("mstore", "--store", store.path, "du")
    print()
    measure_readers(store)
    run("perl", Path(__file__).with_name("read.pl"), store.path, "tuned")
    move(store, Path(folder))


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(*sys.argv[2:])
    else:
        main(*sys.argv[1:])
