// The entry points, named for the protocol and the data type.

#include "platform.cuh"
#include "reduction.cuh"
#include "meeting.cuh"
#include "all_reduce_ll.cuh"
#include "all_reduce_simple.cuh"

#define KERNEL(protocol, name, T)                                      \
  extern "C" __global__ __launch_bounds__(MAX_THREADS, 2) void         \
  all_reduce_##protocol##_##name(const __grid_constant__ Args args) {  \
    all_reduce_##protocol<T>(args);                                    \
  }

#define KERNELS(name, T) KERNEL(ll, name, T) KERNEL(simple, name, T)

KERNELS(int8, signed char)
KERNELS(uint8, u8)
KERNELS(int32, int)
KERNELS(uint32, u32)
KERNELS(int64, long long)
KERNELS(uint64, u64)
KERNELS(float16, Float16)
KERNELS(float32, float)
KERNELS(float64, double)
KERNELS(bfloat16, Bfloat16)
