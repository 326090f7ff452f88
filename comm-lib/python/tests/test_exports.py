import os
import subprocess
from pathlib import Path

import pytest
import torch


def nccl_symbols(library, which):
    table = subprocess.check_output(["nm", "--dynamic", which, "--portability", library], text=True)
    return {line.split()[0] for line in table.splitlines() if line.startswith("nccl")}


def test_the_library_has_every_function_that_torch_imports():
    user = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    if not user.exists():
        pytest.skip("this torch is built without CUDA")
    imported = nccl_symbols(user, "--undefined-only")
    assert "ncclAllReduce" in imported
    assert imported - nccl_symbols(os.environ["COMMLIB_LIBRARY"], "--defined-only") == set()
