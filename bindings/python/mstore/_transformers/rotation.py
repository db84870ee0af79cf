"""Which of a Trainer's checkpoints stay, and the small folders that stand for them in its output folder."""

import re
import shutil
from pathlib import Path

from mstore._training import pointers
from mstore._training.destination import Destination
from mstore._training.pointers import Pointer
from mstore._training.run import Run
from mstore._version import Version

#: Metadata: the step of a Trainer's checkpoint, as text, which an export holds. No other version is rotated out.
STEP_KEY = "mstore.trainer_step"
BEST = "best"
_POINTER = "mstore.json"
_STATE = "trainer_state.json"
_OWN_TAG = re.compile(rf"{BEST}|checkpoint-\d+")


def folder_name(step: int) -> str:
    """The version's tag, too."""
    return f"checkpoint-{step}"


def ref_in(folder: Path) -> str | None:
    pointer = pointers.read(folder / _POINTER)
    return None if pointer is None else pointer.ref


def write_folder(folder: Path, ref: str, state: str | None) -> None:
    """It appears whole. One that is there already, as a callback may make it, keeps its files."""
    target = folder if folder.is_dir() else pointers.temporary_beside(folder)
    if state is not None:
        pointers.write_file(target / _STATE, state.encode())
    pointers.write_file(target / _POINTER, Pointer(ref).encode())
    if target != folder:
        try:
            target.rename(folder)
        except OSError:
            shutil.rmtree(target)
            if not folder.is_dir():
                raise
            # Another rank was first.
            write_folder(folder, ref, state)
        pointers.sync_folder(folder.parent)


def checkpoints(destination: Destination) -> list[Version]:
    """Newest first."""
    return [version for version in destination.versions() if STEP_KEY in version.metadata]


def rotate(run: Run, destination: Destination, output: Path, limit: int, spared: set[str]) -> None:
    """Keeps the `spared` refs, and the newest others up to `limit` in all. One that a user tagged stays besides."""
    own = [version for version in checkpoints(destination) if all(map(_OWN_TAG.fullmatch, version.tags))]
    others = [version for version in own if pointers.pinned(version) not in spared]
    surplus = others[max(0, limit - len(spared)) :]
    # A step that was done again may have given the same id.
    gone = set(map(pointers.pinned, surplus)) - {pointers.pinned(each) for each in own if each not in surplus}
    for version in surplus:
        folder = output / folder_name(int(version.metadata[STEP_KEY]))
        if ref_in(folder) in gone:
            folder.rename(pointers.temporary_beside(folder))
    # With any that a killed run left.
    for folder in pointers.temporaries_in(output):
        shutil.rmtree(folder, ignore_errors=True)
    run.discard(surplus)
