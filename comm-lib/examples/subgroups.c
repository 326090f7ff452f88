/* One thread splits five ranks into the even and the odd, then shrinks away an aborted rank.
 *
 * usage: subgroups */

#include "check.h"

enum { RANKS = 5, LEFT_OUT = 4, ABORTED = 1 };

/* Each rank gives its own bit, so a sum shows who took part. Destroys the communicators. */
static void require_members(ncclComm_t* comms, const int* expected) {
  int members[RANKS] = {0};
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    if (!comms[rank]) continue;
    members[rank] = 1 << rank;
    CHECK(ncclAllReduce(&members[rank], &members[rank], 1, ncclInt, ncclSum, comms[rank], NULL));
  }
  CHECK(ncclGroupEnd());
  for (int rank = 0; rank < RANKS; rank++) {
    REQUIRE(members[rank] == expected[rank], "rank %d is with %#x", rank, members[rank]);
    if (comms[rank]) CHECK(ncclCommDestroy(comms[rank]));
  }
}

int main(void) {
  ncclComm_t all[RANKS], halves[RANKS], rest[RANKS] = {NULL};
  CHECK(ncclCommInitAll(all, RANKS, NULL));

  CHECK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    int color = rank == LEFT_OUT ? NCCL_SPLIT_NOCOLOR : rank % 2;
    CHECK(ncclCommSplit(all[rank], color, -rank, &halves[rank], NULL));
  }
  CHECK(ncclGroupEnd());
  int new_rank;
  CHECK(ncclCommUserRank(halves[3], &new_rank));
  REQUIRE(new_rank == 0, "the least key has rank %d", new_rank);
  require_members(halves, (int[]){0x5, 0xa, 0x5, 0xa, 0});

  CHECK(ncclCommAbort(all[ABORTED]));
  int excluded[] = {ABORTED};
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++) {
    if (rank != ABORTED) CHECK(ncclCommShrink(all[rank], excluded, 1, &rest[rank], NULL, NCCL_SHRINK_ABORT));
  }
  CHECK(ncclGroupEnd());
  require_members(rest, (int[]){0x1d, 0, 0x1d, 0x1d, 0x1d});

  for (int rank = 0; rank < RANKS; rank++) {
    if (rank != ABORTED) CHECK(ncclCommDestroy(all[rank]));
  }
  return 0;
}
