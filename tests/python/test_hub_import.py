"""`hf://` as the source of an import."""

import io
import json
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from huggingface_hub import snapshot_download
from mock_hub import TOKEN, Hub, Repository

import mstore

pytestmark = pytest.mark.filterwarnings("ignore:skipped in")
MIB = 1 << 20
CONFIG = {"config.json": b"{}"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        monkeypatch.delenv(name)
    served = Hub()
    monkeypatch.setenv("HF_ENDPOINT", served.urls[0])
    monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
    # It also shortens the pauses between retries.
    monkeypatch.setenv("MSTORE_TIMEOUT", "5")
    yield served
    served.close()


def weights(name="w", size=8):
    return safetensors.numpy.save({name: np.frombuffer(np.random.default_rng(size).bytes(size), np.uint8)})


def publish(hub, files=None, name="org/m", **options):
    hub.repositories[name] = Repository(files or CONFIG | {"model.safetensors": weights()}, **options)
    return hub.repositories[name]


def fetched(hub):
    return {path for path, _ in hub.sent}


def litter(store):
    return os.listdir(Path(store.path, "tmp"))


def assert_equals_local_import(store, folder, commit, repository="org/m"):
    store.import_model(folder, "local")
    recorded = {"mstore.hub_repository": repository, "mstore.hub_commit": commit}
    assert store.derive("local", metadata=recorded).id == store.resolve("m").id
    assert litter(store) == []


def index(**shards):
    return json.dumps({"weight_map": shards}).encode()


def onnx_with_data(location):
    tensor = onnx.numpy_helper.from_array(np.ones(4, np.float32), "w")
    onnx.external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [tensor])).SerializeToString()


def npz():
    np.savez(out := io.BytesIO(), w=np.ones(3))
    return out.getvalue()


# What is wanted, what is not, and `select`.
LAYOUTS = {
    "every format": (
        CONFIG | {"model.safetensors": weights(), "a b#?%é.txt": b"", "1_Pooling/config.json": b"[]"},
        "pytorch_model.bin tf_model.h5 model.fp16.safetensors onnx/model.onnx onnx/model_O1.onnx onnx/config.json "
        "openvino/openvino_model.xml original/consolidated.00.pth checkpoint-9/model.safetensors q/m.gguf q/a.txt",
        None,
    ),
    "shards": (
        {"model.safetensors.index.json": index(a="model-1.safetensors", b="b.safetensors")}
        | {"model-1.safetensors": weights("a"), "b.safetensors": weights("b"), "2_Dense/model.safetensors": weights()},
        "consolidated.safetensors pytorch_model.bin.index.json 2_Dense/pytorch_model.bin huge.pt huge.mp4",
        None,
    ),
    "pipeline": (
        {"model_index.json": b"{}", "tokenizer/vocab.json": b"[]"}
        | {f"{part}/diffusion_pytorch_model.safetensors": weights(part) for part in ("unet", "vae")},
        "v1.safetensors ema.safetensors huge.ckpt unet/diffusion_pytorch_model.fp16.safetensors vae_decoder/model.onnx",
        None,
    ),
    "only onnx": (
        CONFIG | {"onnx/model.onnx": onnx_with_data("model.onnx_data"), "onnx/model.onnx_data": bytes(16)},
        "onnx/model_fp16.onnx onnx/model_fp16.onnx_data onnx/model_fp16.onnx_data_1",
        None,
    ),
    "a head and stale shards": (
        CONFIG | {"model.safetensors": weights(), "a_head.safetensors": weights("v")},
        "model-00001-of-00002.safetensors model.safetensors.index.fp16.json model.fp16-00001-of-00002.safetensors",
        None,
    ),
    "no sure weights": (CONFIG | {"voices.npz": npz()}, "flax_model.msgpack", None),
    "selected": (
        CONFIG | {"model.fp16.safetensors": weights()},
        "model.safetensors README.md",
        ["*.fp16.*", "*.json"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_set_of_weights_comes_with_its_companions(hub, store, tmp_path, layout):
    wanted, others, select = LAYOUTS[layout]
    sizes = {name: 65 * MIB for name in others.split() if name.startswith("huge")}
    repository = publish(hub, wanted | {name: name.encode() for name in others.split()}, sizes=sizes)
    store.import_model("hf://org/m", "m", select=select)
    assert fetched(hub) == {name for name, data in wanted.items() if data}
    for name, data in wanted.items():
        (tmp_path / "snapshot" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "snapshot" / name).write_bytes(data)
    assert_equals_local_import(store, tmp_path / "snapshot", repository.commit)


def test_exclude_and_subtree_spare_the_download(hub, store):
    files = {f"{part}/{name}": data for part in ("unet", "vae") for name, data in CONFIG.items()}
    publish(hub, files | {f"{part}/model.safetensors": weights(part) for part in ("unet", "vae")})
    for options, names in ({"exclude": "unet"}, ["vae/vae"]), ({"subtree": "vae"}, ["vae"]):
        hub.sent.clear()
        version = store.import_model("hf://org/m", "m", metadata={"note": 1}, **options)
        assert (list(store.open(version)), fetched(hub)) == (names, {"vae/config.json", "vae/model.safetensors"})
        assert (version.metadata["note"], version.metadata["mstore.hub_repository"]) == (1, "org/m")
    with pytest.raises(mstore.NotFoundError, match="'hf://org/m' matches 'onnx'"):
        store.import_model("hf://org/m", "m", exclude="onnx")


def test_a_tie_that_select_breaks_stays_broken(hub, store):
    publish(hub, {"a.safetensors": weights("a"), "b.safetensors": weights("b")})
    model = store.open(store.import_model("hf://org/m", "m", select=["b.safetensors", "*"]))
    assert (list(model), list(model.files)) == (["b"], ["a.safetensors"])


@pytest.mark.parametrize(
    "names, complaint",
    [
        ("m-Q4.gguf m-Q8.gguf", "several sets of weights: 'm-Q4.gguf', 'm-Q8.gguf'; choose one with select"),
        ("Q4/m.gguf Q8/m.gguf", "several sets of weights"),
        ("tf_model.h5 config.json", "no weights that mstore reads; it has 'tf_model.h5'"),
        ("model.safetensors ../outside.txt", "cannot be a file within a folder"),
        ("model.safetensors /outside.txt", "cannot be a file within a folder"),
        ("model.safetensors " + "n" * 300, "cannot be a file within a folder"),
    ],
)
def test_a_refusal_comes_before_any_download(hub, store, names, complaint):
    publish(hub, dict.fromkeys(names.split(), b"x"))
    with pytest.raises(mstore.FormatError, match=complaint):
        store.import_model("hf://org/m", "m")
    assert hub.sent == []


def test_names_that_collide_and_sizes_that_lie(hub, store):
    publish(hub, {"model.safetensors": weights(), "a": b"1", "a/b": b"2"})
    with pytest.raises(mstore.FormatError, match="as a file and as a folder"):
        store.import_model("hf://org/m", "m")
    publish(hub, {"model.safetensors": bytes(20)}, sizes={"model.safetensors": 10})
    with pytest.raises(mstore.FormatError, match="longer than it is listed"):
        store.import_model("hf://org/m", "m")
    shards = {f"t{i}": f"{i}.safetensors" for i in range(200)}
    files = {name: name.encode() for name in shards.values()}
    publish(hub, files | {"model.safetensors.index.json": index(**shards)}, sizes=dict.fromkeys(files, 1 << 40))
    with pytest.raises(OSError, match="No space left"):
        store.import_model("hf://org/m", "m")


def test_every_spelling_of_an_address(hub, store, cli):
    commit = publish(hub, revisions=("main", "refs/pr/1")).commit
    hub.moved["old"] = "org/m"
    with pytest.warns(mstore.LossWarning, match="skipped in 'hf://org/two': 'tf_model.h5'"):
        publish(hub, {"model.safetensors": weights(), "tf_model.h5": b""}, "org/two")
        store.import_model("hf://org/two", "m")
    for source in Path("hf://org/m"), "hf://org/m@refs/pr/1", f"hf://org/m@{commit}", "hf://old/":
        assert store.import_model(source, "m").metadata["mstore.hub_commit"] == commit
    assert cli("import", "hf://old", "m", "--json")["id"] == store.resolve("m:v5").id
    assert store.import_model("hf://models/org/m@refs%2Fpr%2F1", "m").metadata["mstore.hub_repository"] == "org/m"
    for source in "hf://", "hf://org/m/model.safetensors", "hf://../m", "hf://org/m@", "hf://org/m@../x", "hf://a?b":
        with pytest.raises(mstore.ArgumentError, match="does not name a model on the hub"):
            store.import_model(source, "m")


def test_the_token_goes_to_the_hub_alone(hub, store, tmp_path, monkeypatch):
    publish(hub, closed="private")
    (tmp_path / "home").mkdir()
    for token_file in tmp_path / "home" / "token", tmp_path / "elsewhere":
        token_file.write_text(TOKEN + "\n")
        store.import_model("hf://org/m", "m")
        token_file.write_text("stale")
        monkeypatch.setenv("HF_TOKEN_PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    store.import_model("hf://org/m", "m")
    assert {(at_hub, token) for at_hub, _, token in hub.log} == {(True, f"Bearer {TOKEN}"), (False, None)}


@pytest.mark.parametrize(
    "source, token, error, advice",
    [
        ("org/gated", "", mstore.RemoteError, "is gated .* accept its terms at http://.*/org/gated.* set HF_TOKEN"),
        ("org/gated", "hf_other", mstore.RemoteError, "is gated .* the token in HF_TOKEN"),
        ("org/private", "", mstore.NotFoundError, "does not exist, or is private .* set HF_TOKEN"),
        ("org/missing", "hf_other", mstore.NotFoundError, "check its spelling.* the token in HF_TOKEN"),
        ("org/gated@v9", "", mstore.NotFoundError, "has no branch, tag or commit 'v9'"),
        ("org/gated", "hf_other\nX: y", mstore.ArgumentError, "the token in HF_TOKEN holds a blank"),
    ],
)
def test_a_refusal_says_what_to_do(hub, store, monkeypatch, source, token, error, advice):
    for closed in "gated", "private":
        publish(hub, name=f"org/{closed}", closed=closed)
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(error, match=advice) as raised:
        store.import_model(f"hf://{source}", "m")
    assert "hf_other" not in str(raised.value)


def test_a_rate_limit_is_waited_out_or_explained(hub, store, monkeypatch):
    publish(hub)
    hub.intercept = lambda request: len(hub.log) in (1, 4) and not request.answer(429)
    store.import_model("hf://org/m", "m")
    hub.intercept = lambda request: not request.answer(429)
    monkeypatch.setenv("MSTORE_TIMEOUT", "0.5")
    with pytest.raises(mstore.RemoteError, match=r"429.*wait a few minutes or set HF_TOKEN"):
        store.import_model("hf://org/m", "m")


def test_a_rate_limit_that_names_its_end_is_waited_out_unless_that_is_far(hub, store, capfd):
    publish(hub)
    hub.intercept = lambda request: len(hub.log) == 3 and not request.answer(429, RateLimit='"resolvers";r=0;t=1')
    store.import_model("hf://org/m", "m")
    assert "limits the rate of requests; waiting 1 s" in capfd.readouterr().err
    hub.log.clear()
    hub.intercept = lambda request: not request.answer(429, RateLimit='"api"; r=0; t=3600')
    with pytest.raises(mstore.RemoteError, match="429"):
        store.import_model("hf://org/m", "m")
    assert len(hub.log) == 1


@pytest.mark.parametrize("harmed", ["config.json", "model.safetensors"])
def test_a_file_with_another_hash_is_refused(hub, store, harmed):
    publish(hub)
    hub.alter = lambda path, data: data[:-1] + b"?" if path == harmed else data
    with pytest.raises(mstore.CorruptError, match=f"'{harmed}' came twice with another hash"):
        store.import_model("hf://org/m", "m")
    assert store.names() == []


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_cut_connections_and_expired_addresses(hub, store, takes_ranges, monkeypatch):
    data = publish(hub, {"model.safetensors": weights(size=9 * MIB)}).files["model.safetensors"]
    monkeypatch.setenv("MSTORE_CONNECTIONS", "1")
    hub.takes_ranges = takes_ranges

    def cut_the_second(_, part):
        if len(hub.sent) != 1:
            return part
        hub.signature = "renewed"
        return part[: 2 * MIB]

    hub.alter = cut_the_second
    store.import_model("hf://org/m", "m")
    assert store.load("m")["w"].tobytes() == data[-9 * MIB :]
    if takes_ranges:
        assert sum(size for _, size in hub.sent) == len(data)
        assert sum(at_hub and "/resolve/" in path for at_hub, path, _ in hub.log) == 2


@pytest.mark.parametrize("stop, then", [(signal.SIGINT, "resume"), (signal.SIGKILL, "resume"), (signal.SIGKILL, "gc")])
def test_a_stopped_download_resumes_or_is_collected(hub, store, monkeypatch, stop, then):
    data = publish(hub, {"model.safetensors": weights(size=9 * MIB)}).files["model.safetensors"]
    monkeypatch.setenv("MSTORE_CONNECTIONS", "1")
    reached, stopped = threading.Event(), threading.Event()
    hub.intercept = lambda _: len(hub.sent) == 2 and (reached.set() or stopped.wait())
    with subprocess.Popen(["mstore", "import", "hf://org/m", "m"]) as process:
        assert reached.wait(60)
        process.send_signal(stop)
    stopped.set()
    hub.sent.clear()
    if then == "gc":
        assert store.gc().freed_bytes >= 8 * MIB
    else:
        store.import_model("hf://org/m", "m")
        assert hub.sent == [("model.safetensors", len(data) - 8 * MIB)]
        assert store.load("m")["w"].tobytes() == data[-9 * MIB :]
    assert litter(store) == []


def test_imports_that_race_all_succeed(hub, store):
    publish(hub, {"model.safetensors": weights(size=5 * MIB)})
    with ThreadPoolExecutor() as pool:
        assert len({v.id for v in pool.map(lambda name: store.import_model("hf://org/m", name), "abc")}) == 1


def test_the_cache_of_huggingface_hub_is_used(hub, store, tmp_path, monkeypatch):
    commit = publish(hub).commit
    folder = snapshot_download("org/m", endpoint=hub.urls[0], cache_dir=tmp_path / "home" / "hub", token=False)
    hub.sent.clear()
    online = store.import_model("hf://org/m", "m")
    assert hub.sent == []
    hub.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert store.import_model("hf://org/m", "m").id == online.id
    assert_equals_local_import(store, folder, commit)
    with pytest.raises(mstore.NotFoundError, match="unset HF_HUB_OFFLINE"):
        store.import_model("hf://org/m@other", "m")
    Path(folder, "config.json").write_text("[]")
    with pytest.raises(mstore.CorruptError, match="fails its hash"):
        store.import_model("hf://org/m", "m")
    assert hub.log == []
    monkeypatch.delenv("HF_HUB_OFFLINE")
    assert store.import_model("hf://org/m", "m").id == online.id
    assert fetched(hub) == {"config.json"}


def test_a_real_model_equals_its_snapshot(store, tmp_path, monkeypatch):
    name = "timm/resnet18.a1_in1k"
    with monkeypatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", str(tmp_path / "empty"))
        store.import_model(f"hf://{name}", "m")
    folder = Path(snapshot_download(name, ignore_patterns="*.bin"))
    assert_equals_local_import(store, folder, folder.name, name)


def test_a_mirror_with_an_old_record_of_the_branch_gives_the_commit_that_it_has(hub, store):
    def old_record(handler):
        if stale := "/revision/" in handler.path:
            handler.answer(200, json.dumps({"sha": "1" * 40}).encode())
        return stale

    repository, hub.intercept = publish(hub), old_record
    assert store.import_model("hf://org/m", "m").metadata["mstore.hub_commit"] == repository.commit
