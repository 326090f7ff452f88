"""What PyTorch's own NCCL suite leaves out. These tests pass on NCCL too."""

import ctypes
import json
import os

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing
from torch import nn


def as_rank(rank, body, size, store):
    device = torch.device("cuda", rank)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", f"file://{store}", world_size=size, rank=rank, device_id=device)
    if body(rank, size) != "has left":
        torch.cuda.synchronize()
        dist.destroy_process_group()


@pytest.fixture
def on_ranks(tmp_path):
    def run(body, size=2):
        torch.multiprocessing.spawn(as_rank, (body, size, tmp_path / "store"), nprocs=size)

    return run


def sample(rank, count):
    return (torch.arange(count, device="cuda") * 31 + rank * 1009).remainder(8191).float()


def total(size, count):
    return sum(sample(rank, count) for rank in range(size))


def train(wrap, share):
    """Gives the loss of each step, on the rows of each batch that `share` picks."""
    torch.manual_seed(1)
    layers = [nn.Linear(64, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1)]
    model, truth = wrap(nn.Sequential(*layers).cuda()), torch.randn(64, 1) / 8
    optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
    losses = []
    for _ in range(30):
        inputs = torch.randn(128, 64)[share]
        loss = nn.functional.mse_loss(model(inputs.cuda()), (inputs @ truth).cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def training(rank, size):
    def in_buckets(model):
        return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)

    losses = train(in_buckets, slice(rank, None, size))
    dist.all_reduce(losses, dist.ReduceOp.AVG)
    torch.testing.assert_close(losses, train(lambda model: model, slice(None)), rtol=1e-4, atol=0)
    assert losses[-1] < losses[0] / 2
    if rank == 0:
        print("losses:", json.dumps(losses.tolist()))


def test_ddp_has_the_losses_of_one_process(on_ranks):
    on_ranks(training)


def graphs(rank, size):
    counts = [7, 100_000, 20_000_000]
    tensors = [torch.zeros(count, device="cuda") for count in counts]
    gathered = torch.zeros(size * counts[1], device="cuda")
    received = torch.zeros(counts[1], device="cuda")

    def work():
        dist.all_gather_into_tensor(gathered, tensors[1])
        send = dist.P2POp(dist.isend, tensors[1], (rank + 1) % size)
        receive = dist.P2POp(dist.irecv, received, (rank - 1) % size)
        for pending in dist.batch_isend_irecv([send, receive]):
            pending.wait()
        for tensor in tensors:
            dist.all_reduce(tensor)

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    for shift, run in enumerate([graph.replay, graph.replay, work, graph.replay]):
        for tensor in tensors:
            tensor.copy_(sample(rank, len(tensor)) + shift)
        run()
        for tensor in tensors:
            assert tensor.equal(total(size, len(tensor)) + size * shift)
        assert gathered.equal(torch.cat([sample(peer, counts[1]) for peer in range(size)]) + shift)
        assert received.equal(sample((rank - 1) % size, counts[1]) + shift)


def test_graphs_replay_between_eager_calls(on_ranks):
    on_ranks(graphs, 3)


def expandable_segments(rank, size):
    for count in [5, 3_000_000, 30_000_000]:
        tensor = sample(rank, count)
        dist.all_reduce(tensor)
        assert tensor.equal(total(size, count))
    assert all(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def test_buffers_may_be_in_expandable_segments(on_ranks, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    on_ranks(expandable_segments)


class LibraryMemory:
    def __init__(self, count):
        self.library, self.address = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p()
        result = self.library.ncclMemAlloc(ctypes.byref(self.address), ctypes.c_size_t(4 * count))
        assert result == 0
        data = (self.address.value, False)
        self.__cuda_array_interface__ = {
            "shape": (count,),
            "typestr": "<f4",
            "data": data,
            "version": 2,
        }


def registered_pool(rank, size):
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    pool, memory = torch.cuda.MemPool(), LibraryMemory(1_000_000)
    with torch.cuda.use_mem_pool(pool):
        pooled = torch.empty(1_000_000, device="cuda")
    backend.register_mem_pool(pool)
    for tensor in [pooled, torch.as_tensor(memory, device="cuda")]:
        dist.all_reduce(tensor.copy_(sample(rank, len(tensor))))
        assert tensor.equal(total(size, len(tensor)))
    backend.deregister_mem_pool(pool)
    assert memory.library.ncclMemFree(memory.address) == 0


def test_buffers_may_be_registered_or_come_from_the_library(on_ranks):
    on_ranks(registered_pool)


def shrinking(rank, size):
    dist.barrier()
    if rank == 1:
        dist.destroy_process_group()
        return "has left"
    survivors = dist.shrink_group([1])
    tensor = sample(survivors.rank(), 1000)
    dist.all_reduce(tensor, group=survivors)
    assert tensor.equal(total(size - 1, 1000))


def test_a_group_shrinks(on_ranks):
    on_ranks(shrinking, 3)


def several_communicators(rank, size):
    groups = [dist.split_group(split_ranks=ranks) for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]
    tensors = [sample(rank, 300_000) for _ in groups]
    backend = groups[0]._get_backend(torch.device("cuda"))
    backend._group_start()
    for tensor, group in zip(tensors, groups, strict=True):
        dist.all_reduce(tensor, group=group)
    backend._group_end()
    assert tensors[0].equal(sample(rank, 300_000) + sample(rank ^ 1, 300_000))
    assert tensors[1].equal(sample(rank, 300_000) + sample(rank ^ 2, 300_000))


def test_one_group_has_several_communicators(on_ranks):
    on_ranks(several_communicators, 4)


def scaled_sums(rank, size):
    for factor in [0.5, torch.full((1,), 0.5, device="cuda")]:
        tensor = sample(rank, 1000)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        assert tensor.equal(total(size, 1000) / 2)


def test_init_may_use_several_ids_and_not_block(on_ranks, monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_RANKS_PER_ROOT", "1")
    monkeypatch.setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
    on_ranks(scaled_sums)


def estimates(rank, size):
    tensor = sample(rank, 1_000_000)
    with dist._time_estimator(dist.group.WORLD, tensor.device) as simulation:
        dist.all_reduce(tensor)
    assert simulation.estimated_time > 0
    assert tensor.equal(sample(rank, len(tensor)))


def test_a_simulated_call_does_not_run(on_ranks):
    on_ranks(estimates)


def seeds(rank, size):
    seeds = [None] * size
    dist.all_gather_object(seeds, torch.initial_seed())
    assert len(set(seeds)) == size


def test_ranks_from_the_fork_server_have_seeds_of_their_own(on_ranks):
    on_ranks(seeds)


def last_gpu_alone(rank):
    assert (os.environ["CUDA_VISIBLE_DEVICES"], torch.cuda.device_count()) == ("3", 1)
    assert torch.ones(3, device="cuda").sum() == 3


def test_gpus_are_counted_and_chosen_as_usual(monkeypatch):
    assert torch.cuda.device_count() == 4
    assert torch.ones(3, device="cuda:3").to("cuda:1").sum() == 3
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(4)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    torch.multiprocessing.spawn(last_gpu_alone)
