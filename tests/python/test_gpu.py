"""Loading onto a GPU and saving from one. Each test runs on `fake_gpu`, and on a real one too if there is one."""

import importlib
import os
import threading

import numpy as np
import pytest
import safetensors.torch
import torch
from fake_gpu import Event, FakeGpu, RealGpu, Stream

import mstore
import mstore.torch
from mstore._torch import bus, download, upload

BUFFER, SMALL = 64 << 10, 4 << 10
#: Small enough for little models to go round it many times.
RING = (BUFFER, 3, SMALL, 8 << 10)


def make_gpu(kind, monkeypatch):
    bus._kept_stream.cache_clear()
    monkeypatch.setattr(bus.Bus, "ring", RING)
    yield FakeGpu(monkeypatch) if kind == "fake" else RealGpu()
    bus._kept_stream.cache_clear()


@pytest.fixture(params=["fake", "real"] if torch.cuda.is_available() else ["fake"])
def gpu(request, monkeypatch):
    yield from make_gpu(request.param, monkeypatch)


@pytest.fixture
def fake(monkeypatch):
    yield from make_gpu("fake", monkeypatch)


def bits(tensor):
    plain = tensor.detach().to("cpu").resolve_conj().resolve_neg()
    return plain.clone(memory_format=torch.contiguous_format).as_strided([plain.numel()], [1]).view(torch.uint8)


def differing(tree, expected):
    assert list(tree) == list(expected)
    return [
        name
        for name, want in expected.items()
        if (type(tree[name]), tree[name].dtype, tree[name].shape) != (type(want), want.dtype, want.shape)
        or not torch.equal(bits(tree[name]), bits(want))
    ]


def plain_model():
    torch.manual_seed(0)
    sizes = [7, 40_000, 300, 1, 16_384, 1025, 90_001, 1024, 33]
    return {f"w{i}": torch.rand(size) for i, size in enumerate(sizes * 2)}


def odd_model(device="cpu"):
    """Every way in which tensors can lie, made on the device itself."""
    torch.manual_seed(0)

    def rand(*shape, dtype=torch.float32):
        return (torch.rand(shape) * 100).to(dtype).to(device)

    flat, fused, cube, wide = rand(50_000), rand(100, 300), rand(3, 101, 109), rand(200, 120)
    weight, phases = torch.nn.Parameter(rand(70, 300, dtype=torch.bfloat16)), rand(30, 400, dtype=torch.complex64)
    mixed = rand(64, dtype=torch.uint8)
    return {
        "weight": weight,
        "tied": weight,
        "detached": weight.data,
        "first": flat[:20_000].view(100, 200),
        "second": flat[20_000:30_000].view(100, 100).T,
        "overlapping": flat[25_000:31_000],
        "apart": flat[40_001:],
        "q": fused[:, :100],
        "kv": fused[:, 100:],
        "even": wide[::2],
        "corner": wide[:50, :50],
        "permuted": cube.permute(2, 0, 1),
        "gaps": rand(3, 101, 109)[:, ::2, 1:],
        "column": rand(50, 50)[:, 3],
        "one": rand(5, 5)[2:3, 3],
        "broadcast": rand(300).expand(40, -1),
        "broadcast with gaps": rand(30, 20)[:, 1].expand(7, -1),
        "conjugate": phases.conj(),
        "conjugate again": phases.conj(),
        "negated": rand(40, dtype=torch.complex64).conj().imag,
        "bytes": mixed[3:20],
        "doubles": mixed[16:].view(torch.float64),
        "scalar": rand(),
        "empty": rand(0, 3),
        "flags": rand(1001, dtype=torch.bool),
        "float8": rand(77, 65, dtype=torch.float8_e4m3fn).T,
        # torch has it from 2.8 on.
        "float4": rand(6, 10, dtype=torch.uint8).view(getattr(torch, "float4_e2m1fn_x2", torch.uint8)),
    }


def on_gpu(tree, device="cuda"):
    return {name: tensor.to(device) for name, tensor in tree.items()}


def moved(fake, to_device):
    """Bytes since the last call, all of which must have been asynchronous copies of pinned memory."""
    copies, fake.copies = [copy for copy in fake.copies if copy.to_device == to_device], []
    assert all(copy.is_pinned and copy.is_async for copy in copies)
    return sum(copy.size for copy in copies)


@pytest.mark.parametrize("mode", ["private", "readonly", "copy"])
def test_a_load_keeps_values_ties_and_views(gpu, store, mode):
    version = store.save("m", odd_model())
    tree = store.load("m", device="cuda", mode=mode)
    assert all(tensor.is_cuda for tensor in tree.values())
    assert differing(tree, odd_model()) == []
    assert tree["tied"] is tree["weight"] and tree["detached"].data_ptr() == tree["weight"].data_ptr()
    assert tree["second"].data_ptr() == tree["first"].data_ptr() + 80_000
    assert tree["kv"].data_ptr() == tree["q"].data_ptr() + 400 and tree["broadcast"].stride() == (0, 1)
    assert store.save("again", tree).id == version.id


def test_a_model_has_the_same_id_from_the_gpu(gpu, store, tmp_path):
    version = store.save("m", odd_model("cuda"))
    assert differing(store.load("m"), odd_model()) == []
    assert version.id == store.save("cpu", odd_model()).id == mstore.save_file(odd_model("cuda"), tmp_path / "m.mstore")
    mixed = odd_model("cuda") | {"on the cpu": torch.ones(3), "step": 7}
    assert store.save("mixed", mixed).id == store.save("cpu", odd_model() | {"on the cpu": torch.ones(3), "step": 7}).id


def test_the_ring_at_its_real_size(gpu, store, monkeypatch):
    monkeypatch.setattr(bus.Bus, "ring", None)
    numbers = torch.arange(5 << 20 if gpu.is_fake else 100 << 20, dtype=torch.int32)
    tree = {"a": numbers, "b": numbers[:70_001] + 1} | {str(i): numbers[: i + 1] * 3 for i in range(300)}
    version = store.save("m", tree)
    loaded = store.load("m", device="cuda")
    assert differing(loaded, tree) == [] and store.save("again", loaded).id == version.id


@pytest.mark.parametrize("direction", ["load", "save"])
def test_the_fake_notices_a_buffer_that_is_reused_too_early(fake, store, monkeypatch, direction):
    store.save("m", plain_model())
    monkeypatch.setattr(Event, "synchronize", lambda event: None)
    tree = store.load("m", device="cuda") if direction == "load" else store.load(store.save("m", on_gpu(plain_model())))
    fake.synchronize("cuda")
    assert differing(tree, plain_model())


def test_the_fake_notices_a_copy_that_overtakes_the_callers_stream(fake, store, monkeypatch):
    store.save("m", plain_model())
    monkeypatch.setattr(Stream, "wait_stream", lambda stream, other: None)
    assert differing(store.load("m", device="cuda"), plain_model())


def test_a_save_waits_for_the_work_on_every_stream(gpu, store):
    weight = torch.zeros(30_000).to("cuda")
    gpu.write_late(weight, torch.ones(30_000))
    assert store.load(store.save("m", {"w": weight}))["w"].sum() == 30_000


def test_a_load_onto_memory_waits_for_what_still_writes_it(gpu):
    target, ones = torch.zeros(30_000).to("cuda"), torch.ones(30_000).to("cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream("cuda")):
        if not gpu.is_fake:
            torch.cuda._sleep(1_000_000_000)
        target.copy_(ones)
    with gpu.as_current(stream):
        upload.copy_into([(target, torch.full([30_000], 2.0))])
    torch.cuda.synchronize("cuda")
    assert target.to("cpu").unique().tolist() == [2]


def test_each_byte_crosses_once_through_a_few_buffers(fake, store, tmp_path):
    tree = plain_model()
    size = sum(tensor.nbytes for tensor in tree.values())
    store.save("m", tree | {"tied": tree["w1"]})
    loaded = store.load("m", device="cuda")
    assert moved(fake, to_device=True) == size and fake.is_idle() and fake.plainly_moved == 0
    assert list(fake.pinned.values()) == [BUFFER] * 3
    store.save("again", loaded)
    assert moved(fake, to_device=False) == size
    del loaded["tied"]
    mstore.torch.save_file(loaded, tmp_path / "m.safetensors")
    assert len(fake.copies) < 40 and moved(fake, to_device=False) == size
    assert differing({name: safetensors.torch.load_file(tmp_path / "m.safetensors")[name] for name in tree}, tree) == []


def test_small_storages_travel_together_and_stay_apart(fake, store):
    store.save("m", {str(i): torch.full([25], i) for i in range(600)})
    tree = store.load("m", device="cuda")
    assert len(fake.copies) == 2 and moved(fake, to_device=True) == 600 * 200
    assert all(tensor.untyped_storage().nbytes() == 200 and tensor[24] == int(name) for name, tensor in tree.items())
    store.save("again", tree)
    assert len(fake.copies) == 2


def test_only_what_is_selected_moves(fake, store):
    store.save("m", {"model": odd_model()})
    for select, size in ("second", 40_000), ("q", 40_000), ("broadcast", 1200), (["second", "overlapping"], 44_000):
        tree = store.load("m", subtree="model", select=select, device="cuda")
        assert moved(fake, to_device=True) == size
        assert differing(tree, {name: odd_model()[name] for name in tree}) == []
    flat = torch.rand(1 << 20).to("cuda")
    store.save("part", {"a": flat[5:15], "b": flat.view(1024, -1)[1:, 7]})
    assert moved(fake, to_device=False) == 40 + 1023 * 4


def test_a_dtype_is_converted_on_the_way(gpu, store):
    store.save("m", odd_model())
    tree = store.load("m", device="cuda", dtype="float16")
    assert differing(tree, store.load("m", dtype="float16")) == [] and tree["tied"] is tree["weight"]


def test_a_load_maps_nothing_and_keeps_no_copy(fake, store, monkeypatch):
    store.save("m", {"w": torch.rand(1 << 20)})
    maps, exchange = [], bus.Bus.exchange

    def looking(*arguments):
        with open("/proc/self/maps") as listing:
            maps.append(listing.read())
        exchange(*arguments)

    monkeypatch.setattr(bus.Bus, "exchange", looking)
    with mstore.progress(lambda progress: maps.append(progress.activity)):
        store.load("m", device="cuda", mode="copy")
    assert maps and not any(f"{store.path}/arena" in seen or seen == "reading" for seen in maps)


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt", "m.npz", "m.mstore"])
@pytest.mark.parametrize("mode", ["private", "copy"])
def test_a_file_of_any_format(gpu, tmp_path, name, mode):
    tree, path = plain_model(), tmp_path / name
    if name == "m.pt":
        torch.save(tree := tree | {"turned": tree["w1"].view(200, 200).T}, path)
    elif name == "m.npz":
        np.savez_compressed(path, **{key: tensor.numpy().astype(">f4") for key, tensor in tree.items()})
    else:
        mstore.torch.save_file(tree, path)
    loaded = mstore.load_file(path, device="cuda", mode=mode, verify=True)
    assert differing({key: loaded[key] for key in tree}, tree) == [] and loaded["w1"].is_cuda
    with mstore.torch.safe_open(path, "pt", device="cuda", backend="pread" if mode == "copy" else "mmap") as file:
        loaded = file.get_tensors() | {"w6": file.get_tensor("w6"), "part": file.get_slice("w1")[5:20_000:2]}
    assert differing({key: loaded[key] for key in [*tree, "part"]}, tree | {"part": tree["w1"][5:20_000:2]}) == []
    assert all(tensor.is_cuda for tensor in loaded.values())


def test_arrays_with_negative_strides(gpu, store):
    backwards = np.arange(30_000.0).reshape(100, -1)[::-1, ::-1]
    store.save("m", {"a": backwards, "b": backwards})
    tree = store.load("m", device="cuda")
    assert np.array_equal(tree["a"].to("cpu").numpy(), backwards) and tree["a"] is tree["b"]


def test_a_remote_is_fetched_once_in_windows(gpu, store, served_folder, monkeypatch):
    monkeypatch.setattr(bus.Bus, "ring", (1 << 20, 3, SMALL, 256 << 10))
    tree = {"big": torch.rand(2_300_001), "zeros": torch.zeros(600_000), "turned": torch.rand(1100, 1000).T}
    tree |= {str(i): torch.rand(50) for i in range(100)}
    store.push(served_folder.path, store.save("m", tree), compress=False)
    windows, remote = [], mstore.Remote(served_folder.url)
    for window in 1 << 30, 2 << 20:
        monkeypatch.setattr("mstore._place.WINDOW_BYTES", window)
        before = len(served_folder.requests)
        assert differing(remote.load("m", device="cuda"), tree) == []
        windows.append(sum("pack" in request.path for request in served_folder.requests[before:]))
    assert windows[0] < windows[1] < 20
    assert differing(remote.load("m", device="cuda", dtype="float64"), store.load("m", dtype="float64")) == []
    assert differing(mstore.Cache(remote, served_folder.path.parent / "cache").load("m", device="cuda"), tree) == []


def damage(model, name):
    path, offset, _ = model.locate(name)
    os.chmod(path, 0o644)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"damaged!")


def test_verify_refuses_damage_and_a_cache_heals_it(gpu, store, tmp_path):
    store.push(tmp_path / "remote", store.save("m", plain_model()))
    cache = mstore.Cache(tmp_path / "remote", tmp_path / "cache")
    for place in store, cache:
        damage(place.open("m"), "w1")
    with pytest.raises(mstore.CorruptError, match="w1"):
        store.load("m", device="cuda", verify=True)
    assert list(store.load("m", device="cuda", verify=True, select="w6")) == ["w6"]
    assert differing(cache.load("m", device="cuda", verify=True), plain_model()) == []


@pytest.mark.parametrize("failure", [KeyboardInterrupt, torch.cuda.OutOfMemoryError])
@pytest.mark.parametrize("turn", [0, 5])
def test_a_failure_leaves_no_copy_under_way_and_nothing_saved(fake, store, monkeypatch, failure, turn):
    store.save("m", plain_model())
    exchange, turns = bus.Bus.exchange, []

    def failing(*arguments):
        exchange(*arguments)
        turns.append(None)
        if len(turns) > turn:
            turns.clear()
            raise failure("from the device")

    with monkeypatch.context() as patch:
        patch.setattr(bus.Bus, "exchange", failing)
        with pytest.raises(failure, match="from the device"):
            store.load("m", device="cuda")
        assert fake.is_idle()
        with pytest.raises(failure, match="from the device"):
            store.save("other", on_gpu(plain_model()))
    assert store.names() == ["m"] and differing(store.load("m", device="cuda"), plain_model()) == []


def test_one_thread_speaks_to_the_device_during_a_save(fake, store, monkeypatch):
    monkeypatch.setattr(bus.Bus, "ring", (2 << 20, 4, SMALL, 1 << 20))
    store.save("m", {"w": torch.arange(10 << 20, dtype=torch.int32).to("cuda")})
    assert len(fake.copies) == 20 and len(fake.threads) == 1
    assert not os.path.exists(f"/proc/self/task/{fake.threads.pop()}")


def test_a_tree_on_two_devices(fake, store):
    tree = {name: tensor.to(f"cuda:{i % 2}") for i, (name, tensor) in enumerate(plain_model().items())}
    assert store.save("m", tree).id == store.save("cpu", plain_model()).id
    assert {tensor.device.index for tensor in store.load("m", device="cuda:1").values()} == {1}


def test_every_call_that_takes_tensors_takes_those_of_a_gpu(gpu, store):
    tree = plain_model() | {"matrix": torch.rand(300, 200).T}
    there = on_gpu(tree)
    with store.writer("m") as writer:
        for name, tensor in there.items():
            writer.add(name, tensor)
    assert store.resolve("m").id == store.save("cpu", tree).id
    assert store.derive("m", tensors={"w0": there["w1"]}).id == store.derive("cpu", tensors={"w0": tree["w1"]}).id
    assert mstore.torch.save(there) == mstore.torch.save(tree)
    assert store.save("a", mstore.compact(there)).id == store.save("b", mstore.compact(tree)).id
    assert store.save("a", mstore.quantize(there["matrix"])).id == store.save("b", mstore.quantize(tree["matrix"])).id


def test_modes_and_threads_of_the_caller(gpu, store):
    store.save("m", plain_model())
    with torch.inference_mode(), torch.device("meta"):
        tree = store.load("m", device="cuda")
        version = store.save("again", tree)
    assert version.id == store.save("later", tree).id == store.resolve("m").id
    found = []
    threads = [threading.Thread(target=lambda: found.append(store.load("m", device="cuda"))) for _ in range(3)]
    if gpu.is_fake:
        # Its events take a stream's work apart, which is only right while one job has that stream.
        threads = threads[:1]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [differing(each, plain_model()) for each in found] == [[]] * len(threads)


def test_a_freed_storage_is_refused(gpu, store):
    tensor = torch.rand(100).to("cuda")
    tensor.untyped_storage().resize_(0)
    with pytest.raises(mstore.UnsupportedError, match=r"'w'.*freed"):
        store.save("m", {"w": tensor})
    with pytest.raises(mstore.UnsupportedError, match="freed"):
        upload.copy_into([(tensor, torch.rand(100))])


def test_a_device_with_no_streams(store, monkeypatch):
    expected = store.save("cpu", odd_model()).id
    monkeypatch.setattr(bus.Bus, "ring", RING)
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False))
    seen, exchange = [], download._Download.exchange
    monkeypatch.setattr(download._Download, "exchange", lambda *given: seen.append(exchange(*given)))
    assert store.save("m", odd_model()).id == expected and seen


def network():
    torch.manual_seed(0)
    layers = [
        torch.nn.Linear(150, 150),
        torch.nn.BatchNorm1d(150),
        torch.nn.Linear(150, 150),
        torch.nn.Linear(150, 150),
    ]
    layers[3].weight = layers[0].weight
    return torch.nn.Sequential(*layers)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("batch", [1 << 30, 100_000])
def test_attach_fills_a_module_on_the_gpu(gpu, store, monkeypatch, dtype, batch):
    monkeypatch.setattr(upload, "BATCH_BYTES", batch)
    store.save("m", network().state_dict())
    model = network().to(dtype)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = torch.zeros_like(tensor).to("cuda")
    weight, before = model[0].weight, getattr(gpu, "plainly_moved", 0)
    report = mstore.torch.attach(model, store.load("m"))
    assert report.mapped == [] and model[3].weight is model[0].weight is weight
    assert all(tensor.is_cuda for tensor in model.state_dict().values())
    if gpu.is_fake:
        assert gpu.plainly_moved == before and moved(gpu, to_device=True) == 2 * 90_000 + 7 * 600 + 8
    assert differing(model.state_dict(), network().to(dtype).state_dict()) == []


def test_copies_into_tensors_of_any_dtype_and_layout(gpu):
    sources = [torch.rand(300, 200)[:, 50:150], torch.rand(7), torch.rand(90, 80), torch.rand(90, 80), torch.rand(0)]
    flat = torch.zeros(40_000).to("cuda")
    targets = [flat[5:30_005].view(300, 100), flat[-7:], torch.zeros(80, 90).to("cuda").T]
    targets += [torch.zeros(90, 80, dtype=torch.float64).to("cuda"), flat[:0]]
    upload.copy_into([(flat[-7:], torch.ones(7)), *zip(targets, sources, strict=True)])
    assert all(torch.equal(a.to("cpu").float(), b) for a, b in zip(targets, sources, strict=True))
    assert not flat.to("cpu")[:5].any() and not flat.to("cpu")[30_005:-7].any()


@pytest.fixture
def saved(store):
    """Comes before `gpu`, so that no module is imported while torch is patched."""
    import transformers

    import mstore.transformers

    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    mstore.transformers.save_pretrained(model := transformers.LlamaForCausalLM(config), store, "m")
    mstore.transformers.from_pretrained(store, "m", device_map="cpu", use_kernels=False)
    return model


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_from_pretrained_sends_the_weights_through_the_ring(saved, gpu, store, monkeypatch, dtype):
    warmed_after = []
    if gpu.is_fake:
        warm_up = "transformers.modeling_utils.caching_allocator_warmup"
        monkeypatch.setattr(warm_up, lambda *_: warmed_after.append(len(gpu.copies)))
    # transformers would fetch kernels from the hub.
    model = mstore.transformers.from_pretrained(store, "m", device_map="cuda:0", dtype=dtype, use_kernels=False)
    assert (
        all(weight.is_cuda for weight in model.parameters()) and model.lm_head.weight is model.model.embed_tokens.weight
    )
    if gpu.is_fake:
        assert warmed_after == [0] and gpu.plainly_moved < 1000
        assert moved(gpu, to_device=True) == sum(weight.nbytes for weight in saved.parameters())
    assert differing(model.state_dict(), saved.to(dtype or torch.float32).state_dict()) == []


@pytest.fixture(scope="module")
def dcp():
    """Comes before `gpu`, as `saved` does."""
    importlib.import_module("mstore.distributed")
    return importlib.import_module("torch.distributed.checkpoint")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("place", ["store", "remote"])
@pytest.mark.needs(torch="2.7")
def test_the_distributed_writer_and_reader_use_the_ring(dcp, gpu, store, tmp_path, place):
    target = store if place == "store" else mstore.Remote(tmp_path / "remote")
    tree, there = plain_model(), on_gpu(plain_model())
    size = sum(tensor.nbytes for tensor in tree.values())
    for name, each in ("cpu", tree), ("gpu", there):
        each |= {"tied": each["w1"].detach(), "turned": each["w4"].view(128, 128).T}
        dcp.save(each, storage_writer=mstore.distributed.StorageWriter(target, name), no_dist=True)
    assert target.resolve("gpu").id == target.resolve("cpu").id
    if gpu.is_fake:
        # The start of each tensor is also read first, to compare replicas.
        starts = sum(min(tensor.nbytes, 16 << 10) for tensor in tree.values())
        assert len(gpu.copies) < 60 and moved(gpu, to_device=False) == size + 65_536 + starts
    loaded = on_gpu({name: torch.zeros_like(tensor) for name, tensor in tree.items()})
    dcp.load(loaded, storage_reader=mstore.distributed.StorageReader(target, "gpu"), no_dist=True)
    assert differing(loaded, tree) == []
    if gpu.is_fake:
        assert moved(gpu, to_device=True) == size + 160_000 + 65_536


def test_a_checkpointer_snapshots_what_the_gpu_holds_then(gpu, store):
    tree, late = odd_model("cuda"), torch.zeros(30_000).to("cuda")
    gpu.write_late(late, torch.ones(30_000))
    with mstore.Checkpointer(store, "m") as saver:
        first = saver.save(tree | {"late": late})
        late.fill_(2)
        second = saver.save({"late": late, "larger": torch.ones(2 << 20).to("cuda")})
    assert first.result().id == store.save("cpu", odd_model() | {"late": torch.ones(30_000)}).id
    assert store.load(second.result())["late"].unique().tolist() == [2]


def test_a_checkpointer_pins_its_buffer_once_and_copies_straight_into_it(fake, store):
    tree = on_gpu(plain_model())
    large = sum(tensor.nbytes for tensor in tree.values() if tensor.nbytes > SMALL)
    with mstore.Checkpointer(store, "m") as saver:
        saver.save(plain_model())
        assert fake.registrations == 0
        for _ in range(2):
            saver.save(tree)
            [(start, size)] = fake.registered.items()
            assert sum(copy.size for copy in fake.copies if 0 <= copy.host_address - start < size) == large
            assert moved(fake, to_device=False) == sum(tensor.nbytes for tensor in tree.values()) and fake.is_idle()
        assert fake.registrations == 1
        saver.save(tree | {"larger": torch.ones(2 << 20)})
        assert (fake.registrations, len(fake.registered)) == (2, 1)
    assert fake.registered == {}


def test_a_snapshot_is_right_where_memory_cannot_be_pinned(fake, store):
    fake.register_status = 2
    with mstore.Checkpointer(store, "m") as saver, pytest.warns(mstore.LossWarning, match="could not pin"):
        version = saver.save(on_gpu(plain_model())).result()
    assert version.id == store.save("cpu", plain_model()).id
