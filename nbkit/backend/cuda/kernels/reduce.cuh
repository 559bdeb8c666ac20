// Sums and maxima over threads and over blocks, in an order that timing does not change.
#include "common.cuh"

// Combines the values of `together` threads that are `apart` from one another, in a fixed order.
// `part` is this thread's number among them, and number 0 gets the result. All threads call this.
template <bool MAXIMUM>
NB_INLINE float combine_threads(float value, int part, int together, int apart) {
  __shared__ float values[THREADS];
  for (int half = together / 2; half > 0; half /= 2) {
    float other = 0.f;
    if (half * apart < 32) {
      other = __shfl_xor_sync(0xffffffffu, value, half * apart);
    } else {
      __syncthreads();
      values[threadIdx.x] = value;
      __syncthreads();
      if (part < half) other = values[threadIdx.x + half * apart];
    }
    value = MAXIMUM ? maximum(value, other) : value + other;
  }
  return value;
}

// The same for threads that each have COUNT neighbouring totals, and share them with the threads
// that are a multiple of `lanes` away. Thread i gets total i of the block's lanes * COUNT.
template <bool MAXIMUM, int COUNT>
NB_INLINE float combine_vectors(const float (&own)[COUNT], int lanes) {
  __shared__ __align__(16) float values[THREADS * COUNT];
  __syncthreads();
  store_vector(values + threadIdx.x * COUNT, own);
  __syncthreads();
  float value = values[threadIdx.x];
  if (threadIdx.x < lanes * COUNT)
    for (int at = threadIdx.x + lanes * COUNT; at < THREADS * COUNT; at += lanes * COUNT)
      value = MAXIMUM ? maximum(value, values[at]) : value + values[at];
  return value;
}

// Combines the `values` of the `slices` blocks of one `set`, thread by thread, and returns true in
// the one block that then has the results. Bit i of MAXIMA says that value i is a maximum.
//
// The slices are the leaves of a tree. The last block to arrive at a node reads what all of the
// node's children stored, in their order, and goes on upwards. No block waits for another. Each set
// has room for 2 * slices blocks' values in `parts`, and for `slices` counts in `arrivals`, which
// are zero before and afterwards.
template <int BLOCK_SIZE, unsigned MAXIMA, int COUNT>
NB_INLINE bool combine_blocks(float (&values)[COUNT], float* parts, unsigned* arrivals, int set,
                              int slice, int slices) {
  constexpr int CHILDREN = 16, SIZE = COUNT * BLOCK_SIZE, TOGETHER = COUNT <= 4 ? 8 : 1;
  __shared__ bool is_last;
  if (slices == 1) return true;
  parts += 2ll * set * slices * SIZE + threadIdx.x, arrivals += set * slices;
  while (slices > 1) {
    const int node = slice / CHILDREN, left = slices - node * CHILDREN;
    const int children = left < CHILDREN ? left : CHILDREN;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) parts[slice * SIZE + i * BLOCK_SIZE] = values[i];
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) is_last = atomicInc(arrivals + node, children - 1) == children - 1;
    __syncthreads();
    if (!is_last) return false;
    __threadfence();
#pragma unroll TOGETHER
    for (int child = 0; child < children; ++child)
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {  // Past this multiprocessor's cache, which may be stale.
        const float other = __ldcg(parts + (node * CHILDREN + child) * SIZE + i * BLOCK_SIZE);
        values[i] = !child ? other : MAXIMA >> i & 1 ? maximum(values[i], other) : values[i] + other;
      }
    parts += slices * SIZE, slice = node, slices = (slices + CHILDREN - 1) / CHILDREN;
    arrivals += slices;
  }
  return true;
}
