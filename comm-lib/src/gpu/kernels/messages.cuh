// The sends and receives of one group. Those to or from one peer are a lane, and each lane has
// warps of its own, so none waits for another.
//
// A lane's messages are cut into chunks, numbered through the communicator's life, which pass
// through a ring of slots in the receiver's arena. The two ends need not have the same number of
// warps. With DIRECT, a Simple message is one chunk that holds only an address, and the receiver
// copies from there.
//
// A launch without the END phase never waits for a peer. Each warp notes where it had to stop.

// The first three are written by the slot's sender or receiver. The others answer the owner's own
// sends to that peer.
enum SlotLine : u32 { HEADER, ADDRESS, READERS, ANSWER, BEGUN };
constexpr u64 NOTHING_LEFT = ~u64(0);
constexpr int LINES_PER_THREAD = CHUNK_LINES / WARP;

DEVICE u64 chunks_of(const Transfer& transfer) {
  return transfer.chunk_bytes == 0 || transfer.bytes <= transfer.chunk_bytes ? 1 : (transfer.bytes - 1) / transfer.chunk_bytes + 1;
}

// One chunk, as one of its ends sees it.
struct Chunk {
  Call call;
  u64 serial;

  DEVICE u32 peer() const { return call.lane % MAX_RANKS; }
  DEVICE bool is_sent() const { return call.lane < MAX_RANKS; }

  DEVICE Words* slot(u32 owner, u32 other) const {
    const Team& team = call.team;
    return reinterpret_cast<Words*>(team.arenas[owner] + team.rings_offset + (other * SLOTS + u32(serial) % SLOTS) * team.slot_bytes);
  }

  DEVICE Words* here() const { return slot(call.team.rank, peer()); }
  DEVICE Words* there() const { return slot(peer(), call.team.rank); }

  DEVICE bool can_move() const {
    if (is_sent()) return load_acquire(here() + ANSWER).low + SLOTS >= serial;
    return LL::is_fresh(load_acquire(here() + HEADER), serial);
  }

  template <class Ready> DEVICE bool wait(Ready ready) const {
    Patience patience;
    while (!whole_warp(ready())) {
      if (!whole_warp(patience.lasts(call, peer()))) return false;
    }
    return true;
  }

  DEVICE void post(SlotLine line, u64 data) const {
    if (threadIdx.x % WARP == 0) store_relaxed(there() + line, LL::encode(data, serial));
  }

  // A receive's signature differs from its send's only in what this leaves out.
  DEVICE bool is_expected(Words header) const { return ((LL::decode(header) ^ call.signature) & MESSAGE_MASK) == 0; }

  // Waits for the header, and for the `rest` unless the header is wrong.
  template <class Rest> DEVICE bool receive(Rest rest) const {
    Words header;
    const bool ok = wait([&] {
      const bool has_rest = rest();
      header = load_acquire(here() + HEADER);
      return LL::is_fresh(header, serial) && (has_rest || !is_expected(header));
    });
    if (ok && !is_expected(header)) call.fail(DISAGREED, peer(), LL::decode(header));
    return ok && is_expected(header);
  }

  // Gives the slot back. Called by the whole warp, once it has read all that it will.
  DEVICE void answer() const {
    sync_warp();
    if (serial % (1 << 30) < SLOTS && serial >= SLOTS) {
      for (u32 i = threadIdx.x % WARP; i < CHUNK_LINES; i += WARP) store_relaxed(here() + HEADER_LINES + i, {});
      store_relaxed(here() + ADDRESS, {});
      __threadfence_system();
      sync_warp();
    }
    if (threadIdx.x % WARP == 0) store_relaxed(there() + ANSWER, {serial, serial});
  }
};

template <class P> DEVICE bool pass_flagged(const Chunk& chunk, u64 buffer, u32 bytes) {
  auto thread = [](int i) { return i * WARP + threadIdx.x % WARP; };
  auto is_needed = [&](int i) { return P::bytes_of(i * WARP) < bytes; };
  auto share = [&](int i) { return Share<P::WORDS>::template of<P>(thread(i), 0, bytes); };
  constexpr u32 AREA = HEADER_LINES + P::AREA * CHUNK_LINES;
  if (chunk.is_sent()) {
    u64 data[LINES_PER_THREAD][P::WORDS];
#pragma unroll
    for (int i = 0; i < LINES_PER_THREAD; i++) share(i).read(buffer, data[i]);
    if (!chunk.wait([&] { return chunk.can_move(); })) return false;
#pragma unroll
    for (int i = 0; i < LINES_PER_THREAD; i++) {
      P::converge();
      if (is_needed(i)) store_relaxed(chunk.there() + AREA + thread(i), P::encode(data[i], chunk.serial));
    }
    chunk.post(HEADER, chunk.call.signature);
    return true;
  }
  Words words[LINES_PER_THREAD] = {};
  const bool ok = chunk.receive([&] {
    P::converge();
#pragma unroll
    for (int i = 0; i < LINES_PER_THREAD; i++) {
      if (is_needed(i)) words[i] = load_relaxed(chunk.here() + AREA + thread(i));
    }
    bool is_whole = true;
#pragma unroll
    for (int i = 0; i < LINES_PER_THREAD; i++) is_whole &= !is_needed(i) || P::is_fresh(words[i], chunk.serial);
    return is_whole;
  });
  if (!ok) return false;
#pragma unroll
  for (int i = 0; i < LINES_PER_THREAD; i++) {
#pragma unroll
    for (int w = 0; w < P::WORDS; w++) share(i).write(buffer, w, P::decode(words[i], w));
  }
  chunk.answer();
  return true;
}

DEVICE bool pass_staged(const Chunk& chunk, u64 buffer, u32 bytes) {
  const bool sends = chunk.is_sent();
  if (!(sends ? chunk.wait([&] { return chunk.can_move(); }) : chunk.receive([] { return true; }))) return false;
  const u64 slot = u64((sends ? chunk.there() : chunk.here()) + HEADER_LINES + 2 * CHUNK_LINES);
  copy({threadIdx.x % WARP, WARP}, sends ? buffer : slot, sends ? slot : buffer, bytes);
  fence();
  sync_warp();
  if (sends) chunk.post(HEADER, chunk.call.signature);
  else chunk.answer();
  return true;
}

// A sender that gives up takes its address back, as `withdraw` does.
DEVICE bool lend(const Chunk& chunk, u64 buffer) {
  if (!chunk.wait([&] { return chunk.can_move(); })) return false;
  chunk.post(ADDRESS, buffer);
  chunk.post(HEADER, chunk.call.signature);
  auto is_answered = [&] { return load_acquire(chunk.here() + ANSWER).low >= chunk.serial; };
  if (chunk.wait(is_answered)) return true;
  store_relaxed(chunk.there() + ADDRESS, {});
  __threadfence_system();
  for (u32 polls = 0; polls < POLLS_FOR_WORK && !is_answered(); polls++) {
    if (!LL::is_fresh(load_relaxed(chunk.here() + BEGUN), chunk.serial) && polls > POLLS_FOR_NEWS) break;
  }
  return false;
}

// All of the lane's warps copy, and the last to finish answers.
DEVICE bool borrow(const Chunk& chunk, const Transfer& transfer, u32 worker, u32 workers) {
  if (worker == 0) chunk.post(BEGUN, 0);
  Words address;
  if (!chunk.receive([&] { return LL::is_fresh(address = load_relaxed(chunk.here() + ADDRESS), chunk.serial); })) return false;
  copy({worker * WARP + threadIdx.x % WARP, workers * WARP}, LL::decode(address), transfer.address, transfer.bytes);
  fence();
  sync_warp();
  u32* readers = reinterpret_cast<u32*>(chunk.here() + READERS);
  const bool is_last = threadIdx.x % WARP != 0 || workers == 1 || atomicInc(readers, workers - 1) == workers - 1;
  if (whole_warp(is_last)) chunk.answer();
  return true;
}

struct Counts {
  u64 calls, chunks;
};

// Moves this warp's chunks from number `from` of the launch on. Returns the first that is left.
DEVICE u64 work_in_lane(const Messages& args, const Lane& lane, const Counts& earlier, u32 worker, u64 from) {
  u64 first = 0, next = from;
  for (u32 t = 0; t < lane.transfers; t++) {
    const Transfer transfer = args.transfer(lane, t);
    const Call call = {args.team, transfer.signature, lane.index, earlier.calls + t + 1};
    const u64 end = first + chunks_of(transfer);
    const bool is_borrowed = DIRECT && transfer.protocol == USE_SIMPLE && lane.index >= MAX_RANKS;
    if (is_borrowed && !borrow({call, earlier.chunks + end}, transfer, worker, lane.workers)) return next;
    for (; next < end; next += lane.workers) {
      if (is_borrowed) continue;
      const Chunk chunk = {call, earlier.chunks + next + 1};
      if (!DIRECT && !(args.phases & END) && !whole_warp(chunk.can_move())) return next;
      const u64 offset = (next - first) * transfer.chunk_bytes, buffer = transfer.address + offset;
      const u32 bytes = least<u64>(transfer.bytes - offset, transfer.chunk_bytes);
      const bool ok = transfer.protocol == USE_LL      ? pass_flagged<LL>(chunk, buffer, bytes)
                      : transfer.protocol == USE_LL128 ? pass_flagged<LL128>(chunk, buffer, bytes)
                      : DIRECT                         ? lend(chunk, buffer)
                                                       : pass_staged(chunk, buffer, bytes);
      if (!ok) return next;
    }
    first = end;
  }
  return NOTHING_LEFT;
}

DEVICE const Lane* lane_of(const Messages& args, u32 worker) {
  for (u32 i = 0; i < args.lane_count; i++) {
    if (worker - args.lanes[i].first_worker < args.lanes[i].workers) return &args.lanes[i];
  }
  return nullptr;
}

DEVICE Counts counts_of(const Messages& args, const Lane& lane) {
  Counts counts = {lane.transfers, 0};
  for (u32 t = 0; t < lane.transfers; t++) counts.chunks += chunks_of(args.transfer(lane, t));
  return counts;
}

// The last block to read where the lanes were moves them on, when its own work is done.
DEVICE void pass_messages_of(const Messages& args) {
  __shared__ Counts earlier[MAX_TRANSFERS], added[MAX_TRANSFERS];
  // Warps that follow each other are in different blocks, so that a lane has many multiprocessors.
  const u32 warp = threadIdx.x / WARP * gridDim.x + blockIdx.x;
  const Lane* lane = lane_of(args, warp);
  Control* control = args.team.control();
  auto for_each_lane = [&](auto visit) {
    for (u32 i = threadIdx.x; i < args.lane_count && threadIdx.x < WARP; i += WARP) visit(i, args.lanes[i].index);
  };
  for_each_lane([&](u32 i, u32) { added[i] = counts_of(args, args.lanes[i]); });

  wait_for_previous_kernel();
  const bool failed = args.team.has_failed();
  for_each_lane([&](u32 i, u32 index) { earlier[i] = {control->calls[index], control->chunks[index]}; });
  if (!__syncthreads_and(!failed)) return;
  u32 place = 0;
  if (threadIdx.x == 0 && gridDim.x > 1 && args.phases & END) place = atomicInc(&control->begun_blocks, gridDim.x - 1);

  if (lane) {
    const u32 worker = warp - lane->first_worker;
    const u64 from = DIRECT || args.phases & POST ? worker : control->cursors[warp];
    const u64 left = work_in_lane(args, *lane, earlier[lane - args.lanes], worker, from);
    if (!DIRECT && threadIdx.x % WARP == 0) {
      control->cursors[warp] = left;
      if (left != from) atomicOr(&control->served_peers, 1u << lane->index % MAX_RANKS);
    }
  }
  // Not before a long copy's end: that made a ring of 256 MiB messages up to twice as slow.
  if (blockDim.x < MAX_THREADS) let_next_kernel_start();
  if (!(args.phases & END) || whole_warp(place != gridDim.x - 1)) return;
  for_each_lane([&](u32 i, u32 index) {
    control->calls[index] = earlier[i].calls + added[i].calls;
    control->chunks[index] = earlier[i].chunks + added[i].chunks;
  });
}
