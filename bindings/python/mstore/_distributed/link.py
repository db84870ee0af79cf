"""How the ranks of a save reach each other.

DCP does not tell a writer its process group, which may also be NCCL's, or busy with training. So the ranks make a gloo
group of their own, through the job's store, and keep it for their later saves.
"""

import ctypes
import hashlib
import secrets
import threading
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from mstore._errors import ConflictError, Error

#: All ranks have just had their plans, so one that takes longer has gone.
_TO_CONNECT = timedelta(minutes=5)
_TO_WAIT = timedelta(hours=2)

#: (peer, address, length)
Message = tuple[int, int, int]

_lock = threading.Lock()
#: By the job's default group, and then by name.
_groups: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()
_busy: set[tuple[str, int]] = set()
#: The coordinator's last group of each size, for plans that a planner has cached and so does not show.
_last_chosen: dict[int, str] = {}


class Member(NamedTuple):
    """What a rank tells the coordinator of itself."""

    rank: int
    groups: frozenset[str]


@dataclass
class Seat:
    """One rank's place in a save. A planner may cache it for later saves, so its first use clears the last two."""

    rank: int
    ranks: int
    group: str
    #: Keeps apart the messages of saves that overlap.
    tag: int | None = None
    is_new_group: bool = False


def own_membership() -> Member:
    if not dist.is_initialized():
        return Member(0, frozenset())
    with _lock:
        return Member(dist.get_rank(), frozenset(_groups.get(dist.group.WORLD, ())))


def assign_seats(members: list[Member | None]) -> list[Seat]:
    """A member is None if its planner will use the seat that it has."""
    count = len(members)
    known = [member for member in members if member is not None]
    if len(known) < count:
        return [Seat(rank, count, _last_chosen.get(count, "")) for rank in range(count)]
    team = hashlib.sha256(repr([member.rank for member in known]).encode()).hexdigest()[:16]
    common = [name for name in frozenset.intersection(*(member.groups for member in known)) if name.startswith(team)]
    group = _last_chosen[count] = min(common, default=f"{team}-{secrets.token_hex(8)}")
    tag = secrets.randbits(31)
    return [Seat(rank, count, group, tag, not common) for rank in range(count)]


def _connect(seat: Seat) -> Any:
    store = dist.distributed_c10d._get_default_store()
    # A connection to the store serves one thread at a time, even while that waits for other ranks.
    own_store = store.clone() if hasattr(store, "clone") else store
    return dist.ProcessGroupGloo(
        dist.PrefixStore(f"mstore/{seat.group}", own_store), seat.rank, seat.ranks, _TO_CONNECT
    )


class Link:
    """The `exchange` of the native module, which never calls it on a thread that handles signals."""

    def __init__(self, group: Any, tag: int) -> None:
        self._group, self._tag = group, tag
        self.is_used = self.is_broken = False

    def __call__(self, messages: tuple[list[Message], list[Message]]) -> None:
        self.is_used = True
        sends, receives = messages
        started, failures = [], []
        # The memory is the caller's, so every transfer must end before this returns, whatever is raised.
        for start, some in (self._group.recv, receives), (self._group.send, sends):
            for peer, address, length in some:
                memory = torch.frombuffer((ctypes.c_char * length).from_address(address), dtype=torch.uint8)
                try:
                    started.append((peer, start([memory], peer, self._tag)))
                except Exception as error:
                    failures.append((peer, error))
        for peer, work in started:
            try:
                work.wait(_TO_WAIT)
            except Exception as error:
                failures.append((peer, error))
        for peer, failure in failures:
            self.is_broken = True
            if isinstance(failure, RuntimeError):
                raise Error(f"rank {peer} has gone, or does not answer: {failure}") from failure
            raise failure

    def close(self) -> None:
        self._group = None


@contextmanager
def connected(seat: Seat, name: str) -> Iterator[Link]:
    """Every rank of the save must enter it."""
    tag = zlib.crc32(name.encode(errors="replace")) >> 1 if seat.tag is None else seat.tag
    is_new_group, seat.tag, seat.is_new_group = seat.is_new_group, None, False
    if seat.ranks == 1:
        yield Link(None, tag)
        return
    with _lock:
        groups = _groups.setdefault(dist.group.WORLD, {})
    if is_new_group:
        # Not under the lock: ranks may come to two overlapping saves in different orders.
        groups[seat.group] = _connect(seat)
    with _lock:
        if seat.group not in groups:
            raise Error("this plan's ranks have lost touch since it was made; save again, with no cached plan")
        if (seat.group, tag) in _busy:
            raise ConflictError(f"a save of {name!r} from the same cached plan is still running; wait for it first")
        link = Link(groups[seat.group], tag)
        _busy.add((seat.group, tag))
    try:
        yield link
    except MemoryError:
        # The one failure after which a rank may not have taken every step.
        link.is_broken = True
        raise
    finally:
        link.close()
        with _lock:
            _busy.discard((seat.group, tag))
            if link.is_broken:
                # That closes its connections, which tells any rank that still waits for this one.
                groups.pop(seat.group, None)
