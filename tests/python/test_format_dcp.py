"""The folders and safetensors shards of torch.distributed.checkpoint, whose own writer and reader are the oracle."""

import argparse
import dataclasses
import json
import os
import pickle
import random
import shutil
import subprocess
import sys

import dcp_samples
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from dcp_samples import cut, in_boxes, save, wholes
from test_format_torch import assert_same
from test_format_torch_objects import Calls
from test_hub_import import fetched, hub, publish  # noqa: F401
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import mstore

# ruff: noqa: F811
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
every_mode = pytest.mark.parametrize("mode", ["private", "copy"])
uncounted = pytest.mark.filterwarnings("ignore:.*do not say how many saved it")
SHARD = "shard-{:05}-model-00001-of-00001.safetensors"
WEIGHT = torch.arange(24.0).reshape(4, 6)


@pytest.fixture(scope="module")
def from_ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, dcp_samples.__file__, folder], env=environment, check=True)
    return folder


@pytest.fixture
def copied(from_ranks, tmp_path):
    return lambda name: shutil.copytree(from_ranks / name, tmp_path / name)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "step"


def merged_by_torch(folder, tmp_path):
    dcp_to_torch_save(folder, tmp_path / "merged.pt")
    return torch.load(tmp_path / "merged.pt", weights_only=False)


def in_key_order(tree):
    return {key: in_key_order(tree[key]) for key in sorted(tree)} if isinstance(tree, dict) else tree


def edit_metadata(folder, change):
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def place_of(metadata, name):
    return next(place for index, place in metadata.storage_data.items() if index.fqn == name)


def test_a_job_under_fsdp_and_tensor_parallelism(from_ranks, store, tmp_path):
    loaded = store.load(store.import_model(from_ranks / "trained", "run"))
    expected = merged_by_torch(from_ranks / "trained", tmp_path)
    groups = [tree["optimizer"].pop("param_groups") for tree in (loaded, expected)]
    assert groups[0] == groups[1] and groups[0][0]["betas"] == (0.9, 0.999)
    assert_same(in_key_order(loaded), in_key_order(expected))
    assert loaded["optimizer"]["state"]["1.weight"]["exp_avg"].shape == (5, 8)
    assert not store.open("run").files


@every_mode
@pytest.mark.parametrize("name", ["plain", "inner_safetensors"])
def test_every_placement_gives_the_whole(from_ranks, name, mode):
    assert_same(mstore.load_file(from_ranks / name, mode=mode, verify=True), {"placed": wholes(), "step": 7})


def test_the_id_is_that_of_a_save_whatever_wrote_it(from_ranks, store, folder):
    tree = {"placed": wholes(), "step": 7}
    sources = [
        from_ranks / "plain",
        from_ranks / "plain/.metadata",
        from_ranks / "inner_safetensors",
        save(tree, folder),
    ]
    assert {store.import_model(source, "m").id for source in sources} == {store.save("n", tree).id}


def test_ranks_that_each_wrote_their_own_metadata(copied):
    folder = copied("no_collectives")
    for source, rank in [(folder, 0), (folder / "__2.metadata", 2)]:
        with pytest.warns(mstore.LossWarning, match="ranks saved different values of 'rank';"):
            assert_same(mstore.load_file(source), {"placed": wholes(), "step": 7, "rank": rank})
    for rank in (3, 1):
        (folder / f"__{rank}.metadata").unlink()
        with pytest.raises(mstore.FormatError, match=f"lacks '__{rank}.metadata'"):
            mstore.open_file(folder)


def test_ranks_with_keys_of_their_own_are_counted(copied):
    folder = copied("stages")
    for path in folder.glob("__3*"):
        path.unlink()
    with pytest.warns(mstore.LossWarning, match="has the files of 3 ranks"):
        assert mstore.load_file(folder) == {"0": 0, "1": 1, "2": 2}


def test_values_dtypes_and_layouts(folder, tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    tree = {
        "dtypes": [cut(WEIGHT.to(dtype), [1], [2, 3]) for dtype in dtypes],
        "shapes": {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "turned": WEIGHT.T, "row": WEIGHT[1]},
        "dotted.name": {3: [WEIGHT, None], "größe": (1, WEIGHT)},
        "plain": [None, "text", b"\xff", {1, 2}, argparse.Namespace(lr=0.1)],
        "rng": np.random.RandomState(0).get_state(),
    }
    save(tree, folder)
    loaded, expected = mstore.load_file(folder), merged_by_torch(folder, tmp_path)
    assert list(loaded) == list(tree)
    assert mstore.load_file(folder, framework="numpy", mode="readonly")["dtypes"][2].tolist() == WEIGHT.tolist()
    assert_same(in_key_order(loaded), in_key_order(expected))


def test_an_empty_dict_keeps_its_place_in_a_list(folder):
    assert_same(mstore.load_file(save({"a": [{}, WEIGHT], "b": {}}, folder)), {"a": [None, WEIGHT]})


def test_a_planner_that_does_not_flatten(folder):
    tree = {"w": WEIGHT, "inner": {"v": WEIGHT}}
    assert_same(mstore.load_file(save(tree, folder, planner=dcp.DefaultSavePlanner(flatten_state_dict=False))), tree)


def split_at_random(offsets, sizes, chance, depth):
    axis = chance.randrange(len(sizes))
    if depth == 0 or sizes[axis] == 1:
        return {offsets: sizes}
    at = chance.randrange(1, sizes[axis])

    def changed(numbers, value):
        return (*numbers[:axis], value, *numbers[axis + 1 :])

    before = split_at_random(offsets, changed(sizes, at), chance, depth - 1)
    rest = changed(offsets, offsets[axis] + at), changed(sizes, sizes[axis] - at)
    return before | split_at_random(*rest, chance, depth - 1)


@every_mode
def test_any_boxes_and_any_range_of_them(folder, store, mode):
    chance = random.Random(0)
    shapes = [[chance.randint(1, 6) for _ in range(chance.randint(1, 4))] for _ in range(25)]
    # An import reads these in chunks that begin inside pieces, whose runs are short and long.
    shapes += [[1100, 7, 73], [31, 20011]]
    tensors = [torch.arange(torch.Size(shape).numel(), dtype=torch.int32).reshape(shape) for shape in shapes]
    pieces = [in_boxes(one, split_at_random((0,) * one.dim(), tuple(one.shape), chance, 3)) for one in tensors]
    save({"all": pieces}, folder)
    assert_same(mstore.load_file(folder, mode=mode)["all"], tensors)
    assert_same(store.load(store.import_model(folder, "m"))["all"], tensors)


def test_the_command_converts_a_part_for_other_tools(folder, cli, tmp_path):
    save({"model": {"fc.weight": cut(WEIGHT, [], [3])}, "optimizer": {"step": torch.ones(1)}}, folder)
    shown = cli("inspect", folder, "--json")
    assert (shown["format"], shown["tensors"][0]["shape"]) == ("dcp", [4, 6])
    cli("convert", folder, tmp_path / "m.safetensors", "--subtree", "model")
    assert_same(safetensors.torch.load_file(tmp_path / "m.safetensors"), {"fc.weight": WEIGHT})
    for name in ["m.npz", "m.gguf", "m.onnx", "m.params", "m.mstore", "out/"]:
        cli("convert", folder, f"{tmp_path}/{name}", "--subtree", "model")
        assert [one.tolist() for one in mstore.open_file(tmp_path / name).values()] == [WEIGHT.tolist()]


MEASURED = """
import sys, mstore
def status(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field)) * 1024
before = status("VmRSS")
mstore.convert(sys.argv[1], sys.argv[2], subtree=sys.argv[3] or None)
print(status("VmHWM") - before)
"""


@pytest.mark.parametrize("subtree", ["", "model"])
def test_a_conversion_holds_no_whole_tensor(folder, tmp_path, subtree):
    save({"model": {"w": cut(torch.ones(4096, 4096), [], [1000])}}, folder)
    command = [sys.executable, "-c", MEASURED, folder, tmp_path / "m.safetensors", subtree]
    # The source's 64 MiB are mapped, and a copy would be as much again.
    assert int(subprocess.run(command, capture_output=True, check=True).stdout) < 112 << 20


def test_more_files_than_may_be_open(folder):
    save({"w": cut(torch.arange(300.0), range(1, 300))}, folder, single_file_per_rank=False, sync_files=False)
    program = "import resource as r, sys, mstore; r.setrlimit(r.RLIMIT_NOFILE, (200, 200))\n"
    program += (
        "for mode in 'private', 'copy': print(mstore.load_file(sys.argv[1], framework='numpy', mode=mode)['w'].sum())"
    )
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["44850.0"] * 2, done.stderr


def test_checkpoints_in_subfolders_as_accelerate_leaves_them(folder, store):
    save({"model": {"w": WEIGHT}}, folder / "pytorch_model_fsdp_0")
    save({"optimizer": {"lr": 0.5}}, folder / "optimizer_0")
    for rank in range(2):
        torch.save({"rng": torch.ones(1)}, folder / f"loader_{rank}.pt")
    model = store.open(store.import_model(folder, "m"))
    expected = {"optimizer_0": {"optimizer": {"lr": 0.5}}, "pytorch_model_fsdp_0": {"model": {"w": WEIGHT}}}
    assert_same(model.tree(), expected)
    assert list(model.files) == ["loader_0.pt", "loader_1.pt"]
    assert_same(store.load(store.import_model(folder, "m", subtree="pytorch_model_fsdp_0/model")), {"w": WEIGHT})


def test_a_pickle_beside_the_pieces_is_attached(folder):
    torch.save({"rng": torch.ones(1)}, save({"w": WEIGHT}, folder) / "meta.pt")
    model = mstore.open_file(folder)
    assert (list(model), list(model.files)) == (["w"], ["meta.pt"])


@pytest.mark.parametrize("name", ["model.safetensors", "final.pt"])
def test_beside_other_weights_a_checkpoint_stays_files(folder, store, tmp_path, name):
    save({"moment": WEIGHT}, folder / "optimizer_0")
    (safetensors.torch.save_file if name.startswith("model") else torch.save)({"w": WEIGHT}, folder / name)
    with pytest.warns(mstore.LossWarning, match="for its tensors, name 'optimizer_0/.metadata'"):
        assert list(store.open(store.import_model(folder, "m"))) == ["w"]
    store.export_model("m", tmp_path / "out", format="folder")
    assert_same(merged_by_torch(tmp_path / "out/optimizer_0", tmp_path), {"moment": WEIGHT})
    assert list(store.open(store.import_model(folder, "m", subtree="optimizer_0"))) == ["moment"]


def test_another_programs_metadata_is_attached(folder):
    folder.mkdir()
    (folder / ".metadata").write_text("name: mine")
    torch.save({"w": WEIGHT}, folder / "best.pt")
    assert list(mstore.open_file(folder).files) == [".metadata"]


def test_pieces_of_an_earlier_save_are_skipped(copied):
    folder = save({"w": WEIGHT}, copied("plain"))
    with pytest.warns(mstore.LossWarning, match=r"skipped in .*__0_1.distcp"):
        assert_same(mstore.load_file(folder), {"w": WEIGHT})


def test_nothing_in_a_checkpoint_runs(folder, tmp_path):
    ran = tmp_path / "ran"
    save({"w": WEIGHT, "hook": Calls(os.mkdir, (str(ran),))}, folder)
    edit_metadata(folder, lambda metadata: setattr(metadata, "storage_meta", Calls(os.mkdir, (str(ran),))))
    assert mstore.load_file(folder)["hook"] == mstore.Record("posix.mkdir", (str(ran),))
    assert not ran.exists()


def test_metadata_as_older_releases_pickled_it(folder):
    save({"w": cut(WEIGHT, [2], [])}, folder)

    class Older(pickle.Pickler):
        def reducer_override(self, value):
            if not isinstance(value, dcp.metadata.TensorProperties):
                return NotImplemented
            return type(value), (), {"dtype": value.dtype, "requires_grad": False}

    metadata = pickle.loads((folder / ".metadata").read_bytes())
    del metadata.version, metadata.storage_meta
    for protocol in (2, 3, 5):
        with open(folder / ".metadata", "wb") as file:
            Older(file, protocol).dump(metadata)
        assert_same(mstore.load_file(folder), {"w": WEIGHT})


def chunks(metadata):
    return metadata.state_dict_metadata["w"].chunks


def describe(**fields):
    def change(metadata):
        metadata.state_dict_metadata["w"] = dataclasses.replace(metadata.state_dict_metadata["w"], **fields)

    return change


def relocate(**fields):
    return lambda metadata: vars(place_of(metadata, "w")).update(fields)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda metadata: chunks(metadata).pop(), r"leave a gap at \[2, 3\]"),
        (lambda metadata: chunks(metadata).clear(), "no piece of 'w'"),
        (describe(size=torch.Size([5, 6])), r"leave a gap at \[4, 0\]"),
        (describe(size=torch.Size([3, 6])), "lies outside its shape"),
        (describe(size=torch.Size([2**62, 6])), "impossible shape"),
        (describe(properties=dcp.metadata.TensorProperties(torch.int32)), "it has float32.* which is torch.int32"),
        (lambda metadata: setattr(chunks(metadata)[0], "sizes", torch.Size([1, 3])), r"it has float32\[2, 3\]"),
        (lambda metadata: metadata.storage_data.clear(), "does not say where 'w'"),
        (lambda metadata: metadata.planner_data.update(v=("w", "v")), "clashes with another"),
        (relocate(relative_path="../__0_0.distcp"), "not within its folder"),
        (relocate(relative_path="__9_0.distcp"), "lacks '__9_0.distcp'"),
        (relocate(offset=2**40), "the piece of 'w'"),
        (relocate(offset=-1), "the piece of 'w'"),
        (relocate(offset=0), "over another's bytes|in the archive of|it has a value"),
    ],
)
def test_metadata_that_does_not_fit_its_pieces_is_refused(folder, change, cause):
    edit_metadata(save({"w": cut(WEIGHT, [2], [3]), "v": 1}, folder), change)
    with pytest.raises(mstore.FormatError, match=cause) as refusal:
        mstore.open_file(folder)
    assert str(folder) in str(refusal.value)


def test_pieces_that_overlap_are_refused(folder):
    save({"w": cut(WEIGHT, [2], [])}, folder)

    # The pieces still have as many elements as the whole, so counting them shows nothing.
    def shift(metadata):
        chunks(metadata)[1].offsets = torch.Size([1, 0])
        index = next(index for index in metadata.storage_data if index.offset == (2, 0))
        metadata.storage_data[dcp.metadata.MetadataIndex("w", (1, 0))] = metadata.storage_data.pop(index)

    edit_metadata(folder, shift)
    with pytest.raises(mstore.FormatError, match=r"overlap at \[1, 0\]"):
        mstore.open_file(folder)


def test_a_stream_extension_is_named(folder):
    from torch.testing._internal.distributed.checkpoint_utils import Rot13Example

    with pytest.raises(mstore.UnsupportedError, match=r"extension 'stream.rot13.*dcp_to_torch_save"):
        mstore.open_file(save({"w": WEIGHT}, folder, _extensions=[Rot13Example()]))


def test_files_that_are_missing_or_damaged(folder, store):
    part = save({"w": cut(WEIGHT, [], [3])}, folder) / "__0_0.distcp"
    data, metadata = part.read_bytes(), (folder / ".metadata").read_bytes()
    with pytest.raises(mstore.ArgumentError, match="is left out, and holds pieces"):
        store.import_model(folder, "m", exclude="*.distcp")
    part.write_bytes(data.replace(WEIGHT[3, 3:].numpy().tobytes(), bytes(12)))
    with pytest.raises(mstore.CorruptError, match=r"__0_0.distcp"):
        store.import_model(folder, "m")
    part.write_bytes(data[:-1])
    with pytest.raises(mstore.FormatError, match=r"__0_0.distcp.*'w'"):
        store.import_model(folder, "m")
    for length in (0, 10, len(metadata) - 1):
        (folder / ".metadata").write_bytes(metadata[:length])
        with pytest.raises(mstore.FormatError, match=r"step/\.metadata"):
            store.import_model(folder, "m")
    (folder / ".metadata").unlink()
    with pytest.raises(mstore.FormatError, match=r"no .metadata is with it"):
        store.import_model(folder, "m")
    assert store.names() == []


@pytest.mark.parametrize("other", [torch.zeros(4, 6), torch.zeros(400)], ids=["as long", "longer"])
def test_a_lone_file_of_pieces_is_named(folder, other):
    with pytest.raises(mstore.FormatError, match=r"one rank's part .* name the folder"):
        mstore.open_file(save({"a": WEIGHT, "b": other}, folder) / "__0_0.distcp")


@every_mode
@pytest.mark.parametrize("name", ["shards", "shards_in_halves"])
@uncounted
@pytest.mark.filterwarnings("ignore:.*shards, not 2 for each of 4 ranks")
def test_safetensors_shards_give_whole_tensors(from_ranks, name, mode):
    model = mstore.open_file(from_ranks / name, framework="torch", mode=mode)
    assert_same(model.tree(), in_key_order(wholes()))
    assert model.metadata == {"format": "pt"}


@uncounted
def test_shards_and_their_files_become_a_folder_that_others_load(copied, store, tmp_path):
    (copied("shards") / "config.json").write_text("{}")
    store.export_model(store.import_model(tmp_path / "shards", "m"), tmp_path / "out", format="folder")
    assert sorted(os.listdir(tmp_path / "out")) == ["config.json", "model.safetensors"]
    assert_same(in_key_order(safetensors.torch.load_file(tmp_path / "out/model.safetensors")), in_key_order(wholes()))


@uncounted
def test_values_whose_names_the_writer_lost_hide_no_tensor(from_ranks):
    with pytest.warns(mstore.LossWarning, match="whose names torch did not record; left out: 1"):
        assert_same(mstore.load_file(from_ranks / "shards_and_a_value", framework="torch"), in_key_order(wholes()))


@pytest.mark.parametrize("distributed", [True, False])
def test_such_values_from_one_process(folder, distributed):
    save({"step": 1, "w": WEIGHT}, folder, dcp.HuggingFaceStorageWriter, save_distributed=distributed)
    with pytest.warns(mstore.LossWarning) as caught:
        assert_same(mstore.load_file(folder, framework="torch"), {"w": WEIGHT})
    assert "did not record; left out: 1" in str(caught[0].message)


def test_shards_that_torch_has_consolidated_are_skipped(from_ranks):
    with pytest.warns(mstore.LossWarning, match=r"skipped in .*sharded/shard-00001"):
        assert_same(mstore.load_file(from_ranks / "consolidated", framework="torch"), {"rows": wholes()["rows"]})


def test_a_lone_shard_is_named(copied, store):
    folder = copied("shards")
    for name in (SHARD.format(1), SHARD.format(2)):
        for source, select in [(folder / name, None), (folder, name)]:
            with pytest.warns(mstore.LossWarning, match=r"one rank's shard .* may be pieces"):
                assert store.load(store.import_model(source, "m", select=select))["rows"].shape == (2, 3)
    with pytest.warns(mstore.LossWarning, match="one rank's shard"):
        mstore.open_file((folder / SHARD.format(2)).rename(folder / "renamed.safetensors"))


def test_some_of_the_shards_are_not_taken_for_all(copied, store):
    folder = copied("shards")
    with pytest.raises(mstore.ArgumentError, match=r"shard-00004.* is left out"):
        store.import_model(folder, "m", exclude="shard-00004*")
    (folder / SHARD.format(2)).unlink()
    with pytest.raises(mstore.FormatError, match="leave a gap"):
        store.import_model(folder, "m")


def test_the_last_ranks_are_never_missing_in_silence(copied, store):
    folder = copied("by_rows")
    config, index = folder / "config.json", folder / "model.safetensors.index.json"
    config.write_text('{"vocab_size": 8}')
    with pytest.warns(mstore.LossWarning, match="has the files of 4 ranks .* check that number"):
        assert_same(mstore.load_file(folder, framework="torch"), {"model.embed_tokens.weight": wholes()["rows"]})

    (folder / SHARD.format(4)).unlink()
    with pytest.raises(mstore.FormatError, match=r"have 6 rows of 'model.embed_tokens.weight', .* vocab_size of 8"):
        store.import_model(folder, "m")
    with pytest.warns(mstore.LossWarning, match="has the files of 3 ranks"):
        store.import_model(folder, "m", exclude="config.json")
    for text in "[]", "{", '{"vocab_size": null}':
        config.write_text(text)
        with pytest.warns(mstore.LossWarning, match="has the files of 3 ranks"):
            mstore.open_file(folder)

    names = "model.embed_tokens.weight", "lm_head.weight"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(names, "model-00001-of-00001.safetensors")}))
    with pytest.warns(mstore.LossWarning) as caught:
        mstore.open_file(folder)
    assert "lack 'lm_head.weight', which" in str(caught[0].message)


def test_a_file_that_every_rank_overwrote_is_refused(copied, folder):
    # Any rank may have come last. The first one's piece looks like a whole tensor.
    overwritten, name = copied("overwritten"), "model-00001-of-00001.safetensors"
    save({"rows": wholes()["rows"][:2]}, folder, dcp.HuggingFaceStorageWriter)
    assert mstore.open_file(folder)["rows"].shape == (2, 3)
    shutil.copy(folder / name, overwritten / name)
    with pytest.raises(mstore.FormatError, match=r"counts 96 bytes, and its files hold 24, .* save_distributed=True"):
        mstore.open_file(overwritten)


def test_one_ranks_several_shards_are_named(folder):
    options = {"save_distributed": True, "fqn_to_index_mapping": {"a": 1, "b": 2}}
    save({"a": WEIGHT, "b": WEIGHT + 1}, folder, dcp.HuggingFaceStorageWriter, **options)
    with pytest.warns(mstore.LossWarning, match="has the files of 1 rank of"):
        assert list(mstore.open_file(folder)) == ["a", "b"]


def published(hub, folder):
    publish(hub, {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()})
    return "hf://org/m"


@pytest.mark.parametrize("name", ["plain", "shards"])
@uncounted
def test_from_the_hub(from_ranks, hub, store, name):
    source = published(hub, from_ranks / name)
    assert_same(store.load(store.import_model(source, "m")), mstore.load_file(from_ranks / name))


def test_of_several_on_the_hub_only_the_one_that_is_named_comes(folder, hub, store):
    for step in (1, 2):
        save({"step": step, "w": WEIGHT}, folder / f"step-{step}")
    with pytest.raises(mstore.FormatError, match="several sets of weights"):
        store.import_model(published(hub, folder), "m")
    assert store.load(store.import_model("hf://org/m", "m", subtree="step-2"))["step"] == 2
    assert fetched(hub) == {"step-2/.metadata", "step-2/__0_0.distcp"}


def test_beside_other_weights_the_hub_keeps_it(folder, hub, store):
    save({"moment": WEIGHT}, folder / "optimizer_0")
    safetensors.torch.save_file({"w": WEIGHT}, folder / "model.safetensors")
    with pytest.warns(mstore.LossWarning, match=r"skipped in .*__0_0.distcp"):
        store.import_model(published(hub, folder), "m")
    assert fetched(hub) == {"model.safetensors"}
