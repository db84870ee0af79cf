"""`subtree`, for a load, an import, an export and a conversion."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import mstore


@pytest.fixture
def module():
    return torch.nn.ModuleDict({"net": torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))})


@pytest.fixture
def checkpoint(tmp_path, module):
    optimizer = [{"exp_avg": torch.rand(1 << 20)}]
    torch.save({"state_dict": module.state_dict(), "optimizer_states": optimizer, "epoch": 1}, tmp_path / "m.ckpt")
    return tmp_path / "m.ckpt"


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("mode", ["private", "copy"])
def test_every_place_loads_one(store, tmp_path, checkpoint, module, mode):
    store.push(remote := mstore.Remote(tmp_path / "remote"), store.import_model(checkpoint, "m"))
    options = {"subtree": "state_dict", "mode": mode, "verify": True}
    loads = [place.load("m", **options) for place in (store, remote, mstore.Cache(remote, tmp_path / "cache"))]
    for loaded in *loads, mstore.load_file(checkpoint, **options), store.open("m").tree(subtree="state_dict/"):
        assert_same(loaded, module.state_dict())
        assert loaded._metadata == module.state_dict()._metadata
    assert store.load("m", subtree="epoch") == 1
    assert list(store.load("m", subtree="optimizer_states/0")) == ["exp_avg"]
    assert list(remote.load("m", subtree="state_dict", select="net.0.*")) == ["net.0.weight", "net.0.bias"]


def test_a_prefix_of_keys_serves(checkpoint, module, store):
    for name in "state_dict/net", "state_dict/net.":
        inner = mstore.load_file(checkpoint, subtree=name)
        assert_same(inner, module["net"].state_dict())
        assert inner._metadata == module["net"].state_dict()._metadata
    store.save("flat", {"a/x": 1, "a.y": 2, "ab": 3, "[b]*": {"c[0]": 4, "d": 5}, "b": {"c0": 6}})
    assert store.load("flat", subtree="a") == {"x": 1}
    assert store.load("flat", subtree="[b]*", select="c[0]") == {"c[0]": 4}


def test_a_wrong_name_is_refused_with_the_right_ones(store, checkpoint, tmp_path):
    for name, advice in ("statedict", "did you mean 'state_dict'"), ("optimizer_states/first", "'optimizer_states/0'"):
        with pytest.raises(mstore.NotFoundError, match=f"no subtree.*{advice}"):
            store.import_model(checkpoint, "m", subtree=name)
    with pytest.raises(mstore.NotFoundError, match="names within it"):
        mstore.load_file(checkpoint, subtree="state_dict", select="state_dict/*")
    with pytest.raises(mstore.ArgumentError, match=r"'epoch'.*no model"):
        mstore.convert(checkpoint, tmp_path / "out.safetensors", subtree="epoch")
    store.save("twice", {"a": {"x": 1}, "a/y": 2})
    with pytest.raises(mstore.ConflictError, match="ambiguous"):
        store.export_model("twice", tmp_path / "out.mstore", subtree="a")
    assert store.names() == ["twice"]


def test_a_part_is_the_model_that_a_save_of_it_gives(store, tmp_path):
    shared = np.arange(1000.0)
    store.save("whole", {"part": {"head": shared[:2], "tied": shared[:2]}, "secret": shared}, files={"a.txt": b"a"})
    expected = store.save("part", {"head": shared[:2], "tied": shared[:2]}, files={"a.txt": b"a"})
    store.export_model("whole", tmp_path / "part.mstore", subtree="part")
    assert mstore.open_file(tmp_path / "part.mstore").id == expected.id
    store.export_model("whole", tmp_path / "whole.mstore")
    imported = store.import_model(tmp_path / "whole.mstore", "again", subtree="part", metadata={"step": 3})
    assert imported.id == store.derive("part", metadata={"step": 3}).id
    assert store.import_model(tmp_path / "part.mstore", "noted", metadata={"step": 3}).id == imported.id


def test_the_command_names_the_subtree_and_writes_it(cli, store, tmp_path, checkpoint, module):
    assert "--subtree state_dict" in cli("convert", checkpoint, tmp_path / "all.safetensors").stderr
    cli("import", checkpoint, "m")
    assert "--subtree state_dict" in cli("export", "m", tmp_path / "all.safetensors").stderr
    cli("convert", checkpoint, tmp_path / "a.safetensors", "--subtree", "state_dict")
    cli("export", "m", tmp_path / "b.safetensors", "--subtree", "state_dict")
    cli("convert", tmp_path / "all.safetensors", tmp_path / "c.safetensors", "--subtree", "state_dict")
    for name in "abc":
        module.load_state_dict(safetensors.torch.load_file(tmp_path / f"{name}.safetensors"))
    cli("import", checkpoint, "part", "--subtree", "state_dict", "--metadata", "run=7")
    assert (list(store.open("part")), store.resolve("part").metadata) == (list(module.state_dict()), {"run": "7"})


def test_a_remote_sends_only_the_part(store, tmp_path):
    store.save("m", {"small": {"w": np.arange(3.0)}, "large": np.random.default_rng(0).random(1 << 19)})
    store.push(remote := mstore.Remote(tmp_path / "remote"), "m", compress=False)
    pack = max((path for path in (tmp_path / "remote").rglob("*") if path.is_file()), key=lambda p: p.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[len(data) // 2] ^= 1
    pack.chmod(0o600)
    pack.write_bytes(data)
    remote.export_model("m", tmp_path / "out.safetensors", subtree="small")
    assert safetensors.numpy.load_file(tmp_path / "out.safetensors")["w"].tolist() == [0, 1, 2]
    with pytest.raises(mstore.CorruptError):
        remote.export_model("m", tmp_path / "all.mstore")


def test_damage_is_not_given_a_new_hash(store, tmp_path):
    store.save("m", {"a": {"w": np.arange(1.0, 999)}, "b": {"w": np.arange(2.0, 999)}})
    path, offset, _ = store.open("m").locate("a/w")
    os.chmod(path, 0o600)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\1")
    store.export_model("m", tmp_path / "b.mstore", subtree="b")
    assert store.load("m", subtree="b", verify=True)["w"][0] == 2
    with pytest.raises(mstore.CorruptError):
        store.export_model("m", tmp_path / "a.mstore", subtree="a")


def test_a_subfolder_keeps_its_own_files(store, tmp_path):
    for part in "", "unet", "vae":
        (folder := tmp_path / "in" / part).mkdir()
        safetensors.numpy.save_file({"w": np.ones(2)}, folder / f"own{part}.safetensors", {"part": part})
        (folder / "config.json").write_text(json.dumps({"part": part}))
    store.import_model(tmp_path / "in", "m")
    written = store.export_model("m", tmp_path / "out", subtree="vae")
    assert written == [str(tmp_path / "out" / name) for name in ("config.json", "ownvae.safetensors")]
    ids = {mstore.open_file(path).id for path in (tmp_path / "out", tmp_path / "in" / "vae")}
    assert ids == {store.import_model(tmp_path / "in", "vae", subtree="vae").id}
