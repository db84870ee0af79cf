"""A bucket on this host, at the end of a slow link or directly, and what a program costs that uses it."""

import contextlib
import os
import select
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from relay import Counts, Relay, relay_to

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/python"))
import servers

Command = Sequence[str | Path]


class TidyMinIO(servers.MinIO):
    def command(self) -> tuple[list[object], dict[str, str]]:
        """It would otherwise empty its trash minutes later, during another sample."""
        words, variables = super().command()
        return words, variables | {"MINIO_API_DELETE_CLEANUP_INTERVAL": "1s"}


def s5cmd(*words: str | Path) -> Command:
    return [servers.program("s5cmd"), *words]


@dataclass
class Cost:
    ms: float
    cpu_ms: float
    #: Of its own memory: the pages of a store's mapped files belong to the page cache.
    peak_mib: float
    counts: Counts


def own_memory(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) / 1024


class Bucket:
    def __init__(self, url: str, direct: str, relay: Relay) -> None:
        self.url, self.direct, self.relay = url, direct, relay

    def run(self, *commands: Command, slow: bool = True) -> Cost:
        """Starts the commands together, and measures them from their start to the last one's end."""
        endpoint = self.relay.url if slow else self.direct
        environment = os.environ | {"AWS_ENDPOINT_URL": endpoint, "S3_ENDPOINT_URL": endpoint}
        self.relay.take_counts()
        start, cpu, peak = time.perf_counter(), 0.0, 0.0
        for process in [subprocess.Popen(c, env=environment, stdout=subprocess.DEVNULL) for c in commands]:
            with open(os.pidfd_open(process.pid)) as ending:
                while not select.select([ending], [], [], 0.01)[0]:
                    peak = max(peak, own_memory(process.pid))
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            if process.returncode != 0:
                raise subprocess.CalledProcessError(process.returncode, process.args)
            cpu += usage.ru_utime + usage.ru_stime
        return Cost((time.perf_counter() - start) * 1000, cpu * 1000, peak, self.relay.take_counts())

    def remove(self, url: str) -> None:
        self.run(s5cmd("rm", f"{url}*"), slow=False)


@contextlib.contextmanager
def bucket_in(folder: Path) -> Iterator[Bucket]:
    """From here on, this process too reaches the bucket through the link, and no other service."""
    with TidyMinIO(folder) as server, relay_to(server.port) as relay:
        for name in [name for name in os.environ if name.startswith(("AWS_", "S3_"))]:
            del os.environ[name]
        os.environ.update(server.environment() | {"AWS_ENDPOINT_URL": relay.url})
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        yield Bucket(f"s3://{server.bucket}", server.url, relay)
