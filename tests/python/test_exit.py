"""Python exits cleanly whatever a daemon thread is doing inside a call."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, sys, threading, time, types
import numpy as np
import mstore
from mstore import _leaves
from mstore._native import native

store, inside = mstore.Store(sys.argv[1]), threading.Event()

def stay(*_):
    inside.set()
    while True:
        time.sleep(0.001)

def stay_on(helper):
    # A tensor on a device, whose copies are made through Python, and large enough for helper threads.
    class Bus:
        ring = None
        def place(self, *_):
            return self, None, (0, 32 << 20)
        def buffers(self, count, size):
            self.memory = [np.zeros(size, "u1") for _ in range(count)]
            return tuple(each.ctypes.data for each in self.memory)
        def exchange(self, *_):
            time.sleep(0.002)
            if (threading.current_thread() is not daemon) == helper:
                stay()
    sys.modules["mstore._torch.download"] = types.SimpleNamespace(Buses=Bus)
    _leaves.lower = lambda _: ("device", _leaves.dtype_code(np.dtype("u1")), (32 << 20,), 0, 0, False, False)
    store.save("m", [...])
    stay()

def repeat(call):
    while True:
        call()
        inside.set()

class Linger:
    # Python is exiting when this runs, and the daemon gets time to notice.
    def __del__(self, sleep=time.sleep, write=os.write, anything=Exception):
        sleep(0.1)
        try:
            self.finally_()
        except anything:
            write(1, b"refused")

sys.linger = Linger()
sys.linger.finally_ = int

def work():
{work}

daemon = threading.Thread(target=work, daemon=True)
daemon.start()
assert inside.wait(120)
"""
PLACES = {
    "progress": "with mstore.progress(stay): store.save('m', [np.ones(9)])",
    "reader": "stay_on(helper=False)",
    "reader on a helper": "stay_on(helper=True)",
    "supplier": "native.open_cached(store.path, 1 << 30, '0' * 32, stay)",
    "factory": """
        mstore.ops.register('stays', stay)
        mstore.Graph([mstore.GraphNode('Custom', 'c', {'op_type': 'stays'})], [(0, 0)]).instantiate()
    """,
    "deleter": """
        mstore.ops.register('stays', type('Factory', (), {'__call__': stay, '__del__': stay})())
        mstore.ops.unregister('stays')
    """,
    "encoder": "store.save('m', [np.ones(9), type('Slow', (dict,), {'__iter__': stay})()])",
    "decoder": "_leaves.integer_from = stay; store.load(store.save('m', [1 << 70]))",
    "error": "mstore._errors.from_native = stay; store.load('absent')",
    "verify": "store.save('m', [np.arange(4 << 20)]); repeat(store.verify)",
    "torch": "import torch; tree = [torch.ones(2)] * 20000; repeat(lambda: mstore.zeros_like(tree))",
}


def run(store, work):
    body = "\n".join("    " + line.strip() for line in work.splitlines())
    command = [sys.executable, "-c", SCRIPT.format(work=body), store]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.parametrize("place", PLACES)
def test_exit_with_a_daemon_thread_in(store, place):
    done = run(store.path, "import mstore.ops\n" + PLACES[place])
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
    if store.names():
        assert store.verify().ok


def test_a_call_at_exit_does_not_wait_for_the_lock_of_a_stopped_thread(store):
    work = """
        import functools
        store.save('m', [0])
        sys.linger.finally_ = functools.partial(native._mstore.StoreHandle_gc, store._handle, {'wait': 1e6})
        with mstore.progress(stay): store.save('m', [np.ones(9)])
    """
    done = run(store.path, work)
    assert (done.returncode, done.stdout) == (0, "refused")


def test_nothing_static_is_destroyed_under_a_thread_that_is_still_working(build_dir):
    """Write `static const auto& table = *new Table{...}`, or use constexpr. Only <iostream>'s own object is exempt."""
    libraries = [build_dir / "src/libmstore_core.a", build_dir / "bindings/libfacade.a"]
    listing = subprocess.check_output(["readelf", "--relocs", "--wide", *libraries], text=True)
    objects = [part.partition("\n") for part in listing.split("\nFile: ")[1:]]
    assert objects
    assert not [name for name, _, calls in objects if calls.count("__cxa_atexit") > calls.count("ios_base4InitC")]
