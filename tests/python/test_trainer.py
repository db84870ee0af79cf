"""mstore.transformers.Trainer. The oracle is transformers' own Trainer, run without a break."""

import os
import shutil
import signal
import sys
import time
import warnings
from contextlib import suppress
from pathlib import Path

import accelerate
import forked_jobs
import peft
import pytest
import safetensors.torch
import torch
import toy_models
import toy_training
import transformers as hf
from forked_jobs import KILLED, die_at, same
from toy_models import TOKENS
from toy_training import job

import mstore
from mstore._training import pointers
from mstore._transformers import rotation
from mstore.transformers import Trainer, TrainerMixin

SCORES = {2: 0.1, 4: 0.9, 6: 0.5, 7: 0.3}


@pytest.fixture
def ours(store, tmp_path):
    return lambda **options: job(options.pop("output", tmp_path / "out"), **{"store": store, "name": "run"} | options)


@pytest.fixture
def theirs(tmp_path):
    return lambda **options: job(tmp_path / "theirs", cls=hf.Trainer, **options)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return job(tmp_path_factory.mktemp("unbroken"), cls=hf.Trainer)


def steps(store, name="run"):
    return [int(version.metadata[rotation.STEP_KEY]) for version in store.log(name)]


def folders(output):
    return sorted(os.listdir(output))


def bytes_written():
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def weights_of(store, ref):
    return mstore.transformers.from_pretrained(store, ref).state_dict()


@pytest.mark.parametrize(
    "kill_at", [3, pytest.param(5, marks=pytest.mark.long)], ids=["within an epoch", "between epochs"]
)
def test_a_killed_run_resumes_bit_for_bit(ours, unbroken, store, kill_at):
    assert ours(kill_at=kill_at) == KILLED
    assert same(ours(resume=True), unbroken)
    assert steps(store) == [7, 6, 4, 2]


def test_two_ranks_resume_bit_for_bit(ours, theirs, store):
    assert ours(ranks=2, kill_at=3) == KILLED
    first, second = store.load("run", subtree="training/random")
    assert not torch.equal(first["cpu"], second["cpu"])
    assert same(ours(ranks=2, resume=True), theirs(ranks=2))


@pytest.mark.parametrize("hook", ["_load_optimizer_and_scheduler", "_load_rng_state"])
def test_without_a_hook_the_run_would_differ_in_silence(ours, unbroken, hook):
    assert ours(kill_at=3) == KILLED
    assert not same(ours(resume=True, prepare=lambda _: delattr(TrainerMixin, hook)), unbroken)


@pytest.mark.parametrize(
    "change, complaint",
    [
        *(
            (lambda name=name: delattr(hf.Trainer, name), f"no Trainer.{name}")
            for name in ("_load_rng_state", "_load_scaler")
        ),
        (
            lambda: setattr(hf.Trainer, "_save_checkpoint", lambda self, folder: None),
            r"changed Trainer._save_checkpoint",
        ),
    ],
)
def test_a_missing_private_method_is_named_at_import(change, complaint):
    def work():
        change()
        del (
            sys.modules["mstore._transformers.trainer"],
            sys.modules["mstore.transformers"],
            mstore._transformers.trainer,
        )
        from mstore.transformers import from_pretrained  # noqa: F401

        with pytest.raises(ImportError, match=f"transformers {hf.__version__} has {complaint}"):
            from mstore.transformers import Trainer  # noqa: F401

    forked_jobs.run(work)


def test_every_private_method_that_is_overridden_is_checked():
    overridden = {name for name in vars(TrainerMixin) if hasattr(hf.Trainer, name) and not name.startswith("__")}
    assert overridden == set(mstore._transformers.trainer_setups._OVERRIDDEN)


def test_a_checkpoint_is_served_and_exported_as_a_model(ours, store, tmp_path):
    (result,) = ours()
    served = mstore.transformers.from_pretrained(store, "run:checkpoint-7")
    assert same(dict(served.state_dict()), result["weights"])
    assert mstore.transformers.load_tokenizer(store, "run").tokenize("a cat") == ["a", "cat"]

    with pytest.raises(mstore.FormatError, match=f"holds no weights.* points to 'run@{store.resolve('run').id}'"):
        store.import_model(tmp_path / "out/checkpoint-7", "m")
    store.export_model("run", tmp_path / "export")
    exported, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values()) and torch.equal(exported(TOKENS).logits, served(TOKENS).logits)

    mstore.transformers.save_pretrained(served, store, "final")
    assert not any("training" in name for name in store.open("final"))


def test_each_byte_is_written_once(store, tmp_path):
    def work():
        options = {"build": lambda: toy_training.model(hidden_size=256), "args": {"max_steps": 1}}
        trainer = toy_training.trainer(tmp_path / "out", store=store, name="run", **options)
        before = bytes_written()
        trainer.train()
        return bytes_written() - before, sum(each.nbytes for each in trainer.model.parameters())

    ((total, weights),) = forked_jobs.run(work)
    # The moments of positions that never occur are zeros, and shared.
    assert 2 * weights < store.resolve("run").bytes_added < total < 3.1 * weights
    assert folders(tmp_path / "out/checkpoint-1") == ["mstore.json", "trainer_state.json"]


@pytest.mark.parametrize(
    "owner, name, call, resumed_from",
    [
        (mstore.Store, "save", 2, 2),
        pytest.param(pointers, "write_file", 3, 4, marks=pytest.mark.long),
        (pointers, "write_file", 4, 4),
        pytest.param(mstore.Store, "remove", 1, 4, marks=pytest.mark.long),
    ],
    ids=["before the commit", "after it", "within the folder", "within rotation"],
)
def test_the_newest_checkpoint_is_never_half_written(ours, unbroken, store, tmp_path, owner, name, call, resumed_from):
    limit = {"save_total_limit": 1}
    assert ours(args=limit, prepare=lambda _: die_at(owner, name, call)) == KILLED
    assert steps(store)[0] == resumed_from
    newest = Path(hf.trainer_utils.get_last_checkpoint(tmp_path / "out"))
    assert (newest / "trainer_state.json").exists() and store.resolve(rotation.ref_in(newest))
    assert same(ours(args=limit, resume=True), unbroken)
    assert steps(store) == [7] and folders(tmp_path / "out") == ["checkpoint-7"]


@pytest.mark.parametrize("limit", [1, pytest.param(2, marks=pytest.mark.long), pytest.param(3, marks=pytest.mark.long)])
def test_rotation_and_the_best_model_are_as_transformers(ours, theirs, store, tmp_path, limit):
    options = {"scores": SCORES, "args": {"save_total_limit": limit, "load_best_model_at_end": True}}
    assert ours(kill_at=7, **options) == KILLED
    (result,) = ours(resume=True, **options)
    assert same([result], theirs(**options))
    assert folders(tmp_path / "out") == folders(tmp_path / "theirs")
    assert [f"checkpoint-{step}" for step in sorted(steps(store))] == folders(tmp_path / "out")
    assert set(store.resolve("run:best").tags) == {"best", "checkpoint-4"}
    assert same(dict(weights_of(store, "run:best")), result["weights"])
    assert store.gc(dry_run=True).freed_bytes == 0


@pytest.mark.parametrize(
    "ranks, sharded",
    [(1, False), pytest.param(2, False, marks=pytest.mark.long), pytest.param(2, True, marks=pytest.mark.long)],
)
def test_the_best_model_outlasts_the_output_folder(ours, store, tmp_path, ranks, sharded):
    options = {"scores": SCORES, "args": {"load_best_model_at_end": True}, "ranks": ranks}
    options["prepare"] = shard if sharded else None
    assert ours(kill_at=7, **options) == KILLED
    shutil.rmtree(tmp_path / "out")
    for result in ours(resume=True, output=tmp_path / "elsewhere", **options):
        assert same(result["weights"], dict(weights_of(store, "run:checkpoint-4")))


@pytest.mark.long
def test_rotation_spares_what_is_not_its_own(ours, store):
    store.save("run", {"w": torch.ones(1)})

    class Keep(hf.TrainerCallback):
        def on_save(self, args, state, control, **others):
            if state.global_step == 2:
                store.tag("run", "mine")

    ours(args={"save_total_limit": 1}, callbacks=[Keep()])
    assert [version.tags for version in store.log("run")] == [("checkpoint-7",), ("checkpoint-2", "mine"), ()]


def lora():
    base = toy_training.model()
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
    )
    # PEFT's own files leave this out.
    base.transformer.ln_f.weight.requires_grad = True
    return model


def prompt():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, prefix_projection=True)
    config.encoder_hidden_size = 8
    return peft.get_peft_model(toy_training.model(), config)


@pytest.mark.parametrize(
    "build, base",
    [
        (lora, None),
        pytest.param(lora, False, marks=pytest.mark.long),
        pytest.param(prompt, None, marks=pytest.mark.long),
    ],
)
def test_an_adapter_resumes_bit_for_bit(ours, theirs, store, tmp_path, build, base):
    assert ours(build=build, base=base, kill_at=3) == KILLED
    (result,) = ours(build=build, base=base, resume=True)
    assert same([result], theirs(build=build))
    frozen = toy_training.model().transformer.wpe.weight.nbytes
    assert store.resolve("run").bytes_added < frozen / 4
    assert any("wpe" in name for name in store.open("run")) == (base is None)
    store.export_model("run", tmp_path / "export")
    toy_models.assert_same_file(
        *(tmp_path / each / "adapter_model.safetensors" for each in ("export", "theirs/checkpoint-7"))
    )
    if base is None:
        trained = build().eval()
        trained.load_state_dict(result["weights"])
        served = mstore.transformers.from_pretrained(store, "run")
        torch.testing.assert_close(served(input_ids=TOKENS).logits, trained(input_ids=TOKENS).logits)


@pytest.mark.long
def test_the_scaler_resumes(ours, theirs):
    def scale(trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)

    assert ours(prepare=scale, kill_at=5) == KILLED
    (result,) = ours(prepare=scale, resume=True)
    assert result["scaler"]["scale"] == 16 and same([result], theirs(prepare=scale))


@pytest.mark.long
def test_a_callback_resumes(ours, store):
    def options():
        callbacks = [hf.EarlyStoppingCallback(early_stopping_patience=2)]
        args = {"restore_callback_states_from_checkpoint": True, "load_best_model_at_end": True, "max_steps": 20}
        return {"callbacks": callbacks, "args": args, "scores": {2: 0.9, 4: 0.1, 6: 0.1, 8: 0.1}}

    assert ours(kill_at=5, **options()) == KILLED
    ours(resume=True, **options())
    assert steps(store) == [6, 4, 2]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_save_on_sigterm_resumes_bit_for_bit(ours, theirs, store, tmp_path, ranks):
    class Terminate(hf.TrainerCallback):
        """Only the last rank gets it, and within a step."""

        def on_step_begin(self, args, state, control, **others):
            if state.global_step == 2 and args.process_index == ranks - 1:
                manager = signal.getsignal(signal.SIGTERM).__self__
                manager.kill_wait = 0
                signal.raise_signal(signal.SIGTERM)
                while not manager.is_checkpoint_requested:
                    time.sleep(0.001)

    ours(ranks=ranks, args={"enable_jit_checkpoint": True}, callbacks=[Terminate()])
    assert steps(store) == [3, 2]
    assert folders(tmp_path / "out/checkpoint-3") == ["mstore.json", "trainer_state.json"]
    assert same(ours(ranks=ranks, resume=True), theirs(ranks=ranks))


class KillOnceSaved(hf.TrainerCallback):
    """A step after the checkpoint of `step` was begun, as soon as `place` has it."""

    def __init__(self, place, step):
        self.place, self.step = place, step

    def on_step_end(self, args, state, control, **others):
        while state.global_step == self.step + 1:
            with suppress(mstore.NotFoundError):
                self.place.resolve(f"run:checkpoint-{self.step}")
                forked_jobs.die()
            time.sleep(0.01)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.long
def test_saves_in_the_background_resume_bit_for_bit(ours, theirs, store, tmp_path, ranks):
    options = {"ranks": ranks, "scores": SCORES, "args": {"save_total_limit": 2, "load_best_model_at_end": True}}
    assert ours(background=True, callbacks=[KillOnceSaved(store, 4)], **options) == KILLED
    assert same(ours(background=True, resume=True, **options), theirs(**options))
    assert steps(store) == [7, 4] and folders(tmp_path / "out") == ["checkpoint-4", "checkpoint-7"]


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.long
def test_new_hosts_with_no_common_disk_resume_from_the_remote(theirs, tmp_path, s3, sharded):
    def on_hosts(hosts, **options):
        def work():
            host = tmp_path / f"{hosts}-{torch.distributed.get_rank()}"
            trainer = toy_training.trainer(host / "out", store=mstore.Store(host / "store"), **options, **common)
            prepare(trainer)
            trainer.train(trainer.latest_checkpoint())
            return toy_training.outcome(trainer)

        return forked_jobs.run(work, ranks=2)

    prepare = shard if sharded else lambda _: None
    common = {"name": "run", "remote": s3, "args": {"save_total_limit": 1}}
    assert on_hosts("old", callbacks=[KillOnceSaved(mstore.Remote(s3), 4)]) == KILLED
    assert same(on_hosts("new"), theirs(ranks=2, prepare=prepare, args={"save_strategy": "no"}))
    assert steps(mstore.Store(tmp_path / "new-0/store")) == [7]
    assert steps(mstore.Remote(s3)) == [7, 6, 4, 2]


@pytest.mark.long
def test_an_outage_holds_back_rotation_but_not_training(ours, store, tmp_path):
    remote, away = tmp_path / "remote", tmp_path / "away"

    class Outage(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 3:
                self.run()._saver.wait()
                remote.rename(away)
            if state.global_step == 7:
                assert steps(store) == [6, 4, 2]
                away.rename(remote)

    def prepare(trainer):
        warnings.simplefilter("ignore", mstore.LossWarning)
        Outage.run = lambda _: trainer._run

    ours(remote=remote, args={"save_total_limit": 1}, callbacks=[Outage()], prepare=prepare)
    assert steps(store) == [7] and steps(mstore.Remote(remote)) == [7, 6, 4, 2]


@pytest.mark.long
def test_it_resumes_from_a_ref_a_folder_or_transformers_own(ours, theirs, unbroken, store, tmp_path):
    assert theirs(kill_at=3) == KILLED
    assert same(ours(resume=True, output=tmp_path / "theirs"), unbroken)
    for wanted in "run:checkpoint-4", store.resolve("run:checkpoint-6"), tmp_path / "theirs/checkpoint-4":
        assert same(ours(resume=wanted, name="branch"), unbroken)
    assert steps(store, "branch") == [7, 6, 7, 7, 6]


@pytest.mark.long
def test_a_plain_module_and_the_mixin(ours, theirs, store):
    class Plain(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = toy_training.model()

        def forward(self, input_ids, labels=None):
            return self.inner(input_ids)

    class Mine(TrainerMixin, hf.Seq2SeqTrainer):
        pass

    options = {"build": Plain, "args": {"cls": hf.Seq2SeqTrainingArguments, "gradient_accumulation_steps": 2}}
    assert ours(cls=Mine, kill_at=3, **options) == KILLED
    (result,) = ours(cls=Mine, resume=True, **options)
    assert same([result], theirs(build=Plain, args={"gradient_accumulation_steps": 2, "save_strategy": "no"}))
    assert same(store.load("run")["inner.lm_head.weight"], result["weights"]["inner.lm_head.weight"])
    with pytest.raises(TypeError, match="must come first"):
        type("Wrong", (hf.Trainer, TrainerMixin), {})


@pytest.mark.long
def test_each_trial_of_a_search_has_its_own_name(ours, store, tmp_path):
    def prepare(trainer):
        trainer._get_output_dir = lambda trial: str(tmp_path / "out/run-3")

    ours(prepare=prepare, args={"save_total_limit": 1})
    assert store.names() == ["run/run-3"] and folders(tmp_path / "out/run-3") == ["checkpoint-7"]


@pytest.mark.long
def test_a_stored_model_is_trained_on_with_its_files_and_its_base_shared(ours, store):
    mstore.transformers.save_pretrained(toy_training.model(), store, "base", files={"LICENSE": b"terms"})
    before = weights_of(store, "base")

    def build():
        config = peft.LoraConfig(r=2, fan_in_fan_out=True, task_type="CAUSAL_LM")
        return peft.get_peft_model(mstore.transformers.from_pretrained(store, "base"), config)

    ours(build=build, args={"max_steps": 1, "activation_checkpointing": True})
    assert store.resolve("run").bytes_added < before["transformer.wpe.weight"].nbytes
    ours(build=lambda: mstore.transformers.from_pretrained(store, "base"), name="full", args={"max_steps": 1})
    assert store.open("run").files["LICENSE"] == store.open("full").files["LICENSE"] == b"terms"
    assert same(weights_of(store, "base"), before) and not same(weights_of(store, "full"), before)


@pytest.mark.long
def test_a_compiled_model_resumes_and_is_served(ours, theirs, store):
    def build():
        model = toy_training.model()
        model.transformer.h[0].mlp = torch.compile(model.transformer.h[0].mlp, backend="eager")
        return model

    assert ours(build=build, kill_at=3) == KILLED
    (result,) = ours(resume=True)
    assert same([result], theirs()) and same(dict(weights_of(store, "run")), result["weights"])
    assert not any("_orig_mod" in name for name in store.open("run:checkpoint-2"))
    assert same(ours(build=build, resume="run:checkpoint-4")[0]["losses"], result["losses"])


def shard(trainer):
    """Accelerate turns FSDP on only for accelerators, though it runs as well on the CPU."""
    state = accelerate.state.AcceleratorState()
    state.distributed_type = accelerate.DistributedType.FSDP
    state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False
    )
    trainer.is_fsdp_enabled = True


@pytest.mark.parametrize("build, background", [(toy_training.model, False), (toy_training.model, True), (lora, False)])
@pytest.mark.long
def test_fsdp2_resumes_bit_for_bit_and_is_served_whole(ours, theirs, store, build, background):
    options = {"ranks": 2, "prepare": shard, "build": build, "scores": SCORES}
    assert ours(background=background, callbacks=[KillOnceSaved(store, 2)], **options) == KILLED
    results = ours(background=background, resume=True, args={"save_total_limit": 2}, **options)
    assert results[0]["is_sharded"] and same(results, theirs(args={"save_strategy": "no"}, **options))
    assert same(dict(weights_of(store, "run")), results[0]["weights"])
    assert steps(store) == [7, 4]


def test_under_fsdp2_each_rank_writes_its_own_shards_and_one_process_resumes(ours, store, tmp_path):
    def build():
        return toy_training.model(hidden_size=256, n_inner=4096)

    def work():
        trainer = toy_training.trainer(tmp_path / "out", store=store, name="run", build=build, args={"max_steps": 1})
        shard(trainer)
        del mstore._training.shards.gathered
        trainer.train()
        return toy_training.outcome(trainer)

    saved, _ = forked_jobs.run(work, ranks=2)
    weights = sum(each.nbytes for each in build().parameters())
    *others, second, first = sorted(each.stat().st_size for each in Path(store.path, "arena").iterdir())
    assert weights < second and first + second + sum(others) < 3.1 * weights
    store.export_model("run", tmp_path / "export")
    assert "lm_head.weight" not in safetensors.torch.load_file(tmp_path / "export/model.safetensors")

    class Compare(hf.TrainerCallback):
        def on_train_begin(self, args, state, control, model, optimizer, **others):
            assert same(model.state_dict(), saved["weights"]) and same(
                optimizer.state_dict()["state"], saved["moments"]
            )
            forked_jobs.die()

    assert ours(build=build, resume=True, callbacks=[Compare()]) == KILLED


def test_mistakes_are_refused_or_warned_of(ours, store, tmp_path):
    def make(**options):
        return toy_training.trainer(tmp_path / "out", **{"store": store, "name": "run"} | options)

    def work():
        for args in {"save_on_each_node": True}, {"push_to_hub": True}:
            with pytest.raises(mstore.UnsupportedError, match="cannot keep checkpoints with"):
                mstore._transformers.trainer_setups.check_arguments(toy_training.arguments(tmp_path, **args))
        deepspeed = toy_training.arguments(tmp_path)
        deepspeed.deepspeed = "config.json"
        with pytest.raises(mstore.UnsupportedError, match="DeepSpeed"):
            Trainer(toy_training.model(), deepspeed, store=store, name="run")
        with pytest.raises(mstore.ArgumentError, match="cannot be a"):
            make(name="a:b")
        with pytest.raises(mstore.FormatError, match="is a file, and a remote is"):
            make(remote=__file__)
        with pytest.raises(ValueError, match="no checkpoint of 'run'"):
            make().train(True)
        assert make().latest_checkpoint() is None
        store.save("weights", {"w": torch.ones(1)})
        with pytest.raises(mstore.ArgumentError, match="not a Trainer's checkpoint"):
            make().train("weights")
        with pytest.warns(mstore.LossWarning, match=r"without Extra\._save_rng_state"):
            make(cls=type("Extra", (Trainer,), {"_save_rng_state": lambda self, folder: None}))

        make(args={"save_only_model": True, "max_steps": 1}).train()
        assert not any("optimizer" in name for name in store.open("run"))
        with pytest.warns(UserWarning, match="save_only_model"):
            make(args={"max_steps": 2}).train(True)
        with pytest.raises(mstore.torch.MismatchError, match=r"it lacks 'transformer\.h\.1"):
            make(build=lambda: toy_training.model(num_hidden_layers=2)).train(True)
        with pytest.raises(mstore.ArgumentError, match="is of another run, 'run@"):
            make(name="new").train(True)

        def altered():
            model = toy_training.model()
            model.lm_head = torch.nn.Linear(16, 40)
            return model

        with pytest.warns(mstore.LossWarning, match="will resume, but from_pretrained cannot"):
            make(build=altered, name="altered", args={"max_steps": 1}).train()
            make(build=altered, name="altered", args={"max_steps": 2}).train(True)
        with pytest.raises(mstore.NotFoundError, match=r"no config\.json"):
            mstore.transformers.from_pretrained(store, "altered")

    forked_jobs.run(work)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.long
def test_a_second_job_stops_the_first_on_every_rank(store, tmp_path, sharded):
    class Intruder(hf.TrainerCallback):
        def on_save(self, args, state, control, **others):
            if state.is_world_process_zero:
                store.save("run", {"w": torch.ones(1)})

    def work():
        trainer = toy_training.trainer(tmp_path / "out", store=store, name="run", callbacks=[Intruder()])
        if sharded:
            shard(trainer)
        with pytest.raises(mstore.ConflictError):
            trainer.train()

    forked_jobs.run(work, ranks=2)
    assert folders(tmp_path / "out") == ["checkpoint-2"]


@pytest.mark.long
def test_another_number_of_ranks_resumes_with_a_warning(ours, store, tmp_path):
    assert ours(kill_at=3) == KILLED

    def work():
        with pytest.warns(UserWarning, match="random states of 1 ranks on cpu, and this run has 2"):
            toy_training.trainer(tmp_path / "out", store=store, name="run").train(True)

    forked_jobs.run(work, ranks=2)
    assert steps(store) == [7, 6, 4, 2]
