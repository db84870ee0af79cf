"""One back end, called through tests/cpp/support/backend_driver.cpp in the environment of the moment it is made."""

import subprocess
from pathlib import Path
from urllib.parse import quote, unquote


class Failure(Exception):
    def __init__(self, kind: str, message: str, status: str = "0", code: str = "") -> None:
        super().__init__(f"{kind}: {message}")
        self.status, self.code = int(status), code


class Backend:
    def __init__(self, driver: Path, location: object, scratch: Path) -> None:
        self.process = subprocess.Popen(
            [driver, str(location)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.file = scratch / f"object-{self.process.pid}"
        self.warnings: list[str] = []
        #: Or "hurried", or "interrupted" for calls that are stopped once they have waited a little.
        self.mood = "calm"

    def close(self) -> None:
        self.process.communicate()
        assert self.process.returncode == 0

    def call(self, *words: object) -> list[str]:
        print(self.mood, *(quote(str(word)) for word in words), file=self.process.stdin, flush=True)
        while True:
            kind, *answer = map(unquote, self.process.stdout.readline().removesuffix("\n").split(" "))
            if kind == "done":
                return answer
            if kind == "failed":
                raise Failure(*answer)
            assert kind == "warning", "the driver has died"
            self.warnings += answer

    def get(self, key: str, offset: int | str = "", length: int | str = "") -> bytes | str:
        """The bytes, or else the outcome."""
        outcome, _ = self.call("get", key, self.file, offset, length, "", "")
        return self.file.read_bytes() if outcome == "received" else outcome

    def fresh(self, key: str, unless: str = "", most: int = 1 << 20) -> tuple[bytes | str, str]:
        """The same, and the tag."""
        outcome, tag = self.call("get", key, self.file, "", "", most, unless)
        return self.file.read_bytes() if outcome == "received" else outcome, tag

    def put(self, key: str, content: bytes) -> int:
        """The bytes that it reported as sent."""
        self.file.write_bytes(content)
        return int(self.call("put", key, self.file)[0])

    def put_if(self, key: str, content: bytes, tag: str = "") -> str | None:
        self.file.write_bytes(content)
        return next(iter(self.call("put_if", key, self.file, tag)), None)

    def list(self, folder: str) -> dict[str, int]:
        words = self.call("list", folder)
        assert len(set(words[::2])) == len(words[::2])
        return dict(zip(words[::2], map(int, words[1::2]), strict=True))

    def remove(self, *keys: str) -> None:
        self.call("remove", *keys)
