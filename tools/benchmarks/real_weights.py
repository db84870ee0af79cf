"""Real weights for measuring the codings: published models, and two successive steps of a training run."""

from collections.abc import Iterator
from pydoc_data.topics import topics

import huggingface_hub
import safetensors.torch
import torch
import transformers

Weights = dict[str, torch.Tensor]

BERT, NER = "google-bert/bert-base-cased", "dslim/bert-base-NER"
DISTILBERT = "distilbert/distilbert-base-uncased"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def published(repository: str) -> Weights:
    """Its float tensors."""
    tensors = safetensors.torch.load_file(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    return {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}


def cast(weights: Weights, dtype: torch.dtype) -> Weights:
    return {name: tensor.to(dtype) for name, tensor in weights.items()}


def training_steps() -> Iterator[Weights]:
    """The last two blocks of distilgpt2, after 50 steps of AdamW at 5e-6 and each one more. Earlier ones move more."""
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    trained = dict(model.transformer.h[4:].requires_grad_(True).named_parameters())
    text = " ".join(" ".join(topics[key] for key in sorted(topics)).split())[:200_000]
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    optimizer = torch.optim.AdamW(trained.values(), lr=5e-6, weight_decay=0.01, fused=True)
    random = torch.Generator().manual_seed(0)

    def train(steps: int) -> Weights:
        for _ in range(steps):
            starts = torch.randint(len(tokens) - 32, (2,), generator=random)
            batch = torch.stack([tokens[start : start + 32] for start in starts])
            optimizer.zero_grad()
            model(batch, labels=batch).loss.backward()
            optimizer.step()
        return {name: weight.detach().clone() for name, weight in trained.items()}

    yield train(50)
    while True:
        yield train(1)


def training_step() -> tuple[Weights, Weights]:
    steps = training_steps()
    return next(steps), next(steps)
