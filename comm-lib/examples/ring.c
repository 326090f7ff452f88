/* One thread drives every rank of a ring. Each rank passes a buffer to the next until every buffer
 * has gone all the way round.
 *
 * usage: ring RANKS */

#include "check.h"

enum { MAX_RANKS = 64, COUNT = 300007 };

int main(int argc, char** argv) {
  int ranks = argc == 2 ? atoi(argv[1]) : 0;
  REQUIRE(ranks >= 1 && ranks <= MAX_RANKS, "usage: ring RANKS");

  ncclComm_t comms[MAX_RANKS];
  float *held[MAX_RANKS], *arriving[MAX_RANKS];
  CHECK(ncclCommInitAll(comms, ranks, NULL));
  for (int rank = 0; rank < ranks; rank++) {
    held[rank] = floats(COUNT);
    arriving[rank] = floats(COUNT);
    for (size_t i = 0; i < COUNT; i++) held[rank][i] = sample(rank, i);
  }

  for (int hops = 1; hops <= ranks; hops++) {
    /* Outside a group, the first send would wait for a receive that this thread has yet to make. */
    CHECK(ncclGroupStart());
    for (int rank = 0; rank < ranks; rank++) {
      CHECK(ncclSend(held[rank], COUNT, ncclFloat, (rank + 1) % ranks, comms[rank], NULL));
      CHECK(ncclRecv(arriving[rank], COUNT, ncclFloat, (rank + ranks - 1) % ranks, comms[rank], NULL));
    }
    CHECK(ncclGroupEnd());

    for (int rank = 0; rank < ranks; rank++) {
      float* arrived = arriving[rank];
      arriving[rank] = held[rank];
      held[rank] = arrived;
      int origin = (rank + ranks - hops) % ranks;
      for (size_t i = 0; i < COUNT; i++) {
        REQUIRE(arrived[i] == sample(origin, i), "hop %d, rank %d, element %zu is %g, not %g", hops,
                rank, i, arrived[i], sample(origin, i));
      }
    }
  }

  for (int rank = 0; rank < ranks; rank++) {
    CHECK(ncclCommDestroy(comms[rank]));
    free(held[rank]);
    free(arriving[rank]);
  }
  return 0;
}
