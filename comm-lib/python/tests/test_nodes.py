"""Ranks with different values of NCCL_HOSTID talk over TCP, as on different nodes."""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

COUNT = 300_001


def tcp_connections():
    own = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    tables = "".join(table.read_text() for table in Path("/proc/self/net").glob("tcp*"))
    rows = [line.split() for line in tables.splitlines()]
    established = "01"
    return sum(row[3] == established and f"socket:[{row[9]}]" in own for row in rows)


def collectives_and_messages(rank):
    rows = torch.arange(9 * COUNT).view(3, 3 * COUNT)
    own, total = rows[rank], rows.sum(0)

    dist.all_reduce(values := own.clone())
    assert values.equal(total)
    dist.reduce(values := own.clone(), 2)
    assert values.equal(total if rank == 2 else own)
    dist.broadcast(values := own.clone(), 1)
    assert values.equal(rows[1])
    dist.all_gather_into_tensor(matrix := torch.zeros_like(rows), own)
    assert matrix.equal(rows)
    dist.reduce_scatter_tensor(share := own.new_zeros(COUNT), own)
    assert share.equal(total.chunk(3)[rank])
    dist.all_to_all_single(values := torch.zeros_like(own), own)
    assert values.equal(rows.chunk(3, dim=1)[rank].flatten())
    matrix = torch.zeros_like(rows)
    dist.gather(own, list(matrix) if rank == 1 else None, 1)
    assert matrix.equal(rows * (rank == 1))
    dist.scatter(values := torch.zeros_like(own), list(rows) if rank == 2 else None, 2)
    assert values.equal(own)

    sending = dist.isend(own, (rank + 1) % 3, tag=7)
    dist.recv(values, (rank - 1) % 3, tag=7)
    sending.wait()
    assert values.equal(rows[rank - 1])

    assert tcp_connections() > 0
    dist.barrier()


@pytest.mark.parametrize("hosts", ["abc", "aba"])
def test_ranks_may_be_on_different_nodes(run_ranks, hosts):
    run_ranks(collectives_and_messages, 3, hosts)
