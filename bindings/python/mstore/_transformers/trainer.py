"""A Trainer whose checkpoints are versions."""

import dataclasses
import json
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import transformers
from transformers.trainer_callback import ExportableState, TrainerState
from transformers.trainer_utils import get_last_checkpoint

from mstore._errors import ArgumentError, NotFoundError
from mstore._native import PathLike
from mstore._remote import Remote
from mstore._store import Store
from mstore._training import pointers, randomness, ranks, shards
from mstore._training.destination import Destination
from mstore._training.run import Checkpoint, Run
from mstore._transformers import checkpoints, rotation, sigterm, trainer_setups
from mstore._transformers.checkpoints import TRAINING
from mstore._transformers.rotation import BEST, STEP_KEY, folder_name
from mstore._transformers.structure import unwrapped
from mstore._version import Ref, Version

trainer_setups.check_library()

if TYPE_CHECKING:
    from mstore._training.joint_saves import JointSaves

    _AnyTrainer: Any
else:
    _AnyTrainer = object


class TrainerMixin(_AnyTrainer):  # type: ignore[misc]
    """Keeps a trainer's checkpoints as versions of `name`. It goes first: `class Mine(TrainerMixin, Seq2SeqTrainer)`.

    A checkpoint is one commit, tagged "checkpoint-STEP", and "best" while it is. `from_pretrained` serves it as it
    is, and an export holds the model alone. Its folder in `output_dir` has only a ref and trainer_state.json.
    `save_total_limit` removes older checkpoints from the store, but none that you have tagged.

    With `background`, training goes on once the state is copied, so `on_save` comes before the commit. With `remote`,
    each checkpoint is pushed behind training and stays there, and a new host resumes from it. `base` is as for
    `save_pretrained`: False leaves out an adapter's.

    The ranks share the store, and under FSDP2 each writes and reads its own shards. With `remote` they need not share
    it: the first rank then gathers the shards in main memory, and one whose store lacks a checkpoint reads all of it
    from the remote. Each trial of a hyperparameter search has a name of its own, such as "NAME/run-3".
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *others: Any,
        store: Store,
        name: str,
        remote: "Remote | PathLike | None" = None,
        background: bool = False,
        base: Ref | Literal[False] | None = None,
        **options: Any,
    ) -> None:
        self._destination = Destination.checked(store, name, remote, background)
        self._base = base if base is None or base is False else self._destination.store.resolve(base)
        #: On the first rank, while it trains.
        self._run: Run | None = None
        self._joint: JointSaves | None = None
        #: The step and ref of the best checkpoint, which the first rank knows.
        self._best: tuple[int, str] | None = None
        #: The name of the trial in hand.
        self._to = self._destination
        if args is not None:
            trainer_setups.check_arguments(args)
        given = {key: value for key, value in {"model": model, "args": args}.items() if value is not None}
        if others:
            super().__init__(model, args, *others, **options)
        else:
            super().__init__(**given, **options)
        trainer_setups.check_trainer(self, TrainerMixin)
        sigterm.take_over(self.callback_handler.callbacks)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trainer_setups.check_order(cls, TrainerMixin)

    def latest_checkpoint(self) -> Version | None:
        """The newest, pulled if the remote's is newer. Every rank calls it, and gets the same."""

        def find() -> Version | None:
            self._destination.latest()
            return next(iter(rotation.checkpoints(self._destination)), None)

        return ranks.on_first(find)

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, *others: Any, **options: Any) -> Any:
        """`resume_from_checkpoint` is True for the newest, a ref, or a checkpoint's folder, transformers' own too."""
        self._best = None
        folder = self._folder_to_resume(resume_from_checkpoint)
        try:
            return super().train(folder, trial, *others, **options)
        finally:
            self._close_run()

    def _close_run(self) -> None:
        if self._joint is not None:
            self._joint.wait()
        run, self._run = self._run, None
        if run is not None:
            run.close()

    # Saving

    def _save_checkpoint(self, model: Any, trial: Any = None) -> None:
        if self.hp_search_backend is None and trial is None:
            self.store_flos()
        output, state = Path(self._get_output_dir(trial)), self.state
        self._to = self._destination_for(output)
        if state.best_global_step == state.global_step and state.global_step:
            state.best_model_checkpoint = str(output / folder_name(state.global_step))
        stateful = [
            each for each in (*self.callback_handler.callbacks, self.control) if isinstance(each, ExportableState)
        ]
        state.stateful_callbacks = TrainerState(stateful_callbacks=stateful).stateful_callbacks

        placeholders = shards.Placeholders()
        # With a remote, the ranks need not share the store.
        plain = placeholders.add if self._to.remote is None else shards.gathered
        with self._random_state_kept() as random:
            whole = checkpoints.plain_model(unwrapped(self.model), self._base, plain)
            training: dict[str, Any] = dict.fromkeys(("optimizer", "random", "scheduler", "scaler"))
            if not self.args.save_only_model:
                training |= {"optimizer": shards.plain_optimizer(self.optimizer, plain), "random": ranks.gather(random)}
            first = ranks.on_each(lambda: self._prepare(whole, training, output) if ranks.rank() == 0 else None)
            if placeholders.shards:
                self._joint_saves().save(self._to, placeholders, first)
            else:
                ranks.on_first(lambda: None if first is None else first[0].save(first[1]))
        # Nothing may come to wait for it later.
        if not self.is_in_train:
            ranks.on_each(self._close_run)
        elif self.control.should_training_stop:
            self._wait_for_commits()

    def _joint_saves(self) -> "JointSaves":
        """DCP is slow to import, and only sharded models need it."""
        from mstore._training.joint_saves import JointSaves

        self._joint = self._joint or JointSaves()
        return self._joint

    def _wait_for_commits(self) -> None:
        ranks.on_first(lambda: None if self._run is None else self._run.wait())

    @contextmanager
    def _random_state_kept(self) -> Iterator[dict[str, Any]]:
        """Describing a model may build one, which draws random numbers."""
        state = randomness.capture(self.args.device)
        try:
            yield state
        finally:
            randomness.restore(state, self.args.device)

    def _destination_for(self, output: Path) -> Destination:
        trial = os.path.relpath(output, self.args.output_dir)
        name = self._destination.name
        return dataclasses.replace(self._destination, name=name if trial == "." else f"{name}/{trial}")

    def _prepare(self, model: Any, training: dict[str, Any], output: Path) -> tuple[Run, Checkpoint]:
        """On the first rank."""
        to, step, limit = self._to, self.state.global_step, self.args.save_total_limit
        run = self._run = self._run or Run(to)
        run.wait()
        is_best = step > 0 and self.state.best_global_step == step
        state = _json_of(self.state)
        training |= {"state": state, "arguments": self.args.to_json_string(), "best": None if is_best else self._best}
        if not self.args.save_only_model:
            scaler = self.accelerator.scaler
            training |= {"scheduler": self.lr_scheduler.state_dict(), "scaler": scaler and scaler.state_dict()}
        tokenizer = self.processing_class
        if tokenizer is None:
            tokenizer = getattr(self.data_collator, "tokenizer", None)
        tree, metadata, files = checkpoints.contents(model, to.store, tokenizer, self._base, training)

        def committed(version: Version) -> None:
            ref = pointers.pinned(version)
            rotation.write_folder(output / folder_name(step), ref, state)
            if is_best:
                self._best = step, ref
            if limit is not None and limit > 0:
                rotation.rotate(run, to, output, limit, {ref, self._best[1] if self._best else ref})

        tags = [folder_name(step), BEST] if is_best else [folder_name(step)]
        return run, Checkpoint(tree, metadata | {STEP_KEY: str(step)}, files, tags, committed)

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        self._wait_for_commits()
        result = super()._finalize_training(*arguments, **options)

        def keep_only_the_best() -> None:
            """As transformers has just done with the folders."""
            folder = self.state.best_model_checkpoint
            if self._run and self._best and folder and self.args.save_total_limit == 1:
                rotation.rotate(self._run, self._to, Path(folder).parent, 1, {self._best[1]})

        ranks.on_first(keep_only_the_best)
        return result

    # Resuming

    def _folder_to_resume(self, wanted: Any) -> str | None:
        """transformers reads its state from a folder, so that is made again from the version, on every host."""
        if wanted is None or wanted is False:
            return None
        if wanted is True:
            wanted = self.latest_checkpoint() or ranks.on_first(self._last_folder)
        ref = ranks.on_first(lambda: self._find(wanted))
        if ref is None:
            return str(os.fspath(wanted))
        return ranks.on_each(lambda: self._make_folders(ref))

    def _last_folder(self) -> str:
        output = self.args.output_dir
        if not os.path.isdir(output) or (folder := get_last_checkpoint(output)) is None:
            raise ArgumentError(
                f"there is no checkpoint of {self._destination.name!r} to resume; to begin afresh in that case, pass "
                "resume_from_checkpoint=trainer.latest_checkpoint()"
            )
        if (ref := _ref_in(folder)) is not None and not ref.startswith(f"{self._destination.name}@"):
            raise ArgumentError(
                f"there is no checkpoint of {self._destination.name!r} to resume, and {folder!r} is of another run, "
                f"{ref!r}; to go on from that, pass the folder as resume_from_checkpoint"
            )
        return str(folder)

    def _find(self, wanted: Any) -> str | None:
        """Pins the ref, so that the ranks agree. None for a folder that transformers wrote."""
        if not isinstance(wanted, Version):
            wanted = os.fspath(wanted)
            if os.path.isdir(wanted) and (wanted := rotation.ref_in(Path(wanted))) is None:
                return None
        else:
            wanted = pointers.pinned(wanted)
        version = self._destination.resolve(wanted)
        if STEP_KEY not in version.metadata:
            raise ArgumentError(
                f"{version.ref!r} is not a Trainer's checkpoint; to train from its weights, give the Trainer "
                "mstore.transformers.from_pretrained of it"
            )
        return pointers.pinned(version)

    def _make_folders(self, ref: str) -> str:
        output = Path(self.args.output_dir)
        state = json.loads(self._part(ref, "state"))
        step = state["global_step"]
        self._best = (step, ref) if step > 0 and state["best_global_step"] == step else self._part(ref, "best")
        if self._best is not None:
            best_step, best_ref = self._best
            try:
                best_state = self._part(best_ref, "state")
            except NotFoundError:
                warnings.warn(f"the best checkpoint so far, of step {best_step}, has been removed", stacklevel=2)
                self._best = state["best_model_checkpoint"] = None
            else:
                state["best_model_checkpoint"] = str(output / folder_name(best_step))
                if best_step != step:
                    rotation.write_folder(output / folder_name(best_step), best_ref, best_state)
        rotation.write_folder(output / folder_name(step), ref, _json_of(TrainerState(**state)))
        return str(output / folder_name(step))

    def _part(self, ref: str, name: str) -> Any:
        return self._destination.load(ref, subtree=f"{TRAINING}/{name}")

    def _load_weights(self, ref: str) -> None:
        ranks.on_each(lambda: checkpoints.restore_weights(unwrapped(self.model), self._part(ref, "model"), ref))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if (ref := _ref_in(resume_from_checkpoint)) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            self._load_weights(ref)

    def _load_best_model(self) -> None:
        if (best := ranks.on_first(lambda: self._best)) is None:
            super()._load_best_model()
        else:
            self._load_weights(best[1])

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if (ref := _ref_in(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif (saved := self._part(ref, "optimizer")) is None:
            warnings.warn(
                f"{ref!r} was made with save_only_model, so the optimizer, the schedule and the random states begin "
                "afresh",
                stacklevel=2,
            )
        else:
            shards.load_optimizer(self.optimizer, saved)
            self.lr_scheduler.load_state_dict(self._part(ref, "scheduler"))

    def _load_scaler(self, checkpoint: str | None) -> None:
        if (ref := _ref_in(checkpoint)) is None:
            super()._load_scaler(checkpoint)
        elif self.accelerator.scaler is not None and (saved := self._part(ref, "scaler")):
            self.accelerator.scaler.load_state_dict(saved)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if (ref := _ref_in(checkpoint)) is None:
            super()._load_rng_state(checkpoint)
        elif (saved := self._part(ref, "random")) is not None:
            randomness.restore_own(saved, self.args.device)


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """transformers' Trainer, with its checkpoints in a store. `TrainerMixin` describes the arguments that it adds."""


def _ref_in(folder: str | None) -> str | None:
    return None if folder is None else rotation.ref_in(Path(folder))


def _json_of(state: Any) -> str:
    """As its `save_to_json` writes it."""
    return json.dumps(dataclasses.asdict(state), indent=2, sort_keys=True) + "\n"
