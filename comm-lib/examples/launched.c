/* Each process that a launcher starts becomes a rank, and they take a weighted sum.
 *
 * usage: COMM_BACKEND=host mpirun -n 4 launched, or the same with srun or torchrun --no-python */

#include "check.h"

int main(void) {
  ncclComm_t comm;
  int rank, ranks;
  CHECK(commlibCommInitFromLauncher(&comm));
  CHECK(ncclCommUserRank(comm, &rank));
  CHECK(ncclCommCount(comm, &ranks));

  ncclRedOp_t weighted;
  float weight = rank + 1, value = 2;
  CHECK(ncclRedOpCreatePreMulSum(&weighted, &weight, ncclFloat, ncclScalarHostImmediate, comm));
  CHECK(ncclAllReduce(&value, &value, 1, ncclFloat, weighted, comm, NULL));
  CHECK(ncclRedOpDestroy(weighted, comm));
  REQUIRE(value == ranks * (ranks + 1), "rank %d has %g", rank, value);
  printf("rank %d of %d has %g\n", rank, ranks, value);
  CHECK(ncclCommDestroy(comm));
  return 0;
}
