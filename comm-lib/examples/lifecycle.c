/* A communicator's lifecycle: options, non-blocking init, finalize, and memory.
 *
 * usage: lifecycle CASE */

#include <dirent.h>
#include <stddef.h>
#include <unistd.h>

#include "check.h"

/* NCCL declares it in a C++ header. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const void* requirements, void* result);
/* The profiling alias of ncclCommCount, which an interposing profiler calls. */
ncclResult_t pncclCommCount(ncclComm_t comm, int* ranks);

static ncclComm_t comms[2];
static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
static ncclUniqueId id;

static ncclResult_t state_of(ncclComm_t comm) {
  ncclResult_t state;
  CHECK(ncclCommGetAsyncError(comm, &state));
  return state;
}

static ncclResult_t outcome_of(ncclComm_t comm) {
  while (state_of(comm) == ncclInProgress) usleep(1000);
  return state_of(comm);
}

#define IN_PROGRESS(call) REQUIRE((call) == ncclInProgress, "%s is not in progress", #call)

static int threads(void) {
  int count = 0;
  DIR* tasks = opendir("/proc/self/task");
  for (struct dirent* task; (task = readdir(tasks));) count += task->d_name[0] != '.';
  closedir(tasks);
  return count;
}

/* If a thread leaks, this waits until the test times out. */
static void await_only_this_thread(void) {
  while (threads() > 1) usleep(1000);
}

static void require_sum(ncclComm_t* ranks, float* values) {
  values[0] = 1, values[1] = 2;
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++)
    CHECK(ncclAllReduce(&values[rank], &values[rank], 1, ncclFloat, ncclSum, ranks[rank], NULL));
  CHECK(ncclGroupEnd());
  REQUIRE(values[0] == 3 && values[1] == 3, "wrong sums: %g, %g", values[0], values[1]);
}

static void init_both(void) {
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config));
  CHECK(ncclGroupEnd());
}

/* One thread initializes two ranks without a group, which only works if no call blocks. */
static void non_blocking(void) {
  ncclComm_t children[2], survivor;
  float values[2];
  int number;
  config.blocking = 0;
  IN_PROGRESS(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config));
  IN_PROGRESS(state_of(comms[0]));
  FAILS(ncclBcast(values, 1, ncclFloat, 0, comms[0], NULL), ncclInvalidArgument, "in progress");
  IN_PROGRESS(ncclCommInitRankConfig(&comms[1], 2, id, 1, &config));
  for (int rank = 0; rank < 2; rank++) CHECK(outcome_of(comms[rank]));
  require_sum(comms, values);

  for (int rank = 0; rank < 2; rank++) IN_PROGRESS(ncclCommSplit(comms[rank], 0, -rank, &children[rank], NULL));
  for (int rank = 0; rank < 2; rank++) CHECK(outcome_of(comms[rank]));
  for (int rank = 0; rank < 2; rank++) CHECK(outcome_of(children[rank]));
  CHECK(ncclCommUserRank(children[0], &number));
  REQUIRE(number == 1, "the child's rank is %d", number);
  require_sum(children, values);

  IN_PROGRESS(ncclCommShrink(children[0], (int[]){0}, 1, &survivor, NULL, NCCL_SHRINK_DEFAULT));
  CHECK(outcome_of(survivor));
  CHECK(ncclCommCount(survivor, &number));
  REQUIRE(number == 1, "%d ranks survive", number);
  CHECK(ncclCommDestroy(survivor));

  CHECK(outcome_of(children[0]));
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommFinalize(children[rank]));
  IN_PROGRESS(ncclGroupEnd());
  for (int rank = 0; rank < 2; rank++) CHECK(outcome_of(children[rank]));
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommDestroy(children[rank]));
}

static void abort_init(void) {
  ncclComm_t comm;
  setenv("NCCL_COMM_BLOCKING", "0", 1);
  IN_PROGRESS(ncclCommInitRank(&comm, 2, id, 0));
  CHECK(ncclCommAbort(comm));
  while (threads() > 2) usleep(1000); /* The bootstrap root stays, to fail late ranks. */
}

static void failed_init(void) {
  config.blocking = 0;
  IN_PROGRESS(ncclCommInitRankConfig(&comms[0], 2, id, 0, &config));
  IN_PROGRESS(ncclCommInitRankConfig(&comms[1], 3, id, 1, &config));
  for (int rank = 0; rank < 2; rank++) FAILS(outcome_of(comms[rank]), ncclInvalidUsage, "rank 1 expects 3");
  FAILS(ncclCommFinalize(comms[0]), ncclInvalidUsage, "rank 1 expects 3");
}

#define REFUSED(change, cause)                                                               \
  do {                                                                                       \
    ncclConfig_t bad = config;                                                               \
    change;                                                                                  \
    FAILS(ncclCommInitRankConfig(&comms[0], 1, id, 0, &bad), ncclInvalidArgument, cause);    \
    REQUIRE(comms[0] == NULL, "a refused init gave a communicator");                        \
  } while (0)

static void configs(void) {
  REFUSED(bad.magic = 0, "NCCL_CONFIG_INITIALIZER");
  REFUSED(bad.blocking = 2, "blocking is 2");
  REFUSED(bad.maxCTAs = 0, "maxCTAs is 0");
  REFUSED((bad.minCTAs = 5, bad.maxCTAs = 4), "minCTAs is 5, and must be at most 4");

  /* Any value that a cluster sets for NCCL is accepted. */
  ncclUniqueId other;
  config.netName = "IB";
  setenv("NCCL_COMM_BLOCKING", "2", 1);
  CHECK(ncclGetUniqueId(&other));
  CHECK(ncclCommInitRankConfig(&comms[0], 1, other, 0, &config));
  CHECK(ncclCommDestroy(comms[0]));

  /* A program from before 2.17 has a shorter struct, and anything may follow it. */
  memset(&config.cgaClusterSize, 0xff, sizeof config - offsetof(ncclConfig_t, cgaClusterSize));
  config.size = 24, config.version = 21600;
  init_both();
  require_sum(comms, (float[2]){0});

  /* The parent's config decides whether the shrink blocks. */
  ncclComm_t child;
  config.blocking = 0;
  CHECK(ncclCommShrink(comms[0], (int[]){1}, 1, &child, &config, NCCL_SHRINK_DEFAULT));
  IN_PROGRESS(ncclCommFinalize(child));
  CHECK(ncclCommDestroy(child));
}

static void call_configs(void) {
  ncclCollConfig_t options[2] = {NCCL_COLLCONFIG_INITIALIZER, NCCL_COLLCONFIG_INITIALIZER}, unset = {0};
  float values[2] = {1, 2}, gathered[2][2];
  init_both();
  FAILS(ncclBroadcastConfig(values, values, 1, ncclFloat, 0, comms[0], NULL, &unset), ncclInvalidArgument,
        "NCCL_COLLCONFIG_INITIALIZER");
  options[0].maxCTAs = options[1].maxCTAs = 4;
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) {
    float* own = &values[rank];
    CHECK(ncclAllGatherConfig(own, gathered[rank], 1, ncclFloat, comms[rank], NULL, NULL));
    CHECK(ncclAllReduceConfig(own, own, 1, ncclFloat, ncclSum, comms[rank], NULL, &options[rank]));
  }
  CHECK(ncclGroupEnd());
  REQUIRE(gathered[0][1] == 2 && gathered[1][0] == 1 && values[0] == 3 && values[1] == 3, "wrong results");

  options[1].maxCTAs = 2;
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++)
    CHECK(ncclBroadcastConfig(values, &values[rank], 1, ncclFloat, 0, comms[rank], NULL, &options[rank]));
  FAILS(ncclGroupEnd(), ncclInvalidUsage, "at most 2 blocks");
}

static void revoke_both(void) {
  ncclComm_t children[2];
  init_both();
  FAILS(ncclCommRevoke(comms[0], 1), ncclInvalidArgument, "not a flag");
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommRevoke(comms[rank], NCCL_REVOKE_DEFAULT));
  CHECK(state_of(comms[0]));
  FAILS(commlibBarrier(comms[0], NULL), ncclInvalidUsage, "revoked");
  FAILS(ncclCommRevoke(comms[0], NCCL_REVOKE_DEFAULT), ncclInvalidArgument, "revoked already");
  FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "revoked");
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommSplit(comms[rank], 0, 0, &children[rank], NULL));
  CHECK(ncclGroupEnd());
  require_sum(children, (float[2]){0});
}

static void grow_in_a_group(void) {
  ncclComm_t alone;
  int ranks;
  CHECK(ncclCommInitRank(&alone, 1, id, 0));
  CHECK(ncclCommGetUniqueId(alone, &id));
  FAILS(ncclCommGrow(alone, 2, &id, 0, &comms[0], NULL), ncclInvalidArgument, "the rank -1");
  FAILS(ncclCommGrow(NULL, 2, NULL, 1, &comms[1], NULL), ncclInvalidArgument, "the id and its rank");
  CHECK(ncclGroupStart());
  CHECK(ncclCommGrow(NULL, 2, &id, 1, &comms[1], NULL));
  CHECK(ncclCommGrow(alone, 2, NULL, -1, &comms[0], NULL));
  CHECK(ncclGroupEnd());
  CHECK(pncclCommCount(comms[0], &ranks));
  REQUIRE(ranks == 2, "there are %d ranks", ranks);
  require_sum(comms, (float[2]){0});
}

static void scalable(void) {
  ncclUniqueId ids[2] = {id};
  CHECK(ncclGetUniqueId(&ids[1]));
  FAILS(ncclCommInitRankScalable(&comms[0], 2, 0, 3, ids, NULL), ncclInvalidArgument, "1 to 2 ids");
  CHECK(ncclGroupStart());
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommInitRankScalable(&comms[rank], 2, rank, 2, ids, NULL));
  CHECK(ncclGroupEnd());
  require_sum(comms, (float[2]){0});
  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommDestroy(comms[rank]));
  comms[0] = comms[1] = NULL;
  await_only_this_thread();
}

static void finalize(void) {
  float value = 0;
  int size;
  init_both();
  CHECK(ncclCommFinalize(comms[0]));
  FAILS(ncclCommFinalize(comms[0]), ncclInvalidArgument, "finalized");
  FAILS(ncclBcast(&value, 1, ncclFloat, 0, comms[0], NULL), ncclInvalidArgument, "finalized");
  CHECK(ncclCommCount(comms[0], &size));
  CHECK(state_of(comms[1]));
}

static void memory(void) {
  void *buffer, *handle;
  ncclWindow_t window;
  init_both();
  CHECK(ncclMemAlloc(&buffer, 1 << 20));
  CHECK(ncclCommRegister(comms[0], buffer, 1 << 20, &handle));
  CHECK(ncclCommWindowRegister(comms[0], buffer, 1 << 20, &window, NCCL_WIN_COLL_SYMMETRIC));
  require_sum(comms, buffer);
  CHECK(ncclCommWindowDeregister(comms[0], window));
  FAILS(ncclCommWindowDeregister(comms[0], window), ncclInvalidArgument, "no such window");
  FAILS(ncclCommDeregister(comms[1], handle), ncclInvalidUsage, "no such registration");
  CHECK(ncclCommDeregister(comms[0], handle));
  FAILS(ncclCommDeregister(comms[0], handle), ncclInvalidUsage, "no such registration");
  CHECK(ncclMemFree(buffer));
  FAILS(ncclMemFree(buffer), ncclInvalidArgument, "not a live allocation");
  FAILS(ncclMemAlloc(&buffer, (size_t)-1 / 2), ncclSystemError, "allocating");
}

/* Only one rank calls, so a call that ran would wait for ever. */
static float microseconds_for(size_t count) {
  ncclSimInfo_t simulation = NCCL_SIM_INFO_INITIALIZER;
  float* values = floats(count);
  CHECK(ncclGroupStart());
  CHECK(ncclAllReduce(values, values, count, ncclFloat, ncclSum, comms[0], NULL));
  CHECK(ncclGroupSimulateEnd(&simulation));
  free(values);
  return simulation.estimatedTime;
}

static void simulate(void) {
  init_both();
  float small = microseconds_for(1), large = microseconds_for(1 << 24);
  REQUIRE(small > 0 && large > 100 * small, "the estimates are %g and %g", small, large);
  require_sum(comms, (float[2]){0});
}

static void device_side(void) {
  init_both();
  FAILS(ncclDevCommCreate(comms[0], NULL, NULL), ncclInvalidUsage, "device-side interface");
  require_sum(comms, (float[2]){0});
}

int main(int argc, char** argv) {
  REQUIRE(argc == 2, "usage: lifecycle CASE");
  const char* name = argv[1];
  CHECK(ncclGetUniqueId(&id));

  if (strcmp(name, "non_blocking") == 0) non_blocking();
  else if (strcmp(name, "abort_init") == 0) abort_init();
  else if (strcmp(name, "failed_init") == 0) failed_init();
  else if (strcmp(name, "configs") == 0) configs();
  else if (strcmp(name, "call_configs") == 0) call_configs();
  else if (strcmp(name, "revoke") == 0) revoke_both();
  else if (strcmp(name, "grow_in_a_group") == 0) grow_in_a_group();
  else if (strcmp(name, "scalable") == 0) scalable();
  else if (strcmp(name, "finalize") == 0) finalize();
  else if (strcmp(name, "memory") == 0) memory();
  else if (strcmp(name, "simulate") == 0) simulate();
  else if (strcmp(name, "device_side") == 0) device_side();
  else REQUIRE(0, "there is no case %s", name);

  for (int rank = 0; rank < 2; rank++) CHECK(ncclCommDestroy(comms[rank]));
  return 0;
}
