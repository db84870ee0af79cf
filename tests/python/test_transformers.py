"""mstore.transformers on small models with random weights. test_hub.py has real ones."""

import json

import pytest
import torch
import transformers as hf

import mstore
from mstore.transformers import LoadWarning, from_pretrained, load_tokenizer, save_pretrained

pytestmark = pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning")
TOKENS = torch.tensor([[1, 5, 9, 2, 7]])
SIZES = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
WIDE = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=24)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=40, d_model=16, d_ff=24, num_layers=1)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE)),
    "llama_bf16": lambda: MODELS["llama"]().bfloat16(),
    "mixtral": lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**WIDE, num_local_experts=2)),
}


def output(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model.eval()(TOKENS, **extra)[0]


def all_mapped(model, store):
    with open("/proc/self/maps") as maps:
        ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if store.path in line]
    # Equal small tensors, such as fresh biases, are copied by the load itself.
    large = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    return all(any(low <= parameter.data_ptr() < high for low, high in ranges) for parameter in large)


def with_config(store, **changes):
    config = json.loads(store.open("m").files["config.json"]) | changes
    return store.derive("m", files={"config.json": json.dumps(config).encode()})


@pytest.fixture
def gpt2(store):
    model = MODELS["gpt2"]()
    save_pretrained(model, store, "m")
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_round_trip_is_exact_mapped_tied_and_draws_no_random_numbers(store, kind):
    saved = MODELS[kind]()
    version = save_pretrained(saved, store, "m")
    rng = torch.get_rng_state()
    model, outcome = from_pretrained(store, "m", output_loading_info=True)
    assert torch.equal(torch.get_rng_state(), rng)
    assert not any(outcome.values())
    assert type(model) is type(saved) and not model.training
    assert torch.equal(output(model), output(saved))
    assert len(list(model.parameters())) == len(list(saved.parameters()))
    assert all_mapped(model, store)
    assert not store.diff(version, save_pretrained(model, store, "m")).changed


@pytest.mark.parametrize("kind", ["gpt2", "bert", "t5", "llama"])
def test_sharded_folder_in_and_saved_model_out(store, tmp_path, kind):
    saved = MODELS[kind]()
    saved.save_pretrained(tmp_path / "in", max_shard_size="8KB")
    store.import_model(tmp_path / "in", "m")
    model = from_pretrained(store, "m")
    assert torch.equal(output(model), output(saved)) and all_mapped(model, store)
    store.export_model(save_pretrained(model, store, "m"), tmp_path / "out")
    torch.testing.assert_close(output(type(saved).from_pretrained(tmp_path / "out")), output(saved))


def test_fused_experts_are_copied_with_a_warning_until_saved_again(store, tmp_path):
    saved = MODELS["mixtral"]()
    saved.save_pretrained(tmp_path / "in")
    store.import_model(tmp_path / "in", "m")
    with pytest.warns(LoadWarning, match="copied.*experts"):
        model = from_pretrained(store, "m")
    assert torch.equal(output(from_pretrained(store, save_pretrained(model, store, "m"))), output(saved))


def test_the_stored_dtype_wins_over_the_configuration_but_not_over_the_caller(store, gpt2):
    assert from_pretrained(store, with_config(store, dtype="float16")).dtype == torch.float32
    with pytest.warns(LoadWarning, match="copied"):
        assert from_pretrained(store, "m", dtype=torch.bfloat16).dtype == torch.bfloat16


def test_missing_weights_are_named(store, gpt2):
    with pytest.warns(LoadWarning, match=r"no weights for 'score\.weight'"):
        model = from_pretrained(store, "m", hf.AutoModelForSequenceClassification, num_labels=3)
    assert model.score.out_features == 3


@pytest.mark.parametrize("cls", [hf.AutoModel, hf.GPT2Model])
def test_a_base_model_from_one_with_a_head(store, gpt2, cls):
    assert torch.equal(output(from_pretrained(store, "m", cls)), output(gpt2.transformer))


def test_a_custom_class_gets_its_buffers_and_ties(store):
    class Config(hf.PreTrainedConfig):
        model_type = "custom"

    class Custom(hf.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.embed, self.head = torch.nn.Embedding(40, 4), torch.nn.Linear(4, 40)
            self.head.weight = self.embed.weight
            self.register_buffer("gain", torch.rand(40), persistent=False)
            self.post_init()

        def forward(self, tokens):
            return (self.head(self.embed(tokens)) * self.gain,)

    saved = Custom(Config())
    model = from_pretrained(store, save_pretrained(saved, store, "m"), Custom)
    assert torch.equal(output(model), output(saved))
    assert model.head.weight is model.embed.weight


def test_saved_buffers_yield_to_a_changed_configuration(store):
    save_pretrained(MODELS["llama"](), store, "m")
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}
    expected = hf.LlamaModel(hf.LlamaConfig(**WIDE, **rope)).rotary_emb.inv_freq
    for model in from_pretrained(store, "m", **rope), from_pretrained(store, with_config(store, **rope)):
        assert torch.equal(model.model.rotary_emb.inv_freq, expected)


def test_dynamic_rotary_embeddings_start_afresh(store):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    saved = hf.LlamaForCausalLM(hf.LlamaConfig(**WIDE, max_position_embeddings=8, rope_parameters=rope))
    expected = output(saved)
    saved(TOKENS.repeat(1, 9))
    assert torch.equal(output(from_pretrained(store, save_pretrained(saved, store, "m"))), expected)


def test_two_loads_do_not_share_writes(store, gpt2):
    first, second = from_pretrained(store, "m"), from_pretrained(store, "m")
    first.lm_head.weight.data.zero_()
    assert not first.transformer.wte.weight.any()
    assert torch.equal(output(second), output(gpt2))


def test_generation_settings_tags_and_options(store, gpt2):
    gpt2.generation_config.max_new_tokens = 3
    version = save_pretrained(gpt2, store, "m", metadata={"loss": 0.5}, tags="best")
    model = from_pretrained(store, "m:best", attn_implementation="eager")
    assert model.generate(TOKENS, min_new_tokens=3).shape == (1, 8)
    assert (model.config._attn_implementation, version.metadata["loss"]) == ("eager", 0.5)


def test_tokenizer(store, gpt2, tmp_path):
    with pytest.raises(mstore.NotFoundError, match="no tokenizer"):
        load_tokenizer(store, "m")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat"]
    saved = hf.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    saved.chat_template = {"default": "{{ messages }}", "tools": "tools"}
    version = save_pretrained(gpt2, store, "m", saved)
    tokenizer = load_tokenizer(store, "m")
    assert tokenizer("a cat sat")["input_ids"] == [2, 5, 6, 1, 3]
    assert tokenizer.chat_template == saved.chat_template
    ids = {save_pretrained(gpt2, store, "m", load_tokenizer(store, version)).id for _ in range(2)}
    assert len(ids) == 1


def test_code_in_the_model_is_never_run(store, gpt2, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    classes = dict.fromkeys(("AutoConfig", "AutoModel", "AutoModelForCausalLM"), "custom.Thing")
    tokenizer = json.dumps({"auto_map": {"AutoTokenizer": ["custom.Thing", None]}, "tokenizer_class": "Thing"})
    store.derive("m", files={"custom.py": code, "tokenizer_config.json": tokenizer.encode()})
    assert type(from_pretrained(store, with_config(store, auto_map=classes), hf.AutoModel)) is hf.GPT2Model
    with pytest.raises(mstore.UnsupportedError, match="'pipeline', which transformers lacks"):
        from_pretrained(store, with_config(store, architectures=["pipeline"]))
    with pytest.raises(mstore.UnsupportedError, match="no model type 'custom'"):
        from_pretrained(store, with_config(store, model_type="custom"))
    with pytest.raises(ValueError, match="custom code"):
        load_tokenizer(store, "m")
    with pytest.raises(mstore.UnsupportedError, match="names code to fetch"):
        from_pretrained(store, with_config(store, text_config={"attn_implementation": "someone/kernel"}))
    with pytest.raises(mstore.ArgumentError, match="never runs"):
        from_pretrained(store, "m", trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


def test_a_model_without_a_sound_configuration(store):
    with pytest.raises(mstore.NotFoundError, match=r"no config\.json"):
        from_pretrained(store, store.save("m", {"w": torch.ones(1)}))
    for text in b"{", b"[]", b"\xff":
        with pytest.raises(mstore.FormatError, match=r"config\.json"):
            from_pretrained(store, store.derive("m", files={"config.json": text}))
