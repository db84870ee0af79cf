"""Models that torchao has quantised."""

import pytest
import torch
import transformers as hf
from torch import nn
from torchao import quantization as ao
from torchao.quantization import qat
from toy_models import assert_same_file, output, toy

import mstore
from mstore.torch import MismatchError, attach
from mstore.transformers import from_pretrained, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning", "error::mstore.LossWarning")


def test_torchao(store, tmp_path):
    def int8():
        return {"quantization_config": hf.TorchAoConfig(ao.Int8WeightOnlyConfig())}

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


METHODS = {
    "int8": ao.Int8WeightOnlyConfig(),
    "int8 in groups": ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(8)),
    "int8 activations": ao.Int8DynamicActivationInt8WeightConfig(),
    "float8": ao.Float8WeightOnlyConfig(),
    "int4": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(8), ao.MappingType.ASYMMETRIC),
    "int4 with int8 activations": ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(8)),
}


@pytest.mark.parametrize("method", METHODS)
def test_torchao_in_place(store, tmp_path, method):
    model = toy("llama", tie_word_embeddings=True)
    ao.quantize_(model, METHODS[method], lambda module, path: isinstance(module, nn.Linear) and "o_proj" not in path)
    loaded = from_pretrained(store, save_pretrained(model, store, "m"))
    store.export_model("m", tmp_path / "out")
    again = from_pretrained(store, save_pretrained(loaded, store, "m"))
    for each in loaded, again, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out"):
        assert torch.equal(output(each), output(model))
    settings = loaded.config.quantization_config
    assert settings.quant_type == METHODS[method] and len(settings.modules_to_not_convert) == 2
    assert model.config.tie_word_embeddings and not hasattr(model.config, "quantization_config")


def test_torchao_in_place_with_a_tied_bias_or_a_head_that_must_stay_tied(store):
    bert, t5, other = toy("bert"), toy("t5"), toy("t5")
    for model in bert, other:
        ao.quantize_(model, METHODS["int8"])
    with pytest.raises(mstore.ArgumentError, match="leaves the head out"):
        save_pretrained(other, store, "m")
    ao.quantize_(t5, METHODS["int8"], lambda module, path: isinstance(module, nn.Linear) and path != "lm_head")
    for model in bert, t5:
        version = save_pretrained(model, store, "m")
        for each in from_pretrained(store, version), type(model).from_pretrained(store.checkout(version)):
            assert torch.equal(output(each), output(model))


def test_torchao_in_place_in_two_ways_must_be_described(store):
    model = toy("llama")
    method = ao.FqnToConfig({"lm_head": METHODS["int8"], "model.layers.0.mlp.up_proj": METHODS["float8"]})
    ao.quantize_(model, method, None)
    with pytest.raises(mstore.ArgumentError, match=r"Float8Tensor and Int8Tensor.*config\.quantization_config"):
        save_pretrained(model, store, "m")
    model.config.quantization_config = hf.TorchAoConfig(method)
    assert torch.equal(output(from_pretrained(store, save_pretrained(model, store, "m"))), output(model))


def test_a_model_prepared_for_training_is_refused(store):
    model, weights = toy("llama"), qat.IntxFakeQuantizeConfig(torch.int4, group_size=8)
    ao.quantize_(model, qat.QATConfig(weight_config=weights, step="prepare"))
    with pytest.raises(mstore.ArgumentError, match="is a FakeQuantizedLinear, not"):
        save_pretrained(model, store, "m")
    assert not store.names()


def test_torchao_takes_only_its_own_tensors():
    def quantized():
        model = nn.Sequential(nn.Linear(8, 8))
        ao.quantize_(model, ao.Int8WeightOnlyConfig())
        return model

    saved, sample = quantized(), torch.ones(8)
    with pytest.raises(MismatchError, match="quantise afterwards"):
        attach(quantized(), nn.Sequential(nn.Linear(8, 8)).state_dict())
    for model in quantized(), nn.Sequential(nn.Linear(8, 8)):
        attach(model, saved.state_dict())
        assert torch.equal(model(sample), saved(sample))
