// Random inputs that any rank can work out for any other, and a float64 check of the outputs.
// `size` is that of an element: 4 for float32 and 2 for bfloat16.

using u64 = unsigned long long;

// From -1 to 1.
__device__ float uniform(u64 seed, u64 rank, u64 index) {
  u64 bits = (seed * 64 + rank) * 0xd6e8feb86659fd93 + index;
  for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
  return int(bits >> 32) / 2147483648.0f;
}

// A tolerance for bfloat16's rounding at each hop of a ring could hide a missing rank. So those
// inputs are whole numbers from 1 to 8 of either sign, and any sum of up to 32 of them is exact.
__device__ float sample(u64 size, u64 seed, u64 rank, u64 index) {
  float value = uniform(seed, rank, index);
  return size == 4 ? value : copysignf(int(fabsf(value) * 8) % 8 + 1, value);
}

// A bfloat16 is the upper half of a float32.
__device__ void store(void* buffer, u64 size, u64 index, float value) {
  if (size == 4) static_cast<float*>(buffer)[index] = value;
  else static_cast<unsigned short*>(buffer)[index] = __float_as_uint(value) >> 16;
}

__device__ float load(const void* buffer, u64 size, u64 index) {
  if (size == 4) return static_cast<const float*>(buffer)[index];
  return __uint_as_float(unsigned(static_cast<const unsigned short*>(buffer)[index]) << 16);
}

#define FOR_EACH(index, count) \
  for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x)

// The output becomes NaN, so an element that the library does not write is wrong.
extern "C" __global__ void prepare(void* send, void* recv, u64 size, u64 count, u64 seed, u64 rank) {
  FOR_EACH(index, count) {
    store(send, size, index, sample(size, seed, rank, index));
    store(recv, size, index, __int_as_float(-1));
  }
}

// The arguments from `pieces` to `offset` are the fields of `Expected`.
extern "C" __global__ void count_wrong(const void* recv, u64 size, u64 pieces, u64 count,
                                       u64 first_rank, u64 summed, u64 offset, u64 seed, u64* wrong) {
  // A copy is exact. A float32 sum has one rounding for each rank, of at most the number of ranks.
  double tolerance = summed == 1 || size == 2 ? 0 : 6e-8 * summed * summed;
  u64 found = 0;
  for (u64 piece = 0; piece < pieces; piece++) {
    FOR_EACH(index, count) {
      double sum = 0;
      for (u64 term = 0; term < summed; term++) {
        sum += sample(size, seed, first_rank + piece + term, offset + index);
      }
      found += !(fabs(load(recv, size, piece * count + index) - sum) <= tolerance);
    }
  }
  if (found) atomicAdd(wrong, found);
}

extern "C" __global__ void randomise(void* bfloat16s, u64 count) {
  FOR_EACH(index, count) store(bfloat16s, 2, index, uniform(0, 0, index));
}

extern "C" __global__ void pause(u64 cycles) {
  for (u64 start = clock64(); clock64() - start < cycles;) {}
}
