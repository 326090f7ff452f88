// Random inputs that any rank can work out for any other, and a float64 check of the outputs.

using u64 = unsigned long long;

// From -1 to 1.
__device__ float sample(u64 seed, u64 rank, u64 index) {
  u64 bits = (seed * 64 + rank) * 0xd6e8feb86659fd93 + index;
  for (int round = 0; round < 3; round++) bits = (bits ^ bits >> 29) * 0x9e3779b97f4a7c15;
  return int(bits >> 32) / 2147483648.0f;
}

#define FOR_EACH(index, count) \
  for (u64 index = blockIdx.x * blockDim.x + threadIdx.x; index < count; index += gridDim.x * blockDim.x)

// The output becomes NaN, so an element that the library does not write is wrong.
extern "C" __global__ void prepare(float* send, float* recv, u64 count, u64 seed, u64 rank) {
  FOR_EACH(index, count) {
    send[index] = sample(seed, rank, index);
    recv[index] = __int_as_float(-1);
  }
}

// The arguments from `pieces` to `offset` are the fields of `Expected`.
extern "C" __global__ void count_wrong(const float* recv, u64 pieces, u64 count, u64 first_rank,
                                       u64 summed, u64 offset, u64 seed, u64* wrong) {
  // A copy is exact. A sum has one rounding for each rank, of at most the number of ranks.
  double tolerance = summed == 1 ? 0 : 6e-8 * summed * summed;
  u64 found = 0;
  for (u64 piece = 0; piece < pieces; piece++) {
    FOR_EACH(index, count) {
      double sum = 0;
      for (u64 term = 0; term < summed; term++) {
        sum += sample(seed, first_rank + piece + term, offset + index);
      }
      found += !(fabs(recv[piece * count + index] - sum) <= tolerance);
    }
  }
  if (found) atomicAdd(wrong, found);
}
