// Waiting without spinning, for processes that share a GPU. The GPU runs one of them at a time, and
// a spinning kernel would keep the awaited one off it for a whole time slice.
//
// After one of these kernels, the stream waits until this rank's bell is 0. The kernel sets the
// bell to the peers that it waits for, unless there is no need, and a peer's gate kernel clears it.
// Each side writes, fences and then reads, so at least one sees the other. The value that the
// stream waits for is constant, so graphs replay.
//
// A gate that opens early costs only time, because the next kernel still checks its flags.

constexpr u32 EVERY_PEER = ~0u;

DEVICE u64 count_gate(const Team& team) { return team.status->gate = ++team.control()->gates; }

DEVICE void open_if_failed(const Team& team) {
  if (team.status->stop || team.has_failed()) team.board->bells[team.rank] = 0;
}

// Launched with one warp. The last rank to arrive opens every gate.
DEVICE void close_gate(const Collective& args) {
  const Team& team = args.team;
  volatile Board& board = *team.board;
  __shared__ u64 arrivals;
  if (threadIdx.x == 0) {
    board.bells[team.rank] = EVERY_PEER;
    Call{team, args.signature, COLLECTIVE_LANE}.report().gate = count_gate(team);
    arrivals = board.arrivals[team.rank] + 1;
    board.arrivals[team.rank] = arrivals;
    __threadfence_system();
    open_if_failed(team);
  }
  __syncthreads();
  const bool is_rank = threadIdx.x < team.ranks;
  const u64 theirs = is_rank ? board.arrivals[threadIdx.x] : arrivals;
  if (whole_warp(theirs >= arrivals) && is_rank && theirs == arrivals) board.bells[threadIdx.x] = 0;
}

DEVICE void wake_served_peers(const Team& team) {
  const u32 served = team.control()->served_peers, peer = threadIdx.x;
  __syncthreads();
  if (peer == 0) team.control()->served_peers = 0;
  if (peer >= team.ranks || peer == team.rank || !(served >> peer & 1)) return;
  __threadfence_system();
  const u32 awaited = team.board->bells[peer];
  if (awaited != EVERY_PEER && awaited >> team.rank & 1) team.board->bells[peer] = 0;
}

// The call that chunk number `cursor` of a launch belongs to.
DEVICE Call call_at(const Messages& args, const Lane& lane, u64 cursor) {
  u32 t = 0;
  while (t + 1 < lane.transfers && cursor >= chunks_of(args.transfer(lane, t))) cursor -= chunks_of(args.transfer(lane, t++));
  return {args.team, args.transfer(lane, t).signature, lane.index, args.team.control()->calls[lane.index] + t + 1};
}

// Launched with one block. The gate opens when any lane can move. After the END phase there is no
// gate, and this only wakes the peers.
DEVICE void close_gate(const Messages& args) {
  const Team& team = args.team;
  const Control* control = team.control();
  wake_served_peers(team);
  if (args.phases & END) return;

  __shared__ u64 earliest[MAX_TRANSFERS], gate;
  __shared__ u32 awaited;
  if (threadIdx.x < args.lane_count) earliest[threadIdx.x] = NOTHING_LEFT;
  if (threadIdx.x == 0) awaited = 0;
  __syncthreads();
  auto for_unfinished = [&](auto visit) {
    const Lane* lane;
    for (u32 warp = threadIdx.x; (lane = lane_of(args, warp)); warp += blockDim.x) {
      if (control->cursors[warp] != NOTHING_LEFT) visit(*lane, control->cursors[warp]);
    }
  };
  for_unfinished([&](const Lane& lane, u64 cursor) {
    atomicMin(&earliest[&lane - args.lanes], cursor);
    atomicOr(&awaited, 1u << lane.index % MAX_RANKS);
  });
  __syncthreads();
  if (threadIdx.x == 0) {
    // Without this rank's own bit, it cannot be taken for a collective's.
    team.board->bells[team.rank] = awaited == EVERY_PEER ? awaited & ~(1u << team.rank) : awaited;
    gate = count_gate(team);
    __threadfence_system();
    open_if_failed(team);
  }
  __syncthreads();
  if (threadIdx.x < args.lane_count && earliest[threadIdx.x] != NOTHING_LEFT) {
    call_at(args, args.lanes[threadIdx.x], earliest[threadIdx.x]).report().gate = gate;
  }
  bool can_move = false;
  for_unfinished([&](const Lane& lane, u64 cursor) {
    can_move |= Chunk{{team, 0, lane.index}, control->chunks[lane.index] + cursor + 1}.can_move();
  });
  if (!__syncthreads_and(!can_move) && threadIdx.x == 0) team.board->bells[team.rank] = 0;
}
