"""A URL is refused wherever a path belongs, and makes no folder."""

import os
from pathlib import Path

import numpy as np
import pytest

import mstore

TREE = {"w": np.ones(3)}
REFUSAL = "is a URL, and a store or a file must be a path on this host"


@pytest.fixture
def here(store, tmp_path, monkeypatch):
    """A current folder, which must stay empty."""
    store.save("m", TREE)
    mstore.save_file(TREE, tmp_path / "m.mstore")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    yield
    assert os.listdir() == []


@pytest.mark.parametrize(
    "url",
    ["s3://bucket/m", Path("s3://bucket/m"), "HTTPS://host.invalid/m.xyz", "file:///m.gguf", "simplecache::gs://b/"],
)
@pytest.mark.usefixtures("here")
def test_every_call_refuses(url, store, monkeypatch):
    for call in (
        lambda: mstore.Store(url),
        lambda: mstore.save_file(TREE, url),
        lambda: mstore.open_file(url),
        lambda: mstore.load_file(url),
        lambda: mstore.convert("../m.mstore", url),
        lambda: mstore.convert("../m.mstore", url, format="mxnet"),
        lambda: store.import_model(url, "n"),
        lambda: store.export_model("m", url),
        lambda: mstore.Graph.load(url),
    ):
        with pytest.raises(mstore.ArgumentError, match=REFUSAL):
            call()
    monkeypatch.setenv("MSTORE_DIR", str(url))
    with pytest.raises(mstore.ArgumentError, match=REFUSAL):
        mstore.Store()


@pytest.mark.parametrize(
    "line",
    [
        "--store URL import ../m.mstore m",
        "--store URL ls",
        "cp m URL",
        "import URL n",
        "export m URL",
        "convert ../m.mstore URL",
        "inspect URL",
        "verify URL",
    ],
)
@pytest.mark.usefixtures("here")
def test_every_command_refuses(line, cli):
    assert cli(*line.replace("URL", "s3://bucket/m").split(), status=2).stderr.count(REFUSAL) == 1


def test_folders_with_colons_stay_reachable(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in "./s3:/bucket", f"{tmp_path}/gs://bucket", "run:7/store", "12:/store", "name:":
        mstore.Store(path).save("m", TREE)
        assert (tmp_path / path / "format").is_file()
    cli("--store", "./s3:/bucket", "cp", "m", "./s3:/other")
    assert mstore.Store("./s3:/other").names() == ["m"]
    with pytest.raises(mstore.ArgumentError, match=r"write '\./s3:/bucket'"):
        mstore.Store("s3:/bucket")
