"""What the suites share: timing, the page cache, workloads and rows."""

import gc
import math
import mmap
import os
import shutil
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np

RUNS = int(os.environ.get("MSTORE_BENCH_RUNS", "5"))
SCALE = float(os.environ.get("MSTORE_BENCH_SCALE", "1"))
GIB = 1 << 30


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Milliseconds, and the result, whose release is not timed."""
    gc.collect(0)
    start = time.perf_counter()
    result = work()
    return (time.perf_counter() - start) * 1000, result


def prime(size: int) -> None:
    """Touches and frees this much memory, and a little more.

    A virtual machine hands idle pages back to its host, and their next use then costs several times more. Without
    this, whichever library happened to run after a deletion would win.
    """
    with mmap.mmap(-1, size + (256 << 20), flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[::4096] = 1


def prepare_to_write(path: Path, tensors: dict[str, Any]) -> None:
    """Gives every save the same start: no old file, an idle disk and primed memory."""
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    os.sync()
    prime(sum(tensor.nbytes for tensor in tensors.values()))


def peak_growth(work: Callable[[], Any]) -> tuple[float, Any]:
    """The MiB by which resident memory rose at most, and the result."""

    def status(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before, result = status("VmRSS"), work()
    return status("VmHWM") - before, result


def interleave(cases: dict[str, Callable[[], float]], runs: int = RUNS) -> dict[str, list[float]]:
    """In shuffled order: a virtual disk that allows bursts would otherwise slow the same case in every round."""
    samples, order = defaultdict(list), Random(0)
    for _ in range(runs):
        for name in order.sample(list(cases), len(cases)):
            samples[name].append(cases[name]())
    return samples


def files_under(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def evict(path: Path) -> None:
    for file in files_under(path):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fsync(path: Path) -> None:
    with path.open("rb") as opened:
        os.fsync(opened.fileno())


def run_bare(scratch: Path, *arguments: Any) -> list[float]:
    program, source = scratch / "bare", Path(__file__).with_name("bare.cpp")
    if not program.exists():
        subprocess.run(["c++", "-std=c++20", "-O3", "-march=native", "-o", program, source], check=True)
    return [float(time) for time in subprocess.check_output([program, *arguments]).split()]


def touch(arrays: Iterable[Any]) -> int:
    """Reads one byte of every page, and returns their sum."""
    return sum(int(np.asarray(array).reshape(-1).view(np.uint8)[::4096].sum()) for array in arrays)


def random_arrays(count: int, each_bytes: int, seed: int = 0) -> dict[str, Any]:
    """Distinct float16 matrices of finite values, each in a buffer of its own."""
    random = np.random.default_rng(seed)
    rows = max(each_bytes // 2048, 1)
    return {
        f"model.layers.{i}.weight": (random.bit_generator.random_raw(rows * 256) & 0xBBFF_BBFF_BBFF_BBFF)
        .view(np.float16)
        .reshape(rows, 1024)
        for i in range(count)
    }


def large(times: float = 1) -> dict[str, Any]:
    """Workload L: 300 tensors, 1 GiB."""
    return random_arrays(300, int(GIB * times * SCALE) // 300)


def small(times: float = 1) -> dict[str, Any]:
    """Workload S: 50,000 tensors of 4 KiB."""
    return random_arrays(int(50_000 * times * SCALE), 4096)


def mixed() -> dict[str, Any]:
    """Workload M: 1 GiB of matrices of 2 to 10 MiB, no multiple of a chunk, with norms of 2 to 8 KiB between."""
    sizes, random, arrays = Random(0), np.random.default_rng(1), {}
    left = int(GIB * SCALE)
    while left > 0:
        layer = f"model.layers.{len(arrays) // 2}"
        for name, shape in (("weight", (sizes.randint(1050, 5200), 1000)), ("norm", (4 * sizes.randint(256, 1024),))):
            bits = random.bit_generator.random_raw(math.prod(shape) // 4) & 0xBBFF_BBFF_BBFF_BBFF
            arrays[f"{layer}.{name}"] = bits.view(np.float16).reshape(shape)
            left -= bits.nbytes
    return arrays


def tiny_tensors() -> dict[str, Any]:
    """Workload T: 50,000 tensors of 3 KiB."""
    return {name: array.reshape(-1)[:1536].reshape(2, 768).copy() for name, array in small().items()}


def row(
    name: str, ours: list[float], peer_name: str, peer: list[float], target: float | None, **more: Any
) -> dict[str, Any]:
    return {"name": name, "unit": "ms", "mstore": ours, "peer_name": peer_name, "peer": peer, "target": target} | more
