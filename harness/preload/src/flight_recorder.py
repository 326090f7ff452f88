"""Runs in a rank's `__main__` just before its test is killed, so it defines only one name."""


def _harness_dump(path: bytes) -> None:
    """Writes the rank, and the end of PyTorch's flight recorder, as JSON."""
    import json
    import os
    import pickle
    import sys

    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not distributed.is_initialized():
        return
    # To name a frame, torch would import its whole compiler, which takes seconds.
    sys.modules.setdefault("torch._inductor", type(sys)("torch._inductor"))
    calls = []
    dump = getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_nccl_trace", None)
    entries = pickle.loads(dump()).get("entries", []) if dump else []
    unfinished = [entry for entry in entries if entry["state"] != "completed"]
    torch = os.path.dirname(sys.modules["torch"].__file__ or "") + os.sep
    standard = os.path.dirname(os.__file__)

    def is_users(file: str) -> bool:
        return not file.startswith(torch) and os.path.dirname(file) != standard

    for entry in unfinished[:3] or entries[-1:]:
        frames = [frame for frame in entry.get("frames", []) if is_users(frame["filename"])]
        place = " at {filename}:{line} in {name}".format_map(frames[0]) if frames else ""
        number = entry.get("p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id")
        group = " ".join(entry.get("process_group", ()))
        call = f"{entry['profiling_name']} #{number} of group {group}, sizes {entry['input_sizes']}"
        calls.append(f"{call}: {entry['state']}{place}")
    with open(path, "w") as file:
        json.dump(
            {"rank": distributed.get_rank(), "size": distributed.get_world_size(), "calls": calls},
            file,
        )
