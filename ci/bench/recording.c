// Times NCCL's all-reduce with and without the harness's recording, in one process and in turns.
// pncclAllReduce is NCCL's own alias, which the preload library does not wrap. Ranks are threads.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { ROUNDS = 301, FLOAT = 7, SUM = 0, WITH_EVENTS = 256 };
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
static double median(double *values) { return qsort(values, ROUNDS, sizeof *values, ascending), values[ROUNDS / 2]; }

static double nanoseconds_per_call(AllReduce *function, size_t count, int calls, int waits) {
  struct timespec start, end;
  pthread_barrier_wait(&barrier);
  clock_gettime(CLOCK_MONOTONIC, &start);
  for (int call = 0; call < calls; call++) {
    check(function(data, data + 1024, count, FLOAT, SUM, comm, stream));
    if (waits) check(cuStreamSynchronize(stream));
  }
  check(cuStreamSynchronize(stream));
  clock_gettime(CLOCK_MONOTONIC, &end);
  return ((end.tv_sec - start.tv_sec) * 1e9 + end.tv_nsec - start.tv_nsec) / calls;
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
  double plain = median(times[0]), more = median(added);
  // With 301 rounds, these order statistics hold the median with 95% confidence.
  if (comm == comms[0])
    printf("%s: %.0f ns a call, and recording adds %.0f ns (%.0f to %.0f), %.2f%%\n", name, plain, more,
           added[ROUNDS / 2 - 17], added[ROUNDS / 2 + 17], 100 * more / plain);
}

static void *run(void *own) {
  comm = own;
  check(cuCtxSetCurrent(context) || cuMemAlloc_v2(&data, 2048) || cuStreamCreate(&stream, 1));
  nanoseconds_per_call(pncclAllReduce, 256, 1000, 0);
  double plain = nanoseconds_per_call(pncclAllReduce, 0, WITH_EVENTS, 0);
  double first = nanoseconds_per_call(ncclAllReduce, 0, WITH_EVENTS, 0);
  if (comm == comms[0]) printf("the first %d calls, once: recording adds %.0f ns\n", WITH_EVENTS, first - plain);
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
