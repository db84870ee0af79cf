"""The memory of the example's HTTP workers, each with three fine-tunes of one base, beside transformers on safetensors.

Its rows are part of the serving suite. The workers are forked after the imports on both sides, and have each answered
for every model, so all the weights are in memory.
"""

import gc
import importlib.util
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import RUNS, SCALE, interleave, row

import mstore
from mstore.transformers import save_pretrained

WORKERS = 4
KIND = transformers.BertForSequenceClassification


def load_example() -> Any:
    path = Path(__file__).resolve().parents[2] / "examples/serve_finetunes.py"
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


example = load_example()


def publish(scratch: Path) -> None:
    """BERT-large's layers, 1.1 GiB in float32. The fine-tunes differ in the last layer and the head."""
    width = 1024 if SCALE >= 0.1 else 64
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": 16, "vocab_size": 100}
    model = KIND(transformers.BertConfig(num_hidden_layers=max(round(24 * SCALE), 2), **sizes))
    store = mstore.Store(scratch / "store")
    for name in example.NAMES:
        for parameter in *model.bert.encoder.layer[-1].parameters(), *model.classifier.parameters():
            parameter.data.add_(torch.randn_like(parameter), alpha=1e-3)
        model.save_pretrained(scratch / name)
        save_pretrained(model, store, name, tags="live")
        store.push(scratch / "remote", f"{name}:live", compress=False)


def pss(process: int) -> float:
    lines = Path(f"/proc/{process}/smaps_rollup").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Pss:")) / 1024


def summed_pss(load: Any) -> float:
    with example.serving(WORKERS, load) as (port, workers), ThreadPoolExecutor(WORKERS) as pool:
        waiting = {(worker, name) for worker in workers for name in example.NAMES}
        deadline = time.monotonic() + 600
        while waiting:
            if time.monotonic() > deadline:
                sys.exit("a worker never answered")
            name = min(waiting)[1]
            waiting -= {
                (answer["worker"], name) for answer in pool.map(example.ask, [port] * WORKERS, [name] * WORKERS)
            }
        return sum(map(pss, workers))


def rows(scratch: Path) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    # In a process of its own, so that the workers inherit none of its heap.
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(publish, scratch).result()
    cache = mstore.Cache(scratch / "remote", scratch / "cache")
    # As a server would before it forks. The collector would otherwise make each worker copy the imports' pages.
    gc.freeze()

    def from_folders() -> Any:
        return {name: (name, KIND.from_pretrained(scratch / name)) for name in example.NAMES}

    cases = {"mstore": lambda: summed_pss(lambda: example.follow(cache)), "peer": lambda: summed_pss(from_folders)}
    samples = interleave(cases, min(RUNS, 3))
    title = f"summed PSS of {WORKERS} workers with three fine-tunes"
    return [row(title, samples["mstore"], "transformers on safetensors", samples["peer"], 2, unit="MiB")]


if __name__ == "__main__":
    print(json.dumps(rows(Path(sys.argv[1]))))
