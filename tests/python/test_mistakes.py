"""The usual slips get a message that shows the way out."""

import numpy as np
import pytest

import mstore


@pytest.fixture
def tuned(store):
    store.save("org/tuned", {"transformer.wte.weight": np.ones(2)}, tags=["stable"])
    return store


@pytest.mark.parametrize(
    ("ref", "hint"),
    [
        ("org/tuend", "did you mean 'org/tuned'?"),
        ("tuned", "did you mean 'org/tuned'?"),
        ("org/tuned:1", "did you mean 'org/tuned:v1'?"),
        ("org/tuned:latest", "the newest version is plain 'org/tuned'"),
        ("org/tuned:stabel", "did you mean 'stable'?"),
        ("org/tuned:production", "it has 'stable'"),
    ],
)
def test_a_mistyped_ref(tuned, ref, hint):
    with pytest.raises(mstore.NotFoundError) as caught:
        tuned.load(ref)
    assert str(caught.value).endswith(hint)


def test_a_missing_tensor_names_the_version(tuned):
    with pytest.raises(mstore.NotFoundError, match=r"^'org/tuned:v1' has no tensor .* 'transformer.wte.weight'\?$"):
        tuned.open("org/tuned")["wte.weight"]
    with pytest.raises(mstore.NotFoundError, match=r"in 'org/tuned:v1' .* write '\*wte\*'$"):
        tuned.load("org/tuned", select="wte")
    with pytest.raises(mstore.NotFoundError, match=r"its tensors are 'transformer.wte.weight'$"):
        tuned.load("org/tuned", select="head")


def test_a_name_that_was_expected_to_be_new(tuned):
    with pytest.raises(mstore.ConflictError, match="already exists, at v1"):
        tuned.save("org/tuned", {}, expect=False)


def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "home", tmp_path / "elsewhere"
    home.mkdir()
    elsewhere.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(elsewhere)
    mstore.save_file({"w": np.ones(2)}, "~/m.mstore")
    mstore.Store("~/models").import_model("~/m.mstore", "m")
    mstore.Store("~/models").export_model("m", "~/m.safetensors")
    assert mstore.load_file("~/m.safetensors")["w"].tolist() == [1, 1]
    assert sorted(path.name for path in home.iterdir()) == ["m.mstore", "m.safetensors", "models"]
    assert not list(elsewhere.iterdir())
    monkeypatch.delenv("HOME")
    with pytest.raises(mstore.ArgumentError, match="HOME is not set"):
        mstore.Store("~/models")
