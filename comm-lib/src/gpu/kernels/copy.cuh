// Moving bytes, at any alignment, with the widest accesses that the addresses allow.

template <class To, class From> DEVICE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From), "");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T> DEVICE T min_of(T a, T b) { return a < b ? a : b; }

template <int BYTES> struct Bits;
template <> struct Bits<1> { using Type = u8; };
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<4> { using Type = u32; };
template <> struct Bits<8> { using Type = u64; };
template <> struct Bits<16> { using Type = uint4; };
template <class P> using BitsOf = typename Bits<sizeof(P)>::Type;

// Which accesses of a copy leave the cache first. The caller's buffers should, when the other side
// is a slot that is about to be used.
enum Streaming { NEITHER, LOADS, STORES };

template <class Unit, Streaming STREAMING = NEITHER> DEVICE Unit load(u64 address) {
  const Unit* from = reinterpret_cast<const Unit*>(address);
  return STREAMING == LOADS ? load_streaming(from) : load_once(from);
}

template <Streaming STREAMING = NEITHER, class Unit> DEVICE void store(u64 address, Unit unit) {
  Unit* to = reinterpret_cast<Unit*>(address);
  STREAMING == STORES ? store_streaming(to, unit) : store_once(to, unit);
}

// Not inlined: only unaligned buffers and the ends of odd ones need these.
__device__ __noinline__ u64 load_bytes(u64 address, u32 bytes) {
  u64 word = 0;
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    if (i < bytes) word |= u64(load<u8>(address + i)) << 8 * i;
  }
  return word;
}

__device__ __noinline__ void store_bytes(u64 address, u32 bytes, u64 word) {
  for (u32 i = 0; i < bytes; i++) store(address + i, u8(word >> 8 * i));
}

// The 8 bytes at `offset` of a buffer of `length` bytes, which may end before or among them.
DEVICE u64 load_word(u64 buffer, u64 offset, u64 length) {
  if (offset >= length) return 0;
  if (buffer % 8 == 0 && offset + 8 <= length) return load<u64>(buffer + offset);
  return load_bytes(buffer + offset, min_of<u64>(length - offset, 8));
}

DEVICE void store_word(u64 buffer, u64 offset, u64 length, u64 word) {
  if (offset >= length) return;
  if (buffer % 8 == 0 && offset + 8 <= length) return store(buffer + offset, word);
  store_bytes(buffer + offset, min_of<u64>(length - offset, 8), word);
}

// This thread's index among the threads that share some work.
struct ThreadGroup {
  u32 index, size;

  static DEVICE ThreadGroup of_grid() { return {blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x}; }
};

// Calls `body(unit, offset, count)` for runs of units that cover `bytes`. `skew` has the bits in
// which any other address differs from `address`.
template <class Body> DEVICE void by_alignment(u64 address, u64 skew, u64 bytes, Body body) {
  const u64 mask = skew % 16 == 0 ? 15 : 3;
  const u64 head = skew % 4 == 0 ? min_of(bytes, -address & mask) : bytes;
  const u64 tail = head + ((bytes - head) & ~mask);
  if (mask == 15) body(uint4{}, head, (tail - head) / 16);
  else body(u32{}, head, (tail - head) / 4);
  if (head == 0 && tail == bytes) return;
#pragma unroll 1
  for (int end = 0; end < 2; end++) body(u8{}, end ? tail : 0, end ? bytes - tail : head);
}

// Reads each byte once, and writes it to `target(0)` up to `target(targets - 1)`.
template <Streaming STREAMING = NEITHER, class Target> DEVICE void multicast(ThreadGroup group, u64 from, u32 targets, Target target, u64 bytes) {
  constexpr int UNROLL = 4;
  u64 skew = 0;
  for (u32 i = 0; i < targets; i++) skew |= target(i) ^ from;
  if (skew == 0) return;
  by_alignment(from, skew, bytes, [&](auto unit, u64 offset, u64 count) {
    using Unit = decltype(unit);
    const u32 step = group.size * sizeof unit;
    for (u64 index = group.index; index < count; index += group.size * UNROLL) {
      const u64 at = offset + index * sizeof unit;
      const u32 left = min_of<u64>(count - index, group.size * UNROLL);
      Unit units[UNROLL] = {};
#pragma unroll
      for (int u = 0; u < UNROLL; u++) {
        if (u * group.size < left) units[u] = load<Unit, STREAMING>(from + at + u * step);
      }
#pragma unroll 1
      for (u32 i = 0; i < targets; i++) {
        const u64 to = target(i);
#pragma unroll
        for (int u = 0; u < UNROLL; u++) {
          if (u * group.size < left && to != from) store<STREAMING>(to + at + u * step, units[u]);
        }
      }
    }
  });
}

DEVICE void copy(ThreadGroup group, u64 from, u64 to, u64 bytes) {
  multicast(group, from, 1, [&](u32) { return to; }, bytes);
}

// Not inlined: it is for unaligned buffers and the ends of odd ones.
__device__ __noinline__ void copy_with_warp(u64 from, u64 to, u32 bytes) { copy({threadIdx.x % WARP, WARP}, from, to, bytes); }

// What a warp copies with one batch of loads.
constexpr u32 TILE_BYTES = WARP * 8 * 16;

template <Streaming STREAMING> DEVICE void copy_tile(u64 from, u64 to, u32 bytes) {
  constexpr int UNROLL = TILE_BYTES / WARP / 16;
  if ((from | to | bytes) % 16 != 0) return copy_with_warp(from, to, bytes);
  const u32 at = threadIdx.x % WARP * 16;
  uint4 units[UNROLL] = {};
#pragma unroll
  for (int u = 0; u < UNROLL; u++) {
    if (at + u * WARP * 16 < bytes) units[u] = load<uint4, STREAMING>(from + at + u * WARP * 16);
  }
#pragma unroll
  for (int u = 0; u < UNROLL; u++) {
    if (at + u * WARP * 16 < bytes) store<STREAMING>(to + at + u * WARP * 16, units[u]);
  }
}

// Two copies at once. Each offset is read in both before it is written in either, so one copy's
// target may be the other's source.
DEVICE void copy_pair(ThreadGroup group, const u64 (&from)[2], const u64 (&to)[2], u64 bytes) {
  constexpr int UNROLL = 2;
  const u64 skew = (from[1] ^ from[0]) | (to[0] ^ from[0]) | (to[1] ^ from[0]);
  by_alignment(from[0], skew, bytes, [&](auto unit, u64 offset, u64 count) {
    using Unit = decltype(unit);
    const u32 step = group.size * sizeof unit;
    for (u64 index = group.index; index < count; index += group.size * UNROLL) {
      const u64 at = offset + index * sizeof unit;
      const u32 left = min_of<u64>(count - index, group.size * UNROLL);
      Unit units[2 * UNROLL] = {};
#pragma unroll
      for (int i = 0; i < 2 * UNROLL; i++) {
        if (i / 2 * group.size < left) units[i] = load<Unit>(from[i % 2] + at + i / 2 * step);
      }
#pragma unroll
      for (int i = 0; i < 2 * UNROLL; i++) {
        if (i / 2 * group.size < left) store(to[i % 2] + at + i / 2 * step, units[i]);
      }
    }
  });
}
