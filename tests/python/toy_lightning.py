"""A short run of Lightning's Trainer, in which every kind of state changes the result."""

import random

import forked_jobs
import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

EXAMPLES = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
#: Of each epoch.
SCORES = [0.1, 0.9, 0.5, 0.3]


class Toy(lightning.LightningModule):
    def __init__(self, width=8, extra=None):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.2), torch.nn.Linear(width, 4))

    def training_step(self, batch, index):
        self.log("score", SCORES[self.current_epoch])
        return (self.layers(batch) - batch).square().mean() * (1 + random.random() + np.random.rand())

    def validation_step(self, batch, index):
        self.log("loss", (self.layers(batch + torch.randn(4)) - batch).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


class Killer(lightning.Callback):
    """Before that step. `settle` first waits for what is in the background."""

    def __init__(self, step, settle=lambda: None):
        self.step, self.settle = step, settle

    def on_train_batch_start(self, trainer, *others):
        if trainer.global_step == self.step and trainer.is_global_zero:
            self.settle()
            forked_jobs.die()


def shuffled():
    size = 2 if torch.distributed.is_initialized() else 4
    return torch.utils.data.DataLoader(EXAMPLES, batch_size=size, shuffle=True)


class Resumable:
    """Lightning resumes within an epoch only with a loader that knows its place."""

    def __init__(self):
        self.done = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.done %= len(self)
        while self.done < len(self):
            self.done += 1
            yield EXAMPLES[self.done - 1 :: len(self)] + torch.rand(4)

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def trainer(folder, *plugins, callbacks=(), keep=None, **options):
    """`keep` are the arguments of its ModelCheckpoint."""
    if torch.distributed.is_initialized():
        options = {"devices": 2, "strategy": "ddp"} | options
    saver = ModelCheckpoint(folder, "{epoch}-{step}", **{"save_last": True} | (keep or {}))
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    settings = {"accelerator": "cpu", "max_epochs": len(SCORES), "default_root_dir": folder} | quiet | options
    return lightning.Trainer(plugins=list(plugins), callbacks=[*callbacks, saver], **settings)


def fit(trainer, resume=None, *, loader=shuffled, **hyperparameters):
    torch.manual_seed(1)
    module = Toy(**hyperparameters)
    # Ranks that drew the same numbers would hide one's state given to another.
    lightning.seed_everything(10 + trainer.global_rank, verbose=False)
    trainer.fit(module, loader(), torch.utils.data.DataLoader(EXAMPLES, batch_size=8), ckpt_path=resume)
    return {"weights": module.state_dict(), "optimizers": [each.state_dict() for each in trainer.optimizers]}
