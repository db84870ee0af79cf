"""save_pretrained commits a model that loads back, with the files of the version that it came from, or refuses."""

import copy
import json
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.utils import parametrizations, prune
from toy_models import assert_same_file, output, tokenizer, toy

import mstore
from mstore.transformers import from_pretrained, load_processor, load_tokenizer, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning", "error::mstore.LossWarning")
OTHERS = {"README.md", "modules.json", "1_Pooling/config.json", "2_Dense/config.json", "vocab.txt"}
OTHERS |= {"value_head.safetensors"}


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
    "is a LayerNorm, not": lambda model: setattr(model.model, "norm", nn.LayerNorm(16, bias=False)),
    "variance_epsilon' is 1e-06, not 0.1": lambda model: setattr(model.config, "rms_norm_eps", 0.1),
    "is_causal' is False, not True": lambda model: setattr(model.model.layers[1].self_attn, "is_causal", False),
}


@pytest.mark.parametrize("message", CHANGES)
def test_what_would_not_load_back_is_refused(store, message):
    model = toy("llama")
    CHANGES[message](model)
    with pytest.raises(mstore.ArgumentError, match=message):
        save_pretrained(model, store, "m")
    assert not store.names()


@pytest.mark.needs(torch="2.4")
def test_harmless_changes_are_saved(store):
    model = hf.BertModel(toy("bert").config, add_pooling_layer=False).eval()
    model.resize_token_embeddings(48, mean_resizing=False)
    model.probe = nn.Linear(16, 1)
    model.encoder.layer[0].intermediate.intermediate_act_fn = nn.GELU()
    loaded = from_pretrained(store, save_pretrained(model, store, "m"), add_pooling_layer=False)
    assert torch.equal(output(loaded), output(model))

    model = toy("llama", use_cache=False)
    del model.model.layers[0]
    model.config.num_hidden_layers = 1
    weight, model.model.norm = model.model.norm.weight, nn.RMSNorm(16, model.config.rms_norm_eps)
    model.model.norm.weight = weight
    torch.testing.assert_close(output(from_pretrained(store, save_pretrained(model, store, "m"))), output(model))


def test_mixed_dtypes_load_as_they_were(store):
    model = toy("llama").bfloat16()
    model.model.norm.float()
    model.lm_head.float()
    save_pretrained(model, store, "m")
    for options in {}, {"dtype": "auto", "use_cache": False}:
        assert torch.equal(output(from_pretrained(store, "m", **options)), output(model))


def test_a_tie_that_the_configuration_denies_is_exported_under_both_names(store, tmp_path):
    model = toy("llama", tie_word_embeddings=False)
    model.lm_head.weight = model.model.embed_tokens.weight
    store.export_model(save_pretrained(model, store, "m"), tmp_path / "out")
    for each in from_pretrained(store, "m"), type(model).from_pretrained(tmp_path / "out"):
        assert torch.equal(output(each), output(model))


def test_no_file_keeps_a_preprocessors_old_settings(store):
    def images(edge):
        return hf.CLIPImageProcessor(size={"shortest_edge": edge})

    save_pretrained(toy("clip"), store, "m", hf.CLIPProcessor(images(16), tokenizer()))
    save_pretrained(from_pretrained(store, "m"), store, "m", images(24))
    assert load_processor(store, "m").image_processor.size["shortest_edge"] == 24
    save_pretrained(from_pretrained(store, "m"), store, "m", hf.CLIPProcessor(images(32), tokenizer()))
    assert json.loads(store.open("m").files["preprocessor_config.json"])["size"] == {"shortest_edge": 32}


@pytest.mark.needs(transformers="5.27")
def test_a_head_in_a_file_that_the_architecture_names(store, tmp_path, monkeypatch):
    monkeypatch.setattr(hf.LlamaConfig, "extra_files", ("head.safetensors",))
    model = toy("llama")
    tensors = model.state_dict()
    head = {"lm_head.weight": tensors.pop("lm_head.weight")}
    model.save_pretrained(tmp_path / "hub", state_dict=tensors)
    save_file(head, tmp_path / "hub/head.safetensors")
    loaded = from_pretrained(store, store.import_model(tmp_path / "hub", "m"))
    assert torch.equal(output(loaded), output(model))
    loaded.lm_head.weight.data += 1
    store.export_model(save_pretrained(loaded, store, "m"), tmp_path / "out")
    assert torch.equal(output(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")), output(loaded))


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
    save_file({"value.weight": torch.rand(1, 16)}, folder / "value_head.safetensors")
    store.import_model(folder, "hub")
    return store.derive("hub", files={"tf_model.h5": b"old", "model.fp16.safetensors": b"", "onnx/config.json": b"{}"})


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
