// The entry points. The source is compiled once for each ELEMENT type, and once without one for
// the kernels that only move bytes. ONE_CONTEXT says that all ranks share a context.

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

struct alignas(16) Words {
  u64 low, high;
};

#ifdef __HIP__
#include "platform_hip.cuh"
#else
#include "platform_cuda.cuh"
#endif

#define KERNEL(name, Type) KERNEL_OF(MAX_THREADS, name, Type)

#include "layout.cuh"
#include "accessors.cuh"
#include "copy.cuh"
#include "reduction.cuh"
#include "reduce_buffers.cuh"
#include "spin.cuh"
#include "protocols.cuh"
#include "block_sync.cuh"
#include "ll_collectives.cuh"
#include "direct.cuh"
#include "pipeline_rounds.cuh"
#include "pipeline.cuh"
#include "simple_collectives.cuh"
#include "proxy.cuh"

#ifdef ELEMENT

KERNEL(collective_ll, CollectiveArgs) { ll_collective<LL, Reducer<ELEMENT, LL::WORDS>>(args); }
KERNEL(collective_ll128, CollectiveArgs) { ll_collective<LL128, Reducer<ELEMENT, LL128::WORDS>>(args); }
KERNEL_OF(SIMPLE_THREADS, collective_simple, SimpleArgs) { simple_collective<ELEMENT>(args); }
#if !ONE_CONTEXT
KERNEL(proxy, ProxyArgs) { run_proxy<ELEMENT>(args); }
#endif

#else

#include "send_recv.cuh"
#include "stream_waits.cuh"

KERNEL(collective_ll, CollectiveArgs) { ll_collective<LL, Copier<LL::WORDS>>(args); }
KERNEL(collective_ll128, CollectiveArgs) { ll_collective<LL128, Copier<LL128::WORDS>>(args); }
KERNEL_OF(SIMPLE_THREADS, collective_simple, SimpleArgs) { simple_collective<void>(args); }
KERNEL_OF(SIMPLE_THREADS, send_recv, SendRecvArgs) { run_send_recv(args); }
KERNEL(await_peers, CollectiveArgs) { run_await_peers(args); }
KERNEL(arm_collective_wait, CollectiveArgs) { arm_stream_wait(args); }
KERNEL(arm_send_recv_wait, SendRecvArgs) { arm_stream_wait(args); }
KERNEL(copy_bytes, CopyArgs) { copy(ThreadGroup::of_grid(), args.from, args.to, args.bytes); }
#if !ONE_CONTEXT
KERNEL(proxy, ProxyArgs) { run_proxy<void>(args); }
#endif

KERNEL(store_transfers, StoreTransfersArgs) {
  if (threadIdx.x < args.count) args.to[threadIdx.x] = args.transfers[threadIdx.x];
}

#endif
