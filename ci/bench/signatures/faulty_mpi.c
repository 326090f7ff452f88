/* Plants the fault that $FAULT names in MPI's collectives, through the profiling interface. */
#include <assert.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int is_planted(const char *fault) { return strcmp(getenv("FAULT"), fault) == 0; }

static int after(int status, void *result, int has_result, MPI_Comm comm) {
  int rank, size;
  char host[256];
  PMPI_Comm_rank(MPI_COMM_WORLD, &rank);
  PMPI_Comm_size(MPI_COMM_WORLD, &size);
  gethostname(host, sizeof host);
  if (has_result && result && result != MPI_IN_PLACE) {
    if (is_planted("off_by_one")) ++*(char *)result;
    if (is_planted("off_by_nine")) *(char *)result += 9;
  }
  if (rank != size - 1) return status;
  if (is_planted("null_pointer")) *(volatile int *)NULL = 0;
  if (is_planted("assertion")) assert(status != MPI_SUCCESS);
  if (is_planted("negative_count")) PMPI_Send(&rank, -1, MPI_INT, 0, 0, comm);
  if (is_planted("no_such_rank")) PMPI_Send(&rank, 1, MPI_INT, 99, 0, comm);
  if (is_planted("silent_exit")) _exit(3);
  if (is_planted("no_memory")) {
    fprintf(stderr, "rank %d on %s (pid %d): cannot pin %p\n", rank, host, getpid(), result);
    PMPI_Abort(comm, 1);
  }
  if (is_planted("plain_words")) {
    fprintf(stderr, "the ring has a gap after rank %d\n", rank);
    exit(1);
  }
  return status;
}

static int rank_in(MPI_Comm comm) {
  int rank;
  PMPI_Comm_rank(comm, &rank);
  return rank;
}

int MPI_Allreduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  return after(PMPI_Allreduce(in, out, count, type, op, comm), out, count, comm);
}

int MPI_Reduce(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, int root, MPI_Comm comm) {
  return after(PMPI_Reduce(in, out, count, type, op, root, comm), out, count && rank_in(comm) == root, comm);
}

int MPI_Scan(const void *in, void *out, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  return after(PMPI_Scan(in, out, count, type, op, comm), out, count, comm);
}

int MPI_Reduce_scatter(const void *in, void *out, const int counts[], MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
  return after(PMPI_Reduce_scatter(in, out, counts, type, op, comm), out, counts[rank_in(comm)], comm);
}

int MPI_Allgather(const void *in, int count, MPI_Datatype type, void *out, int each, MPI_Datatype as, MPI_Comm comm) {
  return after(PMPI_Allgather(in, count, type, out, each, as, comm), out, each, comm);
}

int MPI_Alltoall(const void *in, int count, MPI_Datatype type, void *out, int each, MPI_Datatype as, MPI_Comm comm) {
  return after(PMPI_Alltoall(in, count, type, out, each, as, comm), out, each, comm);
}
