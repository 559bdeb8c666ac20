// What generated kernels need for their reductions, which use no atomics.
#include "common.cuh"

// Combines the values of `together` threads that are `apart` from one another, in a fixed order.
// `part` is this thread's number among them, and number 0 gets the result. All threads call this.
template <bool MAXIMUM>
NB_INLINE float combine_threads(float value, int part, int together, int apart) {
  __shared__ float values[THREADS];
  __syncthreads();
  values[threadIdx.x] = value;
  for (int half = together / 2; half > 0; half /= 2) {
    __syncthreads();
    if (part < half) {
      const float other = values[threadIdx.x + half * apart];
      values[threadIdx.x] = value = MAXIMUM ? maximum(value, other) : value + other;
    }
  }
  return value;
}
