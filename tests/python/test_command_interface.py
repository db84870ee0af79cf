"""The command's promises: its flags and JSON keys. Add to these tables; never remove or rename."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import mstore

ROOT = Path(__file__).resolve().parents[2]
PAGE = (ROOT / "docs/command.md").read_text()
MAN_PAGE = (ROOT / "tools/cli/mstore.1").read_text()
COMMON = {"-h", "--help", "--store", "--json"}
LOCAL = {"import", "derive", "convert", "cp", "push", "pull", "tree"}
OUTPUT = "--subtree --format --epoch --symbol-path --params-path --keep-amp-cast --deduplicate"
COMMANDS = {
    "inspect TARGET": "--filter --all --stats --dot",
    "import SOURCE NAME": "--select --exclude --subtree --metadata --tag --expect --direct",
    "derive BASE [NAME]": "--tensors --delete --metadata --file --graph --tag --expect --direct",
    "export REF OUT": OUTPUT,
    "checkout REF": "--format --cache-dir",
    "convert IN OUT": f"{OUTPUT} --select --exclude --quantize",
    "cp REF... OTHER_STORE": "",
    "push REMOTE REF...": "--all --base --no-base --raw --expect",
    "pull REMOTE REF...": "--all --as --verify --follow --interval",
    "ls": "",
    "log NAME": "",
    "diff A B": "--sizes --all",
    "du": "",
    "tree": "",
    "verify [TARGET]": "",
    "cat REF FILE": "",
    "seal REF": "",
    "tag REF TAG": "--expect",
    "untag NAME TAG": "",
    "promote REF TAG": "--keep --expect",
    "rollback NAME:TAG": "",
    "rm REF": "--all",
    "prune NAME --keep N": "--keep --older-than -n --dry-run",
    "gc": "-n --dry-run --wait --grace --no-repack",
}
NAMES = [synopsis.split()[0] for synopsis in COMMANDS]

# PARENT.KEY is a key of the object PARENT, or of each object in that list.
VERSION = "ref name number id tags created bytes_added"


def under(parent, keys):
    return " ".join([parent, *(f"{parent}.{key}" for key in keys.split())])


CHANGES = "added removed changed"
TENSOR = "name dtype shape strides nbytes storage offset tied_to compacted framework parameter requires_grad"
TRANSFER = "moved_bytes moved_bytes_each raw_bytes logical_bytes moved_tags requests bases " + under(
    "versions", VERSION
)
USAGE = "logical_bytes stored_bytes dead_bytes disk_bytes checkout_bytes " + under(
    "names", "name versions logical_bytes exclusive_bytes freeable_bytes"
)
JSON_KEYS = {
    "import m.mstore new": VERSION,
    "derive m": VERSION,
    "tag m best": VERSION,
    "log m": VERSION,
    "cp m other": f"{VERSION} moved_bytes moved_tags",
    "rm m:v1": VERSION,
    "prune m --keep 0": VERSION,
    "ls": f"{VERSION} versions",
    "untag m first": "name tag",
    "convert m.mstore q.mstore --quantize": "paths bytes_before bytes_after max_error "
    + under("quantized", "name shape bytes_before bytes_after max_error relative_error"),
    "diff m:v1 m --sizes": " ".join(
        [
            f"{CHANGES} graph_changed same identical",
            *(under(part, CHANGES) for part in ("values", "metadata", "files")),
            under("sizes", "name changed_elements elements max_abs relative"),
        ]
    ),
    "du": USAGE,
    "tree": "name parent versions stored_bytes exclusive_bytes " + under("shares", "name shared_bytes"),
    "checkout m:v1": "path",
    "--remote remote du": f"{USAGE} raw_bytes coded_bytes",
    "push remote m": TRANSFER,
    "pull remote m --as copy": TRANSFER,
    "promote m live": VERSION,
    "rollback m:first": VERSION,
    "seal m": f"{VERSION} seal",
    "cat m:v1 notes": "name nbytes text hex " + under("version", VERSION),
    "verify cut.mstore": "ok checked_bytes " + under("damaged", "tensor versions cause"),
    "gc": "freed_bytes dead_bytes removed_segments repacked_segments healed_chunks",
    "inspect m --stats": " ".join(
        [
            "format id metadata files records parameters logical_bytes stored_bytes shared_bytes shared_with",
            "saved_by_ties saved_by_views saved_by_equal_chunks saved_by_zeros",
            under("version", VERSION),
            under("graph", "nodes inputs outputs operators casts custom_operators"),
            under("tensors", f"{TENSOR} shared_fraction ggml_type parameters"),
            under("tensors.stats", "min max mean nans infinities histogram"),
        ]
    ),
}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def table(heading):
    """The cells of the rows under a heading of the page."""
    section = PAGE.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return [row.split(" | ") for row in re.findall(r"^\| (`.*) \|$", section, re.MULTILINE)]


def manual_section(heading):
    return MAN_PAGE.split(f".SH {heading}\n")[1].split(".SH ")[0]


def manual_entries():
    source = manual_section("COMMANDS")
    return re.findall(r"^\.TP\n(.*)", re.sub(r"\\f.", "", source).replace("\\-", "-"), re.MULTILINE)


def complete(*words):
    script = f'source "$0"; COMP_WORDS=("$@"); COMP_CWORD={len(words)}; _mstore; printf "%s\\n" "${{COMPREPLY[@]}}"'
    command = ["bash", "-c", script, ROOT / "tools/cli/mstore.bash", "mstore", *map(str, words)]
    return subprocess.check_output(command, text=True).strip().splitlines()


def test_every_source_lists_the_same_commands(cli):
    assert sorted(complete("")) == sorted(re.findall(r"^  ([a-z]+)  ", cli("--help").stdout, re.M)) == sorted(NAMES)
    assert [row[0].strip("`") for row in table("Commands")] == list(COMMANDS)
    assert [entry.split()[0] for entry in manual_entries()] == NAMES


@pytest.mark.parametrize("synopsis", COMMANDS)
def test_every_source_lists_the_same_flags(cli, synopsis):
    name, flags = synopsis.split()[0], set(COMMANDS[synopsis].split())
    text = cli(name, "--help").stdout
    assert f"Usage: mstore {synopsis} [OPTIONS]" in text
    assert re.search(rf"Example:\s+mstore .*{name}", text)
    offered = flags | COMMON | (set() if name in LOCAL else {"--remote"})
    assert flags_in(" ".join(re.findall(r"^  (-\S+)", text, re.MULTILINE))) == offered
    assert set(complete(name, "--")) == {flag for flag in offered if flag.startswith("--")}
    assert flags_in(" ".join(table("Commands")[NAMES.index(name)][2:])) == flags
    entry = manual_entries()[NAMES.index(name)]
    assert entry.startswith(synopsis)
    assert flags_in(entry) == flags


def test_completion_offers_names_as_text(store, tmp_path):
    for name in ("gpt", 'g "$(x)"'):
        store.save(name, {})
    mstore.Store(other := tmp_path / "other").save("bert", {})
    assert complete("log", "g") == [r"g\ \"\$\(x\)\"", "gpt"]
    assert complete("--store", other, "log", "") == complete("log", "--store", "=", other, "") == ["bert"]
    assert complete("log", "--store", "") == complete("import", "g") == []


def test_completion_offers_the_names_of_the_side_that_is_read(cli, store, tmp_path):
    store.save("sent", {})
    cli("push", remote := tmp_path / "a:b", "sent")
    store.remove("sent", all=True)
    store.save("kept", {})
    # Bash hands over a word in parts, cut at each colon.
    parts = re.split("(:)", str(remote))
    assert complete("--remote", *parts, "log", "") == complete("pull", *parts, "") == ["sent"]
    assert complete("push", *parts, "") == ["kept"]
    assert complete("push", "") == complete("pull", "") == complete("log", "--remote", "") == []


def test_completion_offers_tags_and_numbers_after_a_colon(cli, store, tmp_path):
    store.save("org/m", {}, tags=["live", "a b"])
    store.save("org/m", {"n": 1}, tags="latest")
    assert sorted(complete("checkout", "org/m", ":")) == [r"a\ b", "latest", "live", "v1", "v2"]
    assert complete("checkout", "org/m", ":", "li") == ["live"]
    assert complete("promote", "org/m", ":", "v2", "--expect", "org/m", ":", "v") == ["v2", "v1"]
    # As when the user has taken the colon out of COMP_WORDBREAKS.
    assert complete("checkout", "org/m:li") == ["org/m:live"]
    assert complete("promote", "org/m", ":", "v2", "l") == complete("untag", "org/m", "l") == ["latest", "live"]
    assert complete("checkout", "missing", ":") == complete("export", "org/m", "o") == []
    cli("push", remote := tmp_path / "remote", "org/m:live")
    assert complete("pull", remote, "org/m", ":", "l") == ["live"]


def keys_of(value, prefix=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, prefix)}
    if isinstance(value, dict):
        return {key for name, item in value.items() for key in (prefix + name, *keys_of(item, f"{prefix}{name}."))}
    return set()


@pytest.mark.parametrize("line", JSON_KEYS)
def test_json_has_the_promised_keys_and_the_man_page_names_them(cli, store, tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    mstore.save_file({"w": np.ones((2, 2))}, "m.mstore", files={"notes": b"text"})
    Path("cut.mstore").write_bytes(Path("m.mstore").read_bytes()[:-1])
    store.import_model("m.mstore", "m", tags=["first"])
    store.save("m", {"w": np.eye(2)}, graph=mstore.Graph([mstore.GraphNode("null", "w")], [(0, 0)]))
    if "remote" in line:
        cli("push", "remote", "m")
    if line == "tree":
        store.derive("m", "child")
    if "rollback" in line:
        cli("promote", "m", "first")
    report = cli(*line.split(), "--json", status=int(line.startswith(("diff", "verify"))))
    assert keys_of(report) == set(JSON_KEYS[line].split())
    named = re.findall(r"\\fB(\w+)\\fR", manual_section("JSON"))
    assert [key for key in keys_of(report) if key.split(".")[-1] not in named] == []
