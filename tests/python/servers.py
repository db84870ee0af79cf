"""Servers for tests and benchmarks, all on 127.0.0.1. Each runs within a `with`; conftest.py has the fixtures."""

import contextlib
import dataclasses
import email.utils
import http.client
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree

PROGRAMS = Path(__file__).resolve().parents[2] / "build/servers/bin"


def isolation(endpoint: str) -> dict[str, str]:
    """Variables that send a client to this endpoint, and to no file or service for a key."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost," + os.environ.get("no_proxy", os.environ.get("NO_PROXY", "")),
    }


@contextlib.contextmanager
def closed_port() -> Iterator[str]:
    """A URL that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [int(stack.enter_context(closed_port()).rpartition(":")[2]) for _ in range(count)]


def program(name: str) -> Path:
    if not (PROGRAMS / name).exists():
        complaint = f"{PROGRAMS / name} is missing; tools/check installs it, with micromamba"
        if "pytest" in sys.modules and os.environ.get("CI") != "true":
            sys.modules["pytest"].skip(complaint)
        raise FileNotFoundError(complaint)
    return PROGRAMS / name


class S3Server:
    """A real server with one empty bucket. Its own requests are signed by botocore."""

    bucket, key, secret, region = "models", "testkey", "testsecret", "us-east-1"

    def __init__(self, parent: Path | None = None) -> None:
        """Its data goes in a temporary folder, in `parent` if there is one."""
        self.parent = parent

    def command(self) -> tuple[list[object], dict[str, str]]:
        raise NotImplementedError

    def prepare(self) -> bool:
        """Called until it says that objects can be stored."""
        self.request("PUT", f"/{self.bucket}")
        return self.request("PUT", f"/{self.bucket}/ready")[0] == 200

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="mstore-s3-", dir=self.parent))
            stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
            (self.port,) = free_ports(1)
            self.url = f"http://127.0.0.1:{self.port}"
            words, variables = self.command()
            with open(self.folder / "log", "wb") as log:
                self.process = subprocess.Popen(
                    [shutil.which("setpriv"), "--pdeathsig=KILL", *map(str, words)],
                    env={"HOME": str(self.folder), **variables},
                    cwd=self.folder,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)
            deadline = time.monotonic() + 120
            while self.process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError, http.client.HTTPException, subprocess.CalledProcessError):
                    if self.prepare():
                        self._stack = stack.pop_all()
                        return self
                time.sleep(0.05)
            raise RuntimeError(f"{words[0]} did not start:\n{(self.folder / 'log').read_text()[-3000:]}")

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def environment(self) -> dict[str, str]:
        keys = {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret, "AWS_REGION": self.region}
        return isolation(self.url) | keys

    def fresh_location(self) -> str:
        return f"s3://{self.bucket}/{uuid.uuid4().hex}"

    def request(self, method: str, target: str, body: bytes = b"") -> tuple[int, bytes]:
        """`target` is an escaped path from the bucket on, with any query."""
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        signed = AWSRequest(method, self.url + target, data=body)
        S3SigV4Auth(Credentials(self.key, self.secret), "s3", self.region).add_auth(signed)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, target, body, dict(signed.headers))
            response = connection.getresponse()
            return response.status, response.read()

    def objects(self, location: str) -> dict[str, int]:
        """The size of each object under a location, by its key from there."""
        bucket, _, prefix = location.removeprefix("s3://").partition("/")
        found, token = {}, ""
        while True:
            status, body = self.request("GET", f"/{bucket}?{token}list-type=2&prefix={quote(prefix + '/', '')}")
            assert status == 200, body
            page = ElementTree.fromstring(body)
            for entry in page.findall("{*}Contents"):
                found[entry.findtext("{*}Key")[len(prefix) + 1 :]] = int(entry.findtext("{*}Size"))
            if page.findtext("{*}IsTruncated") != "true":
                return found
            token = f"continuation-token={quote(page.findtext('{*}NextContinuationToken'), '')}&"


class MinIO(S3Server):
    def command(self):
        words = [program("minio"), "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
        quiet = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "MINIO_CALLHOME_ENABLE": "off"}
        keys = {"MINIO_ROOT_USER": self.key, "MINIO_ROOT_PASSWORD": self.secret}
        return [*words, "--certs-dir", self.folder / "certs", self.folder / "data"], quiet | keys

    def public_location(self, statements: list[dict] | None = None) -> str:
        """In a new bucket, in which anyone may get objects, or do what the statements allow in BUCKET."""
        bucket = f"public-{uuid.uuid4().hex}"
        statements = statements or [{"Effect": "Allow", "Action": "s3:GetObject", "Resource": "arn:aws:s3:::BUCKET/*"}]
        policy = {"Version": "2012-10-17", "Statement": [{"Principal": "*", **each} for each in statements]}
        assert self.request("PUT", f"/{bucket}")[0] == 200
        status, body = self.request("PUT", f"/{bucket}?policy", json.dumps(policy).replace("BUCKET", bucket).encode())
        assert status == 204, body
        return f"s3://{bucket}/models"


class SeaweedFS(S3Server):
    def command(self):
        services = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip([*services, "s3.port.grpc"], free_ports(7), strict=True))
        settings = ports | {
            "dir": self.folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 100,
            "s3.port": self.port,
            "s3.port.iceberg": 0,
            "s3.localSocket": self.folder / "s3.sock",
            "filer.localSocket": self.folder / "filer.sock",
        }
        words = [program("weed"), "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]
        return words, {"AWS_ACCESS_KEY_ID": self.key, "AWS_SECRET_ACCESS_KEY": self.secret}


class Garage(S3Server):
    """Ignores conditional writes."""

    key, secret = "GK" + "0123456789ab" * 2, "5e" * 32

    def command(self):
        rpc = f"127.0.0.1:{free_ports(1)[0]}"
        (self.folder / "garage.toml").write_text(
            f'metadata_dir = "{self.folder}/meta"\ndata_dir = "{self.folder}/data"\ndb_engine = "sqlite"\n'
            f'replication_factor = 1\nrpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\nrpc_secret = "{"7c" * 32}"\n'
            f'[s3_api]\ns3_region = "{self.region}"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
        )
        self._garage = [program("garage"), "-c", self.folder / "garage.toml"]
        self._configured = False
        return [*self._garage, "server"], {}

    def prepare(self):
        def run(words):
            return subprocess.run([*self._garage, *words.split()], capture_output=True, text=True, check=True).stdout

        if not self._configured:
            run(f"layout assign -z here -c 10G {run('node id -q').partition('@')[0]}")
            run("layout apply --version 1")
            run(f"key import --yes {self.key} {self.secret}")
            run(f"key allow --create-bucket {self.key}")
            self._configured = True
        return super().prepare()


@dataclasses.dataclass
class Request:
    method: str
    #: As it was sent.
    target: str
    #: By their names in lower case.
    headers: dict[str, str]
    body: bytes
    #: Its place among the server's `requests`.
    number: int = 0

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


@dataclasses.dataclass
class Reply:
    #: 0 hangs up without an answer.
    status: int = 200
    body: bytes = b""
    #: A value of None leaves out one that would be added.
    headers: dict[str, str | None] = dataclasses.field(default_factory=dict)
    #: Hangs up after this many bytes of the body.
    cut_at: int | None = None
    #: In place of hanging up, waits until the client does.
    stall: bool = False


class Server:
    """Answers each request, on a thread for each connection, with what `answer` gives for it."""

    def __init__(self, answer: Callable[[Request], Reply], tls: ssl.SSLContext | None = None) -> None:
        self.answer, self.tls = answer, tls
        self.requests: list[Request] = []
        self.connections = 0
        self._lock = threading.Lock()
        self._open: set[socket.socket] = set()
        self._errors: list[Exception] = []

    def __enter__(self):
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self.port = self._listener.getsockname()[1]
        self.url = f"http{'s' if self.tls else ''}://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self.hang_up()
        if self._errors:
            raise self._errors[0]

    def hang_up(self) -> None:
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.connections += 1
                threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        try:
            if self.tls:
                connection = self.tls.wrap_socket(connection, server_side=True)
            self._open.add(connection)
            with connection.makefile("rb") as stream:
                while (request := self._read(stream)) and self.respond(connection, request):
                    pass
        except (OSError, http.client.HTTPException):
            pass
        except Exception as error:
            self._errors.append(error)
        finally:
            with contextlib.suppress(OSError):
                # A forked child may hold it too.
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
            self._open.discard(connection)
            connection.close()

    def _read(self, stream) -> Request | None:
        words = stream.readline().decode("latin-1").split()
        if len(words) != 3:
            return None
        headers = {name.lower(): value for name, value in http.client.parse_headers(stream).items()}
        length = int(headers.get("content-length", 0))
        request = Request(words[0], words[1], headers, stream.read(length))
        if len(request.body) < length:
            return None
        with self._lock:
            request.number = len(self.requests)
            self.requests.append(request)
        return request

    def respond(self, connection: socket.socket, request: Request) -> bool:
        """Whether the connection may be used again."""
        reply = self.answer(request)
        headers = {"content-length": str(len(reply.body)), "date": email.utils.formatdate(usegmt=True)}
        headers |= {name.lower(): value for name, value in reply.headers.items()}
        if reply.status:
            lines = [f"{name}: {value}\r\n" for name, value in headers.items() if value is not None]
            connection.sendall(f"HTTP/1.1 {reply.status} Status\r\n{''.join(lines)}\r\n".encode("latin-1"))
            if request.method != "HEAD":
                connection.sendall(memoryview(reply.body)[: reply.cut_at])
        while reply.stall and connection.recv(4096):
            pass
        return bool(reply.status) and reply.cut_at is None and headers["content-length"] is not None


def ranged(request: Request, content: bytes, headers: dict[str, str] | None = None) -> Reply:
    """What a server that knows ranges answers."""
    asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))
    if not asked:
        return Reply(200, content, dict(headers or {}))
    first, last = int(asked[1]), min(int(asked[2] or len(content)), len(content) - 1)
    if first >= len(content):
        return Reply(416)
    return Reply(
        206, content[first : last + 1], {"content-range": f"bytes {first}-{last}/{len(content)}", **(headers or {})}
    )


class ServedFolder(Server):
    def __init__(self, path: Path, ranges: bool = True) -> None:
        super().__init__(self.read)
        self.path, self.ranges = path, ranges

    def read(self, request: Request) -> Reply:
        try:
            content = (self.path / request.path.lstrip("/")).read_bytes()
        except OSError:
            return Reply(404)
        return ranged(request, content) if self.ranges else Reply(200, content)


def s3_error(status: int, code: str, message: str = "As the test asked.", more: str = "") -> Reply:
    return Reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message>{more}</Error>".encode())


class FaultProxy(Server):
    """Passes requests on unchanged, but for those to which `fault` gives one of `FAULTS`, or a `Reply`.

    proxy.fault = lambda request: "error" if request.number == 3 else None
    """

    #: The first two never reach the server. After the others, a write has taken effect.
    FAULTS = ("error", "stall", "cut", "wrong", "lost")

    def __init__(self, upstream: str) -> None:
        super().__init__(self._answer)
        self.upstream = urlsplit(upstream).netloc
        self.fault: Callable[[Request], str | Reply | None] = lambda request: None

    def forward(self, request: Request) -> Reply:
        with contextlib.closing(http.client.HTTPConnection(self.upstream, timeout=120)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for name in ("transfer-encoding", "connection"):
                headers.pop(name, None)
            return Reply(response.status, response.read(), headers)

    def _answer(self, request: Request) -> Reply:
        fault = self.fault(request)
        if isinstance(fault, Reply):
            return fault
        assert fault is None or fault in self.FAULTS, fault
        if fault == "error":
            return s3_error(500, "InternalError")
        if fault == "stall":
            return Reply(0, stall=True)
        reply = self.forward(request)
        middle = len(reply.body) // 2
        if fault == "lost" or (fault == "cut" and not reply.body):
            return Reply(0)
        if fault == "cut":
            reply.cut_at = middle
        if fault == "wrong" and reply.body:
            reply.body = reply.body[:middle] + bytes([reply.body[middle] ^ 1]) + reply.body[middle + 1 :]
        return reply
