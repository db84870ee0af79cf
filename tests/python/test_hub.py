"""Real models from the Hugging Face hub."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as hf
from huggingface_hub import hf_hub_download, list_repo_files

from mstore.transformers import from_pretrained, load_tokenizer

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning")
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TEXT = "Memory-mapped weights load at once, and are shared."
SMALL = "sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel


def large(name, auto):
    return pytest.param(name, auto, marks=pytest.mark.long)


@pytest.fixture(autouse=True)
def _free_the_disk(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def snapshot(name):
    # File by file, since a mirror may not list the commit that snapshot_download is told of.
    wanted = [
        file for file in list_repo_files(name) if re.fullmatch(r"[^/]*\.(json|txt|model)|model.safetensors", file)
    ]
    (folder,) = {Path(hf_hub_download(name, file)).parent for file in wanted}
    return folder


@torch.no_grad()
def output(model, tokenizer):
    batch = tokenizer(TEXT, return_tensors="pt")
    extra = {"decoder_input_ids": batch["input_ids"]} if model.config.is_encoder_decoder else {}
    return model(**batch, **extra)[0]


def mapped_share(model, store):
    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if store.path in line]
    sizes = [(p.nbytes, any(low <= p.data_ptr() < high for low, high in ranges)) for p in model.parameters()]
    return sum(size for size, mapped in sizes if mapped) / sum(size for size, _ in sizes)


@pytest.mark.parametrize(
    "name, auto",
    [
        SMALL,
        large("openai-community/gpt2", hf.AutoModelForCausalLM),
        large("google-t5/t5-small", hf.AutoModelForSeq2SeqLM),
        large("google-bert/bert-base-uncased", hf.AutoModelForMaskedLM),
    ],
)
def test_an_imported_model_is_mapped_and_gives_transformers_outputs(store, name, auto):
    folder = snapshot(name)
    store.import_model(folder, name)
    ours, theirs = from_pretrained(store, name), auto.from_pretrained(folder)
    assert type(ours) is type(theirs)
    expected = output(theirs, hf.AutoTokenizer.from_pretrained(folder))
    assert torch.equal(output(ours, load_tokenizer(store, name)), expected)
    print(f"{name}: {mapped_share(ours, store):.4%} mapped")
    assert mapped_share(ours, store) >= 0.99
    if theirs.can_generate():
        assert ours.generation_config == theirs.generation_config


@pytest.mark.parametrize("name, auto", [SMALL, large("distilbert/distilgpt2", hf.AutoModelForCausalLM)])
def test_a_snapshot_goes_in_and_out_unchanged(store, tmp_path, name, auto):
    folder, exported = snapshot(name), tmp_path / "exported"
    store.import_model(folder, name)
    ours, theirs = store.load(name, framework="torch"), safetensors.torch.load_file(folder / "model.safetensors")
    assert ours.keys() == theirs.keys()
    assert all(ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in theirs)

    store.export_model(name, exported)
    before, after = (
        output(auto.from_pretrained(path), hf.AutoTokenizer.from_pretrained(path)) for path in (folder, exported)
    )
    assert torch.equal(before, after)


def test_ten_fine_tunes_cost_one_model_and_what_changed(tmp_path):
    one, changed, stored, as_files = runpy.run_path(str(EXAMPLES / "finetune_last_layer.py"))["run"](tmp_path)
    assert one + 0.95 * changed < stored < 1.05 * one + changed
    assert as_files > 9.9 * one
    shown = re.findall(r"\| (\d+) MB \|", (EXAMPLES.parent / "README.md").read_text())
    assert list(map(int, shown)) == pytest.approx([as_files / 1e6, stored / 1e6], abs=1)
