"""How much of a store's chunks the page cache holds."""

import ctypes
import mmap
import subprocess
from pathlib import Path

import numpy as np


def cached_bytes(store):
    total = 0
    for segment in Path(store.path, "arena").iterdir():
        mapped = np.memmap(segment, mode="r")
        pages = np.zeros(-(-mapped.size // mmap.PAGESIZE), np.uint8)
        assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes) == 0
        total += int((pages & 1).sum()) * mmap.PAGESIZE
    return total


def is_in_memory(store):
    """Such a file system has nothing but the cache."""
    kind = subprocess.check_output(["stat", "--file-system", "--format=%T", store.path], text=True)
    return kind.strip() in ("tmpfs", "ramfs")
