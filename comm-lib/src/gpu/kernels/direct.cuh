// The direct path of the Simple protocol. Each rank does its part of the work straight from the
// ranks' inputs into their outputs. Each byte is read once and written once, which is the least
// possible.

// By rank. The addresses are those by which this rank reaches the buffers.
struct Buffers {
  u64 send[MAX_P2P_RANKS], recv[MAX_P2P_RANKS], factor[MAX_P2P_RANKS];
};

// A range of one rank's share of the work, and the threads that do it.
struct Part {
  u32 rank;
  ThreadGroup group;
  u64 offset, bytes;
};

// Two ranks swap their blocks for each other, half each, which also works in place. Warps take the
// peers in turn, so that a short call does not visit them one after another.
DEVICE void direct_all_to_all(const CollectiveArgs& args, const Buffers& buffers, const Part& part) {
  const u32 rank = part.rank, ranks = args.comm.ranks, warps = part.group.size / WARP;
  const u64 half = min_of(part.bytes, (part.bytes / 2 + 127) / 128 * 128);
  for (u32 task = part.group.index / WARP; task < warps || task < ranks; task += warps) {
    const u32 peer = task % ranks, peer_warps = warps < ranks ? 1 : (warps - peer + ranks - 1) / ranks;
    const ThreadGroup group = {task / ranks * WARP + threadIdx.x % WARP, peer_warps * WARP};
    const u64 start = part.offset + (rank < peer ? half : 0);
    const u64 mine = peer * args.send_stride + start, theirs = rank * args.send_stride + start;
    if (peer == rank) {
      copy(group, buffers.send[rank] + mine, buffers.recv[rank] + mine, part.bytes);
    } else {
      const u64 from[] = {buffers.send[rank] + mine, buffers.send[peer] + theirs};
      const u64 to[] = {buffers.recv[peer] + theirs, buffers.recv[rank] + mine};
      copy_pair(group, from, to, rank < peer ? part.bytes - half : half);
    }
  }
}

// If a buffer has a part for each rank, a rank works on its own.
template <class T> DEVICE void work_on(const CollectiveArgs& args, const Buffers& buffers, const Part& part) {
  const u32 rank = part.rank;
  const RankRange targets = args.send_stride ? RankRange{rank, 1} : args.receivers;
  const Addresses source = {buffers.send, rank * args.send_stride + part.offset};
  const Addresses target = {buffers.recv + targets.first, rank * args.recv_stride + part.offset};
  if constexpr (REDUCES<T>) reduce<T>(args, buffers.factor, part.group, source, target, targets.count, part.bytes);
  else if (args.send_stride && args.recv_stride) direct_all_to_all(args, buffers, part);
  else multicast(part.group, source(args.recv_stride ? rank : args.senders.first), targets.count, target, part.bytes);
}

// In a long copy, each warp takes its next tile from a counter. With fixed shares, warps drift apart
// and the call ends on the slowest multiprocessor's. For the same reason, ranks that are all on one
// GPU use one counter, and take on each other's tiles.
DEVICE void copy_dealt_tiles(const SimpleArgs& simple, const Buffers& buffers, u32 shares) {
  const CollectiveArgs& args = simple.call;
  const u32 ranks = simple.is_on_one_gpu ? args.comm.ranks : 1, first_rank = simple.is_on_one_gpu ? 0 : args.comm.rank;
  const u32 warps = ThreadGroup::of_grid().size / WARP * ranks;
  // There is one increment for each tile, so the counter ends at 0.
  const u32 tiles = ((args.bytes + TILE_BYTES - 1) / TILE_BYTES + shares - 1) / shares * ranks;
  u32* counter = &state_of(args.comm, first_rank)->dealt_tiles;
  for (u32 tile = ThreadGroup::of_grid().index / WARP * ranks + args.comm.rank - first_rank; tile < tiles;) {
    const u32 next = threadIdx.x % WARP == 0 ? atomicInc(counter, tiles - 1) : 0, rank = first_rank + tile % ranks;
    const u64 offset = min_of((u64(tile / ranks) * shares + rank % shares) * TILE_BYTES, args.bytes);
    work_on<void>(args, buffers, {rank, {threadIdx.x % WARP, WARP}, offset, min_of<u64>(args.bytes - offset, TILE_BYTES)});
    tile = warps + from_first_lane(next);
  }
}

// If no buffer has a part for each rank, the threads of all ranks divide the one part.
template <class T> DEVICE void work_directly(const SimpleArgs& simple, const Buffers& buffers) {
  const CollectiveArgs& args = simple.call;
  const bool is_divided = !(args.send_stride | args.recv_stride);
  const u32 share = is_divided ? args.comm.rank : 0, shares = is_divided ? args.comm.ranks : 1;
  // Reductions have no registers to spare for this, and are as fast without.
  if (!REDUCES<T> && simple.deals_tiles) return copy_dealt_tiles(simple, buffers, shares);
  const ThreadGroup group = {(blockIdx.x * shares + share) * blockDim.x + threadIdx.x, gridDim.x * shares * blockDim.x};
  work_on<T>(args, buffers, {args.comm.rank, group, 0, args.bytes});
}
