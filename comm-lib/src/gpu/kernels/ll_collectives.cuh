// Every collective in LL or LL128. Each sender writes its block straight to each receiver, which
// reduces or copies what arrives. Traffic grows with the square of the ranks, so this is for small
// calls. A longer call takes several epochs.

constexpr int BATCH = 4;

template <class T, int WORDS> struct Reducer {
  static constexpr int LANES = 8 / sizeof(T);
  Total<T, LANES> totals[WORDS];

  static DEVICE void read(const CollectiveArgs& args, const Fragment<WORDS>& fragment, u32 block, u64 (&data)[WORDS]) {
    fragment.read(args.send + block * args.send_stride, data);
    if (args.op != PRE_MULTIPLIED_SUM) return;
#pragma unroll
    for (int w = 0; w < WORDS; w++) data[w] = multiplied<T, LANES>(data[w], own_factor<T>(args));
  }

  DEVICE void take(const CollectiveArgs& args, const Fragment<WORDS>&, u32 sender, int word, u64 data) {
    if (sender == 0) totals[word].start(data, Arithmetic::of(args));
    else totals[word].add(data, Arithmetic::of(args));
  }

  DEVICE void finish(const CollectiveArgs& args, const Fragment<WORDS>& fragment) {
#pragma unroll
    for (int w = 0; w < WORDS; w++) fragment.write(args.recv, w, totals[w].finish(Arithmetic::of(args)));
  }
};

template <int WORDS> struct Copier {
  static DEVICE void read(const CollectiveArgs& args, const Fragment<WORDS>& fragment, u32 block, u64 (&data)[WORDS]) {
    fragment.read(args.send + block * args.send_stride, data);
  }

  DEVICE void take(const CollectiveArgs& args, const Fragment<WORDS>& fragment, u32 sender, int word, u64 data) {
    fragment.write(args.recv + sender * args.recv_stride, word, data);
  }

  DEVICE void finish(const CollectiveArgs&, const Fragment<WORDS>&) {}
};

template <class P> DEVICE u32 data_line() { return HEADER_LINES + P::AREA * MAX_DATA_THREADS + threadIdx.x; }

// `own` is this thread's fragment of the block that this rank sends to itself.
template <class P, class Sink> DEVICE void send_fragment(const BlockSync& sync, const Fragment<P::WORDS>& fragment, const u64 (&own)[P::WORDS]) {
  const CollectiveArgs& args = sync.args;
  const u32 rank = args.comm.rank, end = args.receivers.first + args.receivers.count;
  auto post = [&](u32 to, const u64 (&data)[P::WORDS]) {
    P::converge();
    if (to != rank) store_relaxed(sync.line(to, rank, data_line<P>()), P::encode(data, sync.epoch));
  };
  if (args.send_stride == 0) {
    for (u32 to = args.receivers.first; to < end; to++) post(to, own);
    return;
  }
  for (u32 first = 0; first < end; first += BATCH) {
    u64 data[BATCH][P::WORDS] = {};
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i < end && first + i != rank) Sink::read(args, fragment, first + i, data[i]);
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      if (first + i < end) post(first + i, data[i]);
    }
  }
}

template <class P, class Sink> DEVICE bool receive_fragment(const BlockSync& sync, const Fragment<P::WORDS>& fragment, const u64 (&own)[P::WORDS]) {
  const CollectiveArgs& args = sync.args;
  const u32 rank = args.comm.rank, end = args.senders.first + args.senders.count;
  auto is_peer = [&](u32 sender) { return sender < end && sender != rank; };
  Sink sink = {};
  SpinTimeout timeout;
  for (u32 first = args.senders.first; first < end; first += BATCH) {
    Words words[BATCH] = {};
    for (;;) {
      P::converge();
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (is_peer(first + i)) words[i] = load_relaxed(sync.line(rank, first + i, data_line<P>()));
      }
      int missing = -1;
#pragma unroll
      for (int i = 0; i < BATCH; i++) {
        if (is_peer(first + i) && !P::together(P::is_fresh(words[i], sync.epoch))) missing = first + i;
      }
      if (missing < 0) break;
      if (!P::together(timeout.may_continue(sync.call(), missing))) return false;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
#pragma unroll
      for (int w = 0; w < P::WORDS; w++) {
        if (first + i < end) sink.take(args, fragment, first + i, w, is_peer(first + i) ? P::decode(words[i], w) : own[w]);
      }
    }
  }
  sink.finish(args, fragment);
  return true;
}

// The last warp of a block compares the ranks' calls while the others move the data.
template <class P, class Sink> DEVICE void ll_collective(const CollectiveArgs& args) {
  const u32 rank = args.comm.rank, data_threads = blockDim.x - WARP, peer = threadIdx.x - data_threads;
  const u32 block_bytes = P::bytes_of(data_threads);
  BlockSync sync{args};
  wait_for_previous_kernel();
  for (u64 done = 0;;) {
    const u64 start = done + blockIdx.x * block_bytes;
    const bool moves = threadIdx.x < data_threads && start < args.bytes && P::is_needed(threadIdx.x, args.bytes - start);
    const auto fragment = Fragment<P::WORDS>::template of<P>(threadIdx.x, start, args.bytes);
    u64 own[P::WORDS] = {};
    if (moves && contains(args.senders, rank)) Sink::read(args, fragment, rank, own);
    // After the first read, so that the two trips to memory overlap.
    if (done == 0 && !sync.begin()) return;

    if (args.phases & POST) {
      if (moves && contains(args.senders, rank)) send_fragment<P, Sink>(sync, fragment, own);
      if (peer < args.comm.ranks) sync.post(peer, SIGNATURE, args.signature);
    }
    if (!(args.phases & WORK)) return;
    bool ok = true;
    u64 theirs;
    if (moves && contains(args.receivers, rank)) ok = receive_fragment<P, Sink>(sync, fragment, own);
    else if (peer < args.comm.ranks) ok = sync.receive(peer, SIGNATURE, theirs);
    if (!__syncthreads_and(ok)) return;

    sync.wipe_old_flags();
    done += gridDim.x * block_bytes;
    if (done >= args.bytes) break;
    sync.epoch++;
  }
  let_next_kernel_start();
  sync.end();
}
