"""The random states of a job's ranks."""

import random
import warnings
from typing import Any

import numpy as np
import torch

from mstore._training import ranks


def _own_devices(device: Any) -> list[Any]:
    """A lone process may spread its model over them all."""
    if ranks.count() > 1:
        return [device]
    return [torch.device(device.type, index) for index in range(getattr(torch, device.type).device_count())]


def capture(device: Any) -> dict[str, Any]:
    """This rank's, with no NumPy array, which `torch.load` would refuse. `device` is the one that it trains on."""
    version, words, gauss = random.getstate()
    of_numpy: Any = np.random.get_state(legacy=False)
    if of_numpy["bit_generator"] == "MT19937":
        of_numpy["state"]["key"] = torch.from_numpy(of_numpy["state"]["key"].astype(np.int64))
    state = {
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": of_numpy,
        "cpu": torch.get_rng_state(),
    }
    if device.type != "cpu":
        state[device.type] = [getattr(torch, device.type).get_rng_state(each) for each in _own_devices(device)]
    return state


def restore(state: dict[str, Any], device: Any) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    of_numpy = state["numpy"]
    if of_numpy["bit_generator"] == "MT19937":
        of_numpy = of_numpy | {"state": of_numpy["state"] | {"key": of_numpy["state"]["key"].tolist()}}
    np.random.set_state(of_numpy)
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu":
        for saved, each in zip(state.get(device.type, ()), _own_devices(device), strict=False):
            getattr(torch, device.type).set_rng_state(saved, each)


def restore_own(states: list[dict[str, Any]], device: Any) -> None:
    """`states` has one for each rank that saved."""
    if len(states) != ranks.count() or device.type not in states[0]:
        warnings.warn(
            f"the checkpoint has the random states of {len(states)} ranks on {list(states[0])[-1]}, and this run has "
            f"{ranks.count()} on {device.type}, so it will differ from an unbroken one",
            stacklevel=2,
        )
    if ranks.rank() < len(states):
        restore(states[ranks.rank()], device)
