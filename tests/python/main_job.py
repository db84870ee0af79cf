"""Saves, imports, loads, inspects, exports, pushes and pulls, in a new environment.

It takes an empty remote, then the words that start the command, if any must.
"""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import mstore

location, *loader = sys.argv[1:]


def command(*arguments):
    program = [*loader, Path(sys.prefix, "bin", "mstore"), "--store", "my models"]
    return subprocess.run([*program, *arguments], stdout=subprocess.PIPE, check=True).stdout


def contents(tree):
    return {name: (tensor.dtype, tensor.tolist()) for name, tensor in tree.items()}


assert Path(mstore.__file__).is_relative_to(sys.prefix)
assert mstore.__version__ == importlib.metadata.version("mstore") == command("--version").split()[-1].decode()

weights = {"body": np.arange(12, dtype=np.float32).reshape(3, 4), "head": np.array([1.5, -2], ml_dtypes.bfloat16)}
store = mstore.Store("my models")
saved = store.save("saved", weights)
assert contents(store.load("saved")) == contents(weights)

report = json.loads(command("inspect", "saved", "--json"))
assert report["id"] == saved.id
assert [(t["name"], t["dtype"], t["shape"]) for t in report["tensors"]] == [
    ("body", "float32", [3, 4]),
    ("head", "bfloat16", [2]),
]

command("export", "saved", "by-command.safetensors")
store.export_model("saved", "by-module.safetensors")
assert Path("by-command.safetensors").read_bytes() == Path("by-module.safetensors").read_bytes()
command("import", "by-module.safetensors", "again")
assert contents(store.load("again", verify=True)) == contents(weights)

# Deflated, so that zlib runs too.
np.savez_compressed("body.npz", body=weights["body"])
assert contents(store.load(store.import_model("body.npz", "body"))) == contents({"body": weights["body"]})
command("verify")

matrix = np.random.default_rng(0).standard_normal(1 << 20, np.float32)
store.save("trained", {"matrix": matrix})
store.push(location, "trained")
host = mstore.Store("host")
host.pull(location, "trained")
matrix[::100] += 1
store.save("trained", {"matrix": matrix})
command("push", location, "trained")
assert host.pull(location, "trained").moved_bytes < matrix.nbytes / 10
np.testing.assert_array_equal(host.load("trained")["matrix"], matrix)
