// Arithmetic on packs of elements. The reduction is a run-time value: the kernels wait on memory,
// so the branch is free, and there are five times fewer of them to compile and load.

enum ReduceOp : u32 { SUM, PROD, MAX, MIN, AVG };

// `Wide` accumulates a T. `Wrapping` is the same without undefined overflow.
template <class T> struct Math {
  using Wide = T;
  using Wrapping = T;
};
template <> struct Math<int> {
  using Wide = int;
  using Wrapping = u32;
};
template <> struct Math<long long> {
  using Wide = long long;
  using Wrapping = u64;
};
template <> struct Math<Float16> : Math<float> {};
template <> struct Math<Bfloat16> : Math<float> {};

template <class T> DEVICE T widen(T value) { return value; }
DEVICE float widen(Float16 value) { return to_float(value); }
DEVICE float widen(Bfloat16 value) { return to_float(value); }
template <class T> DEVICE void round_into(T& narrow, T value) { narrow = value; }

// Not inlined: a division is long, and only the average needs it.
template <class Wide> __device__ __noinline__ Wide divide(Wide total, u32 ranks) {
  return total / Wide(ranks);
}

template <class T, int LANES> struct alignas(sizeof(T) * LANES) Pack {
  T lane[LANES];
};

template <class T, int LANES> struct Total {
  using Wide = typename Math<T>::Wide;
  using Wrapping = typename Math<T>::Wrapping;
  Wide lane[LANES];

  template <class Combine> DEVICE void apply(const Pack<T, LANES>& pack, Combine combine) {
#pragma unroll
    for (int i = 0; i < LANES; i++) lane[i] = Wide(combine(lane[i], widen(pack.lane[i])));
  }

  DEVICE void start(const Pack<T, LANES>& pack) {
    apply(pack, [](Wide, Wide first) { return first; });
  }

  DEVICE void add(const Pack<T, LANES>& pack, u32 op) {
    if (op == SUM || op == AVG) {
      apply(pack, [](Wide a, Wide b) { return Wrapping(a) + Wrapping(b); });
    } else if (op == PROD) {
      apply(pack, [](Wide a, Wide b) { return Wrapping(a) * Wrapping(b); });
    } else if (op == MAX) {
      apply(pack, [](Wide a, Wide b) { return max(a, b); });
    } else {
      apply(pack, [](Wide a, Wide b) { return min(a, b); });
    }
  }

  DEVICE Pack<T, LANES> finish(u32 op, u32 ranks) {
    if (op == AVG) {
#pragma unroll
      for (int i = 0; i < LANES; i++) lane[i] = divide(lane[i], ranks);
    }
    Pack<T, LANES> pack;
#pragma unroll
    for (int i = 0; i < LANES; i++) round_into(pack.lane[i], lane[i]);
    return pack;
  }
};

template <class To, class From> DEVICE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <int BYTES> struct Bits;
template <> struct Bits<1> { using Type = u8; };
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<4> { using Type = u32; };
template <> struct Bits<8> { using Type = u64; };
template <> struct Bits<16> { using Type = uint4; };
template <class P> using BitsOf = typename Bits<sizeof(P)>::Type;

// One access, past L1: no element is read twice, and peers write this memory.
template <class P> DEVICE BitsOf<P> load_bits(const P* from) {
  return __ldcg(reinterpret_cast<const BitsOf<P>*>(from));
}

template <class P> DEVICE void store(P* to, const P& pack) {
  __stcg(reinterpret_cast<BitsOf<P>*>(to), reinterpret<BitsOf<P>>(pack));
}

// Pack number `index` of a buffer of any alignment and count, which may end inside the pack.
template <int LANES, class T> DEVICE Pack<T, LANES> load_clipped(const T* buffer, u64 index, u64 count) {
  using P = Pack<T, LANES>;
  const T* from = buffer + index * LANES;
  if (u64(buffer) % sizeof(P) == 0 && (index + 1) * LANES <= count) {
    return reinterpret<P>(load_bits(reinterpret_cast<const P*>(from)));
  }
  P pack = {};
#pragma unroll
  for (int i = 0; i < LANES; i++) {
    if (index * LANES + i < count) pack.lane[i] = from[i];
  }
  return pack;
}

template <int LANES, class T>
DEVICE void store_clipped(T* buffer, u64 index, u64 count, const Pack<T, LANES>& pack) {
  T* to = buffer + index * LANES;
  if (u64(buffer) % sizeof pack == 0 && (index + 1) * LANES <= count) {
    return store(reinterpret_cast<Pack<T, LANES>*>(to), pack);
  }
#pragma unroll
  for (int i = 0; i < LANES; i++) {
    if (index * LANES + i < count) to[i] = pack.lane[i];
  }
}
