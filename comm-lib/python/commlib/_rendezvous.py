"""Initializes a process group's communicators, passing their ids through torch's store."""

import os

from torch._C._distributed_c10d import _DistributedBackendOptions

from . import _library
from ._communicator import Communicator, new_unique_id


def init_communicators(group: _DistributedBackendOptions) -> tuple[Communicator, Communicator]:
    """One communicator for collectives and one for messages, since all_to_all also sends."""
    _library.load()  # A rank without the library should say so before it waits for others.
    store, rank, size, timeout = group.store, group.group_rank, group.group_size, group.timeout
    # torchrun's store outlives its workers, and a killed attempt may have left its key behind.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    # Subgroups of different parents can get the same name, and so the same part of the store.
    first_member = min(group.global_ranks_in_group, default=0)
    key = f"commlib/ids/{attempt}/{first_member}"
    if rank == 0:
        store.set(key, (new_unique_id() + new_unique_id()).hex())
    store.wait([key], timeout)
    ids = bytes.fromhex(store.get(key).decode())

    collectives = Communicator(ids[: _library.UNIQUE_ID_BYTES], rank, size, timeout)
    try:
        # A later group may reuse the key. Here every rank has read it and none has moved on.
        if rank == 0:
            store.delete_key(key)
        return collectives, Communicator(ids[_library.UNIQUE_ID_BYTES :], rank, size, timeout)
    except BaseException as error:
        collectives.close_after(error)
        raise
