"""Architectures of transformers at toy size, with random weights."""

import torch
import transformers as hf
from safetensors.torch import load_file

TOKENS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
TEXT = SIZES | {"vocab_size": 40, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"num_key_value_heads": 2}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
IMAGE = SIZES | {"image_size": 16, "patch_size": 8}
SEQUENCES = {"vocab_size": 40, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
SEQUENCES |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("attention_heads", "ffn_dim")}
LATENT = {"kv_lora_rank": 4, "q_lora_rank": 4, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}

ARCHITECTURES = {
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "bert": ("BertForMaskedLM", TEXT),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": 40, "d_model": 16, "d_ff": 24, "num_layers": 1}),
    "bart": ("BartForConditionalGeneration", SEQUENCES),
    "whisper": ("WhisperForConditionalGeneration", SEQUENCES | {"max_source_positions": 8, "num_mel_bins": 8}),
    "llama": ("LlamaForCausalLM", DECODER),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 8}),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", EXPERTS | {"num_experts": 11, "shared_expert_intermediate_size": 8}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", EXPERTS | {"num_experts": 3}),
    "olmoe": ("OlmoeForCausalLM", DECODER | {"num_experts": 3, "num_experts_per_tok": 2}),
    "phimoe": ("PhimoeForCausalLM", DECODER | {"num_local_experts": 3}),
    "granitemoe": ("GraniteMoeForCausalLM", DECODER | {"num_local_experts": 3}),
    "deepseek_v3": (
        "DeepseekV3ForCausalLM",
        EXPERTS | LATENT | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "vit": ("ViTForImageClassification", IMAGE),
    "beit": ("BeitForImageClassification", IMAGE),
    "dinov2": ("Dinov2Model", IMAGE | {"use_swiglu_ffn": True}),
    "swin": (
        "SwinModel",
        {"image_size": 16, "patch_size": 2, "embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
    ),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": IMAGE, "projection_dim": 8}),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": DECODER | {"model_type": "llama"}, "vision_config": IMAGE, "image_token_index": 39},
    ),
    "nomic_bert": ("NomicBertModel", TEXT),
}


def toy(kind, **changes):
    name, settings = ARCHITECTURES[kind]
    cls = getattr(hf, name)
    model = cls(
        cls.config_class(**{key: dict(v) if isinstance(v, dict) else v for key, v in settings.items()} | changes)
    )
    # Fresh biases and norms are all alike, and would hide a swap.
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def inputs(model):
    kind = model.config.model_type
    pixels = {"pixel_values": torch.linspace(0, 1, 768).view(1, 3, 16, 16)}
    if model.main_input_name == "pixel_values":
        return pixels
    if kind == "whisper":
        return {"input_features": torch.linspace(0, 1, 128).view(1, 8, 16), "decoder_input_ids": TOKENS}
    more = pixels if kind == "clip" else {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return {"input_ids": TOKENS} | more


def output(model):
    with torch.no_grad():
        return model(**inputs(model))[0]


def tokenizer(*more):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", *more]
    return hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})


def assert_same_file(ours, theirs):
    ours, theirs = load_file(ours), load_file(theirs)
    assert sorted(ours) == sorted(theirs)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
