"""Which of a folder's files are its weights. transformers and diffusers decide."""

import json
import os
import warnings

import numpy as np
import onnx
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import transformers

import mstore
import mstore.transformers

pytestmark = pytest.mark.filterwarnings("ignore:skipped in")
SHARDED = {"max_shard_size": "1KB"}


class Transformers:
    stem, pickled = "model", "pytorch_model"

    @staticmethod
    def new():
        sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))

    @staticmethod
    def load(folder, **options):
        return transformers.LlamaForCausalLM.from_pretrained(folder, **options)


class Diffusers:
    stem = pickled = "diffusion_pytorch_model"

    @staticmethod
    def new():
        import diffusers

        return diffusers.T2IAdapter(1, [4], 1, 1)

    @staticmethod
    def load(folder, **options):
        import diffusers

        return diffusers.T2IAdapter.from_pretrained(folder, **options)


def stray(path):
    safetensors.torch.save_file({"v": torch.rand(2)}, path)


def pickled(library, folder, variant=""):
    model = library.new()
    model.save_pretrained(folder)
    (folder / f"{library.stem}.safetensors").unlink()
    torch.save(dict(model.state_dict()), folder / f"{library.pickled}{variant}.bin")


def edit_index(library, folder, change):
    library.new().save_pretrained(folder, **SHARDED)
    path = folder / f"{library.stem}.safetensors.index.json"
    index = json.loads(path.read_text())
    change(index["weight_map"])
    path.write_text(json.dumps(index))


def one_file_beside_shards(library, folder):
    library.new().save_pretrained(folder, **SHARDED)
    safetensors.torch.save_file(library.new().state_dict(), folder / f"{library.stem}.safetensors", {"format": "pt"})


def variant_beside_the_default(library, folder):
    library.new().save_pretrained(folder, variant="fp16", **SHARDED)
    library.new().save_pretrained(folder, variant="ema")
    library.new().save_pretrained(folder)


def variant_beside_a_pickle(library, folder):
    pickled(library, folder)
    library.new().save_pretrained(folder, variant="fp16")


def only_a_sharded_variant(library, folder):
    library.new().save_pretrained(folder, variant="fp16", **SHARDED)
    return {"variant": "fp16"}


def only_a_pickled_variant(library, folder):
    pickled(library, folder, ".fp16")
    return {"variant": "fp16"}


def pickle_beside_safetensors(library, folder):
    pickled(library, folder)
    library.new().save_pretrained(folder)


def pickle_beside_a_head(library, folder):
    pickled(library, folder)
    stray(folder / "a_head.safetensors")


def stale_index(library, folder):
    library.new().save_pretrained(folder, **SHARDED)
    library.new().save_pretrained(folder)


def index_omits_a_tensor(library, folder):
    edit_index(library, folder, lambda shards: shards.pop("model.layers.0.self_attn.k_proj.weight"))


def index_lists_a_dropped_tensor(library, folder):
    edit_index(library, folder, lambda shards: shards.update(gone=min(shards.values())))


def index_swaps_two_shards(library, folder):
    def swap(shards):
        first, last = min(shards.values()), max(shards.values())
        shards.update({name: {first: last, last: first}.get(shard, shard) for name, shard in shards.items()})

    edit_index(library, folder, swap)


def shards_repeat_a_tensor(library, folder):
    library.new().save_pretrained(folder, **SHARDED)
    first, *_, last = sorted(folder.glob("*.safetensors"))
    repeated = {name: tensor + 1 for name, tensor in safetensors.torch.load_file(first).items()}
    safetensors.torch.save_file(safetensors.torch.load(last.read_bytes()) | repeated, last, {"format": "pt"})


def configuration_names_the_file(library, folder):
    library.new().save_pretrained(folder)
    safetensors.torch.save_file(library.new().state_dict(), folder / "other.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"transformers_weights": "other.safetensors"}))


def links_that_lead_nowhere(library, folder):
    pickled(library, folder)
    for name, target in ("latest", "gone"), ("loop", "loop"), (f"{library.stem}.safetensors", "gone"):
        (folder / name).symlink_to(target)


BOTH = [one_file_beside_shards, variant_beside_the_default, only_a_sharded_variant, only_a_pickled_variant]
BOTH += [variant_beside_a_pickle, pickle_beside_safetensors, pickle_beside_a_head, links_that_lead_nowhere]
INDEXES = [index_omits_a_tensor, index_lists_a_dropped_tensor, index_swaps_two_shards, shards_repeat_a_tensor]
LAYOUTS = [(Diffusers, make) for make in BOTH]
LAYOUTS += [(Transformers, make) for make in (*BOTH, *INDEXES, stale_index, configuration_names_the_file)]


@pytest.mark.parametrize("library, make", LAYOUTS, ids=lambda value: value.__name__)
def test_a_folder_and_its_export_give_the_librarys_weights(store, tmp_path, library, make):
    options = make(library, tmp_path / "in") or {}
    expected = library.load(tmp_path / "in", **options).state_dict()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        store.import_model(tmp_path / "in", "m")
    assert any(".index.json' " in str(warning.message) for warning in caught) == (make in INDEXES)
    torch.testing.assert_close(dict(store.load("m", framework="torch")), dict(expected), rtol=0, atol=0)
    for path in store.export_model("m", tmp_path / "out"):
        if path.endswith(".safetensors") and "head" not in path:
            assert safetensors.safe_open(path, "pt").metadata() == {"format": "pt"}
    torch.testing.assert_close(library.load(tmp_path / "out", **options).state_dict(), expected, rtol=0, atol=0)


def test_a_variant_that_rewrote_the_configurations_dtype(store, tmp_path):
    default = Transformers.new()
    default.save_pretrained(tmp_path / "in")
    Transformers.new().half().save_pretrained(tmp_path / "in", variant="fp16")
    store.import_model(tmp_path / "in", "m")
    stored = mstore.transformers.from_pretrained(store, "m")
    torch.testing.assert_close(stored.state_dict(), default.state_dict(), rtol=0, atol=0)
    with pytest.warns(mstore.transformers.LoadWarning, match="copied"):
        cast = mstore.transformers.from_pretrained(store, "m", dtype="auto")
    assert cast.dtype == torch.float16
    torch.testing.assert_close(cast.state_dict(), Transformers.load(tmp_path / "in").state_dict(), rtol=0, atol=0)


def test_a_pipeline_and_one_of_its_components(store, tmp_path):
    import diffusers

    def new():
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [2]}
        unet = diffusers.UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=1, add_attention=False, **blocks)
        return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler())

    new().save_pretrained(tmp_path / "in", variant="fp16")
    new().save_pretrained(tmp_path / "in", **SHARDED)
    expected = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "in").unet.state_dict()
    store.export_model(store.import_model(tmp_path / "in", "m"), tmp_path / "out")
    store.export_model("m", tmp_path / "unet", subtree="unet")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    for unet in pipeline.unet, diffusers.UNet2DModel.from_pretrained(tmp_path / "unet"):
        torch.testing.assert_close(unet.state_dict(), expected, rtol=0, atol=0)


def fill(folder, names):
    """Each weight file holds one tensor, whose name is the file's."""
    mstore.save_file({"w": np.ones(2, np.float32)}, seed := folder.parent / "seed.mstore")
    for name in names.split():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        tensors = {path.name: np.ones(2, np.float32)}
        if name.endswith((".bin", ".pth", ".ckpt")):
            torch.save({path.name: torch.ones(2)}, path)
        elif name.endswith(".onnx"):
            initializers = [onnx.numpy_helper.from_array(tensors[path.name], path.name)]
            model = onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], initializers))
            onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data", size_threshold=0)
        elif name.endswith((".safetensors", ".gguf")):
            mstore.save_file(tensors, seed)
            mstore.convert(seed, path)
        else:
            path.write_text("{}")
    return folder


# The weights, the attached files, and those that are skipped.
FOLDERS = {
    "two models": ("model.safetensors", "model_1.safetensors optimizer.bin reward_model.bin", "pytorch_model.bin"),
    "an adapter": ("adapter_model.safetensors", "adapter_config.json pytorch_model.bin", "adapter_model.bin"),
    "a projector": ("net-Q8_0.gguf", "mmproj-net-BF16.gguf mmproj-net-F16.gguf", ""),
    "onnx": ("net.onnx", "net_head.onnx net_head.onnx_data", "net_int8.onnx"),
    "a snapshot": (
        "model.safetensors 2_Dense/model.safetensors",
        "config.json onnx/config.json loras/a.safetensors loras/b.safetensors",
        "consolidated.safetensors model-Q4_0.gguf tf_model.h5 onnx/model.onnx onnx/model_O1.onnx "
        "original/consolidated.00.pth original/consolidated.01.pth",
    ),
    "a pipeline": (
        "text_encoder/model.safetensors unet/diffusion_pytorch_model.safetensors",
        "model_index.json unet/config.json",
        "ae.safetensors v1.safetensors text_encoder/model.fp16.safetensors unet/diffusion_pytorch_model.non_ema.bin",
    ),
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_further_weights_are_kept_and_copies_are_named(store, tmp_path, layout):
    weights, attached, skipped = FOLDERS[layout]
    folder = fill(tmp_path / "in", " ".join(FOLDERS[layout]).replace("net_head.onnx_data", ""))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = store.open(store.import_model(folder, "m"))
    assert (sorted(model), set(model.files) - {"model.onnx"}) == (sorted(weights.split()), set(attached.split()))
    assert [any(f"'{name}'" in str(w.message) for name in skipped.split()) for w in caught] == [True] * bool(skipped)
    store.export_model("m", tmp_path / "out")
    assert all((tmp_path / "out" / name).read_bytes() == (folder / name).read_bytes() for name in attached.split())


def test_select_breaks_a_tie_and_keeps_the_rest(store, tmp_path):
    folder = fill(tmp_path / "in", "critic.safetensors generator.safetensors notes.json")
    with pytest.raises(mstore.FormatError, match=r"several sets.*'\*' too"):
        store.import_model(folder, "m")
    model = store.open(store.import_model(folder, "m", select=["generator.safetensors", "*"]))
    assert (list(model), list(model.files)) == (["generator.safetensors"], ["critic.safetensors", "notes.json"])


def test_an_export_for_another_runtime_that_never_arrived_is_skipped(tmp_path):
    folder = fill(tmp_path / "in", "model.safetensors onnx/config.json")
    (folder / "onnx" / "model.onnx").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(mstore.LossWarning, match="onnx/model.onnx.*Git LFS pointer"):
        assert list(mstore.open_file(folder)) == ["model.safetensors"]


def test_a_skipped_folder_can_be_asked_for(tmp_path):
    folder = fill(tmp_path / "in", "model.safetensors onnx/model.onnx onnx/model_O1.onnx")
    (folder / "onnx" / "large.txt").write_bytes(large := np.random.default_rng(0).bytes((2 << 20) + 1))
    mstore.convert(folder, tmp_path / "out", subtree="onnx")
    assert [tensor.name for tensor in onnx.load(tmp_path / "out" / "model.onnx").graph.initializer] == ["model.onnx"]
    assert (tmp_path / "out" / "large.txt").read_bytes() == large


def test_a_component_whose_link_leads_nowhere_is_an_error(tmp_path):
    folder = fill(tmp_path / "in", "model_index.json vae/model.safetensors unet/config.json")
    (folder / "unet" / "diffusion_pytorch_model.safetensors").symlink_to("gone")
    with pytest.raises(mstore.NotFoundError, match=r"unet/.*link to a file that is missing"):
        mstore.open_file(folder)


def test_an_index_whose_only_shard_has_the_plain_name_is_kept(store, tmp_path):
    folder = fill(tmp_path / "in", "model.safetensors config.json")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"model.safetensors": "model.safetensors"}}')
    store.export_model(store.import_model(folder, "m"), tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == sorted(os.listdir(folder))


def test_exclude(store, tmp_path, cli):
    folder = fill(tmp_path / "in", "a.safetensors b.safetensors pytorch_model.bin config.json logs/1/x.txt vae/a.gguf")
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {name: name for name in ("a.safetensors", "b.safetensors")}})
    )
    model = store.open(store.import_model(folder, "m", exclude=["*.safetensors", "logs", "vae/"], metadata={"a": [1]}))
    assert (list(model), list(model.files), model.metadata) == (["pytorch_model.bin"], ["config.json"], {"a": [1]})
    assert len(mstore.convert(folder, tmp_path / "out", exclude=["vae", "logs/*", "config.json"])) == 3
    with pytest.raises(mstore.ArgumentError, match=r"'b\.safetensors' is excluded, and is a shard"):
        store.import_model(folder, "m", exclude="b.*")
    with pytest.raises(mstore.ArgumentError, match="is one file"):
        store.import_model(folder / "a.safetensors", "m", exclude="b.*")
    assert "matches '*.onxx'" in cli("import", folder, "m", "--exclude", "*.onxx", "--exclude", "logs", status=1).stderr


def test_select_says_what_it_misses(store, tmp_path):
    folder = fill(tmp_path / "in", "model.safetensors config.json README.md other/config.json")
    with pytest.warns(mstore.LossWarning) as caught:
        store.import_model(folder, "m", select=["model.safetensors", "*.jsn"])
    idle, missed = (str(warning.message) for warning in caught)
    assert "matches '*.jsn'" in idle and ": 'config.json'; select them too" in missed
    store.import_model(folder, "m", select="model.safetensors", exclude="config.json")


def test_an_index_gives_way_only_to_a_copy_or_to_what_is_selected(store, tmp_path):
    folder = fill(tmp_path / "in", "config.json head.safetensors")
    (folder / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a.bin": "a.bin"}}')
    with pytest.raises(mstore.FormatError, match=r"'a\.bin' is missing"):
        mstore.open_file(folder)
    fill(folder, "a.bin model.fp16.safetensors")
    for chosen in "model.fp16.safetensors", "head.safetensors":
        assert list(store.open(store.import_model(folder, "m", select=[chosen, "*.json"]))) == [chosen]
    assert list(store.open(store.import_model(folder, "m", select="*.json"))) == ["a.bin"]


def test_a_configuration_is_read_as_python_reads_it(tmp_path):
    folder = fill(tmp_path / "in", "model.safetensors other.safetensors")
    text = json.dumps({"limit": [float("nan"), float("-inf")], "transformers_weights": "other.safetensors"})
    (folder / "config.json").write_text(text)
    assert list(mstore.open_file(folder)) == ["other.safetensors"]
    (folder / "config.json").write_text(text[:-1] + ",}")
    with pytest.warns(mstore.LossWarning, match=r"config.json.*bad JSON.*is not followed"):
        assert list(mstore.open_file(folder)) == ["model.safetensors"]


def test_weights_with_an_unusual_extension_are_pointed_out(tmp_path):
    (tmp_path / "args.yaml").write_text("lr: 1")
    torch.save({"w": torch.ones(1)}, tmp_path / "model_best.pth.tar")
    with pytest.raises(mstore.FormatError, match=r"'model_best.pth.tar' is a model .* name the file itself"):
        mstore.open_file(tmp_path)


def test_a_subfolder_named_like_a_key_beside_it(tmp_path, store):
    (tmp_path / "in/v").mkdir(parents=True)
    for folder in "in", "in/v":
        stray(tmp_path / folder / "model.safetensors")
    with pytest.raises(mstore.UnsupportedError, match=r"in/v/' has the name of a key .* exclude it"):
        store.import_model(tmp_path / "in", "m")
    assert list(store.load(store.import_model(tmp_path / "in", "m", exclude="v"))) == ["v"]
