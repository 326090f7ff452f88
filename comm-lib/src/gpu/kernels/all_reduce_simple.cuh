// All-reduce for large messages. After a barrier, each rank reduces its share of the elements
// straight from every rank's input and stores the result in every rank's output; a second barrier
// ends the call. Each byte is read once and written once, which is the least possible.
//
// With DIRECT, inputs and outputs are the callers' buffers, whose addresses travel with the first
// barrier. Otherwise they are the ranks' staging buffers, with a copy before and after.

struct Buffers {
  u64 send[MAX_RANKS], recv[MAX_RANKS];
};

// Reduces this rank's share of `packs` packs at byte `offset` of the buffers. A thread keeps
// UNROLL x BATCH loads in flight: that many packs from that many ranks.
template <class T, int LANES, int UNROLL, int BATCH>
DEVICE void reduce_share(const Args& args, const Buffers& buffers, u64 offset, u64 packs) {
  using P = Pack<T, LANES>;
  const u32 stride = gridDim.x * args.ranks * blockDim.x;
  const u32 first_pack = (blockIdx.x * args.ranks + args.rank) * blockDim.x + threadIdx.x;
  for (u64 index = first_pack; index < packs; index += stride * UNROLL) {
    const u64 place = offset + index * sizeof(P);
    const u32 left = min(packs - index, u64(stride) * UNROLL);
    Total<T, LANES> totals[UNROLL] = {};
#pragma unroll 1
    for (u32 first = 0; first < args.ranks; first += BATCH) {
      BitsOf<P> loaded[BATCH][UNROLL] = {};
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        const P* from = reinterpret_cast<const P*>(buffers.send[first + i] + place);
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
          if (first + i < args.ranks && u * stride < left) loaded[i][u] = load_bits(from + u * stride);
        }
      }
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
          if (i == 0 && first == 0) totals[u].start(reinterpret<P>(loaded[i][u]));
          else if (first + i < args.ranks) totals[u].add(reinterpret<P>(loaded[i][u]), args.op);
        }
      }
    }
    P results[UNROLL];
#pragma unroll
    for (int u = 0; u < UNROLL; u++) results[u] = totals[u].finish(args.op, args.ranks);
#pragma unroll 2
    for (u32 rank = 0; rank < args.ranks; rank++) {
      P* to = reinterpret_cast<P*>(buffers.recv[rank] + place);
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        if (u * stride < left) store(to + u * stride, results[u]);
      }
    }
  }
}

template <class T> DEVICE void reduce_vectors(const Args& args, const Buffers& buffers, u64 offset, u64 packs) {
  constexpr int LANES = 16 / sizeof(T);
  // Narrow types need more registers for their totals.
  if constexpr (sizeof(T) == 1) {
    reduce_share<T, LANES, 1, 4>(args, buffers, offset, packs);
  } else if (args.ranks <= 2) {
    reduce_share<T, LANES, 2, 2>(args, buffers, offset, packs);
  } else if (args.ranks <= 4 || sizeof(T) == 2) {
    reduce_share<T, LANES, 1, 4>(args, buffers, offset, packs);
  } else {
    reduce_share<T, LANES, 1, 8>(args, buffers, offset, packs);
  }
}

// Uses 16-byte accesses between the first and last boundaries that all buffers have in common.
template <class T> DEVICE void reduce_any_alignment(const Args& args, const Buffers& buffers, bool alike) {
  constexpr u64 LANES = 16 / sizeof(T);
  const u64 head = alike ? min(args.count, -buffers.send[0] % 16 / sizeof(T)) : args.count;
  const u64 packs = (args.count - head) / LANES;
  const u64 tail = head + packs * LANES;
  reduce_vectors<T>(args, buffers, head * sizeof(T), packs);
  if (packs * LANES == args.count) return;
#pragma unroll 1
  for (int end = 0; end < 2; end++) {
    reduce_share<T, 1, 4, 2>(args, buffers, end ? tail * sizeof(T) : 0, end ? args.count - tail : head);
  }
}

// Calls `copy` for the packs that this block, on any rank, reduces.
template <class Copy> DEVICE void for_packs_of_block(const Args& args, u64 packs, Copy copy) {
  const u32 span = args.ranks * blockDim.x;
  for (u64 start = blockIdx.x * span; start < packs; start += gridDim.x * span) {
    for (u64 index = start + threadIdx.x; index < min(start + span, packs); index += blockDim.x) copy(index);
  }
}

// Run by a block that gives up. A late peer must not use buffers that the caller may then free,
// so the block takes its offer back, and waits a bounded time for peers that are already at work.
DEVICE void withdraw(const Meeting& meeting) {
  const u32 peer = threadIdx.x, rank = meeting.args.rank;
  if (peer >= meeting.args.ranks || peer == rank) return;
  store_relaxed(meeting.line(peer, rank, SEND_POINTER), {});
  __threadfence_system();
  const u64 started = nanoseconds();
  for (u64 waited = 0; waited < 1000000000; waited = nanoseconds() - started) {
    bool working = meeting.is_fresh(load_relaxed(meeting.line(rank, peer, SEND_POINTER))) &&
                   !meeting.is_fresh(load_relaxed(meeting.line(rank, peer, DONE)));
    if (!working && waited > 1000000) return;
  }
}

// Three threads for each rank exchange the call and its two addresses, all in one trip.
DEVICE bool enter(const Meeting& meeting, Buffers& buffers) {
  const Args& args = meeting.args;
  const u32 peer = threadIdx.x / 4, line = threadIdx.x % 4;
  bool ok = true;
  if (peer < args.ranks && line < (DIRECT ? DONE : SEND_POINTER)) {
    u64 data = line == SIGNATURE ? args.signature : line == SEND_POINTER ? args.send : args.recv;
    // A direct input was written by an earlier kernel, whose end published it.
    if (!DIRECT) fence_release();
    meeting.post(peer, line, data);
    ok = receive(meeting, peer, line, data);
    if (ok && line == SIGNATURE && data != args.signature) {
      meeting.fail(DISAGREED, peer, data);
      ok = false;
    }
    if (!DIRECT) buffers.send[peer] = buffers.recv[peer] = u64(args.arenas[peer] + args.staging_offset);
    else if (line == SEND_POINTER) buffers.send[peer] = data;
    else if (line == RECV_POINTER) buffers.recv[peer] = data;
  }
  return __syncthreads_and(ok);
}

DEVICE bool leave(const Meeting& meeting) {
  __syncthreads();
  const u32 peer = threadIdx.x;
  bool ok = true;
  if (peer < meeting.args.ranks && peer != meeting.args.rank) {
    u64 nothing = 0;
    fence_release();
    meeting.post(peer, DONE, nothing);
    ok = receive(meeting, peer, DONE, nothing);
  }
  return __syncthreads_and(ok);
}

template <class T> DEVICE void all_reduce_simple(const Args& args) {
  constexpr int LANES = 16 / sizeof(T);
  using P = Pack<T, LANES>;
  __shared__ Buffers buffers;
  P* staging = reinterpret_cast<P*>(args.arenas[args.rank] + args.staging_offset);
  const u64 packs = (args.count + LANES - 1) / LANES;

  wait_for_previous_kernel();
  Meeting meeting{args};
  if (!meeting.begin()) return;
  if constexpr (!DIRECT) {
    for_packs_of_block(args, packs, [&](u64 index) {
      store(staging + index, load_clipped<LANES>(reinterpret_cast<const T*>(args.send), index, args.count));
    });
    __syncthreads();
  }
  if (!enter(meeting, buffers)) return withdraw(meeting);
  // No sooner: until all peers are running, the next kernel could take the place that one needs.
  let_next_kernel_start();

  if constexpr (DIRECT) {
    const u32 rank = threadIdx.x % MAX_RANKS;
    const u64 skew = (buffers.send[rank] ^ buffers.send[0]) | (buffers.recv[rank] ^ buffers.send[0]);
    reduce_any_alignment<T>(args, buffers, __syncthreads_and(rank >= args.ranks || skew % 16 == 0));
  } else {
    reduce_vectors<T>(args, buffers, 0, packs);
  }

  if (!leave(meeting)) return withdraw(meeting);
  if constexpr (!DIRECT) {
    for_packs_of_block(args, packs, [&](u64 index) {
      store_clipped(reinterpret_cast<T*>(args.recv), index, args.count, reinterpret<P>(load_bits(staging + index)));
    });
  }
  meeting.end();
}
