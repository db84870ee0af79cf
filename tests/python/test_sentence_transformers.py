"""`mstore.sentence_transformers`. What the library loads from the folder decides."""

import json
import pickle
import tempfile

import numpy as np
import pytest
import torch
import transformers
from mapped_memory import Mappings

import mstore

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("error::mstore.transformers.LoadWarning")]
TEXTS = ["a b c", "c"]
WORDS = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"])}


@pytest.fixture
def st():
    import sentence_transformers

    return sentence_transformers


def backbone(folder, kind=transformers.BertModel):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    kind(transformers.BertConfig(vocab_size=len(WORDS), num_labels=1, **sizes)).save_pretrained(folder)
    transformers.BertTokenizer(vocab=WORDS).save_pretrained(folder)
    return str(folder)


def with_dense(st, folder):
    parts = st.sentence_transformer.modules
    modules = [parts.Transformer(backbone(folder)), parts.Pooling(64, "cls"), parts.Dense(64, 32), parts.Normalize()]
    return st.SentenceTransformer(modules=modules, prompts={"query": "b "}, default_prompt_name="query")


def routed(st, folder):
    parts = st.sentence_transformer.modules
    towers = [[parts.Transformer(backbone(folder / name)), parts.Pooling(64)] for name in ("query", "document")]
    return st.SentenceTransformer(modules=[parts.Router.for_query_document(*towers)])


def static(st, folder):
    tokenizer = transformers.BertTokenizer(vocab=WORDS).backend_tokenizer
    return st.SentenceTransformer(
        modules=[st.sentence_transformer.modules.StaticEmbedding(tokenizer, embedding_dim=256)]
    )


def encoder_of_t5(st, folder):
    backbone(folder)
    config = transformers.T5Config(vocab_size=len(WORDS), d_model=64, d_kv=32, d_ff=64, num_layers=1, num_heads=2)
    transformers.T5Model(config).save_pretrained(folder)
    return st.SentenceTransformer(str(folder))


def reranker(st, folder):
    return st.CrossEncoder(backbone(folder, transformers.BertForSequenceClassification))


def sparse(st, folder):
    return st.SparseEncoder(backbone(folder, transformers.BertForMaskedLM))


def outputs(model):
    if hasattr(model, "predict"):
        return model.predict([TEXTS], convert_to_tensor=True)
    return torch.cat(
        [one(TEXTS, convert_to_tensor=True).to_dense() for one in (model.encode_query, model.encode_document)]
    )


@pytest.mark.parametrize("make", [with_dense, routed, static, encoder_of_t5, reranker, sparse])
def test_it_is_mapped_and_gives_the_librarys_outputs(st, store, tmp_path, make):
    original = make(st, tmp_path / "backbone")
    original.save(str(tmp_path / "saved"), create_model_card=False)
    store.push(tmp_path / "remote", store.import_model(tmp_path / "saved", "m"))
    theirs = type(original)(str(tmp_path / "saved"))
    for place in store, mstore.Cache(tmp_path / "remote", tmp_path / "cache"):
        ours = mstore.sentence_transformers.load(place, "m")
        places = Mappings().places(ours)
        assert type(ours) is type(theirs) and places and all(places.values())
        torch.testing.assert_close(outputs(ours), outputs(theirs))
    ours.save(str(tmp_path / "again"), create_model_card=False)
    torch.testing.assert_close(outputs(type(original)(str(tmp_path / "again"))), outputs(theirs))


def test_a_plain_model_options_and_refusals(st, store, tmp_path):
    load = mstore.sentence_transformers.load
    store.import_model(folder := backbone(tmp_path / "bert"), "m")
    ours, theirs = load(store, "m", truncate_dim=8), st.SentenceTransformer(folder, truncate_dim=8)
    torch.testing.assert_close(outputs(ours), outputs(theirs))
    with pytest.warns(mstore.transformers.LoadWarning, match="newly initialised"):
        assert type(load(store, "m", st.CrossEncoder)) is st.CrossEncoder

    modules = json.dumps([{"name": "0", "path": "", "type": "own.Module"}]).encode()
    with pytest.raises(ValueError, match="third-party code"):
        load(store, store.derive("m", "own", files={"modules.json": modules, "own.py": b"raise SystemExit"}))
    for options in {"trust_remote_code": True}, {"backend": "onnx"}:
        with pytest.raises(mstore.ArgumentError, match="checkout"):
            load(store, "m", **options)
    with pytest.raises(mstore.NotFoundError, match="whole folder"):
        load(store, store.save("bare", {}))


def test_no_temporary_folder_is_needed(st, store, tmp_path, monkeypatch):
    (original := with_dense(st, tmp_path / "backbone")).save(str(tmp_path / "saved"), create_model_card=False)
    store.import_model(tmp_path / "saved", "m")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    torch.testing.assert_close(outputs(mstore.sentence_transformers.load(store, "m")), outputs(original))


def test_it_can_be_trained_pickled_and_saved_with_its_card(st, store, tmp_path):
    with_dense(st, tmp_path / "backbone").save(str(tmp_path / "saved"), create_model_card=False)
    store.import_model(tmp_path / "saved", "m")
    model = mstore.sentence_transformers.load(store, "m")
    before = outputs(model)
    model(model.preprocess(TEXTS))["sentence_embedding"][:, 0].sum().backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    after = outputs(pickle.loads(pickle.dumps(model)))
    model.save(str(tmp_path / "tuned"))
    store.import_model(tmp_path / "tuned", "tuned")
    assert not torch.allclose(before, after)
    for ref, expected in ("m", before), ("tuned", after):
        torch.testing.assert_close(outputs(mstore.sentence_transformers.load(store, ref)), expected)


@pytest.mark.needs(torch="2.11")  # As torchao does.
def test_an_encoder_that_was_tuned_and_quantised_through_transformers(st, store, tmp_path):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    original = with_dense(st, tmp_path / "backbone")
    original.save(str(tmp_path / "saved"), create_model_card=False)
    encoder = mstore.transformers.from_pretrained(store, store.import_model(tmp_path / "saved", "m"))
    for model in encoder, original[0].auto_model:
        quantize_(model, Int8WeightOnlyConfig())
    ours = mstore.sentence_transformers.load(store, mstore.transformers.save_pretrained(encoder, store, "m"))
    torch.testing.assert_close(outputs(ours), outputs(original))


def test_a_model_of_the_hub(st, store):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )
    ours = mstore.sentence_transformers.load(store, store.import_model(folder, "minilm"))
    assert all(Mappings().places(ours).values())
    np.testing.assert_allclose(ours.encode(TEXTS), st.SentenceTransformer(folder).encode(TEXTS), atol=1e-6)
