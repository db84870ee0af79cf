"""What the command draws: the tree, folded diffs, and tables that fit a terminal."""

import fcntl
import os
import pty
import struct
import subprocess
import termios
import unicodedata
from contextlib import suppress

import numpy as np
import pytest

import mstore

KIB = 1024
LONG = "resnet.encoder.stages.0.layers.0.layer.0.normalization." + "x" * 70
WIDE = "模型" * 20 + "e\u0301"


def part(seed, size=KIB):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def width(text):
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def on_terminal(columns, *arguments):
    reading, writing = pty.openpty()
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    environment = os.environ | {"NO_COLOR": "1", "LC_ALL": "C"}
    with subprocess.Popen(["mstore", *arguments], stdout=writing, env=environment), open(reading, "rb", 0) as screen:
        os.close(writing)
        text = b""
        with suppress(OSError):
            while more := screen.read(4096):
                text += more
    return text.decode().splitlines()


def test_tree_draws_each_name_under_the_older_one_that_holds_the_most_of_it(store, cli):
    base, vae = part(0, 8 * KIB), part(1, 2 * KIB)
    store.save("zbase", [base, part(2)])
    store.save("tuned", [base, part(3)])
    store.save("vae", [vae])
    store.save("again", [base, part(3), part(4)])
    store.save("merged", [base, vae, part(5)])
    store.save("merged", [base, vae, part(6)])
    assert cli("tree").stdout.splitlines() == [
        "NAME           STORED  HELD ALONE  SHARES",
        "zbase        9.00 KiB    1.00 KiB",
        "├─ tuned     9.00 KiB         0 B  8.00 KiB (88.9%) with zbase",
        "│  └─ again  10.0 KiB    1.00 KiB  9.00 KiB (90.0%) with tuned",
        "└─ merged    12.0 KiB    2.00 KiB  8.00 KiB (66.7%) with zbase, 2.00 KiB (16.7%) with vae",
        "vae          2.00 KiB         0 B",
        "",
        "15.0 KiB stored, of 42.0 KiB if no name shared with another",
    ]


def test_tree_agrees_with_sets_and_with_du(store, cli):
    random = np.random.default_rng(0)
    held = {f"n{i}": set(random.choice(30, 6, replace=False).tolist()) for i in range(20)}
    for name, seeds in held.items():
        store.save(name, [part(seed) for seed in seeds])
    rows = {row["name"]: row for row in cli("tree", "--json")}
    assert {one.name: one.exclusive_bytes for one in store.usage().names} == {
        name: row["exclusive_bytes"] for name, row in rows.items()
    }
    for place, (name, left) in enumerate(held.items()):
        older, expected = list(held)[:place], []
        while older and left & held[best := max(older, key=lambda other, left=left: len(left & held[other]))]:
            expected.append({"name": best, "shared_bytes": KIB * len(left & held[best])})
            left = left - held[best]
        assert rows[name]["shares"] == expected


def test_tree_of_a_long_descent_stays_narrow_and_of_nothing_says_so(store, cli, tmp_path):
    assert "holds no models" in cli("tree").stderr and cli("tree", "--json") == []
    assert "no store" in cli("--store", tmp_path / "typo", "tree", status=1).stderr
    for step in range(20):
        store.save(f"step{step}", [part(step), part(step + 1)])
    lines = cli("tree").stdout.splitlines()
    assert lines[20].index("step19") <= 24 and lines[20].endswith("with step18")


def test_diff_folds_and_sums_up(store, cli):
    for k in 0, 1:
        tree = {f"layers.{i}.q": np.full(4, k * (i != 7)) for i in range(30)} | {f"{'ab'[k]}": np.ones(1)}
        store.save("m", tree, metadata={"step": k})
    rows = ["+  tensor    b", "-  tensor    a", "~  tensor    layers.[0-6,8-29].q  29 names", "~  metadata  step"]
    piped = cli("diff", "m:v1", "m", status=1)
    assert piped.stdout.splitlines() == rows and "add --all" in piped.stderr
    assert on_terminal(200, "diff", "m:v1", "m") == [
        *rows,
        "",
        "29 tensors (928 B) changed, 1 tensor (8 B) added, 1 tensor (8 B) removed, 1 tensor the same, "
        "1 other difference",
    ]
    for flag in "--all", "--sizes":
        piped = cli("diff", "m:v1", "m", flag, status=1)
        lines = piped.stdout.splitlines()
        assert not piped.stderr
        assert len(lines) == 32 and sum("4 of 4 elements" in line for line in lines) == 29 * (flag == "--sizes")
    assert "29 tensors (928 B) changed" in on_terminal(200, "diff", "m:v1", "m", "--all")[-1]


def test_a_pipe_gets_a_screenful_of_differences_as_release_1_gave_them(store, cli):
    for k in 0, 1:
        store.save("m", {f"layers.{i}.q": np.full(4, k) for i in range(24)})
    piped = cli("diff", "m:v1", "m", status=1)
    assert (piped.stdout, piped.stderr) == ("".join(f"~  tensor  layers.{i}.q\n" for i in range(24)), "")
    assert on_terminal(200, "diff", "m:v1", "m")[0] == "~  tensor  layers.[0-23].q  24 names"


@pytest.fixture
def awkward(store):
    for k, name in enumerate([LONG, WIDE, "m"]):
        tree = {LONG: np.arange(9.0) + k, WIDE: np.ones((2, 3), np.float32), "short": np.ones(99)}
        store.save(name, tree, tags=[WIDE, "live"], metadata={"note": WIDE})


@pytest.mark.usefixtures("awkward")
@pytest.mark.parametrize("columns", [30, 60, 80, 120])
def test_tables_fit_a_terminal_and_lose_nothing(cli, columns):
    for line in "ls", "du", "tree", f"log {WIDE}", "inspect m", "inspect m --stats", f"diff {WIDE} m --sizes":
        lines = on_terminal(columns, *line.split())
        assert max(map(width, lines)) <= columns, "\n".join(lines)
        piped = cli(*line.split(), status=int(line.startswith("diff"))).stdout
        assert [c for c in "x模型\u0301" if "".join(lines).count(c) != piped.count(c)] == []


@pytest.mark.usefixtures("awkward")
def test_columns_line_up_past_long_and_wide_names(cli):
    piped = cli("inspect", "m").stdout.splitlines()
    assert piped[-3].startswith(LONG + " ") and piped[-2].startswith(WIDE + " ")
    for lines in piped, on_terminal(80, "inspect", "m"):
        table = lines[lines.index("") + 1 :]
        starts = [width(line[: line.index("float")]) for line in table if "float" in line]
        assert starts == [table[0].index("DTYPE")] * 3


@pytest.mark.parametrize("where", ["store", "remote"])
def test_gc_without_repacking_frees_only_what_is_wholly_dead(store, cli, tmp_path, where):
    kept = part(0, 64 * KIB)
    place = store if where == "store" else mstore.Remote(tmp_path / "remote")
    options, flags = ({}, []) if place is store else ({"grace": 0}, ["--remote", place.location, "--grace", 0])
    for tree in [kept, part(1, 900 * KIB)], [part(2, 200 * KIB)], [kept]:
        version = store.save("m", tree)
        if place is not store:
            store.push(place, version)
    place.prune("m", keep=1)
    estimate = place.gc(dry_run=True, repack=False, **options)
    report = cli("gc", "--no-repack", "--json", *flags)
    for one in vars(estimate), report:
        assert (one["repacked_segments"], one["removed_segments"]) == (0, 1)
        assert 200 * KIB <= one["freed_bytes"] < 300 * KIB and one["dead_bytes"] >= 900 * KIB
    assert place.gc(**options).repacked_segments == 1
    np.testing.assert_array_equal(place.load("m", verify=True)[0], kept)
