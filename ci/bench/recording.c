// Times NCCL's all-reduce with and without the harness's recording, in one process and in turns.
// pncclAllReduce is NCCL's own alias, which the preload library does not wrap. Ranks are threads.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 901, FLOAT = 7, SUM = 0, WITH_EVENTS = 256 };
typedef int AllReduce(void *, void *, size_t, int, int, void *, void *);

AllReduce ncclAllReduce, pncclAllReduce;
int cuInit(unsigned), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *);
int cuMemAlloc_v2(char **, size_t), cuStreamCreate(void **, unsigned), cuStreamSynchronize(void *);
int ncclCommInitAll(void **, int, const int *), ncclCommDestroy(void *);

static void *context, *comms[2];
static pthread_barrier_t barrier;
static __thread void *comm, *stream;
static __thread char *data;

static void check(int status) { if (status) fprintf(stderr, "a call gave %d\n", status), exit(1); }
static int ascending(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }
static double median(double *values, int count) { return qsort(values, count, sizeof *values, ascending), values[count / 2]; }

static double now(void) {
  struct timespec time;
  return clock_gettime(CLOCK_MONOTONIC, &time), time.tv_sec * 1e9 + time.tv_nsec;
}

static double nanoseconds_per_call(AllReduce *function, size_t count, int calls, int waits) {
  pthread_barrier_wait(&barrier);
  double start = now();
  for (int call = 0; call < calls; call++) {
    check(function(data, data + 1024, count, FLOAT, SUM, comm, stream));
    if (waits) check(cuStreamSynchronize(stream));
  }
  check(cuStreamSynchronize(stream));
  return (now() - start) / calls;
}

// The first calls of a communicator each get a new event.
static void compare_first_calls(void) {
  double times[2][WITH_EVENTS];
  for (int call = 0; call < 2 * WITH_EVENTS; call++) {
    double start = now();
    check((call % 2 ? ncclAllReduce : pncclAllReduce)(data, data + 1024, 256, FLOAT, SUM, comm, stream));
    times[call % 2][call / 2] = now() - start;
    check(cuStreamSynchronize(stream));
  }
  if (comm == comms[0])
    printf("the first %d calls: recording adds %.0f ns\n", WITH_EVENTS,
           median(times[1], WITH_EVENTS) - median(times[0], WITH_EVENTS));
}

static void compare(const char *name, size_t count, int calls, int waits) {
  double times[2][ROUNDS], added[ROUNDS];
  for (int round = 0; round < ROUNDS; round++) {
    for (int turn = 0; turn < 2; turn++) {
      int is_recorded = (round + turn) % 2;
      times[is_recorded][round] = nanoseconds_per_call(is_recorded ? ncclAllReduce : pncclAllReduce, count, calls, waits);
    }
    added[round] = times[1][round] - times[0][round];
  }
  double plain = median(times[0], ROUNDS), more = median(added, ROUNDS);
  // With 901 rounds, these order statistics hold the median with 95% confidence.
  if (comm == comms[0])
    printf("%s: %.0f ns a call, and recording adds %.0f ns (%.0f to %.0f), %.2f%%\n", name, plain, more,
           added[ROUNDS / 2 - 30], added[ROUNDS / 2 + 30], 100 * more / plain);
}

static void *run(void *own) {
  comm = own;
  check(cuCtxSetCurrent(context) || cuMemAlloc_v2(&data, 2048) || cuStreamCreate(&stream, 1));
  nanoseconds_per_call(pncclAllReduce, 256, 1000, 0);
  compare_first_calls();
  compare("an empty all-reduce", 0, 2048, 0);
  compare("1 KiB, back to back", 256, 128, 0);
  compare("1 KiB, each awaited", 256, 128, 1);
  return 0;
}

int main(void) {
  pthread_t threads[2];
  check(cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || ncclCommInitAll(comms, 2, (int[]){0, 0}));
  pthread_barrier_init(&barrier, 0, 2);
  for (int rank = 0; rank < 2; rank++) pthread_create(&threads[rank], 0, run, comms[rank]);
  for (int rank = 0; rank < 2; rank++) pthread_join(threads[rank], 0);
  return ncclCommDestroy(comms[0]) || ncclCommDestroy(comms[1]);
}
