import os
import re
import subprocess
from pathlib import Path

import pytest
import torch


def nccl_symbols(library, which):
    table = subprocess.check_output(["nm", "--dynamic", which, "--portability", library], text=True)
    # The functions named ncclEp* are those of another library, libnccl_ep.
    return set(re.findall(r"^nccl(?!Ep[A-Z])\w+", table, re.MULTILINE))


def is_elf(path):
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def test_the_library_has_every_function_that_torch_imports():
    libraries = [path for path in Path(torch.__file__).parent.rglob("*.so*") if is_elf(path)]
    imports = {path.name: nccl_symbols(path, "--undefined-only") for path in libraries}
    if "libtorch_cuda.so" not in imports:
        pytest.skip("this torch is built without CUDA")
    assert "ncclAllReduce" in imports["libtorch_cuda.so"]
    exported = nccl_symbols(os.environ["COMMLIB_LIBRARY"], "--defined-only")
    missing = {name: symbols - exported for name, symbols in imports.items() if symbols - exported}
    assert missing == {}
