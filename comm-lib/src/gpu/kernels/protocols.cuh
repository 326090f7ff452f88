// The two protocols whose data carries its own flags, so that a message costs one trip through
// memory, with no barrier and no fence. A thread moves 16 bytes, which hold WORDS words of data.
// `serial` distinguishes a message from earlier ones at the same address.

// A flag in each 8 bytes. Every link stores 8 bytes atomically.
struct LL {
  static constexpr int WORDS = 1;
  static constexpr u32 AREA = 0;

  // Never zero. It repeats after 2^31 messages, so receivers clear their inboxes before then.
  static DEVICE u32 flag(u64 serial) { return u32(serial) | 1u << 31; }
  static DEVICE u32 bytes_of(u32 threads) { return threads * 8; }
  static DEVICE bool carries(u32, int) { return true; }
  static DEVICE bool is_needed(u32 thread, u64 bytes) { return bytes_of(thread) < bytes; }
  static DEVICE bool together(bool holds) { return holds; }
  static DEVICE void converge() {}

  static DEVICE Words encode(u64 data, u64 serial) {
    const u64 tag = u64(flag(serial)) << 32;
    return {tag | u32(data), tag | data >> 32};
  }

  static DEVICE Words encode(const u64 (&data)[1], u64 serial) { return encode(data[0], serial); }
  static DEVICE u64 decode(Words words, int = 0) { return words.high << 32 | u32(words.low); }

  static DEVICE bool is_fresh(Words words, u64 serial) {
    return words.low >> 32 == flag(serial) && words.high >> 32 == flag(serial);
  }
};

// A flag at the end of each 128 bytes. That needs a link on which eight threads of a warp store
// them atomically, so a warp's threads act together.
struct LL128 {
  static constexpr int WORDS = 2;
  static constexpr u32 AREA = 1;

  static DEVICE bool has_flag() { return threadIdx.x % 8 == 7; }
  static DEVICE u32 bytes_of(u32 threads) { return threads * 16 - threads / 8 * 8; }
  static DEVICE bool carries(u32 thread, int word) { return word == 0 || thread % 8 != 7; }
  static DEVICE bool is_needed(u32 thread, u64 bytes) { return bytes_of(thread / WARP * WARP) < bytes; }
  static DEVICE bool together(bool holds) { return warp_all(holds); }
  static DEVICE void converge() { sync_warp(); }

  static DEVICE Words encode(const u64 (&data)[2], u64 serial) { return {data[0], has_flag() ? serial : data[1]}; }
  static DEVICE u64 decode(Words words, int word) { return word ? words.high : words.low; }
  static DEVICE bool is_fresh(Words words, u64 serial) { return !has_flag() || words.high == serial; }
};

// The words of a buffer that one thread moves.
template <int WORDS> struct Fragment {
  u64 offset;
  u64 length;

  // A thread that carries a flag has only one word of data.
  template <class P> static DEVICE Fragment of(u32 thread, u64 start, u64 length) {
    const u64 offset = start + P::bytes_of(thread);
    return {offset, P::carries(thread, WORDS - 1) ? length : min_of(length, offset + 8)};
  }

  DEVICE void read(u64 buffer, u64 (&data)[WORDS]) const {
#pragma unroll
    for (int w = 0; w < WORDS; w++) data[w] = load_word(buffer, offset + 8 * w, length);
  }

  DEVICE void write(u64 buffer, int word, u64 data) const { store_word(buffer, offset + 8 * word, length, data); }
};
