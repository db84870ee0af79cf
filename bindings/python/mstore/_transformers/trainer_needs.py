"""The releases that the Trainer needs, which can be checked without importing it."""

import torch
import transformers

from mstore._releases import is_older, require_release

_OLDEST = ((transformers, "5.3"), (torch, "2.7"))


def are_met() -> bool:
    return not any(is_older(library, oldest) for library, oldest in _OLDEST)


def require() -> None:
    for library, oldest in _OLDEST:
        require_release(library, oldest, "mstore's Trainer")
