// Reductions, without atomics: each block writes a part, and `total` adds the parts in a fixed
// order. The number of blocks depends on the shape alone.
#include "common.cuh"

// Thread i < `lanes` gets the sum over threads i, i + lanes, ... `lanes` is a power of two.
NB_INLINE float block_sum(float value, int lanes) {
  __shared__ float values[THREADS];
  values[threadIdx.x] = value;
  for (int half = THREADS / 2; half >= lanes; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) values[threadIdx.x] = value += values[threadIdx.x + half];
  }
  return value;
}

extern "C" __global__ void squared_norm_parts(const float* x, float* parts, int count) {
  float sum = 0.f;
  FOR_EACH(i, count) sum += x[i] * x[i];
  sum = block_sum(sum, 1);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

extern "C" __global__ void loss_parts(const float* x, const float* target, float* gradient,
                                      float* parts, int count, int distance, float scale) {
  float sum = 0.f;
  FOR_EACH(i, count) {
    sum += distance_term(distance, x[i], target[i]);
    gradient[i] = scale * distance_slope(distance, x[i], target[i]);
  }
  sum = block_sum(sum, 1);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

// `each` is the number of target values for a pixel: one class number, or `classes` probabilities.
extern "C" __global__ void softmax_parts(const float* x, const float* target, float* gradient,
                                         float* parts, int pixels, int classes, int each,
                                         float scale) {
  float sum = 0.f;
  FOR_EACH(p, pixels)
    sum += softmax_term(x + p * classes, target + p * each, each != classes, classes, scale,
                        gradient + p * classes);
  sum = block_sum(sum, 1);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}

// out[blockIdx.y][column] = scale * the sum of that part of the rows of x, with `centre` and
// `other` as in ChannelSum. A block takes `lanes` neighbouring columns, so that its reads coalesce.
extern "C" __global__ void total(const float* x, const float* centre, const float* other, float* out,
                                 int rows, int columns, int lanes, float scale) {
  const int column = blockIdx.x * lanes + threadIdx.x % lanes, together = THREADS / lanes;
  float sum = 0.f;
  if (column < columns)
    for (int row = blockIdx.y * together + threadIdx.x / lanes; row < rows; row += gridDim.y * together) {
      const long long at = (long long)row * columns + column;
      const float value = centre ? x[at] - centre[column] : x[at];
      sum += !centre ? value : value * (other ? other[at] : value);
    }
  sum = block_sum(sum, lanes);
  if (threadIdx.x < lanes && column < columns) out[blockIdx.y * columns + column] = scale * sum;
}
