"""Pushes and pulls beside s5cmd, with MinIO at the end of a link of 30 ms and 1 Gbit/s, and with no link.

Both are timed as whole commands. MSTORE_BENCH_ROWS picks groups of rows; without it, all but the last run.

push      the first push of L and of S, and its peak memory
pull      a pull of L into a new store, and its peak memory
idle      the requests of a push and a pull with nothing to do, each in a new process, and of one poll
cache     the bytes downloaded when 8 processes load L through one empty cache
changed   a pull after 3 of L's 300 tensors changed
versions  a small push and pull with 10,000 versions in the remote, beside 10
direct    the time, rate and CPU time of L's first push and cold pull, with no relay
coding    pulls of 1 GiB of bfloat16: cold, of a full fine-tune, and of one step; over the link, and with no relay
memory    the peak memory of a push and a pull of ten times L
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from bucket import Bucket, Command, Cost, bucket_in, s5cmd
from measuring import GIB, RUNS, SCALE, interleave, prime, row

import mstore

Rows = Iterator[dict[str, Any]]
Tensors = Iterator[tuple[str, Any]]
MIB = 1 << 20
MOST_MEMORY_MIB = 512
#: A transfer that the link bounds takes long, and varies little.
LONG_RUNS = min(RUNS, 2)
SHORT_RUNS = min(RUNS, 3)
UNIQUE = count()
WORKER = "import sys, mstore; mstore.Cache(sys.argv[1], sys.argv[2]).load('m', framework='numpy')"


def noise(tensors: int, each_bytes: int) -> Tensors:
    """Every bit is random, so that nothing compresses."""
    random = np.random.default_rng(next(UNIQUE))
    for i in range(tensors):
        yield f"model.layers.{i}.weight", random.bit_generator.random_raw(max(each_bytes // 8, 1)).view(np.float16)


def large_noise(times: int = 1) -> Tensors:
    return noise(300 * times, int(GIB * SCALE) // 300)


def drifted(spread: float) -> Tensors:
    """Weights from N(0, 0.02), plus N(0, spread), rounded to bfloat16."""
    size = int(GIB * SCALE) // 300 // 2
    # Drawing them all would take longer than the transfers. Chunks are coded apart, so windows on one pool serve.
    masters, steps = np.random.default_rng(0).standard_normal((2, 2 * size + 300), np.float32)
    pool = (masters * np.float32(0.02) + steps * np.float32(spread)).astype(ml_dtypes.bfloat16)
    for i in range(300):
        yield f"model.layers.{i}.weight", pool[i * (size // 300 + 1) :][:size]


def save(store: mstore.Store, name: str, tensors: Tensors) -> None:
    with store.writer(name) as writer:
        for key, tensor in tensors:
            writer.add(key, tensor)


def command(store: mstore.Store, *words: str) -> Command:
    return ["mstore", "--store", store.path, *words]


def of(costs: list[Cost], field: str) -> list[float]:
    return [getattr(cost, field) for cost in costs]


def time_row(name: str, ours: list[Cost], peer: list[Cost], goal: float | None) -> dict[str, Any]:
    return row(name, of(ours, "ms"), "s5cmd", of(peer, "ms"), goal)


def cpu_row(name: str, ours: list[Cost], peer: list[Cost]) -> dict[str, Any]:
    return row(f"{name}, CPU", of(ours, "cpu_ms"), "s5cmd", of(peer, "cpu_ms"), None)


def memory_row(name: str, ours: list[Cost]) -> dict[str, Any]:
    return row(f"{name}, peak memory", of(ours, "peak_mib"), "limit", [MOST_MEMORY_MIB], 1, unit="MiB")


def requests_row(name: str, requests: list[float], most: int) -> dict[str, Any]:
    return row(name, requests, "limit", [most], 1, unit="requests")


class Workload:
    """A model 'm' in a store and as a safetensors file, and both in the bucket once they are needed there."""

    def __init__(self, bucket: Bucket, folder: Path, tensors: Tensors) -> None:
        self.bucket, self.folder, self.store = bucket, folder, mstore.Store(folder / "store")
        save(self.store, "m", tensors)
        self.size = self.store.open("m").sizes().logical_bytes

    def new_url(self) -> str:
        return f"{self.bucket.url}/{next(UNIQUE)}-model"

    def new_store(self) -> mstore.Store:
        shutil.rmtree(self.folder / "host", ignore_errors=True)
        return mstore.Store(self.folder / "host")

    def measure(self, words: Command, slow: bool) -> Cost:
        os.sync()
        prime(min(self.size, 2 * GIB))
        return self.bucket.run(words, slow=slow)

    @cached_property
    def file(self) -> str:
        return self.store.export_model("m:v1", self.folder / "model.safetensors")[0]

    @cached_property
    def remote(self) -> str:
        self.bucket.run(command(self.store, "push", url := self.new_url(), "m:v1"), slow=False)
        return url

    @cached_property
    def uploaded_file(self) -> str:
        self.bucket.run(s5cmd("cp", self.file, url := self.new_url()), slow=False)
        return url

    def first_push(self, slow: bool = True) -> Cost:
        cost = self.measure(command(self.store, "push", url := self.new_url(), "m:v1"), slow)
        self.bucket.remove(url)
        return cost

    def upload(self, slow: bool = True) -> Cost:
        cost = self.measure(s5cmd("cp", self.file, url := self.new_url()), slow)
        self.bucket.remove(url)
        return cost

    def pull(self, ref: str = "m:v1", held: str | None = None, slow: bool = True) -> Cost:
        """Into a new store, which has first pulled `held`."""
        host = self.new_store()
        if held is not None:
            self.bucket.run(command(host, "pull", self.remote, held), slow=False)
        cost = self.measure(command(host, "pull", self.remote, ref), slow)
        assert host.resolve(ref).id == self.store.resolve(ref).id and host.verify(ref).ok
        return cost

    def download(self, slow: bool = True) -> Cost:
        cost = self.measure(s5cmd("cp", self.uploaded_file, path := self.folder / "downloaded"), slow)
        assert path.stat().st_size == os.path.getsize(self.file)
        path.unlink()
        return cost


class Suite:
    def __init__(self, bucket: Bucket, scratch: Path) -> None:
        self.bucket, self.scratch = bucket, scratch

    def workload(self, name: str, tensors: Tensors) -> Workload:
        return Workload(self.bucket, self.scratch / name, tensors)

    @cached_property
    def large(self) -> Workload:
        return self.workload("large", large_noise())

    @cached_property
    def downloads(self) -> list[Cost]:
        """Of L's file. Several groups stand against these: to s5cmd, one file is like any other of its size."""
        return [self.large.download() for _ in range(LONG_RUNS)]

    def push(self) -> Rows:
        small = self.workload("small", noise(int(50_000 * SCALE), 4096))
        for label, work, runs in (("L", self.large, LONG_RUNS), ("S", small, SHORT_RUNS)):
            costs = interleave({"ours": work.first_push, "peer": work.upload}, runs)
            yield time_row(f"{label}, first push", costs["ours"], costs["peer"], 1)
            yield memory_row(f"{label}, first push", costs["ours"])

    def pull(self) -> Rows:
        costs = [self.large.pull() for _ in range(LONG_RUNS)]
        yield time_row("L, cold pull", costs, self.downloads, 0.95)
        yield memory_row("L, cold pull", costs)

    def changed(self) -> Rows:
        work = self.large
        names = list(work.store.open("m"))[50::100]
        changes = noise(len(names), work.size // 300)
        version = work.store.derive("m", tensors={name: new for name, (_, new) in zip(names, changes, strict=True)})
        self.bucket.run(command(work.store, "push", work.remote, version.ref), slow=False)
        costs = [work.pull(version.ref, held="m:v1") for _ in range(SHORT_RUNS)]
        yield time_row("L, pull after 1% of the tensors changed", costs, self.downloads, 15)

    def idle(self) -> Rows:
        work = self.workload("idle", noise(300, 4096))
        self.bucket.run(command(host := work.new_store(), "pull", work.remote, "m"))
        for verb, store in (("push", work.store), ("pull", host)):
            cost = self.bucket.run(command(store, verb, work.remote, "m"))
            yield requests_row(f"{verb} with nothing to do", [cost.counts.requests], 3)
        watch = host.follow(work.remote, "m")
        assert watch.poll() is not None
        self.bucket.relay.take_counts()
        assert watch.poll() is None
        yield requests_row("one poll", [self.bucket.relay.take_counts().requests], 1)

    def cache(self) -> Rows:
        work = self.large
        cost = self.bucket.run(*8 * [[sys.executable, "-c", WORKER, work.remote, work.new_store().path]])
        name = "L, 8 workers on an empty cache, downloaded"
        yield row(name, [cost.counts.down / MIB], "one model", [work.size / MIB], 0.99, unit="MiB")

    def versions(self) -> Rows:
        def step(store: mstore.Store) -> None:
            store.save("m", dict(noise(1, 8192)) | {"fixed": np.arange(1024)})

        def scene(versions: int) -> Callable[[], dict[str, Cost]]:
            work = self.workload(f"versions-{next(UNIQUE)}", noise(1, 8192))
            url, follower, singly = work.new_url(), mstore.Store(work.folder / "follower"), max(versions // 50, 5)
            for _ in range(versions - singly - 1):
                step(work.store)
            self.bucket.run(command(work.store, "push", url, "m", "--all"), slow=False)
            for _ in range(singly):
                step(work.store)
                self.bucket.run(command(work.store, "push", url, "m"), slow=False)
            self.bucket.run(command(follower, "pull", url, "m"))

            def measure() -> dict[str, Cost]:
                step(work.store)
                return {
                    "small push": self.bucket.run(command(work.store, "push", url, "m")),
                    "small pull": self.bucket.run(command(follower, "pull", url, "m")),
                    "small pull by a new host": self.bucket.run(command(work.new_store(), "pull", url, "m")),
                }

            # The first push through the relay makes requests that later ones do not.
            measure()
            return measure

        many = max(int(10_000 * SCALE), 10)
        samples = interleave({"many": scene(many), "few": scene(10)})
        for name in samples["few"][0]:
            long, short = ([sample[name] for sample in samples[side]] for side in ("many", "few"))
            label = f"{name} with {many:,} versions"
            yield row(label, of(long, "ms"), "with 10", of(short, "ms"), 0.5)
            requests = [[cost.counts.requests for cost in costs] for costs in (long, short)]
            yield row(label, requests[0], "with 10", requests[1], None, unit="requests")

    def direct(self) -> Rows:
        work = self.large
        for name, ours, peer in (("first push", work.first_push, work.upload), ("cold pull", work.pull, work.download)):
            costs = interleave({"ours": partial(ours, slow=False), "peer": partial(peer, slow=False)}, LONG_RUNS)
            # Less is better in every row, so the rate is told apart from them.
            rate = work.size / 1e3 / np.median(of(costs["ours"], "ms"))
            print(f"L, {name} with no link: {rate:,.0f} MB/s", file=sys.stderr)
            yield time_row(f"L, {name} with no link", costs["ours"], costs["peer"], None)
            yield cpu_row(f"L, {name} with no link", costs["ours"], costs["peer"])

    def coding(self) -> Rows:
        work = self.workload("coding", drifted(0))
        save(work.store, "tuned", drifted(1e-3))
        save(work.store, "m", drifted(2e-7))
        direct = [self.large.download(slow=False)]
        for label, ref, held, goal in (
            ("cold", "m:v1", None, 1.3),
            ("full fine-tune", "tuned:v1", "m:v1", 2),
            ("one step", "m:v2", "m:v1", 6),
        ):
            name = f"bfloat16, {label}"
            if held is None:
                pushed = work.first_push(slow=False)
            else:
                pushed = work.measure(command(work.store, "push", work.remote, ref), slow=False)
            costs, unlinked = [work.pull(ref, held) for _ in range(LONG_RUNS)], [work.pull(ref, held, slow=False)]
            yield time_row(f"{name}, pull", costs, self.downloads, goal)
            moved = [cost.counts.down / MIB for cost in costs]
            yield row(f"{name}, downloaded", moved, "raw", [work.size / MIB], None, unit="MiB")
            yield memory_row(f"{name}, pull", costs + unlinked)
            yield memory_row(f"{name}, push", [pushed])
            yield time_row(f"{name}, pull with no link", unlinked, direct, None)
            yield cpu_row(f"{name}, pull with no link", unlinked, direct)
            yield row(f"{name}, push with no link, CPU", [pushed.cpu_ms], "its pull", of(unlinked, "cpu_ms"), None)

    def memory(self) -> Rows:
        work = self.workload("tenfold", large_noise(10))
        url = work.new_url()
        yield memory_row("10 x L, first push", [work.measure(command(work.store, "push", url, "m"), slow=True)])
        shutil.rmtree(work.folder)
        yield memory_row("10 x L, cold pull", [work.measure(command(work.store, "pull", url, "m"), slow=True)])
        assert work.store.verify().ok


#: The last takes as long as the others together, and runs only when it is named.
GROUPS = ["push", "pull", "idle", "cache", "changed", "versions", "direct", "coding", "memory"]


def main(scratch: Path) -> None:
    wanted = os.environ.get("MSTORE_BENCH_ROWS", "").replace(",", " ").split() or GROUPS[:-1]
    if unknown := set(wanted) - set(GROUPS):
        sys.exit(f"the remote suite has no rows {unknown.pop()!r}; it has {', '.join(GROUPS)}")
    with bucket_in(scratch) as bucket:
        suite = Suite(bucket, scratch)
        rows = [found for group in GROUPS if group in wanted for found in getattr(suite, group)()]
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
