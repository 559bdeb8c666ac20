// Comes before every kernel. NVRTC has no standard headers, and none are needed.
#define NB_INLINE [[maybe_unused]] static __device__ __forceinline__

NB_INLINE float exponential(float x) { return expf(x); }
NB_INLINE float logarithm(float x) { return logf(x); }

#include "../../arithmetic.h"

// The block size of every kernel but the matrix product. sources.py has the same number.
[[maybe_unused]] constexpr int THREADS = 256;

#define FOR_EACH(i, count)                                                  \
  for (long long i = blockIdx.x * (long long)THREADS + threadIdx.x; i < (count); \
       i += gridDim.x * (long long)THREADS)
