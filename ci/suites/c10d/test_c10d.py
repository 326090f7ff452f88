"""Runs PyTorch's own c10d suite, as its wheel ships it, against the commlib back end."""

import atexit
import fnmatch
import inspect
import multiprocessing
import os
import shutil
import tempfile

BACKEND = "commlib"
USUAL_WORLD_SIZE = 4
# The suite skips its tests of partial groups in a world smaller than this.
LARGE_WORLD_SIZE = 8

# These run on the CPU and need no feature of another back end, but ask for one by name.
# Gloo's sparse tensors and monitored_barrier are such features, so their tests stay skipped.
TESTS_TO_UNSKIP = [
    "test_all_reduce_coalesced_*",
    "test_all_to_all*",
    "test_barrier_timeout_*",
    "test_batch_isend_irecv_gloo*",
    "test_batch_isend_irecv_op_list_err",
    "test_grads_same_across_ranks_with_no_sync",
    "test_scatter_object_list",
]

# The suite leaves temporary files behind, so all of them go here.
temp_dir = tempfile.tempdir = tempfile.mkdtemp(prefix="c10d-")
atexit.register(shutil.rmtree, temp_dir, ignore_errors=True)

# torch and the suite read these while they are imported.
os.environ.update(
    BACKEND=BACKEND,
    WORLD_SIZE=str(USUAL_WORLD_SIZE),
    TEMP_DIR=temp_dir,
    INIT_METHOD=f"file://{temp_dir}/store",
    NCCL_SOCKET_IFNAME="lo",
    CUDA_VISIBLE_DEVICES="",
    OMP_NUM_THREADS="1",  # OpenMP's threads do not survive a fork.
)

from torch.testing._internal.common_distributed import DistTestCases  # noqa: E402

import commlib  # noqa: E402, F401

# The object collectives' tests ask for "gpu" but run on the CPU. Real GPU tests skip themselves.
for feature in ("ddp", "gpu", "plugin", "subgroup"):
    DistTestCases.backend_feature[feature].add(BACKEND)

from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402


def unskip_tests() -> None:
    tests = vars(suite.DistributedTest._DistTestBase)
    skipped = [name for name, test in tests.items() if hasattr(test, "__unittest_skip__")]
    for pattern in TESTS_TO_UNSKIP:
        names = [name for name in fnmatch.filter(skipped, pattern) if "cuda" not in name]
        if not names:
            raise LookupError(f"PyTorch's suite skips no test like {pattern}")
        for name in names:
            tests[name].__unittest_skip__ = False


unskip_tests()


class TestCommlib(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def setUp(self) -> None:
        test = getattr(self, self._testMethodName)
        is_large = "@skip_if_small_worldsize" in inspect.getsource(test)
        if is_large:
            # Newer versions note this skip at import, from the usual size. The ranks check again.
            vars(test).pop("_skipped_reason", None)
        os.environ["WORLD_SIZE"] = str(LARGE_WORLD_SIZE if is_large else USUAL_WORLD_SIZE)
        super().setUp()
        # A spawned rank would spend seconds importing torch.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def _check_return_codes(self, fn: object, elapsed_time: float) -> None:
        super()._check_return_codes(fn, elapsed_time)
        # The suite overlooks a crash in any rank but the first.
        exit_codes = [process.exitcode for process in self.processes]
        self.assertFalse(any(exit_codes), f"the ranks exited with {exit_codes}")
