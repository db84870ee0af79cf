"""The HTTP client and the back end for web servers, against servers that misbehave."""

import base64
import contextlib
import dataclasses
import email.utils
import functools
import http.server
import os
import random
import select
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import servers
from backends import Failure
from servers import Reply, ranged

CONTENT = random.Random(2).randbytes(1 << 20)


def content(request):
    return ranged(request, CONTENT)


@pytest.fixture(autouse=True)
def _no_proxy_or_authority(setenv):
    setenv(**{name: None for name in os.environ if name.lower().endswith(("_proxy", "_ca_bundle")) or "SSL_" in name})


@pytest.fixture
def impatient(setenv):
    setenv(MSTORE_TIMEOUT=0.15)


@pytest.mark.parametrize(
    "given, location",
    [
        ("s3://bucket", "s3://bucket"),
        ("S3://Old_Bucket/a b/c//", "s3://Old_Bucket/a b/c"),
        (Path("s3://bucket/a@b"), "s3://bucket/a@b"),
        ("HTTP://me:SECRET@LocalHost:80/a b/?sig=SECRET#part", "http://localhost/a%20b"),
        (Path("https://[::1]:8443/a%20b"), "https://[::1]:8443/a%20b"),
        ("file:///srv/a%20b/", "/srv/a b"),
        (Path("file:///srv/models"), "/srv/models"),
        ("file://localhost/srv", "/srv"),
        ("models/", f"{Path.cwd()}/models"),
    ],
    ids=range(9),
)
def test_a_location_has_one_spelling(open_backend, given, location):
    assert open_backend(given).call("location") == open_backend(location).call("location") == [location]


@pytest.mark.parametrize(
    "location, advice",
    [
        ("", "or a folder"),
        ("gs://bucket/a", "storage.googleapis.com"),
        ("az://container/a?sig=SECRET", "Azure"),
        ("hf://org/model", "mstore import"),
        ("ftp://me:SECRET@localhost/a", "s3://BUCKET/PREFIX"),
        ("s3://", "s3://BUCKET/PREFIX"),
        ("s3://localhost:9000/bucket", "AWS_ENDPOINT_URL"),
        ("s3://id:SECRET/SECRET@bucket/a", "not from the URL"),
        ("s3://bucket/a?secret=SECRET", "not from the URL"),
        ("s3://arn:aws:s3:eu-west-1:1:accesspoint/a", "alias"),
        ("s3://bucket/a/../b", "'..'"),
        ("s3://bucket//a", "empty part"),
        ("s3://bucket/a\nb", "control characters"),
        ("http://me:SECRET/SECRET@localhost/a", "%2F"),
        ("http://me:SECRET?SECRET@localhost/a", "%3F"),
        ("http://localhost:99999/a?SECRET", "port"),
        ("file://srv/models", "three slashes"),
    ],
)
def test_a_wrong_location_is_explained(open_backend, location, advice):
    with pytest.raises(Failure, match=f"ArgumentError.*{advice}") as caught:
        open_backend(location).call("location")
    assert "SECRET" not in str(caught.value)


def test_a_web_server_is_only_read(open_backend, serve):
    server = serve(content)
    backend = open_backend(server.url)
    for call, *arguments in [("put", "a", b""), ("put_if", "a", b""), ("remove", "a"), ("list", "packs")]:
        with pytest.raises(Failure, match=r"UnsupportedError.*bucket behind it"):
            getattr(backend, call)(*arguments)
    assert not server.requests


def test_pythons_own_server_gives_ranges(open_backend, tmp_path):
    (tmp_path / "a").write_bytes(CONTENT)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        backend = open_backend(f"http://127.0.0.1:{server.server_port}")
        assert [backend.get("a", at, 9) for at in (0, 500_000)] == [CONTENT[:9], CONTENT[500_000:500_009]]
        (warning,) = backend.warnings
        assert "ignores ranges" in warning
        server.shutdown()


def test_stops_reading_at_the_end_of_a_range_that_was_ignored(open_backend, serve):
    server = serve(Reply(200, CONTENT, cut_at=2000, stall=True))
    assert open_backend(server.url).get("a", 500, 1000) == CONTENT[500:1500]
    assert len(server.requests) == 1


def test_an_etag_of_size_and_time_hides_no_change(open_backend, serve):
    def answer(request):
        same = request.headers.get("if-none-match") == '"65f1c2aa-1"'
        return Reply(304) if same else Reply(200, bytes([request.number]), {"etag": '"65f1c2aa-1"'})

    server = serve(answer)
    backend = open_backend(server.url)
    assert backend.fresh("root", unless=backend.fresh("root")[1])[0] == b"\1"
    assert server.requests[0].headers["cache-control"] == "no-cache"


@pytest.mark.parametrize("asked", [(), (7, 1_000_000)])
def test_a_cut_body_resumes_however_often(open_backend, serve, asked):
    def cut(request):
        return dataclasses.replace(content(request), cut_at=100_000)

    server = serve(cut)
    start, length = asked or (0, len(CONTENT))
    assert open_backend(server.url).get("a", *asked) == CONTENT[start : start + length]
    starts = [int(request.headers["range"][6:].partition("-")[0]) for request in server.requests[1:]]
    assert starts == list(range(start + 100_000, start + length, 100_000))


def test_a_changing_object_comes_from_one_state(open_backend, serve):
    server = serve(Reply(200, b"old old", cut_at=4), Reply(200, b"new new"))
    assert open_backend(server.url).fresh("root")[0] == b"new new"


@pytest.mark.parametrize(
    "first",
    [
        Reply(206, CONTENT[:300], {"content-range": f"bytes 0-299/{len(CONTENT)}"}),
        Reply(206, CONTENT[100:120], {"content-range": "bytes 100-119/*"}),
        Reply(206, CONTENT[100:120], {"content-range": "bytes 100-199/*", "content-length": None}),
        Reply(200, CONTENT, cut_at=150),
        Reply(200, CONTENT, cut_at=150, stall=True),
        Reply(503, bytes(200_000)),
        Reply(429),
        Reply(0),
    ],
    ids=["wider", "narrower", "short", "cut", "stalled", "long error", "throttled", "unanswered"],
)
def test_an_odd_answer_still_gives_the_right_bytes(open_backend, serve, impatient, first):
    assert open_backend(serve(first, content).url).get("a", 100, 100) == CONTENT[100:200]


@pytest.mark.parametrize(
    "reply, complaint, attempts",
    [
        (Reply(206, b"x" * 9, {"content-range": "bytes 2-10/99"}), "sent the range 'bytes 2-10/99'", 1),
        (Reply(206, b"x" * 9), "sent the range ''", 1),
        (Reply(206, b"x", {"content-range": "bytes 0-0/99"}), "keeps sending less", 8),
        (Reply(200, b"x" * 99, {"content-encoding": "gzip"}), "'gzip'", 1),
        (Reply(200, b"", {f"x-{i}": "x" * 20_000 for i in range(14)}), "headers without end", 1),
        (Reply(204), "answers 204", 1),
        (Reply(401), "401.*user and password", 1),
        (Reply(403), "403.*not there and the server hides that", 1),
        (Reply(501), "501", 1),
        (Reply(503), "503", 8),
        (Reply(0), "broke", 8),
        (Reply(0, stall=True), "stalled.*MSTORE_TIMEOUT", 3),
        (Reply(302, b"", {"location": "/again?SECRET"}), "in a circle", 11),
        (Reply(302, b"", {"location": "file:///dev/null"}), "no http or https address", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failure_is_bounded_and_shows_no_secret(open_backend, serve, setenv, reply, complaint, attempts):
    setenv(MSTORE_TIMEOUT=0.2 if attempts in (3, 8) else None)
    server = serve(reply)
    backend = open_backend(server.url.replace("//", "//me:SECRET@") + "/models?sig=SECRET")
    with pytest.raises(Failure, match=f"RemoteError: cannot read '{server.url}/models/a': .*{complaint}") as caught:
        backend.get("a", 1, 9)
    assert "SECRET" not in str(caught.value)
    assert len(server.requests) == attempts


def test_a_hurried_call_tries_twice(open_backend, serve):
    server = serve(Reply(503))
    backend = open_backend(server.url)
    backend.mood = "hurried"
    with pytest.raises(Failure) as caught:
        backend.fresh("root")
    assert (caught.value.status, len(server.requests)) == (503, 2)


def test_a_refused_connection_names_the_server(open_backend, impatient):
    with servers.closed_port() as url, pytest.raises(Failure, match=f"cannot reach {url}") as caught:
        open_backend(url).get("a")
    assert caught.value.status == 0


@pytest.mark.parametrize("value", ["soon", "0", "nan", "1s"])
def test_a_wrong_timeout_is_refused(open_backend, serve, setenv, value):
    setenv(MSTORE_TIMEOUT=value)
    with pytest.raises(Failure, match=r"ArgumentError.*MSTORE_TIMEOUT"):
        open_backend(serve(content).url).get("a")


def test_secrets_go_only_to_the_server_that_they_are_for(open_backend, serve):
    other = serve(content)
    home = serve(Reply(301, b"", {"location": "../moved/./a"}), Reply(307, b"", {"location": other.url + "/b?own=1"}))
    backend = open_backend(home.url.replace("//", "//me:p%40ss@") + "/x/y?sig=1")
    assert backend.get("a", 5, 5) == CONTENT[5:10]
    basic = "Basic " + base64.b64encode(b"me:p@ss").decode()
    seen = [(request.target, request.headers.get("authorization")) for request in home.requests + other.requests]
    assert seen == [("/x/y/a?sig=1", basic), ("/x/moved/a", basic), ("/b?own=1", None)]


def test_a_password_may_come_from_netrc(open_backend, serve, setenv, tmp_path):
    (tmp_path / ".netrc").write_text("machine 127.0.0.1 login me password word\n")
    setenv(HOME=tmp_path, NETRC=None)
    other = serve(content)
    home = serve(Reply(302, b"", {"location": other.url}))
    open_backend(home.url).get("a")
    assert home.requests[0].headers["authorization"] == "Basic " + base64.b64encode(b"me:word").decode()
    assert "authorization" not in other.requests[0].headers


def test_keeps_its_connection_and_replaces_a_dead_one(open_backend, serve):
    server = serve(Reply(404, b"no"), content)
    backend = open_backend(server.url)
    assert [backend.get("a", i, 1) for i in range(3)] == ["missing", CONTENT[1:2], CONTENT[2:3]]
    assert server.connections == 1
    server.hang_up()
    assert backend.get("a") == CONTENT


def test_now_is_the_servers(open_backend, serve):
    backend = open_backend(serve(Reply(404, b"", {"date": email.utils.formatdate(10**9, usegmt=True)})).url)
    before = time.time()
    backend.get("a")
    assert 10**9 <= int(backend.call("now")[0]) <= 10**9 + time.time() - before + 2


@contextlib.contextmanager
def full_listener():
    """A port at which connecting hangs."""
    with socket.create_server(("127.0.0.1", 0), backlog=0) as listener:  # noqa: SIM117
        with socket.create_connection(listener.getsockname()):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_a_connection_that_hangs_times_out(open_backend, impatient):
    with full_listener() as url, pytest.raises(Failure, match="no connection within 150 ms"):
        open_backend(url).get("a")


def test_an_interrupt_ends_each_kind_of_wait(open_backend, serve, setenv, tmp_path):
    """Without that, each of these would take a day."""
    setenv(MSTORE_TIMEOUT=86400)

    def interrupt(url):
        backend = open_backend(url)
        backend.mood = "interrupted"
        with pytest.raises(Failure, match=r"^Error: interrupted$"):
            backend.get("a")

    interrupt(serve(Reply(0, stall=True)).url)
    interrupt(serve(Reply(200, CONTENT, cut_at=10, stall=True)).url)
    interrupt(serve(Reply(503, b"", {"retry-after": "86400"})).url)
    with full_listener() as url:
        interrupt(url)

    resolver = "int pause(void); int getaddrinfo(const char* name) { while (*name == 's') pause(); return -4; }"
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "dns.so"], input=resolver.encode(), check=True
    )
    setenv(LD_PRELOAD=tmp_path / "dns.so")
    # It must have replaced the real resolver before a name is given to it.
    check = [sys.executable, "-Sc", "import _socket; _socket.getaddrinfo(b'127.0.0.1', 1)"]
    assert b"gaierror" in subprocess.run(check, capture_output=True, check=False).stderr
    interrupt("http://stuck.invalid")


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    """A private authority's file, and the context of a server for which it has signed."""
    folder = tmp_path_factory.mktemp("authority")
    new = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    for words in [
        f"{new} -subj /CN=authority -keyout ca.key -out ca.pem",
        f"{new} -subj /CN=other -keyout other.key -out other.pem",
        f"{new} -subj /CN=server -CA ca.pem -CAkey ca.key -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert",
        "mkdir hashed",
        "cp ca.pem hashed",
        "openssl rehash hashed",
    ]:
        subprocess.run(words.split(), cwd=folder, capture_output=True, check=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "cert", folder / "key")
    return folder / "ca.pem", context


@pytest.mark.parametrize("variable", ["SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"])
def test_trusts_a_private_authority(open_backend, serve, setenv, authority, variable):
    file, context = authority
    setenv(**{variable: file.with_name("hashed") if variable == "SSL_CERT_DIR" else file})
    assert open_backend(serve(content, tls=context).url).get("a") == CONTENT


def test_trusts_nothing_else(open_backend, serve, setenv, authority):
    file, context = authority
    server = serve(content, tls=context)
    for bundle, url, complaint in [
        (None, server.url, "the system's certificates.*SSL_CERT_FILE"),
        (file.with_name("other.pem"), server.url, "other.pem"),
        (file.with_name("none.pem"), server.url, "none.pem.*readable file"),
        (file, server.url.replace("127.0.0.1", "localhost"), "host ?name"),
    ]:
        setenv(SSL_CERT_FILE=bundle)
        with pytest.raises(Failure, match=complaint):
            open_backend(url).get("a")
    assert not server.requests


def test_a_buckets_own_bundle_comes_first(open_backend, serve, setenv, authority):
    file, context = authority
    server = serve(lambda request: Reply(200, request.body or CONTENT), tls=context)
    setenv(AWS_CA_BUNDLE=file, SSL_CERT_FILE=file.with_name("other.pem"), AWS_ENDPOINT_URL=server.url)
    backend = open_backend("s3://bucket")
    assert backend.put("a", CONTENT) == len(CONTENT)
    assert backend.get("a") == server.requests[0].body == CONTENT


def test_follows_no_redirect_out_of_tls(open_backend, serve, setenv, authority):
    setenv(SSL_CERT_FILE=authority[0])
    plain = serve(content)
    with pytest.raises(Failure, match="not encrypted"):
        open_backend(serve(Reply(302, b"", {"location": plain.url}), tls=authority[1]).url).get("a")
    assert not plain.requests


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_goes_through_a_proxy_unless_told_not_to(open_backend, serve, setenv, variable):
    server, proxy = serve(Reply(200, b"direct")), serve(Reply(200, b"proxied"))
    setenv(**{variable: proxy.url})
    assert open_backend(server.url).get("a") == b"proxied"
    assert proxy.requests[0].target == server.url + "/a"
    setenv(NO_PROXY="127.0.0.1")
    assert open_backend(server.url).get("a") == b"direct"


class Tunnel(servers.Server):
    def respond(self, connection, request):
        if request.headers.get("proxy-authorization") != "Basic " + base64.b64encode(b"me:SECRET").decode():
            return super().respond(connection, request)
        with socket.create_connection(("127.0.0.1", int(request.target.rpartition(":")[2]))) as far:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while True:
                near = select.select([connection, far], [], [])[0][0]
                if not (data := near.recv(1 << 16)):
                    return False
                (far if near is connection else connection).sendall(data)


def test_tunnels_through_a_proxy_and_hides_its_password(open_backend, serve, setenv, authority):
    server = serve(content, tls=authority[1])
    setenv(MSTORE_TIMEOUT=1)
    with Tunnel(lambda request: Reply(407)) as tunnel:
        for address, complaint in [(f"you:SECRET@127.0.0.1:{tunnel.port}", "407"), ("me:SECRET@127.0.0.1:x", "")]:
            setenv(HTTPS_PROXY=f"http://{address}", SSL_CERT_FILE=authority[0])
            with pytest.raises(Failure, match=f"HTTPS_PROXY is set.*{complaint}") as caught:
                open_backend(server.url).get("a")
            assert "SECRET" not in str(caught.value)
        setenv(HTTPS_PROXY=f"http://me:SECRET@127.0.0.1:{tunnel.port}")
        assert open_backend(server.url).get("a") == CONTENT
    assert "proxy-authorization" not in server.requests[0].headers


def test_libcurl_is_needed_only_for_a_server(open_backend, serve, setenv, tmp_path):
    (tmp_path / "libcurl.so.4").write_text("not a library")
    setenv(LD_LIBRARY_PATH=tmp_path)
    assert open_backend(tmp_path / "remote").put("packs/a", b"abc") == 3
    with pytest.raises(Failure, match=r"UnsupportedError.*apt-get install libcurl4"):
        open_backend(serve(content).url).get("a")
