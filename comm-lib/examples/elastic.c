/* A job survives a rank's death and adds a new rank: revoke, shrink and grow. */

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { RANKS = 3, VICTIM = 1 };

/* Carries the id for ncclCommGrow from rank 0 to the new rank. */
static int id_pipe[2];

static ncclResult_t sum(ncclComm_t comm) {
  int ranks, total = 1;
  CHECK(ncclCommCount(comm, &ranks));
  ncclResult_t outcome = ncclAllReduce(&total, &total, 1, ncclInt, ncclSum, comm, NULL);
  /* On a GPU, this returns an error where cudaStreamSynchronize would wait. */
  if (outcome == ncclSuccess) outcome = commlibStreamSynchronize(comm, NULL);
  REQUIRE(outcome != ncclSuccess || total == ranks, "the sum is %d among %d", total, ranks);
  return outcome;
}

static void old_rank(ncclUniqueId id, int rank) {
  ncclComm_t comm, shrunk, grown;
  int dead[RANKS], count = 0;
  CHECK(ncclCommInitRank(&comm, RANKS, id, rank));
  CHECK(sum(comm));
  if (rank == VICTIM) raise(SIGKILL);

  FAILS(sum(comm), ncclRemoteError, "rank 1 died");
  CHECK(commlibCommGetDeadRanks(comm, dead, &count));
  CHECK(ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
  CHECK(ncclCommShrink(comm, dead, count, &shrunk, NULL, NCCL_SHRINK_DEFAULT));
  CHECK(ncclCommDestroy(comm));
  CHECK(sum(shrunk));

  if (rank == 0) {
    CHECK(ncclCommGetUniqueId(shrunk, &id));
    REQUIRE(write(id_pipe[1], &id, sizeof id) == sizeof id, "cannot pass the id on");
  }
  CHECK(ncclCommGrow(shrunk, RANKS, rank == 0 ? &id : NULL, -1, &grown, NULL));
  CHECK(ncclCommDestroy(shrunk));
  CHECK(sum(grown));
  CHECK(ncclCommDestroy(grown));
}

static void new_rank(void) {
  ncclUniqueId id;
  ncclComm_t comm;
  close(id_pipe[1]);
  REQUIRE(read(id_pipe[0], &id, sizeof id) == sizeof id, "no id came");
  CHECK(ncclCommGrow(NULL, RANKS, &id, RANKS - 1, &comm, NULL));
  CHECK(sum(comm));
  CHECK(ncclCommDestroy(comm));
}

int main(void) {
  ncclUniqueId id;
  int status, passed = 0;
  CHECK(ncclGetUniqueId(&id));
  REQUIRE(pipe(id_pipe) == 0, "no pipe");
  for (int rank = 0; rank <= RANKS; rank++) {
    if (fork() != 0) continue;
    if (rank < RANKS) old_rank(id, rank);
    else new_rank();
    return 0;
  }
  close(id_pipe[1]);
  while (wait(&status) > 0) passed += status == 0;
  REQUIRE(passed == RANKS, "%d processes passed", passed);
  return 0;
}
