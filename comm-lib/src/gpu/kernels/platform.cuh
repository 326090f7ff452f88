// All that is particular to NVIDIA GPUs. Inline PTX keeps the kernels free of toolkit headers.
//
// The compiler is given SCOPE: "gpu" when all ranks share a context, otherwise "sys".

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

struct alignas(16) Words {
  u64 low, high;
};

// Each half is atomic by itself. Nothing is assumed about the pair.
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

DEVICE void fence_release() { asm volatile("fence.acq_rel." SCOPE ";" ::: "memory"); }

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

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

struct Float16 {
  u16 bits;
};

struct Bfloat16 {
  u16 bits;
};

DEVICE float to_float(Float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

DEVICE float to_float(Bfloat16 value) { return __uint_as_float(u32(value.bits) << 16); }

DEVICE void round_into(Float16& narrow, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
}

DEVICE void round_into(Bfloat16& narrow, float value) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(value));
}
