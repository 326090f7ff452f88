// Every collective in LL or LL128. Each sender posts its block straight to each receiver, who
// reduces or places what it gets. Traffic grows with the square of the ranks, so this is for small
// calls. A longer one takes several turns.

constexpr int BATCH = 4;

template <class T, int WORDS> struct Reducer {
  static constexpr int LANES = 8 / sizeof(T);
  Total<T, LANES> totals[WORDS];

  static DEVICE void read(const Collective& args, const Share<WORDS>& share, u32 block, u64 (&data)[WORDS]) {
    share.read(args.send + block * args.send_stride, data);
    if (args.op != PRE_MULTIPLIED_SUM) return;
#pragma unroll
    for (int w = 0; w < WORDS; w++) data[w] = multiplied<T, LANES>(data[w], own_factor<T>(args));
  }

  DEVICE void take(const Collective& args, const Share<WORDS>&, u32 sender, int word, u64 data) {
    if (sender == 0) totals[word].start(data, args);
    else totals[word].add(data, args);
  }

  DEVICE void finish(const Collective& args, const Share<WORDS>& share) {
#pragma unroll
    for (int w = 0; w < WORDS; w++) share.write(args.recv, w, totals[w].finish(args));
  }
};

template <int WORDS> struct Placer {
  static DEVICE void read(const Collective& args, const Share<WORDS>& share, u32 block, u64 (&data)[WORDS]) {
    share.read(args.send + block * args.send_stride, data);
  }

  DEVICE void take(const Collective& args, const Share<WORDS>& share, u32 sender, int word, u64 data) {
    share.write(args.recv + sender * args.recv_stride, word, data);
  }

  DEVICE void finish(const Collective&, const Share<WORDS>&) {}
};

template <class P> DEVICE u32 data_line() { return HEADER_LINES + P::AREA * MAX_MOVERS + threadIdx.x; }

// `own` is this thread's share of the block that this rank sends to itself.
template <class P, class Sink> DEVICE void post_share(const Meeting& meeting, const Share<P::WORDS>& share, const u64 (&own)[P::WORDS]) {
  const Collective& args = meeting.args;
  const u32 rank = args.team.rank, end = args.receivers.first + args.receivers.count;
  auto post = [&](u32 to, const u64 (&data)[P::WORDS]) {
    P::converge();
    if (to != rank) store_relaxed(meeting.line(to, rank, data_line<P>()), P::encode(data, meeting.turn));
  };
  if (args.send_stride == 0) {
    for (u32 to = args.receivers.first; to < end; to++) post(to, own);
    return;
  }
  for (u32 first = 0; first < end; first += BATCH) {
    u64 data[BATCH][P::WORDS] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i < end && first + i != rank) Sink::read(args, share, first + i, data[i]);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i < end) post(first + i, data[i]);
    }
  }
}

template <class P, class Sink> DEVICE bool collect_share(const Meeting& meeting, const Share<P::WORDS>& share, const u64 (&own)[P::WORDS]) {
  const Collective& args = meeting.args;
  const u32 rank = args.team.rank, end = args.senders.first + args.senders.count;
  auto is_peer = [&](u32 sender) { return sender < end && sender != rank; };
  Sink sink = {};
  Patience patience;
  for (u32 first = args.senders.first; first < end; first += BATCH) {
    Words words[BATCH] = {};
    for (;;) {
      P::converge();
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (is_peer(first + i)) words[i] = load_relaxed(meeting.line(rank, first + i, data_line<P>()));
      }
      int missing = -1;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (is_peer(first + i) && !P::together(P::is_fresh(words[i], meeting.turn))) missing = first + i;
      }
      if (missing < 0) break;
      if (!P::together(patience.lasts(meeting.call(), missing))) return false;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int w = 0; w < P::WORDS; w++) {
        if (first + i < end) sink.take(args, share, first + i, w, is_peer(first + i) ? P::decode(words[i], w) : own[w]);
      }
    }
  }
  sink.finish(args, share);
  return true;
}

// The last warp of a block compares the ranks' calls while the others move the data.
template <class P, class Sink> DEVICE void flagged_collective(const Collective& args) {
  const u32 rank = args.team.rank, movers = blockDim.x - WARP, peer = threadIdx.x - movers;
  const u32 block_bytes = P::bytes_of(movers);
  Meeting meeting{args};
  wait_for_previous_kernel();
  for (u64 done = 0;;) {
    const u64 start = done + blockIdx.x * block_bytes;
    const bool moves = threadIdx.x < movers && start < args.bytes && P::is_needed(threadIdx.x, args.bytes - start);
    const auto share = Share<P::WORDS>::template of<P>(threadIdx.x, start, args.bytes);
    u64 own[P::WORDS] = {};
    if (moves && args.senders.has(rank)) Sink::read(args, share, rank, own);
    // Only now, so that the two trips to memory overlap.
    if (done == 0 && !meeting.begin()) return;

    if (args.phases & POST) {
      if (moves && args.senders.has(rank)) post_share<P, Sink>(meeting, share, own);
      if (peer < args.team.ranks) meeting.post(peer, SIGNATURE, args.signature);
    }
    if (!(args.phases & WORK)) return;
    bool ok = true;
    u64 theirs;
    if (moves && args.receivers.has(rank)) ok = collect_share<P, Sink>(meeting, share, own);
    else if (peer < args.team.ranks) ok = meeting.receive(peer, SIGNATURE, theirs);
    if (!__syncthreads_and(ok)) return;

    meeting.wipe_old_flags();
    done += gridDim.x * block_bytes;
    if (done >= args.bytes) break;
    meeting.turn++;
  }
  let_next_kernel_start();
  meeting.end();
}
