/* A parent makes an id and forks its ranks, at once and without exec.
 *
 * usage: forked RANKS RUNS */

#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

static void run_rank(ncclUniqueId id, int rank, int ranks) {
  ncclComm_t comm;
  int total = 1;
  alarm(60); /* A hang ends the rank, and so fails the run. */
  CHECK(ncclCommInitRank(&comm, ranks, id, rank));
  CHECK(ncclAllReduce(&total, &total, 1, ncclInt, ncclSum, comm, NULL));
  REQUIRE(total == ranks, "the sum is %d", total);
  _exit(0);
}

int main(int argc, char** argv) {
  REQUIRE(argc == 3, "usage: forked RANKS RUNS");
  int ranks = atoi(argv[1]), runs = atoi(argv[2]), status;
  for (int run = 0; run < runs; run++) {
    ncclUniqueId id;
    CHECK(ncclGetUniqueId(&id));
    for (int rank = 0; rank < ranks; rank++) {
      pid_t child = fork();
      REQUIRE(child >= 0, "cannot fork");
      if (child == 0) run_rank(id, rank, ranks);
    }
    while (wait(&status) > 0) REQUIRE(status == 0, "a rank of run %d ended with the status %d", run, status);
  }
  printf("%d runs of %d ranks\n", runs, ranks);
  return 0;
}
