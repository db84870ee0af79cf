"""What every back end promises, over a folder, a web server and real S3 servers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
from backends import Failure

CONTENT = random.Random(1).randbytes(700_001)
WRITABLE = ["folder", "s3", pytest.param("seaweedfs", marks=pytest.mark.long)]
READABLE = [*WRITABLE, "http", "http without ranges", "bucket over http"]


@pytest.fixture(scope="module")
def seaweedfs():
    with servers.SeaweedFS() as server:
        yield server


@pytest.fixture
def locations(request, kind, tmp_path, monkeypatch):
    """Where to write, and where to read the same objects."""
    if kind == "folder":
        return tmp_path / "remote", tmp_path / "remote"
    if kind.startswith("http"):
        served = request.getfixturevalue("served_folder")
        served.ranges = kind == "http"
        return served.path / "a b", served.url + "/a b/"
    server = request.getfixturevalue("seaweedfs" if kind == "seaweedfs" else "minio")
    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    if kind == "bucket over http":
        location = server.public_location()
        return location, location.replace("s3:/", server.url)
    return [server.fresh_location() + "/é +&=%41<'>"] * 2


@pytest.mark.parametrize("kind", READABLE)
def test_reads_wholes_and_ranges(locations, open_backend, kind):
    writer, reader = map(open_backend, locations)
    assert reader.get("packs/a") == reader.get("packs/a", 0, 1) == reader.fresh("root")[0] == "missing"
    assert writer.put("packs/a", CONTENT) == len(CONTENT)
    assert writer.put("packs/empty", b"") == 0
    size = len(CONTENT)
    assert reader.get("packs/a") == CONTENT
    assert reader.get("packs/empty") == b""
    for offset, length in [(0, 1), (0, size), (1, size - 1), (size - 1, 1), (16_383, 600_000)]:
        assert reader.get("packs/a", offset, length) == CONTENT[offset : offset + length]
    for offset, length in [(0, size + 1), (size - 1, 2), (size, 1), (2**40, 5), (5, 2**62)]:
        assert reader.get("packs/a", offset, length) == "too_short"
    assert reader.get("packs/empty", 0, 1) == "too_short"
    assert len(reader.warnings) == (kind == "http without ranges")
    assert abs(int(reader.call("now")[0]) - time.time()) < 600


@pytest.mark.parametrize("kind", READABLE)
def test_sees_each_state_of_an_object_that_changes(locations, open_backend):
    writer, reader = map(open_backend, locations)
    written = writer.put_if("root", b"one")
    content, first = reader.fresh("root")
    assert content == b"one"
    assert reader.fresh("root", unless=first) == ("unchanged", first)
    assert writer.put_if("root", b"two", written)
    assert reader.fresh("root", unless=first, most=3)[0] == b"two"
    with pytest.raises(Failure, match="CorruptError"):
        reader.fresh("root", most=2)


@pytest.mark.parametrize("kind", WRITABLE)
def test_writes_only_on_its_condition(locations, open_backend):
    backend = open_backend(locations[0])
    first = backend.put_if("root", b"one")
    assert backend.put_if("root", b"rival") is None
    assert backend.fresh("root") == (b"one", first)
    second = backend.put_if("root", b"two", first)
    assert second not in (None, first)
    for other in (backend, open_backend(locations[0])):
        assert other.put_if("root", b"stale", first) is None
    assert backend.fresh("root") == (b"two", second)


@pytest.mark.parametrize("kind", WRITABLE)
def test_one_of_rival_writers_wins(locations, open_backend):
    rivals = [open_backend(locations[0]) for _ in range(4)]
    tag = ""
    with ThreadPoolExecutor(4) as pool:
        for turn in range(3):
            calls = [pool.submit(rival.put_if, "root", bytes([turn, i]), tag) for i, rival in enumerate(rivals)]
            (winner,) = [i for i, call in enumerate(calls) if call.result()]
            content, tag = rivals[0].fresh("root")
            assert content == bytes([turn, winner])


@pytest.mark.parametrize("count", [3, pytest.param(2100, marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", WRITABLE)
def test_lists_and_removes(locations, open_backend, count):
    backend = open_backend(locations[0])
    assert backend.list("packs") == {}
    packs = {f"packs/{i}": i % 7 for i in range(count)}
    for key, size in (packs | {"packs2/a": 1, "indexes/a": 2}).items():
        backend.put(key, bytes(size))
    assert backend.list("packs") == packs
    backend.remove()
    backend.remove("packs/none")
    backend.remove("packs/none", *list(packs)[1:])
    assert backend.list("packs") == {"packs/0": 0}
    backend.remove("packs/0")
    assert (backend.list("packs"), backend.list("indexes")) == ({}, {"indexes/a": 2})
