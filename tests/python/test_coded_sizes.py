"""What real weights add to a folder remote, metadata included, when no base is named."""

import functools
import importlib.util
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from remote_samples import bytes_read_by

import mstore

pytestmark = pytest.mark.long
SOURCE = Path(__file__).resolve().parents[2] / "tools/benchmarks/real_weights.py"
#: In percent of the raw bytes.
MOST = {
    torch.float32: {"BERT": 83.5, "NER": 63.5, "SST2": 56, "step": 32.5},
    torch.bfloat16: {"BERT": 67, "NER": 37.5, "SST2": 32.5, "step": 0.7},
}


@pytest.fixture(scope="module")
def real():
    spec = importlib.util.spec_from_file_location("real_weights", SOURCE)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.training_step = functools.cache(module.training_step)
    return module


@pytest.fixture
def push(store, cli, tmp_path):
    """Gives the percentage by which the remote grew, once a second store has pulled the same model from it."""
    remote, follower = tmp_path / "remote", mstore.Store(tmp_path / "follower")

    def size() -> int:
        return sum(path.stat().st_size for path in remote.rglob("*") if path.is_file())

    def run(name: str, weights: dict[str, torch.Tensor]) -> float:
        before, version = size(), store.save(name, weights)
        cli("push", remote, name)
        cli("pull", remote, name, "--store", tmp_path / "follower")
        assert follower.resolve(name).id == version.id
        share = 100 * (size() - before) / sum(tensor.nbytes for tensor in weights.values())
        print(f"{name}, {next(iter(weights.values())).dtype}: {share:.3f}%")
        return share

    yield run
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("dtype", MOST, ids=str)
def test_published_models_and_their_fine_tunes(real, push, dtype) -> None:
    # Both bases come first, so that each fine-tune has a stranger of the same shapes to pass over.
    names = ["BERT", "DISTILBERT", "NER", "SST2"]
    shares = {name: push(name, real.cast(real.published(getattr(real, name)), dtype)) for name in names}
    assert not {name: share for name, share in shares.items() if share > MOST[dtype].get(name, 100)}


@pytest.mark.parametrize("dtype", MOST, ids=str)
def test_one_step_of_training(real, push, dtype) -> None:
    shares = [push("step", real.cast(weights, dtype)) for weights in real.training_step()]
    assert shares[1] <= MOST[dtype]["step"]


def test_a_hundred_steps(real, store, tmp_path) -> None:
    folder, follower = tmp_path / "remote", mstore.Store(tmp_path / "follower")
    steps = []
    for weights in itertools.islice(real.training_steps(), 101):
        store.save("m", real.cast(weights, torch.bfloat16))
        model = store.push(folder, "m").logical_bytes
        steps.append(follower.pull(folder, "m").moved_bytes / model)
        for each in (store, follower):
            each.prune("m", keep=1)
            each.gc()
    assert follower.seal("m") == store.seal("m")
    # Every byte that is read counts, the records too.
    cold = [bytes_read_by(lambda n=n: mstore.Remote(folder).load(f"m:v{n}")) / model for n in range(1, 102)]
    held = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / model
    print(f"a step {max(steps[1:]):.3%} at most; a new host {max(cold):.3f} models; the remote {held:.3f}")
    assert (max(steps[1:]) <= 0.01, max(cold) <= 1.5, held < 2.5) == (True, True, True)
    shutil.rmtree(tmp_path)
