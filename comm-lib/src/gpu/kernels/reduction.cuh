// Arithmetic on packs of elements. The reduction is a run-time value: the kernels wait on memory,
// so the branch is free, and there are six times fewer of them to compile and load.

// The element type of a call that only moves bytes is void.
template <class T> constexpr bool REDUCES = true;
template <> constexpr bool REDUCES<void> = false;

struct Float16 {
  u16 bits;
};

struct Bfloat16 {
  u16 bits;
};

// In software, because sm_80 has no such instructions and gfx942's are for other formats.
template <int MANTISSA> struct Float8 {
  static constexpr u32 BIAS = MANTISSA == 3 ? 7 : 15, LARGEST = MANTISSA == 3 ? 0x7e : 0x7b;
  static constexpr u32 SHIFT = 23 - MANTISSA;
  u8 bits;
};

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
template <int MANTISSA> struct Math<Float8<MANTISSA>> : Math<float> {};

template <class T> DEVICE T widen(T value) { return value; }
DEVICE float widen(Float16 value) { return from_float16(value.bits); }
DEVICE float widen(Bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }

template <int MANTISSA> DEVICE float widen(Float8<MANTISSA> value) {
  if (MANTISSA == 2) return from_float16(value.bits << 8);
  const u32 size = value.bits & 0x7f, sign = value.bits & 0x80;
  return from_float16(size == 0x7f ? 0x7fff : sign << 8 | size << 7) * 256;
}

template <class T> DEVICE void round_into(T& narrow, T value) { narrow = value; }
DEVICE void round_into(Float16& narrow, float value) { narrow.bits = to_float16(value); }
DEVICE void round_into(Bfloat16& narrow, float value) { narrow.bits = to_bfloat16(value); }

// To the nearest, with ties to even, and no further than the largest finite value.
template <int MANTISSA> DEVICE void round_into(Float8<MANTISSA>& narrow, float value) {
  using F = Float8<MANTISSA>;
  const u32 bits = __float_as_uint(value), size = bits & 0x7fffffff;
  const u32 normal = ((size + (1 << (F::SHIFT - 1)) - 1 + (size >> F::SHIFT & 1)) >> F::SHIFT) - ((127 - F::BIAS) << MANTISSA);
  const u32 subnormal = __float2int_rn(__uint_as_float(size) * (1 << (F::BIAS - 1 + MANTISSA)));
  const u32 rounded = size < (128 - F::BIAS) << 23 ? subnormal : min_of(normal, F::LARGEST);
  narrow.bits = size > 0x7f800000 ? 0x7f : bits >> 24 & 0x80 | rounded;
}

// The largest finite value of a type that has infinities, or 0.
template <class T> constexpr double LARGEST_FINITE = 0;
template <> constexpr double LARGEST_FINITE<Float16> = 65504;
template <> constexpr double LARGEST_FINITE<Bfloat16> = 0x1.fep127;
template <> constexpr double LARGEST_FINITE<float> = 0x1.fffffep127;
template <> constexpr double LARGEST_FINITE<double> = 0x1.fffffffffffffp1023;

// Not inlined: a division is long, and only the average needs it. Rounding must not make a finite
// average infinite.
template <class T, class Wide, class Divisor> __device__ __noinline__ Wide divide(Wide total, Divisor divisor) {
  if constexpr (LARGEST_FINITE<T> != 0) {
    constexpr Wide LARGEST = LARGEST_FINITE<T>;
    if (total - total == 0) return max(-LARGEST, min(total / divisor, LARGEST));
  }
  return total / divisor;
}

// What a call's arithmetic depends on.
struct Arithmetic {
  // `ranks` is the number of terms.
  u32 op, ranks;
  // An average multiplies its first term and the others by these, so that their sum cannot overflow.
  // It then divides by `count` times `unit`.
  u64 first_factor, factor;
  u32 count;
  u64 unit;

  static DEVICE Arithmetic of(const CollectiveArgs& args) { return {args.op, args.comm.ranks, args.factor, args.factor, args.comm.ranks, args.factor}; }
};

// One of an average's factors. Integers have none.
template <class Wide> DEVICE Wide weight(u64) { return 1; }
template <> DEVICE float weight<float>(u64 bits) { return reinterpret<float>(u32(bits)); }
template <> DEVICE double weight<double>(u64 bits) { return reinterpret<double>(bits); }

template <class T, int LANES> struct alignas(sizeof(T) * LANES) Pack {
  T lane[LANES];
};

// This rank's factor, in the low bytes.
template <class T> DEVICE u64 own_factor(const CollectiveArgs& args) {
  return args.factor_is_address ? load<BitsOf<T>>(args.factor) : args.factor;
}

// Not inlined, like `divide`.
template <class T, int LANES> __device__ __noinline__ BitsOf<Pack<T, LANES>> multiplied(BitsOf<Pack<T, LANES>> bits, u64 factor) {
  using Wrapping = typename Math<T>::Wrapping;
  auto pack = reinterpret<Pack<T, LANES>>(bits);
  const Wrapping by = widen(reinterpret<T>(BitsOf<T>(factor)));
#pragma unroll
  for (int i = 0; i < LANES; i++) round_into(pack.lane[i], typename Math<T>::Wide(Wrapping(widen(pack.lane[i])) * by));
  return reinterpret<decltype(bits)>(pack);
}

template <class T, int LANES> struct Total {
  using Wide = typename Math<T>::Wide;
  using Wrapping = typename Math<T>::Wrapping;
  using Packed = BitsOf<Pack<T, LANES>>;
  // Eight bits cannot hold every number of ranks, and a sum of two is an int.
  using Divisor = decltype(Wide() + Wide());
  Wide lane[LANES];

  template <class Combine> DEVICE void apply(Packed bits, Combine combine) {
    const auto pack = reinterpret<Pack<T, LANES>>(bits);
#pragma unroll
    for (int i = 0; i < LANES; i++) lane[i] = Wide(combine(lane[i], widen(pack.lane[i])));
  }

  DEVICE void start(Packed bits, const Arithmetic& how) {
    if (how.op == AVG) apply(bits, [&](Wide, Wide first) { return first * weight<Wide>(how.first_factor); });
    else apply(bits, [](Wide, Wide first) { return first; });
  }

  DEVICE void add(Packed bits, const Arithmetic& how) {
    const u32 op = how.op;
    if (op == SUM || op == PRE_MULTIPLIED_SUM) {
      apply(bits, [](Wide a, Wide b) { return Wrapping(a) + Wrapping(b); });
    } else if (op == AVG) {
      apply(bits, [&](Wide a, Wide b) { return Wrapping(a) + Wrapping(b * weight<Wide>(how.factor)); });
    } else if (op == PROD) {
      apply(bits, [](Wide a, Wide b) { return Wrapping(a) * Wrapping(b); });
    } else if (op == MAX) {
      apply(bits, [](Wide a, Wide b) { return max(a, b); });
    } else {
      apply(bits, [](Wide a, Wide b) { return min(a, b); });
    }
  }

  // The scale alone gives a floating-point average of a power of two of ranks.
  static DEVICE Divisor divisor(const Arithmetic& how) { return how.op == AVG ? Divisor(how.count) * weight<Wide>(how.unit) : 1; }

  DEVICE Packed finish(const Arithmetic& how, bool may_divide = true) {
    if (may_divide && how.op == AVG) {
#pragma unroll
      for (int i = 0; i < LANES; i++) lane[i] = divide<T>(lane[i], divisor(how));
    }
    Pack<T, LANES> pack;
#pragma unroll
    for (int i = 0; i < LANES; i++) round_into(pack.lane[i], lane[i]);
    return reinterpret<Packed>(pack);
  }
};
