/* Errors are returned as result codes, with the cause in ncclGetLastError.
 *
 * usage: errors CASE */

#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "check.h"

static ncclComm_t comms[2];
static float values[2][4] = {{1, 2, 3, 4}, {10, 20, 30, 40}};

static ncclResult_t all_reduce(int rank, size_t count) {
  return ncclAllReduce(values[rank], values[rank], count, ncclFloat, ncclSum, comms[rank], NULL);
}

static void require_working(void) {
  CHECK(ncclGroupStart());
  CHECK(all_reduce(0, 4));
  CHECK(ncclGroupStart());
  CHECK(all_reduce(1, 4));
  CHECK(ncclGroupEnd());
  CHECK(ncclGroupEnd());
  REQUIRE(values[0][3] == 44 && values[1][0] == 11, "wrong sums: %g, %g", values[0][3], values[1][0]);
}

static void bad_arguments(void) {
  float* data = values[0];
  ncclComm_t comm = comms[0], other;
  ncclUniqueId id = {{0}};
  FAILS(ncclAllReduce(data, data, 1, 99, ncclSum, comm, NULL), ncclInvalidArgument, "99 is not a data type");
  FAILS(ncclAllReduce(data, data, 1, ncclFloat, 7, comm, NULL), ncclInvalidArgument, "7 is not a reduction");
  FAILS(ncclAllReduce(data, NULL, 1, ncclFloat, ncclSum, comm, NULL), ncclInvalidArgument, "buffer is null");
  FAILS(ncclAllReduce(data, data + 1, 2, ncclFloat, ncclSum, comm, NULL), ncclInvalidArgument, "overlap");
  FAILS(ncclBcast(data, (size_t)-1, ncclFloat, 0, comm, NULL), ncclInvalidArgument, "too large");
  FAILS(ncclBcast(data, 1, ncclFloat, 2, comm, NULL), ncclInvalidArgument, "no rank 2 among 2");
  FAILS(ncclSend(data, 1, ncclFloat, -1, comm, NULL), ncclInvalidArgument, "peer is -1");
  FAILS(ncclSend(data, 1, ncclFloat, 1, NULL, NULL), ncclInvalidArgument, "communicator is null");
  FAILS(ncclCommInitRank(&other, 2, id, 0), ncclInvalidArgument, "unique id");
  FAILS(ncclCommInitAll(&other, 0, NULL), ncclInvalidArgument, "not 0");
  FAILS(ncclCommInitAll(&other, 2147483647, NULL), ncclInvalidArgument, "not 2147483647");
  FAILS(ncclCommShrink(comm, (int[]){9}, 1, &other, NULL, NCCL_SHRINK_ABORT), ncclInvalidArgument, "no rank 9");
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  require_working();
}

static void bad_call_in_group(void) {
  CHECK(ncclGroupStart());
  CHECK(all_reduce(0, 4));
  FAILS(ncclRecv(values[1], 4, ncclFloat, 5, comms[1], NULL), ncclInvalidArgument, "no rank 5");
  FAILS(ncclGroupEnd(), ncclInvalidArgument, "no rank 5");
  require_working();
}

static void disagreement(void) {
  ncclResult_t state;
  CHECK(ncclGroupStart());
  CHECK(all_reduce(0, 4));
  CHECK(all_reduce(1, 3));
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "rank 1 called all_reduce(3 x float32, sum)");
  CHECK(ncclCommGetAsyncError(comms[0], &state));
  REQUIRE(state == ncclInvalidUsage, "the state is \"%s\"", ncclGetErrorString(state));
}

static void timeout(void) {
  FAILS(all_reduce(0, 4), ncclTimeout, "rank 1 did not arrive at all_reduce #1");
}

static void* wait_for_rank_1(void* unused) {
  CHECK(ncclSend(values[0], 1, ncclFloat, 1, comms[0], NULL));
  FAILS(all_reduce(0, 4), ncclInvalidUsage, "aborted");
  return unused;
}

static void abort_from_another_thread(void) {
  pthread_t waiter;
  REQUIRE(pthread_create(&waiter, NULL, wait_for_rank_1, NULL) == 0, "no thread");
  CHECK(ncclRecv(values[1], 1, ncclFloat, 0, comms[1], NULL));
  sleep(1); /* The waiter must be inside its call: abort frees the handle. */
  CHECK(ncclCommAbort(comms[0]));
  pthread_join(waiter, NULL);
  comms[0] = NULL;
}

/* Logging to a pipe that has no reader must not kill the process. */
static void closed_log(void) {
  int ends[2];
  REQUIRE(pipe(ends) == 0 && close(ends[0]) == 0 && dup2(ends[1], STDOUT_FILENO) >= 0, "no pipe");
  setenv("NCCL_DEBUG", "WARN", 1);
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  require_working();
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2, "usage: errors CASE");
  const char* name = argv[1];
  if (strcmp(name, "timeout") == 0) setenv("COMM_TIMEOUT", "1", 1);

  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id));
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommInitRank(&comms[rank], 2, id, rank));
  CHECK(ncclGroupEnd());

  if (strcmp(name, "bad_arguments") == 0) bad_arguments();
  else if (strcmp(name, "bad_call_in_group") == 0) bad_call_in_group();
  else if (strcmp(name, "disagreement") == 0) disagreement();
  else if (strcmp(name, "timeout") == 0) timeout();
  else if (strcmp(name, "abort") == 0) abort_from_another_thread();
  else if (strcmp(name, "closed_log") == 0) closed_log();
  else REQUIRE(0, "there is no case %s", name);

  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommDestroy(comms[rank]));
  return 0;
}
