"""A remote or a cache serves wherever a store is only read."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import test_hub
import torch
import transformers as hf
from remote_samples import MIB, bytes_read_by
from test_onnx_session import assert_same, chain, noise
from test_transformers import MODELS, all_mapped, output

import mstore
from mstore.torch import attach, safe_open, state
from mstore.transformers import from_pretrained, load_tokenizer, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning")


@pytest.fixture
def remote(tmp_path):
    return mstore.Remote(tmp_path / "remote")


@pytest.fixture(params=["remote", "cache", "location"])
def source(request, remote, tmp_path):
    return {"remote": remote, "cache": mstore.Cache(remote, tmp_path / "cache"), "location": remote.location}[
        request.param
    ]


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama_bf16", marks=pytest.mark.long)])
def test_a_transformers_model_and_its_tokenizer(store, remote, source, kind):
    saved = MODELS[kind]()
    tokenizer = hf.BertTokenizer(vocab={word: i for i, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "hello"])})
    store.push(remote, save_pretrained(saved, store, "m", tokenizer))
    model = from_pretrained(source, "m")
    assert torch.equal(output(model), output(saved))
    assert len(list(model.parameters())) == len(list(saved.parameters()))
    assert not isinstance(source, mstore.Cache) or all_mapped(model, source)
    assert load_tokenizer(source, "m")("hello")["input_ids"] == [1, 3, 2]


@pytest.mark.long
def test_a_real_model_from_a_bucket(store, s3, tmp_path):
    folder = test_hub.snapshot("sentence-transformers/all-MiniLM-L6-v2")
    store.push(s3, store.import_model(folder, "m"))
    expected = test_hub.output(hf.AutoModel.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder))
    cache = mstore.Cache(s3, tmp_path / "cache")
    for source in s3, cache:
        model = from_pretrained(source, "m")
        assert torch.equal(test_hub.output(model, load_tokenizer(source, "m")), expected)
    assert test_hub.mapped_share(model, cache) >= 0.99


def test_only_a_store_is_saved_into_and_a_stores_path_is_no_location(store, remote):
    with pytest.raises(mstore.ArgumentError, match="push from there"):
        save_pretrained(MODELS["gpt2"](), remote, "m")
    store.save("m", 1)
    for slip in store.path, "gpt2", None:
        with pytest.raises(mstore.ArgumentError, match=r"must be a mstore\.Store\(path\)"):
            from_pretrained(slip, "m")


def test_an_onnx_session(store, remote, source, tmp_path):
    model = chain([noise(1)])
    model.graph.initializer.append(onnx.numpy_helper.from_array(noise(2, rows=1), "unused"))
    onnx.save(model, tmp_path / "m.onnx")
    store.push(remote, store.import_model(tmp_path / "m.onnx", "m"))
    assert_same(mstore.onnx.session(source, "m"), model)


def test_a_module_trains_on_a_remotes_weights(store, remote):
    saved = torch.nn.Linear(4, 3)
    store.push(remote, store.save("m", state(saved)))
    with torch.device("meta"):
        module = torch.nn.Linear(4, 3)
    assert attach(module, remote.open("m")).mapped == ["weight", "bias"]
    for each in module, saved:
        each(torch.ones(4)).sum().backward()
        torch.optim.SGD(each.parameters(), lr=1).step()
    assert torch.equal(module.weight, saved.weight) and not torch.equal(remote.load("m")["weight"], saved.weight)


def test_a_slice_is_what_torch_would_give(store, remote):
    grid = torch.arange(60).reshape(5, 3, 4).bfloat16()
    packed = torch.arange(6, dtype=torch.uint8)
    store.push(
        remote, store.save("m", {"grid": grid, "scalar": grid[0, 0, 0], "packed": packed.view(torch.float4_e2m1fn_x2)})
    )
    model = remote.open("m")
    with safe_open(model, "pt") as file:
        part = file.get_slice("grid")
        assert file.get_slice("scalar")[...] == 0
        assert torch.equal(file.get_slice("packed")[1:3].view(torch.uint8), packed[1:3])
    assert (part.get_shape(), part.get_dtype(), len(model)) == ([5, 3, 4], "BF16", 3)
    s = np.s_
    for index in (
        s[1:3],
        s[-2:],
        s[:99:2, 1],
        s[4:2],
        s[9:],
        s[-1],
        s[np.int64(2), :, 1:],
        s[..., 0],
        s[None],
        s[[3, 0]],
        (),
    ):
        assert torch.equal(part[index], grid[index])
    with pytest.raises(IndexError):
        part[5]
    with safe_open(model, "np") as file:
        assert file.get_slice("grid")[::-1, 0, 0].tolist() == [48, 36, 24, 12, 0]


def test_a_slice_fetches_only_its_rows(store, remote):
    table = np.random.default_rng(1).integers(0, 256, (8, MIB), np.uint8)
    store.push(remote, store.save("m", {"table": table}), compress=False)
    with safe_open(remote.open("m"), "np") as file:
        for index in np.s_[2:4, :9], np.s_[-1]:
            read = bytes_read_by(lambda i=index: np.testing.assert_array_equal(file.get_slice("table")[i], table[i]))
            assert MIB <= read < 3 * MIB


def test_the_example_moves_little_at_each_step():
    example = Path(__file__).resolve().parents[2] / "examples/follow_training.py"
    printed = subprocess.check_output([sys.executable, example, "--steps", "3"], text=True, timeout=600)
    lines = re.findall(r"step (\d): moved .* bytes, +([\d.]+)% of the model; loss ([\d.]+)", printed)
    steps, shares, _ = zip(*(map(float, line) for line in lines), strict=True)
    assert steps == (0, 1, 2, 3) and 50 < shares[0] < 80 and all(0 < share < 5 for share in shares[1:])
