// How the ranks' kernels of one collective synchronise. Block b of a rank only ever deals with
// block b of the other ranks.
//
// Each message carries the block's epoch. That counter lives in GPU memory, so a replayed graph
// gets new epochs. Epochs alternate between two inboxes. Two are enough, because no block ends an
// epoch before all its peers have begun it.
//
// A kernel has up to three phases, each of which begins by waiting for the peers' previous phase.
// Where waiting must not spin, each phase is its own launch, with stream waits between them.

enum Line : u32 { SIGNATURE, SEND_POINTER, RECV_POINTER, FACTOR, DONE };

struct BlockSync {
  const CollectiveArgs& args;
  u64 epoch;

  DEVICE Call call() const { return {args.comm, args.signature, COLLECTIVE_QUEUE}; }

  DEVICE Words* line(u32 to, u32 from, u32 index) const {
    const u32 inbox = (blockIdx.x * 2 + u32(epoch) % 2) * args.comm.ranks + from;
    return reinterpret_cast<Words*>(args.comm.arenas[to] + DEVICE_STATE_BYTES) + inbox * INBOX_LINES + index;
  }

  // Called by the whole block. False if the communicator has failed, or if an earlier launch has
  // ended the call.
  DEVICE bool begin() {
    __shared__ u64 count;
    const bool is_first = args.phases & POST;
    if (threadIdx.x == 0) {
      const bool failed = has_failed(args.comm);
      count = (atomicAdd(&state_of(args.comm)->epochs[blockIdx.x], u64(is_first)) - !is_first) | failed;
    }
    __syncthreads();
    epoch = count / 2 + 1;
    if (count % 2 == 0) return true;
    if (is_first) call().fail(OVERLAPPED, args.comm.rank);
    return false;
  }

  // Clears old LL flags before they repeat. Called by the whole block, after its last read of this
  // epoch's inbox.
  DEVICE void wipe_old_flags() const {
    if (epoch % (1 << 30) >= 2 || epoch < 2) return;
    for (u32 i = threadIdx.x; i < args.comm.ranks * INBOX_LINES; i += blockDim.x) {
      store_relaxed(line(args.comm.rank, 0, i), {});
    }
    __threadfence_system();
    __syncthreads();
  }

  DEVICE void end() const {
    if (threadIdx.x != 0) return;
    DeviceState* state = state_of(args.comm);
    state->epochs[blockIdx.x] = epoch * 2;
    if (blockIdx.x == 0 && args.ends_call) atomicAdd(&state->calls[COLLECTIVE_QUEUE], u64(1));
  }

  DEVICE void post(u32 to, Line index, u64 data) const {
    store_relaxed(line(to, args.comm.rank, index), LL::encode(data, epoch));
  }

  // Waits for a line from `peer`. The load acquires, so the peer's earlier writes are visible too.
  DEVICE bool receive(u32 peer, Line index, u64& data) const {
    const Words* from = line(args.comm.rank, peer, index);
    SpinTimeout timeout;
    Words words;
    while (!LL::is_fresh(words = load_acquire(from), epoch)) {
      if (!timeout.may_continue(call(), peer)) return false;
    }
    data = LL::decode(words);
    if (index != SIGNATURE || ((data ^ args.signature) & ~args.ignored_bits) == 0) return true;
    call().fail(DISAGREED, peer, data);
    return false;
  }
};
