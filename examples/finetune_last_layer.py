"""Fine-tunes the last layer of a real model ten times, and keeps every result in one store.

    python examples/finetune_last_layer.py [FOLDER]

It needs torch and transformers, and downloads a 91 MB model. With FOLDER, the store is left there to explore.
"""

import sys
import tempfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

import mstore
from mstore.transformers import from_pretrained, load_tokenizer, save_pretrained

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ROUNDS = 10
PAIRS = [
    ("How do I get my money back?", "Refunds take five working days."),
    ("The parcel has not come.", "Track your delivery from the orders page."),
    ("I cannot sign in.", "Reset your password by email."),
    ("Is it in stock?", "Each product page shows availability."),
]


def fine_tune(model, tokenizer, seed):
    """Pulls each question towards its answer, changing only the last encoder layer. Returns that layer's bytes."""
    torch.manual_seed(seed)
    layer = model.requires_grad_(False).encoder.layer[-1].requires_grad_(True).train()
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-4)
    batch = tokenizer([text for pair in PAIRS for text in pair], padding=True, return_tensors="pt")
    for _ in range(3):
        summed = (model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)).sum(1)
        vectors = torch.nn.functional.normalize(summed)
        loss = torch.nn.functional.cross_entropy(20 * vectors[0::2] @ vectors[1::2].T, torch.arange(len(PAIRS)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return sum(parameter.nbytes for parameter in layer.parameters())


def run(folder):
    """Returns the bytes of one model, of what changed, of the store, and of as many safetensors files."""
    store = mstore.Store(Path(folder, "store"))
    snapshot = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    store.import_model(snapshot, "base")
    tokenizer = load_tokenizer(store, "base")
    changed = as_files = 0
    for seed in range(ROUNDS):
        model = from_pretrained(store, "base")
        changed += fine_tune(model, tokenizer, seed)
        version = save_pretrained(model, store, "tuned", tokenizer, metadata={"seed": seed})
        print(f"{version.ref:<10} added {version.bytes_added / 1e6:.1f} MB")
        with tempfile.TemporaryDirectory() as scratch:
            model.save_pretrained(scratch)
            as_files += Path(scratch, "model.safetensors").stat().st_size
    stored = sum(path.stat().st_size for path in Path(store.path).rglob("*") if path.is_file())
    return (snapshot / "model.safetensors").stat().st_size, changed, stored, as_files


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        one, changed, stored, as_files = run(sys.argv[1] if len(sys.argv) > 1 else temporary)
    print(f"one model              {one / 1e6:6.1f} MB")
    print(f"ten changed layers     {changed / 1e6:6.1f} MB")
    print(f"the store, base too    {stored / 1e6:6.1f} MB, {stored / (one + changed):.3f} times their sum")
    print(f"ten safetensors files  {as_files / 1e6:6.1f} MB")
