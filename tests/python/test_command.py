"""The mstore command."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mstore

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def model(store):
    random, flat = np.random.default_rng(0), np.arange(8.0)
    tree = {"wte": random.random((100, 8), np.float32), "q": flat[:4], "k": flat[4:]}
    tree |= {f"h.{i}.attn.weight": random.random((8, 8), np.float32) for i in range(12)} | {"head": tree["wte"]}
    store.save("base", {"wte": tree["wte"]})
    return store.save("gpt", tree, metadata={"note": "hello"}, files={"config.json": b"{}"}, tags=["best"])


def test_version(cli):
    assert cli("--version").stdout == f"mstore {mstore.__version__}\n"


def test_inspect_summarises_folds_and_marks(cli, model):
    text = cli("inspect", "gpt").stdout
    for pattern in (
        r"parameters +1,576 in 16 tensors",
        r"saved +3\.12 KiB by ties",
        r"shared +3\.12 KiB with 'base'",
        r"h\.\[0-11\]\.attn\.weight +float32 +\[8, 8\] +12 x 256 B",
        r"head .* tied to wte, shared",
        r"k .* compacted #1",
        r"note = hello",
        model.id,
    ):
        assert re.search(pattern, text), text
    assert cli("inspect", "gpt", "--all").stdout.count(".attn.") == 12
    assert "wte" not in cli("inspect", "gpt", "--filter", "attn").stdout


def test_a_fold_names_only_tensors_that_exist(cli, store):
    store.save("m", {f"l.{i}.e.{j}": np.ones(1) for i, j in [(0, 0), (0, 1), (0, 3), (1, 0)]})
    assert re.findall(r"^l\S+", cli("inspect", "m").stdout, re.MULTILINE) == ["l.0.e.[0-1,3]", "l.1.e.0"]


def test_inspect_as_json(cli, model):
    report = cli("inspect", "gpt:best", "--json")
    assert (report["format"], report["id"], report["metadata"], report["files"]) == (
        "mstore",
        model.id,
        {"note": "hello"},
        ["config.json"],
    )
    assert report["logical_bytes"] - report["stored_bytes"] == 3200
    head = {"name": "head", "dtype": "float32", "shape": [100, 8], "nbytes": 3200, "storage": 0, "tied_to": "wte"}
    assert report["tensors"][-1].items() >= head.items()


def test_stats_count_what_is_not_finite(cli, store):
    store.save("m", {"x": np.array([1, 3, np.nan, np.inf, -np.inf])}, metadata={"nan": np.nan, "big": -(2**70)})
    report = cli("inspect", "m", "--stats", "--json")
    assert report["metadata"] == {"nan": "NaN", "big": -(2**70)}
    assert report["tensors"][0]["stats"].items() >= {"min": 1, "max": 3, "mean": 2, "nans": 1, "infinities": 2}.items()


def test_inspect_reads_no_tensor_bytes(cli, tmp_path):
    size = 1 << 40
    header = b'{"x":{"dtype":"U8","shape":[%d],"data_offsets":[0,%d]}}' % (size, size)
    (path := tmp_path / "sparse").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + size)
    assert "1.00 TiB logical" in cli("inspect", path).stdout
    path.unlink()


def test_control_characters_are_escaped(cli, store):
    store.save("m", {"a\x1b[2J\n\x9b": np.ones(1)}, metadata={"\x1b]0;": "\x07"}, files={"\x1b": b""})
    store.save("m", {})
    for text in (cli("inspect", "m:v1").stdout, cli("diff", "m:v1", "m", status=1).stdout):
        assert r"a\x1b[2J\x0a\xc2\x9b" in text
        assert not set(text) & set("\x1b\x07\x9b")
    text = subprocess.check_output(["mstore", "inspect", "m:v1", "--json"], text=True)
    assert not set(text) & set("\x1b\x07\x9b")
    assert json.loads(text)["tensors"][0]["name"] == "a\x1b[2J\n\x9b"


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_is_for_terminals(cli, model, no_color, coloured):
    reading, writing = pty.openpty()
    subprocess.run(
        ["mstore", "ls"], stdout=writing, env=os.environ | {"TERM": "xterm", "NO_COLOR": no_color}, check=True
    )
    assert (b"\x1b[" in os.read(reading, 10000)) == coloured
    assert "\x1b" not in cli("ls").stdout
    os.close(reading)
    os.close(writing)


def test_an_existing_path_wins_over_a_ref(cli, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "did you mean 'gpt'" in cli("inspect", "gtp", status=1).stderr
    file_id = mstore.save_file({}, "gpt")
    assert cli("inspect", "gpt", "--json")["id"] == file_id
    assert "for the store's model, write 'gpt:v1'" in cli("verify", "gpt").stderr
    assert cli("verify", "./gpt").stderr == ""


def test_a_session_from_import_to_gc(cli, store, tmp_path):
    mstore.save_file({"w": np.arange(1000.0), "b": np.ones(2)}, source := tmp_path / "with space.mstore")
    mstore.save_file({"b": np.zeros(2)}, patch := tmp_path / "patch.mstore")
    assert cli("convert", source, tmp_path / "m.safetensors", "--json") == [str(tmp_path / "m.safetensors")]
    assert cli("import", tmp_path / "m.safetensors", "m", "--tag", "base", "--expect", "absent", "--json")["tags"] == [
        "base"
    ]
    cli("import", source, "m", "--expect", "absent", status=1)
    assert cli("derive", "m", "--tensors", patch, "--metadata", "k=v", "--json")["bytes_added"] == 16
    assert cli("diff", source, "m:base").stdout == "identical\n"
    assert cli("diff", "m:base", "m", "--json", status=1)["changed"] == ["b"]
    assert "2 of 2 elements" in cli("diff", "m:base", "m", "--sizes", status=1).stdout
    cli("tag", "m", "best")
    assert [(row["name"], row["versions"]) for row in cli("--json", "ls")] == [("m", 2)]
    assert [row["tags"] for row in cli("log", "m", "--json")] == [["best"], ["base"]]
    cli("cp", "m:base", "m", tmp_path / "backup")
    assert (
        cli("--store", tmp_path / "backup", "du", "--json")["stored_bytes"]
        == cli("du", "--json")["stored_bytes"]
        == 8032
    )
    cli("export", "m:best", tmp_path / "out")
    assert mstore.load_file(tmp_path / "out")["b"].tolist() == [0, 0]
    cli("untag", "m", "base")
    assert [row["ref"] for row in cli("prune", "m", "--keep", "1", "--json")] == ["m:v1"]
    cli("rm", "m", status=2)
    cli("rm", "m", "--all")
    assert cli("gc", "-n", "--json")["freed_bytes"] == cli("gc", "--json")["freed_bytes"] > 8032
    assert store.usage().stored_bytes == 0


def test_verify_exits_with_1_on_damage(cli, store, model):
    assert cli("verify").stdout.startswith("ok")
    path, offset, _ = store.open("gpt").locate("q")
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), b"\xff", offset)
    assert "damaged 'q' in gpt:v1" in cli("verify", status=1).stdout
    assert not cli("verify", store.path, "--json", status=1)["ok"]
    cli("verify", "base")


@pytest.mark.parametrize("name, warned", [("m.safetensors", True), ("m.npz", False), ("m.mstore", False)])
def test_verify_warns_if_it_could_not_see_damage(cli, store, tmp_path, name, warned):
    store.export_model(store.save("m", {"w": np.ones(3)}), tmp_path / name)
    assert ("has no checksums" in cli("verify", tmp_path / name).stderr) == warned


def test_the_quickstart_runs(tmp_path, build_dir):
    environment = os.environ | {"PERL5LIB": str(build_dir / "bindings/perl/lib")}
    command = [sys.executable, ROOT / "examples/quickstart.py", tmp_path]
    text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    together, copies = map(float, re.search(r"together (\S+) MiB .* take (\S+) MiB", text).groups())
    assert "layers.[0-6].down.weight" in text
    assert together < 0.3 * copies
    assert mstore.Store(tmp_path / "second").resolve("tuned").id == mstore.Store(tmp_path / "store").resolve("tuned").id
