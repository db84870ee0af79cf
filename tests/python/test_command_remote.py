"""The command's push, pull and --remote. Its slips are in test_command_mistakes.py."""

import contextlib
import fcntl
import functools
import json
import os
import pty
import re
import signal
import struct
import subprocess
import termios
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import servers

import mstore

CONFIG = b'{"layers": 2}\n'
WEIGHT_BYTES = 1 << 18


def weights(seed=0):
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(WEIGHT_BYTES // 4, np.float32) / 50 for name in ("a", "b")}


def stepped(tree):
    """Every tensor differs, in a few elements."""
    return {name: np.where(np.arange(w.size) % 100 == 0, w * 1.01, w) for name, w in tree.items()}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def folder(tmp_path):
    return str(tmp_path / "remote")


@pytest.fixture(params=["folder", "s3"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def versions(store):
    first = store.save("m", weights(), files={"config.json": CONFIG}, tags=["live"])
    return first, store.save("m", stepped(weights()), files={"config.json": CONFIG}, tags=["next"])


@pytest.fixture(params=["store", "remote"])
def anywhere(request, cli, versions, folder):
    """Runs the command on either kind of place, which hold the same versions."""
    if request.param == "store":
        return cli
    cli("push", folder, "m", "--all")
    return functools.partial(cli, "--store", "unused", "--remote", folder)


class Dripping:
    """Stands for a socket, and sends 20 KiB a second."""

    def __init__(self, connection):
        self.connection = connection

    def sendall(self, data):
        for start in range(0, len(data), 2048):
            self.connection.sendall(data[start : start + 2048])
            time.sleep(0.1)


class Site(servers.ServedFolder):
    """`gate` is called before each answer, and may give another."""

    def __init__(self, path):
        super().__init__(path)
        self.gate, self.drips, self.pack_bytes = lambda request: None, False, 0

    def read(self, request):
        reply = self.gate(request) or super().read(request)
        self.pack_bytes += len(reply.body) * request.path.startswith("/packs/")
        return reply

    def respond(self, connection, request):
        drips = self.drips and request.path.startswith("/packs/")
        return super().respond(Dripping(connection) if drips else connection, request)


@pytest.fixture
def site(folder):
    with Site(Path(folder)) as server:
        yield server


@contextlib.contextmanager
def started(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen(
        ["mstore", *words], preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL), **options
    ) as process:
        # A line that never comes then fails the test, and does not hang it.
        watchdog = threading.Timer(120, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def test_a_session_from_push_to_gc(cli, store, versions, remote):
    there = functools.partial(cli, "--remote", remote)
    assert "moved the tag m:live to m:v1" in cli("push", remote, "m:live").stdout
    assert cli("push", remote, "m:v2", "--json")["moved_tags"] == []
    assert cli("push", remote, "m", "--json")["moved_bytes"] == 0
    assert [(row["ref"], row["versions"]) for row in there("ls", "--json")] == [("m:v2", 2)]
    assert [(row["id"], row["tags"]) for row in there("log", "m", "--json")] == [
        (versions[1].id, []),
        (versions[0].id, ["live"]),
    ]
    assert there("inspect", "m", "--stats", "--json")["tensors"] == cli("inspect", "m", "--stats", "--json")["tensors"]
    assert (
        there("diff", "m:v1", "m", "--sizes", status=1).stdout == cli("diff", "m:v1", "m", "--sizes", status=1).stdout
    )
    assert there("verify", "--json")["ok"] and there("verify", "m:live", "--json")["ok"]

    there("export", "m", "out.mstore")
    assert there("diff", "out.mstore", "m").stdout == "identical\n"
    text = cli("--store", "other", "pull", remote, "m:live", "m").stdout
    assert re.match(r"m:v1 .* received\nmoved the tag m:live to m:v1\nm:v2 .* received\nreceived .* from the", text)
    assert np.array_equal(mstore.Store("other").load("m")["a"], store.load("m")["a"])

    assert "--remote REMOTE gc" in there("rm", "m", "--all").stderr
    assert store.names() == ["m"]
    assert there("gc", "--json")["freed_bytes"] < WEIGHT_BYTES
    before = there("du", "--json")["disk_bytes"]
    assert re.match(r"would free about .* packs? removed", there("gc", "--grace", "0", "-n").stdout)
    assert there("du", "--json")["disk_bytes"] == before
    assert there("gc", "--grace", "0", "--json")["freed_bytes"] > WEIGHT_BYTES
    assert "mstore push" in there("ls").stderr


def test_a_push_names_its_base_and_what_coding_saved(cli, store, versions, folder):
    assert "base" not in cli("push", folder, "m:v1").stdout.splitlines()[0]
    text = cli("push", folder, "m:v2").stdout
    assert re.match(r"m:v2 .* sent, with the base m:v1\n", text)
    assert re.search(r"\ncoding saved \S+ KiB of 512\.0 KiB \(9\d\.\d%\)\n$", text)
    assert re.search(r"logical, 1\.00 MiB raw, 4\d\d\.\d KiB coded \(4\d\.\d%\)", cli("--remote", folder, "du").stdout)


def test_the_coding_options_of_push(cli, store, versions):
    store.derive("m:v1", "twin", metadata={"twin": True})

    def push(name, *options):
        cli("push", name, "m:v1", "twin")
        report = cli("push", name, "m:v2", *options, "--json")
        return report["moved_bytes"] / report["raw_bytes"], report["bases"]

    assert push("raw", "--raw") == (1, [""])
    assert push("alone", "--no-base") == (pytest.approx(0.83, abs=0.03), [""])
    assert push("named", "--base", "twin") == (pytest.approx(0, abs=0.03), ["twin:v1"])
    assert "no model" in cli("push", "named", store.save("m", weights(1)).ref, "--base", "absent", status=1).stderr


def test_a_push_expects_a_version_of_the_remote(cli, store, versions, folder):
    cli("push", folder, "m:live", "--expect", "absent")
    cli("push", folder, "m", "--expect", "absent", status=1)
    cli("push", folder, "m", "--expect", "m:v1")
    store.tag("m:v2", "live")
    cli("push", folder, "m:live", "--expect", "m:v2", status=1)
    assert cli("push", folder, "m:live", "--expect", "m:live", "--json")["moved_tags"] == ["m:live"]


def test_the_options_of_pull(cli, versions, folder):
    cli("push", folder, "m", "--all")
    (other := mstore.Store("other")).save("m", weights(1))
    pull = functools.partial(cli, "--store", "other", "pull", folder)
    assert "--as" in pull("m:v1", status=1).stderr
    pull("m", "--all", "--as", "theirs")
    assert [(version.ref, version.tags) for version in other.log("theirs")] == [
        ("theirs:v2", ("next",)),
        ("theirs:v1", ("live",)),
    ]

    path, offset, _ = other.open("theirs").locate("a")
    os.chmod(path, 0o644)
    with open(path, "r+b") as segment:
        segment.seek(offset)
        segment.write(b"damage")
    assert pull("m", "--as", "theirs", "--json")["moved_bytes"] == 0
    assert not other.verify("theirs").ok
    assert pull("m", "--as", "theirs", "--verify", "--json")["moved_bytes"] > 0
    assert other.verify("theirs").ok


def tags_of(run):
    return {tag: row["number"] for row in run("log", "m", "--json") for tag in row["tags"]}


def test_tags_move_as_expected_and_roll_back(anywhere):
    anywhere("untag", "m", "next")
    anywhere("tag", "m:v2", "live", "--expect", "absent", status=1)
    anywhere("promote", "m:v2", "live", "--expect", "m:v2", status=1)
    assert anywhere("promote", "m:v2", "live", "--expect", "m:v1").stdout == "m:live is m:v2\n"
    assert tags_of(anywhere) == {"live": 2, "live~1": 1}
    assert anywhere("rollback", "m:live").stdout == "m:live is m:v1\n"
    anywhere("rollback", "m:live", status=1)
    anywhere("promote", "m:v2", "live", "--keep", "0")
    anywhere("tag", "m:v1", "new", "--expect", "absent")
    assert tags_of(anywhere) == {"live": 2, "new": 1}


def test_prune_spares_the_young_and_can_only_tell(anywhere):
    anywhere("untag", "m", "live")
    anywhere("untag", "m", "next")
    for age in ("1w", "7d", "0.5h", "10m", "600s", "600000ms"):
        assert anywhere("prune", "m", "--keep", "0", "--older-than", age, "--json") == []
    done = anywhere("prune", "m", "--keep", "0", "--dry-run")
    assert (done.stdout, done.stderr) == ("would remove m:v2\nwould remove m:v1\n", "")
    assert anywhere("prune", "m", "--older-than", "0").stdout == "removed m:v1\n"
    assert [row["ref"] for row in anywhere("log", "m", "--json")] == ["m:v2"]


def test_a_seal_is_the_same_everywhere_and_pins_a_version(cli, anywhere):
    seal = anywhere("seal", "m:v1").stdout.strip()
    assert re.fullmatch("sha256:[0-9a-f]{64}", seal)
    assert cli("seal", "m:live", "--json")["seal"] == seal
    assert anywhere("seal", f"m@{seal}", "--json")["ref"] == "m:v1"
    anywhere("inspect", f"m@sha256:{'0' * 64}", status=1)


def test_cat_prints_an_attached_file(anywhere):
    assert anywhere("cat", "m", "config.json").stdout == anywhere("cat", "m", "config.json", "--json")["text"]
    assert anywhere("cat", "m", "config.json").stdout.encode() == CONFIG
    assert "'config.json'" in anywhere("cat", "m", "confgi.json", status=1).stderr


@contextlib.contextmanager
def terminal(columns):
    reading, writing = pty.openpty()
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    with open(reading, "rb", buffering=0) as screen, open(writing, "wb", buffering=0) as keyboard:
        yield screen, keyboard


def test_cat_keeps_every_byte_except_for_a_terminal(cli, store):
    store.save("m", {}, files={"odd": (content := b"a\tb\n\x00\xff\x1b[2J")})
    assert subprocess.check_output(["mstore", "cat", "m", "odd"]) == content
    assert cli("cat", "m", "odd", "--json").items() >= {"text": None, "hex": content.hex()}.items()
    with terminal(80) as (screen, device):
        subprocess.run(["mstore", "cat", "m", "odd"], stdout=device, check=True)
        shown = b""
        while not shown.endswith(b"J"):
            shown += screen.read(100)
    assert shown == b"a\tb\r\n" + rb"\x00\xff\x1b[2J"


def test_a_folder_does_not_hide_the_remotes_model(cli, versions, folder):
    cli("push", folder, "m")
    Path("m").mkdir()
    assert cli("--remote", folder, "inspect", "m", "--json")["id"] == versions[1].id
    assert cli("--remote", folder, "verify", "m", "--json")["checked_bytes"] >= 2 * WEIGHT_BYTES


def test_looking_fetches_no_weights_and_a_long_log_takes_few_requests(cli, store, versions, folder, site):
    for step in range(30):
        store.derive("m", metadata={"step": step})
    cli("push", folder, "m", "--all")
    for line in ("ls", "log m", "inspect m", "diff m:v1 m", "seal m", "cat m config.json"):
        site.requests.clear()
        cli("--remote", site.url, *line.split(), status=int(line.startswith("diff")))
        assert site.pack_bytes < 1000, line
        assert len(site.requests) <= 10, line


def test_stats_fetch_the_listed_tensors_together(cli, store, folder, site):
    store.save("m", weights() | {f"small.{i}": np.full(4, i + 1) for i in range(30)})
    cli("push", folder, "m")
    report = cli("--remote", site.url, "inspect", "m", "--stats", "--filter", "small", "--json")
    assert [tensor["stats"]["max"] for tensor in report["tensors"]] == list(range(1, 31))
    assert len(site.requests) <= 10 and site.pack_bytes < 5000


def test_ls_asks_for_several_names_at_once(cli, store, folder, site):
    for name in "abc":
        store.save(name, {"name": name})
    cli("push", folder, *"abc")
    # Unless all three come together, the barrier breaks and the requests fail.
    barrier = threading.Barrier(3, timeout=20)

    def gate(request):
        if request.path.startswith("/histories/"):
            barrier.wait()

    site.gate = gate
    assert [row["name"] for row in cli("--remote", site.url, "ls", "--json")] == ["a", "b", "c"]
    assert not barrier.broken


def test_a_failure_of_the_service_is_status_1(cli, versions, folder, site):
    cli("push", folder, "m")
    site.gate = lambda request: servers.Reply(403)
    assert "403" in cli("--remote", site.url, "log", "m", status=1).stderr
    assert "403" in cli("--store", "other", "pull", site.url, "m", status=1).stderr


@pytest.mark.parametrize("columns", [60, 100])
def test_a_pull_shows_its_progress_and_stops_at_a_signal(cli, versions, folder, site, columns, monkeypatch):
    cli("push", folder, "m", "--raw")
    monkeypatch.setenv("TERM", "xterm")
    site.drips = True
    with terminal(columns) as (screen, device), started("--store", "new", "pull", site.url, "m", stderr=device) as pull:
        device.close()
        shown = ""
        while not (bar := re.search(r"\r(pulling[^\r]* left)\x1b\[K", shown)):
            shown += screen.read(1000).decode()
        pull.send_signal(signal.SIGINT)
        assert pull.wait() == -signal.SIGINT
    assert re.fullmatch(r"pulling( \[#*-+\])? \S+ K?i?B of 512\.0 KiB, \S+ K?i?B/s, [\d:]+ left", bar[1])
    assert len(bar[1]) < columns and ("[" in bar[1]) == (columns == 100)
    assert mstore.Store("new").names() == []


@pytest.mark.parametrize("line", ["push REMOTE m:v2", "--remote REMOTE ls"])
def test_a_signal_ends_the_wait_for_a_silent_server(cli, store, versions, s3, proxy, line):
    cli("push", s3, "m:v1", store.save("other", {}).ref)
    stalled = threading.Event()

    def stall(request):
        if ("/packs/" if "push" in line else "/histories/") not in request.path:
            return None
        stalled.set()
        return "stall"

    proxy.fault = stall
    with started(*line.replace("REMOTE", s3).split()) as process:
        assert stalled.wait(60)
        process.send_signal(signal.SIGINT)
        # A stall would take far longer to time out.
        assert (process.wait(15), process.stderr.read()) == (-signal.SIGINT, "")


def test_follow_prints_each_version_and_rides_out_an_outage(cli, store, versions, folder, site):
    cli("push", folder, "m:live")
    with started("--store", "new", "pull", site.url, "m:live", "--follow", "--interval", "20ms", "--json") as follower:
        first = json.loads(follower.stdout.readline())
        assert (first["ref"], first["moved_tags"]) == ("m:v1", ["m:live"])
        assert first["moved_bytes"] > WEIGHT_BYTES
        assert mstore.Store("new").resolve("m:live").id == versions[0].id

        site.gate = lambda request: servers.Reply(503)
        assert re.match("mstore: warning: .*503", follower.stderr.readline())
        store.tag("m:v2", "live")
        cli("push", folder, "m:live")
        site.gate = lambda request: None
        assert json.loads(follower.stdout.readline())["ref"] == "m:v2"
        assert "again" in follower.stderr.readline()

        follower.send_signal(signal.SIGINT)
        assert (follower.wait(), follower.stdout.read(), follower.stderr.read()) == (-signal.SIGINT, "", "")


def test_follow_waits_for_several_refs_and_ends_at_a_conflict(cli, store, versions, folder):
    cli("push", folder, "m:v1")
    store.save("late", {})
    with started("--store", "new", "pull", folder, "late", "m", "--follow", "--interval", "0.02") as follower:
        assert re.fullmatch(r"m:v1 .* received\n", follower.stdout.readline())
        cli("push", folder, "late")
        assert follower.stdout.readline().startswith("late:v1 ")
        mstore.Store("new").save("m", {})
        cli("push", folder, "m:v2")
        assert follower.wait() == 1
        assert "--as" in follower.stderr.read()
