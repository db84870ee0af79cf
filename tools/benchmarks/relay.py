"""A slow link to an HTTP server on this host, which counts what crosses it.

It runs in a process of its own, so that the measuring one cannot hold it up. Each connection costs a round trip, and
each turn of the talk half of one. Bytes are paced for each connection and for their sum, in each direction.
"""

import contextlib
import json
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

ROUND_TRIP = 0.030
LINK_RATE = 125e6
#: About what one connection to S3 carries.
CONNECTION_RATE = 90e6
BLOCK = 256 << 10
#: A pacer makes up for this many seconds of oversleeping.
SLACK = 0.004
REQUEST_LINE = re.compile(rb"[A-Z]+ \S+ HTTP/1\.[01]\r\n")


@dataclass
class Counts:
    up: int = 0
    down: int = 0
    requests: int = 0


class Pacer:
    def __init__(self, rate: float) -> None:
        self.rate, self.due, self.lock = rate, 0.0, threading.Lock()

    def book(self, size: int) -> float:
        """When these bytes will have crossed."""
        with self.lock:
            self.due = max(self.due, time.monotonic() - SLACK) + size / self.rate
            return self.due


class Link:
    def __init__(self, server_port: int) -> None:
        self.server_port = server_port
        self.pacers = {"up": Pacer(LINK_RATE), "down": Pacer(LINK_RATE)}
        self.counts, self.lock = Counts(), threading.Lock()

    def take_counts(self) -> Counts:
        with self.lock:
            counts, self.counts = self.counts, Counts()
        return counts

    def accept(self, listener: socket.socket) -> None:
        while True:
            threading.Thread(target=self.carry, args=(listener.accept()[0],), daemon=True).start()

    def carry(self, client: socket.socket) -> None:
        with client, socket.create_connection(("127.0.0.1", self.server_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            time.sleep(ROUND_TRIP)
            speaking = ["down"]
            answers = threading.Thread(target=self.pump, args=(server, client, "down", speaking), daemon=True)
            answers.start()
            self.pump(client, server, "up", speaking)
            answers.join()

    def pump(self, source: socket.socket, sink: socket.socket, way: str, speaking: list[str]) -> None:
        """`speaking` holds the way that the connection's last bytes went."""
        own, block = Pacer(CONNECTION_RATE), memoryview(bytearray(BLOCK))
        with contextlib.suppress(OSError):
            while size := source.recv_into(block):
                turned, speaking[0] = speaking[0] != way, way
                with self.lock:
                    setattr(self.counts, way, getattr(self.counts, way) + size)
                    # A body that waited for "100 Continue" is a turn, but no request.
                    self.counts.requests += bool(turned and way == "up" and REQUEST_LINE.match(block[:size]))
                if turned:
                    time.sleep(ROUND_TRIP / 2)
                wait = max(own.book(size), self.pacers[way].book(size)) - time.monotonic()
                if wait > 0:
                    time.sleep(wait)
                sink.sendall(block[:size])
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)


class Relay:
    """The measuring process's handle."""

    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin and process.stdout
        self._questions, self._answers = process.stdin, process.stdout
        self.url = f"http://127.0.0.1:{int(self._answers.readline())}"

    def take_counts(self) -> Counts:
        """What has crossed since the last call."""
        print(file=self._questions, flush=True)
        return Counts(**json.loads(self._answers.readline()))


@contextlib.contextmanager
def relay_to(server_port: int) -> Iterator[Relay]:
    command = [sys.executable, __file__, str(server_port)]
    # It ends when its input does.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Relay(process)


def main(server_port: int) -> None:
    link, listener = Link(server_port), socket.create_server(("127.0.0.1", 0), backlog=256)
    threading.Thread(target=link.accept, args=(listener,), daemon=True).start()
    print(listener.getsockname()[1], flush=True)
    for _ in sys.stdin:
        print(json.dumps(asdict(link.take_counts())), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
