"""A remote that uses all of schema/remote.md and schema/codings.md must be read, pushed to and collected for ever."""

import shutil
from collections import defaultdict
from datetime import timedelta
from pathlib import Path

import golden_remote
import pytest
import reference_codings
import reference_remote
from golden_remote import NOTES, survivor, tuned, weights
from reference_remote import COMMIT, DELTA, INDEX, MANIFEST, NO_PIECE, RAW
from test_golden import FILES, METADATA, everything, graph
from test_records import TYPES, golden_tree
from test_remote_format import as_bytes

import mstore

GOLDEN = Path(__file__).resolve().parents[1] / "golden/format-1/whole-remote"
#: The id and the seal of each version.
PINS = {
    "größe:v1": (
        "3294ae241ee14413969e28f3a69d6e0a",
        "sha256:4a9eee9dd6b567d3fed9dccd226d8b6ff8b7f3041e1ebd64abb8b1283ccf8e3c",
    ),
    "org/run:v3": (
        "fd97e948b189a4e2406bba219eff6288",
        "sha256:a245ae2fc227ea3b2a4d0aeb4940d2f37b305ac0a37f13a27daefdd69d105e4f",
    ),
    "org/run:v4": (
        "022a40304539905989f0ed38d1596191",
        "sha256:0be22ebf9277aec95b5b5c80828abce234b07bb103903cf42e5302a42de79754",
    ),
    "org/run:v5": (
        "21bb3f473e0051c49f1024583dc0976b",
        "sha256:c64448bb6c6b2a0c5ae948e2b8442034e7a8b42393233ef8fdab0f6da447fc61",
    ),
    "records:v1": (
        "20177b57b0d71ecf1f8357b10408d559",
        "sha256:0d6d74b18e6d018ab010801119030b51e368a52ffe117c5a361fd514901dbb15",
    ),
    "repacked:v2": (
        "b9f08921f771a2fc1b3fce7bcccffdbc",
        "sha256:0082dd611ec5f2b480c8e9c866387a6880f2fda4da8f323d4b8ea8783c42786b",
    ),
    "text:v1": (
        "9e5ed0577adea6d56dc288bf86b11dd1",
        "sha256:1c94ec5b448fe26dcd306942146c7fe62398793124a496f06550c534698c4a60",
    ),
    "text:v2": (
        "9e5ed0577adea6d56dc288bf86b11dd1",
        "sha256:1c94ec5b448fe26dcd306942146c7fe62398793124a496f06550c534698c4a60",
    ),
    "tuned:v1": (
        "f941dbc0e529e1035121c19be6d312fb",
        "sha256:a71be2552b7938675ea3d9e7821669a674a414bad52fbd5fa0dbf691f2b1001e",
    ),
}
TAGS = {"org/run": {"live": 5, "live~1": 4, "live~2": 3}, "text": {"first": 1}}
ARRAYS = {f"org/run:v{step}": weights(step) for step in (3, 4, 5)} | {"tuned:v1": tuned(), "repacked:v2": survivor()}


def read_all(remote):
    return {f"{name}:v{n}": remote.read(name, n) for name in remote.histories for n in remote.numbers(name)}


@pytest.fixture(scope="module")
def reference():
    return reference_remote.Remote(GOLDEN)


@pytest.fixture(scope="module")
def versions(reference):
    return read_all(reference)


def test_the_reference_reads_the_pinned_versions(reference, versions):
    assert {ref: (version.model.stored_id, version.seal) for ref, version in versions.items()} == PINS
    assert {name: tags for name in reference.histories if (tags := reference.tags(name))} == TAGS
    for ref, arrays in ARRAYS.items():
        assert {name: data for name, (_, _, data) in versions[ref].model.tree.items()} == as_bytes(arrays)
    whole = versions["größe:v1"].model
    assert (whole.metadata, whole.files) == (METADATA, FILES) and whole.table.table(9)
    assert {node[3] for node in whole.nodes[0]} == set(range(16))
    assert versions["records:v1"].model.tree["config"][0]["mstore.record"] == "record_samples.Config"


def test_it_uses_all_of_the_codings(versions, monkeypatch):
    used = defaultdict(set)

    class Noting(reference_codings.Reader):
        def stream(self, size):
            used["streams"].add(self.rest[0])
            return super().stream(size)

        def array(self, count, width):
            used["blocks"].add(min(-(-count // reference_codings.BLOCK), 2))
            return super().array(count, width)

    monkeypatch.setattr(reference_codings, "Reader", Noting)
    for route in {tuple(route) for version in versions.values() for route in version.routes}:
        reference_remote.follow(route)
        for piece in route:
            reader = Noting(piece.read())
            coding = 0 if piece.form == RAW else reader.byte()
            used["codings"].add(coding)
            if coding < reference_codings.PLANES:
                continue
            used[f"heads of {coding}"].add(head := reader.byte())
            used["tails"].add(bool(reader.take(piece.raw_length % (head & 15))))
            if coding in (reference_codings.SPARSE_ON_ZEROS, reference_codings.SPARSE):
                gaps = reader.number(piece.raw_length)
                used["gaps"].add("none" if gaps == 0 else "long" if 255 in reader.stream(gaps) else "short")
            elif coding == reference_codings.GROUPED:
                used["lowest"].add(min(reader.number(2048), 128).bit_length())
                used["groups"].add(min(reader.number(64), 2))

    heads = {0x01, 0x02, 0x04, 0x08, 0x31, 0x41, 0x51, 0x52, 0x82, 0x84, 0xB8}
    assert used.pop("lowest") > {0, 8}
    assert used == {
        "codings": {0, 1, 2, 3, 4, 5},
        "heads of 2": {head for head in heads if head & 15 > 1},
        **{f"heads of {coding}": heads for coding in (3, 4, 5)},
        "streams": {0, 1, 2},
        "blocks": {0, 1, 2},
        "tails": {False, True},
        "gaps": {"none", "short", "long"},
        "groups": {1, 2},
    }


def test_it_uses_all_of_the_format(reference, versions):
    root, histories = reference.root, reference.histories
    commits = [commit for history in histories.values() for commit in history.vector(2, COMMIT)]
    manifests = [reference.referred(commit[-1], MANIFEST) for commit in commits]
    indexes = [reference.referred(index, INDEX) for index in root.vector(7, "64s")]
    routes = [route for version in versions.values() for route in version.routes]
    live, chunks = reference.indexed(), {route[-1].hash for route in routes}
    deltas = {(piece.hash, piece.base) for piece in live if piece.form == DELTA}
    retired = {
        piece
        for index, _ in root.vector(8, "64sQ")
        for pack in reference.referred(index, INDEX).vector(0, "24sII")
        for piece in reference.listed_in(*pack)
    }
    run, child = ({route[-1].hash for route in versions[ref].routes} for ref in ("org/run:v4", "tuned:v1"))
    firsts = [manifest.vector(2, "I") for manifest in manifests]

    features = {
        "a chain of deltas": max(map(len, routes)) > 2,
        "a base that no version has": any(route[0].hash not in chunks for route in routes),
        "a base in another name": any(chunk in child - run and base in run for chunk, base in deltas),
        "a chunk both alone and as a delta": {p.hash for p in live if p.form != DELTA} & {own for own, _ in deltas},
        "deltas on each other": any((base, chunk) in deltas for chunk, base in deltas),
        "needed and optional ancestors": {a[3] for manifest in manifests for a in manifest.vector(4, "IIII")} == {0, 1},
        "plain and compressed catalogs": {manifest.scalar(1, "I") > 0 for manifest in manifests} == {False, True},
        "a chunk of zeros": any(NO_PIECE in each for each in firsts),
        "a repeated chunk": any(len(set(each) - {NO_PIECE}) < len(each) - each.count(NO_PIECE) for each in firsts),
        "no chunks": [] in firsts,
        "one model under two numbers": len({commit[1] for commit in commits}) < len(commits),
        "pruned numbers": (reference.numbers("org/run"), histories["org/run"].scalar(1, "Q")) == ([3, 4, 5], 6),
        "only a counter": (reference.numbers("gone"), histories["gone"].scalar(1, "Q")) == ([], 1),
        "tokens and a probed endpoint": len(root.vector(2, "Q")) == root.scalar(1, "Q") and root.vector(5, "Q"),
        "a floor after gc": root.scalar(3, "Q") == 2 and root.scalar(4, "Q") > 0,
        "a repacked, retired pack": {p.hash for p in retired} & {p.hash for p in live - retired},
        "several indexes, with models": len(indexes) > 1 and all(index.vector(3, "16s") for index in indexes),
    }
    assert [feature for feature, is_used in features.items() if not is_used] == []


def assert_holds(place):
    for ref, (model_id, seal) in PINS.items():
        assert (place.resolve(ref).id, place.seal(ref)) == (model_id, seal)
    assert {(name, tag): place.resolve(f"{name}:{tag}").number for name in TAGS for tag in TAGS[name]} == {
        (name, tag): number for name in TAGS for tag, number in TAGS[name].items()
    }
    for ref, arrays in ARRAYS.items():
        assert as_bytes(place.load(ref)) == as_bytes(arrays)
    run, whole = place.open("org/run:live~1"), place.open("größe")
    assert (run.metadata, run.files) == ({"step": 4}, NOTES)
    assert (repr(whole.tree()), whole.metadata, whole.files) == (repr(everything()), METADATA, FILES)
    assert whole.graph == graph()
    assert repr(place.load("records", types=TYPES)) == repr(golden_tree())
    assert place.load("text") == golden_remote.TEXT
    assert place.verify().ok


def test_it_is_listed_opened_and_pulled(store):
    remote = mstore.Remote(GOLDEN)
    assert {version.ref for name in remote.names() for version in remote.log(name)} == PINS.keys()
    assert_holds(remote)
    # The second step comes as deltas on the first.
    first, second = (store.pull(remote, f"org/run@{PINS[f'org/run:v{step}'][1]}").moved_bytes for step in (3, 4))
    assert 0 < second < first / 2
    store.pull(remote, remote.names(), all=True)
    assert_holds(store)


def test_it_is_pushed_to_and_collected(store, tmp_path):
    remote = mstore.Remote(folder := shutil.copytree(GOLDEN, tmp_path / "remote"))
    store.pull(remote, "org/run")
    store.save("org/run", weights(6))
    store.save("gone", survivor())
    report = store.push(remote, ["org/run", "gone"])
    assert [version.ref for version in report.versions] == ["org/run:v7", "gone:v2"]
    assert remote.gc(grace=timedelta(0)).freed_bytes > 0
    assert_holds(remote)

    after = read_all(reference_remote.Remote(folder))
    assert {ref: version.seal for ref, version in after.items()} == {ref: seal for ref, (_, seal) in PINS.items()} | {
        "org/run:v7": store.seal("org/run"),
        "gone:v2": PINS["repacked:v2"][1],
    }
    assert max(map(len, after["org/run:v7"].routes)) > 1
