"""Objects for the tests of records. They are here so that their classes have a name that a pickle can find."""

import argparse
import collections
import dataclasses
import datetime as dt
import enum
import pathlib
import types
import zoneinfo

import numpy as np
import torch


class Mode(str, enum.Enum):
    FAST = "fast"


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Schedule:
    steps: tuple = (10, 20)
    mode: Mode = Mode.FAST


@dataclasses.dataclass
class Config:
    lr: float = 0.1
    schedule: Schedule = dataclasses.field(default_factory=Schedule)
    mean: object = None


class Callback:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Attributes(dict):
    pass


class Steps(list):
    pass


Point = collections.namedtuple("Point", "x y")


def listed_values():
    """One of each kind that loads as itself. Golden files hold these, so start another list for more."""
    state = collections.OrderedDict({0.5: 1, "b": 2})
    state._metadata = {"": {"version": 1}}
    noon = dt.datetime(2024, 2, 29, 12, 0, 1, 2, dt.timezone(dt.timedelta(hours=-3), "west"), fold=1)
    return {
        "keys": {None: 0, True: 1, 0.5: 2, "0.5": 3, (0, "a"): 4, b"k": 5, 2**70: 6, frozenset([1]): 7, "@args": 8},
        "numpy keys": {np.int64(3): 0, np.float32(1.5): 1, torch.float16: 2, torch.qint8: 3},
        "ordered": state,
        "sets": [{1, 2}, set(), frozenset([(1, 2)])],
        "counters": [collections.Counter([30, 60, 60]), collections.Counter([50.0]), collections.Counter()],
        "deques": [collections.deque([1, "a"]), collections.deque([2], 3), collections.deque(maxlen=0)],
        "numbers": [range(1, 9, 2), 1 - 2j, slice(None, 3)],
        "paths": [pathlib.Path("/data/größe"), pathlib.PurePosixPath("a"), pathlib.PureWindowsPath("C:/a")],
        "times": [noon, noon.date(), noon.time(), dt.timedelta(-1, 2, 3), dt.UTC],
        "namespaces": [argparse.Namespace(lr=0.1, out=pathlib.Path("x")), types.SimpleNamespace(a={1})],
        "torch": [torch.device("cpu"), torch.device("cuda:1"), torch.Size([2, 3]), torch.Size(), torch.sparse_coo],
        "classes": [int, dict, torch.FloatTensor],
    }


def rarer_values():
    return [bytearray(b"a"), dt.datetime(2024, 1, 1, tzinfo=zoneinfo.ZoneInfo("UTC")), torch.channels_last]
