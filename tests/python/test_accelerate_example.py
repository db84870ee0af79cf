"""The recipe for Accelerate. The oracle is the same loop, with no checkpoint and no break."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import accelerate
import forked_jobs
import pytest
from forked_jobs import KILLED, same

import mstore

SPEC = importlib.util.spec_from_file_location("recipe", Path(__file__).parents[2] / "examples/accelerate_training.py")
recipe = importlib.util.module_from_spec(SPEC)
SPEC.loader.exec_module(recipe)
STEPS = 13


def job(store, ranks=1, *, prepare=None, remote=None):
    def work():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        if prepare is not None:
            prepare()
        return {name: part.state_dict() for name, part in recipe.train(store, STEPS, remote).items()}

    return forked_jobs.run(work, ranks)


def never_save():
    recipe.save_state = lambda *_: None


def kill_after(last):
    def save_state(accelerator, saver, parts, step, original=recipe.save_state):
        original(accelerator, saver, parts, step)
        if step == last and saver is not None:
            saver.wait()
            forked_jobs.die()

    return lambda: setattr(recipe, "save_state", save_state)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_killed_run_resumes_bit_for_bit(store, ranks):
    unbroken = job(store, ranks, prepare=never_save)
    # Between epochs, and within a later one.
    for step in 8, 10:
        assert job(store, ranks, prepare=kill_after(step)) == KILLED
        assert store.resolve("run").metadata["step"] == step
    assert same(job(store, ranks), unbroken)
    assert [(version.number, version.metadata["step"]) for version in store.log("run")] == [(7, 13), (6, 12)]
    assert set(store.load("run")) == {"model", "optimizer", "scheduler", "random"}


@pytest.mark.long
def test_a_new_host_resumes_from_the_remote(store, tmp_path):
    unbroken, remote = job(store, prepare=never_save), str(tmp_path / "remote")
    assert job(store, remote=remote, prepare=kill_after(6)) == KILLED
    shutil.rmtree(store.path)
    assert same(job(store, remote=remote), unbroken)
    assert [version.metadata["step"] for version in mstore.Remote(remote).log("run")] == [13, 12, 10, 8, 6, 4, 2]


@pytest.mark.long
def test_random_states_that_do_not_fit_are_an_error_and_no_line_in_a_log(store):
    def from_the_command_line():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        sys.argv[1:] = store.path, "--steps", "1"
        recipe.main()

    forked_jobs.run(from_the_command_line)
    with pytest.raises(AssertionError, match="random states of 1 ranks"):
        job(store, 2)
