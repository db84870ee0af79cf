"""The benchmarks still run, at a toy size. No figure is judged here."""

import http.client
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import servers

RUN = Path(__file__).resolve().parents[2] / "tools/benchmarks/run.py"
SLOW = [
    pytest.param(suite, marks=pytest.mark.long)
    for suite in ("weights", "saves", "spark", "remote", "serving", "training")
]


@pytest.mark.parametrize("suite", ["upkeep", "scale", "quantize", *SLOW])
def test_a_suite_gives_samples_for_both_sides(suite, tmp_path):
    command = [sys.executable, RUN, suite, "--runs=1", "--scratch", tmp_path, "--json", tmp_path / "rows.json"]
    subprocess.run(command, env=os.environ | {"MSTORE_BENCH_SCALE": "0.01"}, check=True)
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert rows and all(row["mstore"] and row["peer"] for row in rows)


@pytest.mark.long
def test_the_gpu_suite_can_be_rehearsed_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("MSTORE_BENCH_DEVICE", "cpu")
    test_a_suite_gives_samples_for_both_sides("gpu", tmp_path)
    peers = {row["peer_name"] for row in json.loads((tmp_path / "rows.json").read_text())}
    assert peers >= {"a bare pinned copy", "safetensors", "torch.save with fsync", "dcp.async_save"}


def test_the_chart_shows_the_figures_of_the_page(monkeypatch):
    monkeypatch.syspath_prepend(RUN.parent)
    chart = importlib.import_module("chart")
    texts = re.findall(r">([^<>]+)</text>", (chart.DOCS / "performance.svg").read_text())
    for title, bars in chart.HEADLINES.items():
        end = texts.index(title)
        assert texts[end - len(bars) : end] == [chart.ratios()[row] for row in bars.values()], "run chart.py"


def test_the_relay_counts_requests_and_bytes(monkeypatch):
    monkeypatch.syspath_prepend(RUN.parent)
    relay_to = importlib.import_module("relay").relay_to
    # A body is not counted, whatever it holds.
    body = b"GET / HTTP/1.1\r\n" * 50_000
    with servers.Server(lambda request: servers.Reply(200, request.body * 2)) as server, relay_to(server.port) as relay:
        connection = http.client.HTTPConnection(relay.url.removeprefix("http://"))
        for _ in range(2):
            connection.request("PUT", "/", body)
            assert connection.getresponse().read() == body * 2
        connection.close()
        counts = relay.take_counts()
        assert (counts.requests, counts.up // len(body), counts.down // len(body)) == (2, 2, 4)
        assert relay.take_counts().down == 0


@pytest.fixture
def run():
    spec = importlib.util.spec_from_file_location("bench_run", RUN)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_comparison_alternates_the_builds_and_marks_what_is_slower(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/mstore.py").write_text("")
    (tmp_path / "toy.py").write_text(f"""
import json, mstore
ours = hasattr(mstore, "Store")
with open({str(tmp_path / "order")!r}, "a") as order:
    order.write("A" if ours else "B")
samples = {{"slower": ([20, 21], [10, 11]), "noisy": ([9, 15], [8, 12]), "faster": ([1, 2], [10, 11])}}
print(json.dumps([{{"name": k, "unit": "ms", "mstore": v[not ours], "peer": [1]}} for k, v in samples.items()]))
""")
    monkeypatch.setattr(run, "HERE", tmp_path)
    run.print_comparison(run.run_against("toy", tmp_path, 5, tmp_path / "other"), "old")
    assert (tmp_path / "order").read_text() == "ABBAAB"
    verdicts = [line.split(" | ")[-1] for line in capsys.readouterr().out.splitlines()[-3:]]
    assert verdicts == ["1.95 SLOWER |", "1.2 |", "0.143 |"]
