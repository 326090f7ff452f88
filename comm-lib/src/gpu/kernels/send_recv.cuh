// The sends and receives of one group. Those to or from one peer form a queue. Each queue has its
// own warps, so no queue waits for another.
//
// A queue's messages are cut into chunks, which are numbered through the communicator's life. They
// pass through a ring of slots in the receiver's arena. The two ends need not have the same number
// of warps. With DIRECT, a Simple message is one chunk that holds only an address, and the receiver
// copies from that address.
//
// A launch without the END phase never waits for a peer. Each warp saves where it had to stop.

// The header lines of a slot. The first three are for chunks that the slot's owner receives. In the
// last two, the peer reports on the owner's sends.
enum SlotLine : u32 { HEADER, ADDRESS, READERS, ACK, BEGUN };
constexpr u64 NOTHING_LEFT = ~u64(0);
constexpr int LINES_PER_THREAD = CHUNK_LINES / WARP;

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
    return reinterpret_cast<Words*>(comm.arenas[owner] + comm.rings_offset + (other * SLOTS + u32(serial) % SLOTS) * comm.slot_bytes);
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

  // Returns the slot to the sender. Called by the whole warp, after its last read of the slot.
  DEVICE void acknowledge() const {
    sync_warp();
    if (serial % (1 << 30) < SLOTS && serial >= SLOTS) {
      for (u32 i = threadIdx.x % WARP; i < CHUNK_LINES; i += WARP) store_relaxed(here() + HEADER_LINES + i, {});
      store_relaxed(here() + ADDRESS, {});
      __threadfence_system();
      sync_warp();
    }
    if (threadIdx.x % WARP == 0) store_relaxed(there() + ACK, {serial, serial});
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

DEVICE bool transfer_staged(const Chunk& chunk, u64 buffer, u32 bytes) {
  const bool sends = chunk.is_sent();
  if (!(sends ? chunk.wait([&] { return chunk.can_move(); }) : chunk.receive([] { return true; }))) return false;
  const u64 slot = u64((sends ? chunk.there() : chunk.here()) + HEADER_LINES + 2 * CHUNK_LINES);
  copy({threadIdx.x % WARP, WARP}, sends ? buffer : slot, sends ? slot : buffer, bytes);
  fence();
  sync_warp();
  if (sends) chunk.post(HEADER, chunk.call.signature);
  else chunk.acknowledge();
  return true;
}

// A sender that gives up revokes its address, as `revoke_buffers` does.
DEVICE bool direct_send(const Chunk& chunk, u64 buffer) {
  if (!chunk.wait([&] { return chunk.can_move(); })) return false;
  chunk.post(ADDRESS, buffer);
  chunk.post(HEADER, chunk.call.signature);
  auto is_acknowledged = [&] { return load_acquire(chunk.here() + ACK).low >= chunk.serial; };
  if (chunk.wait(is_acknowledged)) return true;
  store_relaxed(chunk.there() + ADDRESS, {});
  __threadfence_system();
  for (u32 polls = 0; polls < POLLS_FOR_FINISH && !is_acknowledged(); polls++) {
    if (!LL::is_fresh(load_relaxed(chunk.here() + BEGUN), chunk.serial) && polls > POLLS_FOR_START) break;
  }
  return false;
}

// All of the queue's warps copy, and the last to finish acknowledges.
DEVICE bool direct_recv(const Chunk& chunk, const Transfer& transfer, u32 worker, u32 warps) {
  if (worker == 0) chunk.post(BEGUN, 0);
  Words address;
  if (!chunk.receive([&] { return LL::is_fresh(address = load_relaxed(chunk.here() + ADDRESS), chunk.serial); })) return false;
  copy({worker * WARP + threadIdx.x % WARP, warps * WARP}, LL::decode(address), transfer.address, transfer.bytes);
  fence();
  sync_warp();
  u32* readers = reinterpret_cast<u32*>(chunk.here() + READERS);
  const bool is_last = threadIdx.x % WARP != 0 || warps == 1 || atomicInc(readers, warps - 1) == warps - 1;
  if (warp_all(is_last)) chunk.acknowledge();
  return true;
}

struct Counts {
  u64 calls, chunks;
};

// Moves this warp's chunks, starting at the launch's chunk `from`. Returns the first that is left.
DEVICE u64 run_queue(const SendRecvArgs& args, const PeerQueue& queue, const Counts& earlier, u32 worker, u64 from) {
  u64 first = 0, next = from;
  for (u32 t = 0; t < queue.transfers; t++) {
    const Transfer transfer = transfer_at(args, queue, t);
    const Call call = {args.comm, transfer.signature, queue.index, earlier.calls + t + 1};
    const u64 end = first + chunks_of(transfer);
    const bool is_direct_recv = DIRECT && transfer.protocol == PROTO_SIMPLE && queue.index >= MAX_P2P_RANKS;
    if (is_direct_recv && !direct_recv({call, earlier.chunks + end}, transfer, worker, queue.warps)) return next;
    for (; next < end; next += queue.warps) {
      if (is_direct_recv) continue;
      const Chunk chunk = {call, earlier.chunks + next + 1};
      if (!DIRECT && !(args.phases & END) && !warp_all(chunk.can_move())) return next;
      const u64 offset = (next - first) * transfer.chunk_bytes, buffer = transfer.address + offset;
      const u32 bytes = min_of<u64>(transfer.bytes - offset, transfer.chunk_bytes);
      const bool ok = transfer.protocol == PROTO_LL      ? transfer_ll<LL>(chunk, buffer, bytes)
                      : transfer.protocol == PROTO_LL128 ? transfer_ll<LL128>(chunk, buffer, bytes)
                      : DIRECT                         ? direct_send(chunk, buffer)
                                                       : transfer_staged(chunk, buffer, bytes);
      if (!ok) return next;
    }
    first = end;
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
    const u64 from = DIRECT || args.phases & POST ? worker : state->cursors[warp];
    const u64 left = run_queue(args, *queue, earlier[queue - args.queues], worker, from);
    if (!DIRECT && threadIdx.x % WARP == 0) {
      state->cursors[warp] = left;
      if (left != from) atomicOr(&state->served_peers, 1u << queue->index % MAX_P2P_RANKS);
    }
  }
  // A full block has a long copy. Overlapping that made a ring of 256 MiB messages up to twice as
  // slow.
  if (blockDim.x < MAX_THREADS) let_next_kernel_start();
  if (!(args.phases & END) || warp_all(arrival != gridDim.x - 1)) return;
  for_each_queue([&](u32 i, u32 index) {
    state->calls[index] = earlier[i].calls + added[i].calls;
    state->chunks[index] = earlier[i].chunks + added[i].chunks;
  });
}
