"""A module's hyperparameters, which may be any object, as values that a version holds."""

import argparse
import dataclasses
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from lightning.fabric.utilities.data import AttributeDict

from mstore._errors import warn_of_loss
from mstore._leaves import _is_held
from mstore._loader import Types, _by_name, type_name
from mstore._record import Record

#: Of a checkpoint. Resuming reads none of them.
KEYS = ("hyper_parameters", "hparams_type", "datamodule_hyper_parameters", "datamodule_hparams_type")
_UNSAVED = "mstore.unsaved"


def savable(value: Any, path: str) -> Any:
    """An object that only a pickle could hold is left out, since to refuse it would stop the run at its first save."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and isinstance(value, omegaconf.Container):
        try:
            plain = omegaconf.OmegaConf.to_container(value, resolve=True)
        except omegaconf.errors.OmegaConfBaseException:
            plain = omegaconf.OmegaConf.to_container(value)
        return Record(type_name(type(value)), (savable(plain, path),), form="call")
    if isinstance(value, Mapping):
        members = {key: savable(member, f"{path}/{key}") for key, member in value.items()}
        return Record(type_name(AttributeDict), (members,), form="call") if type(value) is AttributeDict else members
    if type(value) in (list, tuple):
        return type(value)(savable(member, f"{path}/{i}") for i, member in enumerate(value))
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return Record(type_name(type(value)), state=savable(vars(value), path))
    if dataclasses.is_dataclass(type(value)) and not isinstance(value, Record) and hasattr(value, "__dict__"):
        return Record(type_name(type(value)), state=savable(vars(value), path))
    if _is_held(value):
        return value
    if inspect.isclass(value):
        return Record(type_name(value), form="name")
    warn_of_loss(
        f"checkpoints lack {path!r}, a {type(value).__name__}, since mstore never pickles; pass it to "
        "load_from_checkpoint, and name it in save_hyperparameters(ignore=...) to be rid of this warning"
    )
    return Record(_UNSAVED, (type_name(type(value)),), form="call")


class _Config:
    """Stands for OmegaConf's classes in a load."""

    def __new__(cls, plain: Any) -> Any:
        from omegaconf import OmegaConf

        return OmegaConf.create(_escaped(plain), flags={"allow_objects": True})


def _escaped(value: Any) -> Any:
    """OmegaConf would call whichever resolver a string names."""
    if isinstance(value, dict):
        return {key: _escaped(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(member) for member in value]
    if isinstance(value, str):
        # Backslashes before an escape are halved.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def with_own(types: Types) -> dict[str, type]:
    """The caller's classes, and those that `savable` names."""
    own: dict[str, type] = {type_name(AttributeDict): AttributeDict}
    if find_spec("omegaconf") is not None:
        own |= dict.fromkeys(("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig"), _Config)
    return own | _by_name(types)


def records_in(value: Any, path: str) -> Iterator[str]:
    """Describes each object that a load could not make."""
    if isinstance(value, Record):
        yield f"{path!r}, a {value.args[0]}" if value.type == _UNSAVED else f"{path!r}, of {value.type}"
        return
    members: Any = ()
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list | tuple):
        members = enumerate(value)
    elif isinstance(value, argparse.Namespace | SimpleNamespace) or dataclasses.is_dataclass(type(value)):
        members = getattr(value, "__dict__", {}).items()
    for key, member in members:
        yield from records_in(member, f"{path}/{key}" if path else str(key))
