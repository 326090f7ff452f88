// All that is particular to AMD GPUs.

#define SCOPE (ONE_CONTEXT ? __HIP_MEMORY_SCOPE_AGENT : __HIP_MEMORY_SCOPE_SYSTEM)

// Here the second bound counts wavefronts on each of four SIMDs. It too leaves room for two blocks.
#define KERNEL_OF(THREADS, name, Type) extern "C" __global__ __launch_bounds__(THREADS, THREADS / 128) void name(const Type args)

// The driver accepts only gfx9, where this always holds.
constexpr u32 WARP = 64;

// Two accesses, so LL128 cannot be used.
DEVICE void store_relaxed(Words* to, Words words) {
  __hip_atomic_store(&to->low, words.low, __ATOMIC_RELAXED, SCOPE);
  __hip_atomic_store(&to->high, words.high, __ATOMIC_RELAXED, SCOPE);
}

DEVICE Words load_relaxed(const Words* from) {
  return {__hip_atomic_load(&from->low, __ATOMIC_RELAXED, SCOPE),
          __hip_atomic_load(&from->high, __ATOMIC_RELAXED, SCOPE)};
}

DEVICE Words load_acquire(const Words* from) {
  return {__hip_atomic_load(&from->low, __ATOMIC_RELAXED, SCOPE),
          __hip_atomic_load(&from->high, __ATOMIC_ACQUIRE, SCOPE)};
}

DEVICE void fence() { ONE_CONTEXT ? __threadfence() : __threadfence_system(); }

template <class Unit> DEVICE Unit load_once(const Unit* from) { return *from; }
template <class Unit> DEVICE void store_once(Unit* to, Unit unit) { *to = unit; }
template <class Unit> DEVICE Unit load_streaming(const Unit* from) { return *from; }
template <class Unit> DEVICE void store_streaming(Unit* to, Unit unit) { *to = unit; }
DEVICE void discard_line(u64) {}

DEVICE void pause_thread() { __builtin_amdgcn_s_sleep(127); }

DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
  __builtin_amdgcn_wave_barrier();
}

DEVICE u32 from_first_lane(u32 value) { return __shfl(value, 0); }
DEVICE bool warp_all(bool holds) { return __all(holds); }

DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}

DEVICE float from_float16(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 to_float16(float value) { return __builtin_bit_cast(u16, _Float16(value)); }

DEVICE u16 to_bfloat16(float value) {
  u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
