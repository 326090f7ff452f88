// Reducing the ranks' buffers, at any alignment, with the widest accesses that the addresses allow.

// The same offset in several buffers. The table is in shared memory.
struct Addresses {
  const u64* table;
  u64 offset;

  DEVICE u64 operator()(u32 i) const { return table[i] + offset; }
};

// Reduces a source for each rank, in rank order, and writes the result to `targets` targets.
template <class T> struct Reduction {
  static constexpr int VECTOR = 16 / sizeof(T);
  Arithmetic arithmetic;
  const u64* factors;
  ThreadGroup group;
  Addresses source, target;
  u32 targets;

  // Reduces `packs` packs at byte `offset`. A thread keeps UNROLL x SOURCES loads in flight: that
  // many packs from that many ranks. MAY_SCALE adds the calls that multiply and divide, which take
  // many registers.
  template <int LANES, int UNROLL, int SOURCES, bool MAY_SCALE = false> DEVICE void reduce(u64 offset, u64 packs) const {
    using Packed = BitsOf<Pack<T, LANES>>;
    const u32 ranks = arithmetic.ranks, stride = group.size, step = stride * sizeof(Packed);
    for (u64 index = group.index; index < packs; index += stride * UNROLL) {
      const u64 at = offset + index * sizeof(Packed);
      const u32 left = min_of<u64>(packs - index, stride * UNROLL);
      Total<T, LANES> totals[UNROLL] = {};
#pragma unroll 1
      for (u32 first = 0; first < ranks; first += SOURCES) {
        Packed loaded[SOURCES][UNROLL] = {};
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
          const u64 from = source(first + i) + at;
#pragma unroll
          for (int u = 0; u < UNROLL; u++) {
            if (first + i < ranks && u * stride < left) loaded[i][u] = load<Packed>(from + u * step);
          }
        }
#pragma unroll
        for (int i = 0; i < SOURCES; i++) {
#pragma unroll
          for (int u = 0; u < UNROLL; u++) {
            if (MAY_SCALE && arithmetic.op == PRE_MULTIPLIED_SUM) loaded[i][u] = multiplied<T, LANES>(loaded[i][u], factors[first + i]);
            if (i == 0 && first == 0) totals[u].start(loaded[i][u], arithmetic);
            else if (first + i < ranks) totals[u].add(loaded[i][u], arithmetic);
          }
        }
      }
      Packed results[UNROLL];
#pragma unroll
      for (int u = 0; u < UNROLL; u++) results[u] = totals[u].finish(arithmetic, MAY_SCALE);
#pragma unroll 2
      for (u32 i = 0; i < targets; i++) {
        const u64 to = target(i) + at;
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
          if (u * stride < left) store(to + u * step, results[u]);
        }
      }
    }
  }

  DEVICE void reduce_vectors(u64 offset, u64 packs) const {
    if (arithmetic.op == PRE_MULTIPLIED_SUM || Total<T, VECTOR>::divisor(arithmetic) != 1) {
      reduce<VECTOR, 1, 4, true>(offset, packs);
    } else if constexpr (sizeof(T) == 1) {
      // Narrow types need more registers for their totals.
      reduce<VECTOR, 1, 4>(offset, packs);
    } else if (arithmetic.ranks <= 2) {
      reduce<VECTOR, 2, 2>(offset, packs);
    } else if (arithmetic.ranks <= 4 || sizeof(T) == 2) {
      reduce<VECTOR, 1, 4>(offset, packs);
    } else {
      reduce<VECTOR, 1, 8>(offset, packs);
    }
  }

  // Uses 16-byte accesses between the first and last boundaries that all buffers have in common.
  // Called by whole warps. Without IS_TUNED there is one loop for all cases, which compiles sooner.
  template <bool IS_TUNED = true> DEVICE void run(u64 bytes) const {
    const u32 i = threadIdx.x % MAX_P2P_RANKS;
    const u64 first = source(0);
    const u64 skew = (i < arithmetic.ranks ? source(i) ^ first : 0) | (i < targets ? target(i) ^ first : 0);
    const u64 head = warp_all(skew % 16 == 0) ? min_of(bytes, -first % 16) : bytes;
    const u64 packs = (bytes - head) / 16, tail = head + packs * 16;
    if constexpr (IS_TUNED) reduce_vectors(head, packs);
    else reduce<VECTOR, 1, 4, true>(head, packs);
    if (packs * 16 == bytes) return;
#pragma unroll 1
    for (int end = 0; end < 2; end++) reduce<1, 4, 2, true>(end ? tail : 0, (end ? bytes - tail : head) / sizeof(T));
  }
};

template <class T>
DEVICE void reduce(const CollectiveArgs& args, const u64* factors, ThreadGroup group, Addresses source, Addresses target, u32 targets, u64 bytes) {
  Reduction<T>{Arithmetic::of(args), factors, group, source, target, targets}.run(bytes);
}
