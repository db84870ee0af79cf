"""Several HTTP workers serve three fine-tunes of one base from a cache, while a tag is promoted and rolled back.

    python examples/serve_finetunes.py [--workers N]

It needs transformers. The workers map one copy of the base between them. Every answer is checked against the model
that the trainer had in memory, so a request that saw parts of two versions would show.
"""

import argparse
import contextlib
import copy
import http.client
import json
import multiprocessing
import os
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import torch
import transformers

import mstore
from mstore.transformers import from_pretrained, save_pretrained

NAMES = ("billing", "shipping", "returns")
TOKENS = [5, 17, 3, 42, 8]
#: For each name, a version's ref and its model.
Models = dict[str, tuple[str, Any]]


def follow(cache: mstore.Cache) -> Models:
    """The live versions, kept current by a thread."""
    watches = {name: cache.watch(f"{name}:live") for name in NAMES}
    models: Models = {}

    def switch(version: mstore.Version) -> None:
        # One assignment, once the new model is whole. Requests under way finish with the old one.
        models[version.name] = version.ref, from_pretrained(cache, version)

    def keep_looking() -> None:
        while True:
            time.sleep(0.1)
            for watch in watches.values():
                if version := watch.poll():
                    switch(version)

    for watch in watches.values():
        switch(next(watch))
    threading.Thread(target=keep_looking, daemon=True).start()
    return models


def predict(model: Any, tokens: list[int]) -> list[float]:
    with torch.inference_mode():
        return model(torch.tensor([tokens])).logits[0].tolist()


def work(listener: socket.socket, load: Callable[[], Models]) -> None:
    """Answers POST /NAME, whose body is a list of tokens."""
    # torch remakes its thread pool on first use after a fork, and fails if two requests do that at once.
    torch.set_num_threads(1)
    models = load()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            tokens = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.path[1:] not in models:
                self.send_error(404)
                return
            ref, model = models[self.path[1:]]
            body = json.dumps({"worker": os.getpid(), "version": ref, "logits": predict(model, tokens)}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *message: Any) -> None:
            pass

    server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
    server.socket = listener
    server.serve_forever()


@contextlib.contextmanager
def serving(count: int, load: Callable[[], Models]) -> Iterator[tuple[int, list[int]]]:
    """Gives the port, and the workers' process ids."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        forking = multiprocessing.get_context("fork")
        workers = [forking.Process(target=work, args=(listener, load), daemon=True) for _ in range(count)]
        for worker in workers:
            worker.start()
        try:
            yield listener.getsockname()[1], [worker.pid for worker in workers]
        finally:
            for worker in workers:
                worker.terminate()
                worker.join()


def ask(port: int, name: str) -> dict[str, Any]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        connection.request("POST", f"/{name}", json.dumps(TOKENS))
        return json.load(connection.getresponse())


def fine_tune(base: Any, seed: int) -> Any:
    """Trains the last layer and the head, on made-up data."""
    model = copy.deepcopy(base)
    trained = [*model.bert.encoder.layer[-1].parameters(), *model.classifier.parameters()]
    optimizer = torch.optim.SGD(trained, lr=0.1)
    torch.manual_seed(seed)
    model(torch.randint(100, (4, 8)), labels=torch.randint(2, (4,))).loss.backward(inputs=trained)
    optimizer.step()
    return model


class Clients:
    """Keeps requests coming, and checks each answer."""

    def __init__(self, port: int, expected: dict[str, list[float]]) -> None:
        self.port, self.expected = port, expected
        self.outcomes: list[str] = []
        self.latest: dict[tuple[int, str], str] = {}
        self.stopping = threading.Event()
        self.threads = [threading.Thread(target=self.keep_asking, args=(name,), daemon=True) for name in NAMES * 2]
        for thread in self.threads:
            thread.start()

    def keep_asking(self, name: str) -> None:
        while not self.stopping.wait(0.02):
            try:
                answer = ask(self.port, name)
            except (OSError, ValueError, http.client.HTTPException):
                self.outcomes.append("failed")
                continue
            right = torch.allclose(torch.tensor(answer["logits"]), torch.tensor(self.expected[answer["version"]]))
            self.outcomes.append("right" if right else "wrong")
            self.latest[answer["worker"], name] = answer["version"]

    def wait_for(self, version: mstore.Version, workers: list[int]) -> None:
        deadline = time.monotonic() + 300
        while any(self.latest.get((worker, version.name)) != version.ref for worker in workers):
            if time.monotonic() > deadline:
                raise SystemExit(f"not every worker has come to serve {version.ref}")
            time.sleep(0.05)
        print(f"{len(workers)} workers serve {version.ref}")

    def stop(self) -> Counter[str]:
        self.stopping.set()
        for thread in self.threads:
            thread.join()
        return Counter(self.outcomes)


def main(folder: Path, count: int) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    transformers.logging.disable_progress_bar()
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    base = transformers.BertForSequenceClassification(transformers.BertConfig(num_hidden_layers=4, **sizes)).eval()
    store, remote = mstore.Store(folder / "trainer"), mstore.Remote(folder / "remote")
    expected: dict[str, list[float]] = {}

    def publish(name: str) -> mstore.Version:
        model = fine_tune(base, seed=len(expected))
        version = store.push(remote, save_pretrained(model, store, name)).versions[0]
        expected[version.ref] = predict(model, TOKENS)
        return version

    first, *_ = [remote.promote(publish(name), "live") for name in NAMES]
    candidate = publish(first.name)
    cache = mstore.Cache(remote, folder / "cache")
    with serving(count, lambda: follow(cache)) as (port, workers):
        clients = Clients(port, expected)
        clients.wait_for(first, workers)
        clients.wait_for(remote.promote(candidate, "live"), workers)
        clients.wait_for(remote.rollback(first.name, "live"), workers)
        outcomes = clients.stop()
    print(f"{outcomes.total()} requests: {outcomes['failed']} failed, {outcomes['wrong']} wrong")
    usage = mstore.Store(cache.path).usage()
    print(f"the cache holds {usage.logical_bytes:,} bytes of models in {usage.stored_bytes:,}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args().workers)
