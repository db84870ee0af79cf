"""A decoder of coded chunks that follows schema/codings.md, and shares nothing with the library."""

import numpy as np
import zstandard

PLAIN, PLANES, SPARSE_ON_ZEROS, SPARSE, GROUPED = range(1, 6)
BLOCK = 131_072


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise ValueError(f"malformed: {rule}")


class Reader:
    def __init__(self, coded: bytes) -> None:
        self.rest = memoryview(coded)

    def take(self, size: int) -> bytes:
        require(size <= len(self.rest), "it ends early")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return bytes(taken)

    def byte(self) -> int:
        return self.take(1)[0]

    def number(self, most: int) -> int:
        value = 0
        for shift in range(0, 35, 7):
            byte = self.byte()
            value |= (byte & 127) << shift
            if byte < 128:
                break
        require(byte < 128 and value <= most, "a number is too large")
        return value

    def stream(self, size: int) -> bytes:
        kind = self.byte()
        if kind == 0:
            return self.take(size)
        if kind == 1:
            return self.take(1) * size
        require(kind == 2 and self.rest[:4] == bytes.fromhex("28b52ffd"), "an unknown kind of stream")
        frame = zstandard.ZstdDecompressor().decompressobj()
        content = frame.decompress(self.rest)
        require(frame.eof and len(content) == size, "a frame has the wrong size")
        self.rest = memoryview(frame.unused_data)
        return content

    def array(self, count: int, width: int) -> np.ndarray:
        residuals = np.empty((count, width), np.uint8)
        for first in range(0, count, BLOCK):
            block = residuals[first : first + BLOCK]
            for plane in range(width):
                block[:, plane] = np.frombuffer(self.stream(len(block)), np.uint8)
        return residuals.reshape(-1).view(f"<u{width}")


def restore(residuals: np.ndarray, base: np.ndarray, exponent_bits: int) -> np.ndarray:
    top = 1 << (8 * base.itemsize - 1)

    def ordered(x: np.ndarray) -> np.ndarray:
        return np.where(x >= top, x ^ (top - 1), x) if exponent_bits else x

    half = residuals >> 1
    return ordered(ordered(base) + np.where(residuals & 1, ~half, half))


def sparse(reader: Reader, base: np.ndarray, exponent_bits: int) -> np.ndarray:
    size = reader.number(len(base))
    gaps = np.frombuffer(reader.stream(size) if size else b"", np.uint8).astype(np.int64)
    steps = gaps + (gaps != 255)
    require(steps.sum() <= len(base), "the gaps pass the end")
    changed = np.cumsum(steps)[gaps != 255] - 1
    elements = base.copy()
    elements[changed] = restore(reader.array(len(changed), base.itemsize), base[changed], exponent_bits)
    return elements


def grouped(reader: Reader, base: np.ndarray, exponent_bits: int) -> np.ndarray:
    lowest, groups = reader.number(2**exponent_bits), reader.number(64)
    require(groups >= 1 and lowest + groups <= 2**exponent_bits, "the groups are not of exponents")
    exponents = (base >> (8 * base.itemsize - 1 - exponent_bits)).astype(np.int64) % 2**exponent_bits
    group_of = np.clip(exponents - lowest, 0, groups - 1)
    residuals = np.empty_like(base)
    for group in range(groups):
        members, size = group_of == group, reader.number(len(base))
        require(size == members.sum(), "a group has the wrong size")
        residuals[members] = reader.array(size, base.itemsize)
    return restore(residuals, base, exponent_bits)


def decode(coded: bytes, base: bytes | None, length: int) -> bytes:
    require(len(coded) < length <= 2**30, "it is no shorter than its chunk")
    reader = Reader(coded)
    coding = reader.byte()
    require(PLAIN <= coding <= GROUPED, "an unknown coding")
    require((base is not None and len(base) == length) if coding >= SPARSE else base is None, "the wrong base")
    if coding == PLAIN:
        chunk = reader.stream(length)
    else:
        exponent_bits, width = divmod(reader.byte(), 16)
        require(width in (1, 2, 4, 8) and exponent_bits < min(12, 8 * width), "an unknown element")
        tail = reader.take(length % width)
        before = np.frombuffer(base or bytes(length), f"<u{width}", length // width)
        if coding == PLANES:
            elements = restore(reader.array(len(before), width), before, exponent_bits)
        else:
            elements = (grouped if coding == GROUPED else sparse)(reader, before, exponent_bits)
        chunk = elements.tobytes() + tail
    require(len(reader.rest) == 0, "there are bytes after its end")
    return chunk
