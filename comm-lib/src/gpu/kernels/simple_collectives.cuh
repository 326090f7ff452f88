// Every collective in the Simple protocol. After a barrier, each rank does its part of the work
// straight from the ranks' inputs into their outputs; a second barrier ends the call. Each byte is
// read once and written once, which is the least possible.
//
// The addresses travel with the first barrier. With DIRECT they are the callers' buffers.
// Otherwise they are offsets into the ranks' arenas, which other kernels fill and empty.

struct Buffers {
  u64 send[MAX_RANKS], recv[MAX_RANKS], factor[MAX_RANKS];
};

// This rank's part. With a block for each rank it has its own block, and otherwise all share one.
struct Part {
  Ranks sources, targets;
  u64 source_offset, target_offset;
  Crew crew;

  static DEVICE Part of(const Collective& args) {
    const u32 rank = args.team.rank, ranks = args.team.ranks;
    const Ranks self = {rank, 1};
    const Crew shared = {(blockIdx.x * ranks + rank) * blockDim.x + threadIdx.x, gridDim.x * ranks * blockDim.x};
    return {args.recv_stride ? self : args.senders, args.send_stride ? self : args.receivers,
            rank * args.send_stride, rank * args.recv_stride,
            args.send_stride | args.recv_stride ? Crew::of_grid() : shared};
  }
};

template <class T> struct Reducing {
  static DEVICE u64 factor(const Collective& args) { return own_factor<T>(args); }

  // Reduces `packs` packs at byte `offset`. A thread keeps UNROLL x SOURCES loads in flight: that
  // many packs from that many ranks.
  template <int LANES, int UNROLL, int SOURCES, bool MAY_MULTIPLY = false>
  static DEVICE void reduce(const Collective& args, const Buffers& buffers, u64 offset, u64 packs) {
    using Packed = BitsOf<Pack<T, LANES>>;
    const Part part = Part::of(args);
    const u32 ranks = args.team.ranks, stride = part.crew.members, step = stride * sizeof(Packed);
    for (u64 index = part.crew.member; index < packs; index += stride * UNROLL) {
      const u64 place = offset + index * sizeof(Packed);
      const u32 left = least<u64>(packs - index, stride * UNROLL);
      Total<T, LANES> totals[UNROLL] = {};
#pragma unroll 1
      for (u32 first = 0; first < ranks; first += SOURCES) {
        Packed loaded[SOURCES][UNROLL] = {};
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
          const u64 from = buffers.send[first + i] + part.source_offset + place;
#pragma unroll
          for (int u = 0; u < UNROLL; u++) {
            if (first + i < ranks && u * stride < left) loaded[i][u] = load<Packed>(from + u * step);
          }
        }
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
#pragma unroll
          for (int u = 0; u < UNROLL; u++) {
            if (MAY_MULTIPLY && args.op == PRE_MULTIPLIED_SUM) loaded[i][u] = multiplied<T, LANES>(loaded[i][u], buffers.factor[first + i]);
            if (i == 0 && first == 0) totals[u].start(loaded[i][u], args);
            else if (first + i < ranks) totals[u].add(loaded[i][u], args);
          }
        }
      }
      Packed results[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; u++) results[u] = totals[u].finish(args);
#pragma unroll 2
      for (u32 i = 0; i < part.targets.count; i++) {
        const u64 to = buffers.recv[part.targets.first + i] + place;
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
          if (u * stride < left) store(to + u * step, results[u]);
        }
      }
    }
  }

  static DEVICE void reduce_vectors(const Collective& args, const Buffers& buffers, u64 offset, u64 packs) {
    constexpr int LANES = 16 / sizeof(T);
    if (args.op == PRE_MULTIPLIED_SUM) {
      reduce<LANES, 1, 2, true>(args, buffers, offset, packs);
    } else if constexpr (sizeof(T) == 1) {
      // Narrow types need more registers for their totals.
      reduce<LANES, 1, 4>(args, buffers, offset, packs);
    } else if (args.team.ranks <= 2) {
      reduce<LANES, 2, 2>(args, buffers, offset, packs);
    } else if (args.team.ranks <= 4 || sizeof(T) == 2) {
      reduce<LANES, 1, 4>(args, buffers, offset, packs);
    } else {
      reduce<LANES, 1, 8>(args, buffers, offset, packs);
    }
  }

  // Uses 16-byte accesses between the first and last boundaries that all buffers have in common.
  static DEVICE void work(const Collective& args, const Buffers& buffers) {
    const Part part = Part::of(args);
    const u32 rank = threadIdx.x % MAX_RANKS;
    const u64 first = buffers.send[0] + part.source_offset;
    const u64 skew = (rank < args.team.ranks ? buffers.send[rank] ^ buffers.send[0] : 0) |
                     (part.targets.has(rank) ? buffers.recv[rank] ^ first : 0);
    const u64 head = whole_warp(skew % 16 == 0) ? least(args.bytes, -first % 16) : args.bytes;
    const u64 packs = (args.bytes - head) / 16, tail = head + packs * 16;
    reduce_vectors(args, buffers, head, packs);
    if (packs * 16 == args.bytes) return;
#pragma unroll 1
    for (int end = 0; end < 2; end++) {
      reduce<1, 4, 2, true>(args, buffers, end ? tail : 0, (end ? args.bytes - tail : head) / sizeof(T));
    }
  }
};

struct Copying {
  static DEVICE u64 factor(const Collective&) { return 0; }

  // Two ranks swap their blocks for each other, half each, which also works in place. Warps take
  // the peers in turn, so that a short call does not visit them one after another.
  static DEVICE void all_to_all(const Collective& args, const Buffers& buffers) {
    const u32 rank = args.team.rank, ranks = args.team.ranks, warps = Crew::of_grid().members / WARP;
    const u64 half = least(args.bytes, (args.bytes / 2 + 127) / 128 * 128);
    for (u32 task = Crew::of_grid().member / WARP; task < warps || task < ranks; task += warps) {
      const u32 peer = task % ranks, peer_warps = warps < ranks ? 1 : (warps - peer + ranks - 1) / ranks;
      const Crew crew = {task / ranks * WARP + threadIdx.x % WARP, peer_warps * WARP};
      const u64 start = rank < peer ? half : 0;
      const u64 mine = peer * args.send_stride + start, theirs = rank * args.send_stride + start;
      if (peer == rank) {
        copy(crew, buffers.send[rank] + mine, buffers.recv[rank] + mine, args.bytes);
      } else {
        const u64 from[] = {buffers.send[rank] + mine, buffers.send[peer] + theirs};
        const u64 to[] = {buffers.recv[peer] + theirs, buffers.recv[rank] + mine};
        cross(crew, from, to, rank < peer ? args.bytes - half : half);
      }
    }
  }

  static DEVICE void work(const Collective& args, const Buffers& buffers) {
    if (args.send_stride && args.recv_stride) return all_to_all(args, buffers);
    const Part part = Part::of(args);
    auto target = [&](u32 i) { return buffers.recv[part.targets.first + i] + part.target_offset; };
    fan_out(part.crew, buffers.send[part.sources.first] + part.source_offset, part.targets.count, target, args.bytes);
  }
};

// Polls take a few hundred nanoseconds, so these are about a millisecond and a second.
constexpr u32 POLLS_FOR_NEWS = 1 << 12, POLLS_FOR_WORK = 1 << 22;

// Run by a block that gives up. A late peer must not use buffers that the caller may then free,
// so the block takes its offer back, and waits a bounded time for peers that are already at work.
DEVICE void withdraw(const Meeting& meeting) {
  const u32 peer = threadIdx.x, rank = meeting.args.team.rank;
  if (!DIRECT || peer >= meeting.args.team.ranks || peer == rank) return;
  store_relaxed(meeting.line(peer, rank, SEND_POINTER), {});
  __threadfence_system();
  auto has_posted = [&](Line line) { return LL::is_fresh(load_relaxed(meeting.line(rank, peer, line)), meeting.turn); };
  for (u32 polls = 0; polls < POLLS_FOR_WORK; polls++) {
    if ((!has_posted(SEND_POINTER) || has_posted(DONE)) && polls > POLLS_FOR_NEWS) return;
  }
}

template <class Method> DEVICE void simple_collective(const Collective& args) {
  __shared__ Buffers buffers;
  const Team& team = args.team;
  Meeting meeting{args};
  wait_for_previous_kernel();
  if (!meeting.begin()) return;

  // Four threads for each rank exchange the call, its addresses and its factor, all in one trip.
  const u32 peer = threadIdx.x / 4;
  const Line line = Line(threadIdx.x % 4);
  const bool talks = peer < team.ranks && (line != FACTOR || args.op == PRE_MULTIPLIED_SUM);
  const bool closes = threadIdx.x < team.ranks && threadIdx.x != team.rank;
  u64 data = 0;
  if (talks && args.phases & POST) {
    data = line == SIGNATURE ? args.signature : line == SEND_POINTER ? args.send : line == RECV_POINTER ? args.recv : Method::factor(args);
    // Within a GPU, the end of the kernel that wrote the input has published it.
    if (!DIRECT) fence();
    meeting.post(peer, line, data);
  }
  if (args.phases & WORK) {
    const bool ok = !talks || meeting.receive(peer, line, data);
    if (talks && line != SIGNATURE) {
      u64* column = line == SEND_POINTER ? buffers.send : line == RECV_POINTER ? buffers.recv : buffers.factor;
      column[peer] = DIRECT || line == FACTOR ? data : u64(team.arenas[peer] + data);
    }
    if (!__syncthreads_and(ok)) return withdraw(meeting);
    // No sooner: until all peers are running, the next kernel could take the place that one needs.
    let_next_kernel_start();
    Method::work(args, buffers);
    __syncthreads();
    if (closes) {
      fence();
      meeting.post(threadIdx.x, DONE, 0);
    }
  }
  if (args.phases & END) {
    if (!__syncthreads_and(!closes || meeting.receive(threadIdx.x, DONE, data))) return withdraw(meeting);
    meeting.wipe_old_flags();
    meeting.end();
  }
}
