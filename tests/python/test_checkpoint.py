"""A run that resumes from a store equals one that never stopped, bit for bit."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import mstore.torch

SCHEDULERS = {
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [2, 5]),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    "numpy_lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: np.cos(step / 10)),
    "plateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    "sequential": lambda o: lr_scheduler.SequentialLR(o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [4]),
}


class Run:
    def __init__(self, seed, scheduler):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        self.generator = np.random.default_rng(seed)
        self.model = nn.Sequential(nn.Embedding(50, 40), nn.BatchNorm1d(40), nn.Dropout(0.2), nn.Linear(40, 50))
        self.model[3].weight = self.model[0].weight
        self.ema = copy.deepcopy(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        self.scheduler = SCHEDULERS[scheduler](self.optimizer)

    def train(self, steps):
        losses = []
        for _ in range(steps):
            tokens = (torch.randint(50, (8,)) + np.random.randint(50) + int(self.generator.integers(50))) % 50
            loss = nn.functional.cross_entropy(self.model(tokens), tokens.roll(random.randrange(8)))
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            plateau = isinstance(self.scheduler, lr_scheduler.ReduceLROnPlateau)
            self.scheduler.step(*[loss.item()] * plateau)
            for average, parameter in zip(self.ema.parameters(), self.model.parameters(), strict=True):
                average.data.lerp_(parameter.data, 0.1)
            losses.append(loss.item())
        return losses

    def checkpoint(self):
        parts = {name: getattr(self, name).state_dict() for name in ("model", "ema", "optimizer", "scheduler")}
        rng = torch.get_rng_state(), np.random.get_state(), random.getstate(), self.generator.bit_generator.state
        return parts | {"rng": rng}

    def resume(self, tree, load):
        load(self.model, tree["model"])
        load(self.ema, tree["ema"])
        self.optimizer.load_state_dict(tree["optimizer"])
        self.scheduler.load_state_dict(tree["scheduler"])
        torch.set_rng_state(tree["rng"][0])
        np.random.set_state(tree["rng"][1])
        random.setstate(tree["rng"][2])
        self.generator.bit_generator.state = tree["rng"][3]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("load", [nn.Module.load_state_dict, mstore.torch.attach])
@pytest.mark.parametrize("stop", [0, 3], ids=["ema_equals_model", "midway"])
def test_resuming_is_exact(store, scheduler, load, stop):
    straight = Run(1, scheduler)
    straight.train(stop)
    version = store.save("run", straight.checkpoint())
    losses = straight.train(5)
    end = store.save("straight", straight.checkpoint())

    resumed = Run(2, scheduler)
    resumed.resume(store.load(version), load)
    assert resumed.train(5) == losses
    assert {float(state["step"]) for state in resumed.optimizer.state.values()} == {stop + 5}
    difference = store.diff(end, store.save("resumed", resumed.checkpoint()))
    assert not (difference.added or difference.removed or difference.changed)
    assert store.verify(version).ok


def test_a_resumed_run_outlives_its_checkpoint(store):
    straight = Run(1, "cosine")
    straight.train(2)
    store.save("run", straight.checkpoint())
    losses = straight.train(3)
    resumed = Run(2, "cosine")
    resumed.resume(store.load("run"), mstore.torch.attach)
    store.remove("run", all=True)
    assert store.gc().freed_bytes > 0
    assert resumed.train(3) == losses
