"""mstore.distributed beside DCP's own writer and reader, on real ranks over gloo."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from measuring import GIB, SCALE, interleave, peak_growth, prime, random_arrays, row, timed

TENSORS = 300
#: As workload L, in float16 matrices of 1,024 columns.
ROWS = max(int(GIB * SCALE) // TENSORS // 2048, 3)
MIB = 1 << 20


def measure(scratch: Path, rank: int, ranks: int) -> dict[str, list[float]]:
    """On each rank. A time is from one barrier to the next."""
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    import mstore
    from mstore._distributed.link import Link
    from mstore.distributed import StorageReader, StorageWriter

    dist.init_process_group("gloo", f"file://{scratch}/meeting", rank=rank, world_size=ranks)
    mesh = init_device_mesh("cpu", (ranks,))
    own_rows = len(torch.empty(ROWS).chunk(ranks)[rank])
    state = {
        name: DTensor.from_local(torch.from_numpy(shard), mesh, [Shard(0)], shape=(ROWS, 1024), stride=(1024, 1))
        for name, shard in random_arrays(TENSORS, own_rows * 2048, rank).items()
    }
    paths = {name: scratch / name for name in ("mstore", "dcp", "remote")}
    store = mstore.Store(paths["mstore"])
    writers = {
        "mstore": lambda: StorageWriter(store, "m"),
        "dcp": lambda: dcp.FileSystemWriter(paths["dcp"], sync_files=True),
        "remote": lambda: StorageWriter(mstore.Remote(paths["remote"]), "m"),
    }
    readers = {"mstore": lambda: StorageReader(store, "m"), "dcp": lambda: dcp.FileSystemReader(paths["dcp"])}

    def together(work: Any) -> float:
        dist.barrier()
        return timed(lambda: (work(), dist.barrier()))[0]

    def save(name: str) -> None:
        dcp.save(state, storage_writer=writers[name]())

    def timed_save(name: str) -> float:
        if rank == 0:
            shutil.rmtree(paths[name], ignore_errors=True)
            os.sync()
            prime(TENSORS * ROWS * 2048)
        return together(lambda: save(name))

    def most_growth(name: str) -> list[float]:
        growth = torch.tensor(peak_growth(lambda: save(name))[0])
        dist.all_reduce(growth, dist.ReduceOp.MAX)
        return [growth.item()]

    if ranks == 3:
        exchange, received, previous = Link.__call__, [], []

        def counting(link: Link, messages: Any) -> None:
            lengths = [length for _, _, length in messages[1]]
            # A table follows its length, and a round's message ends in a status byte.
            if lengths != [8] and previous != [8]:
                received.extend(length - 1 for length in lengths)
            previous[:] = lengths
            exchange(link, messages)

        Link.__call__ = counting
        samples = {"memory mstore": most_growth("mstore"), "received": [sum(received) / MIB]}
        samples |= {f"memory {name}": most_growth(name) for name in ("remote", "dcp")}
        for tensor in list(state.values())[::10]:
            tensor.to_local().neg_()
        save("mstore")
        samples["added"] = [store.resolve("m").bytes_added / MIB]
    else:
        loaded = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
        samples = interleave({f"save {name}": lambda name=name: timed_save(name) for name in readers})
        dcp.load(loaded, storage_reader=readers["mstore"]())
        assert all(torch.equal(loaded[name].to_local(), tensor.to_local()) for name, tensor in state.items())
        samples |= interleave(
            {
                f"load {name}": lambda reader=reader: together(lambda: dcp.load(loaded, storage_reader=reader()))
                for name, reader in readers.items()
            }
        )
    dist.destroy_process_group()
    return samples


def on_ranks(scratch: Path, ranks: int) -> dict[str, list[float]]:
    folder = scratch.resolve() / f"ranks-{ranks}"
    folder.mkdir()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, __file__, folder, str(rank), str(ranks)], env=environment)
        for rank in range(ranks)
    ]
    try:
        assert [process.wait() for process in processes] == [0] * ranks
        return json.loads((folder / "0.json").read_text())
    finally:
        for process in processes:
            process.kill()
        shutil.rmtree(folder)


def rows(scratch: Path) -> list[dict[str, Any]]:
    two, three = on_ranks(scratch, 2), on_ranks(scratch, 3)
    size = TENSORS * ROWS * 2048 / MIB
    received = "What the coordinator writes for others, 3 ranks"
    memory = {"unit": "MiB", "others": {"DCP": three["memory dcp"]}}
    return [
        row(f"Durable save of {size:,.0f} MiB, 2 ranks", two["save mstore"], "DCP", two["save dcp"], 1.5),
        row(f"Load of {size:,.0f} MiB, 2 ranks", two["load mstore"], "DCP", two["load dcp"], 2),
        row(received, three["received"], "the model", [size], 6, unit="MiB"),
        row("Added with nine tenths frozen, 3 ranks", three["added"], "the model", [size], 8, unit="MiB"),
        row("Extra memory of a rank, to a store", three["memory mstore"], "the limit", [128], 1, **memory),
        row("Extra memory of a rank, to a remote", three["memory remote"], "the limit", [128], 1, **memory),
    ]


def main() -> None:
    scratch = Path(sys.argv[1])
    if len(sys.argv) == 2:
        print(json.dumps(rows(scratch)))
    else:
        (scratch / f"{sys.argv[2]}.json").write_text(json.dumps(measure(scratch, *map(int, sys.argv[2:]))))


if __name__ == "__main__":
    main()
