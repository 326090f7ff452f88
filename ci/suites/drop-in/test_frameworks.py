"""Small JAX and CuPy programs, with a process for each rank. They pass on NCCL too."""

import multiprocessing
import os
import socket

import numpy as np
import pytest

SIZE = 2
COUNTS = [8, 2_000_000]


def as_rank(body, rank, shared):
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible[rank]
    body(rank, shared)


def on_ranks(body, shared):
    context = multiprocessing.get_context("spawn")
    ranks = [context.Process(target=as_rank, args=(body, rank, shared)) for rank in range(SIZE)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * SIZE


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def sample(rank, count):
    return ((np.arange(count) * 31 + rank * 1009) % 8191).astype(np.float32)


def expected_results(rank, count):
    inputs = np.stack([sample(peer, count) for peer in range(SIZE)])
    blocks = inputs.reshape(SIZE, SIZE, -1)
    return {
        "sum": inputs.sum(0),
        "max": inputs.max(0),
        "all_gather": inputs.ravel(),
        "reduce_scatter": blocks.sum(0)[rank],
        "all_to_all": blocks[:, rank].ravel(),
        "shift": inputs[rank - 1],
    }


def init_jax(rank, port):
    import jax

    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, SIZE, rank, [0], coordinator_bind_address=address)
    mesh = jax.sharding.Mesh(jax.devices(), "ranks")
    assert mesh.size == SIZE
    return jax, jax.sharding.NamedSharding(mesh, jax.P("ranks"))


def jax_collectives(rank, port):
    jax, rows = init_jax(rank, port)
    ring = [(peer, (peer + 1) % SIZE) for peer in range(SIZE)]

    @jax.jit
    @jax.shard_map(mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec, check_vma=False)
    def collectives(own):
        return {
            "sum": jax.lax.psum(own, "ranks"),
            "max": jax.lax.pmax(own, "ranks"),
            "all_gather": jax.lax.all_gather(own, "ranks", tiled=True),
            "reduce_scatter": jax.lax.psum_scatter(own, "ranks", tiled=True),
            "all_to_all": jax.lax.all_to_all(own, "ranks", 0, 0, tiled=True),
            "shift": jax.lax.ppermute(own, "ranks", ring),
        }

    for count in COUNTS:
        results = collectives(jax.make_array_from_process_local_data(rows, sample(rank, count)))
        for name, expected in expected_results(rank, count).items():
            np.testing.assert_array_equal(results[name].addressable_data(0), expected, name)


def test_jax_collectives(port):
    on_ranks(jax_collectives, port)


def jax_training(rank, port):
    jax, rows = init_jax(rank, port)
    random = np.random.default_rng(1)
    inputs, truth = random.normal(size=(256, 16)), random.normal(size=16)
    whole = [array.astype(np.float32) for array in (inputs, inputs @ truth)]
    batch = [jax.make_array_from_callback(it.shape, rows, it.__getitem__) for it in whole]

    @jax.jit
    def step(weights, inputs, targets):
        gradient = jax.grad(lambda it: (((inputs * it).sum(1) - targets) ** 2).mean())(weights)
        return weights - 0.3 * gradient

    weights = np.zeros(16, np.float32)
    for _ in range(60):
        weights = step(weights, *batch)
    np.testing.assert_allclose(weights.addressable_data(0), truth, atol=1e-4)


def test_jax_trains_on_sharded_data(port):
    on_ranks(jax_training, port)


def init_cupy(rank, ids):
    import cupy
    from cupy.cuda import nccl

    if rank == 0:
        ids.put(own := nccl.get_unique_id())
    return cupy, nccl, nccl.NcclCommunicator(SIZE, own if rank == 0 else ids.get(), rank)


def cupy_collectives(rank, ids):
    cupy, nccl, comm = init_cupy(rank, ids)
    for count in COUNTS:
        expected, own = expected_results(rank, count), cupy.asarray(sample(rank, count))
        results = {name: cupy.zeros(len(values), cupy.float32) for name, values in expected.items()}
        send, to = own.data.ptr, {name: array.data.ptr for name, array in results.items()}
        block, kind = count // SIZE, nccl.NCCL_FLOAT32
        comm.allReduce(send, to["sum"], count, kind, nccl.NCCL_SUM, 0)
        comm.allReduce(send, to["max"], count, kind, nccl.NCCL_MAX, 0)
        comm.allGather(send, to["all_gather"], count, kind, 0)
        comm.reduceScatter(send, to["reduce_scatter"], block, kind, nccl.NCCL_SUM, 0)
        nccl.groupStart()
        comm.send(send, count, kind, (rank + 1) % SIZE, 0)
        comm.recv(to["shift"], count, kind, (rank - 1) % SIZE, 0)
        for peer in range(SIZE):
            comm.send(send + 4 * block * peer, block, kind, peer, 0)
            comm.recv(to["all_to_all"] + 4 * block * peer, block, kind, peer, 0)
        nccl.groupEnd()
        for name, values in expected.items():
            np.testing.assert_array_equal(results[name].get(), values, name)
    comm.destroy()


def test_cupy_collectives():
    on_ranks(cupy_collectives, multiprocessing.get_context("spawn").SimpleQueue())


def cupy_graph(rank, ids):
    cupy, nccl, comm = init_cupy(rank, ids)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        values = cupy.ones(100_000, cupy.float32)
        address, kind = values.data.ptr, nccl.NCCL_FLOAT32
        comm.allReduce(address, address, len(values), kind, nccl.NCCL_SUM, stream.ptr)
        values += 1
        stream.begin_capture()
        comm.allReduce(address, address, len(values), kind, nccl.NCCL_SUM, stream.ptr)
        values += 1
        graph = stream.end_capture()
        for _ in range(10):
            graph.launch()
        np.testing.assert_array_equal(values.get(), 2**12 - 1)
    del graph
    comm.destroy()


def test_cupy_replays_a_graph():
    on_ranks(cupy_graph, multiprocessing.get_context("spawn").SimpleQueue())
