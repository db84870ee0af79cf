"""A reader written from schema/ alone, with no mstore and no FlatBuffers library. It checks every hash."""

import math
import struct
from pathlib import Path

import xxhash

CHUNK = 2 << 20
KINDS = ["None", "Bool", "Int", "BigInt", "Float", "Str", "Bytes", "Scalar", "DType", "Tensor"]
KINDS += ["List", "Tuple", "Dict", "OrderedDict", "StateDict", "Composite"]
DTYPE_BITS = [8, 8, 8, 16, 16, 32, 32, 64, 64, 16, 16, 32, 64, 64, 128, *[8] * 8, 6, 6, 4]


def digest(data):
    return xxhash.xxh3_128_digest(data)[::-1]


def read_file(path, letters):
    data = Path(path).read_bytes()
    magic, version, features, offset, length, checksum, _, check = struct.unpack_from("<8sIIQQ16s8s8s", data)
    assert (magic, version, features, check) == (b"\x89MST" + letters, 1, 0, digest(data[:56])[:8])
    table = data[offset:]
    assert len(table) == length
    assert checksum == digest(b"".join(digest(table[i : i + (1 << 20)]) for i in range(0, length, 1 << 20)))
    return data[:offset], table and Table(table, 0)


class Table:
    """A FlatBuffers table, given where the offset to it lies. Fields go by their position in the schema."""

    def __init__(self, data, pointer):
        self.data = data
        self.start = self.follow(pointer)

    def unpack(self, layout, at):
        return struct.unpack_from("<" + layout, self.data, at)[0]

    def follow(self, pointer):
        return pointer + self.unpack("I", pointer)

    def field(self, number):
        vtable = self.start - self.unpack("i", self.start)
        offset = self.unpack("H", vtable + 4 + 2 * number) if 4 + 2 * number < self.unpack("H", vtable) else 0
        return offset and self.start + offset

    def scalar(self, number, layout):
        return self.unpack(layout, self.field(number)) if self.field(number) else 0

    def table(self, number):
        return Table(self.data, self.field(number)) if self.field(number) else None

    def positions(self, number, size):
        if not self.field(number):
            return range(0)
        start = self.follow(self.field(number))
        return range(start + 4, start + 4 + size * self.unpack("I", start), size)

    def vector(self, number, layout):
        items = [
            struct.unpack_from("<" + layout, self.data, at)
            for at in self.positions(number, struct.calcsize("<" + layout))
        ]
        return [item[0] if len(item) == 1 else item for item in items]

    def string(self, number):
        return bytes(self.vector(number, "B"))

    def tables(self, number):
        return [Table(self.data, at) for at in self.positions(number, 4)]


def number(value):
    value %= 1 << 64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def numbers(*values):
    return b"".join(map(number, values))


def string(data):
    return number(len(data)) + data


def encode_graph(graph):
    if graph is None:
        return b""
    out = b""
    for field, layout in enumerate(["III", "II", "IIIII", "III", "I", "q", "I"]):
        items = graph.vector(field, layout)
        out += number(len(items)) + b"".join(numbers(*item) if len(layout) > 1 else number(item) for item in items)
    return out + string(graph.string(7))


class Model:
    def __init__(self, manifest, segments):
        self.table = model = manifest.table(1)
        self.stored_id = manifest.scalar(0, "16s")[::-1].hex()
        self.nodes = [model.vector(field, "QIHBB") for field in (0, 1)]
        self.entries, self.tensors = model.vector(2, "IIHBx"), model.vector(4, "QIIIBBBx")
        self.dims, self.records, self.text = model.vector(5, "q"), model.vector(6, "QII"), model.string(8)
        self.hashes, in_segment, offsets = manifest.vector(3, "16s"), manifest.vector(4, "H"), manifest.vector(5, "Q")
        self.storages = []
        for size, first, _ in self.records:
            chunks = []
            for k, start in enumerate(range(0, size, CHUNK), first):
                length = min(CHUNK, size - start)
                zero = in_segment[k] == 65535
                chunks.append(bytes(length) if zero else segments[in_segment[k]][offsets[k] : offsets[k] + length])
                assert digest(chunks[-1]) == self.hashes[k]
            self.storages.append(b"".join(chunks))
        self.file_list = [(self.text[at : at + length], storage) for at, length, storage in model.vector(7, "III")]
        self.files = {name.decode(): self.storages[storage] for name, storage in self.file_list}
        self.tree, self.metadata = (self.value(iter(nodes))[1] for nodes in self.nodes)

    def payload_string(self, payload):
        return self.text[payload & 0xFFFFFFFF :][: payload >> 32]

    def tensor(self, index):
        """The dtype's code, the shape, and the bytes in C order."""
        offset, storage, at, _, dtype, rank, _ = self.tensors[index]
        shape, strides, bits = self.dims[at : at + rank], self.dims[at + rank : at + 2 * rank], DTYPE_BITS[dtype]
        if all(stride == math.prod(shape[i + 1 :]) for i, stride in enumerate(strides)):
            return dtype, shape, self.storages[storage][offset : offset + math.prod(shape) * bits // 8]
        starts = [offset]
        for length, stride in zip(shape, strides, strict=True):
            starts = [start + i * stride * bits // 8 for start in starts for i in range(length)]
        return dtype, shape, b"".join(self.storages[storage][start : start + bits // 8] for start in starts)

    def value(self, nodes):
        payload, key_at, key_length, code, key_kind = next(nodes)
        key, kind = self.text[key_at : key_at + key_length].decode(), KINDS[code]
        leaves = {
            "None": lambda: None,
            "Bool": lambda: bool(payload),
            "Int": lambda: payload - (payload >> 63 << 64),
            "BigInt": lambda: int.from_bytes(self.payload_string(payload), "little", signed=True),
            "Float": lambda: struct.unpack("<d", payload.to_bytes(8, "little"))[0],
            "Str": lambda: self.payload_string(payload).decode(),
            "Bytes": lambda: self.payload_string(payload),
            "Scalar": lambda: ("scalar", self.payload_string(payload)),
            "DType": lambda: ("dtype", payload),
            "Tensor": lambda: self.tensor(self.entries[payload][1]),
        }
        if kind in leaves:
            value = leaves[kind]()
        else:
            extras = [self.value(nodes)[1] for _ in range({"StateDict": 1, "Composite": 2}.get(kind, 0))]
            children = [self.value(nodes) for _ in range(payload)]
            value = {"List": list, "Tuple": tuple}[kind](c[1] for c in children) if code < 12 else dict(children)
            value = (*extras, value) if extras else value
        return int(key) if key_kind == 2 else key, value

    def compute_id(self):
        return digest(self.encoding())[::-1].hex()

    def encoding(self):
        out = string(b"mstore model 1")
        for nodes in self.nodes:
            out += number(len(nodes))
            for payload, key_at, key_length, code, key_kind in nodes:
                out += number(key_kind) + string(self.text[key_at : key_at + key_length]) + number(code)
                if KINDS[code] in ("BigInt", "Str", "Bytes", "Scalar"):
                    out += string(self.payload_string(payload))
                elif KINDS[code] == "Tensor":
                    out += numbers(self.entries[payload][1], self.entries[payload][3])
                else:
                    out += number(payload)
        out += number(len(self.tensors))
        for offset, storage, at, _, dtype, rank, _ in self.tensors:
            out += numbers(dtype, storage, offset, rank, *self.dims[at : at + 2 * rank])
        out += number(len(self.records))
        for size, first, _ in self.records:
            out += number(size) + b"".join(self.hashes[first : first - (-size // CHUNK)])
        out += number(len(self.file_list)) + b"".join(string(name) + number(at) for name, at in self.file_list)
        return out + encode_graph(self.table.table(9))


def read_model_file(path):
    body, manifest = read_file(path, b"FILE")
    return Model(manifest, [body])


def read_history(store, name):
    """The id of each version by number, and the number of each tag."""
    read_file(store / "format", b"STOR")
    body, history = read_file(store / "refs" / digest(name.encode())[::-1].hex(), b"HIST")
    commits = [body[at : at + 48] for at in range(64, len(body), 48)]
    assert history.string(0) == name.encode()
    assert all(commit[40:] == digest(commit[:40])[:8] for commit in commits)
    ids = {int.from_bytes(commit[:8], "little"): commit[8:24][::-1].hex() for commit in commits}
    return ids, {tag.string(0).decode(): tag.scalar(1, "Q") for tag in history.tables(2)}


def read_model(store, model_id):
    manifest = read_file(store / "manifests" / model_id, b"MANI")[1]
    paths = [store / "arena" / f"{segment[::-1].hex()}.seg" for segment in manifest.vector(2, "16s")]
    return Model(manifest, [read_file(path, b"SEGM")[0] for path in paths])
