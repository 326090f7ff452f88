/* Runs one collective between processes that share a unique id, out of place and in place,
 * and checks every element.
 *
 * usage: collectives OPERATION */

#include <stdbool.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

enum { RANKS = 3, ROOT = 1 };

static const char* operation;
static ncclComm_t comm;
static int rank;

static bool is(const char* name) { return strcmp(operation, name) == 0; }

static float sum(size_t index) {
  float total = 0;
  for (int other = 0; other < RANKS; other++) total += sample(other, index);
  return total;
}

static ncclResult_t call(const float* send, float* recv, size_t count) {
  if (is("all_reduce")) return ncclAllReduce(send, recv, count, ncclFloat, ncclSum, comm, NULL);
  if (is("broadcast")) return ncclBroadcast(send, recv, count, ncclFloat, ROOT, comm, NULL);
  if (is("reduce")) return ncclReduce(send, recv, count, ncclFloat, ncclSum, ROOT, comm, NULL);
  if (is("all_gather")) return ncclAllGather(send, recv, count, ncclFloat, comm, NULL);
  if (is("reduce_scatter")) return ncclReduceScatter(send, recv, count, ncclFloat, ncclSum, comm, NULL);
  if (is("all_to_all")) return ncclAlltoAll(send, recv, count, ncclFloat, comm, NULL);
  if (is("gather")) return ncclGather(send, recv, count, ncclFloat, ROOT, comm, NULL);
  REQUIRE(is("scatter"), "there is no operation %s", operation);
  return ncclScatter(send, recv, count, ncclFloat, ROOT, comm, NULL);
}

static float expected(size_t index, size_t count) {
  if (is("all_reduce") || is("reduce")) return sum(index);
  if (is("broadcast")) return sample(ROOT, index);
  if (is("reduce_scatter")) return sum(rank * count + index);
  if (is("scatter")) return sample(ROOT, rank * count + index);
  if (is("all_to_all")) return sample(index / count, rank * count + index % count);
  return sample(index / count, index % count);
}

static void run(size_t count, bool in_place) {
  size_t send_count = count * (is("reduce_scatter") || is("all_to_all") || is("scatter") ? RANKS : 1);
  size_t recv_count = count * (is("all_gather") || is("all_to_all") || is("gather") ? RANKS : 1);
  float* memory = floats(2 * RANKS * count);
  float *send = memory, *recv = memory + RANKS * count;
  if (in_place) {
    send = memory + (send_count < recv_count ? rank * count : 0);
    recv = memory + (recv_count < send_count ? rank * count : 0);
  }
  for (size_t i = 0; i < send_count; i++) send[i] = sample(rank, i);

  CHECK(call(send, recv, count));

  bool has_result = rank == ROOT || !(is("reduce") || is("gather"));
  for (size_t i = 0; has_result && i < recv_count; i++) {
    REQUIRE(recv[i] == expected(i, count), "%s of %zu: rank %d, element %zu is %g, not %g", operation,
            count, rank, i, recv[i], expected(i, count));
  }
  free(memory);
}

static void run_rank(ncclUniqueId id) {
  int ranks, own;
  CHECK(ncclCommInitRank(&comm, RANKS, id, rank));
  CHECK(ncclCommCount(comm, &ranks));
  CHECK(ncclCommUserRank(comm, &own));
  REQUIRE(ranks == RANKS && own == rank, "rank %d of %d is rank %d of %d", rank, RANKS, own, ranks);
  for (size_t count = 1; count < 1000000; count = count * 9 + 2) {
    run(count, false);
    run(count, true);
  }
  CHECK(commlibBarrier(comm, NULL));
  CHECK(ncclCommDestroy(comm));
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2, "usage: collectives OPERATION");
  operation = argv[1];
  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id));
  for (rank = 0; rank < RANKS; rank++) {
    pid_t child = fork();
    REQUIRE(child >= 0, "fork failed");
    if (child == 0) {
      run_rank(id);
      return 0;
    }
  }
  int failures = 0;
  for (int status; wait(&status) > 0;) failures += status != 0;
  return failures != 0;
}
