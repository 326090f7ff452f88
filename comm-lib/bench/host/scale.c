/* One node of a large job on comm-lib's host back end, with ranks as threads. ci/bench/scale runs it.
 *
 *   scale RANKS FIRST_RANK THREADS COUNT
 *
 * It reads commands from standard input, and prints a line when it is ready for the next. Between
 * commands all its own threads sleep, so any CPU time is then the library's.
 *
 *   id           makes an id, and prints it in hexadecimal
 *   init ID...   joins the job. Several ids go to ncclCommInitRankScalable
 *   split N      splits the first communicator N times, each time into one child with all ranks
 *   sum INDEX    checks an all-reduce of COUNT elements. Communicator 0 is the first
 *
 * At the end of the input it destroys the communicators. */

#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>

#include "../../examples/check.h"

typedef struct {
  pthread_t thread;
  int rank;
  int comm_count;
  ncclComm_t* comms;
  uint32_t* values;
} Rank;

static int ranks;
static size_t count;
static pthread_barrier_t barrier;

/* The main thread sets these before it lets the ranks pass the barrier. */
static void (*task)(Rank*);
static int argument;
static ncclUniqueId* ids;

static void* resized(void* memory, size_t bytes) {
  memory = realloc(memory, bytes);
  REQUIRE(memory, "out of memory");
  return memory;
}

static ncclComm_t* add_comm(Rank* self) {
  self->comms = resized(self->comms, (size_t)++self->comm_count * sizeof(ncclComm_t));
  return &self->comms[self->comm_count - 1];
}

/* Sums wrap, so they are exact for any number of ranks. */
static uint32_t weight(int rank) {
  uint32_t bits = (uint32_t)(rank + 1) * 0x85ebca6bu + (uint32_t)argument;
  return (bits ^ bits >> 15) * 0x9e3779b1u;
}

static void fill(Rank* self) {
  for (size_t index = 0; index < count; index++) {
    self->values[index] = weight(self->rank) * (uint32_t)(2 * index + 1);
  }
}

/* The main thread adds this up, so that the check's cost for a rank does not grow with the job. */
static uint32_t all_weights;

static void sum(Rank* self) {
  REQUIRE(argument >= 0 && argument < self->comm_count, "there is no communicator %d", argument);
  fill(self);
  ncclComm_t comm = self->comms[argument];
  CHECK(ncclAllReduce(self->values, self->values, count, ncclUint32, ncclSum, comm, NULL));
  for (size_t index = 0; index < count; index++) {
    REQUIRE(self->values[index] == all_weights * (uint32_t)(2 * index + 1),
            "rank %d: sum %zu of %zu is wrong", self->rank, index, count);
  }
}

static void init(Rank* self) {
  ncclComm_t* comm = add_comm(self);
  if (argument == 1) CHECK(ncclCommInitRank(comm, ranks, ids[0], self->rank));
  else CHECK(ncclCommInitRankScalable(comm, ranks, self->rank, argument, ids, NULL));
}

/* Each child has the ranks in another order. */
static void split(Rank* self) {
  REQUIRE(self->comm_count, "there is no communicator to split");
  for (int child = 1; child <= argument; child++) {
    ncclComm_t parent = self->comms[0];
    CHECK(ncclCommSplit(parent, 0, (self->rank + child) % ranks, add_comm(self), NULL));
  }
}

static void destroy(Rank* self) {
  while (self->comm_count) CHECK(ncclCommDestroy(self->comms[--self->comm_count]));
}

static void* run_rank(void* self) {
  for (int is_last = 0; !is_last;) {
    pthread_barrier_wait(&barrier);
    is_last = task == destroy;
    task(self);
    pthread_barrier_wait(&barrier);
  }
  return NULL;
}

static void on_every_rank(void (*next_task)(Rank*)) {
  task = next_task;
  pthread_barrier_wait(&barrier);
  pthread_barrier_wait(&barrier);
}

static void print_new_id(void) {
  ncclUniqueId id;
  CHECK(ncclGetUniqueId(&id));
  for (size_t index = 0; index < sizeof id; index++) printf("%02x", ((unsigned char*)&id)[index]);
}

/* Reads the rest of the line that strtok is on, and returns the number of ids. */
static int read_ids(void) {
  int id_count = 0;
  for (char* word; (word = strtok(NULL, " \n")); id_count++) {
    REQUIRE(strlen(word) == 2 * sizeof *ids, "%s is not an id", word);
    ids = resized(ids, (size_t)(id_count + 1) * sizeof *ids);
    unsigned char* bytes = (unsigned char*)&ids[id_count];
    for (size_t index = 0; index < sizeof *ids; index++) {
      char digits[] = {word[2 * index], word[2 * index + 1], 0};
      bytes[index] = (unsigned char)strtoul(digits, NULL, 16);
    }
  }
  return id_count;
}

static int read_number(void) {
  const char* word = strtok(NULL, " \n");
  REQUIRE(word, "the command needs a number");
  return atoi(word);
}

static void obey(char* line) {
  const char* command = strtok(line, " \n");
  REQUIRE(command, "the command is empty");
  if (!strcmp(command, "id")) {
    print_new_id();
  } else if (!strcmp(command, "init")) {
    argument = read_ids();
    on_every_rank(init);
  } else if (!strcmp(command, "split")) {
    argument = read_number();
    on_every_rank(split);
  } else {
    REQUIRE(!strcmp(command, "sum"), "there is no command %s", command);
    argument = read_number();
    all_weights = 0;
    for (int rank = 0; rank < ranks; rank++) all_weights += weight(rank);
    on_every_rank(sum);
  }
}

int main(int argc, char** argv) {
  REQUIRE(argc == 5, "usage: scale RANKS FIRST_RANK THREADS COUNT");
  ranks = atoi(argv[1]);
  count = strtoull(argv[4], NULL, 10);
  int first_rank = atoi(argv[2]), threads = atoi(argv[3]);
  REQUIRE(threads > 0 && count > 0, "THREADS and COUNT must be positive");

  pthread_barrier_init(&barrier, NULL, (unsigned)threads + 1);
  Rank* locals = resized(NULL, (size_t)threads * sizeof(Rank));
  for (int index = 0; index < threads; index++) {
    Rank* local = &locals[index];
    *local = (Rank){.rank = first_rank + index, .values = resized(NULL, count * sizeof(uint32_t))};
    REQUIRE(!pthread_create(&local->thread, NULL, run_rank, local), "cannot start a thread");
  }
  /* The buffers and the threads' stacks must not count as the library's memory. */
  on_every_rank(fill);

  char* line = NULL;
  for (size_t capacity = 0;; obey(line)) {
    putchar('\n');
    fflush(stdout);
    if (getline(&line, &capacity, stdin) < 0) break;
  }
  on_every_rank(destroy);
  for (int index = 0; index < threads; index++) pthread_join(locals[index].thread, NULL);
  return 0;
}
