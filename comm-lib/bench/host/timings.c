/* Times comm-lib's host back end beside MPI, and checks every result. ci/bench/host runs it.
 *
 *   mpirun -n RANKS timings NAME,NAME... BYTES...
 *
 * The named measurements alternate on the same buffers. Rank 0 prints a line of JSON for each
 * name and size, with the median over samples of the slowest rank's microseconds a call. Its
 * "ratio" is the median over rounds of that time divided by the first name's in the same round.
 * TIMINGS_SAMPLES sets the number of rounds. */

#include <math.h>
#include <mpi.h>
#include <stdint.h>
#include <string.h>

#include "../../examples/check.h"

/* A sum in place grows by the number of ranks with each call. From this scale, 72 calls on 8
 * ranks stay exact, and neither overflow nor pass through the slow subnormal range. */
#define SCALE 0x1p-120f
enum { MAX_RANKS = 8, MAX_CALLS = 64, MAX_SAMPLES = 301 };

static int rank, ranks;
static ncclComm_t comm;
static float *values, *echo;

static float input(int of_rank, size_t index, uint32_t seed) {
  uint32_t bits = (uint32_t)index + (seed * MAX_RANKS + (uint32_t)of_rank) * 0x85ebca6bu;
  bits = (bits ^ bits >> 15) * 0x9e3779b1u;
  return (float)(1 + (bits >> 19)) * SCALE;
}

static void mpi_all_reduce(size_t count) {
  MPI_Allreduce(MPI_IN_PLACE, values, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

static void all_reduce(size_t count) {
  CHECK(ncclAllReduce(values, values, count, ncclFloat32, ncclSum, comm, NULL));
}

static void ping_pong(size_t count) {
  if (rank == 0) CHECK(ncclSend(values, count, ncclFloat32, 1, comm, NULL));
  if (rank <= 1) CHECK(ncclRecv(echo, count, ncclFloat32, 1 - rank, comm, NULL));
  if (rank == 1) CHECK(ncclSend(echo, count, ncclFloat32, 0, comm, NULL));
}

static void check_sum(size_t count, uint32_t seed, int calls) {
  double growth = pow(ranks, calls - 1);
  for (size_t index = 0; index < count; index++) {
    double sum = 0;
    for (int other = 0; other < ranks; other++) sum += input(other, index, seed);
    REQUIRE(values[index] == sum * growth, "sum %zu of %zu is wrong", index, count);
  }
}

static void check_echo(size_t count, uint32_t seed, int calls) {
  (void)calls;
  for (size_t index = 0; rank <= 1 && index < count; index++) {
    REQUIRE(echo[index] == input(0, index, seed), "element %zu of %zu is wrong", index, count);
  }
}

typedef struct {
  const char* name;
  void (*call)(size_t count);
  void (*check)(size_t count, uint32_t seed, int calls);
  /* A round trip counts as two. */
  int transfers;
} Measurement;

static const Measurement MEASUREMENTS[] = {
    {"mpi_all_reduce", mpi_all_reduce, check_sum, 1},
    {"all_reduce", all_reduce, check_sum, 1},
    {"ping_pong", ping_pong, check_echo, 2},
};
enum { KNOWN = sizeof MEASUREMENTS / sizeof *MEASUREMENTS };

static const Measurement* find(const char* name) {
  int index = 0;
  while (index < KNOWN && strcmp(MEASUREMENTS[index].name, name)) index++;
  REQUIRE(index < KNOWN, "there is no measurement called %s", name);
  return &MEASUREMENTS[index];
}

static double take_sample(const Measurement* measurement, size_t count, int calls) {
  static uint32_t seed;
  seed++;
  for (size_t index = 0; index < count; index++) values[index] = input(rank, index, seed);
  MPI_Barrier(MPI_COMM_WORLD);
  /* The untimed calls synchronize the ranks. */
  int untimed = (calls + 7) / 8;
  for (int call = 0; call < untimed; call++) measurement->call(count);
  double start = MPI_Wtime();
  for (int call = 0; call < calls; call++) measurement->call(count);
  double seconds = MPI_Wtime() - start;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  measurement->check(count, seed, untimed + calls);
  return seconds * 1e6 / calls / measurement->transfers;
}

static int ascending(const void* left, const void* right) {
  double a = *(const double*)left, b = *(const double*)right;
  return (a > b) - (a < b);
}

static double median(const double* samples, int count) {
  double sorted[MAX_SAMPLES];
  memcpy(sorted, samples, (size_t)count * sizeof(double));
  qsort(sorted, (size_t)count, sizeof(double), ascending);
  return sorted[count / 2];
}

static int samples_for(size_t bytes) {
  const char* chosen = getenv("TIMINGS_SAMPLES");
  if (!chosen) return bytes > 4 << 20 ? 15 : bytes > 64 << 10 || ranks > 2 ? 51 : MAX_SAMPLES;
  int samples = atoi(chosen);
  REQUIRE(samples >= 1 && samples <= MAX_SAMPLES, "samples must be from 1 to %d", MAX_SAMPLES);
  return samples;
}

static void measure(const Measurement** chosen, int choices, size_t bytes) {
  int calls = bytes <= 64 << 10 ? MAX_CALLS : bytes <= 4 << 20 ? 16 : 3;
  int samples = samples_for(bytes);
  size_t count = bytes / sizeof(float);
  values = floats(count);
  echo = floats(count);
  double times[KNOWN][MAX_SAMPLES];
  for (int round = 0; round < samples; round++) {
    for (int offset = 0; offset < choices; offset++) {
      int choice = (round + offset) % choices;
      times[choice][round] = take_sample(chosen[choice], count, calls);
    }
  }
  for (int choice = 0; rank == 0 && choice < choices; choice++) {
    double ratios[MAX_SAMPLES];
    for (int round = 0; round < samples; round++) {
      ratios[round] = times[choice][round] / times[0][round];
    }
    printf("{\"name\": \"%s\", \"bytes\": %zu, \"microseconds\": %f, \"ratio\": %f}\n",
           chosen[choice]->name, bytes, median(times[choice], samples), median(ratios, samples));
    fflush(stdout);
  }
  free(values);
  free(echo);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  REQUIRE(argc > 2, "usage: timings NAME,NAME... BYTES...");
  REQUIRE(ranks == 2 || ranks == 4 || ranks == MAX_RANKS, "sums are exact on 2, 4 or 8 ranks only");
  const Measurement* chosen[KNOWN];
  int choices = 0;
  for (char* name = strtok(argv[1], ","); name; name = strtok(NULL, ",")) {
    REQUIRE(choices < KNOWN, "too many names");
    chosen[choices++] = find(name);
  }

  ncclUniqueId id;
  if (rank == 0) CHECK(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  CHECK(ncclCommInitRank(&comm, ranks, id, rank));
  for (int index = 2; index < argc; index++) {
    size_t bytes = strtoull(argv[index], NULL, 10);
    REQUIRE(bytes >= sizeof(float) && bytes <= INT32_MAX, "%s is not a usable size", argv[index]);
    measure(chosen, choices, bytes);
  }
  CHECK(ncclCommDestroy(comm));
  MPI_Finalize();
  return 0;
}
