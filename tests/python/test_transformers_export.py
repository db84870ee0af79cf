"""An export of a saved model is the checkpoint that transformers itself writes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy_models import ARCHITECTURES, assert_same_file, inputs, output, toy
from transformers import conversion_mapping
from transformers import core_model_loading as ops

import mstore
from mstore.transformers import from_pretrained, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.LossWarning", "ignore::mstore.transformers.LoadWarning")
RECIPE, WEIGHTS = "mstore.checkpoint.json", "model.safetensors"
QUICK = ("gpt2", "vit", "mixtral", "nomic_bert")
#: Early releases of transformers 5 lack these, or their conversions.
LATE = dict.fromkeys(("vit", "nomic_bert"), (pytest.mark.needs(transformers="5.27"),))
KINDS = [pytest.param(kind, marks=LATE.get(kind, ()) if kind in QUICK else pytest.mark.long) for kind in ARCHITECTURES]


@pytest.mark.parametrize("kind", KINDS)
def test_every_generation_exports_as_transformers_saves(store, tmp_path, kind):
    model = toy(kind)
    first = save_pretrained(model, store, "m")
    model.save_pretrained(tmp_path / "own")
    imported = from_pretrained(store, store.import_model(tmp_path / "own", "hub"))
    second = save_pretrained(imported, store, "m")
    loaded = from_pretrained(store, second)
    third = save_pretrained(loaded, store, "m")
    assert torch.equal(output(loaded), output(model))
    assert dict(store.open(third).files) == dict(store.open(second).files)
    assert third.id == second.id
    assert set(model.state_dict()) <= set(store.open(first))

    for version in first, second, save_pretrained(from_pretrained(store, first), store, "m"):
        store.export_model(version, tmp_path / version.ref)
        assert sorted(os.listdir(tmp_path / version.ref)) == sorted(os.listdir(tmp_path / "own"))
        assert_same_file(tmp_path / version.ref / WEIGHTS, tmp_path / "own" / WEIGHTS)
    assert safe_open(tmp_path / first.ref / WEIGHTS, "pt").metadata() == {"format": "pt"}
    loaded.save_pretrained(tmp_path / "again")
    assert_same_file(tmp_path / "again" / WEIGHTS, tmp_path / "own" / WEIGHTS)


def llava_as_published(store, folder):
    """transformers writes the vision tower's old prefix only for a model that was loaded with it."""
    toy("llava").save_pretrained(folder)
    tensors = load_file(folder / WEIGHTS)
    old = {name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in tensors.items()}
    save_file(old, folder / WEIGHTS, {"format": "pt"})
    return from_pretrained(store, store.import_model(folder, "published"))


@pytest.mark.long
def test_a_checkpoints_own_prefix_is_handed_down(store, tmp_path):
    model = llava_as_published(store, tmp_path / "hub")
    for _ in range(2):
        model = from_pretrained(store, save_pretrained(model, store, "m"))
    store.export_model("m", tmp_path / "out")
    assert_same_file(tmp_path / "out" / WEIGHTS, tmp_path / "hub" / WEIGHTS)


@pytest.mark.long
def test_transformers_4_loads_the_exports(store, tmp_path):
    kinds = [kind for kind in ARCHITECTURES if kind != "nomic_bert"]
    for kind in kinds:
        model = llava_as_published(store, tmp_path / "hub") if kind == "llava" else toy(kind)
        store.export_model(save_pretrained(model, store, kind), tmp_path / kind)
        torch.save((type(model).__name__, inputs(model), output(model)), tmp_path / f"{kind}.pt")
    script = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
# transformers 5 writes these settings where 4 does not look for them, in its own folders too.
settings = {"qwen3_moe": {"num_experts": 3}}
for kind in sys.argv[1:]:
    name, inputs, expected = torch.load(f"{kind}.pt")
    cls = getattr(transformers, name)
    model, outcome = cls.from_pretrained(kind, output_loading_info=True, **settings.get(kind, {}))
    # That one is computed, and transformers 5 no longer writes it.
    faults = [name for names in outcome.values() for name in names if "relative_position_index" not in name]
    if faults or not torch.allclose(model(**inputs)[0], expected, atol=1e-4):
        print(kind, faults[:3])
"""
    packages = Path(__file__).resolve().parents[2] / "build/transformers-4"
    environment = os.environ | {"PYTHONPATH": os.environ.get("MSTORE_TRANSFORMERS_4", str(packages))}
    command = [sys.executable, "-c", script, *kinds]
    assert not subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


def test_every_way_out(store, tmp_path, cli):
    model = toy("mixtral")
    version = save_pretrained(model, store, "m")
    model.save_pretrained(tmp_path / "own")
    store.push(tmp_path / "remote", "m")
    store.export_model("m", tmp_path / "m.mstore")
    assert mstore.open_file(tmp_path / "m.mstore").id == version.id

    cli("export", "m", tmp_path / "command")
    mstore.Remote(tmp_path / "remote").export_model("m", tmp_path / "fetched")
    mstore.convert(tmp_path / "m.mstore", tmp_path / "converted")
    with pytest.warns(mstore.LossWarning, match="config.json"):
        store.export_model("m", tmp_path / WEIGHTS)
    for folder in "command", "fetched", "converted", ".":
        assert_same_file(tmp_path / folder / WEIGHTS, tmp_path / "own" / WEIGHTS)


class Config(hf.PreTrainedConfig):
    model_type = "layouts"
    num_attention_heads = 2


class Layouts(hf.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        # Some are larger than the pieces that a file is written in.
        shapes = {"square": (6, 6), "q": (400, 700), "k": (400, 700), "stack": (3, 700, 400), "woven": (5, 8)}
        for name, shape in shapes.items():
            setattr(self, name, torch.nn.Parameter(torch.rand(shape)))
        self.post_init()


def with_layouts(*conversions):
    conversion_mapping.register_checkpoint_conversion_mapping("layouts", list(conversions), overwrite=True)
    return Layouts(Config())


@pytest.mark.needs(transformers="5.27")
def test_transposed_woven_joined_and_permuted_layouts(store, tmp_path):
    model = with_layouts(
        ops.WeightConverter("square", "square", [ops.Transpose(0, 1)]),
        ops.WeightConverter("qk", ["q", "k"], [ops.Transpose(0, 1), ops.Chunk(dim=0), ops.PermuteForRope()]),
        ops.WeightConverter("layer.*.w", "stack", [ops.MergeModulelist(dim=0), ops.Transpose(1, 2)]),
        ops.WeightConverter("plain", "woven", [ops.Interleave(dim=1)]),
    )
    model._weight_conversions = conversion_mapping.get_checkpoint_conversion_mapping("layouts")
    model.woven.data = torch.rand(8, 5).T
    store.export_model(save_pretrained(model, store, "m"), tmp_path / "out")
    model.save_pretrained(tmp_path / "own")
    assert_same_file(tmp_path / "out" / WEIGHTS, tmp_path / "own" / WEIGHTS)
    assert len(load_file(tmp_path / "out" / WEIGHTS)) == 6
    # The square keeps its name and shape, and must be transposed only when it comes from a checkpoint.
    for ref in "m", store.import_model(tmp_path / "out", "back"):
        torch.testing.assert_close(from_pretrained(store, ref, Layouts).state_dict(), model.state_dict())


def test_a_conversion_that_computes_is_not_guessed_at(store, tmp_path):
    class Negate(ops.ConversionOps):
        reverse_op = property(lambda self: self)

        def convert(self, input_dict, target_patterns, **_):
            return {target_patterns[0]: -next(iter(input_dict.values()))[0]}

    model = with_layouts()
    model._weight_conversions = [ops.WeightConverter("negated", "square", operations=[Negate()])]
    with pytest.warns(mstore.LossWarning, match="computes new values.*in-memory names"):
        store.export_model(save_pretrained(model, store, "m"), tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / WEIGHTS), model.state_dict())


def test_a_derived_version(store, tmp_path):
    model = toy("mixtral", tie_word_embeddings=True)
    version = save_pretrained(model, store, "m")
    fused, embedding = "model.layers.0.mlp.experts.down_proj", model.lm_head.weight.data
    parted = {fused: torch.ones(3, 16, 24), "lm_head.weight": -embedding, "model.embed_tokens.weight": embedding}
    store.export_model(store.derive(version, tensors=parted), tmp_path / "a")
    written = load_file(tmp_path / "a" / WEIGHTS)
    assert written["model.layers.0.block_sparse_moe.experts.2.w2.weight"].eq(1).all()
    assert torch.equal(written["lm_head.weight"], -embedding)

    with pytest.warns(mstore.LossWarning, match="down_proj' changed since.*stored names"):
        store.export_model(store.derive(version, tensors={fused: torch.ones(2, 16, 24)}), tmp_path / "b")
    assert set(load_file(tmp_path / "b" / WEIGHTS)) == set(model.state_dict()) - {"lm_head.weight"}


def view(**changes):
    return {"view": "w", "shape": [2], "strides": [1], "offset": 0} | changes


@pytest.mark.parametrize(
    "step",
    [
        "absent",
        7,
        view(offset=5),
        view(offset=2**62),
        view(strides=[-1]),
        view(strides=[]),
        view(shape=[2**40], strides=[0]),
        view(shape=[2**62, 2**62], strides=[0, 0]),
        {"view": "w"},
        {"join": [], "dim": 0},
        {"join": [view()], "dim": 1},
        {"join": [view(), "w"], "dim": 0},
    ],
)
def test_a_malformed_recipe_is_refused(store, tmp_path, step):
    recipe = {"omitted": [], "tied": {}, "renamed": {}, "shapes": {"w": [2, 3]}, "built": {"x": step}}
    store.save("m", {"w": torch.ones(2, 3)}, files={RECIPE: json.dumps(recipe).encode()})
    with pytest.raises(mstore.FormatError, match=f"cannot follow.*{RECIPE}"):
        store.export_model("m", tmp_path / "out")
    assert not (tmp_path / "out").exists()
