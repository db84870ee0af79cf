"""`from_pretrained` on a store, beside transformers' own on the folder, and then the rows of workers.py.

The files are in the page cache.
"""

import gc
import json
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import RUNS, SCALE, interleave, row, timed

import mstore
from mstore.transformers import LoadWarning, from_pretrained, save_pretrained


def compare(title: str, model: Any, scratch: Path) -> list[dict[str, Any]]:
    folder, store = scratch / model.config.model_type, mstore.Store(scratch / "loading")
    model.save_pretrained(folder)
    imported, saved = store.import_model(folder, "imported"), save_pretrained(model, store, "saved")
    loads = {
        "imported": lambda: from_pretrained(store, imported),
        "saved": lambda: from_pretrained(store, saved),
        "folder": lambda: type(model).from_pretrained(folder),
    }
    for load in loads.values():
        torch.testing.assert_close(load().state_dict(), model.state_dict(), rtol=0, atol=0)

    def sample(load: Any) -> float:
        # A full collection takes longer than a load, and would fall on either side by chance.
        gc.collect()
        return timed(load)[0]

    gc.freeze()
    samples = interleave({name: lambda load=load: sample(load) for name, load in loads.items()}, 3 * RUNS)
    title = f"from_pretrained, {title} of {len(store.open(imported)):,} tensors"
    return [row(f"{title}, {way}", samples[way], "transformers", samples["folder"], 1) for way in ("imported", "saved")]


def loading_rows(scratch: Path) -> list[dict[str, Any]]:
    def layers(count: int) -> dict[str, int]:
        return {"num_hidden_layers": max(int(count * SCALE), 1), "num_attention_heads": 4}

    small = transformers.BertConfig(hidden_size=384, intermediate_size=1536, **layers(6))
    deep = transformers.LlamaConfig(vocab_size=1000, hidden_size=64, intermediate_size=128, **layers(300))
    experts = transformers.Qwen3MoeConfig(
        vocab_size=1000, hidden_size=64, moe_intermediate_size=32, num_experts=64, **layers(16)
    )
    return [
        *compare("a small BERT", transformers.BertModel(small), scratch),
        *compare("a Llama", transformers.LlamaForCausalLM(deep), scratch),
        *compare("a mixture of experts", transformers.Qwen3MoeForCausalLM(experts), scratch),
    ]


def main() -> None:
    transformers.logging.disable_progress_bar()
    # Both sides copy an imported model's experts.
    warnings.simplefilter("ignore", LoadWarning)
    # They measure memory, so they start from a process that has loaded nothing.
    workers = subprocess.check_output([sys.executable, Path(__file__).with_name("workers.py"), sys.argv[1]], text=True)
    print(json.dumps(loading_rows(Path(sys.argv[1])) + json.loads(workers.splitlines()[-1])))


if __name__ == "__main__":
    main()
