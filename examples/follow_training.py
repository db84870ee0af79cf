"""A trainer pushes every step to a remote, and a second process follows it and serves each one.

    python examples/follow_training.py [--steps N] [--remote LOCATION]

It needs torch. The remote is a temporary folder, unless you name one such as s3://bucket/prefix. The two processes
share nothing else, and could be on different hosts.
"""

import argparse
import multiprocessing
import tempfile
import uuid
from multiprocessing.synchronize import Semaphore
from pathlib import Path

import torch

import mstore
from mstore.torch import attach

WIDTH = 512


def network() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.GELU(), torch.nn.Linear(4 * WIDTH, WIDTH))


def loss(model: torch.nn.Module, seed: int) -> torch.Tensor:
    """The task is to give back the input."""
    batch = torch.randn(16, WIDTH, generator=torch.Generator().manual_seed(seed))
    return torch.nn.functional.mse_loss(model(batch.to(next(model.parameters()).dtype)).float(), batch)


def train(store: mstore.Store, remote: mstore.Remote, name: str, steps: int, served: Semaphore) -> None:
    """Keeps float32 weights, and publishes them as bfloat16, in which a small step changes few values."""
    torch.manual_seed(0)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for step in range(steps + 1):
        weights = {key: tensor.bfloat16() for key, tensor in model.state_dict().items()}
        store.save(name, weights, metadata={"step": step}, tags="live")
        store.push(remote, f"{name}:live")
        store.prune(name, keep=1)
        # Only so that every step is printed: a follower that falls behind goes straight to the newest.
        if not served.acquire(timeout=300):
            raise SystemExit("the follower has stopped")
        optimizer.zero_grad()
        loss(model, seed=step + 1).backward()
        optimizer.step()


def serve(store: mstore.Store, remote: mstore.Remote, name: str, steps: int, served: Semaphore) -> None:
    with torch.device("meta"):
        model = network().bfloat16().requires_grad_(False)
    pulls: list[mstore.TransferReport] = []
    for version in store.follow(remote, f"{name}:live", interval=0.05, on_pull=pulls.append):
        attach(model, store.load(version))  # maps the new weights, and copies nothing
        step, pull = version.metadata["step"], pulls.pop()
        share = pull.moved_bytes / pull.logical_bytes
        print(f"step {step}: moved {pull.moved_bytes:>9,} bytes, {share:5.1%} of the model; loss {loss(model, 0):.5f}")
        store.prune(name, keep=1)
        store.gc()
        served.release()
        if step == steps:
            return


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--remote", metavar="LOCATION")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        remote = mstore.Remote(arguments.remote or Path(folder, "remote"))
        common = remote, f"example/{uuid.uuid4().hex[:8]}", arguments.steps, multiprocessing.Semaphore(0)
        follower = multiprocessing.Process(target=serve, args=(mstore.Store(Path(folder, "server")), *common))
        follower.daemon = True
        follower.start()
        train(mstore.Store(Path(folder, "trainer")), *common)
        follower.join()
        usage = remote.usage()
        print(f"the remote holds {usage.logical_bytes:,} bytes of models in {usage.disk_bytes:,}")
