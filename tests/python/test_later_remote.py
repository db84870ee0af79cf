"""A remote that a later release has written is refused as such, and never changed. See "Changing the format" in
schema/remote.md."""

import hashlib
import itertools
import struct
from datetime import timedelta

import numpy as np
import pytest
import reference_remote
from remote_samples import noise

import mstore

NO_GRACE = timedelta(0)
REFUSAL = r"later mstore, in version 2 of the remote format.*upgrade mstore"
WRITER_VERSION = 9


def with_header(data, version, table):
    rest = struct.pack("<I", version) + data[44:48] + table
    return data[:8] + hashlib.sha256(rest).digest() + rest


def in_version_2(data):
    return with_header(data, 2, b"a table of any kind")


def with_more_fields(root, writer_version):
    """The next root: its table is laid out anew before the old one, with `writer_version` and an unknown field."""
    old = reference_remote.parse(root, reference_remote.ROOT)
    vtable = old.start - old.unpack("i", old.start)
    size, shift = old.unpack("H", vtable + 2), 256
    start = 32 + old.start % 8
    fields = bytearray(old.data[old.start : old.start + size])
    fields[:4] = struct.pack("<i", start - 4)
    offsets = [old.field(number) and old.field(number) - old.start for number in range(WRITER_VERSION)]
    struct.pack_into("<Q", fields, offsets[1], old.scalar(1, "Q") + 1)
    for at in filter(None, (offsets[vector] for vector in (2, 5, 6, 7, 8))):
        struct.pack_into("<I", fields, at, old.follow(old.start + at) + shift - start - at)
    head = struct.pack("<I13H", start, 26, size + 8, *offsets, size, size + 4).ljust(start, b"\0")
    return with_header(root, 1, (head + fields + struct.pack("<II", writer_version, 7)).ljust(shift, b"\0") + old.data)


UPGRADES = {"later format": in_version_2, "later fields": lambda root: with_more_fields(root, 2)}
each_upgrade = pytest.mark.parametrize("upgrade", UPGRADES.values(), ids=UPGRADES)


def fill(store, location):
    """It leaves work for every writer: v4 to push, a tag to roll back, and for gc a pack to rewrite."""
    for step in range(1, 5):
        version = store.save("m", {"shared": noise(999, 0), "own": noise(9999, step)}, metadata={"step": step})
        if step < 4:
            store.push(location, version)
    remote = mstore.Remote(location)
    remote.remove("m:v1")
    for ref in "m:v2", "m:v3":
        remote.promote(ref, "live")
    return remote


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def change(path, edit):
    path.write_bytes(edit(path.read_bytes()))


def checkpoint(store, remote):
    with mstore.Checkpointer(store, "job", remote=remote, keep=1) as saver:
        saver.save({"w": np.ones(3)})


def save_as_ranks_do(store, remote):
    import torch
    import torch.distributed.checkpoint as dcp

    writer = mstore.distributed.StorageWriter(remote, "sharded")
    try:
        dcp.save({"w": torch.ones(3)}, storage_writer=writer, no_dist=True)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None


WRITERS = {
    "push": lambda store, remote: store.push(remote, "m:v4"),
    "raw push": lambda store, remote: store.push(remote, "m", all=True, compress=False),
    "tag": lambda store, remote: remote.tag("m:v2", "new"),
    "untag": lambda store, remote: remote.untag("m", "live"),
    "promote": lambda store, remote: remote.promote("m:v2", "live"),
    "rollback": lambda store, remote: remote.rollback("m", "live"),
    "remove": lambda store, remote: remote.remove("m:v2"),
    "remove all": lambda store, remote: remote.remove("m", all=True),
    "prune": lambda store, remote: remote.prune("m", keep=1),
    "gc": lambda store, remote: remote.gc(grace=NO_GRACE),
    "dry gc": lambda store, remote: remote.gc(dry_run=True),
    "checkpoint": checkpoint,
    "sharded save": save_as_ranks_do,
}
READERS = {
    "names": lambda host, remote: remote.names(),
    "log": lambda host, remote: remote.log("m"),
    "resolve": lambda host, remote: remote.resolve("m:live"),
    "seal": lambda host, remote: remote.seal("m"),
    "open": lambda host, remote: remote.open("m"),
    "load": lambda host, remote: remote.load("m"),
    "export": lambda host, remote: remote.export_model("m", f"{host.path}.mstore"),
    "diff": lambda host, remote: remote.diff("m:v2", "m"),
    "usage": lambda host, remote: remote.usage(),
    "verify": lambda host, remote: remote.verify().ok,
    "watch": lambda host, remote: next(iter(remote.watch("m"))),
    "pull": lambda host, remote: host.pull(remote, "m"),
    "cache": lambda host, remote: mstore.Cache(remote, f"{host.path}-cache").load("m"),
    "resume": lambda host, remote: mstore.Checkpointer(host, "m", remote=remote).latest(),
}


@each_upgrade
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_writer_touches_it(store, cli, tmp_path, upgrade):
    seen_before = fill(store, folder := tmp_path / "remote")
    change(folder / "root", upgrade)
    before = files_in(folder)
    for (name, write), remote in itertools.product(WRITERS.items(), [seen_before, mstore.Remote(folder)]):
        with pytest.raises(mstore.UnsupportedError, match=REFUSAL):
            write(store, remote)
        assert files_in(folder) == before, name
    assert "upgrade mstore" in cli("--remote", folder, "gc", "--grace", "0", status=1).stderr
    assert files_in(folder) == before


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_later_fields_are_read_past_and_a_later_format_is_refused(store, tmp_path, read):
    remote, host = fill(store, folder := tmp_path / "remote"), mstore.Store(tmp_path / "host")
    change(folder / "root", UPGRADES["later fields"])
    assert read(host, remote)
    change(folder / "root", in_version_2)
    with pytest.raises(mstore.UnsupportedError, match=REFUSAL):
        read(host, remote)


def test_a_field_that_may_be_lost_stops_nothing(store, tmp_path):
    remote = fill(store, folder := tmp_path / "remote")
    change(folder / "root", lambda root: with_more_fields(root, 1))
    for foreign in folder / "signatures" / f"{'0' * 32}-1", folder / "packs/README":
        foreign.parent.mkdir(exist_ok=True)
        foreign.touch()
    store.push(remote, "m:v4")
    assert remote.gc(grace=NO_GRACE).freed_bytes > 0 and remote.verify().ok
    assert (folder / "packs/README").exists() and any((folder / "signatures").iterdir())


@pytest.mark.parametrize("kind", ["histories", "manifests", "indexes"])
def test_a_later_record_is_not_taken_for_damage_or_garbage(store, tmp_path, kind):
    """Even if the root does not say so, as it should."""
    fill(store, folder := tmp_path / "remote")
    for path in (folder / kind).iterdir():
        change(path, lambda data: with_header(data, 2, data[48:]))
    before, remote = files_in(folder), mstore.Remote(folder)
    calls = {"histories": ["remove all", "push"], "manifests": [], "indexes": []}[kind]
    for call in [WRITERS["gc"], READERS["verify"], *(WRITERS[name] for name in calls)]:
        with pytest.raises(mstore.UnsupportedError, match=REFUSAL):
            call(store, remote)
    assert files_in(folder) == before


@each_upgrade
@pytest.mark.parametrize("name", ["push", "promote", pytest.param("gc", marks=pytest.mark.long)])
def test_an_upgrade_at_any_request_before_the_commit_stops_it(tmp_path, minio, proxy, upgrade, name):
    """Each try leaves only litter, so the next starts from the same root."""
    store, location = mstore.Store(tmp_path / "source"), minio.fresh_location()
    fill(store, location)
    key = f"{location.removeprefix('s3:/')}/root"
    root, objects = minio.request("GET", key)[1], minio.objects(location)
    later = upgrade(root)
    del objects["root"]

    def fault(request):
        if request.number == turn:
            assert minio.request("PUT", key, later)[0] == 200

    proxy.fault = fault
    for turn in itertools.count():
        proxy.requests.clear()
        with pytest.raises(mstore.UnsupportedError, match=REFUSAL):
            WRITERS[name](store, mstore.Remote(location))
        assert minio.request("GET", key)[1] == later
        assert minio.objects(location).items() >= objects.items()
        if (proxy.requests[turn].method, proxy.requests[turn].path) == ("PUT", key):
            break
        minio.request("PUT", key, root)
    assert turn >= 3
