// How the kernels of one collective, one for each rank, talk to each other. Block b of a rank only
// ever deals with block b of the others.
//
// A message's serial number is the block's count of turns, which lives in GPU memory, so a replayed
// graph makes new ones. Turns alternate between two inboxes. That is enough, because no block ends
// a turn before all its peers have begun it.
//
// A kernel has up to three phases, each of which begins by waiting for the peers' previous one.
// Where waiting must not spin, each phase is a launch of its own, with gates between.

enum Line : u32 { SIGNATURE, SEND_POINTER, RECV_POINTER, FACTOR, DONE };

struct Meeting {
  const Collective& args;
  u64 turn;

  DEVICE Call call() const { return {args.team, args.signature, COLLECTIVE_LANE}; }

  DEVICE Words* line(u32 to, u32 from, u32 index) const {
    const u32 inbox = (blockIdx.x * 2 + u32(turn) % 2) * args.team.ranks + from;
    return reinterpret_cast<Words*>(args.team.arenas[to] + CONTROL_BYTES) + inbox * INBOX_LINES + index;
  }

  // Called by the whole block. False if the communicator has failed.
  DEVICE bool begin() {
    __shared__ u64 count;
    if (threadIdx.x == 0) {
      const bool failed = args.team.has_failed(), is_first = args.phases & POST;
      count = (atomicAdd(&args.team.control()->turns[blockIdx.x], u64(is_first)) - !is_first) | failed;
    }
    __syncthreads();
    turn = count / 2 + 1;
    if (count % 2 == 0) return true;
    call().fail(OVERLAPPED, args.team.rank);
    return false;
  }

  // Called by the whole block, once it has read all that it will from this turn's inbox.
  DEVICE void wipe_old_flags() const {
    if (turn % (1 << 30) >= 2 || turn < 2) return;
    for (u32 i = threadIdx.x; i < args.team.ranks * INBOX_LINES; i += blockDim.x) {
      store_relaxed(line(args.team.rank, 0, i), {});
    }
    __threadfence_system();
    __syncthreads();
  }

  DEVICE void end() const {
    if (threadIdx.x != 0) return;
    Control* control = args.team.control();
    control->turns[blockIdx.x] = turn * 2;
    if (blockIdx.x == 0 && args.ends_call) atomicAdd(&control->calls[COLLECTIVE_LANE], u64(1));
  }

  DEVICE void post(u32 to, Line index, u64 data) const {
    store_relaxed(line(to, args.team.rank, index), LL::encode(data, turn));
  }

  // Waits for a line from `peer`, and then for nothing that the peer wrote before it.
  DEVICE bool receive(u32 peer, Line index, u64& data) const {
    const Words* from = line(args.team.rank, peer, index);
    Patience patience;
    Words words;
    while (!LL::is_fresh(words = load_acquire(from), turn)) {
      if (!patience.lasts(call(), peer)) return false;
    }
    data = LL::decode(words);
    if (index != SIGNATURE || ((data ^ args.signature) & ~args.free_bits) == 0) return true;
    call().fail(DISAGREED, peer, data);
    return false;
  }
};
