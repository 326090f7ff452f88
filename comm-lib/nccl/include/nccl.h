/* comm-lib's C interface. Names, signatures and values are those of NCCL 2.32, so a program built
 * against either header runs on this library if it uses only what is declared here.
 *
 * COMM_BACKEND chooses where buffers are. On "host" they are ordinary memory, the stream is
 * ignored, and a call (or its group) is done when it returns. On "cuda" and "hip" they are GPU
 * memory and a call is queued on the stream; cast a hipStream_t to cudaStream_t.
 *
 * Buffers must stay valid, and unchanged by others, until their call is done. */

#ifndef NCCL_H_
#define NCCL_H_

#include <stddef.h>

#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st* cudaStream_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 3
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23203
/* Releases up to 2.8 had one digit for the minor number. */
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) > 2 || (minor) > 8 ? 10000 : 1000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

/* Only passed on, as NULL or as NCCL's own struct. */
typedef struct ncclConfig ncclConfig_t;

#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_SHRINK_DEFAULT 0x00
#define NCCL_SHRINK_ABORT 0x01

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5, /* also: ranks disagree, or the communicator was aborted */
  ncclRemoteError = 6,  /* another rank failed, left or died */
  ncclInProgress = 7,   /* never returned */
  ncclTimeout = 8,      /* a live rank did not arrive within COMM_TIMEOUT */
  ncclNumResults = 9
} ncclResult_t;

typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5,
  ncclMaxRedOp = 0x7fffffff
} ncclRedOp_t;

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

/* ---- Errors ---- */

const char* ncclGetErrorString(ncclResult_t result);

/* The cause of this thread's last error, or else of any thread's. The text lasts until this
 * thread's next call. comm is ignored. */
const char* ncclGetLastError(ncclComm_t comm);

/* The error that ended comm, if any. On a GPU, ask after synchronising the stream. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error);

/* ---- Communicators ---- */

ncclResult_t ncclGetVersion(int* version);

/* One process makes the id, hands it to the ranks, and lives until all have joined. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);

/* Joins on the thread's current GPU and waits for all ranks. A thread that joins as several ranks
 * does so inside a group. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);

/* Makes all ranks in this process. Rank r is on GPU devices[r], or on GPU r if devices is NULL.
 * Ranks may share a GPU. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* devices);

/* Every rank calls this. Those with the same color get a communicator, in the order of their keys
 * and then of their ranks; NCCL_SPLIT_NOCOLOR gets NULL. A thread that holds several ranks calls it
 * inside a group. The settings are the parent's: config is not read. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config);

/* The same for all ranks but the excluded, who do not call and may be dead. It also works after an
 * error. NCCL_SHRINK_ABORT first aborts the work on comm, which must still be destroyed. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                            ncclConfig_t* config, int flags);

/* Waits for queued work, except in graphs, and frees comm. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Makes calls in progress fail, in any thread, ends waiting kernels and frees comm. No call on
 * comm may begin after this one has. Freeing waits for comm's queued kernels, so communicators that
 * share a stream are aborted inside one group. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);

/* Gives -1 on host. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);

/* ---- Reductions ---- */

/* A sum for which this rank first multiplies its input by a scalar of the given type. An immediate
 * scalar is read now. A device's is in the same memory as the buffers, and is read by each call. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);

/* Allowed as soon as the last call that was given op has returned. */
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Operations ----
 *
 * count is in elements. Where a buffer has a block for each rank, it is the length of one block.
 * A call is in place if its buffers are the same, or if the shorter is this rank's block of the
 * longer. Any other overlap is an error.  */

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Only the root uses send. */
ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);

/* Only the root uses recv. */
ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);

/* recv has a block for each rank. */
ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);

/* send has a block for each rank. */
ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);

/* Both buffers have a block for each rank. */
ncclResult_t ncclAlltoAll(const void* send, void* recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream);

/* Only the root uses recv, which has a block for each rank. */
ncclResult_t ncclGather(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, cudaStream_t stream);

/* Only the root uses send, which has a block for each rank. */
ncclResult_t ncclScatter(const void* send, void* recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream);

/* Sends and receives between two ranks match in order, and must agree on count and type. */
ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* This thread's calls between the two run together when the outermost group ends. If one of them
 * is refused, none runs. On a GPU the collectives come first, and then the sends and receives, 64 at
 * a time: the first few to and from each peer. A peer's answer must not depend on a later batch. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* ---- Not in NCCL ---- */

/* Waits for every rank. */
ncclResult_t commlibBarrier(ncclComm_t comm, cudaStream_t stream);

/* Joins as the rank that torchrun, Open MPI's mpirun or srun gave this process. The ranks of a
 * machine take its GPUs in turn. Several machines need NCCL_COMM_ID and COMM_SECRET. */
ncclResult_t commlibCommInitFromLauncher(ncclComm_t* comm);

/* ncclCommInitRank on the host back end with this timeout, whatever COMM_BACKEND and COMM_TIMEOUT
 * say. */
ncclResult_t commlibCommInitRankHost(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                     double timeout_seconds);

#ifdef __cplusplus
}
#endif

#endif
