"""Stands in for torch.cuda, over tensors in main memory, and is as slow and disorderly as it may be, or more.

Work on a stream is only queued. It is done when something waits for it, and waiting for an event does only what was
queued since the event before. The rest is done at random moments. Fresh memory is still being written by the work
queued on the caller's stream, as memory from torch's cache can be.
"""

import random
import threading
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

REAL_EMPTY, REAL_EMPTY_LIKE = torch.empty, torch.empty_like
REAL_TO, REAL_DEVICE = torch.Tensor.to, torch._C.TensorBase.device
GARBAGE = 0xEE


class Copy(NamedTuple):
    """One that crosses the bus."""

    to_device: bool
    size: int
    is_pinned: bool
    is_async: bool
    host_address: int


def home_of(tensor):
    """Its fake device, or None."""
    if tensor.layout != torch.strided or not torch._C._has_storage(tensor):
        return None
    return getattr(tensor.untyped_storage(), "fake_device", None)


def settled(tensor, device):
    tensor.untyped_storage().fake_device = device
    return tensor


def spoil(tensor):
    with _disable_current_modes():
        REAL_EMPTY(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).fill_(GARBAGE)


def as_cuda(device):
    """With its index, or None for any other device."""
    if isinstance(device, int) and not isinstance(device, bool):
        return torch.device("cuda", device)
    if isinstance(device, str | torch.device) and torch.device(device).type == "cuda":
        return torch.device("cuda", torch.device(device).index or 0)
    return None


class Batch:
    def __init__(self, after):
        self.work, self.after = [], list(after)

    def finish(self):
        while self.after:
            self.after.pop(0).finish()
        with _disable_current_modes(), torch.inference_mode():
            while self.work:
                self.work.pop(0)()


class Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.stream = self.batch = None

    def synchronize(self):
        with self.stream.gpu.lock:
            self.batch.finish()
            others = [batch for batch in self.stream.batches[:-1] if batch.work]
            if others and self.stream.gpu.random.random() < 0.3:
                others[-1].finish()


class Stream:
    def __init__(self, gpu, device):
        self.gpu, self.device = gpu, as_cuda(device)
        self.awaited, self.batches = [], [Batch([])]
        gpu.streams.append(self)

    def queue(self, work):
        with self.gpu.lock:
            self.batches[-1].work.append(work)

    def record_event(self, event=None):
        event = event or Event()
        with self.gpu.lock:
            event.stream, event.batch = self, self.batches[-1]
            self.batches = [*(batch for batch in self.batches if batch.work), Batch(self.awaited)]
        return event

    def wait_stream(self, other):
        with self.gpu.lock:
            other.record_event()
            self.awaited = [batch for batch in self.awaited + other.batches if batch.work]
            self.record_event()

    def synchronize(self):
        with self.gpu.lock:
            for batch in self.gpu.random.sample(self.batches, len(self.batches)):
                batch.finish()


class Queueing(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    @classmethod
    def _should_skip_dynamo(cls):
        """Importing it takes seconds."""
        return False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        homes = [home_of(tensor) for tensor in given]
        if not any(homes):
            return function(*args, **kwargs)
        assert set(homes) <= {None, self.stream.device}, "this stream is another device's"
        if function is torch.ops.aten.copy_.default and None in homes:
            self.stream.gpu.count(*args)
        else:
            assert None not in homes, f"{function} takes tensors on one device"
        if function._schema.is_mutable:
            self.stream.queue(lambda: function(*args, **kwargs))
            return args[0] if function._schema.returns else None
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor) and home_of(result) is None:
            spoil(result)
            self.stream.queue(lambda: result.copy_(function(*args, **kwargs)))
            settled(result, self.stream.device)
        return result


class FakeGpu:
    """Two devices. `patch` is a `pytest.MonkeyPatch`."""

    is_fake = True

    def __init__(self, patch):
        self.lock, self.random, self.local = threading.RLock(), random.Random(0), threading.local()
        self.streams, self.copies, self.threads = [], [], set()
        #: Sizes by address: of torch's pinned allocations, and of what is registered now.
        self.pinned, self.registered = {}, {}
        self.registrations, self.register_status = 0, 0
        #: Bytes that `Tensor.to` has moved.
        self.plainly_moved = 0
        self.defaults = [Stream(self, index) for index in range(2)]
        # It caches the functions that it finds.
        _device_constructors()
        patch.setattr(torch, "empty", self.empty)
        patch.setattr(torch, "empty_like", self.empty_like)
        for name, value in {
            "to": lambda tensor, *args, **kwargs: self.to(tensor, *args, **kwargs),
            "device": property(lambda tensor: home_of(tensor) or REAL_DEVICE.__get__(tensor)),
            "is_cpu": property(lambda tensor: tensor.device.type == "cpu"),
            "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
        }.items():
            patch.setattr(torch.Tensor, name, value)
        for name, value in {
            "Stream": type("Stream", (), {"__new__": lambda _, device: Stream(self, device)}),
            "Event": Event,
            "stream": self.stream,
            "device": lambda device: nullcontext(),
            "current_stream": self.current_stream,
            "synchronize": self.synchronize,
            "cudart": lambda: self,
        }.items():
            patch.setattr(torch.cuda, name, value)

    def current_stream(self, device):
        stream = getattr(self.local, "stream", None)
        return stream if stream and stream.device == as_cuda(device) else self.defaults[as_cuda(device).index]

    @contextmanager
    def as_current(self, stream):
        outer, self.local.stream = getattr(self.local, "stream", None), stream
        try:
            yield
        finally:
            self.local.stream = outer

    @contextmanager
    def stream(self, stream):
        self.threads.add(threading.get_native_id())
        with self.as_current(stream), Queueing(stream):
            yield

    def synchronize(self, device):
        for stream in self.streams:
            if stream.device == as_cuda(device):
                stream.synchronize()

    def empty(self, *size, device=None, pin_memory=False, **options):
        home = as_cuda(device)
        tensor = REAL_EMPTY(*size, **options | ({} if device is None else {"device": "cpu" if home else device}))
        if pin_memory:
            spoil(tensor)
            self.pinned[tensor.data_ptr()] = tensor.nbytes
        if home is None:
            return tensor
        spoil(settled(tensor, home))
        if tensor.numel() > 0:
            self.current_stream(home).queue(lambda: spoil(tensor))
        return tensor

    def empty_like(self, tensor, device=None, **options):
        home = as_cuda(device or tensor.device)
        made = REAL_EMPTY_LIKE(tensor, device="cpu" if home else device, **options)
        return settled(made, home) if home else made

    def to(self, tensor, *args, **kwargs):
        named = [value for value in (*args[:1], kwargs.get("device")) if isinstance(value, str | int | torch.device)]
        here = home_of(tensor)
        there = as_cuda(named[0]) if named else here
        if here is None and there is None:
            return REAL_TO(tensor, *args, **kwargs)
        if here is not None:
            self.current_stream(here).synchronize()
        dtype = next((value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)), tensor.dtype)
        self.plainly_moved += tensor.nbytes if here != there else 0
        return settled(REAL_TO(tensor, dtype, copy=here != there), there)

    def count(self, target, source, non_blocking=False):
        assert target.dtype == source.dtype and target.is_contiguous() and source.is_contiguous()
        start = (source if home_of(target) else target).data_ptr()
        ranges = (*self.pinned.items(), *self.registered.items())
        is_pinned = any(first <= start and start + target.nbytes <= first + size for first, size in ranges)
        self.copies.append(Copy(home_of(target) is not None, target.nbytes, is_pinned, non_blocking, start))

    def cudaHostRegister(self, address, size, flags):
        assert address % 4096 == 0 and not self.registered.keys() & {address}
        if self.register_status == 0:
            self.registered[address] = size
            self.registrations += 1
        return self.register_status

    def cudaHostUnregister(self, address):
        del self.registered[address]
        return 0

    def write_late(self, target, source):
        """On a stream that is nobody's current one."""
        Stream(self, target.device).queue(lambda: target.copy_(source))

    def is_idle(self):
        return not any(batch.work for stream in self.streams if stream not in self.defaults for batch in stream.batches)


class RealGpu:
    is_fake = False

    def as_current(self, stream):
        return torch.cuda.stream(stream)

    def write_late(self, target, source):
        source = source.to(target.device)
        torch.cuda.synchronize()
        self.source = source
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000_000)
            target.copy_(source)
