"""What the command says and leaves behind when its user, or the system, gets something wrong."""

import contextlib
import json
import os
import resource
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mstore


@pytest.fixture(autouse=True)
def _a_model_and_a_file(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mstore.save_file({"w": np.arange(4.0)}, "w.mstore")
    store.import_model("w.mstore", "tuned", tags=["live"])


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != "index.db"}


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("", 2, "Commands:"),
        ("insepct tuned", 2, "no command 'insepct'; did you mean 'inspect'?"),
        ("list", 2, "did you mean 'ls'?"),
        ("help import", 2, "did you mean '--help'?"),
        ("--stor x ls", 2, "did you mean '--store'?"),
        ("inspect tuned --fitler w", 2, "no option '--fitler'; did you mean '--filter'?"),
        ("inspect tuned --fitler=w", 2, "no option '--fitler'; did you mean '--filter'?"),
        ("import w.mstore", 2, "usage: mstore import SOURCE NAME"),
        ("rm tuned:v1 tuned:v2", 2, "too many arguments: 'tuned:v2'"),
        ("prune tuned 3", 2, "usage: mstore prune NAME --keep N"),
        ("prune tuned --keep -1", 2, "--keep takes a whole number"),
        ("prune tuned --keep ''", 2, "--keep"),
        ("prune tuned", 2, "--keep is required"),
        *(
            (f"prune tuned --older-than={age}", 2, "takes a number and a unit")
            for age in ("7", "7y", "-1d", "d", "nand", "infs", "1e3s", "40000d")
        ),
        ("gc --grace 1h", 2, "--grace needs --remote"),
        ("--remote remote gc --wait 1", 2, "leave out --wait"),
        ("rollback tuned", 2, "as in 'tuned:live'"),
        ("rollback tuned:v1", 2, "names no tag"),
        ("rollback tuned live", 2, "usage: mstore rollback NAME:TAG"),
        ("promote live tuned", 1, "the ref comes first"),
        ("cat config.json tuned", 1, "the ref comes first"),
        ("upload remote tuned", 2, "did you mean 'push'?"),
        ("push tuned", 2, "usage: mstore push REMOTE REF..."),
        ("push tuned s3://bucket/m", 2, "the remote comes first"),
        ("push tuned ./remote", 2, "the remote comes first"),
        ("push tuned:live tuned", 2, "write './tuned:live'"),
        ("push host:models tuned", 2, "neither a folder nor an address"),
        ("push remote w.mstore", 1, "import it first"),
        ("push remote tunde", 1, "did you mean 'tuned'?"),
        ("push store tuned", 2, "is a store, not a remote"),
        ("push remote tuned --base tuned --raw", 2, "choose one of --base and --raw"),
        ("push remote tuned --base tuned --no-base", 2, "choose one of --base and --no-base"),
        ("pull other s3://bucket/m", 2, "the remote comes first"),
        ("pull hf://org/model m", 2, "mstore import hf://"),
        ("pull remote tuned --interval 1", 2, "--interval needs --follow"),
        ("pull remote a b --as c --follow", 2, "refs of one name"),
        ("--remote remote push tuned", 2, "as its first argument"),
        ("pull remote tuned --remote remote", 2, "as its first argument"),
        ("--remote remote import w.mstore m", 2, "import into a store, then push"),
        ("--remote remote cp tuned other", 2, "use push or pull"),
        ("--remote store ls", 2, "name it with --store"),
        ("--remote '' rm tuned --all", 2, "'' is not a remote"),
        *((f"--remote absent {command}", 1, "no remote") for command in ("verify", "gc", "du", "ls", "log tuned")),
        ("--store s3://bucket/m ls", 2, "write --remote in place of --store"),
        ("--store s3://bucket/m push remote tuned", 2, "the remote is the first argument"),
        ("ls s3://bucket/m", 2, "a remote goes after --remote"),
        ("promote s3://bucket/m tuned live", 2, "a remote goes after --remote"),
        ("inspect s3://bucket/m tuned", 2, "a remote goes after --remote"),
        ("inspect s3://bucket/m", 2, "mstore --remote REMOTE inspect"),
        ("cp tuned s3://bucket/m", 2, "use push"),
        ("import s3://bucket/m m", 2, "use pull"),
        ("import m hf://org/model", 2, "the hub model comes first"),
        ("gc --wait 1m", 2, "--wait takes a whole number"),
        ("derive tuned --file w.mstore", 2, "write --file NAME=PATH"),
        ("convert w.mstore q.mstore --quantize --epoch 1", 2, "need --format mxnet"),
        ("export tuned -", 2, "not written to standard output"),
        ("cp tuned", 2, "then the other store's directory"),
        ("cp tuned tuned", 2, "write './tuned'"),
        ("cp tuned tuned:copy", 2, "use derive"),
        ("inspect tunde", 1, "did you mean 'tuned'?"),
        ("inspect tuned:liev", 1, "'live'"),
        ("verify ''", 1, "no file or folder ''"),
        ("import distilbert/distilgpt2 gpt", 1, "write 'hf://distilbert/distilgpt2'"),
        ("inspect store", 1, "write --store 'store'"),
        ("import new w.mstore", 1, "to read comes first"),
        ("import tuned new", 1, "use derive"),
        ("convert tuned out.npz", 1, "use export"),
        ("export w.mstore out.npz", 1, "use convert"),
        ("export out.npz tuned", 1, "the ref comes first"),
        ("tag best tuned", 1, "the ref comes first"),
        ("export tuned store", 1, "not an empty folder"),
        ("--store . ls", 1, "is not a store"),
        *((f"--store absent {command}", 1, "there is no store") for command in ("verify", "gc", "du", "ls")),
        ("'\x1b[2J'", 2, r"no command '\x1b[2J'"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(cli, line, status, message):
    before = files()
    done = cli(*shlex.split(line), status=status)
    assert message in done.stderr
    assert (done.stdout, files()) == ("", before)


@pytest.mark.parametrize("name", ["du", "my modèle", "org/模型", "-x", "[a,b]", "$(x) *"])
def test_any_name_and_path_is_taken_as_it_is(cli, store, name):
    Path(folder := "a földer").mkdir()
    cli("import", "--tag", "[c,d]", "--", "w.mstore", name)
    assert store.resolve(name).tags == ("[c,d]",)
    cli("export", "--", name, f"{folder}/ü.mstore")
    cli("cp", "--", f"{name}:v1", f"{folder}/other")
    assert mstore.Store(f"{folder}/other").resolve(name).id == mstore.open_file(f"{folder}/ü.mstore").id


def test_numbers_with_leading_zeros_are_decimal(cli, store):
    assert cli("export", "tuned", "net", "--format", "mxnet", "--epoch", "0010").stdout.endswith("net-0010.params\n")
    for _ in range(10):
        store.derive("tuned")
    assert cli("prune", "tuned", "--keep", "010", "--json") == []


def shell(line):
    return subprocess.run(line, shell=True, capture_output=True, text=True, check=False)


def test_a_closed_pipe_is_quiet(store):
    store.save("m", [np.ones(1) for _ in range(20000)])
    done = shell("mstore inspect m --all | head -n 1")
    assert (done.stdout, done.stderr) == ("m:v1\n", "")


@pytest.mark.parametrize("line", ["ls > /dev/full", "--help > /dev/full", "ls >&-"])
def test_output_that_is_lost_is_a_failure(line):
    done = shell(f"mstore {line}")
    assert (done.returncode, "cannot write 'standard output'" in done.stderr) == (1, True)


@pytest.mark.parametrize("line", ["inspect shut/w.mstore", "export tuned shut/out.npz", "--store shut/store ls"])
def test_no_permission_is_not_reported_as_absence(line):
    Path("shut").mkdir(mode=0)
    as_anyone = "setpriv --bounding-set=-dac_override,-dac_read_search" if os.geteuid() == 0 else ""
    done = shell(f"{as_anyone} mstore {line}")
    Path("shut").rmdir()
    assert (done.returncode, "Permission denied" in done.stderr) == (1, True), done.stderr


@pytest.mark.parametrize("line", ["import big.mstore big", "convert big.mstore w.mstore"])
def test_a_write_that_does_not_fit_loses_nothing(line):
    mstore.save_file({"w": np.arange(1e6)}, "big.mstore")
    before = files()
    done = subprocess.run(
        ["mstore", *line.split()],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20)),
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "File too large" in done.stderr) == (1, True)
    assert files() == before


def test_a_pull_that_fills_the_disk_says_what_it_left_and_gc_frees_that(store):
    store.save("big", np.random.default_rng(0).random(2 << 20))
    store.push("remote", "big", compress=False)
    Path("small").mkdir()
    on_a_small_disk = "unshare --map-root-user --mount sh -c 'mount -t tmpfs -o size=5m none small && {}'"
    if shell(on_a_small_disk.format("true")).returncode != 0:
        pytest.skip("the system forbids a private mount")
    steps = "export MSTORE_DIR=small/store; mstore pull remote big; mstore du --json >du; mstore gc --json >gc"
    done = shell(on_a_small_disk.format(steps))
    assert "No space left" in done.stderr
    assert "give up what has arrived, with 'mstore gc'" in done.stderr
    used, freed = (
        json.loads(Path(name).read_text())[key] for name, key in [("du", "disk_bytes"), ("gc", "freed_bytes")]
    )
    assert 4 << 20 < freed <= used <= 5 << 20


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("ignored", [False, True])
def test_a_signal_stops_it_cleanly_unless_it_is_ignored(store, number, ignored):
    # An open writer keeps gc waiting.
    with store.writer("open") as writer:
        writer.add("w", np.ones(1))
        process = subprocess.Popen(
            ["mstore", "gc", "--wait", "600"],
            stdout=subprocess.DEVNULL,
            preexec_fn=lambda: signal.signal(number, signal.SIG_IGN if ignored else signal.SIG_DFL),
        )
        while not has_open(process, "locks/"):
            assert process.poll() is None
        process.send_signal(number)
        if not ignored:
            process.wait()
    assert process.wait() == (0 if ignored else -number)


def has_open(process, part):
    with contextlib.suppress(FileNotFoundError):
        return any(part in os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir())
    return False


def test_a_tilde_that_the_shell_left_alone_is_the_home_directory(cli, store, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cli("--store=~/store", "derive", "tuned", "--tensors=~/w.mstore", "--file", "copy=~/w.mstore")
    assert store.open("tuned").files["copy"] == Path("w.mstore").read_bytes()
    assert cli("verify", "~/store").stdout.startswith("ok")
