"""Versions, tags, derive, diff, verify, gc and copy, from Python."""

import os
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

import mstore

MIB = 1 << 20


def noise(size, seed):
    return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()


def flip_a_bit(model, name):
    path, offset, _ = model.locate(name)
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), offset)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_every_kind_of_ref(store):
    first, second, third = (store.save("org/m", value, metadata={"v": value}) for value in (1, 2, 1))
    store.tag(second, "best")
    assert [store.resolve(ref) for ref in ("org/m", "org/m:v1", "org/m:best", f"org/m@{first.id[:8]}")] == [
        third,
        first,
        second,
        third,
    ]
    assert [(v.ref, v.tags, v.metadata) for v in store.log("org/m")[1:]] == [
        ("org/m:v2", ("best",), {"v": 2}),
        ("org/m:v1", (), {"v": 1}),
    ]
    assert first.id == third.id != second.id
    assert abs(datetime.now(timezone.utc) - third.created) < timedelta(minutes=5)
    for ref in ("org/m:v4", "org/m:v0", "org/m:v" + "9" * 30, "org/m:worst", "org/m@" + "0" * 32, "other"):
        with pytest.raises(mstore.NotFoundError):
            store.resolve(ref)
    with pytest.raises(KeyError, match="did you mean 'org/m'"):
        store.load("org/n")


def test_a_version_from_another_store_names_nothing_here(store, tmp_path):
    store.save("m", "mine")
    foreign = mstore.Store(tmp_path / "other").save("m", "theirs")
    for use in (store.load, store.remove):
        with pytest.raises(mstore.NotFoundError):
            use(foreign)


def test_an_ambiguous_id_prefix_fails(store):
    digits = [store.save("m", i).id[0] for i in range(17)]
    with pytest.raises(mstore.ConflictError, match="ambiguous"):
        store.resolve("m@" + max(digits, key=digits.count))


@pytest.mark.parametrize(
    "options",
    [{"name": n} for n in ("", "a:b", "a@b", "a\nb", "x" * 2000)]
    + [{"name": "m", "tags": t} for t in ("v7", "a:b", [""])],
)
def test_a_bad_name_or_tag_creates_nothing(store, options):
    with pytest.raises(mstore.ArgumentError):
        store.save(tree={}, **options)
    assert not os.path.exists(store.path)


def test_a_name_is_never_a_path(store, tmp_path):
    store.save("../../escape", 1)
    assert (store.load("../../escape"), os.listdir(tmp_path)) == (1, ["store"])


def test_reading_never_creates_a_store(store):
    assert (store.names(), store.usage().stored_bytes, store.gc().freed_bytes) == ([], 0, 0)
    with pytest.raises(mstore.NotFoundError, match="no store"):
        store.load("m")
    assert not os.path.exists(store.path)


def test_a_folder_of_other_things_is_not_made_a_store(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(mstore.FormatError, match="not a store"):
        mstore.Store(tmp_path).save("m", 1)
    assert os.listdir(tmp_path) == ["notes.txt"]


def test_the_default_store(monkeypatch, tmp_path):
    monkeypatch.delenv("MSTORE_DIR")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert mstore.Store().path == f"{tmp_path}/mstore"
    monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert mstore.Store().path == f"{tmp_path}/.local/share/mstore"


def test_prune_keeps_the_newest_and_the_tagged(store):
    store.save("other", 0)
    for step in range(1, 8):
        store.save("m", step, metadata={"step": step}, tags=["best"] if step < 3 else [])
    removed = store.prune("m", keep=2)
    store.gc()
    assert [version.metadata["step"] for version in removed] == [5, 4, 3, 1]
    assert [version.number for version in store.log("m")] == [7, 6, 2]
    store.untag("m", "best")
    assert len(store.prune("m", keep=0)) == 3
    assert (store.names(), store.save("m", 0).number) == (["other"], 8)


def test_removing_a_whole_name_needs_all(store):
    store.save("m", 1)
    with pytest.raises(mstore.ArgumentError, match="all"):
        store.remove("m")
    assert [version.ref for version in store.remove("m", all=True)] == ["m:v1"]


def test_expect(store):
    first = store.save("m", 1, expect=False)
    store.save("m", 2, expect=first)
    before = store.usage()
    for expect in (False, first):
        with pytest.raises(mstore.ConflictError, match="at v2"):
            store.save("m", noise(MIB, 0), expect=expect)
    assert store.usage() == before
    with pytest.raises(mstore.ConflictError), store.writer("m", expect=store.resolve("m")) as writer:
        writer.add("x", noise(MIB, 0))
        store.save("m", 3)
    assert (store.load("m"), store.usage().dead_bytes) == (3, 0)


def test_editing_metadata_reads_and_writes_no_tensor_bytes(store):
    store.save("m", {"w": noise(16 * MIB, 0)}, metadata={"a": "old", "b": 1}, files={"f": noise(MIB, 1).tobytes()})
    store.derive("m", "warm-up")
    before = bytes_read()
    version = store.derive("m", metadata={"a": "new"}, files={"g": b""})
    assert bytes_read() - before < MIB // 4
    assert (version.bytes_added, version.metadata, list(store.open("m").files)) == (0, {"a": "new", "b": 1}, ["f", "g"])


def test_derive_gives_the_model_that_a_save_would(store):
    flat, tied, new = np.arange(12.0), np.ones(3), np.zeros(2)
    store.save("base", {"a": flat[:4], "b": flat[4:8], "c": flat[8:], "in": tied, "out": tied, "sub": {"x": 1, "y": 2}})
    derived = store.derive("base", "tuned", tensors={"b": new + 5, "in": new, "sub/z": new + 1}, delete="sub/x")
    expected = {"a": flat[:4], "b": new + 5, "c": flat[8:], "in": new, "out": new, "sub": {"y": 2, "z": new + 1}}
    assert derived.id == store.save("expected", expected).id
    apart = store.load(store.derive("base", tensors={"in": new, "out": new + 1}))
    assert (apart["in"].tolist(), apart["out"].tolist()) == ([0, 0], [1, 1])
    with pytest.raises(mstore.NotFoundError, match="absent"):
        store.derive("base", delete=["absent"])


def test_diff(store):
    flat = np.arange(8.0)
    first = store.save(
        "m", {"same": flat[:4], "moved": flat[4:], "gone": np.ones(1), "step": 1}, metadata={"a": 1}, files={"f": b"1"}
    )
    flat[5] += 3
    second = store.save(
        "m", {"same": flat[:4], "moved": flat[4:], "new": np.ones(1), "step": 2}, metadata={"b": 1}, files={"f": b"2"}
    )
    diff = store.diff(first, second, sizes=True)
    assert (diff.added, diff.removed, diff.changed, diff.values.changed) == (["new"], ["gone"], ["moved"], ["step"])
    assert (diff.metadata, diff.files.changed) == (mstore.NameChanges(added=["b"], removed=["a"], changed=[]), ["f"])
    relative = pytest.approx(3 / np.linalg.norm([4, 5, 6, 7]))
    moved = mstore.ChangeSize(name="moved", changed_elements=1, elements=4, max_abs=3.0, relative=relative)
    assert diff.sizes == [moved]
    assert (diff.identical, store.diff(first, first).identical) == (False, True)


def test_one_flipped_bit_is_found_named_and_healed(store, tmp_path):
    weight, other = noise(3 * MIB, 0), noise(1000, 1)
    store.save("a", {"w": weight, "fine": other})
    store.save("b", {"w": weight})
    flip_a_bit(store.open("a"), "w")
    report = store.verify()
    assert (report.ok, [(d.tensor, d.versions) for d in report.damaged]) == (False, [("w", ["a:v1", "b:v1"])])
    for use in (
        lambda: store.load("a", verify=True),
        lambda: store.open("a", verify=True),
        lambda: store.export_model("a", tmp_path / "a.safetensors"),
        lambda: store.copy("a", tmp_path / "other"),
    ):
        with pytest.raises(mstore.CorruptError):
            use()
    assert np.array_equal(store.load("a", select="fine", verify=True)["fine"], other)
    store.save("good", {"w": weight})
    assert store.gc().healed_chunks == 1
    assert store.verify().ok
    assert np.array_equal(store.load("b")["w"], weight)


def test_gc_frees_what_usage_said_and_spares_open_views(store):
    shared, own = noise(MIB, 0), noise(4 * MIB, 1)
    store.save("old", [shared, own])
    store.save("new", [shared])
    promised = {name.name: name for name in store.usage().names}["old"]
    assert (promised.logical_bytes, promised.exclusive_bytes, promised.freeable_bytes) == (5 * MIB, 4 * MIB, 4 * MIB)
    views, unread = store.load("old"), store.open("old")
    store.remove("old", all=True)
    assert store.gc(dry_run=True).freed_bytes == pytest.approx(4 * MIB, rel=0.05)
    assert store.usage().dead_bytes == 4 * MIB
    assert store.gc().freed_bytes == pytest.approx(4 * MIB, rel=0.05)
    assert (store.usage().stored_bytes, store.usage().dead_bytes) == (MIB, 0)
    assert np.array_equal(views[1], own)
    assert np.array_equal(unread["1"], own)
    assert np.array_equal(store.load("new", verify=True)[0], shared)


def test_gc_refuses_while_this_process_has_a_writer(store):
    with store.writer("m"), pytest.raises(mstore.ConflictError, match="writer"):
        store.gc()


def test_copy_keeps_ids_and_tags_and_sends_only_what_is_missing(store, tmp_path):
    base, other = noise(MIB, 0), mstore.Store(tmp_path / "other")
    first = store.save("m", [base], tags=["base"])
    second = store.save("m", [base, noise(1000, 1)])
    for _ in range(2):
        copies = store.copy([second, first], other)
        assert [(v.id, v.tags, v.bytes_added) for v in copies] == [(second.id, (), 1000), (first.id, ("base",), MIB)]
        assert other.log("m") == store.log("m")
    assert other.verify().ok


def test_copy_reports_what_this_call_sent_and_which_tags_it_moved(store, cli, tmp_path):
    other = tmp_path / "other"
    version = store.save("m", [noise(MIB, 0)], tags=["live"])
    first, again = store.copy("m", other), store.copy("m", other)
    assert first == again == again.versions == [version]
    assert (first.moved_bytes, first.logical_bytes, first.moved_tags) == (MIB, MIB, ["m:live"])
    assert (again.moved_bytes, again.moved_bytes_each, again.moved_tags) == (0, [0], [])

    store.derive("m", metadata={"step": 2}, tags=["live"])
    said = cli("cp", "m:v1", "m:live", other).stdout
    assert said.count(" 0 B added") == 2
    assert "moved the tag m:live to m:v2" in said
    assert "moved" not in cli("cp", "m:live", other).stdout
    store.save("m", [noise(1000, 1)], tags=["best"])
    rows = cli("cp", "m:live", "m:best", other, "--json")
    assert [(row["moved_bytes"], row["moved_tags"]) for row in rows] == [(0, []), (1000, ["best"])]
