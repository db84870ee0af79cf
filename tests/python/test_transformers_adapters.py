"""PEFT's adapters, against PEFT's own saving and loading."""

import json

import peft
import pytest
import torch
import transformers as hf
from toy_models import TOKENS, assert_same_file, output, tokenizer, toy

import mstore
from mstore.torch import MismatchError
from mstore.transformers import from_pretrained, load_adapter, pipeline, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.LossWarning", "ignore::mstore.transformers.LoadWarning")
WEIGHTS = "adapter_model.safetensors"
TASK = {"task_type": "CAUSAL_LM"}
KINDS = {
    "lora": lambda: lora(**TASK),
    "dora": lambda: lora(use_dora=True, modules_to_save=["lm_head"]),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "ia3": lambda: peft.IA3Config(**TASK),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, **TASK),
}


def lora(**options):
    return peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.3)
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


def tuned(store, config=None):
    return trained(peft.get_peft_model(from_pretrained(store, "base"), config or lora()))


@pytest.fixture
def base(store, tmp_path):
    for part in toy("llama"), tokenizer():
        part.save_pretrained(tmp_path / "base")
    store.import_model(tmp_path / "base", "base")
    return lambda: hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


@pytest.mark.parametrize("kind", KINDS)
def test_an_adapter_loads_back_and_exports_as_peft_saves(store, tmp_path, base, kind):
    model = tuned(store, KINDS[kind]())
    version = save_pretrained(model, store, "a")
    on_another = load_adapter(from_pretrained(store, "base"), store, "a")
    store.remove("base", all=True)
    store.gc()
    store.export_model(version, tmp_path / "out")
    model.save_pretrained(tmp_path / "own", save_embedding_layers=False)
    assert_same_file(tmp_path / "out" / WEIGHTS, tmp_path / "own" / WEIGHTS)
    assert_same_file(tmp_path / "out/base/model.safetensors", tmp_path / "base/model.safetensors")
    ours, theirs = (json.loads((tmp_path / name / "adapter_config.json").read_text()) for name in ("out", "own"))
    assert ours | {"target_modules": 0} == theirs | {"target_modules": 0}

    loaded = from_pretrained(store, version)
    assert type(loaded) is type(model)
    for each in loaded, on_another, peft.PeftModel.from_pretrained(base(), tmp_path / "out"):
        torch.testing.assert_close(logits(each), logits(model))
    assert save_pretrained(loaded, store, "a").id == version.id


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_an_adapter_adds_only_its_own_bytes(store, tmp_path, kind):
    toy(kind, hidden_size=64, intermediate_size=256).save_pretrained(tmp_path / "base")
    store.import_model(tmp_path / "base", "base")
    model = tuned(store)
    version = save_pretrained(model, store, "a")
    assert version.bytes_added < model.get_nb_trainable_parameters()[0] * 4 + 6000
    assert torch.equal(logits(from_pretrained(store, version)), logits(model))


def test_a_float32_adapter_with_its_own_tokens_on_a_tied_bfloat16_base(store):
    save_pretrained(toy("llama", tie_word_embeddings=True).bfloat16(), store, "base")
    model = tuned(store, lora(trainable_token_indices=[1, 5]))
    save_pretrained(model, store, "a")
    for loaded in from_pretrained(store, "a"), load_adapter(from_pretrained(store, "base"), store, "a"):
        assert torch.equal(logits(loaded), logits(model))


def test_adapters_inside_a_transformers_model(store, base):
    added = base()
    added.add_adapter(lora(), "mine")
    for model in trained(added), tuned(store).get_base_model():
        assert torch.equal(logits(from_pretrained(store, save_pretrained(model, store, "a"))), logits(model))


def test_several_on_one_mapped_base(store, tmp_path, base):
    models = {name: tuned(store) for name in "abc"}
    save_pretrained(models["a"], store, "a")
    save_pretrained(models["b"], store, "b", base=False)
    models["c"].save_pretrained(tmp_path / "c", save_embedding_layers=False)
    store.import_model(tmp_path / "c", "c")
    store.push(tmp_path / "remote", list(models))
    remote = mstore.Remote(tmp_path / "remote")
    places = dict(zip(models, (remote, store, mstore.Cache(remote, tmp_path / "cache")), strict=True))

    for host in from_pretrained(store, "base"), from_pretrained(store, "a"):
        addresses = {parameter.data_ptr() for parameter in host.parameters()}
        for name, place in places.items():
            assert load_adapter(host, place, name, name) is host
        assert torch.equal(logits(host), logits(models["a"]))
        for name, model in models.items():
            host.set_adapter(name)
            assert torch.equal(logits(host), logits(model))
        assert addresses <= {parameter.data_ptr() for parameter in host.parameters()}
        assert torch.equal(logits(from_pretrained(store, save_pretrained(host, store, "last"))), logits(models["c"]))
    for name in "bc":
        with pytest.raises(mstore.NotFoundError, match=r"without its base, 'base:v1'.*load_adapter"):
            from_pretrained(store, name)
    assert pipeline("text-generation", remote, "a")("a cat", max_new_tokens=1)


def test_a_named_base_must_be_the_adapters(store, base):
    model = trained(peft.get_peft_model(base(), lora()))
    assert torch.equal(logits(from_pretrained(store, save_pretrained(model, store, "a", base="base"))), logits(model))
    with pytest.raises(mstore.ArgumentError, match="not this adapter's base"):
        save_pretrained(model, store, "a", base=save_pretrained(toy("llama"), store, "other"))
    pissa = save_pretrained(tuned(store, KINDS["pissa"]()), store, "pissa")
    with pytest.raises(mstore.ArgumentError, match="cannot share a base"):
        load_adapter(model, store, pissa, "second")
    with pytest.raises(mstore.ArgumentError, match="changed its base's weights"):
        save_pretrained(peft.get_peft_model(base(), KINDS["pissa"]()), store, "a")


def test_one_that_has_trained_a_part_of_the_base_shares_it_with_no_other(store):
    save_pretrained(toy("llama", attention_bias=True), store, "base")
    save_pretrained(plain := tuned(store), store, "plain")
    save_pretrained(tuned(store, lora(bias="all")), store, "biases")
    # PEFT saves the whole head with this one.
    on_head = tuned(store, peft.LoraConfig(r=2, target_modules=["lm_head"]))
    save_pretrained(on_head, store, "same_head")
    on_head.get_base_model().lm_head.base_layer.weight.data *= 2
    save_pretrained(on_head, store, "head")

    host = load_adapter(from_pretrained(store, "base"), store, "plain")
    head = host.lm_head.weight
    writes = head._version
    for name in "biases", "head":
        with pytest.raises(mstore.ArgumentError, match="cannot share a base"):
            load_adapter(host, store, name, name)
        with pytest.raises(mstore.ArgumentError, match="cannot share a base"):
            load_adapter(load_adapter(from_pretrained(store, "base"), store, name), store, "plain", "plain")
    load_adapter(host, store, "same_head", "same_head")
    assert torch.equal(logits(host), logits(plain)) and head._version == writes
    assert torch.equal(logits(load_adapter(from_pretrained(store, "base"), store, "head")), logits(on_head))


@pytest.mark.needs(torch="2.11")  # As torchao does.
def test_a_base_may_be_quantised_in_place_but_not_the_adapter(store, base):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = tuned(store)
    quantize_(model, Int8WeightOnlyConfig(), lambda _, path: path.endswith("up_proj"))
    assert torch.equal(logits(from_pretrained(store, save_pretrained(model, store, "a"))), logits(model))
    quantize_(model, Int8WeightOnlyConfig(), lambda _, path: path.endswith("lora_A.default"))
    with pytest.raises(mstore.ArgumentError, match="itself quantised"):
        save_pretrained(model, store, "a")


def test_merged_and_disabled_adapters(store, base):
    model = tuned(store)
    with model.disable_adapter(), pytest.raises(mstore.ArgumentError, match="disabled"):
        save_pretrained(model, store, "a")
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.set_scale("default", 3)
    with pytest.raises(mstore.ArgumentError, match="rescaled"):
        save_pretrained(model, store, "a")
    model.merge_adapter()
    with pytest.raises(mstore.ArgumentError, match="merge_and_unload"):
        save_pretrained(model, store, "a")
    merged = model.merge_and_unload()
    assert torch.equal(output(from_pretrained(store, save_pretrained(merged, store, "a"))), output(merged))
    assert "tokenizer.json" in store.open("a").files


@pytest.mark.parametrize("change", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(store, base, change):
    save_pretrained(tuned(store), store, "a")
    model = toy("llama", **change)
    before = logits(model)
    with pytest.raises(MismatchError, match="does not fit"):
        load_adapter(model, store, "a")
    assert torch.equal(logits(model), before)
    assert torch.equal(logits(from_pretrained(store, save_pretrained(model, store, "m"))), before)
    fitting = save_pretrained(trained(peft.get_peft_model(toy("llama", **change), lora())), store, "fitting")
    for host in load_adapter(model, store, fitting), from_pretrained(store, fitting):
        before = logits(host)
        with pytest.raises(MismatchError, match="does not fit"):
            load_adapter(host, store, "a", "second")
        assert torch.equal(logits(host), before)
        load_adapter(host, store, fitting, "second").set_adapter("second")
        assert torch.equal(logits(host), before)
    with pytest.raises(mstore.NotFoundError, match="from_pretrained"):
        load_adapter(model, store, "base", "third")


def test_a_peft_that_is_too_old_is_named(store, base, monkeypatch):
    version = save_pretrained(tuned(store), store, "a")
    monkeypatch.setattr(peft, "__version__", "0.9.0")
    with pytest.raises(ImportError, match=r"needs peft 0\.19 or later, not 0\.9\.0"):
        from_pretrained(store, version)
