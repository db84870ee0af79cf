"""`checkout`: made once, whole or not at all, and gone with its version."""

import fcntl
import json
import os
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import mstore

MIB = 1 << 20
NOBODY = 65534
FILES = {"config.json": b"{}", "sub/notes.txt": b"text"}


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def contents(path):
    return {str(file.relative_to(path)): file.read_bytes() for file in Path(path).rglob("*") if file.is_file()}


def entries(place):
    return sorted(path.name.partition(".")[2] for path in Path(place.path, "checkouts").glob("*"))


@pytest.fixture
def version(store):
    return store.save("m", {"w": noise(3 * MIB)}, files=FILES, tags="live")


def in_child(work, prepare=lambda: None):
    """Starts `work` in a forked process, and returns a function that gives its text or its error."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            prepare()
            text = str(work())
        except BaseException as error:
            text = f"{type(error).__name__}: {error}"
        os.write(writing, text.encode())
        os._exit(0)
    os.close(writing)

    def finish():
        with open(reading) as pipe:
            text = pipe.read()
        os.waitpid(child, 0)
        return text

    return finish


def test_it_is_the_export_and_read_only(store, version, tmp_path):
    path = Path(store.checkout("m:live"))
    store.export_model("m", tmp_path / "export")
    assert contents(path) == contents(tmp_path / "export")
    np.testing.assert_array_equal(safetensors.numpy.load_file(path / "model.safetensors")["w"], noise(3 * MIB))
    assert [one for one in (path, *path.rglob("*")) if one.stat().st_mode & 0o222] == []


def test_it_is_made_once_for_each_id_and_format(store, version, cli):
    path = store.checkout("m")
    before = os.stat(path).st_ino, os.stat(f"{path}/model.safetensors").st_mtime_ns
    store.derive("m", "alias")
    assert store.checkout("alias") == store.checkout(version, format="folder") == path
    assert cli("checkout", "m:live").stdout == path + "\n"
    assert (os.stat(path).st_ino, os.stat(f"{path}/model.safetensors").st_mtime_ns) == before
    store.tag(store.derive("m", files={"config.json": b"[]"}), "live")
    assert Path(store.checkout("m:live"), "config.json").read_bytes() == b"[]"
    assert Path(path, "config.json").read_bytes() == b"{}"


@pytest.mark.parametrize("format", ["mstore", "safetensors", "npz", "gguf", "mxnet"])
def test_a_format_gives_a_file(store, format):
    store.save("m", {"w": np.ones((2, 32), np.float32)})
    path = store.checkout("m", format=format)
    assert Path(path).is_file() and mstore.open_file(path).format == format
    assert [one.sum() for one in mstore.open_file(path).values()] == [64]


def test_a_gguf_or_onnx_file_is_a_file_again(store, tmp_path):
    import onnx

    write_llama(tmp_path / "in.gguf")
    weight = onnx.numpy_helper.from_array(np.ones((40, 40), np.float32), "w")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [weight])), tmp_path / "in.onnx")
    gguf_path, onnx_path = (store.checkout(store.import_model(tmp_path / f"in.{one}", one)) for one in ("gguf", "onnx"))
    assert Path(gguf_path).read_bytes() == (tmp_path / "in.gguf").read_bytes()
    assert onnx.numpy_helper.to_array(onnx.load(onnx_path).graph.initializer[0]).sum() == 1600


def test_racing_processes_write_it_once(store, version):
    def check_out():
        path = store.checkout("m")
        return json.dumps([path, len(contents(path)), os.stat(f"{path}/model.safetensors").st_mtime_ns])

    answers = {finish() for finish in [in_child(check_out) for _ in range(8)]}
    assert len(answers) == 1 and json.loads(answers.pop())[1] == 3
    assert entries(store) == ["folder"]


def limit_files(disposition):
    signal.signal(signal.SIGXFSZ, disposition)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))


def test_a_failed_write_leaves_nothing(store, version):
    assert "File too large" in in_child(lambda: store.checkout("m"), lambda: limit_files(signal.SIG_IGN))()
    assert entries(store) == []


@pytest.mark.parametrize("next_call", ["checkout", "gc"])
def test_what_a_killed_maker_leaves_is_never_given_and_is_cleared(store, version, next_call):
    assert in_child(lambda: store.checkout("m"), lambda: limit_files(signal.SIG_DFL))() == ""
    assert entries(store) == ["folder.lock", "folder.part"]
    if next_call == "gc":
        store.gc()
        assert entries(store) == []
    assert len(contents(store.checkout("m"))) == 3 and entries(store) == ["folder"]


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 3)])
@pytest.mark.parametrize("name", ["model.safetensors", "sub/notes.txt", "../contents"])
def test_one_that_has_lost_a_file_is_made_again(store, version, name, harm):
    path = store.checkout("m")
    whole = contents(Path(path).parent)
    subprocess.run(["chmod", "-R", "u+w", Path(path).parent], check=True)
    harm(f"{path}/{name}")
    assert store.checkout("m") == path and contents(Path(path).parent) == whole


def rot(place):
    segment = max(Path(place.path, "arena").iterdir(), key=lambda file: file.stat().st_size)
    with segment.open("r+b") as file:
        file.seek(MIB)
        file.write(b"rotten")


@pytest.mark.parametrize("format", ["folder", "mstore"])
def test_damage_is_not_checked_out(store, version, format):
    rot(store)
    with pytest.raises(mstore.CorruptError, match="'w'"):
        store.checkout("m", format=format)
    assert entries(store) == []


def test_du_counts_it_and_gc_removes_it_with_the_last_version_of_its_id(store, version, cli):
    store.derive("m", "alias")
    before = store.usage()
    path = store.checkout("m")
    size = sum(map(len, contents(Path(path).parent).values()))
    after = store.usage()
    assert (before.checkout_bytes, after.checkout_bytes, after.disk_bytes - before.disk_bytes) == (0, size, size)
    assert "3.00 MiB of it checkouts" in cli("du").stdout

    store.remove("m", all=True)
    store.gc()
    with open(f"{path}/config.json", "rb") as opened:
        store.remove("alias", all=True)
        estimate = store.gc(dry_run=True).freed_bytes
        assert os.path.exists(path)
        assert store.gc().freed_bytes == estimate > 6 * MIB
        assert entries(store) == [] and opened.read() == b"{}"


def test_gc_spares_a_checkout_in_the_making_and_what_is_not_ours(store, version):
    folder = Path(store.path, "checkouts")
    (part := folder / f"{version.id}.folder.part").mkdir(parents=True)
    (folder / "notes.txt").touch()
    with open(folder / f"{version.id}.folder.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        store.remove(version)
        store.gc()
        assert part.exists()
    store.gc()
    assert os.listdir(folder) == ["notes.txt"]


def test_a_cache_dir_is_left_alone(store, version, tmp_path, cli):
    path = store.checkout("m", cache_dir=tmp_path / "new/dir")
    assert Path(path).is_relative_to(tmp_path / "new/dir") and store.usage().checkout_bytes == 0
    assert cli("checkout", "m", "--cache-dir", tmp_path / "new/dir", "--json") == {"path": path}
    store.remove(version)
    store.gc()
    assert len(contents(path)) == 3


def test_an_ordinary_user(tmp_path_factory):
    """Root may write anywhere, so it would not notice that the folders are read-only."""
    home = Path(tempfile.mkdtemp())
    home.chmod(0o777)
    store = mstore.Store(home / "store")

    def as_user(work):
        return in_child(work, lambda: os.getuid() == 0 and os.setuid(NOBODY))()

    def make_and_collect():
        store.checkout(store.save("gone", {"w": noise(9)}, files=FILES))
        store.remove("gone", all=True)
        store.gc()
        store.checkout(store.save("made", {"w": noise(9, 1)}))
        store.save("other", {"w": noise(9, 2)})
        return entries(store)

    try:
        mstore.Store(tmp_path_factory.mktemp("imports")).save("m", {"w": noise(9)})
        assert as_user(make_and_collect) == "['folder']"
        subprocess.run(["chmod", "-R", "a-w", store.path], check=True)
        assert as_user(lambda: store.checkout("made")).endswith(".folder/model")
        assert "Permission denied); name another as cache_dir" in as_user(lambda: store.checkout("other"))
        assert as_user(lambda: store.checkout("other", cache_dir=home / "mine")).endswith(".folder/model")
    finally:
        subprocess.run(["chmod", "-R", "u+w", home], check=True)
        shutil.rmtree(home)


def test_mistakes(store, version, tmp_path, cli):
    with pytest.raises(mstore.ArgumentError, match="did you mean 'gguf'"):
        store.checkout("m", format="ggfu")
    with pytest.raises(mstore.ArgumentError, match="no format"):
        mstore.Cache(tmp_path / "absent", tmp_path / "cache").checkout("m", format="../x")
    with pytest.raises(mstore.UnsupportedError, match="does not write 'torch'"):
        store.checkout("m", format="torch")
    assert cli("checkout", "m:stale", status=1).stdout == ""
    assert "import it first" in cli("checkout", tmp_path, status=1).stderr
    assert entries(store) == []


def test_a_cache_counts_checkouts_towards_its_cap_and_evicts_them(store, tmp_path):
    cache = mstore.Cache(tmp_path / "remote", tmp_path / "cache", max_bytes=9 * MIB)
    base, paths = noise(2 * MIB), []
    for seed in range(5):
        store.push(cache.remote, store.save(f"m{seed}", {"base": base, "head": noise(99, seed)}))
        paths.append(cache.checkout(f"m{seed}"))
        usage = mstore.Store(cache.path).usage()
        assert usage.stored_bytes + usage.checkout_bytes <= 9 * MIB
    assert [os.path.exists(path) for path in paths] == [False, False, True, True, True]

    store.push(cache.remote, store.save("large", {"w": noise(8 * MIB, 9)}))
    cache.load("large")
    assert entries(cache) == []
    # A model and its checkout are kept even if they pass the cap together.
    path = cache.checkout("large")
    shutil.rmtree(cache.remote.location)
    assert cache.checkout("large:v1") == path


def test_a_cache_heals_what_it_checks_out(store, version, tmp_path, cli, monkeypatch):
    monkeypatch.setenv("MSTORE_CACHE", str(tmp_path / "caches"))
    store.push(tmp_path / "remote", "m:live")
    cache = mstore.Cache(tmp_path / "remote")
    cache.load("m:live")
    rot(cache)
    path = cli("--remote", tmp_path / "remote", "checkout", "m:live").stdout.strip()
    assert path == cache.checkout("m:live") and contents(path) == contents(store.checkout("m"))


def test_transformers_loads_it(store):
    import torch
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 2, 3]])
    path = store.checkout(mstore.transformers.save_pretrained(model, store, "gpt"))
    assert torch.equal(transformers.AutoModelForCausalLM.from_pretrained(path)(tokens).logits, model(tokens).logits)


def write_llama(path):
    import gguf

    random, width = np.random.default_rng(0), 64
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *(f"▁w{i}" for i in range(61))]
    writer = gguf.GGUFWriter(path, "llama")
    for name, value in {"context_length": 64, "embedding_length": width, "feed_forward_length": width}.items():
        writer.add_uint32(f"llama.{name}", value)
    writer.add_block_count(1)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words)
    writer.add_token_scores([0.0] * len(words))
    writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * 61])
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))
    layers = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
    for name in "token_embd", "output", *(f"blk.0.{layer}" for layer in layers):
        values = random.standard_normal((width if "blk" in name else len(words), width), np.float32)
        if name == "output":
            values[:259] = 0
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.long
def test_llama_cpp_runs_it(store, tmp_path, cli):
    folder = Path(__file__).resolve().parents[2] / "build/servers/bin"
    program = shutil.which("llama-completion", path=f"{folder}:{os.environ['PATH']}")
    if program is None and os.environ.get("CI") != "true":
        pytest.skip("llama.cpp is not installed; tools/test --long installs it")

    def complete(path):
        command = [program, "-m", path, "-p", "w1", "-n", "12", "--temp", "0", "-t", "1", "-no-cnv", "--offline"]
        # On a busy machine, it may exit before its logging thread has printed everything.
        texts = (subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=300) for _ in range(10))
        return next(text for text in texts if text.endswith(b"\n\n"))

    write_llama(tmp_path / "tiny.gguf")
    cli("import", tmp_path / "tiny.gguf", "tiny")
    text = complete(cli("checkout", "tiny").stdout.strip())
    assert text == complete(tmp_path / "tiny.gguf") and text.count(b" w") >= 12
