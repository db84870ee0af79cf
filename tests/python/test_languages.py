"""C++, Python and Perl each write one sample, and each reads all three."""

import collections
import dataclasses
import inspect
import json
import os
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import mstore

ROOT = Path(__file__).resolve().parents[2]
PEERS = Path(__file__).with_name("languages")
LANGUAGES = ["cpp", "python", "perl"]
NATIVE = [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
NATIVE += ["float32", "float64", "complex64", "complex128"]
FLOAT8 = ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu", "e4m3", "e3m4", "e4m3b11fnuz"]

# One worker compiles the C++ peer for all of them.
pytestmark = pytest.mark.xdist_group("languages")


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def sample():
    counting = np.arange(6).reshape(2, 3)
    tree = {name: counting.astype(name) for name in NATIVE}
    tree |= {f"float8_{name}": counting.astype("u1").view(getattr(ml_dtypes, f"float8_{name}")) for name in FLOAT8}
    tree |= {name: counting.astype("u2").view(name) for name in ("float16", "bfloat16")}
    base = tree["float32"]
    tree |= {"bool": counting % 2 == 1, "tied": base, "turned": base.T, "row": base[1]}
    return dict(sorted((tree | {"é": [1, 2.5, "ü", True, None, b"\xff"]}).items()))


def lines(tensors):
    return [
        " ".join([name, array.dtype.name, "".join(f"{n}," for n in array.shape), *map(str, array.tobytes())])
        for name, array in tensors.items()
        if isinstance(array, np.ndarray)
    ]


@pytest.fixture(scope="module")
def perl(build_dir):
    return ["perl", f"-I{build_dir}/bindings/perl/lib"]


@pytest.fixture(scope="module")
def peers(build_dir, perl, tmp_path_factory):
    program, library = tmp_path_factory.mktemp("peer") / "peer", build_dir.resolve() / "src"
    flags = ["-std=c++20", f"-I{ROOT}/include", f"-L{library}", f"-Wl,-rpath,{library}", "-lmstore"]
    run(os.environ.get("CXX", "c++"), PEERS / "peer.cpp", "-o", program, *flags)
    return {"cpp": [program], "perl": [*perl, PEERS / "peer.pl"]}


@pytest.mark.parametrize("reader", LANGUAGES)
@pytest.mark.parametrize("writer", LANGUAGES)
def test_every_reader_reads_every_writer(store, peers, writer, reader):
    if writer == "python":
        store.save("m", sample())
    else:
        run(*peers[writer], "write", store.path, "m")
    if reader == "python":
        seen = lines(store.open("m"))
        store.save("again", store.load("m"))
    else:
        seen = run(*peers[reader], "read", store.path, "m").splitlines()
    assert seen == lines(sample())
    assert store.resolve("m").id == store.resolve("again").id == store.save("expected", sample()).id


def test_a_load_and_save_in_perl_keeps_what_only_python_has(store, perl):
    layer = torch.nn.Linear(3, 2).bfloat16()
    optimiser = torch.optim.Adam(layer.parameters())
    layer(torch.ones(3, dtype=torch.bfloat16)).sum().backward()
    optimiser.step()
    buffer = np.arange(16, dtype=np.uint8)
    tree = {
        "state": layer.state_dict(),
        "optimiser": optimiser.state_dict(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "sparse": torch.eye(3).to_sparse(),
        "packed": torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        "mixed": [buffer, buffer[4:].view(np.float32), buffer[::-2], np.broadcast_to(buffer[:2], (3, 2))],
        "ordered": collections.OrderedDict(b=1, a=2.0),
        "scalars": (np.float16(1.5), np.int64(3), np.zeros(()), np.zeros((0, 2)), torch.float16, np.dtype("i2")),
        "integers": [sign * 2**power + step for sign in (1, -1) for power in (63, 64, 71, 72) for step in (-1, 0, 1)],
    }
    graph = mstore.Graph([mstore.GraphNode("null", "é", {"k": "1"})], [(0, 0)], {"n": 1, "names": ["1"]})
    version = store.save("m", tree, metadata={"z": 1, "a": (2,)}, files={"f": b"\xff"}, graph=graph)
    script = """
        my $store = MStore::Store->new(shift);
        my $model = $store->open('m');
        print $store->save('again', $model->tree, map { $_ => $model->$_ } qw(metadata files graph))->id;
    """
    assert run(*perl, "-MMStore", "-e", script, store.path) == version.id


def test_keys_that_perl_would_merge_are_refused(store, perl):
    store.save("m", {1: "number", "1": "text"})
    script = "eval { MStore::Store->new(shift)->load('m') }; print ref $@, $@"
    assert re.match("MStore::UnsupportedError.*'1'", run(*perl, "-MMStore", "-e", script, store.path))


def test_the_perl_example_copies_nothing(store, perl):
    large = np.ones((4096, 4096), np.float32)
    store.save("é", sample() | {"large": large, "large_turned": large.T, "bits": large.astype(ml_dtypes.bfloat16)})
    summary = run(*perl, ROOT / "examples" / "read.pl", store.path, "é")
    count, read, added = map(float, re.findall(r"-?[\d.]+", summary))
    assert (count, read) == (len(lines(sample())) + 3, 160)
    assert added < 8


def test_perl_and_python_share_a_remote(store, perl, tmp_path):
    remote = mstore.Remote(tmp_path / "remote")
    store.push(remote, store.save("m", sample()))
    script = """
        my ( $store, $remote ) = ( MStore::Store->new(shift), MStore::Remote->new(shift) );
        $store->save( 'again', $remote->load( 'm@' . shift ), tags => 'live' );
        my $report = $store->push( $remote, 'again:live' );
        print join q{ }, $remote->seal('again'), $report->{moved_bytes}, sort keys $report->%*;
    """
    printed = run(*perl, "-MMStore", "-e", script, tmp_path / "perl", remote.location, store.seal("m"))
    assert printed.split() == [store.seal("m"), "0", *sorted(calls_of(mstore.TransferReport))]
    assert lines(remote.open("again:live")) == lines(sample())


def calls_of(kind):
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    owners = [base for base in kind.__mro__ if base.__module__.startswith("mstore")]
    return {name for name in fields.union(*map(vars, owners)) if not name.startswith("_")}


def test_both_bindings_have_the_same_operations(perl):
    in_perl = {
        name: set(calls) - {"new"} for name, calls in json.loads(run(*perl, PEERS / "peer.pl", "operations")).items()
    }
    public = {name: getattr(mstore, name) for name in mstore.__all__}
    classes = {name: kind for name, kind in public.items() if inspect.isclass(kind)}
    errors = {name for name, kind in classes.items() if issubclass(kind, Exception)}
    # Reports and nodes are hashes in Perl.
    reports = {name for name, kind in classes.items() if dataclasses.is_dataclass(kind)} - {"Version", "Composite"}
    reports.add("TransferReport")
    in_python = {name: calls_of(classes[name]) for name in set(classes) - errors - reports}
    in_python[""] = {name for name, value in public.items() if inspect.isfunction(value)}
    in_python["Ops"] = set(mstore.ops.__all__) - {"Operator"}
    # The rest of it takes live Gluon blocks.
    in_python["MXNet"] = set(mstore.mxnet.__all__) - {
        "ExportedPaths",
        "parameters",
        "load_parameters",
        "save_parameters",
    }

    # What Python gets from its dtypes and from the Mapping protocol.
    in_python[""] |= {"dtype", "as_dtype", "to_float"}
    # Python's `copy` gives a list that is also the report.
    in_python["Store"].add("copy_with_report")
    in_python["Model"] |= {"names", "count", "contains", "file", "file_names"}
    in_python["Watch"].add("next")
    assert {name: in_perl.get(name) for name in in_python} == in_python
    assert errors <= set(in_perl)
