// Every collective in the Simple protocol. After a barrier, each rank does its part of the work
// straight from the ranks' inputs into their outputs; a second barrier ends the call. Each byte is
// read once and written once, which is the least possible.
//
// The addresses travel with the first barrier. With DIRECT they are the callers' buffers.
// Otherwise they are offsets into the ranks' arenas, which other kernels fill and empty.

struct Buffers {
  u64 send[MAX_P2P_RANKS], recv[MAX_P2P_RANKS], factor[MAX_P2P_RANKS];
};

// This rank's part of the work. If the call has a block for each rank, it is this rank's block.
// Otherwise the threads of all ranks divide the only block.
struct Part {
  RankRange sources, targets;
  u64 source_offset, target_offset;
  ThreadGroup group;

  static DEVICE Part of(const CollectiveArgs& args) {
    const u32 rank = args.comm.rank, ranks = args.comm.ranks;
    const RankRange self = {rank, 1};
    const ThreadGroup shared = {(blockIdx.x * ranks + rank) * blockDim.x + threadIdx.x, gridDim.x * ranks * blockDim.x};
    return {args.recv_stride ? self : args.senders, args.send_stride ? self : args.receivers,
            rank * args.send_stride, rank * args.recv_stride,
            args.send_stride | args.recv_stride ? ThreadGroup::of_grid() : shared};
  }
};

template <class T> struct Reducing {
  static DEVICE u64 factor(const CollectiveArgs& args) { return own_factor<T>(args); }

  // Reduces `packs` packs at byte `offset`. A thread keeps UNROLL x SOURCES loads in flight: that
  // many packs from that many ranks.
  template <int LANES, int UNROLL, int SOURCES, bool MAY_MULTIPLY = false>
  static DEVICE void reduce(const CollectiveArgs& args, const Buffers& buffers, u64 offset, u64 packs) {
    using Packed = BitsOf<Pack<T, LANES>>;
    const Part part = Part::of(args);
    const u32 ranks = args.comm.ranks, stride = part.group.size, step = stride * sizeof(Packed);
    for (u64 index = part.group.index; index < packs; index += stride * UNROLL) {
      const u64 at = offset + index * sizeof(Packed);
      const u32 left = min_of<u64>(packs - index, stride * UNROLL);
      Total<T, LANES> totals[UNROLL] = {};
#pragma unroll 1
      for (u32 first = 0; first < ranks; first += SOURCES) {
        Packed loaded[SOURCES][UNROLL] = {};
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
          const u64 from = buffers.send[first + i] + part.source_offset + at;
#pragma unroll
          for (int u = 0; u < UNROLL; u++) {
            if (first + i < ranks && u * stride < left) loaded[i][u] = load<Packed>(from + u * step);
          }
        }
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
#pragma unroll
          for (int u = 0; u < UNROLL; u++) {
            if (MAY_MULTIPLY && args.op == PRE_MULTIPLIED_SUM) loaded[i][u] = multiplied<T, LANES>(loaded[i][u], buffers.factor[first + i]);
            if (i == 0 && first == 0) totals[u].start(loaded[i][u], args);
            else if (first + i < ranks) totals[u].add(loaded[i][u], args);
          }
        }
      }
      Packed results[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; u++) results[u] = totals[u].finish(args);
#pragma unroll 2
      for (u32 i = 0; i < part.targets.count; i++) {
        const u64 to = buffers.recv[part.targets.first + i] + at;
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
          if (u * stride < left) store(to + u * step, results[u]);
        }
      }
    }
  }

  static DEVICE void reduce_vectors(const CollectiveArgs& args, const Buffers& buffers, u64 offset, u64 packs) {
    constexpr int LANES = 16 / sizeof(T);
    if (args.op == PRE_MULTIPLIED_SUM) {
      reduce<LANES, 1, 2, true>(args, buffers, offset, packs);
    } else if constexpr (sizeof(T) == 1) {
      // Narrow types need more registers for their totals.
      reduce<LANES, 1, 4>(args, buffers, offset, packs);
    } else if (args.comm.ranks <= 2) {
      reduce<LANES, 2, 2>(args, buffers, offset, packs);
    } else if (args.comm.ranks <= 4 || sizeof(T) == 2) {
      reduce<LANES, 1, 4>(args, buffers, offset, packs);
    } else {
      reduce<LANES, 1, 8>(args, buffers, offset, packs);
    }
  }

  // Uses 16-byte accesses between the first and last boundaries that all buffers have in common.
  static DEVICE void work(const CollectiveArgs& args, const Buffers& buffers) {
    const Part part = Part::of(args);
    const u32 rank = threadIdx.x % MAX_P2P_RANKS;
    const u64 first = buffers.send[0] + part.source_offset;
    const u64 skew = (rank < args.comm.ranks ? buffers.send[rank] ^ buffers.send[0] : 0) |
                     (contains(part.targets, rank) ? buffers.recv[rank] ^ first : 0);
    const u64 head = warp_all(skew % 16 == 0) ? min_of(args.bytes, -first % 16) : args.bytes;
    const u64 packs = (args.bytes - head) / 16, tail = head + packs * 16;
    reduce_vectors(args, buffers, head, packs);
    if (packs * 16 == args.bytes) return;
#pragma unroll 1
    for (int end = 0; end < 2; end++) {
      reduce<1, 4, 2, true>(args, buffers, end ? tail : 0, (end ? args.bytes - tail : head) / sizeof(T));
    }
  }
};

struct Copying {
  static DEVICE u64 factor(const CollectiveArgs&) { return 0; }

  // Two ranks swap their blocks for each other, half each, which also works in place. Warps take
  // the peers in turn, so that a short call does not visit them one after another.
  static DEVICE void all_to_all(const CollectiveArgs& args, const Buffers& buffers) {
    const u32 rank = args.comm.rank, ranks = args.comm.ranks, warps = ThreadGroup::of_grid().size / WARP;
    const u64 half = min_of(args.bytes, (args.bytes / 2 + 127) / 128 * 128);
    for (u32 task = ThreadGroup::of_grid().index / WARP; task < warps || task < ranks; task += warps) {
      const u32 peer = task % ranks, peer_warps = warps < ranks ? 1 : (warps - peer + ranks - 1) / ranks;
      const ThreadGroup group = {task / ranks * WARP + threadIdx.x % WARP, peer_warps * WARP};
      const u64 start = rank < peer ? half : 0;
      const u64 mine = peer * args.send_stride + start, theirs = rank * args.send_stride + start;
      if (peer == rank) {
        copy(group, buffers.send[rank] + mine, buffers.recv[rank] + mine, args.bytes);
      } else {
        const u64 from[] = {buffers.send[rank] + mine, buffers.send[peer] + theirs};
        const u64 to[] = {buffers.recv[peer] + theirs, buffers.recv[rank] + mine};
        copy_pair(group, from, to, rank < peer ? args.bytes - half : half);
      }
    }
  }

  static DEVICE void work(const CollectiveArgs& args, const Buffers& buffers) {
    if (args.send_stride && args.recv_stride) return all_to_all(args, buffers);
    const Part part = Part::of(args);
    auto target = [&](u32 i) { return buffers.recv[part.targets.first + i] + part.target_offset; };
    multicast(part.group, buffers.send[part.sources.first] + part.source_offset, part.targets.count, target, args.bytes);
  }
};

// A poll takes a few hundred nanoseconds, so these are about a millisecond and a second.
constexpr u32 POLLS_FOR_START = 1 << 12, POLLS_FOR_FINISH = 1 << 22;

// Run by a block that gives up. A late peer must not use buffers that the caller may then free. So
// the block revokes their addresses, and waits a bounded time for peers that are already at work.
DEVICE void revoke_buffers(const BlockSync& sync) {
  const u32 peer = threadIdx.x, rank = sync.args.comm.rank;
  if (!DIRECT || peer >= sync.args.comm.ranks || peer == rank) return;
  store_relaxed(sync.line(peer, rank, SEND_POINTER), {});
  __threadfence_system();
  auto has_posted = [&](Line line) { return LL::is_fresh(load_relaxed(sync.line(rank, peer, line)), sync.epoch); };
  for (u32 polls = 0; polls < POLLS_FOR_FINISH; polls++) {
    if ((!has_posted(SEND_POINTER) || has_posted(DONE)) && polls > POLLS_FOR_START) return;
  }
}

template <class Method> DEVICE void simple_collective(const CollectiveArgs& args) {
  __shared__ Buffers buffers;
  const DevComm& comm = args.comm;
  BlockSync sync{args};
  wait_for_previous_kernel();
  if (!sync.begin()) return;

  // Four threads for each rank exchange the call, its addresses and its factor, all in one trip.
  const u32 peer = threadIdx.x / 4;
  const Line line = Line(threadIdx.x % 4);
  const bool exchanges = peer < comm.ranks && (line != FACTOR || args.op == PRE_MULTIPLIED_SUM);
  const bool signals_done = threadIdx.x < comm.ranks && threadIdx.x != comm.rank;
  u64 data = 0;
  if (exchanges && args.phases & POST) {
    data = line == SIGNATURE ? args.signature : line == SEND_POINTER ? args.send : line == RECV_POINTER ? args.recv : Method::factor(args);
    // Within a GPU, the end of the kernel that wrote the input has published it.
    if (!DIRECT) fence();
    sync.post(peer, line, data);
  }
  if (args.phases & WORK) {
    const bool ok = !exchanges || sync.receive(peer, line, data);
    if (exchanges && line != SIGNATURE) {
      u64* column = line == SEND_POINTER ? buffers.send : line == RECV_POINTER ? buffers.recv : buffers.factor;
      column[peer] = DIRECT || line == FACTOR ? data : u64(comm.arenas[peer] + data);
    }
    if (!__syncthreads_and(ok)) return revoke_buffers(sync);
    // No sooner: until all peers are running, the next kernel could take a multiprocessor that one
    // needs.
    let_next_kernel_start();
    Method::work(args, buffers);
    __syncthreads();
    if (signals_done) {
      fence();
      sync.post(threadIdx.x, DONE, 0);
    }
  }
  if (args.phases & END) {
    if (!__syncthreads_and(!signals_done || sync.receive(threadIdx.x, DONE, data))) return revoke_buffers(sync);
    sync.wipe_old_flags();
    sync.end();
  }
}
