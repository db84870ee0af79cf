"""ModelBroadcast beside sc.broadcast, on two local executors with two workers each. Usage: spark.py SCRATCH

Every sample has a cluster of its own, so that neither side inherits the other's heap or caches.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyspark

from mstore.spark import ModelBroadcast

MIB = 1 << 20
MODEL_BYTES = int(512 * MIB * float(os.environ.get("MSTORE_BENCH_SCALE", "1")))
TENSORS = 32
WORKERS = 4
RUNS = min(int(os.environ.get("MSTORE_BENCH_RUNS", "3")), 3)


def start_cluster(home):
    # Executors work under SPARK_HOME, which should not be the installed package.
    for part in ("bin", "jars", "python"):
        (home / part).symlink_to(Path(pyspark.__file__).parent / part)
    (home / "RELEASE").touch()
    os.environ.update(SPARK_HOME=str(home), SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.local.dir": str(home / "local"),
        "spark.driver.memory": "2g",
        "spark.executor.memory": "2g",
        "spark.cores.max": str(WORKERS),
        "spark.scheduler.minRegisteredResourcesRatio": "1",
        "spark.scheduler.maxRegisteredResourcesWaitingTime": "300s",
    }
    return pyspark.SparkContext("local-cluster[2,2,2048]", "bench", conf=pyspark.SparkConf().setAll(settings.items()))


def on_every_worker(sc, home, fetch):
    """Has each worker read all of the model and go on holding it. Returns the checksums."""
    meeting = Path(tempfile.mkdtemp(dir=home))

    def task(_):
        import mstore.spark

        mstore.spark.held = model = fetch()
        total = sum(int(tensor.view(np.uint32).sum(dtype=np.uint32)) for tensor in model.values())
        # No worker may take two of the tasks.
        (meeting / str(os.getpid())).touch()
        while len(os.listdir(meeting)) < WORKERS:
            time.sleep(0.005)
        return total

    return sc.parallelize(range(WORKERS), WORKERS).map(task).collect()


def pss(program):
    processes = [child for child in psutil.Process().children(recursive=True) if child.name().startswith(program)]
    return sum(process.memory_full_info().pss for process in processes) / MIB


def handed_to_spark(home):
    """The driver writes each broadcast to a file, which Spark then carries."""
    return {path: path.stat().st_size for path in home.glob("local/spark-*/pyspark-*/*")}


def sample(ours, scratch):
    random = np.random.default_rng(0)
    model = {f"layer{i}": random.random(MODEL_BYTES // 4 // TENSORS, np.float32) for i in range(TENSORS)}
    with tempfile.TemporaryDirectory(dir=scratch) as folder, start_cluster(home := Path(folder)) as sc:
        shared = ModelBroadcast(home / "cache")

        def use(tree):
            files, start = handed_to_spark(home), time.perf_counter()
            sent = shared.broadcast(sc, tree) if ours else sc.broadcast(tree)
            totals = on_every_worker(sc, home, sent.value if ours else lambda: sent.value)
            elapsed = (time.perf_counter() - start) * 1000
            expected = sum(int(tensor.view(np.uint32).sum(dtype=np.uint32)) for tensor in tree.values())
            assert totals == [expected] * WORKERS
            return elapsed, sum(size for path, size in handed_to_spark(home).items() if path not in files) / MIB

        use({"warm-up": np.ones(4, np.float32)})
        workers, jvms = pss("python"), pss("java")
        first, _ = use(model)
        found = {"first": first, "workers": pss("python") - workers, "jvms": pss("java") - jvms}
        model["layer7"][: MODEL_BYTES // 400] += 1
        found["second"], found["moved"] = use(model)
        return found


def main():
    samples = {True: [], False: []}
    for _ in range(RUNS):
        for ours, found in samples.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                found.append(pool.submit(sample, ours, sys.argv[1]).result())
    size = f"{MODEL_BYTES // MIB} MiB"
    rows = [
        ("first", f"Spark: broadcast {size} and read it in {WORKERS} workers", "ms", 1 / 1.2),
        ("workers", "Spark: growth of the workers' summed PSS", "MiB", WORKERS / 1.1),
        ("jvms", "Spark: growth of the JVMs' summed PSS", "MiB", None),
        ("moved", "Spark: sent again with 1% changed", "MiB", 10),
        ("second", "Spark: broadcast again and read it", "ms", None),
    ]
    results = [
        {
            "name": name,
            "unit": unit,
            "mstore": [found[key] for found in samples[True]],
            "peer_name": "sc.broadcast",
            "peer": [found[key] for found in samples[False]],
            "target": target,
        }
        for key, name, unit, target in rows
    ]
    print(json.dumps(results))


if __name__ == "__main__":
    main()
