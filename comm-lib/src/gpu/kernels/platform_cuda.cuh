// All that is particular to NVIDIA GPUs. Inline PTX keeps the kernels free of toolkit headers.

#if ONE_CONTEXT
#define SCOPE "gpu"
#else
#define SCOPE "sys"
#endif

// The bounds leave registers for two blocks on a multiprocessor.
#define KERNEL_OF(THREADS, name, Type) \
  extern "C" __global__ __launch_bounds__(THREADS, 2) void name(const __grid_constant__ Type args)

constexpr u32 WARP = 32;

// Each half is atomic by itself. Only LL128 assumes more.
DEVICE void store_relaxed(Words* to, Words words) {
  asm volatile("st.relaxed." SCOPE ".global.v2.u64 [%0], {%1, %2};"
               :: "l"(to), "l"(words.low), "l"(words.high) : "memory");
}

DEVICE Words load_relaxed(const Words* from) {
  Words words;
  asm volatile("ld.relaxed." SCOPE ".global.v2.u64 {%0, %1}, [%2];"
               : "=l"(words.low), "=l"(words.high) : "l"(from) : "memory");
  return words;
}

DEVICE Words load_acquire(const Words* from) {
  Words words;
  asm volatile("ld.acquire." SCOPE ".global.v2.u64 {%0, %1}, [%2];"
               : "=l"(words.low), "=l"(words.high) : "l"(from) : "memory");
  return words;
}

DEVICE void fence() { asm volatile("fence.acq_rel." SCOPE ";" ::: "memory"); }

// These bypass L1: no byte is read twice, and peers write this memory.
template <class Unit> DEVICE Unit load_once(const Unit* from) { return __ldcg(from); }
template <class Unit> DEVICE void store_once(Unit* to, Unit unit) { __stcg(to, unit); }

// For memory that should leave the caches first. The load may use L1, so an acquire in this block
// must come between it and a peer's write.
template <class Unit> DEVICE Unit load_streaming(const Unit* from) { return __ldcs(from); }
template <class Unit> DEVICE void store_streaming(Unit* to, Unit unit) { __stcs(to, unit); }

// Drops a 128-byte line from the cache without writing it back.
DEVICE void discard_line(u64 address) { asm volatile("discard.global.L2 [%0], 128;" :: "l"(address) : "memory"); }

DEVICE void pause_thread() { asm volatile("nanosleep.u32 100000;"); }

DEVICE void sync_warp() { __syncwarp(); }
DEVICE u32 from_first_lane(u32 value) { return __shfl_sync(~0u, value, 0); }
DEVICE bool warp_all(bool holds) { return __all_sync(~0u, holds); }

// On Hopper a kernel may start while its predecessor in the stream is ending, which hides most
// of the gap between them. It must touch no memory before this returns.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE float from_float16(u16 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

DEVICE u16 to_float16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE u16 to_bfloat16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
