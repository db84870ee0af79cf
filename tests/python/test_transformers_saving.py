"""save_pretrained commits a model that loads back, with the files of the version that it came from, or refuses."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from toy_models import assert_same_file, output, tokenizer, toy

import mstore
from mstore.transformers import from_pretrained, load_tokenizer, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning", "error::mstore.LossWarning")
OTHERS = {"README.md", "modules.json", "1_Pooling/config.json", "2_Dense/config.json", "vocab.txt"}


def test_wrappers_leave_no_trace(store):
    model = toy("mixtral")
    plain = save_pretrained(model, store, "m")
    layers = model.model.layers
    layers[0].mlp = torch.compile(layers[0].mlp, backend="eager")
    layers[1] = torch.compile(checkpoint_wrapper(layers[1]), backend="eager")
    layers[0] = checkpoint_wrapper(layers[0])
    for wrapped in model, torch.compile(model, backend="eager"), nn.DataParallel(model):
        assert save_pretrained(wrapped, store, "m").id == plain.id


CHANGES = {
    "lacks 'model.layers.1": lambda model: model.model.layers.pop(1),
    "gained 'model.layers.2": lambda model: model.model.layers.append(copy.deepcopy(model.model.layers[0])),
    r"is \[7, 16\], not \[40, 16\]": lambda model: setattr(model, "lm_head", nn.Linear(16, 7, bias=False)),
    "gained 'lm_head.bias": lambda model: setattr(model, "lm_head", nn.Linear(16, 40)),
    "lacks 'lm_head.weight": lambda model: prune.l1_unstructured(model.lm_head, "weight", 0.5),
    "gained 'lm_head.parametrizations": lambda model: parametrizations.weight_norm(model.lm_head),
    "is a ReLU, not": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "torchao; quantise it by": lambda model: quantize_(model, Int8WeightOnlyConfig()),
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_would_not_load_back_is_refused(store, message):
    model = toy("llama")
    CHANGES[message](model)
    with pytest.raises(mstore.ArgumentError, match=message):
        save_pretrained(model, store, "m")
    assert not store.names()


def test_harmless_changes_are_saved(store):
    model = hf.BertModel(toy("bert").config, add_pooling_layer=False).eval()
    model.resize_token_embeddings(48, mean_resizing=False)
    model.probe = nn.Linear(16, 1)
    model.encoder.layer[0].intermediate.intermediate_act_fn = nn.GELU()
    loaded = from_pretrained(store, save_pretrained(model, store, "m"), add_pooling_layer=False)
    assert torch.equal(output(loaded), output(model))


def test_mixed_dtypes_load_as_they_were(store):
    model = toy("llama").bfloat16()
    model.model.norm.float()
    model.lm_head.float()
    assert torch.equal(output(from_pretrained(store, save_pretrained(model, store, "m"))), output(model))


def test_torchao(store, tmp_path):
    def int8():
        return {"quantization_config": hf.TorchAoConfig(Int8WeightOnlyConfig())}

    toy("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "plain")
    expected = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain", **int8())
    expected.save_pretrained(tmp_path / "own")
    quantized = from_pretrained(store, store.import_model(tmp_path / "plain", "plain"), **int8())
    imported = from_pretrained(store, store.import_model(tmp_path / "own", "own"))
    for i, model in enumerate((quantized, imported)):
        loaded = from_pretrained(store, save_pretrained(model, store, "m"))
        store.export_model("m", tmp_path / f"{i}")
        assert_same_file(tmp_path / f"{i}/model.safetensors", tmp_path / "own/model.safetensors")
        for each in model, loaded, hf.AutoModelForCausalLM.from_pretrained(tmp_path / f"{i}"):
            assert torch.equal(output(each), output(expected))
            assert each.model.layers[0].mlp.up_proj.weight.qdata.dtype == torch.int8


@pytest.fixture
def encoder(store, tmp_path):
    """Imported from a sharded folder that has another library's files, and stale copies of its weights."""
    folder = tmp_path / "hub"
    toy("bert").save_pretrained(folder, max_shard_size="8KB")
    tokenizer().save_pretrained(folder)
    for name in OTHERS:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    (folder / "vocab.txt").write_text("\n".join(sorted(vocabulary := tokenizer().get_vocab(), key=vocabulary.get)))
    save_file({"linear.weight": torch.rand(4, 16)}, folder / "2_Dense/model.safetensors")
    store.import_model(folder, "hub")
    return store.derive("hub", files={"tf_model.h5": b"old", "onnx/config.json": b"{}"})


def test_other_files_and_weights_are_kept(store, tmp_path, encoder):
    model, words = from_pretrained(store, "hub"), load_tokenizer(store, "hub")
    store.remove("hub", all=True)
    store.gc()
    first = save_pretrained(copy.deepcopy(model), store, "m", words)
    elsewhere = mstore.Store(tmp_path / "elsewhere")
    second = save_pretrained(from_pretrained(store, first), elsewhere, "m")
    assert second.id == first.id
    written = {path.removeprefix(f"{tmp_path}/out/") for path in elsewhere.export_model("m", tmp_path / "out")}
    own = {"config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", "2_Dense/model.safetensors"}
    assert written == OTHERS | own
    assert_same_file(tmp_path / "out/2_Dense/model.safetensors", tmp_path / "hub/2_Dense/model.safetensors")


def test_choosing_the_files(store, encoder):
    def saved(model, *tokenizer, **options):
        return set(store.open(save_pretrained(model, store, "m", *tokenizer, **options)).files)

    model = from_pretrained(store, "hub")
    assert not OTHERS & saved(model, base=False)
    assert saved(toy("bert"), base="hub") >= OTHERS
    assert saved(model, files={"README.md": None, "new": b""}) ^ saved(model) == {"README.md", "new"}
    assert OTHERS - saved(model, tokenizer("dog")) == {"vocab.txt"}

    pickled = pickle.dumps(model)
    assert b"mstore." not in pickled and saved(pickle.loads(pickled)) >= OTHERS
    store.remove(encoder)
    with pytest.warns(mstore.LossWarning, match="other files are not kept"):
        saved(pickle.loads(pickled))
