import functools

import pytest
import torch
import torch.distributed as dist


def save_and_load(root, rank):
    import torch.distributed.checkpoint as dcp  # Slow, so only these ranks import it.

    name, weights = f"weights of {rank}", torch.full([1000], rank + 1.0)
    saving = dcp.async_save({name: weights}, checkpoint_id=root, process_group=dist.new_group())
    dist.all_reduce(weights)
    saving.result()
    dcp.async_save({name: weights}, checkpoint_id=root / "later").result()

    for path, expected in (root, rank + 1), (root / "later", 3):
        dcp.load(loaded := {name: torch.zeros(1000)}, checkpoint_id=path)
        assert loaded[name].unique().tolist() == [expected]


def test_a_checkpoint_is_saved_in_the_background(run_ranks, tmp_path):
    run_ranks(functools.partial(save_and_load, tmp_path / "checkpoint"), 2)


def questions_about_a_group(rank):
    group, cpu = dist.new_group(), torch.device("cpu")
    assert group._device_types == [cpu]
    backend = group._get_backend(cpu)
    assert (backend.name(), backend.rank(), backend.supports_splitting) == ("commlib", rank, False)
    with pytest.raises(RuntimeError, match="cuda"):
        group._get_backend(torch.device("cuda"))

    group.get_group_store().set(f"from {rank}", "hello")
    before = group._get_sequence_number_for_group()
    dist.barrier(group)
    assert group._get_sequence_number_for_group() == before + 1
    assert group.get_group_store().get(f"from {1 - rank}") == b"hello"
    dist.barrier()


def test_a_group_answers_what_torch_s_tools_ask(run_ranks):
    run_ranks(questions_about_a_group, 2)
