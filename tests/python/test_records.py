"""A save keeps the objects that checkpoints hold, and a load makes only those that are listed or asked for."""

import collections
import copy
import dataclasses
import enum
import json
import os
import pathlib
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
import reference_reader
import torch
from record_samples import Access, Callback, Config, Mode, Schedule, listed_values, rarer_values

import mstore
from mstore import Record

GOLDEN = pathlib.Path(__file__).resolve().parents[1] / "golden" / "format-1" / "records.mstore"
RARER_GOLDEN = GOLDEN.with_name("rarer-records.mstore")
TYPES = [Config, Schedule, Mode, Access]


@pytest.fixture
def round_trip(store):
    return lambda tree, **options: store.load(store.save("m", tree), **options)


def test_listed_values_come_back_as_they_were(store):
    tree = [listed_values(), rarer_values()]
    version = store.save("m", tree)
    loaded = store.load(version)
    assert loaded == tree and repr(loaded) == repr(tree)
    assert loaded[0]["ordered"]._metadata == tree[0]["ordered"]._metadata
    assert store.save("m", loaded).id == version.id


def test_a_scheduler_with_a_counter_resumes(round_trip):
    def build():
        optimizer, kinds = torch.optim.SGD([torch.ones(1)], 1.0), torch.optim.lr_scheduler
        optimizer.step()
        return kinds.SequentialLR(
            optimizer, [kinds.ConstantLR(optimizer, 1.0), kinds.MultiStepLR(optimizer, [2.0])], [1]
        )

    scheduler = build()
    scheduler.load_state_dict(round_trip(build().state_dict()))
    for _ in range(4):
        scheduler.optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr() == [0.1]


def test_the_order_of_a_set_does_not_reach_the_id(tmp_path):
    program = (
        "import mstore, sys; words = set('abcdefgh')\n"
        "print(mstore.save_file([words, {frozenset(words), frozenset('xyz'), ('a', frozenset('pq'))}], sys.argv[1]))"
    )
    command = [sys.executable, "-c", program, tmp_path / "m.mstore"]
    assert len({subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"}) == 1


def test_dataclasses_and_enums_are_records_unless_asked_for(store, tmp_path):
    tree = {"config": Config(0.5), "access": {Access.READ | Access.WRITE: Access.READ}, "modes": {Mode.FAST}}
    version = store.save("m", tree)
    mode = Record("record_samples.Mode", ("fast",))
    schedule = Record("record_samples.Schedule", state={"steps": (10, 20), "mode": mode})
    inert = store.load("m")
    assert inert["config"] == Record("record_samples.Config", state={"lr": 0.5, "schedule": schedule, "mean": None})
    assert (inert["config"]["lr"], inert["modes"]) == (0.5, {mode})
    assert store.save("m", inert).id == version.id
    assert pickle.loads(pickle.dumps(inert)) == copy.deepcopy(inert) == inert
    assert repr(store.load("m", types=TYPES)) == repr(tree)
    assert store.load("m", types=Config)["config"].schedule == schedule
    mstore.save_file(inert, tmp_path / "m.mstore")
    assert repr(mstore.load_file(tmp_path / "m.mstore", types=TYPES)) == repr(tree)


def test_a_class_may_have_moved_or_gained_fields(store):
    @dataclasses.dataclass
    class Later:
        lr: float
        tags: list = dataclasses.field(default_factory=list)

    @dataclasses.dataclass
    class Stricter:
        needed: int

    store.save("m", Config(0.5))
    assert isinstance(store.load("m", types=[Later]), Record)
    assert store.load("m", types={"record_samples.Config": Later}) == Later(0.5)
    with pytest.raises(mstore.ArgumentError, match=r"record_samples\.Config.*'needed'"):
        store.load("m", types={"record_samples.Config": Stricter})
    for wrong in ("record_samples.Config", [os.system], {"posix.system": os.system}, [Config()]):
        with pytest.raises(mstore.ArgumentError, match="takes classes"):
            store.load("m", types=wrong)


def test_what_post_init_made_is_kept_or_named_and_never_made_twice(round_trip):
    @dataclasses.dataclass
    class Derived:
        size: int

        def __post_init__(self):
            self.size *= 2
            self.half, self.hook = self.size // 2, print

    with pytest.warns(mstore.LossWarning, match="Derived is saved without hook"):
        assert vars(round_trip(Derived(4), types=Derived)) == {"size": 8, "half": 4}


def test_tensors_in_records_have_flat_names_and_ties(store):
    mean = np.arange(3.0)
    tree = {
        "config": Config(mean=mean),
        "queue": collections.deque([mean, np.ones(1)]),
        "by key": {(0, 1): np.ones(2), "w": np.ones(3), None: np.ones(4)},
        "call": Record("m.f", (1, np.ones(5)), [np.ones(6)]),
    }
    model = store.open(store.save("m", tree))
    names = ["config/mean", "queue/0", "queue/1", "by key/(0, 1)", "by key/w", "by key/None"]
    assert list(model) == [*names, "call/@args/1", "call/@state/0"]
    loaded = model.tree()
    assert loaded["config"].state["mean"] is loaded["queue"][0]
    assert list(store.load("m", select="by key/(*")["by key"]) == [(0, 1)]
    assert store.load("m", select="*/lr") == {"config": Record("record_samples.Config", state={"lr": 0.1})}
    changed = store.load(store.derive("m", tensors={"config/mean": np.zeros(1)}), types=TYPES)
    assert (changed["config"].mean.tolist(), changed["config"].schedule) == ([0], Schedule())


def test_a_subtree_may_be_a_record_or_lie_in_one(store, tmp_path):
    torch.save({"ema": torch.nn.Linear(1, 1), "config": Config(mean={"w": torch.ones(1)})}, path := tmp_path / "m.pt")
    assert mstore.load_file(path, subtree="config", types=TYPES).schedule == Schedule()
    assert list(mstore.load_file(path, subtree="config/mean")) == ["w"]
    assert list(store.open(store.import_model(path, "m", subtree="ema"))) == ["weight", "bias"]


def test_keys_that_are_tensors_or_equal_records_are_all_kept(store):
    weight = torch.nn.Parameter(torch.ones(2))
    version = store.save("m", {"weight": weight, "state": {weight: 1, torch.ones(2): 2}})
    loaded = store.load("m")
    assert (loaded["state"][loaded["weight"]], len(loaded["state"])) == (1, 2)
    assert [key.args[0].tolist() for key in store.load("m", framework="numpy")["state"]] == [[1, 1]] * 2

    same = dataclasses.make_dataclass("Same", [], eq=False)
    version = store.save("m", [{same(): 1, same(): 2}, {same(), same()}])
    loaded = store.load("m")
    assert (list(loaded[0].values()), len(loaded[1])) == ([1, 2], 2)
    assert store.save("m", loaded[0]).id == store.save("m", {same(): 1, same(): 2}).id != version.id


def test_what_looks_like_a_record_stays_a_dict(round_trip):
    head = {"mstore.record": "builtins.set", "form": "call", "members": "items"}
    assert round_trip(head) == head
    for metadata in (head, {"mstore.record": (head,)}):
        state = collections.OrderedDict({0: 1})
        state._metadata = metadata
        loaded = round_trip(state)
        assert (type(loaded), loaded, loaded._metadata) == (collections.OrderedDict, state, metadata)
    record = Record("m.C", (1,), {"@args": 2, "@state": 3}, contents={"@keys": 4, "@args": 5})
    assert round_trip(record) == record


@pytest.mark.parametrize(
    "record",
    [
        Record("builtins.bytearray", (1 << 60,)),
        Record("collections.deque", (range(1 << 60), None)),
        Record("builtins.range", ("a",)),
        Record("builtins.set", state={"a": 1}),
        Record("collections.defaultdict", (Record("builtins.eval", form="name"),)),
        Record("zoneinfo.ZoneInfo", ("../../x",)),
        Record("torch.device", ("nowhere",)),
        Record("torch.NoTensor", form="name"),
        Record("mstore.cycle", ("m.C", 3)),
        Record("builtins.getattr", (1, "real")),
        Record("antigravity.fly", form="call"),
    ],
    ids=lambda record: record.type,
)
def test_a_record_that_does_not_fit_the_list_stays_one(round_trip, record):
    assert round_trip(record) == record
    assert "antigravity" not in sys.modules


def test_numpy_gets_no_torch_values(round_trip):
    assert repr(round_trip([torch.Size([2]), torch.device("cuda:1")], framework="numpy")) == "[(2,), 'cuda:1']"


def holds_itself():
    config = Config()
    config.mean = config
    return config


@pytest.mark.parametrize(
    ("value", "place"),
    [
        (Config(mean=Callback()), "outer/mean"),
        ({(1, print): 0}, "outer/@keys/1"),
        ({0.5: [print]}, "outer/0.5/0"),
        ({print}, "outer/0"),
        (enum.Enum("Odd", {"A": object()}).A, "outer/@args/0"),
        (Config, "outer"),
        (holds_itself(), "outer/mean/mean"),
        (Record("m.C", form="other"), "outer"),
        (Record("m.C", 1), "outer"),
        (mstore.Composite("mine", {0.5: np.ones(1)}), "outer"),
    ],
)
def test_what_cannot_be_kept_is_refused_with_its_path(store, tmp_path, value, place):
    with pytest.raises(mstore.UnsupportedError, match=f"cannot save '{place}"):
        store.save("m", {"fine": np.ones(3), "outer": value})
    assert list(tmp_path.iterdir()) == []


def test_records_in_metadata_diffs_and_the_command(store, cli, tmp_path):
    metadata = {"out": pathlib.Path("/a"), "shape": torch.Size([2])}
    first = store.save("m", {"w": np.ones(1), "config": Config(), "out": pathlib.Path("/a")}, metadata=metadata)
    store.save("m", {"w": np.ones(1), "config": Config(0.2), "out": pathlib.Path("/b")})
    assert first.metadata == metadata
    assert sorted(store.diff(first, "m").values.changed) == ["config/lr", "out"]
    for wrong in ({0.5: 1}, Config()):
        with pytest.raises(mstore.UnsupportedError, match="'metadata' must be a dict"):
            store.save("m", {}, metadata=wrong)

    report = cli("inspect", "m:v1", "--json")
    assert report["metadata"] == {"out": {"type": "pathlib.PosixPath", "args": ["/a"]}, "shape": [2]}
    assert report["records"][1] == {"type": "record_samples.Schedule", "count": 1, "first": "config/schedule"}
    assert "pathlib.PosixPath at out" in cli("inspect", "m").stdout
    assert "'config'" in cli("export", "m", tmp_path / "m.safetensors").stderr


def test_a_size_is_still_a_shape_in_composites_graphs_and_gguf(round_trip, store, tmp_path):
    shape = torch.Size([2, 3])
    store.export_model(store.save("g", {}, metadata={"shape": shape}), tmp_path / "m.gguf")
    assert mstore.open_file(tmp_path / "m.gguf").metadata["shape"] == [2, 3]
    assert type(round_trip(mstore.Composite("mine", {}, {"shape": shape})).attrs["shape"]) is tuple
    graph = mstore.Graph([mstore.GraphNode("null", "x")], [(0, 0)], {"shape": shape})
    assert json.loads(graph.to_json())["attrs"]["shape"] == ["list_int", [2, 3]]


def golden_tree():
    module = Record("m.Net", ({"training": True},), {"a.weight": np.ones(2)}, form="module")
    records = [module, Record("m.f", form="name"), Record("m.List", (np.ones(1),), (1, 2), contents=[3])]
    return {"listed": listed_values(), "config": Config(mean=np.arange(2)), "records": records}


def test_golden_records(tmp_path):
    """The file is never rewritten."""
    assert repr(mstore.load_file(GOLDEN, types=TYPES, verify=True)) == repr(golden_tree())
    assert mstore.save_file(golden_tree(), tmp_path / "m.mstore") == mstore.open_file(GOLDEN).id


def rarer_golden_tree():
    """The rest of "Records" in schema/conventions.md, as a save takes it."""
    disguised = collections.OrderedDict({0: 1})
    disguised._metadata = {"mstore.record": "builtins.set"}
    from_pickles = [
        Record("mstore.cycle", ("m.C", 0)),
        Record("mstore.repeat", ("builtins.list",)),
        Record("mstore.call", (Record("m.f"), (1,))),
        Record("mstore.persistent_id", ("id",)),
        Record("mstore.extension.7", form="name"),
    ]
    return {
        "rarer": rarer_values(),
        "flags": Access.READ | Access.WRITE,
        "disguised": disguised,
        "tensors outside": Record("m.f", (np.ones(1),), [np.ones(2)], contents={(np.float32(1), "a"): 1}, form="call"),
        "a tensor as a key": {torch.ones(1): 1},
        "pairs": Record("m.Map", state={"a": 1}, contents={"@state": np.ones(3), 2: 3}),
        "from pickles": from_pickles,
        "defaults": Record("collections.defaultdict", (list,), contents={"a": [1]}, form="call"),
        "surrogates": Record("builtins.str", (b"\xed\xa0\x80",), form="call"),
    }


def test_rarer_golden_records(tmp_path):
    """The file is never rewritten."""
    expected = rarer_golden_tree() | {"defaults": collections.defaultdict(list, a=[1]), "surrogates": "\ud800"}
    loaded = mstore.load_file(RARER_GOLDEN, types=TYPES, verify=True)
    assert repr(loaded) == repr(expected) and loaded["disguised"]._metadata == expected["disguised"]._metadata
    assert mstore.save_file(rarer_golden_tree(), tmp_path / "m.mstore") == mstore.open_file(RARER_GOLDEN).id


def records_in(value):
    """Their heads and members, in a tree of the reference reader's."""
    if isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], dict) and "mstore.record" in value[0]:
        yield value
    if isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            yield from records_in(part)


def test_the_golden_records_hold_all_that_the_format_lists():
    records = list(records_in([reference_reader.read_model_file(path).tree for path in (GOLDEN, RARER_GOLDEN)]))
    heads = [head for head, _ in records]
    assert {head.get("form") for head in heads} >= {"object", "call", "name", "module"}
    assert {head.get("members") for head in heads} == {"items", "pairs", "state", None}
    assert {key for head in heads for key in head} == {"mstore.record", "form", "members", "args", "state", "keys"}
    assert {key for _, members in records for key in members} >= {"@args", "@state", "@keys"}

    table = (GOLDEN.parents[3] / "schema/conventions.md").read_text().split("| Type | Parts |")[1].split("\n\n")[0]
    listed, module = set(), ""
    for cell in re.findall(r"^\| (.*?) \|", table, re.MULTILINE):
        for name in re.findall(r"`(.*?)`", cell):
            if name.endswith("."):
                module = name
            else:
                listed.add(name if "." in name else module + name)
    types = {str(head["mstore.record"]).replace(".7", ".N") for head in heads}
    assert len(listed) >= 30 and listed - types == set()


def test_perl_reads_writes_and_keeps_records(build_dir, tmp_path):
    program = """
        my $tree = MStore::load_file( $ARGV[0] );
        say MStore::save_file( $tree, $ARGV[1] );
        say join ' ', $tree->{config}->type, $tree->{config}->state->{lr}, $tree->{listed}{torch}[2]->@*,
            $tree->{listed}{counters}[0]{60}, $tree->{listed}{keys}{'(0, a)'}, $tree->{records}[2]->items->@*;
        my $other = MStore::Record->new( 'm.Map', pairs => [ [ 0.5, 1 ], [ 'b', 2 ] ] );
        MStore::save_file( $other, $ARGV[1] );
        say join ' ', map { $_->@* } MStore::load_file( $ARGV[1] )->pairs->@*;
        my $path = MStore::Record->new( 'pathlib.PosixPath', args => ['/data'], form => 'call' );
        my $map  = MStore::Record->new( 'builtins.dict', pairs => [ [ 0.5, $path ] ], form => 'call' );
        MStore::save_file( MStore::Record->new( 'record_samples.Config', state => { mean => $map } ), $ARGV[1] );
    """
    command = ["perl", f"-I{build_dir}/bindings/perl/lib", "-MMStore", "-E", program, GOLDEN, tmp_path / "m.mstore"]
    lines = subprocess.check_output(command, text=True).splitlines()
    assert lines == [mstore.open_file(GOLDEN).id, "record_samples.Config 0.1 2 3 2 4 3", "0.5 1 b 2"]
    assert mstore.load_file(tmp_path / "m.mstore", types=TYPES) == Config(mean={0.5: pathlib.Path("/data")})
