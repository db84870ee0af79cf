"""The codings beside zipnn on the same chunks, on one core by CPU time. Usage: coding.py SCRATCH"""

import ctypes
import hashlib
import json
import platform
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import torch
from measuring import SCALE, interleave, row
from real_weights import BERT, DISTILBERT, NER, SST2, Weights, cast, published, training_step
from zipnn import ZipNN

ROOT = Path(__file__).resolve().parents[2]
CHUNK = 2 << 20
#: Sizes are of whole models, and times of this many bytes of their chunks, drawn at random.
TIMED_BYTES = int((64 << 20) * SCALE)
DTYPE_NUMBERS = {"float16": 9, "bfloat16": 10, "float32": 11}

Pair = tuple[bytes, bytes | None]
Rows = list[dict[str, Any]]


class Ours:
    """src/coding, built by itself: no binding reaches it."""

    def __init__(self, scratch: Path) -> None:
        compiler = ["c++", "-std=c++20", "-O3", "-fPIC", f"-I{ROOT}/src", f"-I{ROOT}/include"]
        kernels = ROOT / "src/coding/kernels.cpp"
        parts = [*(set(kernels.parent.glob("*.cpp")) - {kernels}), Path(__file__).with_name("coding_calls.cpp")]
        for name, flags in (
            {"baseline": []} | ({"avx2": ["-mavx2"]} if platform.machine() == "x86_64" else {})
        ).items():
            parts.append(scratch / f"{name}.o")
            define = f"-DMSTORE_CODING_KERNELS=kernels_{name}"
            subprocess.run([*compiler, *flags, define, "-c", kernels, "-o", parts[-1]], check=True)
        subprocess.run([*compiler, "-shared", *parts, "-lzstd", "-o", scratch / "coding.so"], check=True)
        self.calls = ctypes.CDLL(str(scratch / "coding.so"))
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        self.calls.encode.argtypes = [ctypes.c_int, pointer, pointer, size, pointer]
        self.calls.encode.restype = ctypes.c_long
        self.calls.decode.argtypes = [pointer, size, pointer, size, pointer]
        self.calls.decode.restype = ctypes.c_bool
        self.out = ctypes.create_string_buffer(CHUNK)

    def encode(self, dtype: str, chunk: bytes, base: bytes | None) -> int:
        return self.calls.encode(DTYPE_NUMBERS[dtype], chunk, base, len(chunk), self.out)

    def decode(self, coded: bytes, base: bytes | None, length: int) -> None:
        # A raw chunk needs nothing.
        assert len(coded) == length or self.calls.decode(coded, len(coded), base, length, self.out)

    def checked(self, dtype: str, chunk: bytes, base: bytes | None) -> tuple[bytes, bytes | None, int]:
        """The arguments of `decode`."""
        size = self.encode(dtype, chunk, base)
        if size == 0:
            return chunk, None, len(chunk)
        arguments = ctypes.string_at(self.out, abs(size)), base if size < 0 else None, len(chunk)
        self.decode(*arguments)
        assert ctypes.string_at(self.out, len(chunk)) == chunk
        return arguments


def chunk_pairs(model: Weights, base: Weights) -> list[Pair]:
    def plain_name(name: str) -> str:
        return name.replace("gamma", "weight").replace("beta", "bias")

    def chunks(tensor: torch.Tensor) -> list[bytes]:
        return [part.numpy().tobytes() for part in tensor.reshape(-1).view(torch.uint8).split(CHUNK)]

    bases = {(plain_name(name), tensor.shape): tensor for name, tensor in base.items()}
    pairs: list[Pair] = []
    for name, tensor in model.items():
        ours, other = chunks(tensor), bases.get((plain_name(name), tensor.shape))
        pairs += zip(ours, [None] * len(ours) if other is None else chunks(other), strict=True)
    return pairs


def cpu_time(work: Callable[..., Any], calls: list[tuple[Any, ...]], size: int) -> float:
    """Milliseconds for each GB."""
    start = time.process_time()
    for arguments in calls:
        work(*arguments)
    return (time.process_time() - start) * 1e12 / size


def compare(ours: Ours, name: str, dtype: str, pairs: list[Pair], goals: tuple[float, float]) -> Rows:
    peers = [ZipNN(bytearray_dtype=dtype, threads=1, delta_compressed_type=kind) for kind in (0, "byte")]

    def compress(chunk: bytearray, base: bytes | None) -> bytes:
        return peers[base is not None].compress(chunk, delta_second_data=base)

    def decompress(coded: bytes, base: bytes | None) -> bytes:
        return peers[base is not None].decompress(coded, delta_second_data=base)

    Random(0).shuffle(pairs)
    our_coded = [ours.checked(dtype, *pair) for pair in pairs]
    # zipnn overwrites what it compresses, so it gets copies, which are made outside its time.
    their_coded = [(bytes(compress(bytearray(chunk), base)), base) for chunk, base in pairs]
    total = sum(len(chunk) for chunk, _ in pairs)
    sizes = [[100 * sum(len(coded[0]) for coded in side) / total] for side in (our_coded, their_coded)]

    count = size = 0
    while count < len(pairs) and size < TIMED_BYTES:
        count, size = count + 1, size + len(pairs[count][0])
    assert all(bytes(decompress(*their_coded[i])) == pairs[i][0] for i in range(count))
    times = interleave(
        {
            "encode": lambda: cpu_time(ours.encode, [(dtype, *pair) for pair in pairs[:count]], size),
            "decode": lambda: cpu_time(ours.decode, our_coded[:count], size),
            "peer encode": lambda: cpu_time(compress, [(bytearray(c), base) for c, base in pairs[:count]], size),
            "peer decode": lambda: cpu_time(decompress, their_coded[:count], size),
        }
    )
    return [row(f"{name}, {dtype}: size", sizes[0], "zipnn", sizes[1], None, unit="%")] + [
        row(f"{name}, {dtype}: {way}", times[way], "zipnn", times[f"peer {way}"], goal, unit="ms/GB")
        for way, goal in zip(("encode", "decode"), goals, strict=True)
    ]


def refusing_noise(ours: Ours, length: int) -> dict[str, Any]:
    random = Random(0)
    calls = [("float16", random.randbytes(length), random.randbytes(length)) for _ in range(1 + TIMED_BYTES // length)]
    size = length * len(calls)
    times = interleave(
        {
            "ours": lambda: cpu_time(ours.encode, calls, size),
            "hash": lambda: cpu_time(hashlib.sha256, [(chunk,) for _, chunk, _ in calls], size),
        }
    )
    name = f"leaving {length >> 10} KiB of noise raw, given a base"
    return row(name, times["ours"], "SHA-256", times["hash"], None, unit="ms/GB")


def main() -> None:
    ours, rows = Ours(Path(sys.argv[1])), []
    before, after = training_step()
    cases = {
        "BERT alone": (published(BERT), {}),
        "NER on BERT": (published(NER), published(BERT)),
        "SST-2 on DistilBERT": (published(SST2), published(DISTILBERT)),
        "one step": (after, before),
    }
    for name, models in cases.items():
        for dtype in ("float32", "bfloat16", "float16"):
            goals = (0.6 if models[1] and dtype != "float32" else 1, 1)
            if (name, dtype) == ("one step", "bfloat16"):
                goals = (5, 5)
            pairs = chunk_pairs(*(cast(model, getattr(torch, dtype)) for model in models))
            rows += compare(ours, name, dtype, pairs, goals)
    print(json.dumps([*rows, *(refusing_noise(ours, length) for length in (CHUNK, 64 << 10, 4 << 10))]))


if __name__ == "__main__":
    main()
