"""A training loop of Accelerate's that can be killed at any moment, and resumes as if it had not been.

    python examples/accelerate_training.py STORE [--steps N] [--remote LOCATION]

It needs torch and accelerate, and runs under `accelerate launch` too, with a store that the ranks share. Copy
`save_state` and `load_state`. They replace the Accelerator's, whose hooks see only the models, so that the optimizer
and the random states would stay outside the commit. For FSDP2's shards, see `mstore.distributed`.
"""

import argparse
import random
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import broadcast_object_list, gather_object, set_seed

import mstore

NAME = "run"
SAVE_EVERY = 2


def save_state(accelerator: Accelerator, saver: mstore.Checkpointer | None, parts: dict[str, Any], step: int) -> None:
    """Every rank calls it, just after a step of the optimizer. Only the main one has a `saver`."""
    own = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if accelerator.device.type != "cpu":
        own["device"] = torch.get_device_module(accelerator.device).get_rng_state(accelerator.device)
    states = gather_object([own])
    if saver is not None:
        tree = {name: part.state_dict() for name, part in parts.items()}
        saver.save(tree | {"random": states}, metadata={"step": step})


def load_state(
    accelerator: Accelerator, store: mstore.Store, saver: mstore.Checkpointer | None, parts: dict[str, Any]
) -> int:
    """Every rank calls it, and gets the number of steps that are done."""
    # One rank chooses, or a commit in between could give two ranks different checkpoints.
    (version,) = broadcast_object_list([saver and saver.latest()])
    if version is None:
        return 0
    tree = store.load(version)
    if len(tree["random"]) != accelerator.num_processes:
        raise ValueError(f"{version} has the random states of {len(tree['random'])} ranks; launch as many")
    for name, part in parts.items():
        part.load_state_dict(tree[name])
    own = tree["random"][accelerator.process_index]
    random.setstate(own["python"])
    np.random.set_state(own["numpy"])
    torch.set_rng_state(own["cpu"])
    if accelerator.device.type != "cpu":
        torch.get_device_module(accelerator.device).set_rng_state(own["device"], accelerator.device)
    return version.metadata["step"]


def loss_of(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
    """The task is to give back the input, from under some noise."""
    noise = torch.randn_like(batch) * random.random() * np.random.rand()
    return (model(batch + noise) - batch).square().mean()


def train(store: mstore.Store, steps: int, remote: str | None = None) -> dict[str, Any]:
    # The order of the examples then depends only on the epoch.
    accelerator = Accelerator(dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, data_seed=0))
    set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.9)
    # Without a generator of its own, a loader that starts again within an epoch takes one more random number.
    examples = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4, shuffle=True, generator=torch.Generator())
    model, optimizer, scheduler, examples = accelerator.prepare(model, optimizer, scheduler, examples)
    set_seed(0, device_specific=True)

    parts = {"model": accelerator.unwrap_model(model), "optimizer": optimizer, "scheduler": scheduler}
    if accelerator.scaler is not None:
        parts["scaler"] = accelerator.scaler
    is_main = accelerator.is_main_process
    with mstore.Checkpointer(store, NAME, keep=2, remote=remote) if is_main else nullcontext() as saver:
        step = load_state(accelerator, store, saver, parts)
        while step < steps:
            epoch, done = divmod(step, len(examples))
            examples.set_epoch(epoch)
            for batch in accelerator.skip_first_batches(examples, done):
                accelerator.backward(loss_of(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
                if step % SAVE_EVERY == 0 or step == steps:
                    save_state(accelerator, saver, parts, step)
                if step == steps:
                    break
    return parts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("store")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--remote")
    arguments = parser.parse_args()
    train(mstore.Store(arguments.store), arguments.steps, arguments.remote)


if __name__ == "__main__":
    main()
