"""One of two ranks that time all-reduce in torch.distributed's `commlib` and `gloo`.

ci/bench/host.py starts it, with a rank, a path for the store, and sizes in bytes.
"""

import importlib
import json
import statistics
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

RANKS = 2
TIMEOUT = timedelta(seconds=30)


def take_sample(group: dist.ProcessGroup, values: torch.Tensor, calls: int, seed: int) -> float:
    """Microseconds a call on the slower rank."""
    # Small whole numbers, so the sum is exact however often a call doubles it.
    generator = torch.Generator().manual_seed(seed)
    first = torch.empty_like(values).random_(1, 4096, generator=generator)
    inputs = [first, first.flip(0) + 1]
    values.copy_(inputs[dist.get_rank()])
    # The untimed call synchronizes the ranks.
    dist.all_reduce(values, group=group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(values, group=group)
    seconds = torch.tensor([time.perf_counter() - start])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if not torch.equal(values, (inputs[0] + inputs[1]) * 2.0**calls):
        sys.exit(f"{dist.get_backend(group)} gave a wrong sum of {values.numel()} elements")
    return seconds.item() * 1e6 / calls


def main() -> None:
    rank, store, *sizes = sys.argv[1:]
    # Importing it registers the back end.
    importlib.import_module("commlib")
    dist.init_process_group("gloo", f"file://{store}", TIMEOUT, RANKS, int(rank))
    groups = {name: dist.new_group(backend=name, timeout=TIMEOUT) for name in ("commlib", "gloo")}
    for size in map(int, sizes):
        samples, calls = (31, 20) if size <= 4 << 20 else (9, 3)
        values = torch.empty(size // 4, dtype=torch.float32)
        times: dict[str, list[float]] = {name: [] for name in groups}
        for sample in range(samples):
            for order, name in enumerate(sorted(groups, reverse=sample % 2 == 1)):
                times[name].append(take_sample(groups[name], values, calls, 2 * sample + order))
        if rank == "0":
            for name, taken in times.items():
                point = {"name": name, "bytes": size, "microseconds": statistics.median(taken)}
                print(json.dumps(point), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
