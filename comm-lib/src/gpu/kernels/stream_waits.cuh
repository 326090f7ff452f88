// Waiting without spinning, for processes that share a GPU. The GPU runs one process at a time, and
// a spinning kernel would keep the awaited process off it for a whole time slice.
//
// After one of these kernels, the stream waits until this rank's wait flag is 0. The kernel sets
// the flag to a mask of the peers that it waits for, and a peer's kernel clears it. Each side
// writes, fences and then reads, so at least one sees the other. The stream always waits for the
// same value, so graphs can replay the wait.
//
// A wait that ends early costs only time, because the next kernel still checks its data's flags.

constexpr u32 EVERY_PEER = ~0u;

DEVICE u64 count_stream_wait(const DevComm& comm) { return comm.status->stream_wait = ++state_of(comm)->stream_waits; }

DEVICE void clear_flag_if_failed(const DevComm& comm) {
  if (comm.status->stop || has_failed(comm)) comm.wait_flags->flags[comm.rank] = 0;
}

// Launched with one warp. The last rank to arrive clears every rank's flag. All ranks end a call in
// the same launch, and do not wait after that.
DEVICE void arm_stream_wait(const CollectiveArgs& args) {
  const DevComm& comm = args.comm;
  if (state_of(comm)->epochs[0] % 2 == 0) return;
  volatile WaitFlags& wait_flags = *comm.wait_flags;
  __shared__ u64 arrivals;
  if (threadIdx.x == 0) {
    wait_flags.flags[comm.rank] = EVERY_PEER;
    Call{comm, args.signature, COLLECTIVE_QUEUE}.report().stream_wait = count_stream_wait(comm);
    arrivals = wait_flags.arrivals[comm.rank] + 1;
    wait_flags.arrivals[comm.rank] = arrivals;
    __threadfence_system();
    clear_flag_if_failed(comm);
  }
  __syncthreads();
  const bool is_rank = threadIdx.x < comm.ranks;
  const u64 theirs = is_rank ? wait_flags.arrivals[threadIdx.x] : arrivals;
  if (warp_all(theirs >= arrivals) && is_rank && theirs == arrivals) wait_flags.flags[threadIdx.x] = 0;
}

DEVICE void wake_served_peers(const DevComm& comm) {
  const u32 served = state_of(comm)->served_peers, peer = threadIdx.x;
  __syncthreads();
  if (peer == 0) state_of(comm)->served_peers = 0;
  if (peer >= comm.ranks || peer == comm.rank || !(served >> peer & 1)) return;
  __threadfence_system();
  const u32 awaited = comm.wait_flags->flags[peer];
  if (awaited != EVERY_PEER && awaited >> comm.rank & 1) comm.wait_flags->flags[peer] = 0;
}

// The call that chunk number `cursor` of a launch belongs to.
DEVICE Call call_at(const SendRecvArgs& args, const PeerQueue& queue, u64 cursor) {
  u32 t = 0;
  while (t + 1 < queue.transfers && cursor >= chunks_of(transfer_at(args, queue, t))) cursor -= chunks_of(transfer_at(args, queue, t++));
  return {args.comm, transfer_at(args, queue, t).signature, queue.index, state_of(args.comm)->calls[queue.index] + t + 1};
}

// Launched with one block. The wait ends when any queue can move. After the END phase there is no
// wait, and this only wakes the peers.
DEVICE void arm_stream_wait(const SendRecvArgs& args) {
  const DevComm& comm = args.comm;
  const DeviceState* state = state_of(comm);
  wake_served_peers(comm);
  if (args.phases & END) return;

  __shared__ u64 earliest[MAX_TRANSFERS], stream_wait;
  __shared__ u32 awaited;
  if (threadIdx.x < args.queue_count) earliest[threadIdx.x] = NOTHING_LEFT;
  if (threadIdx.x == 0) awaited = 0;
  __syncthreads();
  auto for_unfinished = [&](auto visit) {
    const PeerQueue* queue;
    for (u32 warp = threadIdx.x; (queue = queue_of(args, warp)); warp += blockDim.x) {
      if (state->cursors[warp] != NOTHING_LEFT) visit(*queue, state->cursors[warp]);
    }
  };
  for_unfinished([&](const PeerQueue& queue, u64 cursor) {
    atomicMin(&earliest[&queue - args.queues], cursor);
    atomicOr(&awaited, 1u << queue.index % MAX_P2P_RANKS);
  });
  __syncthreads();
  if (threadIdx.x == 0) {
    // This rank's own bit is dropped if the mask would look like a collective's EVERY_PEER.
    comm.wait_flags->flags[comm.rank] = awaited == EVERY_PEER ? awaited & ~(1u << comm.rank) : awaited;
    stream_wait = count_stream_wait(comm);
    __threadfence_system();
    clear_flag_if_failed(comm);
  }
  __syncthreads();
  if (threadIdx.x < args.queue_count && earliest[threadIdx.x] != NOTHING_LEFT) {
    call_at(args, args.queues[threadIdx.x], earliest[threadIdx.x]).report().stream_wait = stream_wait;
  }
  bool can_move = false;
  for_unfinished([&](const PeerQueue& queue, u64 cursor) {
    can_move |= Chunk{{comm, 0, queue.index}, state->chunks[queue.index] + cursor + 1}.can_move();
  });
  if (!__syncthreads_and(!can_move) && threadIdx.x == 0) comm.wait_flags->flags[comm.rank] = 0;
}
