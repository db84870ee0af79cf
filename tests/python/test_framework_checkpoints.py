"""Checkpoints that training frameworks wrote, against what torch loads from them."""

import argparse
import enum
import pathlib
import typing

import pytest
import torch
from record_samples import Config, Mode, Schedule

import mstore

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning", "error::mstore.LossWarning")


def assert_describes(ours, theirs):
    """Every part is equal, or else a record of that object."""
    if isinstance(ours, mstore.Record):
        if ours.type == "mstore.cycle":
            return
        if isinstance(theirs, enum.Enum) and ours.type == "builtins.getattr":
            # As the first releases of Python 3.11 pickle it.
            assert_describes(ours.args, (type(theirs), theirs.name))
            return
        kind = theirs if ours.form == "name" else type(theirs)
        assert ours.type == f"{kind.__module__}.{kind.__qualname__}"
        if isinstance(theirs, enum.Enum):
            assert ours.args == (theirs.value,)
        elif ours.form == "module":
            assert_describes({name: tensor.data for name, tensor in ours.items()}, theirs.state_dict())
        elif ours.state is not None:
            assert_describes(ours.state, theirs.__getstate__())
        if ours.contents is not None:
            assert_describes(ours.contents, theirs)
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    elif isinstance(theirs, dict):
        assert_describes(list(ours.items()), list(theirs.items()))
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_describes(*pair)
    else:
        assert torch.as_tensor(ours == theirs).all()


def assert_opens(path, store):
    loaded = mstore.load_file(path)
    assert_describes(loaded, torch.load(path, weights_only=False))
    assert_describes(store.load(store.save("again", loaded)), torch.load(path, weights_only=False))
    return loaded


def test_lightning(store, tmp_path):
    import lightning
    import omegaconf
    from lightning.pytorch import callbacks

    class Model(lightning.LightningModule):
        def __init__(self, cfg, out, config, loss=None, activation=None):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            self.log("loss", loss := self.layer(batch).square().mean())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1.0])]

    cfg = omegaconf.OmegaConf.create({"lr": 0.1, "net": {"sizes": [2, 1], "lr": "${lr}"}})
    model = Model(cfg, tmp_path, Config(), torch.nn.BCELoss(torch.ones(1)), torch.nn.ReLU)
    best = callbacks.ModelCheckpoint(tmp_path, monitor="loss")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(
        max_epochs=2, callbacks=[best, callbacks.EarlyStopping("loss"), callbacks.Timer()], **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2))

    loaded = assert_opens(best.best_model_path, store)
    assert (loaded["hyper_parameters"]["out"], loaded["hyper_parameters"]["config"]["lr"]) == (tmp_path, 0.1)
    model.load_state_dict(loaded["state_dict"])
    nodes = [omegaconf.DictConfig, omegaconf.ListConfig, omegaconf.AnyNode]
    nodes += [omegaconf.base.Metadata, omegaconf.base.ContainerMetadata, typing.Any]
    assert mstore.load_file(best.best_model_path, types=nodes)["hyper_parameters"]["cfg"].net.lr == 0.1

    del model.hparams["loss"], model.hparams["activation"]
    checkpoint = trainer._checkpoint_connector.dump_checkpoint()
    again = store.load(store.save("direct", checkpoint), types=[Config, Schedule, Mode])
    assert again["hyper_parameters"] == {"cfg": cfg, "out": tmp_path, "config": Config()}
    assert_describes(again["lr_schedulers"], checkpoint["lr_schedulers"])


def test_trainer(store, tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=4, vocab_size=10)
    arguments = transformers.TrainingArguments(
        str(tmp_path), max_steps=1, use_cpu=True, report_to=[], disable_tqdm=True
    )
    data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 2
    transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()
    folder = tmp_path / "checkpoint-1"
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        loaded = assert_opens(folder / name, store)
    assert (loaded.type, loaded["max_steps"]) == ("transformers.training_args.TrainingArguments", 1)
    assert "training_args.bin" in store.open(store.import_model(folder, "folder")).files

    with pytest.warns(mstore.LossWarning, match="distributed_state"):
        assert store.load(store.save("direct", arguments))["max_steps"] == 1


def test_timm_style_arguments(store, tmp_path):
    model = torch.nn.Conv2d(1, 1, 1)
    args = argparse.Namespace(model="resnet", device=torch.device("cuda:0"), output=pathlib.Path("out"), scale=[0.1, 1])
    tree = {"epoch": 3, "state_dict": model.state_dict(), "args": args, "version": 2, "metric": 0.5}
    torch.save(tree, path := tmp_path / "model_best.pth.tar")
    assert assert_opens(path, store)["args"] == args == store.load(store.save("direct", tree))["args"]
