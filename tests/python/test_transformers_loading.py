"""Options, processors and pipelines, from a store, a cache and a remote, and where nothing can be written."""

import gc
import importlib.util
import json
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from toy_models import output, tokenizer, toy

import mstore
from mstore.transformers import from_pretrained, load_processor, load_tokenizer, pipeline, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning")
PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 255, (20, 24, 3), np.uint8))


@pytest.fixture
def llama(store):
    model = toy("llama")
    save_pretrained(model, store, "m", tokenizer())
    return model


def test_ordinary_options(store, llama):
    downloading = {"local_files_only": True, "token": False, "cache_dir": "/absent", "revision": "main"}
    loading = {"use_safetensors": True, "low_cpu_mem_usage": True, "device_map": "cpu", "trust_remote_code": False}
    for options in downloading, loading, {"config": llama.config}, {"torch_dtype": "auto"}, {"mode": "copy"}:
        assert torch.equal(output(from_pretrained(store, "m", **options)), output(llama))
    assert load_tokenizer(store, "m", **downloading, padding_side="left").padding_side == "left"
    for options in {"revision": "v2"}, {"variant": "fp16"}, {"config": "config.json"}, {"cls": dict}:
        with pytest.raises(mstore.ArgumentError, match=next(iter(options))):
            from_pretrained(store, "m", **options)


def test_options_reach_the_generation_settings(store, llama, tmp_path):
    llama.save_pretrained(tmp_path / "own")
    options = {"eos_token_id": 7, "use_cache": False}
    expected = type(llama).from_pretrained(tmp_path / "own", **options).generation_config
    assert from_pretrained(store, "m", **options).generation_config == expected and expected.eos_token_id == 7


def test_verify_and_mode(store, llama):
    path, offset, _ = store.open("m").locate("lm_head.weight")
    copied = from_pretrained(store, "m", mode="copy", verify=True)
    os.chmod(path, 0o644)
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"rot!")
    assert torch.equal(output(copied), output(llama))
    with pytest.raises(mstore.CorruptError, match="lm_head"):
        from_pretrained(store, "m", verify=True)


OLD_NAMES = {
    "gpt2": lambda name: name.removeprefix("transformer."),
    "bert": lambda name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"),
}
OLD_BUFFERS = {"gpt2": "h.0.attn.bias", "bert": "bert.embeddings.position_ids"}


@pytest.mark.parametrize("kind", OLD_NAMES)
def test_an_old_checkpoints_names_load_mapped(store, tmp_path, kind):
    (model := toy(kind)).save_pretrained(tmp_path / "hub")
    path = tmp_path / "hub/model.safetensors"
    old = {OLD_NAMES[kind](name): tensor.clone() for name, tensor in load_file(path).items()}
    save_file(old | {OLD_BUFFERS[kind]: torch.arange(512)[None]}, path, {"format": "pt"})
    assert torch.equal(output(from_pretrained(store, store.import_model(tmp_path / "hub", "m"))), output(model))


def test_a_subfolder(store, tmp_path):
    model = toy("llama")
    for part in model, tokenizer():
        part.save_pretrained(tmp_path / "hub/text")
    store.import_model(tmp_path / "hub", "m")
    with pytest.raises(mstore.NotFoundError, match=r"pass subfolder, as one of \['text'\]"):
        from_pretrained(store, "m")
    assert torch.equal(output(from_pretrained(store, "m", subfolder="text")), output(model))
    assert load_tokenizer(store, "m", subfolder="text")("cat").input_ids == [2, 6, 3]


def test_advice_for_another_librarys_model(store):
    store.save("m", {"w": torch.ones(1)}, files={"config.json": json.dumps({"pretrained_cfg": {}}).encode()})
    with pytest.raises(mstore.UnsupportedError, match=r"model of timm.*mstore\.torch\.attach"):
        from_pretrained(store, "m")


def test_no_folder_is_needed_and_no_descriptor_is_left(store, llama, tmp_path, monkeypatch):
    def load():
        return pipeline("text-generation", store, "m")("a cat", max_new_tokens=2, do_sample=False)

    expected = load()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    gc.collect()
    before = len(os.listdir("/proc/self/fd"))
    assert load() == expected
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) <= before


def test_a_vocabulary_that_is_read_again_survives_a_fork_and_a_pickle(store, tmp_path):
    words = ["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", "A", "C"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    save_pretrained(toy("llama"), store, "m", hf.EsmTokenizer(tmp_path / "vocab.txt"))
    loaded = load_tokenizer(store, "m")
    if (child := os.fork()) == 0:
        try:
            loaded.save_pretrained(tmp_path / "child")
            del loaded
            gc.collect()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    pickle.loads(pickle.dumps(loaded)).save_pretrained(tmp_path / "parent")
    for folder in tmp_path / "child", tmp_path / "parent", loaded.name_or_path:
        assert hf.AutoTokenizer.from_pretrained(folder)("AC").input_ids == [0, 5, 6, 2]


def text():
    return "fill-mask", toy("bert"), tokenizer(), "a [MASK] cat", {}


def image():
    return "image-classification", toy("vit"), hf.ViTImageProcessor(size={"height": 16, "width": 16}), PICTURE, {}


def text_and_image():
    images = hf.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
    both = hf.CLIPProcessor(images, tokenizer())
    return "zero-shot-image-classification", toy("clip"), both, PICTURE, {"candidate_labels": ["a", "cat"]}


def speech():
    sizes = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}
    sizes |= {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    model = hf.Wav2Vec2ForSequenceClassification(hf.Wav2Vec2Config(**sizes, num_conv_pos_embeddings=4))
    return "audio-classification", model, hf.Wav2Vec2FeatureExtractor(), np.sin(np.arange(400, dtype="f")), {}


@pytest.mark.parametrize("make", [text, image, text_and_image, speech])
def test_processors_and_pipelines(store, tmp_path, make):
    task, model, processor, sample, options = make()
    save_pretrained(model, store, "m", processor)
    for part in model, processor:
        part.save_pretrained(tmp_path / "own")
    rows = hf.pipeline(task, str(tmp_path / "own"))(sample, **options)
    # The last bits depend on how the weights are aligned.
    expected = [row | {"score": pytest.approx(row["score"], rel=1e-4)} for row in rows]
    store.push(tmp_path / "remote", "m")
    remote = mstore.Remote(tmp_path / "remote")
    for place in store, remote, mstore.Cache(remote, tmp_path / "cache"):
        assert pipeline(task, place, "m")(sample, **options) == expected
        assert type(load_processor(place, "m")) is type(processor)


@pytest.mark.needs(transformers="5.27")
def test_images_go_through_torchvision_where_it_is_installed(store):
    save_pretrained(toy("vit"), store, "m", image()[2])
    backend = "torchvision" if importlib.util.find_spec("torchvision") else "pil"
    assert load_processor(store, "m").backend == pipeline(image()[0], store, "m").image_processor.backend == backend
    assert load_processor(store, "m", hf.AutoImageProcessor, backend="pil").backend == "pil"


@pytest.mark.long
def test_with_torchvision():
    (packages,) = (Path(__file__).resolve().parents[2] / "build/torchvision").glob("lib/python3.??/site-packages")
    environment = os.environ | {"PYTHONPATH": f"{packages}:{os.environ.get('PYTHONPATH', packages)}"}
    environment["LD_LIBRARY_PATH"] = str(packages.parents[1])
    script = "import sys, pytest, torchvision; sys.exit(pytest.main(sys.argv[1:]))"
    command = [sys.executable, "-c", script, "-q", __file__, "-k", "processors or torchvision"]
    subprocess.run(command, env=environment, check=True)


def test_a_pipeline_names_what_is_wrong(store):
    save_pretrained(toy("vit"), store, "m")
    with pytest.raises(mstore.NotFoundError, match="give save_pretrained the processor"):
        pipeline("image-classification", store, "m")
    with pytest.raises(mstore.ArgumentError, match="available tasks"):
        pipeline("classify", store, "m")
    with pytest.raises(mstore.ArgumentError, match="task first"):
        pipeline(store, "m", "image-classification")
