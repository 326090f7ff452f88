// All-reduce for small messages. Each thread posts 8 bytes to every peer and reduces the 8 bytes
// that it gets from each. The data carries its own flag, so the cost is one trip through memory,
// with no barrier and no fence. Traffic grows with the square of the ranks.

template <class T> DEVICE bool reduce_lines(const Meeting& meeting, u64 index, u64 own) {
  constexpr int LANES = 8 / sizeof(T), BATCH = 4;
  const Args& args = meeting.args;
  const u32 line = FIRST_DATA + threadIdx.x;
  for (u32 peer = 0; peer < args.ranks; peer++) {
    if (peer != args.rank) meeting.post(peer, line, own);
  }

  Total<T, LANES> total = {};
  Patience patience;
  for (u32 first = 0; first < args.ranks; first += BATCH) {
    Words words[BATCH];
    auto is_peer = [&](u32 rank) { return rank < args.ranks && rank != args.rank; };
    for (;;) {
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (is_peer(first + i)) words[i] = load_relaxed(meeting.line(args.rank, first + i, line));
      }
      int missing = -1;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (is_peer(first + i) && !meeting.is_fresh(words[i])) missing = first + i;
      }
      if (missing < 0) break;
      if (!patience.lasts(meeting, missing)) return false;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      u32 rank = first + i;
      auto pack = reinterpret<Pack<T, LANES>>(is_peer(rank) ? Meeting::data_of(words[i]) : own);
      if (rank == 0) total.start(pack);
      else if (rank < args.ranks) total.add(pack, args.op);
    }
  }
  store_clipped(reinterpret_cast<T*>(args.recv), index, args.count, total.finish(args.op, args.ranks));
  return true;
}

// The last MAX_RANKS threads of a block compare the ranks' calls while the others move the data.
template <class T> DEVICE void all_reduce_ll(const Args& args) {
  constexpr int LANES = 8 / sizeof(T);
  const u32 movers = blockDim.x - MAX_RANKS;
  const u64 index = blockIdx.x * movers + threadIdx.x;
  const bool moves = threadIdx.x < movers && index * LANES < args.count;

  wait_for_previous_kernel();
  u64 own = 0;
  if (moves) own = reinterpret<u64>(load_clipped<LANES>(reinterpret_cast<const T*>(args.send), index, args.count));
  Meeting meeting{args};
  if (!meeting.begin()) return;

  bool ok = true;
  if (moves) ok = reduce_lines<T>(meeting, index, own);
  else if (threadIdx.x - movers < args.ranks) ok = agree_on_call(meeting, threadIdx.x - movers);
  if (!__syncthreads_and(ok)) return;
  let_next_kernel_start();
  meeting.end();
}
