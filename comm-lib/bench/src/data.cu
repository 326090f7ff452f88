// Random inputs that any rank can work out for any other, and a float64 check of their sum.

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

extern "C" __global__ void count_wrong(const float* recv, u64 count, u64 seed, u64 ranks, u64* wrong) {
  FOR_EACH(index, count) {
    double sum = 0;
    for (u64 rank = 0; rank < ranks; rank++) sum += sample(seed, rank, index);
    // One rounding for each rank, of a partial sum that is at most the number of ranks.
    if (!(fabs(recv[index] - sum) <= 6e-8 * ranks * ranks)) atomicAdd(wrong, 1);
  }
}
