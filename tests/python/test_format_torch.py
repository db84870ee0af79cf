import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
import transformers

import mstore

both_containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(actual, expected)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


@pytest.fixture
def saved(tmp_path):
    def save(tree, zipped=True, **options):
        torch.save(tree, tmp_path / "m.pt", _use_new_zipfile_serialization=zipped, **options)
        return tmp_path / "m.pt"

    return save


def rezip(path, changes, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(name, changes.get(name.split("/", 1)[1], data))
    return path


def test_public_files(fixtures):
    paths = sorted((fixtures / "pytorch").glob("*.pt*"))
    assert paths
    for path in paths:
        assert_same(mstore.load_file(path), torch.load(path, map_location="cpu"))


@both_containers
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
def test_a_training_checkpoint(saved, store, zipped, protocol):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(5, 3)).sum().backward()
    optimizer.step()
    tree = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "rng": [torch.get_rng_state(), np.random.RandomState(0).get_state()],
        "plain": [None, True, -1, 70000, -(2**40), 2**70, 0.1, "größe", b"\xff\0a", b"", (), torch.bfloat16],
        "numpy": [np.float32(1.5), np.dtype("i2"), np.arange(6.0).reshape(2, 3).T],
        3: torch.nn.Parameter(torch.ones(2), requires_grad=False),
    }
    path = saved(tree, zipped, pickle_protocol=protocol)
    assert_same(mstore.load_file(path), tree)
    assert_same(store.load(store.import_model(path, "m")), tree)


@both_containers
@pytest.mark.needs(torch="2.8")
def test_every_dtype(saved, zipped):
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 half bfloat16 float double cfloat cdouble"
    dtypes = [getattr(torch, name) for name in [*names.split(), "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]]
    tree = [torch.arange(1, 7).to(dtype)[2:] for dtype in dtypes]
    tree.append(torch.arange(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    for loaded, tensor in zip(mstore.load_file(saved(tree, zipped)), tree, strict=True):
        assert (loaded.dtype, loaded.view(torch.uint8).tolist()) == (tensor.dtype, tensor.view(torch.uint8).tolist())


@both_containers
def test_views_ties_and_lazy_flags(saved, zipped):
    base, waves = torch.arange(24.0).reshape(4, 6), torch.randn(3, dtype=torch.cfloat)
    tree = {"a": base, "tied": base.detach(), "rows": base[1:3], "t": base.T, "step": base[:, ::2], "none": base[4:]}
    tree |= {"wide": torch.ones(1).expand(3, 3), "conj": waves.conj(), "neg": torch._neg_view(torch.ones(2))}
    loaded = mstore.load_file(saved(tree, zipped))
    assert_same(loaded, tree)
    assert loaded["tied"] is loaded["a"]
    assert loaded["rows"].data_ptr() == loaded["a"][1].data_ptr()


def test_a_zip_is_used_in_place(saved):
    path, offset, length = mstore.open_file(saved({"w": torch.arange(4.0)})).locate("w")
    assert np.fromfile(path, np.float32, length // 4, offset=offset).tolist() == [0, 1, 2, 3]


@both_containers
@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantised_tensors_match_a_direct_save(saved, store, zipped):
    dense = torch.eye(4)
    tree = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_csc(), dense.to_sparse_bsr((2, 2))]
    tree += [torch.nn.Parameter(dense.to_sparse()), torch.quantize_per_tensor(dense, 0.1, 3, torch.quint8)]
    tree += [
        torch.quantize_per_channel(dense, torch.rand(4).double() + 1, torch.arange(4), 1, torch.qint8),
        torch.qint8,
    ]
    path = saved(tree, zipped)
    assert_same(mstore.load_file(path), tree)
    assert store.import_model(path, "m").id == store.save("n", tree).id


def test_deflated_and_big_endian_archives(saved):
    tree = {"w": torch.arange(6.0).reshape(2, 3).T}
    assert_same(mstore.load_file(rezip(saved(tree), {}, zipfile.ZIP_DEFLATED)), tree)
    swapped = {"byteorder": b"big", "data/0": np.arange(6, dtype=">f4").tobytes()}
    assert_same(mstore.load_file(rezip(saved(tree), swapped)), tree)
    with pytest.raises(mstore.FormatError, match="byte order is 'bag'"):
        mstore.open_file(rezip(saved(tree), {"byteorder": b"bag"}))


@pytest.mark.needs(torch="2.7")
def test_unchecksummed_archives(saved):
    from torch.utils.serialization import config

    tree = {"w": torch.arange(6.0).reshape(2, 3).T}
    with config.patch({"save.compute_crc32": False}):
        assert_same(mstore.load_file(saved(tree), verify=True), tree)


def test_values_that_become_plainer_are_named(saved):
    tagged = torch.ones(1)
    tagged.note = "lost"
    with pytest.warns(mstore.LossWarning, match="bare storages.*attributes"):
        assert mstore.load_file(saved([tagged, torch.UntypedStorage([7]), bytearray(b"a")])) == [1, 7, b"a"]


def test_a_plain_pickle_is_named(tmp_path):
    (tmp_path / "plain.pt").write_bytes(pickle.dumps({"a": 1}))
    with pytest.raises(mstore.Error, match="Python pickle"):
        mstore.open_file(tmp_path / "plain.pt")


def test_depth_is_bounded(saved):
    with pytest.raises(mstore.UnsupportedError, match="nested deeper"):
        mstore.open_file(rezip(saved(None), {"data.pkl": b"\x80\x02N" + b"\x85" * 100_000 + b"."}))


def test_globals_and_storage_keys_are_bounded(saved):
    globals_ = b"".join(b"cm\nf%d\n" % i for i in range(70_000))
    long_key = b"(U\x07storagectorch\nFloatStorage\nT\x00\x02\0\0" + b"k" * 512 + b"U\x03cpuK\x01tQ"
    for body, cause in [(globals_, "65536 classes"), (long_key, "key of 512 bytes")]:
        with pytest.raises(mstore.Error, match=cause):
            mstore.open_file(rezip(saved(None), {"data.pkl": b"\x80\x02" + body + b"."}))


@both_containers
def test_a_file_cut_short_is_refused(saved, zipped):
    path = saved({"w": torch.ones(50)}, zipped)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(mstore.FormatError, match=f"{path.stat().st_size} bytes.*cut short"):
        mstore.open_file(path)


def test_a_short_storage_and_a_changed_pickle_are_refused(saved):
    with pytest.raises(mstore.FormatError, match="storage '0' has 4 bytes"):
        mstore.open_file(rezip(saved(torch.ones(2)), {"data/0": bytes(4)}))
    path = saved({"weight": torch.ones(2)})
    path.write_bytes(path.read_bytes().replace(b"weight", b"height"))
    with pytest.raises(mstore.FormatError, match="CRC"):
        mstore.open_file(path)


def test_shards_are_exported_as_safetensors_shards(store, tmp_path):
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, n_positions=4, vocab_size=10)
    config.save_pretrained(folder := tmp_path / "in")
    tree = dict(transformers.GPT2Model(config).state_dict())
    shards = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(tree)}
    for shard in set(shards.values()):
        torch.save({name: tree[name] for name in tree if shards[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    assert_same(mstore.load_file(folder), tree)

    written = store.export_model(store.import_model(folder, "m"), out := tmp_path / "out")
    names = ["config.json", *(f"model-0000{i}-of-00002.safetensors" for i in (1, 2)), "model.safetensors.index.json"]
    assert written == [str(out / name) for name in names]
    assert_same(dict(transformers.GPT2Model.from_pretrained(out).state_dict()), tree)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[::2], torch.conj], ids=["whole", "gaps", "conj"])
def test_a_crc_covers_every_view_and_all_of_a_long_storage(saved, view):
    waves = torch.zeros(2_200_000, dtype=torch.cfloat)
    waves[-2] = 1234.5
    path = saved({"sound": torch.ones(2), "v": view(waves)})
    mstore.open_file(path, verify=True)
    path.write_bytes(path.read_bytes().replace(np.float32(1234.5).tobytes(), b"flip"))
    with pytest.raises(mstore.CorruptError, match=r"cannot read 'v': .*CRC"):
        mstore.open_file(path, verify=True)


def test_views_cannot_expand_a_file_without_bound(saved):
    windows = torch.zeros(1000).as_strided([4] * 20, list(range(2, 22)))
    for view in (windows, torch.ones(1, dtype=torch.cfloat).expand(1 << 40).conj()):
        with pytest.raises(mstore.UnsupportedError, match="views expand to"):
            mstore.open_file(saved(view))
    assert mstore.load_file(saved(torch.ones(1).expand(1 << 40))).shape == (1 << 40,)


def test_a_second_save_into_one_open_file_is_named(tmp_path):
    for zipped in (True, False):
        with (tmp_path / f"{zipped}.pt").open("wb") as file:
            for value in (1.0, 2.0):
                torch.save(torch.tensor(value), file, _use_new_zipfile_serialization=zipped)
    with pytest.raises(mstore.FormatError, match="several archives"):
        mstore.open_file(tmp_path / "True.pt")
    with pytest.warns(mstore.LossWarning, match="only the first save"):
        assert mstore.load_file(tmp_path / "False.pt") == 1


@pytest.mark.long
def test_zip64(saved):
    big = torch.empty((1 << 32) + 64, dtype=torch.uint8)
    big[-1] = 7
    loaded = mstore.load_file(saved({"big": big, "after": torch.arange(3)}), verify=True)
    assert (len(loaded["big"]), loaded["big"][-1], loaded["after"].tolist()) == (len(big), 7, [0, 1, 2])
