"""`mstore.diffusers`. What diffusers loads from the folder decides."""

import gc
import json
import os
import signal
import tempfile

import diffusers
import pytest
import torch
import transformers
from mapped_memory import Mappings

import mstore
from mstore.diffusers import from_pretrained
from mstore.transformers import LoadWarning

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning")


def unet():
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    return diffusers.UNet2DConditionModel(
        4, block_out_channels=[32], layers_per_block=1, cross_attention_dim=32, **blocks
    )


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Two pipelines that differ only in their U-Nets."""
    folder = tmp_path_factory.mktemp("pipelines")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    vocabulary = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    parts = {
        "vae": diffusers.AutoencoderKL(block_out_channels=[32]),
        "text_encoder": transformers.CLIPTextModel(
            transformers.CLIPTextConfig(vocab_size=4, bos_token_id=0, eos_token_id=1, **sizes)
        ),
        "tokenizer": transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=8),
        "scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
    }
    unchecked = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    for name in "a", "b":
        pipeline = diffusers.StableDiffusionPipeline(unet=unet(), **parts, **unchecked)
        pipeline.save_pretrained(folder / name, max_shard_size="300KB" if name == "b" else None)
    pipeline.to(torch.float16).save_pretrained(folder / "half", variant="fp16")
    return folder


def draw(pipeline):
    seed = torch.Generator().manual_seed(0)
    return pipeline("a b", 8, 8, num_inference_steps=1, generator=seed, output_type="pt").images


def same_weights(ours, theirs):
    for name in "unet", "vae", "text_encoder":
        torch.testing.assert_close(*(getattr(one, name).state_dict() for one in (ours, theirs)), rtol=0, atol=0)


def test_pipelines_are_mapped_and_share_their_common_components(saved, store, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    cache = mstore.Cache(tmp_path / "remote", tmp_path / "cache")
    for name in "a", "b":
        store.push(cache.remote, store.import_model(saved / name, name))
    a, b = from_pretrained(cache, "a", verify=True), from_pretrained(cache, "b")
    gc.collect()
    assert list(scratch.glob("mstore*")) == [] and a.name_or_path == "a:v1"
    for ours, name in (a, "a"), (b, "b"):
        theirs = diffusers.DiffusionPipeline.from_pretrained(saved / name)
        assert type(ours) is type(theirs) and torch.equal(draw(ours), draw(theirs))
    mappings = Mappings()
    for name in "unet", "vae", "text_encoder":
        first, second = (mappings.places(getattr(one, name)) for one in (a, b))
        assert first and all(first.values()) and all(second.values()) and (first == second) == (name != "unet")

    before = draw(b)
    a.vae.decoder.conv_in.weight.data.zero_()
    assert torch.equal(draw(b), before)
    b.save_pretrained(tmp_path / "again")
    assert torch.equal(draw(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "again")), before)


def test_no_temporary_folder_is_needed(saved, store, tmp_path, monkeypatch):
    store.import_model(saved / "a", "a")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    same_weights(from_pretrained(store, "a"), diffusers.DiffusionPipeline.from_pretrained(saved / "a"))
    monkeypatch.setattr("mstore._transformers.scratch._SHARED_MEMORY", str(tmp_path / "absent"))
    with pytest.raises(mstore.UnsupportedError, match="set TMPDIR"):
        from_pretrained(store, "a")


def test_the_next_load_removes_what_a_killed_one_left_and_no_more(saved, store, tmp_path, monkeypatch):
    class Stuck(diffusers.AutoencoderKL):
        @classmethod
        def from_pretrained(cls, *_, **__):
            os.kill(os.getpid(), signal.SIGSTOP)

    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    store.import_model(saved / "a/vae", "m")
    if (child := os.fork()) == 0:
        try:
            from_pretrained(store, "m", Stuck)
        finally:
            os._exit(1)
    try:
        os.waitpid(child, os.WUNTRACED)
        from_pretrained(store, "m")
        assert len(list(scratch.glob("mstore*/config.json"))) == 1
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    from_pretrained(store, "m")
    assert list(scratch.glob("mstore*")) == []


@pytest.mark.long
def test_the_stored_dtype_is_kept_and_another_is_a_copy(saved, store):
    store.import_model(saved / "half", "m")
    options = {"variant": "fp16", "dtype": torch.float16}
    same_weights(from_pretrained(store, "m"), diffusers.DiffusionPipeline.from_pretrained(saved / "half", **options))
    options["dtype"] = {"vae": torch.float32, "default": torch.float16}
    with pytest.warns(LoadWarning, match=r"'vae\."):
        ours = from_pretrained(store, "m", **options)
    same_weights(ours, diffusers.DiffusionPipeline.from_pretrained(saved / "half", **options))


@pytest.mark.long
def test_one_component_another_class_and_a_replacement(saved, store):
    store.import_model(saved / "a", "a")
    store.import_model(saved / "b/unet", "unet")
    alone, vae = from_pretrained(store, "unet"), from_pretrained(store, "a", subfolder="vae")
    assert all(Mappings().places(alone).values()) and type(vae) is diffusers.AutoencoderKL and not alone.training
    ours = from_pretrained(store, "a", diffusers.AutoPipelineForImage2Image, unet=alone, vae=vae)
    assert type(ours) is diffusers.StableDiffusionImg2ImgPipeline and ours.unet is alone
    same_weights(ours, diffusers.DiffusionPipeline.from_pretrained(saved / "b"))


def test_refusals_leave_the_libraries_as_they_were(saved, store):
    before = diffusers.models.modeling_utils.load_state_dict, vars(transformers.PreTrainedModel)["from_pretrained"]
    store.import_model(saved / "a", "m")
    index = json.loads((saved / "a/model_index.json").read_text())

    def with_index(**changes):
        return store.derive("m", "other", files={"model_index.json": json.dumps(index | changes).encode()})

    for ref, options, kind, text in [
        (with_index(vae=["this", "s"]), {}, mstore.UnsupportedError, "imports nothing"),
        (with_index(_class_name=["code", "Own"]), {}, mstore.UnsupportedError, "never runs"),
        (store.derive("m", "other", delete="vae"), {}, OSError, "no file named"),
        (store.derive("m", "other", delete="text_encoder"), {}, mstore.FormatError, "no weights in 'text_encoder'"),
        (store.save("other", {}), {}, mstore.NotFoundError, "model_index.json"),
        ("m", {"custom_pipeline": "x"}, mstore.ArgumentError, "never runs"),
        ("m", {"variant": "fp16"}, mstore.ArgumentError, "no variant"),
        ("m", {"dtype": "bf16"}, mstore.ArgumentError, "not a dtype"),
    ]:
        with pytest.raises(kind, match=text):
            from_pretrained(store, ref, **options)
    after = diffusers.models.modeling_utils.load_state_dict, vars(transformers.PreTrainedModel)["from_pretrained"]
    assert after == before
