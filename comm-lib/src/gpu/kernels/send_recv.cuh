// The sends and receives of one group. Those to or from one peer form a queue. Each queue has its
// own warps, so no queue waits for another.
//
// A queue's messages are cut into chunks, which are numbered through the communicator's life. They
// pass through a ring of slots in the receiver's arena. The two ends need not have the same number
// of warps.
//
// If the receiver can address the sender's buffer, a Simple message's chunks hold only its address,
// and all the receiver's warps copy from there. Chunks beyond one turn of the ring are then skipped.
// With ONE_CONTEXT that always holds, and a message is one chunk.
//
// A launch without the END phase never waits for a peer. Each warp saves where it had to stop.

// The header lines of a slot. The first three are for chunks that the slot's owner receives. In the
// last two, the peer reports on the owner's sends.
enum SlotLine : u32 { HEADER, ADDRESS, READERS, ACK, BEGUN };
constexpr u64 NOTHING_LEFT = ~u64(0);
constexpr int LINES_PER_THREAD = CHUNK_LINES / WARP;

DEVICE bool has_stream_waits(const SendRecvArgs& args) { return !ONE_CONTEXT && args.comm.wait_flags; }

DEVICE u64 chunks_of(const Transfer& transfer) {
  return transfer.chunk_bytes == 0 || transfer.bytes <= transfer.chunk_bytes ? 1 : (transfer.bytes - 1) / transfer.chunk_bytes + 1;
}

// One chunk, as one of its ends sees it.
struct Chunk {
  Call call;
  u64 serial;

  DEVICE u32 peer() const { return call.queue % MAX_P2P_RANKS; }
  DEVICE bool is_sent() const { return call.queue < MAX_P2P_RANKS; }

  DEVICE Words* slot(u32 owner, u32 other) const {
    const DevComm& comm = call.comm;
    return reinterpret_cast<Words*>(comm.arenas[owner] + comm.rings_offset + (other * SLOTS + u32(serial) % SLOTS) * comm.ring_slot_bytes);
  }

  DEVICE Words* here() const { return slot(call.comm.rank, peer()); }
  DEVICE Words* there() const { return slot(peer(), call.comm.rank); }

  DEVICE bool can_move() const {
    if (is_sent()) return load_acquire(here() + ACK).low + SLOTS >= serial;
    return LL::is_fresh(load_acquire(here() + HEADER), serial);
  }

  template <class Ready> DEVICE bool wait(Ready ready) const {
    SpinTimeout timeout;
    while (!warp_all(ready())) {
      if (!warp_all(timeout.may_continue(call, peer()))) return false;
    }
    return true;
  }

  DEVICE void post(SlotLine line, u64 data) const {
    if (threadIdx.x % WARP == 0) store_relaxed(there() + line, LL::encode(data, serial));
  }

  // A receive's signature differs from its send's only in the bits that the mask leaves out.
  DEVICE bool is_expected(Words header) const { return ((LL::decode(header) ^ call.signature) & MESSAGE_MASK) == 0; }

  // Waits for the header, and also for `rest` unless the header shows a mismatch.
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

  // Returns the slot to the sender, also for the next `skipped_turns` chunks that would use it. Called
  // by the whole warp, after its last read of the slot.
  DEVICE void acknowledge(u64 skipped_turns = 0) const {
    const u64 last = serial + skipped_turns * SLOTS;
    sync_warp();
    if (last % (1 << 30) < (skipped_turns + 1) * SLOTS && last >> 30) {
      for (u32 i = threadIdx.x % WARP; i < CHUNK_LINES; i += WARP) store_relaxed(here() + HEADER_LINES + i, {});
      store_relaxed(here() + ADDRESS, {});
      __threadfence_system();
      sync_warp();
    }
    if (threadIdx.x % WARP == 0) store_relaxed(there() + ACK, {last, last});
  }
};

template <class P> DEVICE bool transfer_ll(const Chunk& chunk, u64 buffer, u32 bytes) {
  auto thread = [](int i) { return i * WARP + threadIdx.x % WARP; };
  auto is_needed = [&](int i) { return P::bytes_of(i * WARP) < bytes; };
  auto fragment = [&](int i) { return Fragment<P::WORDS>::template of<P>(thread(i), 0, bytes); };
  constexpr u32 AREA = HEADER_LINES + P::AREA * CHUNK_LINES;
  if (chunk.is_sent()) {
    u64 data[LINES_PER_THREAD][P::WORDS];
#pragma unroll
    for (int i = 0; i < LINES_PER_THREAD; i++) fragment(i).read(buffer, data[i]);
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
    for (int w = 0; w < P::WORDS; w++) fragment(i).write(buffer, w, P::decode(words[i], w));
  }
  chunk.acknowledge();
  return true;
}

DEVICE u64 simple_data(const Words* slot) { return u64(slot + HEADER_LINES + 2 * CHUNK_LINES); }

DEVICE bool send_through_slot(const Chunk& chunk, u64 buffer, u32 bytes) {
  if (!chunk.wait([&] { return chunk.can_move(); })) return false;
  const u64 slot = simple_data(chunk.there());
  for (u32 at = 0; at < bytes; at += TILE_BYTES) copy_tile<LOADS>(buffer + at, slot + at, min_of(bytes - at, TILE_BYTES));
  fence();
  sync_warp();
  chunk.post(ADDRESS, NOT_SHARED);
  chunk.post(HEADER, chunk.call.signature);
  return true;
}

// One warp sends all `chunks` from `first` on, a lane each. A sender that gives up revokes its
// address, as `revoke_buffers` does.
DEVICE bool send_address(const Chunk& first, u32 chunks, u64 address) {
  auto holds_for_all = [&](auto holds) {
    bool all = true;
#pragma unroll 1
    for (u32 i = threadIdx.x % WARP; i < chunks; i += WARP) all &= holds(Chunk{first.call, first.serial + i});
    return all;
  };
  auto store_in_all = [&](SlotLine line, auto words) { holds_for_all([&](const Chunk& chunk) { return store_relaxed(chunk.there() + line, words(chunk.serial)), true; }); };
  if (!first.wait([&] { return holds_for_all([](const Chunk& chunk) { return chunk.can_move(); }); })) return false;
  store_in_all(ADDRESS, [&](u64 serial) { return LL::encode(address, serial); });
  store_in_all(HEADER, [&](u64 serial) { return LL::encode(first.call.signature, serial); });
  auto is_acknowledged = [](const Chunk& chunk) { return load_acquire(chunk.here() + ACK).low >= chunk.serial; };
  if (first.wait([&] { return holds_for_all(is_acknowledged); })) return true;
  store_in_all(ADDRESS, [](u64) { return Words{}; });
  __threadfence_system();
  for (u32 polls = 0; polls < POLLS_FOR_FINISH && !holds_for_all(is_acknowledged); polls++) {
    if (!LL::is_fresh(load_relaxed(first.here() + BEGUN), first.serial) && polls > POLLS_FOR_START) break;
  }
  return false;
}

// The warps of a queue that receive one chunk together.
struct Team {
  u32 member, size;

  // The last to finish acknowledges. The others' loads have ended, since their stores needed them.
  DEVICE void finish(const Chunk& chunk, u64 skipped_turns) const {
    sync_warp();
    u32* readers = reinterpret_cast<u32*>(chunk.here() + READERS);
    const bool is_last = threadIdx.x % WARP != 0 || size == 1 || atomicInc(readers, size - 1) == size - 1;
    if (warp_all(is_last)) chunk.acknowledge(skipped_turns);
  }
};

// One warp's work on one message.
struct Message {
  const SendRecvArgs& args;
  const Transfer& transfer;
  Chunk first;
  u64 chunks;
  u32 worker, warps;

  DEVICE Chunk chunk(u64 index) const { return {first.call, first.serial + index}; }
  DEVICE u64 buffer(u64 index) const { return transfer.address + index * transfer.chunk_bytes; }
  DEVICE u32 bytes(u64 index) const { return min_of<u64>(transfer.bytes - index * transfer.chunk_bytes, transfer.chunk_bytes); }
  // The chunks that can be in flight.
  DEVICE u32 window() const { return ONE_CONTEXT && transfer.protocol == PROTO_SIMPLE ? 1 : min_of<u64>(chunks, SLOTS); }
  DEVICE u32 teams() const { return min_of(window(), warps); }

  // Calls `move(index)` for a team's chunks from `from` on. Returns the first that is left.
  template <class Move> DEVICE u64 for_chunks(u32 team, u64 from, const u64& end, Move move) const {
    for (u64 index = team < from ? from : team; index < end && team < teams(); index += teams()) {
      if (!ONE_CONTEXT && !(args.phases & END) && !warp_all(chunk(index).can_move())) return index;
      if (!move(index)) return index;
      if (has_stream_waits(args) && threadIdx.x % WARP == 0) atomicOr(&state_of(args.comm)->served_peers, 1u << first.peer());
    }
    return NOTHING_LEFT;
  }

  DEVICE u64 receive_simple(u64 from) const {
    const u32 own_team = worker % teams();
    const Team team = {worker / teams(), (warps - own_team + teams() - 1) / teams()};
    if (worker == 0) first.post(BEGUN, 0);
    u64 end = chunks;
    return for_chunks(own_team, from, end, [&](u64 index) {
      const Chunk next = chunk(index);
      Words address;
      if (!next.receive([&] { return LL::is_fresh(address = load_relaxed(next.here() + ADDRESS), next.serial); })) return false;
      const bool is_shared = ONE_CONTEXT || LL::decode(address) != NOT_SHARED;
      if (is_shared) {
        end = window();
        if (index == own_team) copy({worker * WARP + threadIdx.x % WARP, warps * WARP}, LL::decode(address), transfer.address, transfer.bytes);
      } else {
        const u64 slot = simple_data(next.here()), to = buffer(index);
        for (u32 at = team.member * TILE_BYTES, size = bytes(index); at < size; at += team.size * TILE_BYTES) {
          copy_tile<STORES>(slot + at, to + at, min_of(size - at, TILE_BYTES));
        }
      }
      team.finish(next, is_shared ? (chunks - 1 - index) / SLOTS : 0);
      return true;
    });
  }

  // Moves this warp's chunks from `from` on. Returns the first that is left.
  DEVICE u64 run(u64 from) const {
    const bool is_simple = transfer.protocol == PROTO_SIMPLE;
    if (is_simple && !first.is_sent()) return receive_simple(from);
    if (is_simple && (ONE_CONTEXT || transfer.is_shared)) return worker != 0 || send_address(first, window(), transfer.address) ? NOTHING_LEFT : 0;
    return for_chunks(worker, from, chunks, [&](u64 index) {
      return transfer.protocol == PROTO_LL ? transfer_ll<LL>(chunk(index), buffer(index), bytes(index))
             : ONE_CONTEXT || !is_simple   ? transfer_ll<LL128>(chunk(index), buffer(index), bytes(index))
                                           : send_through_slot(chunk(index), buffer(index), bytes(index));
    });
  }
};

struct Counts {
  u64 calls, chunks;
};

// Moves this warp's chunks, starting at the launch's chunk `from`. Returns the first that is left.
DEVICE u64 run_queue(const SendRecvArgs& args, const PeerQueue& queue, const Counts& earlier, u32 worker, u64 from) {
  u64 first = 0;
  for (u32 t = 0; t < queue.transfers; t++) {
    const Transfer transfer = transfer_at(args, queue, t);
    const Call call = {args.comm, transfer.signature, queue.index, earlier.calls + t + 1};
    const Message message = {args, transfer, {call, earlier.chunks + first + 1}, chunks_of(transfer), worker, queue.warps};
    if (from < first + message.chunks) {
      const u64 left = message.run(from > first ? from - first : 0);
      if (left != NOTHING_LEFT) return first + left;
    }
    first += message.chunks;
  }
  return NOTHING_LEFT;
}

DEVICE const PeerQueue* queue_of(const SendRecvArgs& args, u32 worker) {
  for (u32 i = 0; i < args.queue_count; i++) {
    if (worker - args.queues[i].first_warp < args.queues[i].warps) return &args.queues[i];
  }
  return nullptr;
}

DEVICE Counts counts_of(const SendRecvArgs& args, const PeerQueue& queue) {
  Counts counts = {queue.transfers, 0};
  for (u32 t = 0; t < queue.transfers; t++) counts.chunks += chunks_of(transfer_at(args, queue, t));
  return counts;
}

// Every block reads the queues' counters. The last block to read them advances them, after its
// work.
DEVICE void run_send_recv(const SendRecvArgs& args) {
  __shared__ Counts earlier[MAX_TRANSFERS], added[MAX_TRANSFERS];
  // Consecutive warps are in different blocks, so that a queue runs on many multiprocessors.
  const u32 warp = threadIdx.x / WARP * gridDim.x + blockIdx.x;
  const PeerQueue* queue = queue_of(args, warp);
  DeviceState* state = state_of(args.comm);
  auto for_each_queue = [&](auto visit) {
    for (u32 i = threadIdx.x; i < args.queue_count && threadIdx.x < WARP; i += WARP) visit(i, args.queues[i].index);
  };
  for_each_queue([&](u32 i, u32) { added[i] = counts_of(args, args.queues[i]); });

  wait_for_previous_kernel();
  const bool failed = has_failed(args.comm);
  for_each_queue([&](u32 i, u32 index) { earlier[i] = {state->calls[index], state->chunks[index]}; });
  if (!__syncthreads_and(!failed)) return;
  u32 arrival = 0;
  if (threadIdx.x == 0 && gridDim.x > 1 && args.phases & END) arrival = atomicInc(&state->begun_blocks, gridDim.x - 1);

  if (queue) {
    const u32 worker = warp - queue->first_warp;
    const u64 from = ONE_CONTEXT || args.phases & POST ? 0 : state->cursors[warp];
    const u64 left = run_queue(args, *queue, earlier[queue - args.queues], worker, from);
    if (has_stream_waits(args) && threadIdx.x % WARP == 0) state->cursors[warp] = left;
  }
  // Only long copies get the most threads. Overlapping those made a ring of 256 MiB messages up to
  // twice as slow.
  if (blockDim.x < SIMPLE_THREADS) let_next_kernel_start();
  if (!(args.phases & END) || warp_all(arrival != gridDim.x - 1)) return;
  for_each_queue([&](u32 i, u32 index) {
    state->calls[index] = earlier[i].calls + added[i].calls;
    state->chunks[index] = earlier[i].chunks + added[i].chunks;
  });
}
