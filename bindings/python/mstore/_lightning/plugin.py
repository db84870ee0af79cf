"""The plugin that keeps Lightning's checkpoints as versions."""

import os
import re
import threading
import warnings
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.fabric.utilities import move_data_to_device

from mstore._errors import ArgumentError, NotFoundError
from mstore._lightning import callers, hyperparameters
from mstore._loader import Types
from mstore._native import PathLike, listed
from mstore._remote import Remote
from mstore._store import Store
from mstore._training import pointers
from mstore._training.destination import Destination
from mstore._training.pointers import Pointer
from mstore._training.run import Checkpoint, Run
from mstore._version import Version

#: Metadata: the path that Lightning saved it to.
PATH_KEY = "mstore.lightning_path"
#: How a spawned rank hands its weights back. It is no checkpoint.
_HANDOVER = ".temp.ckpt"


class CheckpointIO(plugins.CheckpointIO):  # type: ignore[misc]
    """For `plugins` of a Trainer or Fabric. Each checkpoint is a version of `name`, tagged with its file's name.

    The file holds only a ref, so "last", "best", top-k and links work as before, and `ckpt_path` may be a ref too.
    To remove or overwrite the file removes the version from the store, unless you have tagged it.

    With `background`, training goes on once the state is copied. With `remote`, each checkpoint is pushed behind
    training, and a new host resumes with `ckpt_path=plugin.latest()`. `types` are the classes of any dataclasses and
    Enums in the state, as for `Store.load`.
    """

    def __init__(
        self,
        store: Store,
        name: str,
        *,
        remote: "Remote | PathLike | None" = None,
        background: bool = False,
        types: Types = (),
    ) -> None:
        self._to = Destination.checked(store, name, remote, background)
        self._types = hyperparameters.with_own(types)
        self._run: Run | None = None
        #: The file that was last saved.
        self._newest: Path | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def latest(self) -> str | None:
        """The ref of the newest checkpoint, pulled if the remote's is newer, for `ckpt_path`. It needs no file."""
        self._wait()
        self._to.latest()
        return next((pointers.pinned(each) for each in self._to.versions() if PATH_KEY in each.metadata), None)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None) -> None:
        """`storage_options` may give the version `tags` and `metadata`."""
        callers.check_strategy()
        file = _local(path)
        if file.name == _HANDOVER:
            plugins.TorchCheckpointIO().save_checkpoint(checkpoint, file)
            return
        tags, metadata = _options(storage_options)
        metadata |= {key: checkpoint[key] for key in ("epoch", "global_step") if type(checkpoint.get(key)) is int}
        named = {
            key: hyperparameters.savable(checkpoint[key], key) for key in hyperparameters.KEYS if key in checkpoint
        }
        run = self._started()
        run.wait()
        # Lightning may make a link there before the commit.
        file.parent.mkdir(parents=True, exist_ok=True)
        old = None if file.is_symlink() else pointers.read(file)
        if self._to.background and not file.exists() and (before := self._to.versions()):
            # Lightning links last.ckpt to it at once, and would take a broken link for a run that has not begun.
            pointers.write_file(file, Pointer(pointers.pinned(before[0]), finished=False).encode())

        def committed(version: Version) -> None:
            pointers.write_file(file, Pointer(pointers.pinned(version)).encode())
            self._newest = file
            self._release(run, file, old, spared=version)

        run.save(Checkpoint(checkpoint | named, metadata | {PATH_KEY: str(file)}, {}, [_tag(file), *tags], committed))
        self._settle()

    def load_checkpoint(
        self, path: PathLike, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Tensors are mapped, on the CPU, unless `map_location` is a device. Lightning's own files load too."""
        callers.after_queued_saves(self._wait, wait=True)
        location = os.fsdecode(path)
        ref = ref_at(location)
        if ref is None and (os.path.exists(location) or "://" in location):
            given = {} if map_location is None else {"map_location": map_location}
            return dict(plugins.TorchCheckpointIO().load_checkpoint(path, weights_only=weights_only, **given))
        try:
            loaded = self._to.load(ref or location, types=self._types)
        except (NotFoundError, ArgumentError) as error:
            if ref is not None:
                raise NotFoundError(f"the checkpoint that '{location}' names is gone: {error}") from error
            raise FileNotFoundError(f"'{location}' is neither a checkpoint's file nor a ref: {error}") from error
        state = {key: value for key, value in loaded.items() if key not in hyperparameters.KEYS}
        if inert := list(hyperparameters.records_in(state, "")):
            raise ArgumentError(f"'{location}' holds {'; '.join(inert[:3])}; give CheckpointIO those classes as types")
        if isinstance(map_location, str | torch.device):
            return dict(move_data_to_device(loaded, map_location))
        return dict(loaded)

    def remove_checkpoint(self, path: PathLike) -> None:
        callers.check_strategy()
        file = _local(path)

        def remove() -> None:
            run = self._started()
            run.then(lambda: self._remove(run, file))
            self._settle()

        callers.after_queued_saves(remove)

    def teardown(self) -> None:
        """Waits for what is in the background, and raises what failed there."""
        if (fault := callers.bypassing()) is not None:
            warnings.warn(fault, stacklevel=2)
        self._close()

    def _started(self) -> Run:
        self._run = self._run or Run(self._to)
        return self._run

    def _wait(self) -> None:
        if self._run is not None:
            self._run.wait()

    def _settle(self) -> None:
        """Finishes what no `teardown` will. AsyncCheckpointIO, which calls from its thread, never passes that on."""
        if callers.has_stopped():
            self._close()
        elif threading.current_thread() is not threading.main_thread():
            self._wait()

    def _close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def _remove(self, run: Run, file: Path) -> None:
        if file.is_symlink():
            file.unlink()
        elif (pointer := pointers.read(file)) is None:
            plugins.TorchCheckpointIO().remove_checkpoint(file)
            self._release(run, file, None)
        else:
            self._move_links(file)
            file.unlink()
            self._release(run, file, pointer)

    def _move_links(self, file: Path) -> None:
        """Lightning moves last.ckpt only after the removal, and a run that is killed between would begin afresh."""
        if self._newest in (None, file):
            return
        for link in file.parent.iterdir():
            if link.is_symlink() and link.stem.startswith("last") and link.resolve() == file.resolve():
                moved = pointers.temporary_beside(link)
                moved.symlink_to(os.path.relpath(str(self._newest), link.parent))
                moved.replace(link)

    def _release(self, run: Run, file: Path, pointer: Pointer | None, spared: Version | None = None) -> None:
        """What the file named, and what else was saved to it: a run may be killed between a commit and its file."""
        ref = pointer.ref if pointer is not None and pointer.finished else None
        paths = {each: each.metadata.get(PATH_KEY, "") for each in self._to.versions() if each != spared}
        named = (each for each, path in paths.items() if path and (path == str(file) or pointers.pinned(each) == ref))
        run.discard([each for each in named if set(each.tags) <= {_tag(Path(paths[each]))}])


def ref_at(location: str) -> str | None:
    """None if that is not one of the plugin's files."""
    if (pointer := pointers.read(Path(location))) is None:
        return None
    if not pointer.finished and not os.path.islink(location):
        raise NotFoundError(
            f"the save of '{location}' has not finished, or never did; the checkpoint before it is {pointer.ref}"
        )
    return pointer.ref


def _local(path: PathLike) -> Path:
    location = os.fsdecode(path).removeprefix("file://")
    if "://" in location:
        raise ArgumentError(
            f"'{location}' is not a local path; let dirpath be a folder, and give CheckpointIO the bucket as its remote"
        )
    return Path(location).absolute()


def _tag(file: Path) -> str:
    tag = "".join(each if each.isprintable() and each not in ":@" else "_" for each in file.name)
    return f"{tag}.ckpt" if re.fullmatch(r"v\d+", tag) else tag


def _options(given: Any) -> tuple[list[str], dict[str, Any]]:
    options = {} if given is None else given
    if not isinstance(options, dict) or not set(options) <= {"tags", "metadata"}:
        raise ArgumentError(f"storage_options may hold 'tags' and 'metadata', and is {given!r}")
    return list(listed(options.get("tags", ())) or ()), dict(options.get("metadata", {}))
