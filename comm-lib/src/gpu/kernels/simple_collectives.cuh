// Every collective in the Simple protocol. The ranks first exchange their calls and the addresses of
// their buffers. If all have given addresses, the call takes the direct path, which a barrier ends.
// Otherwise it takes the pipelined path. So all ranks choose alike, and no host has to ask another.

// A poll takes a few hundred nanoseconds, so these are about a millisecond and a second.
constexpr u32 POLLS_FOR_START = 1 << 12, POLLS_FOR_FINISH = 1 << 22;

// Run by a block that gives up. A late peer must not use buffers that the caller may then free. So
// the block revokes their addresses, and waits a bounded time for peers that are already at work.
DEVICE void revoke_buffers(const BlockSync& sync) {
  const u32 peer = threadIdx.x, rank = sync.args.comm.rank;
  if (peer >= sync.args.comm.ranks || peer == rank) return;
  store_relaxed(sync.line(peer, rank, SEND_POINTER), {});
  __threadfence_system();
  auto has_posted = [&](Line line) { return LL::is_fresh(load_relaxed(sync.line(rank, peer, line)), sync.epoch); };
  for (u32 polls = 0; polls < POLLS_FOR_FINISH; polls++) {
    if ((!has_posted(SEND_POINTER) || has_posted(DONE)) && polls > POLLS_FOR_START) return;
  }
}

// Four threads for each rank exchange the call, its addresses and its factor, all in one trip.
template <class T> struct Handshake {
  const SimpleArgs& simple;
  const BlockSync& sync;
  u32 peer = threadIdx.x / 4;
  Line line = Line(threadIdx.x % 4);

  DEVICE bool takes_part() const { return peer < sync.args.comm.ranks && (line != FACTOR || sync.args.op == PRE_MULTIPLIED_SUM); }

  DEVICE u64 own_data() const {
    const CollectiveArgs& args = sync.args;
    if (line == SIGNATURE) return args.signature;
    if constexpr (REDUCES<T>) {
      if (line == FACTOR) return own_factor<T>(args);
    }
    if (ONE_CONTEXT) return line == SEND_POINTER ? args.send : args.recv;
    return !simple.is_shared ? NOT_SHARED : line == SEND_POINTER ? simple.send_in_peers[peer] : simple.recv_in_peers[peer];
  }

  // This needs no fence: the end of the kernel that wrote the input has published it.
  DEVICE void post() const {
    if (takes_part()) sync.post(peer, line, own_data());
  }

  // Called by the whole block. False if the communicator has failed.
  DEVICE bool receive(Buffers& buffers) const {
    u64 data = 0;
    const bool ok = !takes_part() || sync.receive(peer, line, data);
    if (takes_part() && line != SIGNATURE) (line == SEND_POINTER ? buffers.send : line == RECV_POINTER ? buffers.recv : buffers.factor)[peer] = data;
    return __syncthreads_and(ok);
  }
};

// Launched with one warp, before a call's kernel. It ends when every peer has reached the call, in
// this kernel or in the call's own, which posts the same line.
DEVICE void run_await_peers(const CollectiveArgs& args) {
  wait_for_previous_kernel();
  const BlockSync sync{args, state_of(args.comm)->epochs[0] / 2 + 1};
  if (threadIdx.x >= args.comm.ranks || has_failed(args.comm)) return;
  u64 signature;
  sync.post(threadIdx.x, SIGNATURE, args.signature);
  sync.receive(threadIdx.x, SIGNATURE, signature);
}

// Returns whether the call has ended on this rank.
template <class T> DEVICE bool run_direct_path(const SimpleArgs& simple, const BlockSync& sync, const Buffers& buffers) {
  const CollectiveArgs& args = sync.args;
  const bool has_peer = threadIdx.x < args.comm.ranks && threadIdx.x != args.comm.rank;
  if (args.phases & WORK) {
    work_directly<T>(simple, buffers);
    __syncthreads();
    if (has_peer) {
      fence();
      sync.post(threadIdx.x, DONE, 0);
    }
    if (!ONE_CONTEXT && blockIdx.x == 0 && threadIdx.x == 0) atomicAdd(&state_of(args.comm)->direct_calls, u64(1));
  }
  if (!(args.phases & END)) return false;
  u64 data;
  if (__syncthreads_and(!has_peer || sync.receive(threadIdx.x, DONE, data))) return true;
  revoke_buffers(sync);
  return false;
}

// With stream waits, each launch runs one phase of the direct path or LAG rounds of the pipeline.
// The host queues enough launches for either path, and those that are left over do nothing.
template <class T> DEVICE void simple_collective(const SimpleArgs& simple) {
  __shared__ Buffers buffers;
  __shared__ RoundWork round_work[ONE_CONTEXT ? 1 : 2];
  const CollectiveArgs& args = simple.call;
  BlockSync sync{args};
  const Handshake<T> handshake{simple, sync};
  const Pipeline<T> pipeline{simple, sync, round_work, buffers.factor};
  wait_for_previous_kernel();
  const u64 counted_rounds = ONE_CONTEXT ? 0 : pipeline.counted_rounds();
  if (!sync.begin()) {
    // The rank has failed since the first launch gave out its addresses.
    if (!ONE_CONTEXT && simple.is_shared && simple.launch == 1) revoke_buffers(sync);
    return;
  }
  if (ONE_CONTEXT || args.phases & POST) handshake.post();

  // A rank that gives no addresses knows the path already. With stream waits, every rank begins on
  // the pipeline, since doing that in vain costs far less than another wait would.
  bool is_direct = false;
  if (ONE_CONTEXT || simple.is_shared && args.phases != POST) {
    if (!handshake.receive(buffers)) return revoke_buffers(sync);
    // No sooner: until all peers are running, the next kernel could take a multiprocessor that one
    // needs.
    let_next_kernel_start();
    const u32 peer = threadIdx.x % MAX_P2P_RANKS;
    is_direct = ONE_CONTEXT || warp_all(peer >= args.comm.ranks || buffers.send[peer] != NOT_SHARED);
  }
  if (is_direct) {
    if (!run_direct_path<T>(simple, sync, buffers)) return;
  } else {
    const u32 first = simple.launch * LAG, end = args.phases == ALL_PHASES ? pipeline.rounds() : min_of(first + LAG, pipeline.rounds());
    if (!pipeline.run(first, end, counted_rounds) || end < pipeline.rounds()) return;
  }
  sync.wipe_old_flags();
  sync.end();
}
