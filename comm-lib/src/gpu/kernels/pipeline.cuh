// The pipelined path of the Simple protocol, for buffers that peers cannot address. A rank reads
// only its own memory, and writes to slots in its peers' arenas.
//
// A block works in rounds. What a round writes to a peer is read LAG rounds later, so the fence and
// the signal between the two overlap with other work. The last warp plans, fences, signals and
// waits. The others move the data. They meet at one barrier in each round.
//
// Rounds that write to peers are counted through the communicator's life, and take the block's
// 2 LAG slots in turn. A slot is free by then, since no peer is more than LAG rounds behind. That
// also holds across calls, so a call's first LAG rounds wait for nobody.

template <class T> struct Pipeline {
  const SimpleArgs& simple;
  const BlockSync& sync;
  // Two rounds' work: the running one's and the next one's.
  RoundWork* work;
  u64* factors;

  static DEVICE u32 workers() { return blockDim.x / WARP - 1; }
  static DEVICE bool is_worker() { return threadIdx.x / WARP < workers(); }
  DEVICE u32 writing_rounds() const { return simple.steps + (simple.owners.count ? LAG : 0); }
  DEVICE u32 rounds() const { return writing_rounds() + LAG; }

  DEVICE Words* finished_rounds(u32 reader, u32 writer) const {
    return reinterpret_cast<Words*>(state_of(sync.args.comm, reader)->rounds[blockIdx.x][writer]);
  }

  // The piece with several targets starts at the first warp and the copies at the last, so that a
  // round's loads are in flight together.
  DEVICE void move_data(const RoundWork& round) const {
    const Addresses target = {round.targets};
    const ThreadGroup group = {threadIdx.x, workers() * WARP};
    if (threadIdx.x / WARP * WARP < round.bytes) {
      if constexpr (REDUCES<T>) reduce<T>(sync.args, factors, group, {round.sources}, target, round.target_count, round.bytes);
      else multicast<LOADS>(group, round.sources[0], round.target_count, target, round.bytes);
    }
    const u32 tiles = (simple.piece_bytes + TILE_BYTES - 1) / TILE_BYTES * round.copy_count;
    for (u32 tile = workers() - 1 - threadIdx.x / WARP; tile < tiles; tile += workers()) {
      const u32 index = tile % round.copy_count, offset = tile / round.copy_count * TILE_BYTES;
      const PieceCopy piece = round.copies[index];
      if (offset >= piece.bytes) continue;
      const u32 bytes = min_of(piece.bytes - offset, TILE_BYTES);
      if (index < round.pushes) copy_tile<LOADS>(piece.from + offset, piece.to + offset, bytes);
      else copy_tile<STORES>(piece.from + offset, piece.to + offset, bytes);
    }
  }

  // Tells every rank that this block has finished the rounds before `round`.
  DEVICE void signal(const RoundPlanner<T>& planner, u32 round) const {
    const DevComm& comm = sync.args.comm;
    const u64 count = planner.earlier_rounds + round;
    const RoundWork& last = work[(round - 1) % 2];
    if (last.copy_count || last.bytes) {
      // The slot that was just read is dead, and need never reach memory. A short call stays in the
      // cache anyway.
      if (round > LAG && simple.steps > LAG) {
        const u64 slot = planner.slot(comm.rank, round - 1 - LAG);
        for (u32 at = threadIdx.x % WARP * 128; at < simple.slot_bytes; at += WARP * 128) discard_line(slot + at);
        sync_warp();
      }
      fence();
    }
    if (threadIdx.x % WARP < comm.ranks) store_relaxed(finished_rounds(threadIdx.x % WARP, comm.rank), {count, count});
    sync_warp();
  }

  DEVICE bool wait_for_peers(u64 count) const {
    const u32 peer = threadIdx.x % WARP, rank = sync.args.comm.rank;
    SpinTimeout timeout;
    while (peer < sync.args.comm.ranks && peer != rank && load_acquire(finished_rounds(rank, peer)).low < count) {
      if (!timeout.may_continue(sync.call(), peer)) return false;
    }
    return true;
  }

  // No data is used before the ranks' calls have been compared.
  DEVICE bool receive_calls() const {
    const u32 peer = threadIdx.x % WARP;
    u64 signature;
    if (peer >= sync.args.comm.ranks) return true;
    return sync.receive(peer, SIGNATURE, signature) && (sync.args.op != PRE_MULTIPLIED_SUM || sync.receive(peer, FACTOR, factors[peer]));
  }

  DEVICE bool lead(u32 first, u32 end, u64 counted_rounds) const {
    const RoundPlanner<T> planner{simple, sync.args, counted_rounds - min_of(first, writing_rounds())};
    // The calls are compared before a launch's first read. A call's only launch does that a round
    // early, beside its first push. The first of several launches reads nothing, and must not wait.
    const u32 compares_at = first > 0 ? first : end > LAG ? LAG - 1 : end;
    for (u32 round = first; round < end; round++) {
      planner.plan(round, work[round % 2]);
      const bool ok = (round != compares_at || receive_calls()) && (round < LAG || wait_for_peers(planner.earlier_rounds + round + 1 - LAG));
      if (!__syncthreads_and(ok)) return false;
      if (round == compares_at) let_next_kernel_start();
      if (round > first && round <= writing_rounds()) signal(planner, round);
    }
    if (end == rounds()) return true;
    __syncthreads();
    if (end <= writing_rounds()) signal(planner, end);
    return true;
  }

  // The rounds that this block has finished. It is read early, so that the trip to memory overlaps with others.
  DEVICE u64 counted_rounds() const { return is_worker() ? 0 : load_relaxed(finished_rounds(sync.args.comm.rank, sync.args.comm.rank)).low; }

  // Called by the whole block. False if the communicator has failed.
  DEVICE bool run(u32 first, u32 end, u64 counted_rounds) const {
    if (!is_worker()) return lead(first, end, counted_rounds);
    for (u32 round = first; round < end; round++) {
      if (!__syncthreads_and(true)) return false;
      move_data(work[round % 2]);
    }
    if (end < rounds()) __syncthreads();
    return true;
  }
};
