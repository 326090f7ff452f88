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

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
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

typedef struct ncclWindow_vidmem* ncclWindow_t;

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT -1.0f

/* A communicator's options. Those without a comment are accepted, and have no effect. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking;         /* 0: init, finalize and revoke return ncclInProgress */
  int cgaClusterSize;   /* checked, and has no effect */
  int minCTAs;          /* checked, and has no effect */
  int maxCTAs;          /* the most thread blocks of a kernel that waits for peers */
  const char* netName;  /* any name is treated as "Socket" */
  int splitShare;       /* checked, and has no effect */
  int trafficClass;
  const char* commName; /* for the log */
  int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer;
  int nvlinkCentricSched, graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering;
  int launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

#define NCCL_CTA_POLICY_DEFAULT 0x00
#define NCCL_CTA_POLICY_EFFICIENCY 0x01
#define NCCL_CTA_POLICY_ZERO 0x02

#define COMMLIB_FIVE_UNDEF_INTS                                                                \
  NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, \
      NCCL_CONFIG_UNDEF_INT

#define NCCL_CONFIG_INITIALIZER                                                              \
  {sizeof(ncclConfig_t),  0xcafebeef,            NCCL_VERSION_CODE,     NCCL_CONFIG_UNDEF_INT, \
   NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR, \
   NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_PTR,                        \
   COMMLIB_FIVE_UNDEF_INTS, COMMLIB_FIVE_UNDEF_INTS, COMMLIB_FIVE_UNDEF_INTS}

/* One collective's options, the same on every rank. Only those with a comment have an effect. */
typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  struct ncclConfigExt* ext;
  int minCTAs;
  int maxCTAs; /* the most thread blocks, rounded down to a power of two */
  int nvlsCTAs;
  int cgaClusterSize;
  const char* algSelection;
  int forceAlgSelection;
  int CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent; /* recorded just before the call's first kernel */
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                             \
  {sizeof(ncclCollConfig_t), 0xcafebeef,            NCCL_VERSION_CODE,     NCCL_CONFIG_UNDEF_PTR, \
   NCCL_CONFIG_UNDEF_INT,    NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, NCCL_CONFIG_UNDEF_INT, \
   NCCL_CONFIG_UNDEF_PTR,    1,                     NCCL_CONFIG_UNDEF_INT, 0,                     \
   NCCL_CONFIG_UNDEF_PTR}

typedef struct {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime; /* in microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

#define NCCL_WIN_DEFAULT 0x00
#define NCCL_WIN_COLL_SYMMETRIC 0x01

#define NCCL_SPLIT_NOCOLOR -1
#define NCCL_SHRINK_DEFAULT 0x00
#define NCCL_SHRINK_ABORT 0x01
#define NCCL_REVOKE_DEFAULT 0x00

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* When one rank fails a communicator, every rank gets the same code: a timeout is ncclTimeout on
 * all ranks, and a disagreement about a call is ncclInvalidUsage on all. */
typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5, /* also: ranks disagree, or the communicator was aborted */
  ncclRemoteError = 6,  /* another rank died or left */
  ncclInProgress = 7,   /* a non-blocking call has not finished; see ncclCommGetAsyncError */
  ncclTimeout = 8,      /* a live rank did not arrive within COMM_TIMEOUT, if that is set */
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

/* The message of this thread's last error, or else of any thread's. It is valid until this
 * thread's next call. comm is ignored. */
const char* ncclGetLastError(ncclComm_t comm);

/* ncclInProgress during a non-blocking call on comm, when comm can only be aborted, revoked or
 * destroyed. Otherwise the error that failed comm, whichever rank raised it, or ncclRemoteError once
 * a call has needed a rank that died or left. A revoked communicator has no error.
 *
 * On a GPU, a failed call holds its stream until comm is aborted or revoked, so that no later work
 * runs on its output. Poll this while waiting for a stream, or use commlibStreamSynchronize. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error);

/* ---- Communicators ---- */

ncclResult_t ncclGetVersion(int* version);

/* Starts the bootstrap root in this process, which must live until all ranks have finished init. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* id);

/* Initializes a rank on the thread's current GPU and waits for all ranks. A thread that initializes
 * several ranks must do so inside a group. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank);

/* The same with options. config may be NULL. NCCL_COMM_BLOCKING and NCCL_MAX_CTAS override it. */
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t* config);

/* The same with 1 to ranks ids, in the same order on every rank. No id can be used again.
 * Each id's process admits an equal share of the ranks, and should live until they have joined. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t* comm, int ranks, int rank, int id_count,
                                      ncclUniqueId* ids, ncclConfig_t* config);

/* Initializes all ranks in this process. Rank r is on GPU devices[r], or on GPU r if devices is NULL.
 * Ranks may share a GPU. */
ncclResult_t ncclCommInitAll(ncclComm_t* comms, int ranks, const int* devices);

/* Every rank calls this. Those with the same color get a communicator, in the order of their keys
 * and then of their ranks; NCCL_SPLIT_NOCOLOR gets NULL. A thread that holds several ranks calls it
 * inside a group. Without a config, the child has its parent's options. If comm is non-blocking,
 * both are in progress until the child's init has finished; abort both to cancel it. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* child,
                           ncclConfig_t* config);

/* Like a split without the excluded ranks, which do not call and may be dead. NCCL_SHRINK_ABORT first
 * aborts the work on comm, and so does any shrink after an error. comm must still be destroyed. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excluded, int count, ncclComm_t* child,
                            ncclConfig_t* config, int flags);

/* One rank makes the id for the next ncclCommGrow and passes it to the new ranks. Its process must
 * live until they have finished init. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* id);

/* Makes a larger communicator, in which comm's ranks keep their numbers. Each of those passes comm
 * and the rank -1, and needs no id. A new rank passes NULL, the id and its rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int ranks, const ncclUniqueId* id, int rank,
                          ncclComm_t* grown, ncclConfig_t* config);

/* Waits for queued work or for an error, and refuses new calls. It does not wait for other ranks. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Waits for queued work and any non-blocking call, and frees comm. If a failed call holds a stream,
 * it aborts comm and returns that error. Graphs with calls on comm keep working, and its memory is
 * kept until they have been destroyed. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);

/* Makes calls in progress and later ones fail, releases held streams, and waits for comm's kernels
 * to end. comm can then be shrunk, grown or destroyed, and split if every rank has revoked it. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

/* Makes calls in progress fail, including init, ends waiting kernels and frees comm. No call on
 * comm may begin after this one has. Freeing waits for comm's queued kernels, so communicators that
 * share a stream are aborted inside one group. */
ncclResult_t ncclCommAbort(ncclComm_t comm);

ncclResult_t ncclCommCount(const ncclComm_t comm, int* ranks);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);

/* Gives -1 on host. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);

/* ---- Memory ---- */

/* Zeroed memory where COMM_BACKEND keeps buffers: on a GPU, the thread's current one. */
ncclResult_t ncclMemAlloc(void** buffer, size_t bytes);
ncclResult_t ncclMemFree(void* buffer);

/* Maps a buffer into the peers, so that calls on it need no copy. The peers make no call for this.
 * Memory that cannot be shared is accepted too, and its calls work as before. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buffer, size_t bytes, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);

/* The same as a registration, whatever the flags. The window is only a handle. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes,
                                    ncclWindow_t* window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);

/* ---- Reductions ---- */

/* A sum for which this rank first multiplies its input by a scalar of the given type. An immediate
 * scalar is read now. A device scalar is in the same memory as the buffers, and each call reads it. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);

/* Allowed as soon as the last call that was given op has returned. */
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Operations ----
 *
 * count is in elements. Where a buffer has a block for each rank, it is the length of one block.
 * A call is in place if its buffers are the same, or if the shorter is this rank's block of the
 * longer. Any other overlap is an error. A collective with a count of 0 does nothing, and other ranks
 * need not make it. Ranks of a call that does not reduce need only agree on the number of bytes.
 *
 * On a GPU, a communicator's first call outside a graph waits up to a second for the stream's
 * earlier work, and reports a fault in it. No call returns ncclInProgress. */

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

/* Sends and receives between two ranks match in order, including empty ones. */
ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* The same with options. config may be NULL. */
ncclResult_t ncclAllReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* send, void* recv, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* send, void* recv, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t* config);

/* This thread's calls between start and end run together when the outermost group ends. If one of them
 * is refused, none runs. On a GPU the collectives come first, and then the sends and receives, up
 * to 65,535 at a time. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* Ends a group without running it, and estimates its time to an order of magnitude. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* result);

/* ---- Not in NCCL ---- */

/* Waits for every rank. */
ncclResult_t commlibBarrier(ncclComm_t comm, cudaStream_t stream);

/* Sends a buffer to each rank and receives one from each. Every list has an entry for each rank. */
ncclResult_t commlibAlltoAllv(const void* const* send, const size_t* send_counts, void* const* recv,
                              const size_t* recv_counts, ncclDataType_t type, ncclComm_t comm,
                              cudaStream_t stream);

/* Waits for all work on the stream, or for an error of comm, which it returns. */
ncclResult_t commlibStreamSynchronize(ncclComm_t comm, cudaStream_t stream);

/* The ranks that ncclCommShrink must exclude: those that are known to have died, exited, become
 * unreachable or destroyed comm. The list must have room for every rank. */
ncclResult_t commlibCommGetDeadRanks(ncclComm_t comm, int* ranks, int* count);

/* Sets this rank's timeout for waiting on a live peer. It also applies to waits in progress. */
ncclResult_t commlibCommSetTimeout(ncclComm_t comm, double seconds);

/* Initializes the rank that torchrun, Open MPI's mpirun or srun gave this process. A node's ranks
 * get its GPUs round-robin. A job on several nodes needs NCCL_COMM_ID. */
ncclResult_t commlibCommInitFromLauncher(ncclComm_t* comm);

/* ncclCommInitRank on the host back end with this timeout. Ignores COMM_BACKEND and COMM_TIMEOUT. */
ncclResult_t commlibCommInitRankHost(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                     double timeout_seconds);

#ifdef __cplusplus
}
#endif

#endif
