"""A hub on loopback, with a second server for its large files. huggingface_hub can download from it."""

import hashlib
import json
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 3
TOKEN = "hf_madeUpForTests"


@dataclass
class Repository:
    files: dict[str, bytes]
    revisions: tuple[str, ...] = ("main",)
    #: "gated" or "private", for everyone without `TOKEN`.
    closed: str = ""
    #: Sizes to list in place of the true ones.
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def commit(self) -> str:
        return hashlib.sha1(repr(sorted(self.files)).encode()).hexdigest()

    def entry(self, path: str) -> dict[str, Any]:
        data = self.files[path]
        entry = {"type": "file", "path": path, "size": self.sizes.get(path, len(data))}
        if path.endswith((".json", ".md", ".txt")):
            return entry | {"oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
        large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
        return entry | {"oid": "0" * 40, "lfs": large}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    hub: "Hub"

    def log_message(self, *_: Any) -> None:
        pass

    def answer(self, status: int, body: bytes = b"", **headers: object) -> None:
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self) -> None:
        at_hub = self.server is self.hub.servers[0]
        self.hub.log.append((at_hub, self.path, self.headers.get("Authorization")))
        try:
            if not self.hub.intercept(self):
                self.serve_hub() if at_hub else self.serve_large()
        except ConnectionError:
            self.close_connection = True

    def do_HEAD(self) -> None:
        self.do_GET()

    def serve_hub(self) -> None:
        url = urlsplit(self.path)
        found = re.fullmatch(r"(?:/api/models)?/(.+?)/(revision|tree|resolve)/([^/]+)/?(.*)", url.path)
        if found is None:
            return self.answer(404)
        name, verb, revision, path = map(unquote, found.groups())
        if name in self.hub.moved:
            return self.answer(307, Location=self.path.replace(name, self.hub.moved[name], 1))
        repository = self.hub.repositories.get(name)
        stranger = self.headers.get("Authorization") != f"Bearer {TOKEN}"
        if repository is None or (repository.closed == "private" and stranger):
            return (
                self.answer(404, X_Error_Code="RepoNotFound") if "Authorization" in self.headers else self.answer(401)
            )
        if revision not in (*repository.revisions, repository.commit):
            return self.answer(404, X_Error_Code="RevisionNotFound")
        barred = repository.closed == "gated" and stranger
        if verb == "revision":
            siblings = [{"rfilename": file} for file in repository.files]
            return self.answer(200, json.dumps({"id": name, "sha": repository.commit, "siblings": siblings}).encode())
        if verb == "tree":
            return self.serve_page(repository, int(parse_qs(url.query).get("cursor", ["0"])[0]), barred)
        if barred:
            return self.answer(403 if "Authorization" in self.headers else 401, X_Error_Code="GatedRepo")
        entry = repository.entry(path)
        if "lfs" not in entry:
            return self.serve_bytes(path, repository.files[path], X_Repo_Commit=repository.commit, ETag=entry["oid"])
        signed = f"{self.hub.urls[1]}/{quote(name, '')}/{quote(path, '')}?signature={self.hub.signature}"
        linked = {"X_Linked_Etag": entry["lfs"]["oid"], "X_Linked_Size": entry["size"]}
        return self.answer(302, Location=signed, X_Repo_Commit=repository.commit, **linked)

    def serve_page(self, repository: Repository, start: int, barred: bool) -> None:
        entries = [repository.entry(path) for path in list(repository.files)[start : start + PAGE]]
        for entry in entries:
            if barred and "lfs" in entry:
                entry["lfs"]["oid"] = "*" * 64
        link = f'<{self.hub.urls[0]}{urlsplit(self.path).path}?recursive=true&cursor={start + PAGE}>; rel="next"'
        more = {"Link": link} if start + PAGE < len(repository.files) else {}
        self.answer(200, json.dumps([{"type": "directory", "path": "x", "oid": ""}, *entries]).encode(), **more)

    def serve_large(self) -> None:
        url = urlsplit(self.path)
        if url.query != f"signature={self.hub.signature}":
            return self.answer(403)
        name, path = map(unquote, url.path[1:].split("/"))
        return self.serve_bytes(path, self.hub.repositories[name].files[path])

    def serve_bytes(self, path: str, data: bytes, **headers: object) -> None:
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")) if self.hub.takes_ranges else None
        if asked:
            headers["Content_Range"] = f"bytes {asked[1]}-{asked[2]}/{len(data)}"
            data = data[int(asked[1]) : int(asked[2]) + 1]
        body = self.hub.alter(path, data)
        if self.command != "HEAD":
            self.hub.sent.append((path, len(body)))
        self.close_connection = len(body) < len(data)
        self.answer(206 if asked else 200, body, Content_Length=max(len(data), len(body)), **headers)


class Hub:
    def __init__(self) -> None:
        self.repositories: dict[str, Repository] = {}
        self.moved: dict[str, str] = {}
        #: Whether it went to the hub itself, the path, and the token.
        self.log: list[tuple[bool, str, str | None]] = []
        self.sent: list[tuple[str, int]] = []
        self.signature = "secretSignature"
        self.takes_ranges = True
        #: True if it has answered.
        self.intercept: Callable[[Handler], bool] = lambda _: False
        #: The bytes to send of a file. Fewer cut the connection.
        self.alter: Callable[[str, bytes], bytes] = lambda _, data: data
        handler = type("Bound", (Handler,), {"hub": self})
        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), handler) for _ in range(2)]
        self.urls = [f"http://127.0.0.1:{server.server_port}" for server in self.servers]
        for server in self.servers:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self) -> None:
        for server in self.servers:
            server.shutdown()
            server.server_close()
