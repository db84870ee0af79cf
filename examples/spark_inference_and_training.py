"""Runs a real model on Spark executors, then trains its last layer in parallel, checking both against one process.

    python examples/spark_inference_and_training.py

It needs pyspark, Java 17, torch and transformers, and downloads a 91 MB model. Under spark-submit it uses your
cluster; otherwise it starts two executors on this machine.
"""

import copy
import os
import sys
import tempfile

import torch
from pyspark import SparkConf, SparkContext
from transformers import AutoModel, AutoTokenizer

from mstore.spark import ModelBroadcast

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PAIRS = [
    ("How do I get my money back?", "Refunds take five working days."),
    ("The parcel has not come.", "Track your delivery from the orders page."),
    ("I cannot sign in.", "Reset your password by email."),
    ("Is it in stock?", "Each product page shows availability."),
]


def embed(model, tokens):
    return model(torch.tensor([tokens])).last_hidden_state[0].mean(0)


def gradients_of(model, pairs):
    """Pulls each question towards its answer."""
    for question, answer in pairs:
        (1 - torch.cosine_similarity(embed(model, question), embed(model, answer), dim=0)).backward()
    return {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def descend(model, gradients):
    for name, gradient in gradients.items():
        model.get_parameter(name).sub_(torch.from_numpy(gradient), alpha=0.02)


def infer(sc, shared, model, texts):
    def embed_partition(partition):
        replica = shared.value()
        with torch.no_grad():
            return [embed(replica, tokens).numpy() for tokens in partition]

    found = sc.parallelize(texts, 2).mapPartitions(embed_partition).collect()
    for vector, tokens in zip(found, texts, strict=True):
        torch.testing.assert_close(torch.from_numpy(vector), embed(model, tokens))
    print(f"{len(found)} embeddings match the driver's")


def train(sc, shared, model, pairs):
    alone = copy.deepcopy(model)
    data = sc.parallelize(pairs, 2)
    for step in range(3):
        parts = data.mapPartitions(lambda part: [gradients_of(shared.value(init_gradient=True), part)])
        descend(model, parts.reduce(lambda a, b: {name: a[name] + b[name] for name in a}))
        shared.broadcast(sc, model)
        print(f"step {step + 1} sent {shared.bytes_sent / 2**20:.1f} MiB")

        alone.zero_grad()
        descend(alone, gradients_of(alone, pairs))
    torch.testing.assert_close(model.state_dict(), alone.state_dict())
    print("the trained weights match those of one process")


def run(sc, cache_dir):
    model = AutoModel.from_pretrained(MODEL).eval().requires_grad_(False)
    model.encoder.layer[-1].requires_grad_(True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    pairs = [[tokenizer(text)["input_ids"] for text in pair] for pair in PAIRS]

    shared = ModelBroadcast(cache_dir).broadcast(sc, model)
    print(f"the first broadcast sent {shared.bytes_sent / 2**20:.1f} MiB")
    infer(sc, shared, model, [tokens for pair in pairs for tokens in pair])
    train(sc, shared, model, pairs)
    shared.destroy()


def main():
    if "PYSPARK_GATEWAY_PORT" in os.environ:
        with SparkContext(appName="mstore") as sc:
            return run(sc, None)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    conf = SparkConf().setMaster("local-cluster[2,1,1024]").setAppName("mstore").set("spark.ui.enabled", "false")
    with SparkContext(conf=conf) as sc, tempfile.TemporaryDirectory() as cache:
        return run(sc, cache)


if __name__ == "__main__":
    main()
