"""What the tests of remotes share."""

import re
from pathlib import Path

import numpy as np

MIB = 1 << 20


def noise(size, seed):
    """Bytes that no coding shrinks."""
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def save_steps(store, count, name="m"):
    """Small versions, each of which loads with its own number as "step"."""
    return [
        store.save(name, {"step": step, "w": noise(999, step)}, metadata={"step": step}) for step in range(1, count + 1)
    ]


def steps(place, name="m"):
    """What each number holds."""
    return {version.number: place.load(version)["step"] for version in place.log(name)}


def tags(place, name="m"):
    return {tag: version.number for version in place.log(name) for tag in version.tags}


def numbers(versions):
    return [version.number for version in versions]


def bytes_read_by(work):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    work()
    return so_far() - before
