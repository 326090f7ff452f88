// The entry points. The source is compiled once for each ELEMENT type, and once without one for
// the kernels that only move bytes. DIRECT says that all ranks share a context.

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

#include "layout.cuh"
#include "copying.cuh"
#include "reduction.cuh"
#include "waiting.cuh"
#include "protocols.cuh"
#include "meeting.cuh"
#include "flagged_collectives.cuh"
#include "simple_collectives.cuh"

#ifdef ELEMENT

KERNEL(collect_ll, Collective) { flagged_collective<LL, Reducer<ELEMENT, LL::WORDS>>(args); }
KERNEL(collect_ll128, Collective) { flagged_collective<LL128, Reducer<ELEMENT, LL128::WORDS>>(args); }
KERNEL(collect_simple, Collective) { simple_collective<Reducing<ELEMENT>>(args); }

#else

#include "messages.cuh"
#include "gates.cuh"
#include "relay.cuh"

KERNEL(collect_ll, Collective) { flagged_collective<LL, Placer<LL::WORDS>>(args); }
KERNEL(collect_ll128, Collective) { flagged_collective<LL128, Placer<LL128::WORDS>>(args); }
KERNEL(collect_simple, Collective) { simple_collective<Copying>(args); }
KERNEL(pass_messages, Messages) { pass_messages_of(args); }
KERNEL(gate_collective, Collective) { close_gate(args); }
KERNEL(gate_messages, Messages) { close_gate(args); }
KERNEL(serve_relay, Errand) { serve(args); }

// After a failure, a peer may still be reading the staging buffer.
KERNEL(stage, Stage) {
  wait_for_previous_kernel();
  if (!args.control->failed) copy_rows(args.rows);
}

KERNEL(store_transfers, TablePart) {
  if (threadIdx.x < args.count) args.to[threadIdx.x] = args.transfers[threadIdx.x];
}

#endif
