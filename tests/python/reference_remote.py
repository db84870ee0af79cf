"""A reader of folder remotes that follows schema/remote.md, with no mstore. It checks every hash and the seal."""

import struct
from collections import defaultdict
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import reference_codings
import xxhash
import zstandard
from reference_reader import CHUNK, Model, Table

ROOT, HISTORY, MANIFEST, INDEX, PACK = range(5)
FOLDERS = {HISTORY: "histories", MANIFEST: "manifests", INDEX: "indexes", PACK: "packs"}
RAW, ALONE, DELTA = range(3)
NO_PIECE = 2**32 - 1
LONGEST_ROUTE = 64
COMMIT = "Q16sqQ32s64s"


class Piece(NamedTuple):
    hash: bytes
    checksum: int
    pack: Path
    offset: int
    length: int
    raw_length: int
    base: bytes | None
    form: int

    def read(self) -> bytes:
        stored = self.pack.read_bytes()[self.offset : self.offset + self.length]
        assert xxhash.xxh3_128_intdigest(stored) % 2**64 == self.checksum
        return stored


class Version(NamedTuple):
    model: Model
    seal: str
    created: int
    #: For each chunk that has pieces, the cheapest ones that make it from nothing, its own last.
    routes: list[list[Piece]]


def parse(data: bytes, kind: int) -> Table:
    assert struct.unpack_from("<8s32sII", data) == (b"MSREMOTE", sha256(data[40:]).digest(), 1, kind)
    return Table(data[48:], 0)


def cheapest_route(pieces: dict[bytes, set[Piece]], wanted: bytes) -> list[Piece]:
    def cost(route: list[Piece]) -> int:
        return sum(piece.length for piece in route)

    complete, reached = [], {}
    routes = [[piece] for piece in pieces[wanted]]
    for _ in range(LONGEST_ROUTE):
        complete += [route for route in routes if route[0].base is None]
        longer = []
        for route in sorted(routes, key=cost):
            base = route[0].base
            if base is not None and cost(route) < reached.get(base, 2**63):
                reached[base] = cost(route)
                longer += [[piece, *route] for piece in pieces[base]]
        routes = longer
    best = min(complete, key=cost)
    assert cost(best) <= 2 * best[-1].raw_length
    return best


def follow(route: list[Piece]) -> bytes:
    chunk = None
    for piece in route:
        chunk = piece.read() if piece.form == RAW else reference_codings.decode(piece.read(), chunk, piece.raw_length)
        assert (len(chunk), sha256(chunk).digest()) == (piece.raw_length, piece.hash)
    return chunk


class PlacedCatalog:
    """Stands for a store's manifest in which each chunk is a segment of its own."""

    def __init__(self, catalog: Table) -> None:
        self.scalar, self.table, self.digests = catalog.scalar, catalog.table, catalog.vector(2, "16s")

    def vector(self, number: int, _layout: str) -> list:
        return {3: self.digests, 4: list(range(len(self.digests))), 5: [0] * len(self.digests)}[number]


class Remote:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.root = parse((folder / "root").read_bytes(), ROOT)
        self.histories = {}
        for entry in self.root.tables(6):
            history = self.referred(entry.scalar(1, "64s"), HISTORY)
            assert (history.string(0), len(history.vector(2, COMMIT))) == (entry.string(0), entry.scalar(2, "Q"))
            self.histories[entry.string(0).decode()] = history

    def path(self, kind: int, key: bytes) -> Path:
        return self.folder / FOLDERS[kind] / f"{key[:16][::-1].hex()}-{int.from_bytes(key[16:], 'little')}"

    def referred(self, reference: bytes, kind: int) -> Table:
        key, size, expected = struct.unpack("<24sQ32s", reference)
        data = self.path(kind, key).read_bytes()
        assert (len(data), data[8:40]) == (size, expected)
        return parse(data, kind)

    def pieces_of(self, table: Table) -> list[Piece]:
        packs = [self.path(PACK, key) for key, _, _ in table.vector(0, "24sII")]
        bases = [sha for sha, _ in table.vector(2, "32s16s")]
        pieces = [
            Piece(sha, checksum, packs[pack], *place, bases[base] if form == DELTA else None, form)
            for sha, checksum, pack, *place, base, form in table.vector(1, "32sQ6I")
        ]
        assert [piece.hash for piece in pieces] == sorted(piece.hash for piece in pieces)
        return pieces

    def listed_in(self, key: bytes, table_offset: int, size: int) -> list[Piece]:
        data = self.path(PACK, key).read_bytes()
        table = parse(data[table_offset:], PACK)
        assert (len(data), table.vector(0, "24sII")) == (size, [(key, table_offset, 0)])
        return self.pieces_of(table)

    def indexed(self) -> set[Piece]:
        return {piece for at in self.root.vector(7, "64s") for piece in self.pieces_of(self.referred(at, INDEX))}

    def numbers(self, name: str) -> list[int]:
        return [commit[0] for commit in self.histories[name].vector(2, COMMIT)]

    def tags(self, name: str) -> dict[str, int]:
        return {tag.string(0).decode(): tag.scalar(1, "Q") for tag in self.histories[name].tables(3)}

    def read(self, name: str, number: int) -> Version:
        commit = self.histories[name].vector(2, COMMIT)[self.numbers(name).index(number)]
        _, model_id, created, _, stored_seal, reference = commit
        manifest = self.referred(reference, MANIFEST)
        catalog = manifest.string(0)
        if size := manifest.scalar(1, "I"):
            catalog = zstandard.decompress(catalog, size)
            assert len(catalog) == size

        own, packs = self.pieces_of(manifest.table(3)), manifest.table(3).vector(0, "24sII")
        pieces = defaultdict(set)
        for listed in [own, *(self.listed_in(*packs[pack]) for pack, _, _, _ in manifest.vector(4, "IIII"))]:
            for piece in listed:
                pieces[piece.hash].add(piece)
        routes = [None if at == NO_PIECE else cheapest_route(pieces, own[at].hash) for at in manifest.vector(2, "I")]
        chunks = [follow(route) if route else bytes(CHUNK) for route in routes]

        model = Model(PlacedCatalog(Table(catalog, 0)), chunks)
        assert model.compute_id() == model.stored_id == model_id[::-1].hex()
        seal = sha256(b"".join(sha256(part).digest() for part in [model.encoding(), *chunks]))
        assert seal.digest() == stored_seal
        return Version(model, f"sha256:{seal.hexdigest()}", created, [route for route in routes if route])
