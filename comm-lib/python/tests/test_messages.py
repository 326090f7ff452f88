import pytest
import torch
import torch.distributed as dist

LONGER_THAN_THE_RING = 200_000


def tags_out_of_order(rank):
    messages = [(7, 1.0), (8, 2.0), (7, 3.0), (9, 4.0)]
    if rank == 0:
        for tag, value in messages:
            dist.send(torch.full([LONGER_THAN_THE_RING], value), 1, tag=tag)
    else:
        for tag, value in [messages[index] for index in (3, 0, 2, 1)]:
            received = torch.zeros(LONGER_THAN_THE_RING)
            dist.recv(received, 0, tag=tag)
            assert received.unique().tolist() == [value]


def test_messages_match_by_tag_and_then_by_order(run_ranks):
    run_ranks(tags_out_of_order, 2)


def receive_overtakes(rank):
    if rank == 0:
        dist.send(torch.tensor([2]), 1, tag=2)
        dist.barrier()
        dist.send(torch.tensor([1]), 1, tag=1)
    else:
        late, early = torch.tensor([0]), torch.tensor([0])
        pending = dist.irecv(late, 0, tag=1)
        dist.recv(early, 0, tag=2)
        assert not pending.is_completed()
        dist.barrier()
        pending.wait()
        assert (late.item(), early.item()) == (1, 2)


def test_a_waiting_receive_blocks_no_other(run_ranks):
    run_ranks(receive_overtakes, 2)


def ring_exchange(rank):
    received = torch.zeros(LONGER_THAN_THE_RING, 2)
    operations = [
        dist.P2POp(dist.isend, torch.full([LONGER_THAN_THE_RING], rank + 1.0), (rank + 1) % 3),
        dist.P2POp(dist.irecv, received[:, 1], (rank - 1) % 3),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert received.unique(dim=0).tolist() == [[0, (rank - 1) % 3 + 1]]


def test_every_rank_may_send_before_it_receives(run_ranks):
    run_ranks(ring_exchange, 3)


def wrong_shape(rank):
    if rank == 0:
        for message in torch.ones(3), torch.ones(2, dtype=torch.int32), torch.ones(2):
            dist.send(message, 1)
    else:
        received = torch.zeros(2)
        for sent in "3 of torch.float32", "2 of torch.int32":
            with pytest.raises(dist.DistBackendError, match=f"rank 0 sent {sent}"):
                dist.recv(received, 0)
        assert received.tolist() == [0, 0]
        dist.recv(received, 0)
        assert received.tolist() == [1, 1]


def test_a_message_that_does_not_fit_fails_only_its_receive(run_ranks):
    run_ranks(wrong_shape, 2)


def peer_leaves(rank):
    if rank < 2:
        with pytest.raises(dist.DistBackendError, match="rank 2"):
            dist.recv(torch.zeros(1), 2)
        sending = dist.isend(torch.tensor([rank]), 1 - rank)
        dist.recv(received := torch.tensor([-1]), 1 - rank)
        sending.wait()
        assert received.item() == 1 - rank


def test_a_lost_peer_fails_only_its_own_messages(run_ranks):
    run_ranks(peer_leaves, 3)
