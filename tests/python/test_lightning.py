"""mstore.lightning. The oracle is Lightning with its own files, run without a break."""

import argparse
import dataclasses
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import forked_jobs
import lightning
import omegaconf
import pytest
import servers
import torch
import toy_lightning
from forked_jobs import KILLED, die_at, same
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from toy_lightning import Killer, Resumable, Toy, fit, shuffled

import mstore
from mstore._lightning.plugin import PATH_KEY
from mstore._training import pointers
from mstore.lightning import CheckpointIO, RandomStates, load_from_checkpoint

TOP_TWO = {"monitor": "score", "mode": "max", "save_top_k": 2}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def ours(store, folder):
    def job(
        resume=None, *, ranks=1, kill_at=None, loader=shuffled, prepare=None, background=False, remote=None, **options
    ):
        def work():
            if prepare is not None:
                prepare()
            plugin = CheckpointIO(store, "run", background=background, remote=remote)
            callbacks = [RandomStates(), Killer(kill_at, lambda: plugin._run._saver and plugin.teardown())]
            made = toy_lightning.trainer(folder, plugin, callbacks=callbacks, **options)
            return fit(made, resume(plugin) if callable(resume) else resume, loader=loader)

        return forked_jobs.run(work, ranks)

    return job


@pytest.fixture
def theirs(tmp_path):
    def job(ranks=1, loader=shuffled, **options):
        def work():
            return fit(toy_lightning.trainer(tmp_path / "theirs", callbacks=[RandomStates()], **options), loader=loader)

        return forked_jobs.run(work, ranks)

    return job


def files(folder):
    return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def kept(store):
    return sorted(Path(version.metadata[PATH_KEY]).name for version in store.log("run"))


def in_a_job(work):
    """Lightning changes the process's signal handlers, environment and random states."""
    return forked_jobs.run(work)[0]


@pytest.mark.parametrize(
    "ranks, background",
    [
        (1, False),
        pytest.param(2, False, marks=pytest.mark.long),
        pytest.param(1, True, marks=pytest.mark.long),
        (2, True),
    ],
)
def test_a_killed_run_resumes_from_last_bit_for_bit(ours, theirs, store, folder, ranks, background):
    assert ours(ranks=ranks, background=background, kill_at=5) == KILLED
    assert same(ours("last", ranks=ranks, background=background), theirs(ranks))
    assert kept(store) == files(folder) == ["epoch=3-step=8.ckpt", "last.ckpt"]
    # Two for each epoch, and none was done again.
    assert store.resolve("run").number == 8
    assert (folder / "last.ckpt").stat().st_size < 100
    assert store.gc(dry_run=True).freed_bytes == 0


@pytest.mark.parametrize(
    "kill_at, options",
    [
        (7, {"keep": {"every_n_train_steps": 3}, "loader": Resumable}),
        (7, {"keep": {"every_n_train_steps": 2}, "loader": Resumable, "val_check_interval": 2}),
        (7, {"val_check_interval": 2, "loader": Resumable}),
        (5, {"keep": {"every_n_train_steps": 2}}),
        (5, {"keep": {"every_n_train_steps": 2}, "limit_val_batches": 0}),
        (5, {"keep": {"save_on_train_epoch_end": False}}),
    ],
    ids=["within an epoch", "before a validation", "after one", "last batch", "no validation", "last validation"],
)
@pytest.mark.long
def test_it_resumes_from_wherever_lightning_saves(ours, theirs, kill_at, options):
    assert ours(kill_at=kill_at, **options) == KILLED
    assert same(ours("last", **options), theirs(**options))


@pytest.mark.long
def test_a_checkpoint_without_random_states_is_warned_of(ours, theirs, store, folder):
    def without():
        fit(toy_lightning.trainer(folder, CheckpointIO(store, "run"), callbacks=[Killer(5)]))

    def resume():
        with pytest.warns(UserWarning, match="no random states"):
            return fit(toy_lightning.trainer(folder, CheckpointIO(store, "run"), callbacks=[RandomStates()]), "last")

    assert forked_jobs.run(without) == KILLED
    assert not same([in_a_job(resume)], theirs())


@pytest.mark.parametrize("background", [pytest.param(False, marks=pytest.mark.long), True])
def test_top_k_and_a_link_are_as_lightnings(ours, theirs, store, folder, tmp_path, background):
    options = {"keep": TOP_TWO | {"save_last": "link"}}
    assert ours(kill_at=5, background=background, **options) == KILLED
    assert same(ours("last", background=background, **options), theirs(**options))
    assert files(folder) == files(tmp_path / "theirs")
    assert os.readlink(folder / "last.ckpt") == os.readlink(tmp_path / "theirs/last.ckpt")
    assert kept(store) == ["epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt"]
    for name in kept(store):
        expected = torch.load(tmp_path / "theirs" / name)["state_dict"]
        assert same(store.load(f"run:{name}", subtree="state_dict"), expected)


@pytest.mark.parametrize(
    "link, owner, name, call",
    [
        (False, mstore.Store, "save", 4),
        (False, pointers, "write_file", 4),
        (False, mstore.Store, "remove", 2),
        (True, mstore.Store, "remove", 1),
    ],
    ids=["before the commit", "after it", "before the removal", "before the link has moved"],
)
@pytest.mark.long
def test_a_kill_within_a_save_loses_nothing(ours, theirs, store, folder, link, owner, name, call):
    keep = {"save_last": "link" if link else True, "enable_version_counter": False}
    assert ours(keep=keep, prepare=lambda: die_at(owner, name, call)) == KILLED
    assert store.resolve(pointers.read(folder / "last.ckpt").ref)
    assert same(ours("last", keep=keep), theirs())
    assert kept(store).count("last.ckpt") == (0 if link else 1)


def test_removals_do_not_overtake_the_saves_of_async_checkpoint_io(store, folder):
    def work():
        def slow(*arguments, original=mstore.Store.save, **options):
            time.sleep(0.05)
            return original(*arguments, **options)

        mstore.Store.save = slow
        fit(toy_lightning.trainer(folder, AsyncCheckpointIO(CheckpointIO(store, "run")), keep={"save_last": False}))

    in_a_job(work)
    assert kept(store) == files(folder) == ["epoch=3-step=8.ckpt"]


@pytest.mark.long
def test_a_new_host_resumes_from_the_remote(ours, theirs, store, folder, tmp_path):
    remote = tmp_path / "remote"
    assert ours(CheckpointIO.latest, remote=remote, kill_at=5) == KILLED
    shutil.rmtree(store.path)
    shutil.rmtree(folder)
    assert same(ours(CheckpointIO.latest, remote=remote), theirs())
    assert kept(store) == ["epoch=3-step=8.ckpt", "last.ckpt"]
    assert len(mstore.Remote(remote).log("run")) == 8


@pytest.mark.long
def test_it_resumes_from_a_ref_or_lightnings_own_file(ours, theirs, store, tmp_path):
    def begin():
        fit(toy_lightning.trainer(tmp_path / "old", callbacks=[RandomStates(), Killer(3)]))

    unbroken = theirs()
    assert forked_jobs.run(begin) == KILLED
    assert same(ours(tmp_path / "old/last.ckpt", keep={"save_top_k": -1}), unbroken)
    assert same(ours("run:epoch=2-step=6.ckpt"), unbroken)


def test_the_best_checkpoint_is_validated_and_loaded(store, folder):
    def work():
        made = toy_lightning.trainer(folder, CheckpointIO(store, "run"), keep=TOP_TWO)
        last = fit(made, width=6)["weights"]["layers.0.weight"].clone()
        made.validate(dataloaders=shuffled(), ckpt_path="best", verbose=False)
        return made.checkpoint_callback.best_model_path, last, made.lightning_module.state_dict()

    path, last, best = in_a_job(work)
    assert Path(path).name == "epoch=1-step=4.ckpt" and not torch.equal(last, best["layers.0.weight"])
    for ref in path, Path(path), "run:epoch=1-step=4.ckpt", store.resolve("run:epoch=1-step=4.ckpt"):
        module = load_from_checkpoint(store, ref, Toy, extra="new")
        assert same(module.state_dict(), best) and module.hparams == {"width": 6, "extra": "new"}


@dataclasses.dataclass
class Settings:
    depth: int
    data: Path


def test_hyperparameters_of_any_kind_are_saved(store, folder):
    extra = {
        "path": Path("data"),
        "namespace": argparse.Namespace(rate=0.5),
        "settings": Settings(2, Path("more")),
        "config": omegaconf.OmegaConf.create({"sizes": [1, 2], "copy": "${sizes[0]}"}),
        "list": omegaconf.OmegaConf.create([1, {"a": "\\${oc.env:HOME}"}]),
        "class": torch.nn.GELU,
    }
    in_a_job(lambda: fit(toy_lightning.trainer(folder, CheckpointIO(store, "run"), max_epochs=1), extra=extra))
    with pytest.raises(mstore.ArgumentError, match=r"'extra/settings', of test_lightning\.Settings.*in types"):
        load_from_checkpoint(store, "run", Toy)
    loaded = load_from_checkpoint(store, "run", Toy, types=[Settings, torch.nn.GELU]).hparams.extra
    assert loaded["config"] == {"sizes": [1, 2], "copy": 1} and isinstance(loaded["config"], omegaconf.DictConfig)
    # Text that names a resolver stays text.
    assert loaded["list"][1].a == "${oc.env:HOME}"
    assert all(loaded[key] == extra[key] for key in ("path", "namespace", "settings", "class"))


def test_a_hyperparameter_that_needs_a_pickle_does_not_stop_the_run(store, folder):
    def work():
        with pytest.warns(mstore.LossWarning, match="'hyper_parameters/extra', a ReLU"):
            fit(toy_lightning.trainer(folder, CheckpointIO(store, "run"), max_epochs=1), extra=torch.nn.ReLU())

    in_a_job(work)
    with pytest.raises(mstore.ArgumentError, match=r"'extra', a torch.*ReLU"):
        load_from_checkpoint(store, "run", Toy)
    assert load_from_checkpoint(store, "run", Toy, extra=1).hparams.extra == 1


def test_fabric_saves_loads_and_spares_a_tagged_version(store, folder):
    def work():
        fabric = lightning.Fabric(accelerator="cpu", plugins=[CheckpointIO(store, "run")])
        first, second, file = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), folder / "state.ckpt"
        fabric.strategy.save_checkpoint(file, {"model": second}, {"tags": "mine", "metadata": {"note": 1}})
        for step in 1, 2:
            fabric.save(file, {"model": first, "step": step})
        assert fabric.load(file, {"model": second}) == {"step": 2}
        assert same(first.state_dict(), second.state_dict())

    in_a_job(work)
    assert [(each.number, each.tags) for each in store.log("run")] == [(3, ("state.ckpt",)), (1, ("mine",))]
    assert store.resolve("run:mine").metadata["note"] == 1


@pytest.mark.long
def test_ranks_that_lightning_starts_hand_their_weights_back(store, folder, tmp_path):
    class OnLoopback(DDPStrategy):
        def setup_distributed(self):
            place = {"rank": self.local_rank, "world_size": 2}
            torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/group", **place)
            super().setup_distributed()

    def work():
        os.environ.update(MASTER_PORT="1", GLOO_SOCKET_IFNAME="lo")
        options = {"strategy": OnLoopback(start_method="fork"), "devices": 2, "max_epochs": 1}
        return fit(toy_lightning.trainer(folder, CheckpointIO(store, "run", background=True), **options))

    assert same(in_a_job(work)["weights"], store.load("run", subtree="state_dict"))
    assert kept(store) == files(folder)


def test_a_failure_in_the_background_is_raised_and_removes_nothing(store, folder):
    class Intruder(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                trainer.strategy.checkpoint_io.latest()
                store.save("run", {}, metadata={PATH_KEY: "other"})

    def work():
        plugin = CheckpointIO(store, "run", background=True)
        with pytest.raises(mstore.ConflictError, match="another job"):
            fit(toy_lightning.trainer(folder, plugin, callbacks=[Intruder()]))

    in_a_job(work)
    assert kept(store) == ["epoch=0-step=2.ckpt", "last.ckpt", "other"]
    assert load_from_checkpoint(store, folder / "last.ckpt", Toy)
    with pytest.raises(mstore.NotFoundError, match="has not finished, or never did"):
        load_from_checkpoint(store, folder / "epoch=1-step=4.ckpt", Toy)


@pytest.mark.long
def test_saves_in_the_background_that_no_teardown_follows_are_finished(store, folder, tmp_path):
    def after_fit():
        made = toy_lightning.trainer(folder, CheckpointIO(store, "run", remote=tmp_path / "remote", background=True))
        fit(made)
        made.save_checkpoint(folder / "final.ckpt")
        return mstore.Remote(tmp_path / "remote").resolve("run").tags

    assert in_a_job(after_fit) == ("final.ckpt",)

    script = """if True:
        import sys, lightning, mstore
        plugin = mstore.lightning.CheckpointIO(mstore.Store(), "fabric", remote=sys.argv[1], background=True)
        fabric = lightning.Fabric(accelerator="cpu", plugins=[plugin])
        for step in range(3):
            fabric.save(sys.argv[2], {"step": step})
    """
    subprocess.run([sys.executable, "-c", script, tmp_path / "remote", folder / "state.ckpt"], check=True, timeout=300)
    assert [store.load(each) for each in store.log("fabric")] == [{"step": 2}]
    assert mstore.Remote(tmp_path / "remote").load("fabric") == {"step": 2}


@pytest.mark.needs(torch="2.4")
def test_a_strategy_that_passes_the_plugin_by_is_refused(store, folder):
    def work():
        strategy = ModelParallelStrategy()
        strategy.checkpoint_io = CheckpointIO(store, "run")
        strategy.cluster_environment = LightningEnvironment()
        with pytest.raises(mstore.UnsupportedError, match="ModelParallelStrategy writes and reads its own files"):
            strategy.remove_checkpoint(folder / "last.ckpt")
        with pytest.raises(mstore.UnsupportedError, match="ModelParallelStrategy"):
            RandomStates().setup(argparse.Namespace(strategy=strategy), None, "fit")

    in_a_job(work)


def test_a_wrong_bucket_shows_at_the_start_and_a_later_refusal_loses_no_checkpoint(store, folder, s3, proxy):
    with pytest.raises(mstore.RemoteError, match="NoSuchBucket"):
        CheckpointIO(store, "run", remote="s3://mistyped/runs")
    plugin = CheckpointIO(store, "run", remote=s3, background=True)
    proxy.fault = lambda _: servers.s3_error(403, "AccessDenied")
    with pytest.raises(mstore.RemoteError, match="AccessDenied"):
        plugin.save_checkpoint({"step": 1}, folder / "a.ckpt")
    assert plugin.load_checkpoint(folder / "a.ckpt") == {"step": 1}


def test_a_checkpoints_file_says_where_its_weights_are(store, folder):
    CheckpointIO(store, "run").save_checkpoint({"step": 1}, folder / "a.ckpt")
    for source in folder / "a.ckpt", folder:
        with pytest.raises(mstore.FormatError, match=f"only points to 'run@{store.resolve('run').id}'"):
            mstore.open_file(source)


def test_mistakes_are_named(store, folder):
    plugin, file = CheckpointIO(store, "run"), folder / "a.ckpt"
    with pytest.raises(mstore.ArgumentError, match="cannot be a"):
        CheckpointIO(store, "a:b")
    with pytest.raises(mstore.ArgumentError, match="bucket as its remote"):
        plugin.save_checkpoint({}, "s3://bucket/a.ckpt")
    with pytest.raises(mstore.ArgumentError, match="storage_options"):
        plugin.save_checkpoint({}, file, {"tag": "a"})
    with pytest.raises(FileNotFoundError, match="neither a checkpoint's file nor a ref"):
        plugin.load_checkpoint(file)

    plugin.save_checkpoint({"state": Settings(1, Path())}, file)
    with pytest.raises(mstore.ArgumentError, match="those classes as types"):
        plugin.load_checkpoint(file)
    assert CheckpointIO(store, "run", types=Settings).load_checkpoint(file) == {"state": Settings(1, Path())}
    with pytest.raises(mstore.ArgumentError, match="not a checkpoint of Lightning's Trainer"):
        load_from_checkpoint(store, file, Toy)
    with pytest.raises(mstore.ArgumentError, match="subclass of LightningModule"):
        load_from_checkpoint(store, file, torch.nn.Linear)
    store.remove("run", all=True)
    with pytest.raises(mstore.NotFoundError, match=r"a\.ckpt' names is gone"):
        plugin.load_checkpoint(file)
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(mstore.FormatError, match="damaged"):
        plugin.load_checkpoint(file)


@pytest.mark.parametrize(
    "owner, name", [(lightning.pytorch.core.saving, "_load_state"), (AsyncCheckpointIO, "_ensure_setup")]
)
def test_a_missing_private_method_is_named_at_import(owner, name):
    def work():
        delattr(owner, name)
        for module in [each for each in sys.modules if each.startswith(("mstore.lightning", "mstore._lightning"))]:
            del sys.modules[module]
        with pytest.raises(ImportError, match=rf"lightning {lightning.__version__} has no .*{name}"):
            import mstore.lightning  # noqa: F401

    in_a_job(work)
